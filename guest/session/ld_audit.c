/* Makes the dynamic loader open our libraries wherever it would open a libamdhip64, a libcuda or
 * NVML, so that a GPU of this machine is never used by accident.
 *
 * This is an audit module (see rtld-audit(7)), so it also catches an rpath, a dlopen by path, and
 * a copy that a Python wheel has renamed. It is loaded into every descendant of the program, so it
 * uses no C library and does nothing else.
 */

#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))

/* The library's path, with room to add a major version. The file has those names too, and learns
 * from them which ROCm to keep to. The loader calls us under its lock, and is done with an answer
 * before it asks for the next. */
static char path[4096];
static size_t path_length;
/* Our libcuda, which has NVML's calls too. The loader opens one file only once. */
static char cuda_path[4096];

/* What follows a prefix, or NULL if the text starts otherwise. */
static const char *after(const char *text, const char *prefix) {
    while (*prefix)
        if (*text++ != *prefix++) return NULL;
    return text;
}

static int is_hex(char c) { return (c >= '0' && c <= '9') || (c >= 'a' && c <= 'f'); }

/* What follows ".so" in STEM.so or STEM-HASH.so, or NULL for any other file. */
static const char *version_of(const char *file, const char *stem) {
    const char *rest = after(file, stem);
    if (!rest) return NULL;
    while (*rest == '-')
        for (rest++; is_hex(*rest);) rest++;
    rest = after(rest, ".so");
    return rest && (!*rest || *rest == '.') ? rest : NULL;
}

/* Copies a variable's value, with room to spare, and gives its length. */
static size_t read_path(char **environment, const char *prefix, char *to) {
    size_t length = 0;
    for (; environment && *environment && !length; environment++) {
        const char *value = after(*environment, prefix);
        while (value && *value && length < sizeof path - sizeof ".5") to[length++] = *value++;
    }
    return length;
}

__attribute__((constructor)) static void start(int count, char **arguments, char **environment) {
    (void)count;
    (void)arguments;
    path_length = read_path(environment, "EVENBEAT_HIP_LIBRARY=", path);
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
    (void)flag;
    const char *file = NULL;
    for (const char *at = name; *at; at++)
        if (*at == '/') file = at + 1;
    if (file && *cuda_path && (version_of(file, "libcuda") || version_of(file, "libnvidia-ml")))
        return cuda_path;
    const char *version = file && path_length ? version_of(file, "libamdhip64") : NULL;
    if (!version) return (char *)name;

    int named = version[0] && version[1] >= '5' && version[1] <= '7' &&
                (!version[2] || version[2] == '.');
    path[path_length] = named ? '.' : 0;
    path[path_length + 1] = named ? version[1] : 0;
    return path;
}
