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

constexpr unsigned WARP = 32, MOST_THREADS = 1024, STACK_WORDS = 8200, MOST_SHARED_BYTES = 228 << 10, PAGE = 4096;
// How many launches may have begun ahead of the one that runs.
constexpr size_t AHEAD = 2;

enum class State { Ready, AtExchange, AtBarrier, Awaiting, Done };

struct Fiber {
    void* top;
    State state;
    unsigned long long offered;
};

// The threads of a block, which can be left where they wait.
struct Block {
    Fiber fibers[MOST_THREADS];
    alignas(16) void* stacks[MOST_THREADS][STACK_WORDS];
    // A page that cannot be touched follows it.
    char* shared_end;
    Launch* launch;
    unsigned index;
    // Whether the launch ahead of it has yet to end, and whether any block of its own launch has waited for that.
    bool is_early, has_awaited;
} blocks[AHEAD + 1];

Block* current;
void* scheduler;
const void* offers[MOST_THREADS];

bool is_reversed() {
    static const bool reversed = !setting("EMULATOR_REVERSED").empty();
    return reversed;
}

void wait(State state) {
    current->fibers[threadIdx.x].state = state;
    switch_stack(&current->fibers[threadIdx.x].top, scheduler);
}

void start() {
    Launch& launch = *current->launch;
    launch.kernel(launch.is_struct ? launch.argument.data() : *reinterpret_cast<void**>(launch.argument.data()));
    wait(State::Done);
}

// A warp runs as far ahead of the others as it may.
State run_warp(unsigned first) {
    Fiber* fibers = current->fibers;
    for (;;) {
        for (unsigned lane = 0; lane < WARP; lane++) {
            threadIdx.x = first + (is_reversed() ? WARP - 1 - lane : lane);
            switch_stack(&scheduler, fibers[threadIdx.x].top);
        }
        for (unsigned lane = 1; lane < WARP; lane++) {
            require(fibers[first + lane].state == fibers[first].state, "the lanes of a warp wait for different things");
        }
        if (fibers[first].state != State::AtExchange) return fibers[first].state;
    }
}

void enter(Block& block) {
    current = &block, blockIdx.x = block.index, gridDim.x = block.launch->blocks;
    shared_memory = block.shared_end - (block.launch->shared_bytes + 15) / 16 * 16;
}

// Readies the block that is number `turn` in the order of running.
void begin(Block& block, Launch& launch, unsigned turn) {
    require(launch.blocks > 0 && launch.threads % WARP == 0 && launch.threads <= MOST_THREADS, "a launch has a bad size");
    if (!block.shared_end) {
        char* start = static_cast<char*>(mmap(nullptr, MOST_SHARED_BYTES + PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
        mprotect(block.shared_end = start + MOST_SHARED_BYTES, PAGE, PROT_NONE);
    }
    block.launch = &launch, block.index = is_reversed() ? launch.blocks - 1 - turn : turn;
    if (turn == 0) block.has_awaited = false;
    enter(block);
    std::memset(shared_memory, 0xff, launch.shared_bytes);
    for (unsigned thread = 0; thread < launch.threads; thread++) {
        block.stacks[thread][STACK_WORDS - 2] = reinterpret_cast<void*>(::start);
        block.fibers[thread] = {&block.stacks[thread][STACK_WORDS - 8], State::Ready, 0};
    }
}

// To its end, or if it is early until its threads await the launch ahead.
void run(Block& block, bool is_early) {
    enter(block);
    if (block.fibers[0].state == State::Done) return;
    block.is_early = is_early;
    const unsigned threads = block.launch->threads;
    for (unsigned stopped = 0; stopped == 0;) {
        for (unsigned first = 0; first < threads; first += WARP) {
            const State state = run_warp(is_reversed() ? threads - WARP - first : first);
            stopped += state == State::Awaiting || state == State::Done ? WARP : 0;
        }
        require(stopped == 0 || stopped == threads, "some threads never reach a barrier");
    }
}

}  // namespace

const void* this_thread() { return &current->fibers[threadIdx.x]; }

void await_previous() {
    current->has_awaited = true;
    static const bool never_waits = !setting("EMULATOR_NO_WAITING").empty();
    if (current->is_early && !never_waits) wait(State::Awaiting);
}

void __syncthreads() { wait(State::AtBarrier); }

unsigned long long exchange_bits(unsigned long long bits, int mask) {
    require(mask > 0 && mask < int(WARP), "an exchange leaves its warp");
    current->fibers[threadIdx.x].offered = bits;
    wait(State::AtExchange);
    bits = current->fibers[threadIdx.x ^ mask].offered;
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
    require(start >= shared_memory && static_cast<const char*>(start) + bytes <= current->shared_end && uintptr_t(start) % 16 == 0,
            "an address in shared memory is outside of it, or misaligned");
}

void run_all(std::vector<Job>& jobs) {
    const auto block_of = [](size_t job) -> Block& { return blocks[job % (AHEAD + 1)]; };
    // The jobs before this one have begun.
    size_t begun = 0;
    for (size_t at = 0; at < jobs.size(); at++) {
        Launch& launch = jobs[at].launch;
        if (!launch.kernel) {
            jobs[at].function();
            continue;
        }
        const bool has_begun = at < begun;
        for (begun = std::max(begun, at + 1); begun < jobs.size() && begun <= at + AHEAD && jobs[begun].launch.begins_early; begun++) {
            begin(block_of(begun), jobs[begun].launch, 0);
            run(block_of(begun), true);
        }
        for (unsigned turn = 0; turn < launch.blocks; turn++) {
            if (turn > 0 || !has_begun) begin(block_of(at), launch, turn);
            run(block_of(at), false);
        }
        require(!launch.begins_early || block_of(at).has_awaited, "a launch that begins early could end before the one ahead");
    }
}
