// Two megabytes of code for first_file.hip, which take a second to send on the default schedule.

#include <hip/hip_runtime.h>

__device__ char ballast[2 << 20] = {1};

__global__ void weigh(int* index) { *index = ballast[*index]; }
