/* Writes down each module that a server's worker has NVIDIA's driver load or unload, in the file
 * that WATCH_LOADS names. It is an audit module (see rtld-audit(7)), so it owes nothing to evenbeat's
 * own counts. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

static int log_file = -1;
static int (*load)(void *, const void *, unsigned, void *, void *), (*unload)(void *);

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

/* The size is that beneath any padding: of the text, or of a cubin up to its table of sections. */
static int watched_load(void *module, const void *image, unsigned count, void *names, void *values) {
    size_t size = memcmp(image, ELFMAG, SELFMAG) ? strlen(image) : ((const Elf64_Ehdr *)image)->e_shoff;
    double start = now();
    int status = load(module, image, count, names, values);
    dprintf(log_file, "%.4f %.4f load %zu %d\n", start, now() - start, size, status);
    return status;
}

static int watched_unload(void *module) {
    dprintf(log_file, "%.4f 0 unload 0 0\n", now());
    return unload(module);
}

__attribute__((constructor)) static void start(int count, char **arguments) {
    if (count > 1 && !strcmp(arguments[1], "worker"))
        log_file = open(getenv("WATCH_LOADS"), O_WRONLY | O_CREAT | O_APPEND, 0600);
}

unsigned la_version(unsigned version) { return version; }

unsigned la_objopen(struct link_map *object, Lmid_t space, uintptr_t *cookie) {
    if (log_file < 0) return 0;
    return strstr(object->l_name, "libcuda.so") ? LA_FLG_BINDTO : *object->l_name ? 0 : LA_FLG_BINDFROM;
}

uintptr_t la_symbind64(Elf64_Sym *symbol, unsigned index, uintptr_t *from, uintptr_t *to, unsigned *flags, const char *name) {
    if (!strcmp(name, "cuModuleLoadDataEx")) return load = (void *)symbol->st_value, (uintptr_t)watched_load;
    if (!strcmp(name, "cuModuleUnload")) return unload = (void *)symbol->st_value, (uintptr_t)watched_unload;
    return symbol->st_value;
}
