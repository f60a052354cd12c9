// The instructions of tensor cores, with the layouts that `tensor_cores.cuh` states, and the approximate functions.

#include <cmath>
#include <cstring>

#include "emulator.h"

#define WITHOUT_MATH
#include "kernel.h"

namespace {

struct Factors { unsigned a[4], b[2]; };
struct Copy { void* to; const void* from; };

// For each thread, those that it has begun.
std::vector<Copy> copies[1024];

float half_of(unsigned pair, int half) { return __uint_as_float(half ? pair & 0xffff0000u : pair << 16); }

unsigned rounded(float x) {
    const unsigned bits = __float_as_uint(x);
    return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

float inexact(float x) { return std::isnormal(x) ? std::nextafter(x, 0.0f) : x; }

}  // namespace

#define TRACE_ONCE(call) static bool is_traced = (trace(call), true); (void)is_traced

void mma(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    TRACE_ONCE("mma");
    const Factors own = {{a[0], a[1], a[2], a[3]}, {b0, b1}};
    with_all_lanes(&own, [&](const void* const* all) {
        const auto lanes = reinterpret_cast<const Factors* const*>(all);
        for (int e = 0; e < 4; e++) {
            const int row = threadIdx.x % 32 / 4 + e / 2 * 8, col = threadIdx.x % 4 * 2 + e % 2;
            for (int k = 0; k < 16; k++) {
                const unsigned left = lanes[row % 8 * 4 + k % 8 / 2]->a[row / 8 + k / 8 * 2], right = lanes[col * 4 + k % 8 / 2]->b[k / 8];
                c[e] += half_of(left, k % 2) * half_of(right, k % 2);
            }
        }
    });
}

void load_matrices(unsigned (&to)[4], const void* row, bool transposed) {
    require_shared(row, 16);
    with_all_lanes(row, [&](const void* const* all) {
        const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4 * 2;
        for (int m = 0; m < 4; m++) {
            const auto rows = reinterpret_cast<const uint16_t* const*>(all + 8 * m);
            to[m] = transposed ? rows[t][g] | unsigned(rows[t + 1][g]) << 16 : rows[g][t] | unsigned(rows[g][t + 1]) << 16;
        }
    });
}

// Until it is awaited, the destination holds NaN.
void copy_later(void* to, const void* from, bool exists) {
    require_shared(to, 16);
    require(uintptr_t(from) % 16 == 0, "the source of a copy is misaligned");
    std::memset(to, 0xff, 16);
    copies[threadIdx.x].push_back({to, exists ? from : nullptr});
}

void await_copies() {
    static const char zeros[16] = {};
    for (const Copy& copy : copies[threadIdx.x]) std::memcpy(copy.to, copy.from ? copy.from : zeros, 16);
    copies[threadIdx.x].clear();
    __syncthreads();
}

unsigned pack(float low, float high) { return rounded(low) | rounded(high) << 16; }

float power_of_2(float x) { return x < -126 ? 0 : std::exp2(x); }

float approximate_exp(float x) {
    TRACE_ONCE("approximate");
    return x == 0 ? 1 : inexact(std::exp(x));
}

float approximate_quotient(float a, float b) { return a * (std::fabs(b) > 0x1p126f ? 0 : 1 / b); }
