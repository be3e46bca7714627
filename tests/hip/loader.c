/* Finds HIP at run time, as a language's bindings do. It needs no header, so it speaks for the
 * versions of ROCm whose headers are not at hand.
 *
 *   loader describe LIBRARY       prints what differs between versions
 *   loader call LIBRARY NAME...   calls each NAME twice with no arguments, and prints its result
 *   loader reopen LIBRARY         twice opens it, calls its `run`, and closes it
 *   loader outlive LIBRARY COPY   calls its `run` after a copy has come and gone
 */

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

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

int main(int count, char **arguments) {
    if (count < 3) return 2;
    open_library(arguments[2]);
    if (strcmp(arguments[1], "outlive") == 0) {
        dlopen(arguments[2], RTLD_NOW | RTLD_GLOBAL);
        dlclose(dlopen(arguments[3], RTLD_NOW));
        return CALL(run, 5) < 0;
    }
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
