// For LD_PRELOAD. On SIGUSR2, a process tries what a sandbox should refuse, and writes what it was
// allowed to a file beside this library that is named for the process. TRY_SECRET and TRY_STORE name
// two files of the test's own to read. No socket is connected.
//
// With OLD_KERNEL set, the process has neither Landlock nor seccomp. With WRONG_SHARE, a worker
// tells its server a public key that is not its own.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

static int report;
static int spoils_share;
static const char *secret, *other_store;

static int can_open(int file) { return file >= 0 && close(file) == 0; }

static int can_fork(void) {
    long child = syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0);
    if (child == 0) _exit(0);
    return child > 0 && waitpid(child, 0, 0) == child;
}

static int can_copy_memory(void) {
    char from = 0, to;
    return process_vm_readv(getpid(), &(struct iovec){&to, 1}, 1, &(struct iovec){&from, 1}, 1, 0) == 1;
}

static void try_all(int unused) {
    int saved = errno;
    char line[128] = "may:";
    if (can_open(open(secret, O_RDONLY))) strcat(line, " secret");
    if (can_open(open(other_store, O_RDONLY))) strcat(line, " store");
    if (chmod(secret, 0600) == 0) strcat(line, " chmod");
    if (can_open(socket(AF_INET, SOCK_STREAM, 0))) strcat(line, " tcp");
    if (can_open(socket(AF_INET, SOCK_DGRAM, 0))) strcat(line, " udp");
    if (can_open(socket(AF_UNIX, SOCK_STREAM, 0))) strcat(line, " unix");
    if (can_fork()) strcat(line, " fork");
    if (can_copy_memory()) strcat(line, " memory");
    strcat(line, "\n");
    if (write(report, line, strlen(line)) < 0) _exit(1);
    errno = saved;
}

static void play_old_kernel(void) {
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_landlock_create_ruleset, 2, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_seccomp, 1, 0),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | ENOSYS),
    };
    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){5, steps});
}

ssize_t send(int socket, const void *bytes, size_t len, int flags) {
    if (spoils_share && len == 32) {
        spoils_share = 0;
        bytes = (char[32]){9};
    }
    return sendto(socket, bytes, len, flags, 0, 0);
}

__attribute__((constructor)) static void begin(int count, char **arguments) {
    Dl_info self;
    char path[4096];
    dladdr(begin, &self);
    snprintf(path, sizeof path, "%s.%d", self.dli_fname, getpid());
    report = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    secret = getenv("TRY_SECRET");
    other_store = getenv("TRY_STORE");
    spoils_share = getenv("WRONG_SHARE") && count > 1 && strcmp(arguments[1], "worker") == 0;
    signal(SIGUSR2, try_all);
    if (getenv("OLD_KERNEL")) play_old_kernel();
}
