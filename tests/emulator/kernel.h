// What a GPU's compiler has built in, for g++. Blocks run one after another, so shared memory is a static.

struct Position { unsigned x; };
extern Position threadIdx, blockIdx, gridDim;

#define __global__
#define __device__
#define __shared__ static
#define __launch_bounds__(threads)

void __syncthreads();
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

#define UNARY(name) float name##f(float); double name(double);
extern "C" {
UNARY(exp) UNARY(log) UNARY(log1p) UNARY(sqrt) UNARY(sin) UNARY(cos) UNARY(tanh) UNARY(erf) UNARY(floor) UNARY(rint) UNARY(fabs)
float powf(float, float), fmodf(float, float), atan2f(float, float), fmaf(float, float, float);
double pow(double, double), fmod(double, double), atan2(double, double), fma(double, double, double);
}

// For the test that a wrong kernel is noticed.
#ifdef WRONG_TANH
#define tanhf sinf
#endif
