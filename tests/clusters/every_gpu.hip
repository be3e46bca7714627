// Passes numbers from GPU to GPU, each of which adds one, and checks them. With an argument it goes on for ever.

#include <hip/hip_runtime.h>

#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <vector>

__global__ void add_one(int *numbers) { numbers[blockIdx.x * blockDim.x + threadIdx.x]++; }

static void ok(hipError_t error) {
    if (error == hipSuccess) return;
    printf("%s\n", hipGetErrorName(error));
    exit(1);
}

int main(int argc, char **) {
    const int count = 1 << 16, bytes = count * sizeof(int);
    int gpus;
    ok(hipGetDeviceCount(&gpus));
    std::vector<int *> buffers(gpus);
    for (int gpu = 0; gpu < gpus; gpu++) ok(hipSetDevice(gpu)), ok(hipMalloc(&buffers[gpu], bytes));
    do {
        std::vector<int> numbers(count);
        std::iota(numbers.begin(), numbers.end(), 0);
        for (int gpu = 0; gpu < gpus; gpu++) {
            ok(hipSetDevice(gpu));
            ok(hipMemcpy(buffers[gpu], gpu ? buffers[gpu - 1] : numbers.data(), bytes, hipMemcpyDefault));
            add_one<<<count / 256, 256>>>(buffers[gpu]);
            ok(hipDeviceSynchronize());
        }
        ok(hipMemcpy(numbers.data(), buffers.back(), bytes, hipMemcpyDefault));
        for (int at = 0; at < count; at++)
            if (numbers[at] != at + gpus) return puts("WRONG"), 2;
        printf("right on %d GPUs\n", gpus);
        fflush(stdout);
    } while (argc > 1);
}
