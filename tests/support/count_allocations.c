// For LD_PRELOAD. Counts the allocations that a program makes itself, and not through a shared
// library such as a GPU's driver, in a file beside this library that is named for the process.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <link.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t),
    *__libc_memalign(size_t, size_t);

static uint64_t *count;
static uintptr_t start, end;

static int find_program(struct dl_phdr_info *first, size_t size, void *unused) {
    for (const ElfW(Phdr) *part = first->dlpi_phdr; part < first->dlpi_phdr + first->dlpi_phnum; part++)
        if (part->p_type == PT_LOAD && part->p_flags & PF_X) {
            start = first->dlpi_addr + part->p_vaddr;
            end = start + part->p_memsz;
        }
    return 1;
}

__attribute__((constructor)) static void begin(void) {
    Dl_info self;
    char path[4096];
    dladdr(begin, &self);
    snprintf(path, sizeof path, "%s.%d", self.dli_fname, getpid());
    int file = open(path, O_RDWR | O_CREAT, 0600);
    if (ftruncate(file, sizeof *count)) _exit(1);
    count = mmap(0, sizeof *count, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    dl_iterate_phdr(find_program, 0);
}

static void note(void *caller) {
    if ((uintptr_t)caller - start < end - start) __atomic_add_fetch(count, 1, __ATOMIC_RELAXED);
}

#define COUNTED(call) (note(__builtin_return_address(0)), call)

void *malloc(size_t len) { return COUNTED(__libc_malloc(len)); }
void *calloc(size_t items, size_t each) { return COUNTED(__libc_calloc(items, each)); }
void *realloc(void *old, size_t len) { return COUNTED(__libc_realloc(old, len)); }
int posix_memalign(void **out, size_t align, size_t len) {
    return (*out = COUNTED(__libc_memalign(align, len))) ? 0 : ENOMEM;
}
