// A program to be watched. It copies, launches and waits, and then runs a command beside a kernel that
// spins.
//
//     watched [COMMAND]

#include <hip/hip_runtime.h>

#include <cstdlib>
#include <vector>

// The headers deprecate them.
extern "C" hipError_t hipProfilerStart(), hipProfilerStop();

#define OK(call) \
    if (call != hipSuccess) return __LINE__

template <int BY>
__global__ void add(int* values) {
    values[threadIdx.x] += BY;
}

__global__ void spin(volatile int* flag) {
    while (!*flag) __builtin_amdgcn_s_sleep(1);
}

int main(int count, char** arguments) {
    int *values, one = 1;
    std::vector<int> host(64);
    hipStream_t stream;
    OK(hipMalloc(&values, 32 << 20));
    OK(hipStreamCreateWithFlags(&stream, hipStreamNonBlocking));
    OK(hipProfilerStart());
    OK(hipMemcpy(values, host.data(), 256, hipMemcpyHostToDevice));
    for (int round = 0; round < 3; round++) add<1><<<1, 64, 0, stream>>>(values);
    add<-3><<<1, 64, 0, stream>>>(values);
    OK(hipStreamSynchronize(stream));
    OK(hipMemcpy(host.data(), values, 128, hipMemcpyDeviceToHost));
    OK(hipProfilerStop());
    if (count == 1) return host[0];

    spin<<<1, 1, 0, stream>>>(values);
    int status = std::system(arguments[1]);
    OK(hipMemcpy(values, &one, 4, hipMemcpyHostToDevice));
    OK(hipStreamSynchronize(stream));
    return status != 0;
}
