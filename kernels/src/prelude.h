// What a kernel needs from either vendor, built on the compiler's builtins alone.
//
// The first half is the part of HIP's language that its headers would supply, so that one kernel
// builds with them or without. The second half is what HIP has no portable name for.
#ifndef EVENBEAT_PRELUDE_H
#define EVENBEAT_PRELUDE_H

#if !defined(__HIPCC_RTC__) && !defined(HIP_INCLUDE_HIP_HIP_RUNTIME_H)

#define __global__ __attribute__((global))
#define __device__ __attribute__((device))
#define __shared__ __attribute__((shared))
#define __forceinline__ inline __attribute__((always_inline))

struct dim3 {
    unsigned x, y, z;
};
#define EVENBEAT_XYZ(read) (dim3{(unsigned)read##x(), (unsigned)read##y(), (unsigned)read##z()})

#ifdef __NVPTX__
#define __launch_bounds__(threads) __attribute__((launch_bounds(threads)))
#define threadIdx EVENBEAT_XYZ(__nvvm_read_ptx_sreg_tid_)
#define blockIdx EVENBEAT_XYZ(__nvvm_read_ptx_sreg_ctaid_)
#define blockDim EVENBEAT_XYZ(__nvvm_read_ptx_sreg_ntid_)
#define gridDim EVENBEAT_XYZ(__nvvm_read_ptx_sreg_nctaid_)
#else
#define __launch_bounds__(threads) __attribute__((amdgpu_flat_work_group_size(1, threads)))
#define threadIdx EVENBEAT_XYZ(__builtin_amdgcn_workitem_id_)
#define blockIdx EVENBEAT_XYZ(__builtin_amdgcn_workgroup_id_)
#define blockDim EVENBEAT_XYZ(__builtin_amdgcn_workgroup_size_)
// The hidden arguments begin with the number of blocks in each dimension.
#define gridDim (*(const dim3 *)__builtin_amdgcn_implicitarg_ptr())

__device__ __forceinline__ void __syncthreads() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}
#endif

#define EVENBEAT_ATOMIC(name, operation)                                                         \
    template <class T> __device__ __forceinline__ T name(T *word, decltype(T()) value) {         \
        return __hip_atomic_##operation(word, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT); \
    }
#ifndef __HIP_MEMORY_SCOPE_AGENT
#define __HIP_MEMORY_SCOPE_AGENT 4
#endif
EVENBEAT_ATOMIC(atomicAdd, fetch_add)
EVENBEAT_ATOMIC(atomicMin, fetch_min)
EVENBEAT_ATOMIC(atomicMax, fetch_max)
EVENBEAT_ATOMIC(atomicOr, fetch_or)
EVENBEAT_ATOMIC(atomicXor, fetch_xor)
EVENBEAT_ATOMIC(atomicExch, exchange)

template <class T>
__device__ __forceinline__ T atomicCAS(T *word, decltype(T()) expected, decltype(T()) value) {
    __hip_atomic_compare_exchange_strong(word, &expected, value, __ATOMIC_RELAXED, __ATOMIC_RELAXED,
                                         __HIP_MEMORY_SCOPE_AGENT);
    return expected;
}

#endif

namespace evenbeat {

using u8 = unsigned char;
using u32 = unsigned;
using u64 = unsigned long long;
// Sixteen aligned bytes, which move in one instruction.
using Quad = u32 __attribute__((ext_vector_type(4)));

// The banks of shared memory. Each is four bytes wide.
#ifdef __gfx950__
constexpr u32 BANKS = 64;
#else
constexpr u32 BANKS = 32;
#endif

#define EVENBEAT_FN static __device__ inline __attribute__((always_inline))

// Orders this thread's accesses, and those that it has seen, for the whole GPU.
EVENBEAT_FN void fence() {
#ifdef __NVPTX__
    asm volatile("fence.acq_rel.gpu;" ::: "memory");
#else
    __builtin_amdgcn_fence(__ATOMIC_ACQ_REL, "agent");
#endif
}

// Reads a word before anything that follows.
EVENBEAT_FN u64 load_acquire(const u64 *word) {
#ifdef __NVPTX__
    u64 value;
    asm volatile("ld.acquire.gpu.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
    return value;
#else
    return __hip_atomic_load(word, __ATOMIC_ACQUIRE, __HIP_MEMORY_SCOPE_AGENT);
#endif
}

// Writes a word after everything that came before.
EVENBEAT_FN void store_release(u64 *word, u64 value) {
#ifdef __NVPTX__
    asm volatile("st.release.gpu.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
#else
    __hip_atomic_store(word, value, __ATOMIC_RELEASE, __HIP_MEMORY_SCOPE_AGENT);
#endif
}

// A counter that runs at a fixed rate and is the same on every compute unit.
EVENBEAT_FN u64 timer() {
#if defined(__NVPTX__)
    u64 now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
#elif defined(__GFX11__) || defined(__GFX12__)
    constexpr u32 GET_REALTIME = 0x83;
    return __builtin_amdgcn_s_sendmsg_rtnl(GET_REALTIME);
#else
    return __builtin_amdgcn_s_memrealtime();
#endif
}

} // namespace evenbeat

#endif
