// A GPU on the CPU, behind the C functions of both vendors' libraries, so that the real backends run unchanged.
//
// EMULATOR_FOLDER   holds kernel.h, and receives the compiled modules
// EMULATOR_REVERSED runs blocks and threads from the last to the first: a missing barrier often shows in one order only
// EMULATOR_MEMORY   is the GPU's memory in bytes
// EMULATOR_TRACE    is a file that receives a line for each notable call
// EMULATOR_FLAGS    are further flags for g++
// EMULATOR_WIDE     gives every kernel the 64-bit positions that only huge tensors would
// EMULATOR_CAPABILITY is that of a GPU for CUDA, such as 75
// EMULATOR_HUNGRY   makes the libraries fail unless so many bytes of the GPU are free
// EMULATOR_FAILING  makes the libraries fail in "preparing" or in "running" a product
// EMULATOR_CUDNN_VERSION is what cuDNN reports, and EMULATOR_CUDNN_WORKSPACE the bytes that it asks for a filters' gradient
// EMULATOR_NO_WAITING lets a launch that begins early run on past `await_previous`
// EMULATOR_TWO_GPUS makes it count two, of which a process can use one
// EMULATOR_OLD_DRIVER, EMULATOR_NO_GRAPHS, EMULATOR_NO_ALGORITHMS and EMULATOR_WRONG_CONTRACTIONS bring about those faults of an installation

#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

using Kernel = void (*)(void*);

struct Launch {
    Kernel kernel;
    // A pointer, or with `is_struct` what the kernel is given a pointer to.
    std::string argument;
    bool is_struct;
    unsigned blocks, threads, shared_bytes;
    bool begins_early;
};

// Something on the stream: a function, or else a launch.
struct Job {
    std::function<void()> function;
    Launch launch = {};

    template <class F, class = decltype(std::declval<F&>()())> Job(F function) : function(std::move(function)) {}
    Job(Launch launch) : launch(std::move(launch)) {}
};

// The number that CUDA was last asked for.
extern int the_gpu;

[[noreturn]] void fault(const std::string& what);
void require(bool holds, const char* what);
void trace(const char* call);
std::string setting(const char* name);

// One after another. But a block of each launch that begins early runs up to `await_previous` before the two ahead of it.
void run_all(std::vector<Job>& jobs);

// Tells it from all others, among them those of blocks that have begun early.
const void* this_thread();

// Shows each lane of a warp what all have offered. All must call it.
void with_all_lanes(const void* offered, const std::function<void(const void* const*)>& look);

// Faults unless these bytes are aligned to 16, and lie within the launch's shared memory.
void require_shared(const void* start, size_t bytes);

// Nothing runs before the host waits for it, so a missing wait reads stale memory.
void enqueue(void* stream, Job job);

size_t free_bytes();

// Faults unless these bytes lie within one allocation.
void require_inside(const void* start, size_t bytes);
