// The instructions of tensor cores, with the layouts that `tensor_cores.cuh` and `wgmma.cuh` state, and the approximate functions.

#include <algorithm>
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

// The fences that each thread has passed, and for each 16 bytes of shared memory, the fence that its latest copy needs.
struct Fence { unsigned thread; uint64_t number; };
uint64_t fences[1024];
Fence needed_fences[(228 << 10) / 16];

// The products of a warpgroup that a thread has started and not yet awaited. Groups are numbered from 0.
struct Products {
    // Meanwhile the registers hold `UNFINISHED`.
    struct Result { float (*registers)[4]; int cols; float sums[8][4]; uint64_t group; };
    struct Read { const char* piece; char bytes[16]; uint64_t group; };
    std::vector<Result> results;
    std::vector<Read> reads;
    uint64_t committed;
    bool has_begun;
} products[1024];

// A NaN that no arithmetic gives.
constexpr unsigned UNFINISHED = 0xffa5a5a5;

float half_of(unsigned pair, int half) { return __uint_as_float(half ? pair & 0xffff0000u : pair << 16); }

unsigned rounded(float x) {
    const unsigned bits = __float_as_uint(x);
    return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

float inexact(float x) { return std::isnormal(x) ? std::nextafter(x, 0.0f) : x; }

void finish_copies() {
    static const char zeros[16] = {};
    for (const Copy& copy : copies[threadIdx.x]) {
        std::memcpy(copy.to, copy.from ? copy.from : zeros, 16);
        needed_fences[__cvta_generic_to_shared(copy.to) / 16] = {threadIdx.x, fences[threadIdx.x] + 1};
    }
    copies[threadIdx.x].clear();
}

// The 8 elements from `col` on of a row of the matrix that a descriptor names. The swizzle works on the bits of the address.
void read_piece(float* to, uint64_t descriptor, int row, int col) {
    require(descriptor >> 62 == 1 && (descriptor >> 46 & 0xffff) == 0, "a descriptor of a kind that is not emulated");
    const unsigned start = (descriptor & 0x3fff) * 16, stride = (descriptor >> 32 & 0x3fff) * 16;
    require(start % 1024 + col * 2 < 128, "a matrix starts within a group of 8 rows, or leaves its panel");
    const unsigned plain = start + row / 8 * stride + row % 8 * 128 + col * 2, address = plain ^ (plain >> 7 & 7) << 4;
    const char* piece = static_cast<const char*>(panel_memory()) + address;
    require_shared(piece, 16);
    const Fence needed = needed_fences[address / 16];
    require(fences[needed.thread] >= needed.number, "a product reads a copy that no fence has followed");
    Products& own = products[threadIdx.x];
    own.reads.push_back({piece, {}, own.committed});
    std::memcpy(own.reads.back().bytes, piece, 16);
    for (int e = 0; e < 8; e++) to[e] = half_of(reinterpret_cast<const unsigned*>(piece)[e / 2], e % 2);
}

// Takes the registers away from the thread, unless an earlier product has.
Products::Result& result_in(float (*registers)[4], int cols) {
    std::vector<Products::Result>& results = products[threadIdx.x].results;
    for (Products::Result& result : results) {
        if (result.registers != registers) continue;
        require(result.cols == cols, "products of two shapes share their registers");
        return result;
    }
    results.push_back({registers, cols, {}, 0});
    std::memcpy(results.back().sums, registers, cols / 8 * sizeof *registers);
    for (int at = 0; at < cols / 2; at++) std::memcpy(&registers[at / 4][at % 4], &UNFINISHED, 4);
    return results.back();
}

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
    finish_copies();
    __syncthreads();
}

unsigned __cvta_generic_to_shared(const void* address) { return static_cast<const char*>(address) - static_cast<char*>(shared_memory); }

void* panel_memory() {
    require(uintptr_t(shared_memory) % 1024 == 0, "shared memory with panels is no multiple of 1024 bytes");
    return shared_memory;
}

void await_panels() {
    finish_copies();
    fences[threadIdx.x]++;
    __syncthreads();
}

void begin_products() { products[threadIdx.x].has_begun = true; }

// A GPU reads shared memory at any time up to the wait. So this reads it now, and the wait requires that it is still the same.
void multiply_later(float (*c)[4], const unsigned* registers, unsigned long long a, unsigned long long b, int cols, bool transposed, bool adds) {
    TRACE_ONCE("wgmma");
    require(products[threadIdx.x].has_begun, "a group of products begins with no fence");
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4 * 2;
    float left[2][16];
    with_all_lanes(registers, [&](const void* const* all) {
        const auto lanes = reinterpret_cast<const unsigned* const*>(all);
        for (int h = 0; h < 2; h++) {
            for (int k = 0; k < 16; k++) {
                if (registers) left[h][k] = half_of(lanes[g * 4 + k % 8 / 2][h + k / 8 * 2], k % 2);
                else if (k % 8 == 0) read_piece(&left[h][k], a, threadIdx.x / 32 % 4 * 16 + h * 8 + g, k);
            }
        }
    });
    // The first lane reads B for its warp.
    float right[16 * 64];
    const int rows = transposed ? 16 : cols, width = transposed ? cols : 16;
    for (int at = 0; threadIdx.x % 32 == 0 && at < rows * width; at += 8) read_piece(&right[at], b, at / width, at % width);
    Products::Result& result = result_in(c, cols);
    result.group = products[threadIdx.x].committed;
    with_all_lanes(right, [&](const void* const* all) {
        const float* matrix = static_cast<const float*>(all[0]);
        for (int at = 0; at < cols / 2; at++) {
            const int n = at / 4, e = at % 4, col = n * 8 + t + e % 2;
            float sum = adds ? result.sums[n][e] : 0;
            for (int k = 0; k < 16; k++) sum += left[e / 2][k] * matrix[transposed ? k * width + col : col * width + k];
            result.sums[n][e] = sum;
        }
    });
}

void commit_products() {
    products[threadIdx.x].committed++;
    products[threadIdx.x].has_begun = false;
}

void await_products(unsigned pending) {
    Products& own = products[threadIdx.x];
    const auto is_due = [&](const auto& started) { return started.group + pending < own.committed; };
    for (const Products::Read& read : own.reads) {
        require(!is_due(read) || std::memcmp(read.piece, read.bytes, 16) == 0, "shared memory is written while a product reads it");
    }
    for (const Products::Result& result : own.results) {
        for (int at = 0; is_due(result) && at < result.cols / 2; at++) {
            float& to = result.registers[at / 4][at % 4];
            require(__float_as_uint(to) == UNFINISHED, "a product's registers are written before it is awaited");
            to = result.sums[at / 4][at % 4];
        }
    }
    own.reads.erase(std::remove_if(own.reads.begin(), own.reads.end(), is_due), own.reads.end());
    own.results.erase(std::remove_if(own.results.begin(), own.results.end(), is_due), own.results.end());
    // No lane goes on to write what the first has yet to compare.
    with_all_lanes(nullptr, [](const void* const*) {});
}

unsigned pack(float low, float high) { return rounded(low) | rounded(high) << 16; }

float power_of_2(float x) { return x < -126 ? 0 : std::exp2(x); }

float approximate_exp(float x) {
    TRACE_ONCE("approximate");
    return x == 0 ? 1 : inexact(std::exp(x));
}

float approximate_quotient(float a, float b) { return a * (std::fabs(b) > 0x1p126f ? 0 : 1 / b); }
