// Launches `bfs_start` from a code object with a last block that is short.

#include <hip/hip_ext.h>
#include <hip/hip_runtime.h>

#include <cstdio>

int main(int, char **arguments) {
    hipModule_t module;
    hipFunction_t kernel;
    void *memory;
    if (hipModuleLoad(&module, arguments[1]) != hipSuccess) return 1;
    if (hipModuleGetFunction(&kernel, module, "bfs_start") != hipSuccess) return 1;
    if (hipMalloc(&memory, 4096) != hipSuccess) return 1;
    unsigned zero = 0;
    void *params[] = {&memory, &memory, &memory, &zero, &zero};
    for (unsigned threads : {128, 100, 50}) {
        const hipError_t status =
            hipExtModuleLaunchKernel(kernel, threads, 1, 1, 64, 1, 1, 0, nullptr, params, nullptr);
        std::printf("%u: %s\n", threads, hipGetErrorName(status));
    }
    return hipDeviceSynchronize() != hipSuccess;
}
