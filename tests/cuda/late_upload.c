// A child exits with an upload in flight that takes longer than its wait for work that stands still. All of
// it must arrive in the memory that it shares with its parent.

#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define OK(call) ((call) == 0 ? (void)0 : (printf("%s failed\n", #call), exit(1)))

enum { BYTES = 40 << 20 };

int main(void) {
    int ends[2], status, last = 0;
    CUcontext context;
    CUdeviceptr shared;
    CUipcMemHandle handle;
    OK(pipe(ends));
    pid_t child = fork();
    OK(cuInit(0));
    OK(cuDevicePrimaryCtxRetain(&context, 0));
    OK(cuCtxSetCurrent(context));
    if (child == 0) {
        void* pinned;
        OK(read(ends[0], &handle, sizeof handle) != sizeof handle);
        OK(cuIpcOpenMemHandle(&shared, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
        OK(cuMemAllocHost(&pinned, BYTES));
        OK(cuMemcpyHtoDAsync(shared, memset(pinned, 1, BYTES), BYTES, NULL));
        return 0;
    }
    OK(cuMemAlloc(&shared, BYTES));
    OK(cuIpcGetMemHandle(&handle, shared));
    OK(write(ends[1], &handle, sizeof handle) != sizeof handle);
    OK(wait(&status) != child || status);
    OK(cuMemcpyDtoH(&last, shared + BYTES - sizeof last, sizeof last));
    return last != 0x01010101;
}
