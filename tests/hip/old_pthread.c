/* Has an `open` of its own, as libpthread did before glibc 2.34. */

#include <sys/syscall.h>
#include <unistd.h>

#define CURRENT_FOLDER -100

int open(const char *path, int flags) { return syscall(SYS_openat, CURRENT_FOLDER, path, flags); }
