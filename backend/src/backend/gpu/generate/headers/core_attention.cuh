// Attention in bf16 on tensor cores, with no atomics.
//
// Each warp owns 16 rows, which it keeps in registers. Tiles of the other side stream past them through shared memory,
// the next being fetched while one is multiplied.


// A matrix whose rows are contiguous and aligned to 16 bytes. Outside of it, elements count as 0.
template <class I> struct Rows {
    bf16* start;
    I pitch, count;
    int width;
};

// `D` has room for the features of a key and of a value, and a tile has `N` rows. Both are multiples of 16.
template <int WARPS, int D, int N, class I, class R> struct CoreHead {
    static const int OWNED = WARPS * 16;
    // The longer rows keep the eight of a matrix in different banks.
    typedef bf16 Tile[N][D + 8];
    typedef u32 Operand[D / 16][4];
    typedef f32 Features[D / 8][4];
    typedef f32 Scores[N / 8][4];
    struct Stage {
        Tile first, second;
        f32 shift[N], inverse[N], mean[N];
    };

    Rows<I> q, k, v;
    R rules;

    // The row of the element `e` of a thread's sums among those that the block owns, and the column of `sums[n][e]`.
    static DEVICE int row_of(int e) { return (int)threadIdx.x / 32 * 16 + LANE / 4 + e / 2 * 8; }
    static DEVICE int col_of(int n, int e) { return n * 8 + LANE % 4 * 2 + e % 2; }
    static DEVICE Stage& stage_of(I first) { return SHARED(Stage, 0)[first / N % 2]; }
    static DEVICE f32 power(f32 x) { return power_of_2(x * 1.44269504f); }
    static DEVICE f32 half_of(u32 pair, int h) { return __uint_as_float(h ? pair & 0xffff0000u : pair << 16); }

    static DEVICE void fetch(Tile& to, Rows<I> from, I first) {
        EACH(turn, (N * D / 8 + WARPS * 32 - 1) / (WARPS * 32)) {
            const int at = turn * WARPS * 32 + threadIdx.x, row = at / (D / 8), col = at % (D / 8) * 8;
            const bool exists = first + row < from.count && col < from.width;
            if (row < N) copy_later(&to[row][col], from.start + (exists ? (first + row) * from.pitch + col : 0), exists);
        }
    }

    static DEVICE void own(Operand& to, Rows<I> from, I first) {
        EACH(k, D / 16) EACH(e, 4) {
            const I row = first + row_of(e % 2 * 2), col = col_of(2 * k + e / 2, 0);
            to[k][e] = row < from.count && col < from.width ? *(const u32*)(from.start + row * from.pitch + col) : 0;
        }
    }

    static DEVICE void put(Rows<I> to, I first, Features& sums) {
        EACH(n, D / 8) EACH(h, 2) {
            const I row = first + row_of(2 * h), col = col_of(n, 0);
            if (row < to.count && col < to.width) *(u32*)(to.start + row * to.pitch + col) = pack(sums[n][2 * h], sums[n][2 * h + 1]);
        }
    }

    // sums += a times the transposed tile
    static DEVICE void against(Scores& sums, Operand& a, const Tile& tile) {
        EACH(k, D / 16) EACH(n, N / 16) {
            u32 b[4];
            load_matrices<false>(b, &tile[n * 16 + LANE / 16 * 8 + LANE % 8][k * 16 + LANE / 8 % 2 * 8]);
            EACH(h, 2) mma(sums[2 * n + h], a[k], b[2 * h], b[2 * h + 1]);
        }
    }

    // sums += weights times the tile. Two neighbouring results have the layout of one left operand, so they stay in registers.
    static DEVICE void mix(Features& sums, Scores& weights, const Tile& tile) {
        EACH(k, N / 16) {
            u32 a[4], b[4];
            EACH(e, 4) a[e] = pack(weights[2 * k + e / 2][e % 2 * 2], weights[2 * k + e / 2][e % 2 * 2 + 1]);
            EACH(n, D / 16) {
                load_matrices<true>(b, &tile[k * 16 + LANE % 16][n * 16 + LANE / 16 * 8]);
                EACH(h, 2) mma(sums[2 * n + h], a, b[2 * h], b[2 * h + 1]);
            }
        }
    }

    DEVICE void fetch_keys(I key, I end) const {
        if (key >= end) return;
        fetch(stage_of(key).first, k, key);
        fetch(stage_of(key).second, v, key);
    }

    // For the queries from `first` on. It also gives each softmax's shift and total.
    template <class S> DEVICE void attend(I first, Rows<I> out, S softmaxes) const {
        const I start = rules.first_seen(first) / N * N, end = rules.end_seen_by_any(first, OWNED);
        Operand mine;
        Features sums = {};
        f32 peak[2] = {MASKED, MASKED}, total[2] = {};
        fetch_keys(start, end);
        own(mine, q, first);
        for (I key = start; key < end; key += N) {
            await_copies();
            fetch_keys(key + N, end);
            Scores scores = {};
            against(scores, mine, stage_of(key).first);
            // Only tiles on the diagonal or at an end pay for the rules.
            if (rules.is_plain(first, OWNED, key, N)) {
                EACH(n, N / 8) EACH(e, 4) scores[n][e] *= rules.scale;
            } else {
                EACH(n, N / 8) EACH(e, 4) scores[n][e] = rules.score(scores[n][e], first + row_of(e), key + col_of(n, e)).value;
            }
            EACH(h, 2) {
                f32 raised = peak[h];
                EACH(n, N / 8) raised = fmaxf(raised, fmaxf(scores[n][2 * h], scores[n][2 * h + 1]));
                raised = team_max<4>(raised);
                const f32 shift = shift_of(raised), shrink = power(peak[h] - shift);
                peak[h] = raised;
                total[h] *= shrink;
                EACH(n, N / 8) EACH(e, 2) {
                    const f32 weight = power(scores[n][2 * h + e] - shift);
                    total[h] += weight;
                    scores[n][2 * h + e] = rules.dropped(weight, first + row_of(2 * h), key + col_of(n, e));
                }
                EACH(n, D / 8) EACH(e, 2) sums[n][2 * h + e] *= shrink;
            }
            mix(sums, scores, stage_of(key).second);
        }
        EACH(h, 2) {
            const I query = first + row_of(2 * h);
            const f32 all = team_sum<4>(total[h]), inverse = inverse_of(all);
            EACH(n, D / 8) EACH(e, 2) sums[n][2 * h + e] *= inverse;
            if (query < q.count && LANE % 4 == 0) softmaxes(query, 0) = shift_of(peak[h]), softmaxes(query, 1) = all;
        }
        put(out, first, sums);
        __syncthreads();
    }

    // Turns a product into its weight after dropout, and the gradient of that weight into the gradient of the product.
    template <bool IS_PLAIN> DEVICE void weigh(f32& product, f32& gradient, I query, I key, f32 shift, f32 inverse, f32 mean) const {
        const Score score = IS_PLAIN ? Score{product * rules.scale, rules.scale} : rules.score(product, query, key);
        const f32 weight = power(score.value - shift) * inverse;
        product = rules.dropped(weight, query, key);
        gradient = (rules.dropped(gradient, query, key) - mean) * weight * score.slope;
    }

    // It also writes the summary that `of_keys` needs: each query's shift, the inverse of its total, and the weighted mean of
    // its weights' gradients.
    template <class S, class To> DEVICE void of_queries(I first, Rows<I> d_out, Rows<I> out, Rows<I> d_q, S softmaxes, To summary) const {
        const I start = rules.first_seen(first) / N * N, end = rules.end_seen_by_any(first, OWNED);
        Operand mine, slopes;
        Features sums = {};
        f32 shift[2] = {}, inverse[2] = {}, mean[2] = {};
        fetch_keys(start, end);
        own(slopes, d_out, first);
        own(mine, out, first);
        EACH(k, D / 16) EACH(e, 4) EACH(h, 2) mean[e % 2] += half_of(mine[k][e], h) * half_of(slopes[k][e], h);
        own(mine, q, first);
        EACH(h, 2) {
            const I query = first + row_of(2 * h);
            mean[h] = team_sum<4>(mean[h]);
            if (query >= q.count) continue;
            shift[h] = softmaxes(query, 0);
            inverse[h] = inverse_of(softmaxes(query, 1));
            if (LANE % 4 == 0) summary(query, 0) = shift[h], summary(query, 1) = inverse[h], summary(query, 2) = mean[h];
        }
        for (I key = start; key < end; key += N) {
            await_copies();
            fetch_keys(key + N, end);
            Scores weights = {}, gradients = {};
            against(weights, mine, stage_of(key).first);
            against(gradients, slopes, stage_of(key).second);
#define WEIGH(is_plain) EACH(n, N / 8) EACH(e, 4) \
    weigh<is_plain>(weights[n][e], gradients[n][e], first + row_of(e), key + col_of(n, e), shift[e / 2], inverse[e / 2], mean[e / 2])
            if (rules.is_plain(first, OWNED, key, N)) WEIGH(true);
            else WEIGH(false);
#undef WEIGH
            mix(sums, gradients, stage_of(key).first);
        }
        put(d_q, first, sums);
        __syncthreads();
    }

    template <class S> DEVICE void fetch_queries(I query, I end, Rows<I> d_out, S summary) const {
        if (query >= end) return;
        Stage& stage = stage_of(query);
        fetch(stage.first, q, query);
        fetch(stage.second, d_out, query);
        if (threadIdx.x >= N) return;
        const I own = query + threadIdx.x;
        stage.shift[threadIdx.x] = own < q.count ? summary(own, 0) : 0.0f;
        stage.inverse[threadIdx.x] = own < q.count ? summary(own, 1) : 0.0f;
        stage.mean[threadIdx.x] = own < q.count ? summary(own, 2) : 0.0f;
    }

    // For the keys from `first` on. Its tiles of scores are transposed.
    template <class S> DEVICE void of_keys(I first, Rows<I> d_out, Rows<I> d_k, Rows<I> d_v, S summary) const {
        const I start = rules.first_seer(first) / N * N, end = first < k.count ? rules.end_seer(first + OWNED - 1) : 0;
        Operand my_keys, my_values;
        Features key_sums = {}, value_sums = {};
        fetch_queries(start, end, d_out, summary);
        own(my_keys, k, first);
        own(my_values, v, first);
        for (I query = start; query < end; query += N) {
            await_copies();
            fetch_queries(query + N, end, d_out, summary);
            const Stage& stage = stage_of(query);
            Scores weights = {}, gradients = {};
            against(weights, my_keys, stage.first);
            against(gradients, my_values, stage.second);
#define WEIGH(is_plain) EACH(n, N / 8) EACH(e, 4) \
    weigh<is_plain>(weights[n][e], gradients[n][e], query + col_of(n, e), first + row_of(e), \
        stage.shift[col_of(n, e)], stage.inverse[col_of(n, e)], stage.mean[col_of(n, e)])
            if (rules.is_plain(query, N, first, OWNED)) WEIGH(true);
            else WEIGH(false);
#undef WEIGH
            mix(value_sums, weights, stage.second);
            mix(key_sums, gradients, stage.first);
        }
        put(d_k, first, key_sums);
        put(d_v, first, value_sums);
        __syncthreads();
    }
};
