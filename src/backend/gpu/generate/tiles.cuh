// Products of tiles in shared memory, and attention in terms of them. Operands are functions of a row and a column.
//
// A block is a square of threads. Each holds the elements of a tile whose row and column are its own modulo `SIDE`.

#define SIDE 16
#define EACH(i, n) _Pragma("unroll") for (int i = 0; i < (n); i++)
#define OWN_ROW(i) ((int)threadIdx.x / SIDE + SIDE * (i))
#define OWN_COL(j) ((int)threadIdx.x % SIDE + SIDE * (j))
#define MASKED __uint_as_float(0xff800000u)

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

template <class T, int M, int N, class I, class To>
DEVICE void store_tile(T (&tile)[M][N], I first_row, I rows, I first_col, I cols, To to) {
    EACH(i, M) EACH(j, N) {
        const I row = first_row + OWN_ROW(i), col = first_col + OWN_COL(j);
        if (row < rows && col < cols) to(row, col) = tile[i][j];
    }
}

// One head. A tile has `SIDE * M` queries and `TILE` keys, and no more scores than that exist at once.
template <int M, class I, class Q, class K, class V, class Mask> struct Head {
    static const int N = TILE / SIDE;
    I queries, keys, width, value_width;
    bool causal;
    f32 scale;
    Q q;
    K k;
    V v;
    Mask mask;
    Stage<f32>& stage;
    f32 (&shared)[TILE][TILE + 1];

    // The keys that some query of the tile may see.
    DEVICE I seen_by(I query) const { return causal ? smaller(keys, query + SIDE * M + keys - queries) : keys; }

    DEVICE void score(f32 (&scores)[M][N], I query, I key) {
        add_product<true, false>(scores, stage, queries - query, width, keys - key,
            [&](I row, I at) { return q(query + row, at); }, [&](I at, I col) { return k(key + col, at); });
        EACH(i, M) EACH(j, N) {
            const I row = query + OWN_ROW(i), col = key + OWN_COL(j);
            const bool sees = row < queries && col < keys && (!causal || col <= row + keys - queries) && mask(row, col);
            scores[i][j] = sees ? scores[i][j] * scale : MASKED;
        }
    }

    template <class D> DEVICE void weight_gradients(f32 (&gradients)[M][N], D d_out, I query, I key) {
        add_product<true, false>(gradients, stage, queries - query, value_width, keys - key,
            [&](I row, I at) { return d_out(query + row, at); }, [&](I at, I col) { return v(key + col, at); });
    }

    // A query that has seen no key is not shifted, since -inf - -inf is NaN.
    static DEVICE f32 shift_of(f32 peak) { return peak == MASKED ? 0.0f : peak; }
    static DEVICE f32 inverse_of(f32 total) { return total == 0.0f ? 0.0f : 1.0f / total; }
    static DEVICE f32 row_sum(f32 x) { return across<SIDE>(x, [](f32 a, f32 b) { return a + b; }); }

    // Turns a row of scores into powers. Returns what the sums over earlier tiles must shrink by.
    static DEVICE f32 exponentiate(f32 (&scores)[N], f32& peak, f32& total) {
        f32 raised = peak, sum = 0.0f;
        EACH(j, N) raised = larger(raised, scores[j]);
        raised = across<SIDE>(raised, [](f32 a, f32 b) { return larger(a, b); });
        const f32 shrink = expf(peak - shift_of(raised));
        EACH(j, N) sum += scores[j] = expf(scores[j] - shift_of(raised));
        peak = raised;
        total = total * shrink + row_sum(sum);
        return shrink;
    }

    DEVICE void share(f32 (&tile)[M][N]) {
        EACH(i, M) EACH(j, N) shared[OWN_ROW(i)][OWN_COL(j)] = tile[i][j];
        __syncthreads();
    }

    // Adds the tile times the rows of `x` that belong to its keys.
    template <int W, class X> DEVICE void mix(f32 (&sums)[M][W], f32 (&tile)[M][N], X x, I key, I first, I cols) {
        share(tile);
        add_product<true, true>(sums, stage, (I)(SIDE * M), smaller((I)TILE, keys - key), cols - first,
            [&](I row, I at) { return shared[row][at]; }, [&](I at, I col) { return x(key + at, first + col); });
    }

    // Adds the transposed tile times the rows of `x` that belong to its queries.
    template <int W, class X> DEVICE void spread(f32 (&sums)[N][W], f32 (&tile)[M][N], X x, I query, I first, I cols) {
        share(tile);
        add_product<false, true>(sums, stage, (I)TILE, smaller((I)(SIDE * M), queries - query), cols - first,
            [&](I row, I at) { return shared[at][row]; }, [&](I at, I col) { return x(query + at, first + col); });
    }

    // `SIDE * W` features of the result from the `first` on.
    template <int W, class To> DEVICE void attend(I query, I first, To out) {
        f32 unused;
        attend<W>(query, first, out, [&](I, I) -> f32& { return unused; });
    }

    // The same, and each softmax's shift and total.
    template <int W, class To, class S> DEVICE void attend(I query, I first, To out, S softmaxes) {
        f32 sums[M][W] = {}, peak[M], total[M] = {};
        EACH(i, M) peak[i] = MASKED;
        for (I key = 0; key < seen_by(query); key += TILE) {
            f32 powers[M][N] = {};
            score(powers, query, key);
            EACH(i, M) {
                const f32 shrink = exponentiate(powers[i], peak[i], total[i]);
                EACH(j, W) sums[i][j] *= shrink;
            }
            mix(sums, powers, v, key, first, value_width);
        }
        EACH(i, M) EACH(j, W) sums[i][j] *= inverse_of(total[i]);
        store_tile(sums, query, queries, first, value_width, out);
        EACH(i, M) {
            const I row = query + OWN_ROW(i);
            if (first != 0 || OWN_COL(0) != 0 || row >= queries) continue;
            softmaxes(row, 0) = shift_of(peak[i]);
            softmaxes(row, 1) = total[i];
        }
    }

    // For each query: its shift, the inverse of its total, and the weighted mean of its weights' gradients.
    template <class D, class O, class S, class To> DEVICE void summarize(I query, D d_out, O out, S softmaxes, To summary) {
        EACH(i, M) {
            const I row = query + OWN_ROW(i);
            f32 mean = 0.0f;
            for (I col = OWN_COL(0); row < queries && col < value_width; col += SIDE) mean += d_out(row, col) * out(row, col);
            mean = row_sum(mean);
            if (OWN_COL(0) != 0 || row >= queries) continue;
            summary(row, 0) = softmaxes(row, 0);
            summary(row, 1) = inverse_of(softmaxes(row, 1));
            summary(row, 2) = mean;
        }
    }

    // The softmax of a tile, and the gradient of its products.
    template <class D, class S>
    DEVICE void weigh(f32 (&weights)[M][N], f32 (&gradients)[M][N], I query, I key, D d_out, S summary) {
        score(weights, query, key);
        weight_gradients(gradients, d_out, query, key);
        EACH(i, M) {
            const I row = smaller(query + OWN_ROW(i), queries - 1);
            EACH(j, N) {
                weights[i][j] = expf(weights[i][j] - summary(row, 0)) * summary(row, 1);
                gradients[i][j] = (gradients[i][j] - summary(row, 2)) * weights[i][j] * scale;
            }
        }
    }

    template <int W, class D, class S, class To> DEVICE void of_queries(I query, I first, D d_out, S summary, To d_q) {
        f32 sums[M][W] = {};
        for (I key = 0; key < seen_by(query); key += TILE) {
            f32 weights[M][N] = {}, gradients[M][N] = {};
            weigh(weights, gradients, query, key, d_out, summary);
            mix(sums, gradients, k, key, first, width);
        }
        store_tile(sums, query, queries, first, width, d_q);
    }

    template <int W, class D, class S, class ToK, class ToV>
    DEVICE void of_keys(I key, I first, D d_out, S summary, ToK d_k, ToV d_v) {
        f32 key_sums[N][W] = {}, value_sums[N][W] = {};
        for (I query = 0; query < queries; query += SIDE * M) {
            if (key >= seen_by(query)) continue;
            f32 weights[M][N] = {}, gradients[M][N] = {};
            weigh(weights, gradients, query, key, d_out, summary);
            spread(key_sums, gradients, q, query, first, width);
            spread(value_sums, weights, d_out, query, first, value_width);
        }
        store_tile(key_sums, key, keys, first, width, d_k);
        store_tile(value_sums, key, keys, first, value_width, d_v);
    }
};
