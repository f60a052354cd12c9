// Attention in bf16 on tensor cores, with no atomics.
//
// A block owns some rows of one side. Tiles of the other side stream past them through shared memory, the next being fetched
// while one is multiplied.

#define LOG2_E 1.44269504f

// `T` is `WarpTiles` or `WarpgroupTiles`, and a streamed tile has `N` rows. The owned rows are multiplied from registers, or if
// they would not fit there, from shared memory.
template <class T, int N, bool IN_REGISTERS, class I, class R> struct CoreHead {
    static const int STRIPS = T::STRIPS, D = T::D, OWNED = T::OWNED;
    typedef typename T::template Tile<OWNED> OwnedTile;
    typedef typename T::template Tile<N> StreamedTile;
    typedef typename T::template Sums<D> Features;
    typedef typename T::template Sums<N> Scores;
    typedef typename T::template Operand<N> RoundedScores;
    // A number for each of a thread's rows.
    typedef f32 ByRow[STRIPS][2];

    // The rows of the summary, which `of_queries` leaves for `of_keys`. It has a column for each query: the shift of its softmax,
    // the weighted mean of its weights' gradients, and the `inverse` of its total as `weigh` takes it.
    enum { SHIFT, MEAN, INVERSE };

    // The block's shared memory.
    template <int OWNED_TILES> struct Shared {
        OwnedTile owned[OWNED_TILES];
        // Keys and values, or queries and the result's gradient, in two slots that take turns.
        StreamedTile first[2], second[2];
        alignas(16) f32 summary[2][3][N];
    };

    // The block's own rows of one operand.
    struct Owned {
        OwnedTile& tile;
        typename T::template Operand<D> registers;

        DEVICE void load() {
            if constexpr (IN_REGISTERS) EACH(s, STRIPS) EACH(k, D / 16) T::load_strip(registers[s][k], tile, s, k);
        }
        DEVICE void against(Scores& products, StreamedTile& other) {
            if constexpr (IN_REGISTERS) T::against(products, registers, other);
            else T::against(products, tile, other);
        }
    };

    Rows<I> q, k, v;
    R rules;

    static DEVICE int slot_of(I first) { return (u32)first / N % 2; }

    // Whether each visible score is its product times a positive scale. Products are then masked and compared as they are.
    DEVICE bool is_linear() const { return !rules.has_mask_or_bias && rules.cap == 0.0f && rules.scale > 0.0f; }

    // Masks a row outside of the columns from `start` to `end`.
    static DEVICE void keep_columns(Scores& scores, int s, int h, I start, I end) {
        const I own_start = start - T::col_of(0, 0), own_end = end - T::col_of(0, 0);
        EACH(n, N / 8) EACH(e, 2) if (n * 8 + e < own_start || n * 8 + e >= own_end) scores[s][n][2 * h + e] = MASKED;
    }

    // The same row, as a value that the compiler takes for new on each turn of a loop. It would otherwise keep the addresses
    // of the rows' documents in registers, and spill others.
    static DEVICE I afresh(I row) {
        int zero = 0;
        asm volatile("" : "+r"(zero));
        return row + zero;
    }

    // Only tiles on the diagonal or at an end pay for masks.
    DEVICE void mask_keys(Scores& products, I first, I key) const {
        if constexpr (R::HAS_DOCUMENTS) first = afresh(first);
        if (rules.is_plain(first, OWNED, key, N) && rules.is_one_document(first, OWNED, key, N)) return;
        EACH(s, STRIPS) EACH(h, 2) {
            const I query = first + T::row_of(s, 2 * h);
            keep_columns(products, s, h, rules.window || R::HAS_DOCUMENTS ? rules.first_seen(query) - key : 0, rules.end_seen(query) - key);
        }
    }

    // Likewise for a transposed tile.
    DEVICE void mask_queries(Scores& products, I first, I query) const {
        if constexpr (R::HAS_DOCUMENTS) first = afresh(first);
        if (rules.is_plain(query, N, first, OWNED) && rules.is_one_document(first, OWNED, query, N)) return;
        EACH(s, STRIPS) EACH(h, 2) {
            const I key = first + T::row_of(s, 2 * h);
            keep_columns(products, s, h, rules.first_seer(key) - query, key < rules.keys ? rules.end_seer(key) - query : 0);
        }
    }

    // A product's score less the shift, if scores are linear. It must be 0 for the highest, however large that is. So the score is rounded
    // as the shift was, and only a scale that is a power of two leaves nothing to round.
    DEVICE f32 gap(f32 product, f32 shift) const {
        return __float_as_uint(rules.scale) << 9 == 0 ? fmaf(product, rules.scale, -shift) : product * rules.scale - shift;
    }
    // The exponential of a score less the shift. If scores are linear, it takes the product.
    DEVICE f32 power(f32 score, f32 shift) const { return power_of_2((is_linear() ? gap(score, shift) : score - shift) * LOG2_E); }
    DEVICE f32 shift_for(f32 peak) const { return shift_of(is_linear() ? peak * rules.scale : peak); }

    // One step of the online softmax: turns products into weights, and says what the sums over earlier tiles must shrink by.
    DEVICE void exponentiate(Scores& scores, I first, I key, ByRow& peak, ByRow& total, ByRow& shrink) const {
        if (is_linear()) mask_keys(scores, first, key);
        EACH(s, STRIPS) EACH(h, 2) {
            const I query = first + T::row_of(s, 2 * h);
            f32 raised = peak[s][h];
            EACH(n, N / 8) EACH(e, 2) {
                f32& score = scores[s][n][2 * h + e];
                if (!is_linear()) score = rules.score(score, query, key + T::col_of(n, e)).value;
                raised = fmaxf(raised, score);
            }
            raised = across<4>(raised, [](f32 a, f32 b) { return fmaxf(a, b); });
            const f32 shift = shift_for(raised);
            shrink[s][h] = power(peak[s][h], shift);
            peak[s][h] = raised;
            total[s][h] *= shrink[s][h];
            EACH(n, N / 8) EACH(e, 2) {
                const f32 weight = power(scores[s][n][2 * h + e], shift);
                total[s][h] += weight;
                scores[s][n][2 * h + e] = rules.dropped(weight, query, key + T::col_of(n, e));
            }
        }
    }

    static DEVICE void scale_rows(Features& sums, const ByRow& factors) {
        EACH(s, STRIPS) EACH(n, D / 8) EACH(e, 4) sums[s][n][e] *= factors[s][e / 2];
    }

    // For the queries from `first` on. It also gives each softmax's shift and total.
    // The values lag a tile behind the keys, so that tensor cores can mix them during the next tile's softmax.
    template <class S> DEVICE void attend(I first, Rows<I> out, S softmaxes) const {
        Shared<1>& shared = *(Shared<1>*)T::memory();
        const I start = rules.first_seen(first) / N * N, end = rules.end_seen_by_any(first, OWNED);
        const auto fetch_ahead = [&](I key) {
            if (key + N < end) T::fetch(shared.first[slot_of(key + N)], k, key + N);
            T::fetch(shared.second[slot_of(key)], v, key);
        };
        Features sums = {};
        ByRow peak, total = {}, shrink;
        EACH(s, STRIPS) EACH(h, 2) peak[s][h] = MASKED;
        if (start < end) {
            Owned queries = {shared.owned[0]};
            Scores scores = {};
            RoundedScores weights;
            T::fetch(queries.tile, q, first);
            T::fetch(shared.first[slot_of(start)], k, start);
            fetch_ahead(start);
            T::await_tiles();
            queries.load();
            queries.against(scores, shared.first[slot_of(start)]);
            T::template await<0>(scores);
            exponentiate(scores, first, start, peak, total, shrink);
            const auto prepare_mix = [&] {
                T::template await<0>(sums, scores);
                scale_rows(sums, shrink);
                T::round(weights, scores);
            };
            I key = start + N;
            _Pragma("unroll 1") for (; key < end; key += N) {
                // If this came at the end of the loop, the assembler would move its wait ahead of the softmax.
                prepare_mix();
                T::await_tiles();
                fetch_ahead(key);
                // Where nothing overlaps, this order takes fewer registers.
                if (!T::IS_ASYNCHRONOUS) T::mix(sums, weights, shared.second[slot_of(key - N)]);
                queries.against(scores, shared.first[slot_of(key)]);
                if (T::IS_ASYNCHRONOUS) T::mix(sums, weights, shared.second[slot_of(key - N)]);
                T::template await<1>(scores);
                exponentiate(scores, first, key, peak, total, shrink);
            }
            prepare_mix();
            T::await_tiles();
            T::mix(sums, weights, shared.second[slot_of(key - N)]);
            T::template await<0>(sums);
        }
        EACH(s, STRIPS) EACH(h, 2) {
            const I query = first + T::row_of(s, 2 * h);
            const f32 all = team_sum<4>(total[s][h]), shift = shift_for(peak[s][h]);
            shrink[s][h] = inverse_of(all);
            if (query < q.count && LANE % 4 == 0) softmaxes(query, 0) = shift, softmaxes(query, 1) = all;
        }
        scale_rows(sums, shrink);
        T::put(out, first, sums, 1.0f, shared.owned[0]);
        __syncthreads();
    }

    // A product's weight, and the derivative of its score. If scores are linear, the product has been masked, `inverse` is
    // a logarithm to base 2, and the derivative is left to `slope_of_all`.
    DEVICE Score weigh(f32 product, I query, I key, f32 shift, f32 inverse) const {
        if (is_linear()) return {power_of_2(fmaf(gap(product, shift), LOG2_E, inverse)), 1.0f};
        const Score score = rules.score(product, query, key);
        return {power(score.value, shift) * inverse, score.slope};
    }
    DEVICE f32 slope_of_all() const { return is_linear() ? rules.scale : 1.0f; }

    // The dot product of a row of `a` and of `b`, which four neighbouring threads share.
    static DEVICE f32 dot(Rows<I> a, Rows<I> b, I row) {
        f32 sum = 0.0f;
        EACH(turn, (D + 31) / 32) {
            const int col = turn * 32 + LANE % 4 * 8;
            if (row >= a.count || col >= a.width) continue;
            const Pack<bf16, 8> left = load<8>(a.start + row * a.pitch + col), right = load<8>(b.start + row * b.pitch + col);
            EACH(e, 8) sum = fmaf((f32)left.at[e], (f32)right.at[e], sum);
        }
        return team_sum<4>(sum);
    }

    // The summary's rows are padded with zeros to whole pieces of 16 bytes.
    DEVICE I summary_pitch() const { return (q.count + 3) / 4 * 4; }

    // For the queries from `first` on. It also writes their summary.
    template <class S> DEVICE void of_queries(I first, Rows<I> d_out, Rows<I> out, Rows<I> d_q, S softmaxes, f32* summary) const {
        Shared<2>& shared = *(Shared<2>*)T::memory();
        const I start = rules.first_seen(first) / N * N, end = rules.end_seen_by_any(first, OWNED);
        const auto fetch_keys = [&](I key) {
            if (key >= end) return;
            T::fetch(shared.first[slot_of(key)], k, key);
            T::fetch(shared.second[slot_of(key)], v, key);
        };
        Owned queries = {shared.owned[0]}, slopes = {shared.owned[1]};
        T::fetch(queries.tile, q, first);
        T::fetch(slopes.tile, d_out, first);
        fetch_keys(start);
        ByRow shift, mean, inverse;
        EACH(s, STRIPS) EACH(h, 2) {
            const I query = first + T::row_of(s, 2 * h);
            const f32 total = query < q.count ? softmaxes(query, 1) : 0.0f;
            shift[s][h] = query < q.count ? softmaxes(query, 0) : 0.0f;
            mean[s][h] = dot(d_out, out, query);
            inverse[s][h] = is_linear() ? log2f(inverse_of(total)) : inverse_of(total);
        }
        EACH(s, STRIPS) EACH(h, 2) {
            const I query = first + T::row_of(s, 2 * h), pitch = summary_pitch();
            if (query >= pitch || LANE % 4 != 0) continue;
            summary[SHIFT * pitch + query] = shift[s][h];
            summary[MEAN * pitch + query] = mean[s][h];
            summary[INVERSE * pitch + query] = inverse[s][h];
        }
        T::await_tiles();
        queries.load();
        slopes.load();
        Features sums = {};
        Scores weights = {}, gradients = {};
        _Pragma("unroll 1") for (I key = start; key < end; key += N) {
            fetch_keys(key + N);
            queries.against(weights, shared.first[slot_of(key)]);
            slopes.against(gradients, shared.second[slot_of(key)]);
            T::template await<1>(weights);
            if (is_linear()) mask_keys(weights, first, key);
            EACH(s, STRIPS) EACH(n, N / 8) EACH(e, 4) {
                const Score weight = weigh(weights[s][n][e], first + T::row_of(s, e), key + T::col_of(n, e), shift[s][e / 2], inverse[s][e / 2]);
                weights[s][n][e] = weight.value * weight.slope;
            }
            T::template await<0>(gradients, weights);
            EACH(s, STRIPS) EACH(n, N / 8) EACH(e, 4) {
                weights[s][n][e] *= rules.dropped(gradients[s][n][e], first + T::row_of(s, e), key + T::col_of(n, e)) - mean[s][e / 2];
            }
            RoundedScores rounded;
            T::round(rounded, weights);
            T::mix(sums, rounded, shared.first[slot_of(key)]);
            T::template await<0>(sums);
            T::await_tiles();
        }
        T::put(d_q, first, sums, slope_of_all(), shared.owned[0]);
        __syncthreads();
    }

    // Starts to copy the columns from `query` on. A plain load would hold the block up for a trip to memory on every turn.
    DEVICE void fetch_summary(f32 (&to)[3][N], const f32* summary, I query) const {
        const int row = threadIdx.x / (N / 4), col = threadIdx.x % (N / 4) * 4;
        if (row > INVERSE) return;
        copy_later(&to[row][col], summary + row * summary_pitch() + query + col, query + col < q.count);
    }

    // For the keys from `first` on. Its tiles of scores are transposed. A wide head has registers for only one gradient at a time.
    template <bool OF_KEYS, bool OF_VALUES> DEVICE void of_keys(I first, Rows<I> d_out, Rows<I> d_k, Rows<I> d_v, const f32* summary) const {
        Shared<2>& shared = *(Shared<2>*)T::memory();
        const I start = rules.first_seer(first) / N * N, end = first < k.count ? rules.end_seer(first + OWNED - 1) : 0;
        const auto fetch_queries = [&](I query) {
            if (query >= end) return;
            T::fetch(shared.first[slot_of(query)], q, query);
            T::fetch(shared.second[slot_of(query)], d_out, query);
            fetch_summary(shared.summary[slot_of(query)], summary, query);
        };
        Owned keys = {shared.owned[0]}, values = {shared.owned[1]};
        T::fetch(keys.tile, k, first);
        if (OF_KEYS) T::fetch(values.tile, v, first);
        fetch_queries(start);
        T::await_tiles();
        keys.load();
        if (OF_KEYS) values.load();
        Features key_sums = {}, value_sums = {};
        Scores weights = {}, gradients = {};
        _Pragma("unroll 1") for (I query = start; query < end; query += N) {
            const int slot = slot_of(query);
            const auto summary_of = [&](int row, int n, int e) { return load<2>(&shared.summary[slot][row][T::col_of(n, 0)]).at[e % 2]; };
            fetch_queries(query + N);
            keys.against(weights, shared.first[slot]);
            if (OF_KEYS) values.against(gradients, shared.second[slot]);
            T::template await<OF_KEYS>(weights);
            if (is_linear()) mask_queries(weights, first, query);
            Scores kept;
            EACH(s, STRIPS) EACH(n, N / 8) EACH(e, 4) {
                const I row = query + T::col_of(n, e), key = first + T::row_of(s, e);
                const Score weight = weigh(weights[s][n][e], row, key, summary_of(SHIFT, n, e), summary_of(INVERSE, n, e));
                kept[s][n][e] = rules.dropped(weight.value, row, key);
                weights[s][n][e] = weight.value * weight.slope;
            }
            RoundedScores rounded_weights, rounded_gradients;
            if constexpr (OF_VALUES) {
                T::round(rounded_weights, kept);
                T::mix(value_sums, rounded_weights, shared.second[slot]);
            }
            if constexpr (OF_KEYS) {
                T::template await<OF_VALUES>(gradients);
                EACH(s, STRIPS) EACH(n, N / 8) EACH(e, 4) {
                    const f32 gradient = rules.dropped(gradients[s][n][e], query + T::col_of(n, e), first + T::row_of(s, e));
                    weights[s][n][e] *= gradient - summary_of(MEAN, n, e);
                }
                T::round(rounded_gradients, weights);
                T::mix(key_sums, rounded_gradients, shared.first[slot]);
                T::template await<0>(key_sums);
            }
            if (OF_VALUES) T::template await<0>(value_sums);
            T::await_tiles();
        }
        if (OF_KEYS) T::put(d_k, first, key_sums, slope_of_all(), shared.owned[0]);
        if (OF_VALUES) T::put(d_v, first, value_sums, 1.0f, shared.owned[1]);
        __syncthreads();
    }
};
