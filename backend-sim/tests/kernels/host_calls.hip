// Kernels that need a runtime's help, through the device library.
#include "prelude.h"

extern "C" DEVICE int printf(const char*, ...);
extern "C" DEVICE u64 __ockl_fprintf_stderr_begin();
extern "C" DEVICE u64 __ockl_fprintf_append_string_n(u64, const char*, u64, u32 last);
extern "C" DEVICE u64 __ockl_dm_alloc(u64);
extern "C" DEVICE void __ockl_dm_dealloc(u64);
extern "C" DEVICE void __ockl_grid_sync();

DEVICE u32 index() { return block() * 128 + thread(); }

KERNEL print(u64* out) {
    printf("thread %d has %s\n", index(),
           "a text that is too long to fit in just one packet's lane");
    out[index()] = index() + 1;
}

// What HIP's `assert` does.
KERNEL fail(u64*) {
    __ockl_fprintf_append_string_n(__ockl_fprintf_stderr_begin(), "secret", 7, 1);
    __builtin_trap();
}

KERNEL allocate(u64* out) {
    u32 words = index() == 7 ? 5000 : 1 + index() % 3 * 20;
    volatile u64* own = (u64*)__ockl_dm_alloc(8 * words);
    own[0] = own[words - 1] = index() + 1;
    sync_block();
    out[index()] = own[0];
    __ockl_dm_dealloc(u64(own));
}

// Each thread of four blocks takes over the number of the same thread in the next, four times.
KERNEL pass_round(u64* out) {
    u64 value = index() + 1;
    for (u32 round = 0; round < 4; round++) {
        out[index()] = value;
        __ockl_grid_sync();
        value = out[(index() + 128) % 512];
        __ockl_grid_sync();
    }
    out[index()] = value;
}
