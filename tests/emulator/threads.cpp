// Runs each thread of a block as a fiber, which goes on until it reaches a barrier.

#include <sys/mman.h>

#include <cstring>

#include "emulator.h"
#include "kernel.h"

Position threadIdx, blockIdx, gridDim;
void* shared_memory;

// Saves the registers that a call preserves, and changes stacks. `swapcontext` would make a system call each time.
extern "C" void switch_stack(void** save, void* load);
asm(R"(.text
switch_stack:
    push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi); mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx
    ret)");

namespace {

constexpr unsigned WARP = 32, MOST_THREADS = 1024, STACK_WORDS = 8200, MOST_SHARED_BYTES = 48 << 10, PAGE = 4096;

enum class State { Ready, AtExchange, AtBarrier, Done };

struct Fiber {
    void* top;
    State state;
    unsigned long long offered;
} fibers[MOST_THREADS];

alignas(16) void* stacks[MOST_THREADS][STACK_WORDS];
void* scheduler;
Kernel current;
void* current_argument;
const void* offers[MOST_THREADS];

// A page that cannot be touched follows it.
char* const shared_end = [] {
    char* start = static_cast<char*>(mmap(nullptr, MOST_SHARED_BYTES + PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    mprotect(start + MOST_SHARED_BYTES, PAGE, PROT_NONE);
    return start + MOST_SHARED_BYTES;
}();

void wait(State state) {
    fibers[threadIdx.x].state = state;
    switch_stack(&fibers[threadIdx.x].top, scheduler);
}

void start() {
    current(current_argument);
    wait(State::Done);
}

// A warp runs as far ahead of the others as it may.
State run_warp(unsigned first, bool reversed) {
    for (;;) {
        for (unsigned lane = 0; lane < WARP; lane++) {
            threadIdx.x = first + (reversed ? WARP - 1 - lane : lane);
            switch_stack(&scheduler, fibers[threadIdx.x].top);
        }
        for (unsigned lane = 1; lane < WARP; lane++) {
            require(fibers[first + lane].state == fibers[first].state, "the lanes of a warp wait for different things");
        }
        if (fibers[first].state != State::AtExchange) return fibers[first].state;
    }
}

void run_block(unsigned threads, bool reversed) {
    for (unsigned thread = 0; thread < threads; thread++) {
        stacks[thread][STACK_WORDS - 2] = reinterpret_cast<void*>(start);
        fibers[thread] = {&stacks[thread][STACK_WORDS - 8], State::Ready, 0};
    }
    for (unsigned done = 0; done == 0;) {
        for (unsigned first = 0; first < threads; first += WARP) {
            done += run_warp(reversed ? threads - WARP - first : first, reversed) == State::Done ? WARP : 0;
        }
        require(done == 0 || done == threads, "some threads never reach a barrier");
    }
}

}  // namespace

void __syncthreads() { wait(State::AtBarrier); }

unsigned long long exchange_bits(unsigned long long bits, int mask) {
    require(mask > 0 && mask < int(WARP), "an exchange leaves its warp");
    fibers[threadIdx.x].offered = bits;
    wait(State::AtExchange);
    bits = fibers[threadIdx.x ^ mask].offered;
    wait(State::AtExchange);
    return bits;
}

void with_all_lanes(const void* offered, const std::function<void(const void* const*)>& look) {
    offers[threadIdx.x] = offered;
    wait(State::AtExchange);
    look(offers + threadIdx.x / WARP * WARP);
    wait(State::AtExchange);
}

void require_shared(const void* start, size_t bytes) {
    require(start >= shared_memory && static_cast<const char*>(start) + bytes <= shared_end && uintptr_t(start) % 16 == 0,
            "an address in shared memory is outside of it, or misaligned");
}

void run_grid(Kernel kernel, void* argument, unsigned blocks, unsigned threads, unsigned shared_bytes) {
    static const bool reversed = !setting("EMULATOR_REVERSED").empty();
    require(blocks > 0 && threads % WARP == 0 && threads <= MOST_THREADS && shared_bytes <= MOST_SHARED_BYTES, "a launch has a bad size");
    shared_memory = shared_end - (shared_bytes + 15) / 16 * 16;
    current = kernel, current_argument = argument, gridDim.x = blocks;
    for (unsigned block = 0; block < blocks; block++) {
        blockIdx.x = reversed ? blocks - 1 - block : block;
        std::memset(shared_memory, 0xff, shared_bytes);
        run_block(threads, reversed);
    }
}
