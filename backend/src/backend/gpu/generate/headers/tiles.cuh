// Products of tiles in shared memory. Operands are functions of a row and a column.
//
// A block is a square of threads. Each holds the elements of a tile whose row and column are its own modulo `SIDE`.

#define SIDE 16
#define OWN_ROW(i) ((int)threadIdx.x / SIDE + SIDE * (i))
#define OWN_COL(j) ((int)threadIdx.x % SIDE + SIDE * (j))

// The odd lengths keep a column out of a single bank.
template <class T> struct Stage {
    T a[SIDE][TILE + 1];
    T b[SIDE][WIDEST + 1];
};

DEVICE f32 multiply_add(f32 a, f32 b, f32 c) { return fmaf(a, b, c); }
DEVICE f64 multiply_add(f64 a, f64 b, f64 c) { return fma(a, b, c); }

// Adds `a b` to `sums`. Outside of `rows`, `depth` and `cols`, the operands count as 0 and are not read.
// `A_ROWS` and `B_ROWS` say whether an operand lies in memory row by row, which is how it is then fetched.
template <bool A_ROWS, bool B_ROWS, class T, int M, int N, class I, class A, class B>
DEVICE void add_product(T (&sums)[M][N], Stage<T>& stage, I rows, I depth, I cols, A a, B b) {
    for (I first = 0; first < depth; first += SIDE) {
        EACH(i, M) {
            const int k = A_ROWS ? OWN_COL(0) : OWN_ROW(0), row = A_ROWS ? OWN_ROW(i) : OWN_COL(i);
            stage.a[k][row] = row < rows && first + k < depth ? (T)a((I)row, first + k) : (T)0;
        }
        EACH(j, N) {
            const int k = B_ROWS ? OWN_ROW(0) : OWN_COL(0), col = B_ROWS ? OWN_COL(j) : OWN_ROW(j);
            stage.b[k][col] = col < cols && first + k < depth ? (T)b(first + k, (I)col) : (T)0;
        }
        __syncthreads();
        EACH(k, SIDE) EACH(i, M) EACH(j, N) {
            sums[i][j] = multiply_add(stage.a[k][OWN_ROW(i)], stage.b[k][OWN_COL(j)], sums[i][j]);
        }
        __syncthreads();
    }
}

// An element of a result, which gets what is assigned to it plus `addend`.
template <class T, class Wide> struct SumInto {
    T* element;
    Wide addend;
    DEVICE void operator=(Wide value) const { *element = value + addend; }
};

template <class T, int M, int N, class I, class To>
DEVICE void store_tile(T (&tile)[M][N], I first_row, I rows, I first_col, I cols, To to) {
    EACH(i, M) EACH(j, N) {
        const I row = first_row + OWN_ROW(i), col = first_col + OWN_COL(j);
        if (row < rows && col < cols) to(row, col) = tile[i][j];
    }
}
