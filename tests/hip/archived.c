/* A program as ROCm's packaging leaves it: its two wrappers have the magic HIPK, and its code is in an
 * archive. It runs the kernel of the wrapper that its argument names, from another folder. */

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

typedef struct { unsigned x, y, z; } dim3;
typedef struct { unsigned magic, version; const void *reference; size_t number; } Wrapper;

void *__hipRegisterFatBinary(const Wrapper *);
void __hipRegisterFunction(void *, const void *, const char *, const char *);
int hipLaunchKernel(const void *, dim3, dim3, void **, size_t, void *);
int hipMalloc(void **, size_t);
int hipMemcpyDtoH(void *, void *, size_t);

__attribute__((section(".rocm_kpack_ref"))) static const char reference[] =
    "\x82\xb2" "kpack_search_paths" "\x91\xbd" "../.kpack/app_@GFXARCH@.kpack"
    "\xab" "kernel_name" "\xa7" "bin/app";
__attribute__((section(".hipFatBinSegment"))) static Wrapper wrappers[2] = {
    {0x4b504948, 1, reference, 0}, {0x4b504948, 1, reference, 1}};

int main(int count, char **arguments) {
    static const char stubs[2];
    void *memory, *each[] = {&memory};
    int value = 0;
    dim3 one = {1, 1, 1};
    if (count != 2 || chdir("/")) return 2;
    for (int i = 0; i < 2; i++)
        __hipRegisterFunction(__hipRegisterFatBinary(&wrappers[i]), &stubs[i], "put", "put");
    hipMalloc(&memory, sizeof value);
    int status = hipLaunchKernel(&stubs[atoi(arguments[1])], one, one, each, 0, NULL);
    hipMemcpyDtoH(&value, memory, sizeof value);
    printf("status %d, value %d\n", status, value);
    return 0;
}
