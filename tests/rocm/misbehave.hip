// Kernels that make AMD's runtime write to its own output, or abort its process.
//
//   misbehave print|assert|stray

#include <hip/hip_runtime.h>

#include <cassert>
#include <cstdio>
#include <string>

__global__ void print(int *value) {
    printf("the secret is %d\n", *value);
    *value += 1;
}

__global__ void insist(int *value) { assert(*value == 0 && "the secret is not zero"); }

__global__ void stray(int *value) { value[1ull << 38] = 1; }

int main(int count, char **arguments) {
    const std::string what = count == 2 ? arguments[1] : "";
    int value = 41, *on_gpu = nullptr;
    if (hipMalloc(&on_gpu, sizeof value) != hipSuccess) return 1;
    if (hipMemcpy(on_gpu, &value, sizeof value, hipMemcpyHostToDevice) != hipSuccess) return 1;
    if (what == "print")
        print<<<1, 1>>>(on_gpu);
    else if (what == "assert")
        insist<<<1, 1>>>(on_gpu);
    else if (what == "stray")
        stray<<<1, 1>>>(on_gpu);
    else
        return 2;
    const hipError_t status = hipMemcpy(&value, on_gpu, sizeof value, hipMemcpyDeviceToHost);
    std::printf("%s, %d\n", hipGetErrorName(status), value);
}
