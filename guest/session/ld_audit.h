/* What the files of the audit module share. It has no C library. */

#define _GNU_SOURCE
#include <fcntl.h>
#include <link.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#define EXPORT __attribute__((visibility("default")))
#define COUNT(array) (sizeof array / sizeof *array)
#define PATH_BYTES 4096

/* Where `evenbeat run` has put its files, or nothing. It leaves room for a name of any of them. */
extern char folder[PATH_BYTES];
/* The name by which the loader knows our HIP library, once that is open. */
extern char hip_name[PATH_BYTES];

/* A library's table of symbols, while it can be written. */
struct symbols {
    uintptr_t base;
    ElfW(Sym) *table;
    const char *names;
    const uint32_t *hashes;
    const ElfW(Half) *versions;
    /* The segment that holds the table. */
    const ElfW(Phdr) *segment;
};

/* ld_paths.c. It is called before anything is bound to that library. */
void stand_in_for_files(const struct link_map *library);

/* ld_symbols.c. The first says whether it could. */
int open_symbols(const struct link_map *library, struct symbols *symbols);
void close_symbols(const struct symbols *symbols);
/* Makes a function's name stand for another address. Gives the old one, or zero if there is none. */
uintptr_t redirect(const struct symbols *symbols, const char *name, uintptr_t to);

/* What follows a prefix, or NULL if the text starts otherwise. */
static inline const char *after(const char *text, const char *prefix) {
    while (*prefix)
        if (*text++ != *prefix++) return NULL;
    return text;
}

static inline int is_same(const char *text, const char *other) {
    const char *rest = after(text, other);
    return rest && !*rest;
}

static inline size_t length_of(const char *text) {
    size_t length = 0;
    while (text[length]) length++;
    return length;
}

/* Gives the end of the copy. */
static inline char *copy(char *to, const char *from) {
    while ((*to = *from++)) to++;
    return to;
}

/* On other processors every call fails. */
static inline long system_call(long number, long a, long b, long c) {
#if defined(__x86_64__)
    __asm__ volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c) : "rcx", "r11", "memory");
    return number;
#elif defined(__aarch64__)
    register long x8 __asm__("x8") = number, x0 __asm__("x0") = a;
    register long x1 __asm__("x1") = b, x2 __asm__("x2") = c;
    __asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2) : "memory");
    return x0;
#else
    return -1;
#endif
}

static inline int exists(const char *path) {
    return system_call(SYS_faccessat, AT_FDCWD, (long)path, 0) == 0;
}
