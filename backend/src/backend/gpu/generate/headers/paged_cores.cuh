// `attend_in_f32` on tensor cores, for up to 8 heads. Needs sm_80.
//
// The rows, columns and depth of `mma` may stand in any order, so the keys and values go from their pages straight
// to registers. Lane 4 g + t has the scores of head g for the positions 8 t to 8 t + 7.

// Starts to bring a key head's part of a page to the second-level cache, which may come before `await_previous`.
template <int DIM, class E> DEVICE void prefetch_page(const E* pages, u64 block) {
    const int LINE = 128 / sizeof(E), LINES = DIM * PAGE / LINE;
    EACH(i, (LINES + 31) / 32) prefetch(pages + block * (DIM * PAGE) + (i * 32 + threadIdx.x % 32) % LINES * LINE);
}

// `N` neighbours in a page, kept as words so that a compiler does not give each half a register.
template <class E, int N> struct Neighbours {
    static const int WORDS = N * sizeof(E) / 4, PIECE = WORDS < 4 ? WORDS : 4;
    Words<PIECE> pieces[WORDS / PIECE];

    DEVICE void load(const E* from, bool exists) {
        EACH(i, WORDS / PIECE) pieces[i] = exists ? ((const Words<PIECE>*)from)[i] : Words<PIECE>{};
    }
    DEVICE f32 at(int which) const {
        const int byte = which * sizeof(E);
        const u32 word = pieces[byte / 4 / PIECE].at[byte / 4 % PIECE];
        if constexpr (sizeof(E) == 4) return __uint_as_float(word);
        else {
            E element;
            element.bits = word >> byte % 4 * 8;
            return (f32)element;
        }
    }
};

template <int GROUP, int DIM, int VALUE_DIM, int SPLITS, class I, class Q, class E, class Block, class ToScore>
DEVICE void attend_on_cores(Visible<I> seen, I split, const Q* q, const E* keys, const E* values, Block block_of, ToScore score) {
    // The neighbouring features of the values that a lane loads at once.
    const int RUN = VALUE_DIM % 64 == 0 ? 8 : VALUE_DIM % 32 == 0 ? 4 : 2, RUNS = VALUE_DIM / (8 * RUN);
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4, warp = threadIdx.x / 32;
    I page = seen.first_page() + split * PAGES_A_TURN + warp;
    u64 block = page < seen.end_page() ? block_of(page) : 0;
    if (page < seen.end_page()) prefetch_page<DIM>(keys, block), prefetch_page<VALUE_DIM>(values, block);
    await_previous();

    u32 queries[DIM / 16][4] = {};
    if (g < GROUP) EACH(step, DIM / 16) {
        const auto own = load<4>(q + g * DIM + step * 16 + t * 4);
        EACH(i, 2) queries[step][2 * i] = pack((f32)own.at[2 * i], (f32)own.at[2 * i + 1]);
    }
    f32 peak = MASKED, total = 0, sums[RUNS][RUN / 2][4] = {};
    _Pragma("unroll 1") while (page < seen.end_page()) {
        const E* own_keys = keys + block * (DIM * PAGE) + t * 4 * PAGE + g * 4;
        const E* own_values = values + block * (PAGE * VALUE_DIM) + t * 8 * VALUE_DIM + g * RUN;
        const I first = page * PAGE + t * 8;
        auto is_seen = [&](int i) { return first + i >= seen.first && first + i < seen.end; };
        // The other slots may hold anything, and a weight of 0 would not hide a NaN.
        auto values_of = [&](int run, Neighbours<E, RUN> (&to)[8]) {
            EACH(i, 8) to[i].load(own_values + i * VALUE_DIM + run * 8 * RUN, is_seen(i));
        };
        page += SPLITS * PAGES_A_TURN;

        f32 products[4][4] = {};
        EACH(step, DIM / 16) {
            Neighbours<E, 4> features[4];
            EACH(i, 4) features[i].load(own_keys + (step * 16 + i) * PAGE, true);
            auto pair = [&](int i, int j) { return pack(features[i].at(j), features[i + 1].at(j)); };
            EACH(j, 4) mma(products[j], queries[step], pair(0, j), pair(2, j));
        }
        // The branch also keeps the compiler from loading the values with the keys, for which it lacks the registers.
        if (page < seen.end_page()) {
            block = block_of(page);
            prefetch_page<DIM>(keys, block), prefetch_page<VALUE_DIM>(values, block);
        }
        Neighbours<E, RUN> rows[8];
        values_of(0, rows);

        f32 weights[8], raised = peak;
        EACH(i, 8) {
            weights[i] = g < GROUP && is_seen(i) ? score(products[i % 4][i / 4], g, first + i) : MASKED;
            raised = larger(raised, weights[i]);
        }
        raised = team_max<4>(raised);
        const f32 fading = __expf(peak - shift_of(raised));
        peak = raised, total *= fading;
        EACH(i, 8) total += weights[i] = __expf(weights[i] - shift_of(peak));

        // Now the features are the rows and the heads the columns, so no register holds padding.
        f32 fadings[2];
        EACH(e, 2) fadings[e] = __shfl_sync(0xffffffffu, fading, 8 * t + 4 * e);
        EACH(run, RUNS) {
            if (run > 0) values_of(run, rows);
            auto pair = [&](int i, int j) { return pack(rows[i].at(j), rows[i + 1].at(j)); };
            EACH(j, RUN / 2) {
                EACH(e, 4) sums[run][j][e] *= fadings[e % 2];
                EACH(half, 2) {
                    const int i = 4 * half;
                    const u32 left[4] = {pair(i, 2 * j), pair(i, 2 * j + 1), pair(i + 2, 2 * j), pair(i + 2, 2 * j + 1)};
                    mma(sums[run][j], left, pack(weights[i], weights[i + 1]), pack(weights[i + 2], weights[i + 3]));
                }
            }
        }
    }

    auto part_of = [&](int head) { return SHARED(f32, 0) + (head * PAGES_A_TURN + warp) * (VALUE_DIM + 2); };
    total = team_sum<4>(total);
    if (g < GROUP && t == 0) part_of(g)[VALUE_DIM] = peak, part_of(g)[VALUE_DIM + 1] = total;
    EACH(run, RUNS) EACH(j, RUN / 2) EACH(e, 4) {
        if (2 * t + e % 2 < GROUP) part_of(2 * t + e % 2)[(run * 8 + g) * RUN + 2 * j + e / 2] = sums[run][j][e];
    }
}
