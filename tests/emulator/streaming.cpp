// The instructions that `streaming.cuh` adds to those of tensor cores.

#include <cmath>
#include <cstring>
#include <deque>
#include <map>

#include "emulator.h"

#define WITHOUT_MATH
#include "kernel.h"

namespace {

// It has read its source already, since that may be as early as a GPU does.
struct Copy {
    void* to;
    char bytes[16];
};

// For each thread of each block that has begun, its groups of copies. The last is still open.
std::deque<std::vector<Copy>>& own_groups() {
    static std::map<const void*, std::deque<std::vector<Copy>>> groups;
    auto& own = groups[this_thread()];
    if (own.empty()) own.emplace_back();
    return own;
}

}  // namespace

// Until it is awaited, the destination holds NaN.
void copy_ahead(void* to, const void* from) {
    require_shared(to, 16);
    require(uintptr_t(from) % 16 == 0, "the source of a copy is misaligned");
    Copy copy = {to, {}};
    std::memcpy(copy.bytes, from, 16);
    own_groups().back().push_back(copy);
    std::memset(to, 0xff, 16);
}

void end_group() { own_groups().emplace_back(); }

void await_groups(unsigned left) {
    for (auto& groups = own_groups(); groups.size() > left + 1; groups.pop_front()) {
        for (const Copy& copy : groups.front()) std::memcpy(copy.to, copy.bytes, 16);
    }
}

unsigned fma_pairs(unsigned a, unsigned b, unsigned c) {
    const auto low = [](unsigned pair) { return __uint_as_float(pair << 16); };
    const auto high = [](unsigned pair) { return __uint_as_float(pair & 0xffff0000u); };
    return pack(std::fma(low(a), low(b), low(c)), std::fma(high(a), high(b), high(c)));
}

float __shfl_sync(unsigned, float value, int lane) {
    float chosen;
    with_all_lanes(&value, [&](const void* const* all) { chosen = *static_cast<const float*>(all[lane]); });
    return chosen;
}

void __syncwarp() { exchange_bits(0, 1); }

unsigned __byte_perm(unsigned low, unsigned high, unsigned choices) {
    const unsigned long long all = (unsigned long long)high << 32 | low;
    unsigned chosen = 0;
    for (int at = 0; at < 4; at++) chosen |= unsigned(all >> 8 * (choices >> 4 * at & 7) & 255) << 8 * at;
    return chosen;
}
