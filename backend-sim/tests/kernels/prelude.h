// Enough of HIP to write kernels with no headers, and to build the same source for the CPU.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long;
using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long;
using f16 = _Float16;
using f32 = float;
using f64 = double;
template <class T, int N> using vec = T __attribute__((ext_vector_type(N)));

#ifdef __HIP__
#define DEVICE __attribute__((device))
#define SHARED __attribute__((shared))
#define KERNEL extern "C" __attribute__((global)) void
// The first on the GPU, and the second, which says what it should give, on the CPU.
#define EITHER(gpu, cpu) (gpu)

DEVICE inline u32 thread() { return __builtin_amdgcn_workitem_id_x(); }
DEVICE inline u32 block() { return __builtin_amdgcn_workgroup_id_x(); }
DEVICE inline void sync_block() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}
#else
#define DEVICE
#define EITHER(gpu, cpu) (cpu)
#endif

#define INLINE DEVICE inline __attribute__((always_inline))
