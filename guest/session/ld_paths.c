/* Shows a program the session's GPUs in the files of AMD's driver, in place of this machine's.
 *
 * `evenbeat run` writes those files under `root/` in its folder. Each call of the C library that
 * takes a path is made to go through `through`. A preloaded library would do the same, but
 * sanitizers refuse to start behind one, and a mount namespace needs rights that a container lacks.
 */

#include "ld_audit.h"

/* These and all below them are always ours, and absent if the session's GPUs are not AMD's. */
static const char *const driver_paths[] = {
    "/dev/kfd",           "/sys/class/kfd", "/sys/devices/virtual/kfd", "/sys/bus/pci/drivers/amdgpu",
    "/sys/module/amdgpu", "/proc/modules"};

#define USUAL_HIP_PATH "/opt/rocm/lib/libamdhip64.so"

/* Each call, which of its arguments is the path, and whether it only asks about the file. */
#define CALLS(X)                                                                                  \
    X(open, 0, 0) X(open64, 0, 0) X(__open_2, 0, 0) X(__open64_2, 0, 0) X(openat, 1, 0)           \
    X(openat64, 1, 0) X(__openat_2, 1, 0) X(__openat64_2, 1, 0) X(fopen, 0, 0) X(fopen64, 0, 0)   \
    X(opendir, 0, 0) X(scandir, 0, 0) X(scandir64, 0, 0) X(chdir, 0, 0) X(readlink, 0, 0)         \
    X(readlinkat, 1, 0) X(realpath, 0, 0) X(__realpath_chk, 0, 0) X(getxattr, 0, 0)               \
    X(lgetxattr, 0, 0) X(access, 0, 1) X(eaccess, 0, 1) X(euidaccess, 0, 1) X(faccessat, 1, 1)    \
    X(stat, 0, 1) X(stat64, 0, 1) X(lstat, 0, 1) X(lstat64, 0, 1) X(fstatat, 1, 1)                \
    X(fstatat64, 1, 1) X(statx, 1, 1) X(__xstat, 1, 1) X(__xstat64, 1, 1) X(__lxstat, 1, 1)       \
    X(__lxstat64, 1, 1) X(__fxstatat, 2, 1) X(__fxstatat64, 2, 1)

/* None takes more than five arguments, and all of them and their results fit a register. */
typedef long Function(long, long, long, long, long);

struct call {
    const char *name;
    int path_at, only_asks;
    Function *ours, *theirs;
};

/* The path under `root/` that stands for one, or NULL. */
static const char *stand_in_for(const char *path, int only_asks) {
    if (!path || *path != '/') return NULL;
    for (size_t i = 0; i < COUNT(driver_paths); i++) {
        const char *rest = after(path, driver_paths[i]);
        if (rest && (!*rest || *rest == '/')) return path;
    }
    /* Bindings look for HIP's library before they open it: where ROCm usually has it, or where the
     * loader says it is. A linker must not take ours, so it is there only to those who ask. */
    if (!only_asks) return NULL;
    const char *usual = after(path, USUAL_HIP_PATH) ? path : NULL;
    if (!usual && is_same(path, hip_name)) usual = USUAL_HIP_PATH;
    return usual && !exists(path) ? usual : NULL;
}

/* It is apart, so that other calls need no more stack than they did. */
__attribute__((noinline)) static long with_path(long *arguments, const struct call *call,
                                                const char *path) {
    char ours[PATH_BYTES];
    if (length_of(folder) + sizeof "/root" + length_of(path) <= sizeof ours)
        copy(copy(copy(ours, folder), "/root"), path);
    else
        *ours = 0;
    arguments[call->path_at] = (long)ours;
    return call->theirs(arguments[0], arguments[1], arguments[2], arguments[3], arguments[4]);
}

static long through(long a, long b, long c, long d, long e, const struct call *call) {
    long path = call->path_at == 0 ? a : call->path_at == 1 ? b : c;
    const char *ours = stand_in_for((const char *)path, call->only_asks);
    if (!ours) return call->theirs(a, b, c, d, e);
    return with_path((long[]){a, b, c, d, e}, call, ours);
}

#define DEFINE(name, path_at, only_asks)                                       \
    static Function our_##name;                                                \
    static struct call call_##name = {#name, path_at, only_asks, our_##name, NULL}; \
    static long our_##name(long a, long b, long c, long d, long e) {           \
        return through(a, b, c, d, e, &call_##name);                           \
    }
CALLS(DEFINE)

#define LIST(name, path_at, only_asks) &call_##name,
static struct call *const calls[] = {CALLS(LIST)};

void stand_in_for_files(const struct link_map *library) {
    struct symbols symbols;
    if (!open_symbols(library, &symbols)) return;
    for (size_t i = 0; i < COUNT(calls); i++) {
        uintptr_t old = redirect(&symbols, calls[i]->name, (uintptr_t)calls[i]->ours);
        /* Where two libraries have a call, either's does the same. */
        if (!calls[i]->theirs) calls[i]->theirs = (Function *)old;
    }
    close_symbols(&symbols);
}
