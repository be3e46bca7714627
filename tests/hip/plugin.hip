// A library that uses the GPU in a constructor and a destructor, which run while the loader holds
// its lock. Its kernel is registered only after the one and until the other.

#include <hip/hip_runtime.h>

#include <cstdio>

__global__ void square(int* value) { *value *= *value; }

static int through_gpu(int value, bool squared) {
    int *on_gpu = nullptr, back = 0;
    bool failed = hipMalloc(&on_gpu, 4) || hipMemcpy(on_gpu, &value, 4, hipMemcpyDefault);
    if (squared) square<<<1, 1>>>(on_gpu);
    return failed || hipMemcpy(&back, on_gpu, 4, hipMemcpyDefault) || hipFree(on_gpu) ? -1 : back;
}

extern "C" int run(int value) { return std::printf("squared %d\n", through_gpu(value, true)); }

static struct Lifetime {
    Lifetime() { std::printf("loaded %d\n", through_gpu(3, false)); }
    ~Lifetime() { std::printf("unloaded %d\n", through_gpu(4, false)); }
} lifetime;
