// Attention in f32, in terms of the products of tiles.

// One head. A tile has `SIDE * M` queries and `TILE` keys, and no more scores than that exist at once.
template <int M, class I, class Q, class K, class V, class R> struct Head {
    static const int N = TILE / SIDE;
    I queries, keys, width, value_width;
    Q q;
    K k;
    V v;
    R rules;
    Stage<f32>& stage;
    f32 (*shared)[TILE + 1];

    // The tiles of keys that some query of the tile may see.
    DEVICE I first_seen(I query) const { return rules.first_seen(query) / TILE * TILE; }
    DEVICE I end_seen(I query) const { return rules.end_seen_by_any(query, SIDE * M); }

    DEVICE void multiply(f32 (&products)[M][N], I query, I key) {
        add_product<true, false>(products, stage, queries - query, width, keys - key,
            [&](I row, I at) { return q(query + row, at); }, [&](I at, I col) { return k(key + col, at); });
    }

    template <class D> DEVICE void weight_gradients(f32 (&gradients)[M][N], D d_out, I query, I key) {
        add_product<true, false>(gradients, stage, queries - query, value_width, keys - key,
            [&](I row, I at) { return d_out(query + row, at); }, [&](I at, I col) { return v(key + col, at); });
    }

    // Turns a row of scores into powers. Returns what the sums over earlier tiles must shrink by.
    static DEVICE f32 exponentiate(f32 (&scores)[N], f32& peak, f32& total) {
        f32 raised = peak, sum = 0.0f;
        EACH(j, N) raised = larger(raised, scores[j]);
        raised = team_max<SIDE>(raised);
        const f32 shrink = expf(peak - shift_of(raised));
        EACH(j, N) sum += scores[j] = expf(scores[j] - shift_of(raised));
        peak = raised;
        total = total * shrink + team_sum<SIDE>(sum);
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

    // `SIDE * W` features of the result from the `first` on, and each softmax's shift and total.
    template <int W, class To, class S> DEVICE void attend(I query, I first, To out, S softmaxes) {
        f32 sums[M][W] = {}, peak[M], total[M] = {};
        EACH(i, M) peak[i] = MASKED;
        for (I key = first_seen(query); key < end_seen(query); key += TILE) {
            f32 powers[M][N] = {};
            multiply(powers, query, key);
            EACH(i, M) {
                const I row = query + OWN_ROW(i);
                EACH(j, N) powers[i][j] = rules.score(powers[i][j], row, key + OWN_COL(j)).value;
                const f32 shrink = exponentiate(powers[i], peak[i], total[i]);
                EACH(j, N) powers[i][j] = rules.dropped(powers[i][j], row, key + OWN_COL(j));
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
            for (I col = OWN_COL(0); row < queries && col < value_width; col += SIDE) mean += (f32)d_out(row, col) * (f32)out(row, col);
            mean = team_sum<SIDE>(mean);
            if (OWN_COL(0) != 0 || row >= queries) continue;
            summary(row, 0) = softmaxes(row, 0);
            summary(row, 1) = inverse_of(softmaxes(row, 1));
            summary(row, 2) = mean;
        }
    }

    // The softmax of a tile after dropout, and the gradient of its products.
    template <class D, class S>
    DEVICE void weigh(f32 (&weights)[M][N], f32 (&gradients)[M][N], I query, I key, D d_out, S summary) {
        multiply(weights, query, key);
        weight_gradients(gradients, d_out, query, key);
        EACH(i, M) EACH(j, N) {
            const I row = query + OWN_ROW(i), col = key + OWN_COL(j), at = smaller(row, queries - 1);
            const Score score = rules.score(weights[i][j], row, col);
            const f32 weight = expf(score.value - summary(at, 0)) * summary(at, 1);
            weights[i][j] = rules.dropped(weight, row, col);
            gradients[i][j] = (rules.dropped(gradients[i][j], row, col) - summary(at, 2)) * weight * score.slope;
        }
    }

    template <int W, class D, class S, class To> DEVICE void of_queries(I query, I first, D d_out, S summary, To d_q) {
        f32 sums[M][W] = {};
        for (I key = first_seen(query); key < end_seen(query); key += TILE) {
            f32 weights[M][N] = {}, gradients[M][N] = {};
            weigh(weights, gradients, query, key, d_out, summary);
            mix(sums, gradients, k, key, first, width);
        }
        store_tile(sums, query, queries, first, width, d_q);
    }

    template <int W, class D, class S, class ToK, class ToV>
    DEVICE void of_keys(I key, I first, D d_out, S summary, ToK d_k, ToV d_v) {
        f32 key_sums[N][W] = {}, value_sums[N][W] = {};
        const I start = rules.start_within(key, 0) / (SIDE * M) * (SIDE * M), end = rules.end_within(key + TILE - 1, queries);
        for (I query = start; query < end; query += SIDE * M) {
            if (key < first_seen(query) || key >= end_seen(query)) continue;
            f32 weights[M][N] = {}, gradients[M][N] = {};
            weigh(weights, gradients, query, key, d_out, summary);
            spread(key_sums, gradients, q, query, first, width);
            spread(value_sums, weights, d_out, query, first, value_width);
        }
        store_tile(key_sums, key, rules.all_keys, first, width, d_k);
        store_tile(value_sums, key, rules.all_keys, first, value_width, d_v);
    }
};
