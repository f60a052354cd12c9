// What every generated module starts with. It includes no header, since the run-time compilers come with none.

typedef unsigned char u8;
typedef int i32;
typedef unsigned int u32;
typedef long long i64;
typedef unsigned long long u64;
typedef float f32;
typedef double f64;

#define LANE ((int)threadIdx.x % 32)
#define DEVICE __device__ __forceinline__
#define EACH(i, n) _Pragma("unroll") for (int i = 0; i < (n); i++)
// A kernel finds its addresses and numbers in memory, so that a recorded launch serves for other ones too.
#define KERNEL(threads, blocks) extern "C" __global__ void __launch_bounds__(threads, blocks) run_jobs(const u64* parameters)

// Lanes meet only within groups of 32, which a wavefront of 64 holds two of.
#ifdef __HIP__
#define EXCHANGE(value, mask) __shfl_xor(value, mask, 32)
#else
#define EXCHANGE(value, mask) __shfl_xor_sync(0xffffffffu, value, mask)
#endif

template <int N> struct alignas(4 * N) Words {
    u32 at[N];
};

// The jobs of a launch take turns on it. An emulator brings its own.
#if defined(__CUDA_ARCH__) || defined(__HIP__)
extern __shared__ Words<4> shared_memory[];
#endif
#define SHARED(type, offset) ((type*)((u8*)shared_memory + (offset)))

// A launch that begins early does so once every block of the one ahead has called `let_next_begin`. Until `await_previous` it may
// read only its parameters and inputs that the plan never writes, and write nothing. An emulator brings its own.
#if __CUDA_ARCH__ >= 900
DEVICE void let_next_begin() { asm volatile("griddepcontrol.launch_dependents;"); }
DEVICE void await_previous() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
#elif defined(__CUDA_ARCH__) || defined(__HIP__)
DEVICE void let_next_begin() {}
DEVICE void await_previous() {}
#endif

// Whether the others of so many `blocks` have come here already. If so, what they have written can be read, and the counter is 0 again.
DEVICE bool is_last_block(const u64* counter, u32 blocks) {
    __shared__ bool is_last;
    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0) {
        is_last = atomicAdd((u64*)counter, 1ull) == blocks - 1;
        if (is_last) *(u64*)counter = 0;
    }
    __syncthreads();
    if (is_last) __threadfence();
    return is_last;
}

// The first check to fail leaves its number, and the value at fault.
DEVICE void report(u64 status, u64 check, u64 value) {
    if (atomicCAS((u64*)status, 0ull, check) == 0ull) ((u64*)status)[1] = value;
}

struct bf16 {
    unsigned short bits;
    bf16() = default;
    DEVICE explicit bf16(f32 x) {
#if __CUDA_ARCH__ >= 800
        asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
#else
        const u32 wide = __float_as_uint(x);
        bits = x != x ? (wide >> 16) | 0x40u : (wide + 0x7fffu + ((wide >> 16) & 1u)) >> 16;
#endif
    }
    DEVICE void operator=(f32 x) { *this = bf16(x); }
    DEVICE explicit operator f32() const { return __uint_as_float((u32)bits << 16); }
};

struct f16 {
    unsigned short bits;
    f16() = default;
#ifdef __CUDA_ARCH__
    DEVICE explicit f16(f32 x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
    DEVICE explicit operator f32() const {
        f32 x;
        asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
        return x;
    }
#else
    DEVICE explicit f16(f32 x) {
        const u32 sign = (__float_as_uint(x) >> 16) & 0x8000u, size = __float_as_uint(x) & 0x7fffffffu;
        if (size > 0x7f800000u) bits = sign | 0x7e00u;
        else if (size >= 0x47800000u) bits = sign | 0x7c00u;
        // Below 2^-14, the value is a count of 2^-24.
        else if (size < 0x38800000u) bits = sign | (u32)rintf(__uint_as_float(size) * 16777216.0f);
        else bits = sign | ((size - 0x38000000u + 0xfffu + ((size >> 13) & 1u)) >> 13);
    }
    DEVICE explicit operator f32() const {
        const u32 sign = (u32)(bits & 0x8000u) << 16, size = bits & 0x7fffu;
        if (size < 0x400u) return __uint_as_float(sign | __float_as_uint((f32)size / 16777216.0f));
        return __uint_as_float(sign | ((size << 13) + (size < 0x7c00u ? 0x38000000u : 0x70000000u)));
    }
#endif
};

// Neighbouring elements, which move up to 16 bytes at a time. Their address must be aligned to that.
template <class T, int N> struct Pack {
    T at[N];
};

template <class T, int N> union Moving {
    static const int WORDS = N * sizeof(T) < 16 ? N * sizeof(T) / 4 : 4, PIECES = N * sizeof(T) / 4 / WORDS;
    Pack<T, N> pack;
    Words<WORDS> pieces[PIECES];
};

template <int N, class T> DEVICE Pack<T, N> load(const T* from) {
    if constexpr (N == 1) return {{*from}};
    else {
        Moving<T, N> moving;
        EACH(i, moving.PIECES) moving.pieces[i] = ((const Words<Moving<T, N>::WORDS>*)from)[i];
        return moving.pack;
    }
}

template <int N, class T> DEVICE void store(T* to, const Pack<T, N>& pack) {
    if constexpr (N == 1) *to = pack.at[0];
    else {
        const Moving<T, N> moving = {pack};
        EACH(i, moving.PIECES) ((Words<Moving<T, N>::WORDS>*)to)[i] = moving.pieces[i];
    }
}

// The element `e` of 16-bit floats that were loaded as words.
template <class T, int N> DEVICE T half_of(const Pack<u32, N>& pairs, int e) {
    T half;
    half.bits = e % 2 ? pairs.at[e / 2] >> 16 : pairs.at[e / 2];
    return half;
}

// Starts to bring an element into the L2 cache.
DEVICE void prefetch(const void* from) {
#ifdef __CUDA_ARCH__
    asm volatile("prefetch.global.L2 [%0];" ::"l"(from));
#endif
}

// Both pass NaN on.
template <class T> DEVICE T larger(T a, T b) { return a > b || a != a ? a : b; }
template <class T> DEVICE T smaller(T a, T b) { return a < b || a != a ? a : b; }

// Quick forms for mixed precision. The first flushes a denormal result to zero, and the second may give either of two zeros.
DEVICE f32 quick_exp(f32 x) {
#ifdef __CUDA_ARCH__
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * 1.44269504f));
    return x;
#else
    return __expf(x);
#endif
}

DEVICE f32 quick_max(f32 a, f32 b) {
#if __CUDA_ARCH__ >= 800
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(a) : "f"(a), "f"(b));
    return a;
#else
    return larger(a, b);
#endif
}

// As Rust's `as`.
template <class T, class F> DEVICE T saturated(F x, T least, T most) {
    return x != x ? (T)0 : x <= (F)least ? least : x >= (F)most ? most : (T)x;
}

// The order of sorting, in which NaN is the greatest.
template <class T> DEVICE bool precedes(T a, T b) { return a < b || (a == a && b != b); }

// Gives each of `TEAM` neighbouring threads the total of their values. The whole block must call it.
template <int TEAM, class T, class Combine> DEVICE T across(T value, Combine combine) {
    for (int mask = 1; mask < TEAM && mask < 32; mask *= 2) value = combine(value, EXCHANGE(value, mask));
    if (TEAM > 32) {
        __shared__ T totals[THREADS / 32];
        if (threadIdx.x % 32 == 0) totals[threadIdx.x / 32] = value;
        __syncthreads();
        const T* own = totals + threadIdx.x / TEAM * (TEAM / 32);
        value = own[0];
        for (int at = 1; at < TEAM / 32; at++) value = combine(value, own[at]);
        __syncthreads();
    }
    return value;
}

// The block stands in rows of `COLS` threads, and those of the first get the totals of their columns. All must call it.
// `room` has a pack for each thread.
template <int COLS, class T, int N, class Combine> DEVICE void down(Pack<T, N>& own, T* room, Combine combine) {
    const int thread = threadIdx.x;
    _Pragma("unroll") for (int rows = THREADS / COLS; rows > 1; rows = (rows + 1) / 2) {
        const int half = (rows + 1) / 2 * COLS, end = rows * COLS;
        if (thread >= half && thread < end) EACH(e, N) room[e * THREADS + thread] = own.at[e];
        __syncthreads();
        if (thread + half < end) EACH(e, N) own.at[e] = combine(own.at[e], room[e * THREADS + thread + half]);
    }
    if (COLS < THREADS) __syncthreads();
}
