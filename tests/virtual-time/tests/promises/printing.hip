#include <hip/hip_runtime.h>

extern "C" __global__ void speak(int lines) {
    for (int line = 0; line < lines; line++) printf("line %d\n", line);
}

extern "C" __global__ void say(long number) { printf("%ld\n", number); }
