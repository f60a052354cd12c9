// Thin matrix products on tensor cores, straight from global memory. Needs sm_80.
//
// A sum does not depend on the order of its terms, nor a result on which lane holds it. So each lane loads and stores 16
// bytes of neighbours, and the weights are put in whichever order makes those a fragment.

// 32 steps of the depth, for 8 `ROWS` rows and 32 channels. With g = lane / 4 and t = lane % 4, `a[i]` is the depth from 8 t on in
// row 8 i + g. The lane's sum for that row and the channel 8 t + e is `sums[i / 2][e / 2][i % 2 * 2 + e % 2]`.
template <int ROWS> DEVICE void add_thin_step(f32 (&sums)[ROWS / 2][4][4], const Channels<bf16, 8> (&a)[ROWS], const Words<4> (&b)[4]) {
    EACH(half, 2) EACH(strip, ROWS / 2) {
        const u32 *upper = a[2 * strip].words + 2 * half, *lower = a[2 * strip + 1].words + 2 * half;
        const u32 fragment[4] = {upper[0], lower[0], upper[1], lower[1]};
        EACH(n, 4) mma(sums[strip][n], fragment, b[n].at[2 * half], b[n].at[2 * half + 1]);
    }
}

// The channel `e` of two pixels, in one register.
template <int N> DEVICE u32 of_both(const Channels<bf16, N>& first, const Channels<bf16, N>& second, int e) {
    const u32 low = first.words[e / 2], high = second.words[e / 2];
#ifdef __CUDA_ARCH__
    return __byte_perm(low, high, e % 2 ? 0x7632 : 0x5410);
#else
    return e % 2 ? low >> 16 | (high & 0xffff0000u) : (low & 0xffffu) | high << 16;
#endif
}

// Adds the outer products of 16 pixels, of which each t has four. Of those, a lane has the `M` channels from M g on in `a`, and the
// `N` from N g on in `b`. Its sum for the row M g + m and the column N (2 t + j) + n is `sums[m / 2][n][m % 2 * 2 + j]`.
template <int M, int N>
DEVICE void add_outer_products(f32 (&sums)[M / 2][N][4], const Channels<bf16, M> (&a)[4], const Channels<bf16, N> (&b)[4]) {
    EACH(m, M / 2) {
        const u32 fragment[4] = {of_both(a[0], a[1], 2 * m), of_both(a[0], a[1], 2 * m + 1),
                                 of_both(a[2], a[3], 2 * m), of_both(a[2], a[3], 2 * m + 1)};
        EACH(n, N) mma(sums[m][n], fragment, of_both(b[0], b[1], n), of_both(b[2], b[3], n));
    }
}
