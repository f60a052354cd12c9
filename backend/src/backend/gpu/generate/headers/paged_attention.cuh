// Attention of single queries to a paged KV cache, as in decoding.
//
// A block takes `GROUP` query heads that share a key head, so each page is read once for them all. Its warps take pages in turn,
// and a long sequence is split among `SPLITS` blocks. A split leaves, for each head, its weighted sums of the values, and after
// those its largest score and its total.

#define WARPS (THREADS / 32)

// The keys that one query sees.
template <class I> struct Visible {
    I first, end;

    DEVICE Visible(I length, I later_queries, I window) {
        end = larger((I)0, length - later_queries);
        first = window ? larger((I)0, end - window) : 0;
    }
    DEVICE I first_page() const { return first / PAGE; }
    DEVICE I end_page() const { return (end + PAGE - 1) / PAGE; }
    // The splits that get any page.
    DEVICE I splits(I most) const { return smaller(most, (end_page() - first_page() + WARPS - 1) / WARPS); }
};

// `block_of(page)` numbers the key head's part of the sequence's page, and `score(product, head, key)` applies the options.
template <int GROUP, int DIM, int VALUE_DIM, int SPLITS, class I, class Q, class E, class Block, class ToScore>
DEVICE void attend_to_pages(Visible<I> seen, I split, const Q* q, const E* keys, const E* values, Block block_of, ToScore score,
                            f32* parts) {
    const int COLS = (VALUE_DIM + 31) / 32, PITCH = VALUE_DIM + 2, thread = threadIdx.x, lane = thread % 32, warp = thread / 32;
    if (split >= seen.splits(SPLITS)) return;
    f32* queries = SHARED(f32, 0);
    f32* weights = queries + GROUP * DIM + warp * GROUP * PAGE;
    f32* of_warps = queries + GROUP * DIM + WARPS * GROUP * PAGE;
    for (int at = thread; at < GROUP * DIM; at += THREADS) queries[at] = (f32)q[at];
    __syncthreads();

    // Each lane has a position for the scores, and some features for the sums.
    f32 peaks[GROUP], totals[GROUP] = {}, sums[GROUP][COLS] = {};
    EACH(g, GROUP) peaks[g] = MASKED;
    for (I turn = seen.first_page() + split * WARPS; turn < seen.end_page(); turn += SPLITS * WARPS) {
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
        f32* own = of_warps + (g * WARPS + warp) * PITCH;
        const f32 total = team_sum<32>(totals[g]);
        EACH(c, COLS) if (c * 32 + lane < VALUE_DIM) own[c * 32 + lane] = sums[g][c];
        if (lane == 0) own[VALUE_DIM] = peaks[g], own[VALUE_DIM + 1] = total;
    }
    __syncthreads();
    for (int at = thread; at < GROUP * VALUE_DIM; at += THREADS) {
        const int g = at / VALUE_DIM, col = at % VALUE_DIM;
        const Joined<1> joined = join<1>(of_warps + g * WARPS * PITCH, 0, WARPS, col, VALUE_DIM);
        f32* part = parts + (g * SPLITS + split) * PITCH;
        part[col] = joined.sums[0];
        if (col == 0) part[VALUE_DIM] = joined.peak, part[VALUE_DIM + 1] = joined.total;
    }
    __syncthreads();
}

#undef WARPS
