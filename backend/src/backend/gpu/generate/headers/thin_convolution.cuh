// Thin matrix products on tensor cores, straight from global memory. Needs sm_80.
//
// A sum does not depend on the order of its terms, nor a result on which lane holds it. So each lane loads and stores 16
// bytes of neighbours, and the weights are put in whichever order makes those a fragment.

// The `N` elements of a run from `within` on, and zeros past its end. What lies there must not reach a sum, as it may be a NaN.
template <int N, int PIECE, int RUN> DEVICE Channels<bf16, N> load_run(const bf16* run, u32 within, bool exists) {
    Channels<bf16, N> to;
    EACH(i, N / PIECE) {
        const auto piece = load_channels<PIECE, PIECE>(run + within + i * PIECE, exists && (RUN % 8 == 0 || within + i * PIECE < RUN));
        EACH(word, PIECE / 2) to.words[i * PIECE / 2 + word] = RUN % PIECE == 0 || word < 2 || within + 4 < RUN ? piece.words[word] : 0;
    }
    return to;
}

// The product of 8 `ROWS` windows and 32 filters. With g = lane / 4 and t = lane % 4, a lane's window `i` is the warp's 8 i + g,
// and its sum for that and the filter 8 t + e is `sums[i / 2][e / 2][i % 2 * 2 + e % 2]`. Of each step of 32 along the windows, it
// loads the elements from 8 t on.
template <int RUNS, int RUN, int PIECE, int AT_ONCE, int ROWS, class Distance>
DEVICE void multiply_windows(f32 (&sums)[ROWS / 2][4][4], const bf16* (&starts)[ROWS], const bool (&exists)[ROWS],
                             const Words<4>* filters, Distance distance_of_run) {
    const u32 PADDED_RUN = (RUN + 7) / 8 * 8, DEPTH = RUNS * PADDED_RUN, STEPS = (DEPTH + 31) / 32;
    _Pragma("unroll 1") for (u32 first = 0; first < STEPS; first += AT_ONCE) {
        Channels<bf16, 8> a[AT_ONCE][ROWS];
        EACH(step, AT_ONCE) EACH(i, ROWS) {
            const u32 k = (first + step) * 32 + threadIdx.x % 4 * 8, run = RUNS > 1 ? k / PADDED_RUN : 0;
            a[step][i] = load_run<8, PIECE, RUN>(starts[i] + distance_of_run(run), k - run * PADDED_RUN, exists[i] && k < DEPTH);
        }
        EACH(step, AT_ONCE) {
            if (STEPS % AT_ONCE != 0 && first + step >= STEPS) break;
            Words<4> b[4];
            EACH(n, 4) b[n] = filters[((first + step) * 4 + n) * 32];
            EACH(half, 2) EACH(strip, ROWS / 2) {
                const u32 *upper = a[step][2 * strip].words + 2 * half, *lower = a[step][2 * strip + 1].words + 2 * half;
                const u32 fragment[4] = {upper[0], lower[0], upper[1], lower[1]};
                EACH(n, 4) mma(sums[strip][n], fragment, b[n].at[2 * half], b[n].at[2 * half + 1]);
            }
        }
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

// `to` is the start of the lane's first row, and rows are `pitch` apart.
template <int PAIRS, int N> DEVICE void store_outer_products(f32* to, int pitch, const f32 (&sums)[PAIRS][N][4]) {
    EACH(m, 2 * PAIRS) {
        Pack<f32, 2 * N> row;
        EACH(e, 2 * N) row.at[e] = sums[m / 2][e % N][m % 2 * 2 + e / N];
        store(to + m * pitch + LANE % 4 * 2 * N, row);
    }
}
