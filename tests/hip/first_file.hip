// A kernel that needs later work, in a program whose second file has code that is slow to send.
// If that code loaded after the launch, it would wait for the kernel and hold the later work back.

#include <hip/hip_runtime.h>
#include <unistd.h>

__global__ void await(volatile int* flag) {
    while (*flag == 0) {}
    *flag = 7;
}

int main() {
    alarm(100);
    int *flag = nullptr, seen = 0;
    hipStream_t first, second;
    if (hipMalloc(&flag, 4) || hipMemset(flag, 0, 4) || hipDeviceSynchronize()) return 1;
    if (hipStreamCreate(&first) || hipStreamCreate(&second)) return 1;
    await<<<1, 1, 0, first>>>(flag);
    sleep(2);
    if (hipMemsetAsync(flag, 1, 1, second) || hipMemcpy(&seen, flag, 4, hipMemcpyDefault)) return 1;
    return seen != 7;
}
