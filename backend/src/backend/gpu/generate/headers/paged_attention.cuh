// Attention of single queries to a paged KV cache, as in decoding.
//
// A block takes `GROUP` query heads that share a key head, so each page is read once for them all. Its warps take pages in turn,
// and a long sequence is split among `SPLITS` blocks. A warp leaves a part for each head at the start of shared memory: its
// weighted sums of the values, and after those its largest score and its total. A split's parts are alike.

// One for each warp.
const int PAGES_A_TURN = THREADS / 32;

// The keys that one query sees.
template <class I> struct Visible {
    I first, end;

    DEVICE Visible(I length, I later_queries, I window) {
        end = larger((I)0, length - later_queries);
        first = window ? larger((I)0, end - window) : 0;
    }
    DEVICE I first_page() const { return first / PAGE; }
    DEVICE I end_page() const { return (end + PAGE - 1) / PAGE; }
    // The splits that have any work. Without keys, the first writes zeros.
    DEVICE I splits(I most) const { return smaller(most, larger((I)1, (end_page() - first_page() + PAGES_A_TURN - 1) / PAGES_A_TURN)); }
};

// `block_of(page)` numbers the key head's part of the sequence's page, and `score(product, head, key)` applies the options.
template <int GROUP, int DIM, int VALUE_DIM, int SPLITS, class I, class Q, class E, class Block, class ToScore>
DEVICE void attend_in_f32(Visible<I> seen, I split, const Q* q, const E* keys, const E* values, Block block_of, ToScore score) {
    const int COLS = (VALUE_DIM + 31) / 32, PITCH = VALUE_DIM + 2, thread = threadIdx.x, lane = thread % 32, warp = thread / 32;
    await_previous();
    f32* of_warps = SHARED(f32, 0);
    f32* queries = of_warps + GROUP * PAGES_A_TURN * PITCH;
    f32* weights = queries + GROUP * DIM + warp * GROUP * PAGE;
    for (int at = thread; at < GROUP * DIM; at += THREADS) queries[at] = (f32)q[at];
    __syncthreads();

    // Each lane has a position for the scores, and some features for the sums.
    f32 peaks[GROUP], totals[GROUP] = {}, sums[GROUP][COLS] = {};
    EACH(g, GROUP) peaks[g] = MASKED;
    for (I turn = seen.first_page() + split * PAGES_A_TURN; turn < seen.end_page(); turn += SPLITS * PAGES_A_TURN) {
        const I page = turn + warp, key = page * PAGE + lane;
        const bool has_page = page < seen.end_page();
        const u64 block = has_page ? block_of(page) : 0;
        f32 products[GROUP] = {};
        if (has_page) {
            const E* column = keys + block * (DIM * PAGE) + lane;
            _Pragma("unroll 32") for (int at = 0; at < DIM; at++) {
                const f32 feature = (f32)column[at * PAGE];
                EACH(g, GROUP) products[g] = fmaf(queries[g * DIM + at], feature, products[g]);
            }
        }
        EACH(g, GROUP) {
            const f32 own = key >= seen.first && key < seen.end ? score(products[g], g, key) : MASKED;
            const f32 peak = larger(peaks[g], team_max<32>(own));
            const f32 power = expf(own - shift_of(peak)), fading = expf(peaks[g] - shift_of(peak));
            peaks[g] = peak, totals[g] = fmaf(totals[g], fading, power), weights[g * PAGE + lane] = power;
            EACH(c, COLS) sums[g][c] *= fading;
        }
        __syncthreads();
        // The other slots may hold anything, and a weight of 0 would not hide a NaN.
        const int from = larger((I)0, seen.first - page * PAGE), to = smaller((I)PAGE, seen.end - page * PAGE);
        const E* rows = values + block * (PAGE * VALUE_DIM) + lane;
        _Pragma("unroll 8") for (int at = from; at < to; at++) {
            EACH(c, COLS) {
                const f32 value = c * 32 + lane < VALUE_DIM ? (f32)rows[at * VALUE_DIM + c * 32] : 0.0f;
                EACH(g, GROUP) sums[g][c] = fmaf(weights[g * PAGE + at], value, sums[g][c]);
            }
        }
        __syncthreads();
    }

    EACH(g, GROUP) {
        f32* own = of_warps + (g * PAGES_A_TURN + warp) * PITCH;
        const f32 total = team_sum<32>(totals[g]);
        EACH(c, COLS) if (c * 32 + lane < VALUE_DIM) own[c * 32 + lane] = sums[g][c];
        if (lane == 0) own[VALUE_DIM] = peaks[g], own[VALUE_DIM + 1] = total;
    }
}

// Feature `col` of the first `count` of `MOST` parts, joined. The loops are unrolled, so that all their loads are on their way at once.
template <int MOST, int VALUE_DIM> DEVICE Joined<1> join_parts(const f32* parts, int count, int col) {
    Joined<1> joined = {{}, MASKED, 0.0f};
    EACH(at, MOST) joined.peak = larger(joined.peak, parts[smaller(at, count - 1) * (VALUE_DIM + 2) + VALUE_DIM]);
    EACH(at, MOST) {
        const f32* part = parts + smaller(at, count - 1) * (VALUE_DIM + 2);
        const f32 share = at < count ? expf(part[VALUE_DIM] - shift_of(joined.peak)) : 0.0f;
        joined.total = fmaf(share, part[VALUE_DIM + 1], joined.total);
        joined.sums[0] = fmaf(share, part[col], joined.sums[0]);
    }
    return joined;
}

// The sum of a softmax's powers. `sinks` may be null.
DEVICE f32 total_with_sink(const Joined<1>& joined, const f32* sinks, int g) {
    return sinks ? joined.total + expf(sinks[g] - shift_of(joined.peak)) : joined.total;
}

// Joins the warps' parts. If there are several `splits`, the last of them to get here joins theirs, so that needs no launch.
template <int GROUP, int VALUE_DIM, int SPLITS, class Out>
DEVICE void finish_split(int split, int splits, f32* parts, u64* counter, const f32* sinks, Out* out) {
    const int PITCH = VALUE_DIM + 2;
    __syncthreads();
    for (int at = threadIdx.x; at < GROUP * VALUE_DIM; at += THREADS) {
        const int g = at / VALUE_DIM, col = at % VALUE_DIM;
        const Joined<1> joined = join_parts<PAGES_A_TURN, VALUE_DIM>(SHARED(f32, 0) + g * PAGES_A_TURN * PITCH, PAGES_A_TURN, col);
        if (SPLITS == 1 || splits == 1) {
            out[at] = joined.sums[0] * inverse_of(total_with_sink(joined, sinks, g));
            continue;
        }
        f32* part = parts + (g * SPLITS + split) * PITCH;
        part[col] = joined.sums[0];
        if (col == 0) part[VALUE_DIM] = joined.peak, part[VALUE_DIM + 1] = joined.total;
    }
    __syncthreads();
    if (SPLITS == 1 || splits == 1 || !is_last_block(counter, splits)) return;
    for (int at = threadIdx.x; at < GROUP * VALUE_DIM; at += THREADS) {
        const Joined<1> joined = join_parts<SPLITS, VALUE_DIM>(parts + at / VALUE_DIM * SPLITS * PITCH, splits, at % VALUE_DIM);
        out[at] = joined.sums[0] * inverse_of(total_with_sink(joined, sinks, at / VALUE_DIM));
    }
}
