// What attention's options do to the scores of one head. Most fields are constants, so what is not used folds away.

#define MASKED __uint_as_float(0xff800000u)

// With its derivative by the product that it comes from.
struct Score {
    f32 value, slope;
};

struct Dropout {
    // The position of the head's first weight among those of all heads.
    u64 first;
    // What each period of 2^32 positions adds between the rounds. It is 0 if all lie in the first.
    u32 period_offset;
    u32 key[2], threshold;
    // What the others are multiplied by.
    f32 boost;
};

template <class I, class Mask, class Bias, class Hash, bool DOCUMENTS, class Bounds> struct Rules {
    static const bool HAS_DOCUMENTS = DOCUMENTS;
    // `keys` are those that count.
    I queries, keys, all_keys;
    // If it is padded, the queries past those keys see none.
    bool causal, is_padded;
    // Both are 0 if there is none.
    I window;
    f32 cap;
    f32 scale;
    bool has_mask_or_bias, drops;
    Mask mask;
    Bias bias;
    // Where the document of a position starts and ends.
    Bounds bounds;
    Hash hash;
    Dropout dropout;

    // The start or the end of a range, cut to the document of the query or key `own`. Past the row, that is the last one.
    DEVICE I start_within(I own, I start) const { return DOCUMENTS ? larger(start, (I)bounds(smaller(own, queries - 1), 0)) : start; }
    DEVICE I end_within(I own, I end) const { return DOCUMENTS ? smaller(end, (I)bounds(smaller(own, queries - 1), 1)) : end; }

    // The keys that causality and the window let a query see. Both ends grow with the query, up to the padding.
    DEVICE I end_in_reach(I query) const {
        if (is_padded) return query < keys ? keys : 0;
        const I own = query + keys - queries;
        return causal || window ? larger((I)0, smaller(keys, own + (causal ? 1 : window))) : keys;
    }
    DEVICE I first_in_reach(I query) const {
        return window ? smaller(larger((I)0, query + keys - queries - window + 1), end_in_reach(query)) : 0;
    }

    // Those of them that are in its document.
    DEVICE I end_seen(I query) const { return end_within(query, end_in_reach(query)); }
    DEVICE I end_seen_by_any(I query, I rows) const {
        return end_within(query + rows - 1, end_in_reach(is_padded ? query : query + rows - 1));
    }
    DEVICE I first_seen(I query) const {
        return DOCUMENTS ? smaller(start_within(query, first_in_reach(query)), end_seen(query)) : first_in_reach(query);
    }

    // Likewise the queries that may see a key.
    DEVICE I first_seer(I key) const {
        const I own = key + queries - keys;
        return start_within(key, causal || window ? larger((I)0, own - (causal ? 0 : window - 1)) : 0);
    }
    DEVICE I end_seer(I key) const {
        return end_within(key, is_padded ? smaller(queries, keys) : window ? smaller(queries, key + queries - keys + window) : queries);
    }

    // Whether each score of a tile is just its scaled product, if the tile lies in one document.
    DEVICE bool is_plain(I query, I rows, I key, I cols) const {
        if (is_padded && query + rows > keys) return false;
        return !has_mask_or_bias && cap == 0.0f && first_in_reach(query + rows - 1) <= key && key + cols <= end_in_reach(query);
    }

    // Whether two runs of positions lie in one document. It reads only the bounds of the first, which a block can keep.
    DEVICE bool is_one_document(I own, I owned, I other, I others) const {
        return start_within(own + owned - 1, other) == other && end_within(own, other + others) == other + others;
    }

    DEVICE Score score(f32 product, I query, I key) const {
        if (query >= queries || key < first_seen(query) || key >= end_seen(query) || !mask(query, key)) return {MASKED, 0.0f};
        if (cap == 0.0f) return {product * scale + bias(query, key), scale};
        const f32 capped = tanhf(product * scale / cap);
        return {capped * cap + bias(query, key), scale * (1.0f - capped * capped)};
    }

    DEVICE f32 dropped(f32 value, I query, I key) const {
        if (!drops) return value;
        const u32 within = (u32)dropout.first + (u32)query * (u32)all_keys + (u32)key;
        const u32 period = (dropout.first + (u64)query * (u64)all_keys + (u64)key) >> 32;
        return hash(hash(within, dropout.key[0]) + period * dropout.period_offset, dropout.key[1]) < dropout.threshold ? 0.0f : value * dropout.boost;
    }
};

// A query that has seen no key is not shifted, since -inf - -inf is NaN.
DEVICE f32 shift_of(f32 peak) { return peak == MASKED ? 0.0f : peak; }
DEVICE f32 inverse_of(f32 total) { return total == 0.0f ? 0.0f : 1.0f / total; }

template <int TEAM> DEVICE f32 team_sum(f32 x) { return across<TEAM>(x, [](f32 a, f32 b) { return a + b; }); }
template <int TEAM> DEVICE f32 team_max(f32 x) { return across<TEAM>(x, [](f32 a, f32 b) { return larger(a, b); }); }

template <int N> struct Joined {
    f32 sums[N], peak, total;
};

// Joins the softmaxes over some parts of the keys, for `N` features from the `first` on. A part has its weighted sums of
// the values, and after those its largest score and its total.
template <int N, class I> DEVICE Joined<N> join(const f32* parts, I start, I end, I first, I value_width) {
    const I pitch = value_width + 2;
    Joined<N> joined = {{}, MASKED, 0.0f};
    for (I at = start; at < end; at++) joined.peak = larger(joined.peak, parts[at * pitch + value_width]);
    for (I at = start; at < end; at++) {
        const f32* part = parts + at * pitch;
        const f32 share = expf(part[value_width] - shift_of(joined.peak));
        joined.total = fmaf(share, part[value_width + 1], joined.total);
        EACH(e, N) if (first + e < value_width) joined.sums[e] = fmaf(share, part[first + e], joined.sums[e]);
    }
    return joined;
}
