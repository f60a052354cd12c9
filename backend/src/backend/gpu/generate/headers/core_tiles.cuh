// Tiles of bf16 on tensor cores: who owns which elements, how they move, and their products by `mma`.

// A matrix whose rows are contiguous and aligned to 16 bytes. Outside of it, elements count as 0.
template <class I> struct Rows {
    bf16* start;
    I pitch, count;
    int width;
};

// Each warp of a block owns `STRIPS` strips of 16 rows. A row has room for `D` features, a multiple of 16.
template <int WARPS, int STRIPS_, int D_> struct Strips {
    static const int STRIPS = STRIPS_, D = D_, OWNED = WARPS * STRIPS * 16;
    // The owned rows of a result, and of a left operand, as `mma` has them.
    template <int COLS> using Sums = f32[STRIPS][COLS / 8][4];
    template <int COLS> using Operand = u32[STRIPS][COLS / 16][4];

    // The first row of a strip, and the row and the column of `sums[s][n][e]`.
    static DEVICE int top_of(int s) { return (s * WARPS + (int)threadIdx.x / 32) * 16; }
    static DEVICE int row_of(int s, int e) { return top_of(s) + LANE / 4 + e / 2 * 8; }
    static DEVICE int col_of(int n, int e) { return n * 8 + LANE % 4 * 2 + e % 2; }

    // To bf16. Two neighbouring results have the layout of one left operand, so they stay in their threads.
    template <int K> static DEVICE void round(u32 (&to)[STRIPS][K][4], const f32 (&sums)[STRIPS][2 * K][4]) {
        EACH(s, STRIPS) EACH(k, K) EACH(e, 4) to[s][k][e] = pack(sums[s][2 * k + e / 2][e % 2 * 2], sums[s][2 * k + e / 2][e % 2 * 2 + 1]);
    }

    // Shares the pieces of 16 bytes of a tile among the threads. `visit` gets a piece's row and column, and its place in `matrix`.
    // The pieces of a thread are constant distances apart, so it works out only one address.
    template <int ROWS, class I, class Visit> static DEVICE void each_piece(Rows<I> matrix, I first, Visit visit) {
        const int ACROSS = D % 64 == 0 ? 8 : D % 32 == 0 ? 4 : 2, DOWN = WARPS * 32 / ACROSS;
        const int row = threadIdx.x / ACROSS % DOWN, col = threadIdx.x % ACROSS * 8;
        bf16* start = matrix.start + (i64)(first + row) * matrix.pitch + col;
        EACH(i, (ROWS + DOWN - 1) / DOWN) EACH(j, D / 8 / ACROSS) {
            if (row + i * DOWN < ROWS) visit(row + i * DOWN, col + j * ACROSS * 8, start + (i64)i * DOWN * matrix.pitch + j * ACROSS * 8);
        }
    }

    // Starts to copy the rows from `first` on.
    template <class Tile, class I> static DEVICE void fetch(Tile& to, Rows<I> from, I first) {
        if (first + Tile::ROWS <= from.count) {
            each_piece<Tile::ROWS>(from, first, [&](int row, int col, bf16* piece) { copy_later(to.at(row, col), piece, col < from.width); });
        } else {
            each_piece<Tile::ROWS>(from, first, [&](int row, int col, bf16* piece) {
                copy_later(to.at(row, col), piece, first + row < from.count && col < from.width);
            });
        }
    }

    // The features from `16 k` on of a strip, as a left operand.
    template <class Tile> static DEVICE void load_strip(u32 (&to)[4], Tile& owned, int s, int k) {
        load_matrices<false>(to, owned.at(top_of(s) + LANE % 16, k * 16 + LANE / 16 * 8));
    }

    // Stores the owned rows by way of `room`, so that neighbouring threads write neighbouring pieces.
    template <class Tile, class I> static DEVICE void put(Rows<I> to, I first, const Sums<D>& sums, f32 factor, Tile& room) {
        __syncthreads();
        EACH(s, STRIPS) EACH(n, D / 8) EACH(h, 2) {
            *(u32*)(room.at(row_of(s, 2 * h), n * 8) + col_of(0, 0)) = pack(sums[s][n][2 * h] * factor, sums[s][n][2 * h + 1] * factor);
        }
        __syncthreads();
        each_piece<OWNED>(to, first, [&](int row, int col, bf16* piece) {
            if (first + row < to.count && col < to.width) *(Words<4>*)piece = *(const Words<4>*)room.at(row, col);
        });
    }
};

// Each warp multiplies by itself. `WarpgroupTiles` has the same members, but its products are done only after `await`.
template <int WARPS, int STRIPS, int D> struct WarpTiles : Strips<WARPS, STRIPS, D> {
    typedef Strips<WARPS, STRIPS, D> Base;
    static const bool IS_ASYNCHRONOUS = false;

    template <int N> struct alignas(16) Tile {
        static const int ROWS = N;
        // The longer rows keep the eight of a matrix in different banks.
        bf16 rows[N][D + 8];
        DEVICE bf16* at(int row, int col) { return &rows[row][col]; }
    };

    static DEVICE void* memory() { return SHARED(u8, 0); }
    static DEVICE void await_tiles() { await_copies(); }
    template <int PENDING, class... Results> static DEVICE void await(Results&...) {}

    static DEVICE void left_operand(u32 (&to)[4], u32 (&owned)[STRIPS][D / 16][4], int s, int k) { EACH(e, 4) to[e] = owned[s][k][e]; }
    static DEVICE void left_operand(u32 (&to)[4], Tile<Base::OWNED>& owned, int s, int k) { Base::load_strip(to, owned, s, k); }

    // sums = the owned rows, in registers or in a tile, times the transposed tile
    template <int N, class Owned> static DEVICE void against(f32 (&sums)[STRIPS][N / 8][4], Owned& owned, Tile<N>& tile) {
        EACH(s, STRIPS) EACH(n, N / 8) EACH(e, 4) sums[s][n][e] = 0.0f;
        EACH(k, D / 16) {
            u32 a[STRIPS][4], b[4];
            EACH(s, STRIPS) left_operand(a[s], owned, s, k);
            EACH(n, N / 16) {
                load_matrices<false>(b, tile.at(n * 16 + LANE / 16 * 8 + LANE % 8, k * 16 + LANE / 8 % 2 * 8));
                EACH(s, STRIPS) EACH(h, 2) mma(sums[s][2 * n + h], a[s], b[2 * h], b[2 * h + 1]);
            }
        }
    }

    // sums += weights times the tile
    template <int N> static DEVICE void mix(f32 (&sums)[STRIPS][D / 8][4], u32 (&weights)[STRIPS][N / 16][4], Tile<N>& tile) {
        EACH(k, N / 16) EACH(n, D / 16) {
            u32 b[4];
            load_matrices<true>(b, tile.at(k * 16 + LANE % 16, n * 16 + LANE / 16 * 8));
            EACH(s, STRIPS) EACH(h, 2) mma(sums[s][2 * n + h], weights[s][k], b[2 * h], b[2 * h + 1]);
        }
    }
};
