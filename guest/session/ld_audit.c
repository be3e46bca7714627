/* Makes the dynamic loader open our libraries wherever it would open a libamdhip64, a libcuda or
 * NVML, so that a GPU of this machine is never used by accident.
 *
 * This is an audit module (see rtld-audit(7)), so it also catches an rpath, a dlopen by path, and
 * a copy that a Python wheel has renamed. It is loaded into every descendant of the program, so it
 * uses no C library and does nothing else.
 */

#define _GNU_SOURCE
#include <fcntl.h>
#include <link.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/syscall.h>

#define EXPORT __attribute__((visibility("default")))

#define PATH_BYTES 4096

/* The loader calls us under its lock, and is done with an answer before it asks for the next. */
static char hip_path[PATH_BYTES];
/* Our libcuda, which has NVML's calls too. The loader opens one file only once. */
static char cuda_path[PATH_BYTES];
/* A path that the program gave for HIP's library, and ours, made at least as long with slashes. */
static char asked[PATH_BYTES], padded[PATH_BYTES];

/* What follows a prefix, or NULL if the text starts otherwise. */
static const char *after(const char *text, const char *prefix) {
    while (*prefix)
        if (*text++ != *prefix++) return NULL;
    return text;
}

static int is_same(const char *text, const char *other) {
    const char *rest = after(text, other);
    return rest && !*rest;
}

static size_t length_of(const char *text) {
    size_t length = 0;
    while (text[length]) length++;
    return length;
}

static void copy(char *to, const char *from) {
    while ((*to++ = *from++)) {}
}

static int is_hex(char c) { return (c >= '0' && c <= '9') || (c >= 'a' && c <= 'f'); }

/* Whether a file's name is STEM.so or STEM-HASH.so, with any version. */
static int is_library(const char *file, const char *stem) {
    const char *rest = after(file, stem);
    if (!rest) return 0;
    while (*rest == '-')
        for (rest++; is_hex(*rest);) rest++;
    rest = after(rest, ".so");
    return rest && (!*rest || *rest == '.');
}

static int exists(const char *path) {
#if defined(__x86_64__)
    long result = SYS_faccessat;
    __asm__ volatile("syscall"
                     : "+a"(result)
                     : "D"((long)AT_FDCWD), "S"(path), "d"(0L)
                     : "rcx", "r11", "memory");
    return result == 0;
#elif defined(__aarch64__)
    register long number __asm__("x8") = SYS_faccessat, result __asm__("x0") = AT_FDCWD;
    register long name __asm__("x1") = (long)path, mode __asm__("x2") = 0;
    __asm__ volatile("svc 0" : "+r"(result) : "r"(number), "r"(name), "r"(mode) : "memory");
    return result == 0;
#else
    return 1;
#endif
}

static void read_path(char **environment, const char *prefix, char *to) {
    for (; environment && *environment && !*to; environment++) {
        const char *value = after(*environment, prefix);
        if (value && length_of(value) < PATH_BYTES) copy(to, value);
    }
}

__attribute__((constructor)) static void start(int count, char **arguments, char **environment) {
    (void)count;
    (void)arguments;
    read_path(environment, "EVENBEAT_HIP_LIBRARY=", hip_path);
    read_path(environment, "EVENBEAT_CUDA_LIBRARY=", cuda_path);
}

EXPORT unsigned la_version(unsigned version) {
    (void)version;
    return 1;
}

/* A bare name is left alone, and each path that the loader then tries for it is replaced. That way
 * the loader files our library under the bare name, which symbol versions refer to. */
EXPORT char *la_objsearch(const char *name, uintptr_t *cookie, unsigned flag) {
    (void)cookie;
    const char *file = NULL;
    for (const char *at = name; *at; at++)
        if (*at == '/') file = at + 1;
    if (file && *cuda_path && (is_library(file, "libcuda") || is_library(file, "libnvidia-ml")))
        return cuda_path;
    if (!file || !*hip_path || !is_library(file, "libamdhip64")) return (char *)name;

    /* Our library has the name of the file that it stands for, and learns from that which ROCm to
     * keep to. So a search goes on to the file that it would have found, up to its last stages. */
    if (flag & (LA_SER_LIBPATH | LA_SER_RUNPATH)) return exists(name) ? hip_path : (char *)name;
    size_t length = length_of(name), slashes = 0;
    if (flag != LA_SER_ORIG || length >= PATH_BYTES || *hip_path != '/') return hip_path;
    for (size_t ours = length_of(hip_path); ours + slashes < length;) padded[slashes++] = '/';
    copy(padded + slashes, hip_path);
    copy(asked, name);
    return padded;
}

/* The loader keeps the path that a search tried, but for a path that the program gave it keeps ours.
 * That is written over, in the loader's own memory since it may free it. */
EXPORT unsigned la_objopen(struct link_map *object, Lmid_t space, uintptr_t *cookie) {
    (void)space;
    (void)cookie;
    if (*padded && is_same(object->l_name, padded)) copy(object->l_name, asked);
    return 0;
}
