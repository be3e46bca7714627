/* Finds HIP at run time, as a language's bindings do. It needs no header, so it speaks for the
 * versions of ROCm whose headers are not at hand.
 *
 *   loader describe LIBRARY       prints what differs between versions
 *   loader attributes LIBRARY     prints the newest attributes, and the GPU's bus
 *   loader put LIBRARY MODULE     launches its `put` with three sizes of buffer, and prints the peak MiB
 *   loader configured LIBRARY MODULE   launches that in each of ROCm 7's new ways
 *   loader call LIBRARY NAME...   calls each NAME twice with no arguments, and prints its result
 *   loader reopen LIBRARY         twice opens it, calls its `run`, and closes it
 *   loader outlive LIBRARY COPY   calls its `run` after a copy has come and gone
 */

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

static void *library;

static void open_library(const char *name) {
    library = dlopen(name, RTLD_NOW);
    if (!library) exit(puts(dlerror()));
}

static void *find(const char *name) {
    void *function = dlsym(library, name);
    if (!function) exit(puts(dlerror()));
    return function;
}

#define CALL(name, ...) ((int (*)())find(#name))(__VA_ARGS__)

/* HIP_MEMCPY3D since ROCm 6, in 64-bit words, and before it, in 32-bit ones. */
static int copy_up_3d(int major, void *to, const void *from) {
    size_t wide[23] = {[4] = 1, [5] = (size_t)from, [14] = 2, [16] = (size_t)to, [20] = 4, 1, 1};
    unsigned narrow[32] = {[4] = 0, [18] = 1, [28] = 4, 1, 1};
    memcpy(&narrow[6], &from, sizeof from);
    memcpy(&narrow[22], &to, sizeof to);
    return CALL(hipDrvMemcpy3D, major == 5 ? (void *)narrow : (void *)wide);
}

static void describe(void) {
    int version = 0, attributes[8] = {0}, sent = 77, back = 0;
    void *memory, *function = NULL;
    CALL(hipRuntimeGetVersion, &version);
    int major = version / 10000000;
    CALL(hipMalloc, &memory, (size_t)4);
    CALL(hipPointerGetAttributes, attributes, memory);
    printf("ROCm %d, device memory %d", major, attributes[0]);
    printf(", own memory %d", CALL(hipPointerGetAttributes, attributes, &version));
    CALL(hipSetDevice, 9);
    CALL(hipSetDevice, 0);
    printf(", last error %d", CALL(hipGetLastError));
    copy_up_3d(major, memory, &sent);
    CALL(hipMemcpyDtoH, &back, memory, (size_t)4);
    printf(", copied %d", back);

    /* The offsets are those of gcnArchName, warpSize and managedMemory. */
    int properties[400];
    char *bytes = (char *)properties;
    memset(properties, 0xff, sizeof properties);
    CALL(hipGetProcAddress, "hipGetDeviceProperties", &function, major * 100, (size_t)0, NULL);
    ((int (*)(void *, int))function)(properties, 0);
    size_t size = sizeof properties;
    while (bytes[size - 1] == (char)0xff) size--;
    int old = major == 5;
    printf(", %zu bytes: %.6s %d %d\n", size, bytes + (old ? 396 : 1160),
           properties[(old ? 276 : 308) / 4], properties[(old ? 772 : 652) / 4]);
}

static void attributes(void) {
    int numbers[] = {92, 99, 10018, 10019, 10020, 10021, 10022}, value, properties[400];
    char id[16];
    for (size_t i = 0; i < sizeof numbers / sizeof *numbers; i++)
        if (!CALL(hipDeviceGetAttribute, &value, numbers[i], 0)) printf("%d: %d, ", numbers[i], value);
    printf("last error %d", CALL(hipGetLastError));
    CALL(hipDeviceGetAttribute, &value, 67, 0);
    CALL(hipGetDevicePropertiesR0600, properties, 0);
    CALL(hipDeviceGetPCIBusId, id, 16, 0);
    /* The offset is that of pciBusID. */
    printf(", bus %d %d %s", value, properties[584 / 4], id);
    CALL(hipDeviceGetByPCIBusId, &value, "0:1:0.0");
    printf(", device %d\n", value);
}

/* The kernel adds its second argument to a constant. The last launch is to give an error or none. */
static void put(const char *path) {
    void *module, *function;
    struct { void *out; int addend; } buffer = {NULL, 7};
    size_t size;
    void *extra[] = {(void *)1, &buffer, (void *)2, &size, (void *)3};
    struct rusage usage;
    if (CALL(hipModuleLoad, &module, path) || CALL(hipModuleGetFunction, &function, module, "put"))
        exit(1);
    CALL(hipMalloc, &buffer.out, (size_t)4);
    for (size_t sizes[] = {11, 12, 0}, i = 0; i < 3; i++) {
        size = sizes[i];
        int value = CALL(hipModuleLaunchKernel, function, 1, 1, 1, 1, 1, 1, 0, NULL, NULL, extra);
        if (size) CALL(hipMemcpyDtoH, &value, buffer.out, (size_t)4);
        printf("%d ", value);
    }
    getrusage(RUSAGE_SELF, &usage);
    printf("%ld\n", usage.ru_maxrss >> 10);
}

static void configured(const char *path) {
    typedef struct { unsigned x, y, z; } dim3;
    void *module, *function, *out, *found[3];
    int addend = 0, count = 0;
    void *each[] = {&out, &addend};
    struct { long id; unsigned value[16]; } attributes[] = {{2, {0}}, {4, {1, 1, 1}}};
    /* Its size of shared memory is zero in either width. */
    struct { dim3 blocks, block; size_t shared; void *stream, *attributes; unsigned count; } config =
        {{1, 1, 1}, {1, 1, 1}, 0, NULL, attributes, 2};
    if (CALL(hipModuleLoad, &module, path) || CALL(hipModuleGetFunction, &function, module, "put"))
        exit(1);
    CALL(hipMalloc, &out, (size_t)4);
    CALL(hipModuleGetFunctionCount, &count, module);
    printf("%d kernel, set %d, stored", count, CALL(hipFuncSetAttribute, function, 8, 1024));
    for (addend = 1; addend <= 3; addend++) {
        if (addend == 1) CALL(hipLaunchKernel, function, config.blocks, config.block, each, 0L, NULL);
        if (addend == 2) CALL(hipLaunchKernelExC, &config, function, each);
        if (addend == 3) CALL(hipDrvLaunchKernelEx, &config, function, each, NULL);
        CALL(hipMemcpyDtoH, &count, out, (size_t)4);
        printf(" %d", count);
    }
    attributes[0].value[0] = 1;
    config.blocks.x = 1 << 20;
    printf(", cooperative %d", CALL(hipDrvLaunchKernelEx, &config, function, each, NULL));
    attributes[1].value[0] = 2;
    printf(", clusters %d", CALL(hipLaunchKernelExC, &config, function, each));
    CALL(hipGetDriverEntryPoint, "hipMemcpy", &found[0], 0L, NULL);
    CALL(hipGetDriverEntryPoint, "hipMemcpy", &found[1], 2L, NULL);
    CALL(hipGetDriverEntryPoint_spt, "hipMalloc", &found[2], 0L, NULL);
    printf(", found %d%d%d\n", found[0] == find("hipMemcpy"), found[1] == find("hipMemcpy_spt"),
           found[2] == find("hipMalloc"));
}

int main(int count, char **arguments) {
    if (count < 3) return 2;
    open_library(arguments[2]);
    if (strcmp(arguments[1], "outlive") == 0) {
        dlopen(arguments[2], RTLD_NOW | RTLD_GLOBAL);
        dlclose(dlopen(arguments[3], RTLD_NOW));
        return CALL(run, 5) < 0;
    }
    if (strcmp(arguments[1], "put") == 0) return put(arguments[3]), 0;
    if (strcmp(arguments[1], "configured") == 0) return configured(arguments[3]), 0;
    if (strcmp(arguments[1], "attributes") == 0) attributes();
    if (strcmp(arguments[1], "describe") == 0) describe();
    if (strcmp(arguments[1], "reopen") == 0) {
        CALL(run, 3);
        dlclose(library);
        open_library(arguments[2]);
        CALL(run, 3);
        dlclose(library);
    }
    for (int i = 3; i < count; i++) {
        int (*function)(void) = (int (*)(void))find(arguments[i]);
        function();
        printf("%s %d\n", arguments[i], function());
    }
    return 0;
}
