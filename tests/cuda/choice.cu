// A program whose arguments choose its kernels. With -DPART=NAME it is one of its libraries.
#include <cuda.h>
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

#ifdef PART

#define JOIN(a, b) a##b
#define KERNEL(name) JOIN(name, _kernel)

extern "C" __global__ void KERNEL(PART)() {}
extern "C" void PART() { KERNEL(PART)<<<1, 1>>>(); }

#else

// A cubin that is compressed by itself, as cuBLASLt keeps some of its own.
asm(".pushsection .rodata\n.incbin \"" PACKED "\"\n.popsection");

extern "C" void linked();
extern "C" __global__ void own_kernel() {}

static void from_file(const char *path) {
    CUmodule module;
    CUfunction function;
    CUresult status = cuModuleLoad(&module, path);
    if (status) return (void)printf("%d\n", status);
    cuModuleEnumerateFunctions(&function, 1, module);
    cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, 0, NULL, NULL);
}

int main(int count, char **words) {
    cudaFree(0);
    for (char **word = words + 1; *word; word++) {
        if (!strcmp(*word, "own")) own_kernel<<<1, 1>>>();
        else if (!strcmp(*word, "linked")) linked();
        else if (!strcmp(*word, "opened")) ((void (*)())dlsym(dlopen("libchoice_part.so", RTLD_NOW), "opened"))();
        else from_file(*word);
        if (cudaError_t error = cudaDeviceSynchronize() ?: cudaGetLastError()) puts(cudaGetErrorString(error));
    }
}

#endif
