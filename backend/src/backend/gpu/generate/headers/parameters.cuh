// Arguments travel with a launch, where a copy from ordinary host memory might wait for the stream.

struct Parameters {
    u64* to;
    u64 count;
    u64 values[PARAMETERS_A_LAUNCH];
};

extern "C" __global__ void __launch_bounds__(THREADS) set_parameters(Parameters parameters) {
    for (u32 i = threadIdx.x; i < parameters.count; i += THREADS) parameters.to[i] = parameters.values[i];
}
