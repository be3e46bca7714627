// The module that the checks load, standing in for a program's kernels. ROCm launches a partial
// block only of a kernel that was built for one.
// AMD flags: -fno-offload-uniform-block
#include "prelude.h"

using namespace evenbeat;

__device__ u32 probe_counter = 41;

EVENBEAT_FN u32 flatten(dim3 at, dim3 size) { return (at.z * size.y + at.y) * size.x + at.x; }

// Each thread writes a word of its own, from its place and from arguments of every size.
extern "C" __global__ void probe_places(u8 small, u64 *out, unsigned short middle, u32 large) {
    u32 threads = blockDim.x * blockDim.y * blockDim.z;
    u64 place = flatten(blockIdx, gridDim) * threads + flatten(threadIdx, blockDim);
    out[place] = ((u64)large << 32 | middle << 8 | small) + place;
}

// Reverses a block's worth of words, through the far end of its dynamic shared memory.
extern "C" __global__ void probe_reverse(u32 *words, u32 shared_words) {
    extern __shared__ u32 shared[];
    shared[shared_words - 1 - threadIdx.x] = words[threadIdx.x];
    __syncthreads();
    words[threadIdx.x] = shared[shared_words - blockDim.x + threadIdx.x];
}

// Counts its threads.
extern "C" __global__ void __launch_bounds__(128) probe_count() { atomicAdd(&probe_counter, 1u); }

// Runs until a word is not zero.
extern "C" __global__ void probe_wait(const u64 *word) {
    while (load_acquire(word) == 0) {}
}

// Ends only if all its blocks are resident at once.
extern "C" __global__ void probe_meet(u64 *arrived) {
    atomicAdd(arrived, 1ull);
    while (load_acquire(arrived) < gridDim.x) {}
}

extern "C" __global__ void probe_trap() { __builtin_trap(); }
