// Another process writes to much memory that kernels have, as MPI's ranks do, just after a launch.

#include <sys/prctl.h>
#include <sys/uio.h>
#include <unistd.h>

#include "harness.h"

int main() {
    const size_t count = 8 << 20, rounds = 50;
    int *host, go[2], done[2], value = 0;
    OK(hipMallocManaged(&host, count * sizeof(int)));
    if (pipe(go) || pipe(done)) return 2;
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
    if (!fork()) {
        close(go[1]);
        while (read(go[0], &value, 4) == 4) {
            iovec from{&value, 4}, to{host + 4096 * value, 4};
            value = process_vm_writev(getppid(), &from, 1, &to, 1, 0);
            write(done[1], &value, 4);
        }
        _exit(0);
    }
    for (int round = 1; round <= rounds; round++) {
        write(go[1], &round, 4), read(done[0], &value, 4);
        append(host + 4096 * round, 1, 7);
    }
    OK(hipDeviceSynchronize());
    for (int round = 1; round <= rounds; round++) IS(host[4096 * round], round * 10 + 7);
    return failures != 0;
}
