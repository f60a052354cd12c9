// The vendors' libraries, from their documentation. Matrix products go to a real column-major BLAS.

#include <array>
#include <cmath>
#include <cstring>
#include <map>

#include "emulator.h"

extern "C" void dgemm_(const char* transpose_a, const char* transpose_b, const int* m, const int* n, const int* k,
                       const double* alpha, const double* a, const int* lda, const double* b, const int* ldb,
                       const double* beta, double* c, const int* ldc);

unsigned pack(float low, float high);

namespace {

enum Type { F32 = 0, F64 = 1, F16 = 2, BF16 = 14 };

size_t size_of(int type) { return type == F64 ? 8 : type == F32 ? 4 : 2; }

double read(const void* start, int64_t at, int type) {
    if (type == F64) return static_cast<const double*>(start)[at];
    if (type == F16) return static_cast<const _Float16*>(start)[at];
    if (type == F32) return static_cast<const float*>(start)[at];
    const uint32_t bits = uint32_t(static_cast<const uint16_t*>(start)[at]) << 16;
    float value;
    std::memcpy(&value, &bits, sizeof value);
    return value;
}

void write(void* start, int64_t at, int type, double value) {
    require(type != F16, "a result is of f16");
    if (type == F64) static_cast<double*>(start)[at] = value;
    else if (type == BF16) static_cast<uint16_t*>(start)[at] = pack(value, 0);
    else static_cast<float*>(start)[at] = float(value);
}

// As it is stored, column by column.
struct Matrix {
    int type, rows, cols, leading, batches = 1;
    int64_t batch_stride = 0;

    // With its gaps, so that the BLAS itself follows the leading dimension.
    std::vector<double> widened(const void* start, int batch) const {
        require(leading >= rows && rows > 0 && cols > 0, "a leading dimension is too small");
        std::vector<double> values(size_t(cols - 1) * leading + rows);
        require_inside(start, (batch * batch_stride + values.size()) * size_of(type));
        for (size_t at = 0; at < values.size(); at++) values[at] = read(start, batch * batch_stride + at, type);
        return values;
    }
};

// The bits of `cublasLtEpilogue_t`.
enum Epilogue : uint32_t { PLAIN = 1, BIAS = 4, GELU = 32, GRADIENT = 64, AUXILIARY = 128 };

// What follows a product. The auxiliary matrix is GELU's input.
struct Finish {
    uint32_t epilogue = PLAIN;
    const void* bias = nullptr;
    void* auxiliary = nullptr;
    int64_t leading = 0;

    double operator()(double x, int row, int64_t col, int type) const {
        const double slope = std::sqrt(2 / M_PI), cubic = 0.044715;
        if (bias) x += read(bias, row, type);
        if (epilogue & GRADIENT) {
            const double at = read(auxiliary, col * leading + row, type), t = std::tanh(slope * (at + cubic * at * at * at));
            return x * 0.5 * (1 + t + at * (1 - t * t) * slope * (1 + 3 * cubic * at * at));
        }
        if (auxiliary) write(auxiliary, col * leading + row, type, x);
        return epilogue & GELU ? 0.5 * x * (1 + std::tanh(slope * (x + cubic * x * x * x))) : x;
    }
};

void gemm(bool transpose_a, bool transpose_b, double alpha, const void* a, Matrix of_a, const void* b, Matrix of_b,
          double beta, const void* c, Finish finish, void* d, Matrix of_d) {
    const int k = transpose_a ? of_a.rows : of_a.cols;
    require((transpose_a ? of_a.cols : of_a.rows) == of_d.rows && (transpose_b ? of_b.cols : of_b.rows) == k &&
                (transpose_b ? of_b.rows : of_b.cols) == of_d.cols && of_a.type == of_b.type &&
                of_a.batches == of_d.batches && of_b.batches == of_d.batches,
            "the matrices of a product do not fit");
    for (int batch = 0; batch < of_d.batches; batch++) {
        auto result = of_d.widened(beta == 0 ? d : c, batch);
        dgemm_(transpose_a ? "T" : "N", transpose_b ? "T" : "N", &of_d.rows, &of_d.cols, &k, &alpha,
               of_a.widened(a, batch).data(), &of_a.leading, of_b.widened(b, batch).data(), &of_b.leading, &beta,
               result.data(), &of_d.leading);
        for (int64_t col = 0; col < of_d.cols; col++) {
            for (int row = 0; row < of_d.rows; row++) {
                const int64_t at = col * of_d.leading + row;
                write(d, batch * of_d.batch_stride + at, of_d.type, finish(result[at], row, col, of_d.type));
            }
        }
    }
}

struct Attributes {
    std::map<int, std::string> bytes;

    template <class T> T get(int attribute, T otherwise) const {
        if (!bytes.count(attribute)) return otherwise;
        require(bytes.at(attribute).size() == sizeof(T), "an attribute has the wrong size");
        std::memcpy(&otherwise, bytes.at(attribute).data(), sizeof(T));
        return otherwise;
    }
};

struct Operation : Attributes { int compute, scale; };
struct Layout : Attributes {
    Matrix matrix;
    Matrix whole() const { return {matrix.type, matrix.rows, matrix.cols, matrix.leading, get<int32_t>(5, 1), get<int64_t>(6, 0)}; }
};

Finish finish_of(const Operation& operation) {
    const uint32_t epilogue = operation.get<uint32_t>(7, PLAIN), activation = epilogue & ~BIAS;
    require(epilogue == PLAIN || epilogue == BIAS || activation == GELU || activation == (GELU | AUXILIARY) || epilogue == (GRADIENT | AUXILIARY),
            "an epilogue that is not emulated");
    Finish finish = {epilogue};
    if (epilogue & BIAS) finish.bias = operation.get<void*>(8, nullptr);
    if (epilogue & AUXILIARY) finish.auxiliary = operation.get<void*>(11, nullptr), finish.leading = operation.get<int64_t>(12, 0);
    require(!finish.bias == !(epilogue & BIAS) && !finish.auxiliary == !(epilogue & AUXILIARY), "an epilogue lacks its address");
    return finish;
}

// It remembers the alignments that it was chosen for.
struct Algorithm { uint64_t alignments[8]; };

struct Handle { void *stream, *workspace; };
struct Strided { int type; std::vector<int64_t> sizes, strides; };
struct Convolution { int padding[2], step[2], dilation[2], groups = 1, math = 0; };
struct Contraction { Strided tensors[3]; std::vector<int32_t> modes[3]; };

int factor_type(int result) { return result == F64 ? F64 : F32; }

bool is_hungry() { return !setting("EMULATOR_HUNGRY").empty() && free_bytes() < std::stoull(setting("EMULATOR_HUNGRY")); }

// Whether EMULATOR_FAILING names this step. It then leaves a trace.
bool fails(const char* step) { return setting("EMULATOR_FAILING") == step && (trace("failure"), true); }

size_t number(const char* name, size_t otherwise) { return setting(name).empty() ? otherwise : std::stoull(setting(name)); }

template <class T> int create(T** to, T value = T()) {
    *to = new T(value);
    return 0;
}

template <class T> int destroy(T* object) {
    delete object;
    return 0;
}

int set(Attributes* object, int attribute, const char* value, size_t size) {
    object->bytes[attribute] = std::string(value, size);
    return 0;
}

int contract(const Contraction& plan, const void* alpha, const void* a, const void* b, const void* beta, void* d, void* stream) {
    if (fails("running")) return 13;
    const int type = plan.tensors[2].type;
    require(read(alpha, 0, type) == 1 && read(beta, 0, type) == 0, "factors that are not emulated");
    std::map<int32_t, int64_t> sizes, uses;
    for (int tensor = 0; tensor < 3; tensor++) {
        for (size_t axis = 0; axis < plan.modes[tensor].size(); axis++) {
            const int64_t size = plan.tensors[tensor].sizes[axis];
            require(sizes.emplace(plan.modes[tensor][axis], size).first->second == size, "a mode has two sizes");
            require(plan.tensors[tensor].strides[axis] > 0, "a stride is not positive");
            uses[plan.modes[tensor][axis]]++;
        }
    }
    int64_t terms = 1;
    for (auto [mode, size] : sizes) terms *= size, require(uses[mode] > 1, "a mode is in one tensor only");
    trace("contraction");
    enqueue(stream, [=] {
        std::map<int64_t, double> sums;
        for (int64_t term = 0; term < terms; term++) {
            int64_t rest = term, at[3] = {};
            for (auto [mode, size] : sizes) {
                for (int tensor = 0; tensor < 3; tensor++) {
                    for (size_t axis = 0; axis < plan.modes[tensor].size(); axis++) {
                        if (plan.modes[tensor][axis] == mode) at[tensor] += rest % size * plan.tensors[tensor].strides[axis];
                    }
                }
                rest /= size;
            }
            sums[at[2]] += read(a, at[0], type) * read(b, at[1], type);
        }
        for (auto [at, sum] : sums) write(d, at, type, sum + !setting("EMULATOR_WRONG_CONTRACTIONS").empty());
    });
    return 0;
}

int describe_contraction(Contraction** to, Strided* a, int32_t* of_a, Strided* b, int32_t* of_b, Strided* d, int32_t* of_d, size_t compute) {
    require(compute == (d->type == F64 ? 16 : 4), "a wrong compute descriptor");
    return create(to, {{*a, *b, *d}, {{of_a, of_a + a->sizes.size()}, {of_b, of_b + b->sizes.size()}, {of_d, of_d + d->sizes.size()}}});
}

// The workspace of a convolution.
constexpr size_t NEEDED = 1000;

// Computes the one of the input, the filters and the output that is `wanted` from the other two.
int convolve(Handle* handle, std::array<Strided, 3> tensors, std::array<void*, 3> starts, int wanted, Convolution how, void* workspace, size_t bytes) {
    if (fails("running")) return 5003;
    const Strided X = tensors[0], W = tensors[1], Y = tensors[2];
    require(X.sizes[0] == Y.sizes[0] && X.sizes[1] == W.sizes[1] * how.groups && W.sizes[0] == Y.sizes[1], "channels do not fit");
    require(X.type == W.type && X.type == Y.type, "the types of a convolution differ");
    for (int axis = 0; axis < 2; axis++) {
        const int64_t span = (W.sizes[2 + axis] - 1) * how.dilation[axis] + 1;
        require(Y.sizes[2 + axis] == (X.sizes[2 + axis] + 2 * how.padding[axis] - span) / how.step[axis] + 1, "a convolution's result has a wrong size");
    }
    for (int at = 0; at < 3; at++) {
        require(uintptr_t(starts[at]) % 16 == 0, "an operand is misaligned");
        require_inside(starts[at], tensors[at].sizes[0] * tensors[at].strides[0] * size_of(X.type));
    }
    if (bytes > 0) require_inside(workspace, bytes);
    trace(wanted == 2 ? "convolution" : wanted == 1 ? "filter gradient" : "input gradient");
    trace(X.type == BF16 ? "bf16 convolution" : how.math == 3 ? "f32 convolution" : "tf32 convolution");
    enqueue(handle->stream, [=] {
        std::memset(workspace, 0xff, bytes);
        std::vector<double> sums(tensors[wanted].sizes[0] * tensors[wanted].strides[0]);
        for (int64_t y = 0; y < Y.sizes[0] * Y.strides[0]; y++) {
            const int64_t image = y / Y.strides[0], row = y / Y.strides[2] % Y.sizes[2], col = y / Y.strides[3] % Y.sizes[3], filter = y % Y.sizes[1];
            for (int64_t tap = 0; tap < W.strides[0]; tap++) {
                const int64_t channel = filter / (W.sizes[0] / how.groups) * W.sizes[1] + tap % W.sizes[1];
                const int64_t h = row * how.step[0] + tap / W.strides[2] * how.dilation[0] - how.padding[0];
                const int64_t v = col * how.step[1] + tap / W.strides[3] % W.sizes[3] * how.dilation[1] - how.padding[1];
                if (h < 0 || h >= X.sizes[2] || v < 0 || v >= X.sizes[3]) continue;
                const int64_t at[] = {image * X.strides[0] + h * X.strides[2] + v * X.strides[3] + channel, filter * W.strides[0] + tap, y};
                const int a = (wanted + 1) % 3, b = (wanted + 2) % 3;
                sums[at[wanted]] += read(starts[a], at[a], X.type) * read(starts[b], at[b], X.type);
            }
        }
        for (size_t at = 0; at < sums.size(); at++) write(starts[wanted], at, X.type, sums[at]);
    });
    return 0;
}

}  // namespace

#define TENSOR(name, parameters, result) \
    extern "C" int cutensor##name parameters { return result; } \
    extern "C" int hiptensor##name parameters { return result; }

TENSOR(Create, (Handle** to), create(to))
TENSOR(CreateTensorDescriptor, (Handle*, Strided** to, uint32_t rank, int64_t* sizes, int64_t* strides, int type, uint32_t),
       create(to, {type, {sizes, sizes + rank}, {strides, strides + rank}}))
TENSOR(CreateContraction,
       (Handle*, Contraction** to, Strided* a, int32_t* of_a, int, Strided* b, int32_t* of_b, int, Strided*, int32_t*, int, Strided* d, int32_t* of_d, size_t compute),
       describe_contraction(to, a, of_a, b, of_b, d, of_d, compute))
TENSOR(CreatePlanPreference, (Handle*, int** to, int, int), create(to))
TENSOR(DestroyTensorDescriptor, (Strided* object), destroy(object))
TENSOR(DestroyOperationDescriptor, (Contraction* object), destroy(object))
TENSOR(DestroyPlanPreference, (int* object), destroy(object))
TENSOR(DestroyPlan, (Contraction* object), destroy(object))
TENSOR(Contract, (Handle*, Contraction* plan, void* alpha, void* a, void* b, void* beta, void*, void* d, void*, uint64_t, void* stream),
       contract(*plan, alpha, a, b, beta, d, stream))

extern "C" {
size_t CUTENSOR_COMPUTE_DESC_32F = 4, CUTENSOR_COMPUTE_DESC_64F = 16;

int cutensorCreatePlan(Handle*, Contraction** to, Contraction* contraction, int*, uint64_t) { return create(to, *contraction); }

int hiptensorCreatePlan(Handle*, Contraction** to, Contraction* contraction, int*, uint64_t) {
    std::map<int32_t, int> uses;
    for (int tensor = 0; tensor < 3; tensor++) {
        int64_t elements = 1, span = 1;
        for (size_t axis = 0; axis < contraction->modes[tensor].size(); axis++) {
            const int64_t size = contraction->tensors[tensor].sizes[axis];
            elements *= size, span += (size - 1) * contraction->tensors[tensor].strides[axis];
            require(++uses[contraction->modes[tensor][axis]] < 3, "hipTensor is given a shared batch");
        }
        require(span == elements, "hipTensor is given gaps");
    }
    return create(to, *contraction);
}

size_t cublasLtGetVersion() { return 130000; }
int cublasLtCreate(Handle** to) { return create(to); }
int cublasLtMatmulDescCreate(Operation** to, int compute, int scale) { return create(to, {{}, compute, scale}); }
int cublasLtMatrixLayoutCreate(Layout** to, int type, uint64_t rows, uint64_t cols, int64_t leading) {
    return create(to, {{}, {type, int(rows), int(cols), int(leading)}});
}
int cublasLtMatmulPreferenceCreate(Attributes** to) { return create(to); }
int cublasLtMatmulDescDestroy(Operation* object) { return destroy(object); }
int cublasLtMatrixLayoutDestroy(Layout* object) { return destroy(object); }
int cublasLtMatmulPreferenceDestroy(Attributes* object) { return destroy(object); }
int cublasLtMatmulDescSetAttribute(Operation* object, int which, char* value, size_t size) { return set(object, which, value, size); }
int cublasLtMatrixLayoutSetAttribute(Layout* object, int which, char* value, size_t size) { return set(object, which, value, size); }
int cublasLtMatmulPreferenceSetAttribute(Attributes* object, int which, char* value, size_t size) { return set(object, which, value, size); }

int cublasLtMatmulAlgoGetHeuristic(Handle*, Operation* operation, Layout*, Layout*, Layout*, Layout* of_d, Attributes* preference, int, Algorithm* to, int* found) {
    require(of_d->matrix.type != BF16 || preference->get<uint32_t>(3, 7) == 2, "partial sums may be rounded");
    for (int operand = 0; operand < 4; operand++) to->alignments[operand] = preference->get<uint32_t>(5 + operand, 256);
    const uint64_t bias = operation->get<uint64_t>(8, 0) | 256;
    to->alignments[4] = bias & -bias;
    const Finish finish = finish_of(*operation);
    const uint64_t auxiliary = uintptr_t(finish.auxiliary) | 256;
    to->alignments[5] = auxiliary & -auxiliary;
    if (finish.auxiliary && (finish.leading % 8 != 0 || finish.leading < of_d->matrix.rows)) return 7;
    if (fails("preparing")) return 14;
    *found = setting("EMULATOR_NO_ALGORITHMS").empty();
    return 0;
}

int cublasLtMatmul(Handle*, Operation* operation, void* alpha, void* a, Layout* of_a, void* b, Layout* of_b, void* beta, void* c,
                   Layout*, void* d, Layout* of_d, Algorithm* algorithm, void* workspace, size_t workspace_bytes, void* stream) {
    const void* operands[] = {a, b, c, d};
    for (int at = 0; at < 4; at++) require(uintptr_t(operands[at]) % algorithm->alignments[at] == 0, "an operand is misaligned");
    require_inside(workspace, workspace_bytes);
    if (is_hungry()) return trace("hungry"), 3;
    if (fails("running")) return 13;
    const int type = factor_type(of_d->matrix.type);
    require(of_d->matrix.type == type || of_d->matrix.type == of_a->matrix.type, "a result is narrower than the operands");
    if (of_d->matrix.type == BF16) trace("bf16 result");
    if (of_a->matrix.type == BF16 && (of_a->matrix.leading | of_b->matrix.leading | of_d->matrix.leading) > 1024) {
        trace((of_a->matrix.leading | of_b->matrix.leading | of_d->matrix.leading) % 8 ? "odd large gemm" : "even large gemm");
    }
    require(operation->scale == type && (operation->compute == 70) == (type == F64), "a wrong compute type");
    const Finish finish = finish_of(*operation);
    const void* bias = finish.bias;
    if (finish.auxiliary) {
        require(uintptr_t(finish.auxiliary) % algorithm->alignments[5] == 0 && uintptr_t(finish.auxiliary) % 16 == 0, "GELU's input is misaligned");
        require(finish.auxiliary != d && of_d->whole().batches == 1, "GELU's input is the result, or a batch");
        require_inside(finish.auxiliary, finish.leading * of_d->matrix.cols * size_of(of_d->matrix.type));
    }
    if (finish.epilogue & (GELU | GRADIENT)) trace(finish.epilogue & GRADIENT ? "gelu gradient" : finish.auxiliary ? "gelu with input" : "gelu");
    // Some of the real kernels read it in vectors, whatever the heuristic has seen.
    require(uintptr_t(bias) % algorithm->alignments[4] == 0 && uintptr_t(bias) % 16 == 0, "a bias is misaligned");
    require(bias != d, "a bias shares the memory of the result");
    const double factors[] = {read(alpha, 0, type), read(beta, 0, type)};
    trace(operation->compute == 77 ? "tf32 gemm" : of_a->matrix.type == BF16 ? "bf16 gemm" : "gemm");
    if (bias) trace("bias");
    if (factors[1] != 0) trace("residual");
    enqueue(stream, std::bind(gemm, operation->get<int32_t>(3, 0), operation->get<int32_t>(4, 0), factors[0], a, of_a->whole(), b,
                              of_b->whole(), factors[1], c, finish, d, of_d->whole()));
    return 0;
}

int hipblasCreate(Handle** to) { return create(to); }
int hipblasSetStream(Handle* handle, void* stream) { return handle->stream = stream, 0; }
int rocblas_set_workspace(Handle* handle, void* start, size_t bytes) { return require_inside(start, bytes), handle->workspace = start, 0; }
int hipblasSetAtomicsMode(Handle*, int) { return 0; }

int hipblasGemmStridedBatchedEx(Handle* handle, int how_a, int how_b, int m, int n, int k, void* alpha, void* a, int type_a, int lda,
                                int64_t stride_a, void* b, int type_b, int ldb, int64_t stride_b, void* beta, void* c, int type_c,
                                int ldc, int64_t stride_c, int batches, int compute, int) {
    require(compute == (type_c == F64 ? 7 : 2), "a wrong compute type");
    require(handle->workspace, "rocBLAS has no workspace, and would allocate one that a graph outlives");
    if (fails("running")) return 6;
    const bool ta = how_a == 112, tb = how_b == 112;
    trace(type_a == BF16 ? "bf16 gemm" : "gemm");
    enqueue(handle->stream, std::bind(gemm, ta, tb, read(alpha, 0, factor_type(type_c)), a, Matrix{type_a, ta ? k : m, ta ? m : k, lda, batches, stride_a},
                                      b, Matrix{type_b, tb ? n : k, tb ? k : n, ldb, batches, stride_b}, read(beta, 0, factor_type(type_c)), c,
                                      Finish{}, c, Matrix{type_c, m, n, ldc, batches, stride_c}));
    return 0;
}

size_t cudnnGetVersion() { return number("EMULATOR_CUDNN_VERSION", 91300); }
size_t cudnnGetCudartVersion() { return 13000; }
int cudnnCreate(Handle** to) { return is_hungry() ? (trace("hungry"), 4004) : fails("preparing") ? 1002 : create(to); }
int cudnnSetStream(Handle* handle, void* stream) { return handle->stream = stream, 0; }
int cudnnCreateTensorDescriptor(Strided** to) { return create(to); }
int cudnnCreateFilterDescriptor(Strided** to) { return create(to); }
int cudnnCreateConvolutionDescriptor(Convolution** to) { return create(to); }
int cudnnDestroyTensorDescriptor(Strided* object) { return destroy(object); }
int cudnnDestroyFilterDescriptor(Strided* object) { return destroy(object); }
int cudnnDestroyConvolutionDescriptor(Convolution* object) { return destroy(object); }
int cudnnSetConvolutionGroupCount(Convolution* how, int groups) { return how->groups = groups, 0; }
int cudnnSetConvolutionMathType(Convolution* how, int math) { return how->math = math, 0; }

int cudnnSetTensor4dDescriptor(Strided* to, int format, int type, int n, int c, int h, int w) {
    require(format == 1 && (type == 0 || type == 9), "a tensor of a kind that is not emulated");
    return *to = {type == 9 ? BF16 : F32, {n, c, h, w}, {h * w * c, 1, w * c, c}}, 0;
}

int cudnnSetFilter4dDescriptor(Strided* to, int type, int format, int k, int c, int h, int w) {
    return cudnnSetTensor4dDescriptor(to, format, type, k, c, h, w);
}

int cudnnSetConvolution2dDescriptor(Convolution* to, int pad_h, int pad_w, int u, int v, int dilation_h, int dilation_w, int mode, int) {
    require(pad_h >= 0 && pad_w >= 0 && mode == 1, "a convolution of a kind that is not emulated");
    return *to = {{pad_h, pad_w}, {u, v}, {dilation_h, dilation_w}}, 0;
}

int cudnnGetConvolutionForwardWorkspaceSize(Handle*, Strided*, Strided*, Convolution*, Strided*, int, size_t* to) { return *to = NEEDED, 0; }
int cudnnGetConvolutionBackwardDataWorkspaceSize(Handle*, Strided*, Strided*, Convolution*, Strided*, int, size_t* to) { return *to = 0, 0; }
int cudnnGetConvolutionBackwardFilterWorkspaceSize(Handle*, Strided*, Strided*, Convolution*, Strided*, int, size_t* to) {
    return *to = number("EMULATOR_CUDNN_WORKSPACE", NEEDED), 0;
}

#define PASS(name, first, second, result, which) \
    int cudnnConvolution##name(Handle* handle, float* alpha, Strided* of_##first, void* first, Strided* of_##second, void* second, \
                               Convolution* how, int algorithm, void* workspace, size_t bytes, float* beta, Strided* of_##result, void* result) { \
        require(*alpha == 1 && *beta == 0 && algorithm == 1, "factors that are not emulated, or an algorithm that is not a plain one with no atomics"); \
        require(which == 0 || bytes >= NEEDED, "a workspace is too small"); \
        return convolve(handle, {*of_x, *of_w, *of_y}, {x, w, y}, which, *how, workspace, bytes); \
    }

PASS(BackwardData, w, y, x, 0)
PASS(BackwardFilter, x, y, w, 1)
PASS(Forward, x, w, y, 2)
}
