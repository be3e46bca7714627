/* Finds the driver and NVML at run time, as PyTorch does.
 *
 *     by_name call NAME...    calls each twice with no arguments, and prints the codes
 *     by_name list            prints the GPUs that each library sees
 */
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

static int (*find(const char *library, const char *name))() {
    return dlsym(dlopen(library, RTLD_NOW), name);
}

int main(int count, char **arguments) {
    const char *cuda = "libcuda.so.1", *nvml = "libnvidia-ml.so.1";
    if (!strcmp(arguments[1], "call")) {
        for (int at = 2; at < count; at++)
            printf("%s %d %d\n", arguments[at], find(cuda, arguments[at])(), find(cuda, arguments[at])());
        return 0;
    }
    int all = 0, visible = 0;
    if (!find(nvml, "nvmlInit_v2")()) find(nvml, "nvmlDeviceGetCount_v2")(&all);
    printf("NVML %d, CUDA %d", all, find(cuda, "cuInit")(0));
    find(cuda, "cuDeviceGetCount")(&visible);
    for (int device = 0; device < visible; device++) {
        char id[16];
        find(cuda, "cuDeviceGetPCIBusId")(id, 16, device);
        printf(" %s", id);
    }
    printf("\n");
}
