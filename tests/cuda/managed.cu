// Finds a `__managed__` variable through its module, as CUDA 12's runtime does.

#include <cuda.h>

#include <cstdio>

__managed__ int count = 4;
__global__ void count_up() { count++; }

int main(int, char** arguments) {
    CUmodule module;
    CUdeviceptr found;
    if (cudaFree(nullptr) || cuModuleLoad(&module, arguments[1])) return 1;
    if (cuModuleGetGlobal(&found, nullptr, module, "count")) return 2;
    *(int*)found = 7, count = 8;
    std::printf("%d %d\n", *(volatile int*)found, count);
}
