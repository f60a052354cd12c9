// `attend_in_f32` on tensor cores, for up to 8 heads. Needs sm_80.
//
// The heads are the rows of `mma`. Its columns and its depth may stand in any order, so the keys and values go from their pages straight
// to registers, and all of a page's loads are on their way at once. Lane 4 g + t has the scores of head g for the positions 8 t to 8 t + 7.

// Starts to bring a page of each kind to the second-level cache, which may come before `await_previous`.
template <int DIM, int VALUE_DIM, class E> DEVICE void prefetch_page(const E* keys, const E* values, u64 block) {
    const int LINE = 128 / sizeof(E);
    for (int at = LANE * LINE; at < DIM * PAGE; at += 32 * LINE) prefetch(keys + block * (DIM * PAGE) + at);
    for (int at = LANE * LINE; at < VALUE_DIM * PAGE; at += 32 * LINE) prefetch(values + block * (VALUE_DIM * PAGE) + at);
}

template <int GROUP, int DIM, int VALUE_DIM, int SPLITS, class I, class Q, class E, class Block, class ToScore>
DEVICE void attend_on_cores(Visible<I> seen, I split, const Q* q, const E* keys, const E* values, Block block_of, ToScore score) {
    // The neighbouring features of the values that a lane loads at once.
    const int RUN = VALUE_DIM % 64 == 0 ? 8 : VALUE_DIM % 32 == 0 ? 4 : 2, RUNS = VALUE_DIM / (8 * RUN);
    const int g = LANE / 4, t = LANE % 4, warp = threadIdx.x / 32;
    I page = seen.first_page() + split * PAGES_A_TURN + warp;
    u64 block = page < seen.end_page() ? block_of(page) : 0;
    if (page < seen.end_page()) prefetch_page<DIM, VALUE_DIM>(keys, values, block);
    await_previous();

    u32 queries[DIM / 16][4] = {};
    if (g < GROUP) EACH(step, DIM / 16) {
        const auto own = load<4>(q + g * DIM + step * 16 + t * 4);
        EACH(i, 2) queries[step][2 * i] = pack((f32)own.at[2 * i], (f32)own.at[2 * i + 1]);
    }
    f32 peak = MASKED, total = 0, sums[RUNS][RUN][4] = {};
    _Pragma("unroll 1") while (page < seen.end_page()) {
        const E* own_keys = keys + block * (DIM * PAGE) + t * 4 * PAGE + g * 4;
        const E* own_values = values + block * (PAGE * VALUE_DIM) + t * 8 * VALUE_DIM + g * RUN;
        const I first = page * PAGE + t * 8;
        auto is_seen = [&](int i) { return first + i >= seen.first && first + i < seen.end; };
        // The other slots may hold anything, and a weight of 0 would not hide a NaN.
        auto values_of = [&](int run, Pack<E, RUN> (&to)[8]) {
            EACH(i, 8) to[i] = is_seen(i) ? load<RUN>(own_values + i * VALUE_DIM + run * 8 * RUN) : Pack<E, RUN>{};
        };
        Pack<E, RUN> rows[8];
        values_of(0, rows);
        page += SPLITS * PAGES_A_TURN;
        if (page < seen.end_page()) block = block_of(page);

        f32 products[4][4] = {};
        EACH(step, DIM / 16) {
            Pack<E, 4> features[4];
            EACH(i, 4) features[i] = load<4>(own_keys + (step * 16 + i) * PAGE);
            auto pair = [&](int i, int j) { return pack((f32)features[i].at[j], (f32)features[i + 1].at[j]); };
            EACH(j, 4) mma(products[j], queries[step], pair(0, j), pair(2, j));
        }
        if (page < seen.end_page()) prefetch_page<DIM, VALUE_DIM>(keys, values, block);

        f32 weights[8], raised = peak;
        EACH(i, 8) {
            weights[i] = g < GROUP && is_seen(i) ? score(products[i % 4][i / 4], g, first + i) : MASKED;
            raised = larger(raised, weights[i]);
        }
        raised = team_max<4>(raised);
        const f32 fading = __expf(peak - shift_of(raised));
        peak = raised, total *= fading;
        EACH(i, 8) total += weights[i] = __expf(weights[i] - shift_of(peak));

        EACH(run, RUNS) {
            if (run > 0) values_of(run, rows);
            EACH(j, RUN) {
                EACH(e, 2) sums[run][j][e] *= fading;
                auto pair = [&](int i) { return pack((f32)rows[i].at[j], (f32)rows[i + 1].at[j]); };
                EACH(half, 2) {
                    const f32* own = weights + 4 * half;
                    const u32 left[4] = {pack(own[0], own[1]), 0, pack(own[2], own[3]), 0};
                    mma(sums[run][j], left, pair(4 * half), pair(4 * half + 2));
                }
            }
        }
    }

    total = team_sum<4>(total);
    if (g >= GROUP) return;
    f32* own = SHARED(f32, 0) + (g * PAGES_A_TURN + warp) * (VALUE_DIM + 2);
    EACH(run, RUNS) EACH(e, 2) EACH(j, RUN) own[(run * 8 + 2 * t + e) * RUN + j] = sums[run][j][e];
    if (t == 0) own[VALUE_DIM] = peak, own[VALUE_DIM + 1] = total;
}
