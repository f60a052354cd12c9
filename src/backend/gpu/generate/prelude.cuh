// What every generated module starts with. It includes no header, since the run-time compilers come with none.

typedef unsigned char u8;
typedef int i32;
typedef unsigned int u32;
typedef long long i64;
typedef unsigned long long u64;
typedef float f32;
typedef double f64;

#define DEVICE __device__ inline
// A kernel finds its addresses and numbers in memory, so that a recorded launch serves for other ones too.
#define KERNEL(name) extern "C" __global__ void __launch_bounds__(THREADS) name(const u64* parameters)

// Lanes meet only within groups of 32, which a wavefront of 64 holds two of.
#ifdef __HIP__
#define EXCHANGE(value, mask) __shfl_xor(value, mask, 32)
#else
#define EXCHANGE(value, mask) __shfl_xor_sync(0xffffffffu, value, mask)
#endif

struct Parameters {
    u64* to;
    u64 count;
    u64 values[PARAMETERS_A_LAUNCH];
};

// Arguments travel with a launch, where a copy from ordinary host memory might wait for the stream.
extern "C" __global__ void __launch_bounds__(THREADS) set_parameters(Parameters parameters) {
    for (u32 i = threadIdx.x; i < parameters.count; i += THREADS) parameters.to[i] = parameters.values[i];
}

// The first check to fail leaves its number, and the value at fault.
DEVICE void report(u64 status, u64 check, u64 value) {
    if (atomicCAS((u64*)status, 0ull, check) == 0ull) ((u64*)status)[1] = value;
}

struct bf16 {
    unsigned short bits;
    bf16() = default;
    DEVICE explicit bf16(f32 x) {
        const u32 wide = __float_as_uint(x);
        bits = x != x ? (wide >> 16) | 0x40u : (wide + 0x7fffu + ((wide >> 16) & 1u)) >> 16;
    }
    DEVICE explicit operator f32() const { return __uint_as_float((u32)bits << 16); }
};

struct f16 {
    unsigned short bits;
    f16() = default;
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
};

// Both pass NaN on.
template <class T> DEVICE T larger(T a, T b) { return a > b || a != a ? a : b; }
template <class T> DEVICE T smaller(T a, T b) { return a < b || a != a ? a : b; }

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
        value = totals[0];
        for (int at = 1; at < THREADS / 32; at++) value = combine(value, totals[at]);
        __syncthreads();
    }
    return value;
}
