// Finds a `__managed__` variable through the module that is named, as CUDA 12's runtime does. With none, it
// follows a variable beside that one from context to context.

#include <cuda.h>

#include <cstdio>

__managed__ int count = 4;
__device__ int step;
__global__ void count_up() { count += step; }

// Gives the value before, or -1.
static int set_step() {
    int before, five = 5;
    return cudaMemcpyFromSymbol(&before, step, 4) || cudaMemcpyToSymbol(step, &five, 4) ? -1 : before;
}

static int change_contexts() {
    CUcontext other;
    int first = set_step(), second = set_step();
    if (cudaDeviceReset()) return 1;
    int after_reset = set_step();
    if (cuCtxCreate(&other, nullptr, 0, 0)) return 2;
    int beside = set_step();
    if (cuCtxDestroy(other) || cudaDeviceReset() || cuCtxCreate(&other, nullptr, 0, 0)) return 3;
    int alone = set_step();
    std::printf("%d %d %d %d %d %d\n", first, second, after_reset, beside, alone, set_step());
    return 0;
}

int main(int, char** arguments) {
    if (!arguments[1]) return change_contexts();
    CUmodule module;
    CUdeviceptr found;
    if (cudaFree(nullptr) || cuModuleLoad(&module, arguments[1])) return 1;
    if (cuModuleGetGlobal(&found, nullptr, module, "count")) return 2;
    *(int*)found = 7, count = 8;
    std::printf("%d %d\n", *(volatile int*)found, count);
}
