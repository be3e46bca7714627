// Kernels that take time, race, or fault.
#include "prelude.h"

KERNEL compute(u32* out, u64 steps) {
    u32 value = thread();
    while (steps--) value = value * value + 1;
    out[thread()] = value;
}

KERNEL stream(volatile u32* words, u64 steps) {
    _Pragma("unroll 8") while (steps--) words[thread()] = 0;
}

// Lists the blocks in the order in which they finish.
KERNEL race(u32* out, u64 first) {
    if (thread() == 0) out[1 + __atomic_fetch_add(out, 1, __ATOMIC_RELAXED)] = first + block();
}

KERNEL wait(u64* out, u64 ticks) {
    u64 start = __builtin_amdgcn_s_memrealtime();
    while (__builtin_amdgcn_s_memrealtime() - start < ticks) __builtin_amdgcn_s_sleep(8);
}

#ifdef BALLAST
DEVICE u8 ballast[BALLAST];
#endif

KERNEL halve(f32* value, u64) { *value *= 0.5f; }

KERNEL fp8(f32* values, u64) {
#ifdef __gfx942__
    f32 value = values[thread()];
    u32 bytes = __builtin_amdgcn_cvt_pk_fp8_f32(0, value, 0, false);
    bytes = __builtin_amdgcn_cvt_pk_bf8_f32(value, 0, bytes, true);
    values[thread()] = __builtin_amdgcn_cvt_f32_fp8(bytes, 1);
    values[thread() + 8] = __builtin_amdgcn_cvt_pk_f32_bf8(bytes, true)[0];
#endif
}

KERNEL stray(u32*, u64 addr) { *(volatile u32*)addr = 1; }
KERNEL misalign(u8* bytes, u64) { __atomic_fetch_add((u32*)(bytes + 2), 1, __ATOMIC_RELAXED); }
KERNEL jump(u32*, u64 addr) { ((void (*)())addr)(); }
KERNEL garbage(u32*, u64) { asm volatile(".long 0xffffffff"); }

KERNEL cube(f32* values, u64) { *values = __builtin_amdgcn_cubeid(values[0], values[1], values[2]); }

DEVICE __attribute__((noinline)) u32 descend(u64 depth) {
    volatile u32 frame[256];
    frame[depth % 256] = 1;
    return depth ? descend(depth - 1) + frame[depth % 256] : 0;
}
KERNEL overflow(u32* out, u64 depth) { *out = descend(depth); }

// Room for any instructions.
KERNEL blank(u32*, u64) { asm volatile(".fill 64, 4, 0xbf810000"); }
