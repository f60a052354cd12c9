// What a GPU's compiler has built in, for g++. Blocks run one after another, so shared memory is a static.

struct Position { unsigned x; };
extern Position threadIdx, blockIdx, gridDim;

#define __global__
#define __device__
#define __forceinline__ inline
#define __shared__ static
#define __launch_bounds__(...)

// As many bytes as the launch has asked for, with NaN in them.
extern void* shared_memory;

void __syncthreads();
inline void __threadfence() {}
inline void let_next_begin() {}
void await_previous();
unsigned long long exchange_bits(unsigned long long bits, int mask);

template <class To, class From> To with_bits_of(From from) {
    To to = To();
    __builtin_memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
    return to;
}

template <class T> T __shfl_xor_sync(unsigned, T value, int mask) {
    return with_bits_of<T>(exchange_bits(with_bits_of<unsigned long long>(value), mask));
}

inline unsigned __float_as_uint(float x) { return with_bits_of<unsigned>(x); }
inline float __uint_as_float(unsigned bits) { return with_bits_of<float>(bits); }
inline double __longlong_as_double(long long bits) { return with_bits_of<double>(bits); }

inline unsigned long long atomicCAS(unsigned long long* at, unsigned long long expected, unsigned long long value) {
    return __sync_val_compare_and_swap(at, expected, value);
}

inline unsigned long long atomicAdd(unsigned long long* at, unsigned long long value) { return __sync_fetch_and_add(at, value); }

// The instructions of tensor cores.
void mma(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1);
void load_matrices(unsigned (&to)[4], const void* row, bool transposed);
template <bool TRANSPOSED> void load_matrices(unsigned (&to)[4], const void* row) { load_matrices(to, row, TRANSPOSED); }
void copy_later(void* to, const void* from, bool exists);
void await_copies();
unsigned pack(float low, float high);
float power_of_2(float x);

// Those of Hopper's warpgroups. The left operand is in `registers`, or if there are none, where the descriptor `a` says.
unsigned __cvta_generic_to_shared(const void* address);
void* panel_memory();
void await_panels();
void multiply_later(float (*c)[4], const unsigned* registers, unsigned long long a, unsigned long long b, int cols, bool transposed, bool adds);
template <int N, bool TRANSPOSED> void multiply_later(float (*c)[4], const unsigned (&a)[4], unsigned long long b, bool adds) {
    multiply_later(c, a, 0, b, N, TRANSPOSED, adds);
}
template <int N, bool TRANSPOSED> void multiply_later(float (*c)[4], unsigned long long a, unsigned long long b, bool adds) {
    multiply_later(c, nullptr, a, b, N, TRANSPOSED, adds);
}
void begin_products(), commit_products(), await_products(unsigned pending);
template <int PENDING> void await_products() { await_products(PENDING); }
inline void pin(float&) {}
inline void pin(unsigned&) {}
// Those that streaming adds.
inline void load_once(unsigned (&to)[4], const void* from) {
    struct alignas(16) Vector { unsigned at[4]; };
    const Vector loaded = *static_cast<const Vector*>(from);
    __builtin_memcpy(to, &loaded, 16);
}
void copy_ahead(void* to, const void* from), end_group(), await_groups(unsigned left), __syncwarp();
template <int LEFT> void await_groups() { await_groups(LEFT); }
float __shfl_sync(unsigned, float value, int lane);
unsigned fma_pairs(unsigned a, unsigned b, unsigned c), __byte_perm(unsigned low, unsigned high, unsigned choices);

// They are inexact, as a GPU's are.
float approximate_exp(float x), approximate_quotient(float a, float b);
#define __expf approximate_exp
#define __fdividef approximate_quotient

#ifndef WITHOUT_MATH
#define UNARY(name) float name##f(float); double name(double);
extern "C" {
UNARY(exp) UNARY(log) UNARY(log2) UNARY(log1p) UNARY(sqrt) UNARY(sin) UNARY(cos) UNARY(tanh) UNARY(erf) UNARY(floor) UNARY(rint) UNARY(fabs)
float fmaxf(float, float), powf(float, float), fmodf(float, float), atan2f(float, float), fmaf(float, float, float);
double pow(double, double), fmod(double, double), atan2(double, double), fma(double, double, double);
}
#endif

// For the test that a wrong kernel is noticed.
#ifdef WRONG_TANH
#define tanhf sinf
#endif
