/* Makes the dynamic loader open our libraries wherever it would open one of a GPU's vendor, so that a
 * GPU of this machine is never used by accident.
 *
 * This is an audit module (see rtld-audit(7)), so it also catches an rpath, a dlopen by path, and
 * a copy that a Python wheel has renamed. It is loaded into every descendant of the program, so it
 * uses no C library. Its other job, in ld_paths.c, is to stand in for the driver's files.
 */

#include "ld_audit.h"

/* Each of these is in the folder as STEM.so. */
static const char *const stems[] = {
    "libamdhip64", "libhsa-runtime64", "librocm_smi64", "libamd_smi", "librccl", "libnccl"};

char folder[PATH_BYTES], hip_name[PATH_BYTES];
/* Our libcuda, which has NVML's calls too. The loader opens one file only once. */
static char cuda_path[PATH_BYTES];
/* The loader calls us under its lock, and is done with an answer before it asks for the next. */
static char answer[PATH_BYTES];
/* The path that the program gave, if the answer is for one. */
static char asked[PATH_BYTES];

static int is_hex(char c) { return (c >= '0' && c <= '9') || (c >= 'a' && c <= 'f'); }

/* What follows a path's last slash, or NULL if it has none. */
static const char *file_of(const char *path) {
    const char *file = NULL;
    for (; *path; path++)
        if (*path == '/') file = path + 1;
    return file;
}

/* Whether a file's name is STEM.so or STEM-HASH.so, with any version. */
static int is_library(const char *file, const char *stem) {
    const char *rest = file ? after(file, stem) : NULL;
    if (!rest) return 0;
    while (*rest == '-')
        for (rest++; is_hex(*rest);) rest++;
    rest = after(rest, ".so");
    return rest && (!*rest || *rest == '.');
}

static void read_path(char **environment, const char *prefix, char *to) {
    for (; environment && *environment && !*to; environment++) {
        const char *value = after(*environment, prefix);
        if (value && length_of(value) < PATH_BYTES - 64) copy(to, value);
    }
}

__attribute__((constructor)) static void start(int count, char **arguments, char **environment) {
    (void)count;
    (void)arguments;
    read_path(environment, "EVENBEAT_CUDA_LIBRARY=", cuda_path);
    read_path(environment, "EVENBEAT_HIP_LIBRARY=", folder);
    const char *file = file_of(folder);
    folder[file ? file - folder - 1 : 0] = 0;
}

/* The versions differ in no hook that is used here, and aarch64's loader takes only its own. */
EXPORT unsigned la_version(unsigned version) { return version; }

/* A bare name is left alone, and a path that the loader then tries for it is replaced. That way the
 * loader files our library under the bare name, which symbol versions refer to. */
EXPORT char *la_objsearch(const char *name, uintptr_t *cookie, unsigned flag) {
    (void)cookie;
    const char *file = file_of(name), *stem = NULL;
    if (*cuda_path && (is_library(file, "libcuda") || is_library(file, "libnvidia-ml")))
        return cuda_path;
    for (size_t i = 0; i < COUNT(stems); i++)
        if (is_library(file, stems[i])) stem = stems[i];
    if (!stem || !*folder) return (char *)name;

    /* Our library has the name of the file that it stands for, and learns from that which ROCm to
     * keep to. So a search goes on to the file that it would have found, up to its last stages. */
    if ((flag & (LA_SER_LIBPATH | LA_SER_RUNPATH)) && !exists(name)) return (char *)name;
    copy(asked, flag == LA_SER_ORIG && length_of(name) < PATH_BYTES ? name : "");
    char *end = copy(answer, folder);
    /* The loader's copy of the answer must have room for what was asked. */
    for (size_t ours = length_of(stem) + sizeof ".so"; end - answer + ours < length_of(asked);)
        *end++ = '/';
    copy(copy(copy(end, "/"), stem), ".so");
    return answer;
}

EXPORT unsigned la_objopen(struct link_map *object, Lmid_t space, uintptr_t *cookie) {
    (void)cookie;
    /* The loader keeps the path that a search tried, but for a path that the program gave it keeps
     * our answer. That is written over, in the loader's own memory since it may free it. */
    if (*asked && is_same(object->l_name, answer)) copy(object->l_name, asked);
    const char *file = file_of(object->l_name);
    if (is_library(file, "libamdhip64") && length_of(object->l_name) < PATH_BYTES)
        copy(hip_name, object->l_name);
    /* Before glibc 2.34, a program with threads takes `open` from libpthread. */
    int has_calls = is_library(file, "libc") || is_library(file, "libpthread");
    if (*folder && space == LM_ID_BASE && has_calls) stand_in_for_files(object);
    return 0;
}
