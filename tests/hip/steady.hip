// Succeeds if rounds of launches, copies and waits come to allocate nothing in this process.

#include <hip/hip_runtime.h>

#include <atomic>
#include <cerrno>
#include <cstdio>
#include <cstdlib>

static std::atomic<long> allocations;

#if !defined(__HIP_DEVICE_COMPILE__) && !defined(__CUDA_ARCH__)
// These stand in for the C library's in every library of the process.
extern "C" {
void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void*, size_t),
    *__libc_memalign(size_t, size_t);
void* malloc(size_t len) noexcept { return allocations++, __libc_malloc(len); }
void* calloc(size_t items, size_t each) noexcept { return allocations++, __libc_calloc(items, each); }
void* realloc(void* old, size_t len) noexcept { return allocations++, __libc_realloc(old, len); }
int posix_memalign(void** out, size_t align, size_t len) noexcept {
    return allocations++, (*out = __libc_memalign(align, len)) ? 0 : ENOMEM;
}
}
#endif

#define OK(call) \
    if (call != hipSuccess) std::printf("failed: %s\n", #call), std::exit(1)

struct Large {
    int words[900];
};

__global__ void few(int* out, int value) { *out = value; }
__global__ void many(int* out, Large large) { *out = large.words[899]; }

int main() {
    static int sent[20000], received[20000];
    int *data, *word;
    hipStream_t streams[2] = {};
    hipEvent_t event;
    long at_start = allocations;
    OK(hipMalloc(&data, sizeof sent));
    OK(hipMalloc(&word, sizeof *word));
    OK(hipStreamCreate(&streams[1]));
    OK(hipEventCreate(&event));
    if (allocations == at_start) return std::puts("the count missed the start"), 1;

    // A queue grows whenever it is fuller than ever before.
    for (int attempt = 0; attempt < 10; attempt++) {
        long before = allocations;
        for (int round = 0; round < 6; round++) {
            hipStream_t stream = streams[round % 2];
            sent[19999]++;
            OK(hipMemcpyAsync(data, sent, sizeof sent, hipMemcpyHostToDevice, stream));
            OK(hipMemcpy(word, sent, sizeof *word, hipMemcpyHostToDevice));
            for (int launch = 0; launch < 10; launch++) few<<<1, 1, 0, stream>>>(word, launch);
            many<<<1, 1, 0, stream>>>(word, Large{});
            OK(hipGetLastError());
#ifndef __NVCC__
            OK(hipConfigureCall(1, 1, 0, stream));
            OK(hipSetupArgument(&data, sizeof data, 0));
            OK(hipSetupArgument(&sent[19999], sizeof(int), sizeof data));
            OK(hipLaunchByPtr((const void*)few));
#endif
            OK(hipEventRecord(event, stream));
            OK(hipStreamWaitEvent(streams[1 - round % 2], event, 0));
            OK(hipMemsetAsync(word, 0, sizeof *word, stream));
            OK(hipEventSynchronize(event));
            OK(hipStreamSynchronize(stream));
            OK(hipMemcpy(received, data, sizeof received, hipMemcpyDeviceToHost));
            OK(hipDeviceSynchronize());
            if (received[19999] != sent[19999]) return std::puts("wrong data"), 1;
#ifndef __NVCC__
            if (received[0] != sent[19999]) return std::puts("wrong arguments"), 1;
#endif
        }
        long made = allocations - before;
        if (made == 0) return 0;
        std::printf("%ld allocations\n", made);
    }
    return 1;
}
