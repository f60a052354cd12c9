// What the convolutions of our own share. `T` is f32 or bf16.

// Neighbouring channels as they lie in memory, so that two of bf16 take one register until they are used.
template <class T, int N> struct Channels {
    u32 words[(N * sizeof(T) + 3) / 4];
    DEVICE f32 operator[](int e) const {
        if (sizeof(T) == 4) return __uint_as_float(words[e]);
        return __uint_as_float(e % 2 ? words[e / 2] & 0xffff0000u : words[e / 2] << 16);
    }
};

// Loads `PIECE` of them at a time, from addresses that are aligned to that, or gives zeros.
template <int N, int PIECE, class T> DEVICE Channels<T, N> load_channels(const T* from, bool exists) {
    Channels<T, N> to = {};
    if constexpr (PIECE * sizeof(T) < 4) {
        EACH(e, N) if (exists) to.words[e / 2] |= (u32)from[e].bits << e % 2 * 16;
    } else {
        const int WORDS = PIECE * sizeof(T) / 4;
        EACH(i, N / PIECE) {
            Words<WORDS> piece = {};
            if (exists) piece = ((const Words<WORDS>*)from)[i];
            EACH(word, WORDS) to.words[i * WORDS + word] = piece.at[word];
        }
    }
    return to;
}

template <class T, int N> DEVICE Pack<T, N> rounded_sums(const f32 (&sums)[N]) {
#if __CUDA_ARCH__ >= 800
    if constexpr (sizeof(T) == 2 && N % 2 == 0) {
        union {
            u32 pairs[N / 2];
            Pack<T, N> pack;
        } both;
        EACH(i, N / 2) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(both.pairs[i]) : "f"(sums[2 * i + 1]), "f"(sums[2 * i]));
        return both.pack;
    }
#endif
    Pack<T, N> pack;
    EACH(e, N) pack.at[e] = sums[e];
    return pack;
}

// One tap of a grouped convolution, in which `FROM` channels of the source lead to `TO` of the result. The weights of
// consecutive source channels are `pitch` apart.
template <int FROM, int TO, int LANES, class Source>
DEVICE void add_tap(f32 (&sums)[LANES], const Source& source, const f32* weights, int pitch) {
    EACH(s, FROM) {
        const Pack<f32, LANES> w = load<LANES>(weights + s * pitch);
        EACH(e, LANES) sums[e] = fmaf(source[e / TO * FROM + s], w.at[e], sums[e]);
    }
}

// The same for the gradient of those weights.
template <int TO, int FROM, int LANES, class Source, class Gradient>
DEVICE void add_tap_gradient(f32 (&sums)[FROM][LANES], const Source& source, const Gradient& gradient) {
    EACH(s, FROM) EACH(e, LANES) sums[s][e] = fmaf(source[e / TO * FROM + s], gradient[e], sums[s][e]);
}

// The block stands in rows of `ACROSS` threads, apart from those that are left over. Each has `N` values. One thread is given
// `keep(column, which value, its total over the rows)`. All must call it. `room` has `N` values for each thread.
template <int ACROSS, int N, class T, class Combine, class Keep>
DEVICE void total_rows(const T* own, T* room, Combine combine, Keep keep) {
    EACH(i, N) room[i * THREADS + threadIdx.x] = own[i];
    __syncthreads();
    for (int at = threadIdx.x; at < N * ACROSS; at += THREADS) {
        const T* column = room + at / ACROSS * THREADS + at % ACROSS;
        T total = column[0];
        _Pragma("unroll 8") for (int row = 1; row < THREADS / ACROSS; row++) total = combine(total, column[row * ACROSS]);
        keep(at % ACROSS, at / ACROSS, total);
    }
    __syncthreads();
}

// A warp asks for one of `SHARES` equal pieces of `LEN` elements to be brought into the L2 cache. A kernel whose registers are
// full has too few loads under way to hide the memory's latency, so in each round its warps ask for what the next will read.
template <u64 LEN, u64 SHARES, class T> DEVICE void prefetch_share(const T* array, u32 share) {
    const u64 LINES = LEN * sizeof(T) / 128, SCALE = (LINES << 16) / SHARES;
    const u32 first = share * SCALE >> 16, end = (share + 1) * SCALE >> 16;
    // Of longer pieces, the windows would read only a little.
    const int TURNS = SCALE >> 16 < 256 ? (SCALE >> 16) / 32 + 1 : 0;
    EACH(i, TURNS) {
        const u32 line = first + i * 32 + LANE;
        if (share < SHARES && line < end) prefetch((const u8*)array + line * 128ull);
    }
}
