// Attention for a few queries, as in decoding. A block takes one query and one part of the keys, and the parts are then joined.

// `SPAN` is a power of two, with room for a value. Neither it nor `KEYS` is above `THREADS`.
template <int KEYS, int SPAN, class I, class R, class Q, class K, class V>
DEVICE void attend_to_part(const R& rules, I query, I first, I width, I value_width, Q q, K k, V v, f32* part) {
    const int TEAM = 16, thread = threadIdx.x;
    if (first >= rules.end_seen(query) || first + KEYS <= rules.first_seen(query)) return;
    f32* weights = SHARED(f32, 0);
    const I count = smaller((I)KEYS, rules.keys - first);
    EACH(turn, KEYS * TEAM / THREADS) {
        const int at = (turn * THREADS + thread) / TEAM;
        f32 product = 0.0f;
        for (I col = thread % TEAM; at < count && col < width; col += TEAM) {
            product = fmaf((f32)q(query, col), (f32)k(first + at, col), product);
        }
        product = team_sum<TEAM>(product);
        if (thread % TEAM == 0) weights[at] = rules.score(product, query, first + at).value;
    }
    __syncthreads();
    const f32 score = thread < KEYS ? weights[thread] : MASKED, peak = team_max<THREADS>(score);
    const f32 power = expf(score - shift_of(peak)), total = team_sum<THREADS>(power);
    if (thread < KEYS) weights[thread] = rules.dropped(power, query, first + thread);
    __syncthreads();
    Pack<f32, 1> sum = {};
    for (I at = thread / SPAN; thread % SPAN < value_width && at < count; at += THREADS / SPAN) {
        sum.at[0] = fmaf(weights[at], (f32)v(first + at, thread % SPAN), sum.at[0]);
    }
    down<SPAN>(sum, weights + KEYS, [](f32 a, f32 b) { return a + b; });
    if (thread < value_width) part[thread] = sum.at[0];
    if (thread == 0) part[value_width] = peak, part[value_width + 1] = total;
    __syncthreads();
}

// `N` features of the result from the `first` on, and the softmax's shift and total.
template <int KEYS, int N, class I, class R, class To, class S>
DEVICE void join_parts(const R& rules, I query, I first, I value_width, const f32* parts, To out, S softmaxes) {
    const I start = rules.first_seen(query) / KEYS, end = (rules.end_seen(query) + KEYS - 1) / KEYS;
    const Joined<N> joined = join<N>(parts, start, end, first, value_width);
    EACH(e, N) if (first + e < value_width) out(query, first + e) = joined.sums[e] * inverse_of(joined.total);
    if (first == 0) softmaxes(query, 0) = shift_of(joined.peak), softmaxes(query, 1) = joined.total;
}
