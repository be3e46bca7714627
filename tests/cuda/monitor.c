/* Asks NVML about the second of two GPUs, before and while it holds memory there, and then runs a
 * command that can see that.
 *
 *     monitor COMMAND
 */
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define NVML(name, ...) ((int (*)())dlsym(dlopen("libnvidia-ml.so.1", RTLD_NOW), "nvml" #name))(__VA_ARGS__)
#define CUDA(name, ...) ((int (*)())dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cu" #name))(__VA_ARGS__)
#define CHECK(condition) \
    if (!(condition)) return printf("line %d: %s\n", __LINE__, #condition), 1

enum { UNINITIALIZED = 1, NOT_SUPPORTED = 3, INSUFFICIENT_SIZE = 7 };

static struct {
    unsigned pid;
    uint64_t bytes, rest[2];
    char name[4096];
} listed[2];

int main(int count, char **arguments) {
    void *gpu, *other, *context;
    unsigned value, room = 0;
    uint64_t memory[3], buffer;
    char text[80];
    CHECK(count == 2 && !NVML(Init_v2) && !NVML(Init_v2) && !NVML(Shutdown));
    CHECK(!NVML(DeviceGetHandleByIndex_v2, 0, &other));
    CHECK(!NVML(DeviceGetHandleByPciBusId_v2, "00000000:01:00.0", &gpu));
    CHECK(!NVML(DeviceGetPowerUsage, gpu, &value) && value >= 50000);
    CHECK(!NVML(DeviceGetCurrPcieLinkWidth, gpu, &value) && value == 16);
    CHECK(!NVML(DeviceGetArchitecture, gpu, &value) && value == 9);
    CHECK(NVML(DeviceGetFanSpeed, gpu, &value) == NOT_SUPPORTED);
    CHECK(NVML(DeviceSetPersistenceMode, gpu, 1) == NOT_SUPPORTED);
    /* So far it has started no thread, and may fork. */
    CHECK(!system("[ $(ls /proc/$PPID/task | wc -l) = 1 ]"));

    CHECK(!CUDA(Init, 0) && !CUDA(DevicePrimaryCtxRetain, &context, 1) && !CUDA(CtxSetCurrent, context));
    CHECK(!CUDA(ProfilerStart) && !CUDA(MemAlloc_v2, &buffer, 512L << 20) && !CUDA(ProfilerStop));
    CHECK(!NVML(DeviceGetMemoryInfo, gpu, memory) && memory[2] == 512 << 20);
    CHECK(!NVML(DeviceGetComputeRunningProcesses_v3, other, &room, NULL) && room == 0);
    CHECK(NVML(DeviceGetComputeRunningProcesses_v3, gpu, &room, NULL) == INSUFFICIENT_SIZE && room == 1);
    CHECK(!NVML(DeviceGetComputeRunningProcesses_v3, gpu, &room, listed));
    CHECK(listed->pid == getpid() && listed->bytes == memory[2]);

    /* These are what nvidia-smi takes from the private table. */
    int (**table)();
    CHECK(!NVML(InternalGetExportTable, &table, "\xc4\xfe\x3e\x6c\xc9\x8f\x6c\x4e\xa3\x27\xee\x69\x6e\x12\xf7\xc4"));
    CHECK(!table[81](1, text, 34) && !table[213](gpu, &room, listed));
    printf("%s %s\n", text, listed->name);
    fflush(stdout);
    CHECK(!system(arguments[1]));

    CHECK(!CUDA(MemFree_v2, buffer) && !NVML(DeviceGetMemoryInfo, gpu, memory) && memory[2] == 0);
    CHECK(!NVML(Shutdown) && NVML(DeviceGetCount_v2, &value) == UNINITIALIZED);
    return 0;
}
