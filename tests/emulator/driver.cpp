// Memory, the stream, graphs and the compiler, under CUDA's names and under HIP's.

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <fstream>
#include <iterator>
#include <map>
#include <utility>

#include "emulator.h"

namespace {

constexpr int OUT_OF_MEMORY = 2, NOT_FOUND = 500, COMPILATION_FAILED = 6, RECORDING_FAILED = 901;
constexpr size_t PAGE = 4096, ALIGNMENT = 256;

using Graph = std::vector<Job>;

// Never destroyed: other threads may still be at work when the process ends.
auto& allocations = *new std::map<const char*, size_t>;
auto& queue = *new Graph;
Graph* recording;
// As in ROCm 7.2, a recording that has failed spoils the stream until the next begins.
bool is_spoiled;
size_t allocated, jobs_done;
thread_local bool is_entered;
char the_stream;

size_t rounded(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

int enter() {
    is_entered = true;
    return 0;
}

void run_until(size_t end) {
    if (end <= jobs_done) return;
    const auto last = queue.begin() + (end - jobs_done);
    Graph due(std::make_move_iterator(queue.begin()), std::make_move_iterator(last));
    queue.erase(queue.begin(), last);
    jobs_done = end;
    run_all(due);
}

int synchronize(void* stream) {
    require(is_entered && stream == &the_stream && !recording, "a wait on a wrong stream, or while recording");
    if (is_spoiled) return RECORDING_FAILED;
    trace("synchronize");
    run_until(jobs_done + queue.size());
    return 0;
}

// New memory holds NaN, and a page that cannot be touched follows it.
int allocate(void** to, size_t bytes) {
    require(is_entered && !recording && bytes > 0, "a bad allocation");
    if (bytes > free_bytes()) return OUT_OF_MEMORY;
    const size_t pages = rounded(bytes, PAGE);
    char* mapping = static_cast<char*>(mmap(nullptr, pages + PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    require(mapping != MAP_FAILED && mprotect(mapping + pages, PAGE, PROT_NONE) == 0, "the host has no memory");
    std::memset(mapping, 0xff, pages);
    *to = mapping + pages - rounded(bytes, ALIGNMENT);
    allocations[static_cast<char*>(*to)] = bytes;
    allocated += bytes;
    trace("allocate");
    return 0;
}

int release(char* start) {
    require(is_entered && queue.empty() && allocations.count(start), "a bad release");
    const size_t bytes = allocations.extract(start).mapped();
    allocated -= bytes;
    return munmap(start + rounded(bytes, ALIGNMENT) - rounded(bytes, PAGE), rounded(bytes, PAGE) + PAGE);
}

int upload(void* to, const char* from, size_t bytes, void* stream) {
    require_inside(to, bytes);
    trace("upload");
    enqueue(stream, [to, staged = std::string(from, bytes)] { staged.copy(static_cast<char*>(to), staged.size()); });
    return 0;
}

int download(void* to, const void* from, size_t bytes, void* stream) {
    require_inside(from, bytes);
    trace("download");
    enqueue(stream, [=] { std::memcpy(to, from, bytes); });
    return 0;
}

int copy(void* to, const void* from, size_t bytes, void* stream) {
    require_inside(to, bytes);
    require_inside(from, bytes);
    trace("copy");
    enqueue(stream, [=] { std::memcpy(to, from, bytes); });
    return 0;
}

// A binary is the path of a shared library.
int load(void** module, const char* binary) {
    *module = dlopen(binary, RTLD_NOW);
    if (!*module) fault(dlerror());
    return 0;
}

int unload(void* module) {
    require(is_entered && queue.empty(), "a module is unloaded while work is queued");
    return dlclose(module);
}

struct Function {
    void* kernel;
    // The one that takes a struct is called through a wrapper. All others take a pointer.
    const size_t* struct_size;
    // CUDA takes a kernel's static shared memory from the 48 KiB, and most have some.
    unsigned max_shared_bytes = 47 << 10;
};

int find(Function** to, void* module, const char* name) {
    const bool takes_struct = std::strcmp(name, "set_parameters") == 0;
    *to = new Function{dlsym(module, takes_struct ? "call_set_parameters" : name),
                       takes_struct ? static_cast<size_t*>(dlsym(module, "size_of_parameters")) : nullptr};
    return (*to)->kernel ? 0 : NOT_FOUND;
}

int launch(Function* function, unsigned blocks, unsigned y, unsigned z, unsigned threads, unsigned ty, unsigned tz,
           unsigned shared, void* stream, char** arguments, void** extra, bool begins_early = false) {
    require(y * z * ty * tz == 1 && !extra, "a launch of a kind that is not emulated");
    const size_t* size = function->struct_size;
    require(!size || *size <= 4096, "a kernel's arguments are too large");
    trace(size ? "set_parameters" : "launch");
    require(shared <= function->max_shared_bytes, "a launch has more shared memory than its kernel has asked for");
    if (begins_early) trace("early launch");
    const std::string argument(arguments[0], size ? *size : sizeof(void*));
    enqueue(stream, Launch{reinterpret_cast<Kernel>(function->kernel), argument, size != nullptr, blocks, threads, shared, begins_early});
    return 0;
}

// CUDA's `CUlaunchConfig`, and the numbers of two attributes.
struct LaunchConfig {
    unsigned sizes[7];
    void* stream;
    const int* attribute;
    unsigned attribute_count;
};
constexpr int EARLY_START = 6, MAX_SHARED_BYTES = 8;

int capability() { return setting("EMULATOR_CAPABILITY").empty() ? 90 : std::stoi(setting("EMULATOR_CAPABILITY")); }

int begin_recording(void* stream, int) {
    require(stream == &the_stream && !recording, "a bad start of a recording");
    recording = new Graph, is_spoiled = false;
    return 0;
}

int end_recording(Graph** to, bool failure_spoils) {
    *to = std::exchange(recording, nullptr);
    if ((*to)->empty() || setting("EMULATOR_NO_GRAPHS").empty()) return 0;
    is_spoiled = failure_spoils;
    return RECORDING_FAILED;
}

int instantiate(Graph** to, Graph* graph, uint64_t) {
    *to = new Graph(*graph);
    return 0;
}

int destroy(Graph* graph) {
    delete graph;
    return 0;
}

int replay(Graph* graph, void* stream) {
    trace("replay");
    for (Job& job : *graph) enqueue(stream, job);
    return 0;
}

struct Program {
    std::string source, binary, log;
};

int create_program(Program** to, const char* source, const char*, int, void*, void*) {
    *to = new Program{source, "", ""};
    if (std::strstr(source, "set_parameters")) {
        (*to)->source += "extern \"C\" void call_set_parameters(Parameters* parameters) { set_parameters(*parameters); }\n"
                         "extern \"C\" const unsigned long size_of_parameters = sizeof(Parameters);\n";
    }
    return 0;
}

int compile(Program* program, int, const char**) {
    static std::atomic<int> count;
    trace("compile");
    const std::string narrow = "typedef i32 I;\ntypedef u32 U;";
    for (size_t at; !setting("EMULATOR_WIDE").empty() && (at = program->source.find(narrow)) != std::string::npos;) {
        program->source.replace(at, narrow.size(), "typedef i64 I;\ntypedef u64 U;");
        trace("widened");
    }
    const std::string folder = setting("EMULATOR_FOLDER"), flags = setting("EMULATOR_FLAGS");
    program->binary = folder + "/" + std::to_string(std::hash<std::string>()(program->source + flags)) + ".so";
    if (access(program->binary.c_str(), R_OK) == 0) return 0;
    const std::string draft = program->binary + "." + std::to_string(getpid()) + "-" + std::to_string(count++);
    std::ofstream(draft + ".cpp") << program->source;
    const std::string command = "g++ -std=c++17 -pipe -shared -fPIC -nostdlib -fno-exceptions -fno-gnu-unique -w -ffp-contract=off "
        "-fsanitize=alignment -fsanitize-undefined-trap-on-error " +
        flags + " -include '" + folder + "/kernel.h' '" + draft + ".cpp' -o '" + draft + "' -L'" + folder +
        "' -lemulator -lm -lc 2>'" + draft + ".log'";
    const bool has_failed = std::system(command.c_str()) != 0;
    std::ifstream log(draft + ".log");
    program->log.assign(std::istreambuf_iterator<char>(log), {});
    if (has_failed) return COMPILATION_FAILED;
    std::remove((draft + ".cpp").c_str()), std::remove((draft + ".log").c_str());
    return std::rename(draft.c_str(), program->binary.c_str());
}

template <class T> int give(T* to, T value) {
    *to = value;
    return 0;
}

int give_text(char* to, const std::string& text) {
    std::strcpy(to, text.c_str());
    return 0;
}

}  // namespace

int the_gpu;

size_t free_bytes() {
    const std::string limit = setting("EMULATOR_MEMORY");
    return (limit.empty() ? 4ull << 30 : std::stoull(limit)) - allocated;
}

void fault(const std::string& what) {
    std::fprintf(stderr, "the emulator found a fault: %s\n", what.c_str());
    std::abort();
}

void require(bool holds, const char* what) {
    if (!holds) fault(what);
}

std::string setting(const char* name) { return std::getenv(name) ? std::getenv(name) : ""; }

void trace(const char* call) {
    static FILE* file = std::fopen(setting("EMULATOR_TRACE").c_str(), "a");
    if (file) std::fprintf(file, "%s\n", call), std::fflush(file);
}

void enqueue(void* stream, Job job) {
    require(is_entered && stream == &the_stream, "work for a wrong stream, or from a thread with no context");
    (recording ? *recording : queue).push_back(std::move(job));
}

void require_inside(const void* start, size_t bytes) {
    auto after = allocations.upper_bound(static_cast<const char*>(start));
    require(after != allocations.begin(), "an address is not the GPU's");
    --after;
    require(static_cast<const char*>(start) + bytes <= after->first + after->second, "an access leaves its allocation");
}

#define BOTH(cuda, hip, parameters, result) \
    extern "C" int cuda parameters { return result; } \
    extern "C" int hip parameters { return result; }

BOTH(cuDeviceGetCount, hipGetDeviceCount, (int* to), give(to, setting("EMULATOR_TWO_GPUS").empty() ? 1 : 2))
BOTH(cuCtxSetCurrent, hipSetDevice, (intptr_t), enter())
BOTH(cuStreamCreate, hipStreamCreateWithFlags, (char** to, unsigned), give(to, &the_stream))
BOTH(cuStreamSynchronize, hipStreamSynchronize, (void* stream), synchronize(stream))
BOTH(cuMemAlloc_v2, hipMalloc, (void** to, size_t bytes), allocate(to, bytes))
BOTH(cuMemFree_v2, hipFree, (char* start), release(start))
BOTH(cuMemcpyHtoDAsync_v2, hipMemcpyHtoDAsync, (void* to, char* from, size_t bytes, void* stream), upload(to, from, bytes, stream))
BOTH(cuMemcpyDtoHAsync_v2, hipMemcpyDtoHAsync, (void* to, void* from, size_t bytes, void* stream), download(to, from, bytes, stream))
BOTH(cuMemcpyDtoDAsync_v2, hipMemcpyDtoDAsync, (void* to, void* from, size_t bytes, void* stream), copy(to, from, bytes, stream))
BOTH(cuModuleLoadData, hipModuleLoadData, (void** to, char* binary), load(to, binary))
BOTH(cuModuleUnload, hipModuleUnload, (void* module), unload(module))
BOTH(cuModuleGetFunction, hipModuleGetFunction, (Function** to, void* module, char* name), find(to, module, name))
BOTH(cuStreamBeginCapture_v2, hipStreamBeginCapture, (void* stream, int mode), begin_recording(stream, mode))
BOTH(cuGraphInstantiateWithFlags, hipGraphInstantiateWithFlags, (Graph** to, Graph* graph, uint64_t flags), instantiate(to, graph, flags))
BOTH(cuGraphDestroy, hipGraphDestroy, (Graph* graph), destroy(graph))
BOTH(cuGraphExecDestroy, hipGraphExecDestroy, (Graph* graph), destroy(graph))
BOTH(cuGraphLaunch, hipGraphLaunch, (Graph* graph, void* stream), replay(graph, stream))

BOTH(nvrtcCreateProgram, hiprtcCreateProgram, (Program** to, char* source, char* name, int n, void* a, void* b), create_program(to, source, name, n, a, b))
BOTH(nvrtcDestroyProgram, hiprtcDestroyProgram, (Program** program), (delete *program, 0))
BOTH(nvrtcCompileProgram, hiprtcCompileProgram, (Program* program, int n, const char** options), compile(program, n, options))
BOTH(nvrtcGetCUBINSize, hiprtcGetCodeSize, (Program* program, size_t* to), give(to, program->binary.size() + 1))
BOTH(nvrtcGetCUBIN, hiprtcGetCode, (Program* program, char* to), give_text(to, program->binary))
BOTH(nvrtcGetProgramLogSize, hiprtcGetProgramLogSize, (Program* program, size_t* to), give(to, program->log.size() + 1))
BOTH(nvrtcGetProgramLog, hiprtcGetProgramLog, (Program* program, char* to), give_text(to, program->log))

extern "C" {
int hipModuleLaunchKernel(Function* f, unsigned x, unsigned y, unsigned z, unsigned tx, unsigned ty, unsigned tz, unsigned shared, void* stream,
                          char** arguments, void** extra) {
    return launch(f, x, y, z, tx, ty, tz, shared, stream, arguments, extra);
}
int cuLaunchKernelEx(const LaunchConfig* config, Function* f, char** arguments, void** extra) {
    const bool is_early = config->attribute_count > 0;
    require(!is_early || (config->attribute_count == 1 && config->attribute[0] == EARLY_START && config->attribute[2] == 1 && capability() >= 90),
            "a launch has an attribute that this GPU lacks");
    const unsigned* n = config->sizes;
    return launch(f, n[0], n[1], n[2], n[3], n[4], n[5], n[6], config->stream, arguments, extra, is_early);
}
int cuFuncSetAttribute(Function* f, int attribute, int bytes) {
    require(attribute == MAX_SHARED_BYTES && bytes <= (capability() == 90 ? 227 : capability() == 80 ? 163 : capability() > 80 ? 99 : 64) << 10,
            "a kernel asks for more shared memory than this GPU has");
    return give(&f->max_shared_bytes, unsigned(bytes));
}
// An event counts the jobs ahead of it, from the first that was ever queued.
int cuEventCreate(size_t** to, unsigned) { return give(to, new size_t); }
int cuEventDestroy_v2(size_t* event) { return delete event, 0; }
int cuEventRecord(size_t* event, void* stream) {
    require(is_entered && stream == &the_stream && !recording, "an event on a wrong stream, or while recording");
    return give(event, jobs_done + queue.size());
}
int cuEventSynchronize(size_t* event) {
    if (*event < jobs_done + queue.size()) trace("wait with work queued");
    run_until(*event);
    return 0;
}
int cuMemcpyDtoH_v2(void* to, void* from, size_t bytes) {
    require_inside(from, bytes);
    std::memcpy(to, from, bytes);
    return 0;
}
int cuStreamEndCapture(void*, Graph** to) { return end_recording(to, false); }
int hipStreamEndCapture(void*, Graph** to) { return end_recording(to, true); }
int cuInit(unsigned) { return 0; }
int cuDriverGetVersion(int* to) { return give(to, setting("EMULATOR_OLD_DRIVER").empty() ? 13000 : 12080); }
int nvrtcVersion(int* major, int* minor) { return give(major, 13) + give(minor, 0); }
int hipRuntimeGetVersion(int* to) { return give(to, 0); }
int cuDeviceGet(int* to, int number) { return give(to, the_gpu = number); }
int cuDeviceGetAttribute(int* to, int attribute, int) {
    return give(to, attribute == 75 ? capability() / 10 : capability() % 10);
}
int cuDevicePrimaryCtxRetain(char** to, int) { return give(to, &the_stream); }
int cuGetErrorString(int, const char** to) { return give(to, "an emulated error"); }
int hipGetLastError() { return 0; }
const char* hipGetErrorString(int) { return "an emulated error"; }
int hipGetDevicePropertiesR0600(char* properties, int) { return give_text(properties + 1160, "gfx90a"); }
}
