// Kernels whose time could show a secret word, each in one way, and one whose time could not.
#include "prelude.h"

KERNEL branch(volatile u32* memory, u64 secret) {
    if (secret & 1) memory[0] = 1;
}

// Both sides run the same instructions, since some lane always takes the branch.
KERNEL mask(volatile u32* memory, u64 secret) {
    if (thread() <= (secret & 1)) memory[thread()] = 1;
}

KERNEL vector_address(volatile u32* memory, u64 secret) { memory[thread() + (secret & 1)]; }

KERNEL scalar_address(u32* memory, u64 secret) {
    memory[64] = ((const __attribute__((address_space(4))) u32*)(u64)memory)[secret & 1];
}

INLINE void look_up(u32* memory, u32 index) {
    SHARED u32 table[64 * 64];
    table[thread()] = memory[thread()];
    sync_block();
    memory[thread()] = table[index];
}

// Every lane reads bank 0, and the secret decides whether they read one word of it.
KERNEL conflict(u32* memory, u64 secret) { look_up(memory, thread() * (secret & 1) * 64); }

KERNEL bank(u32* memory, u64 secret) { look_up(memory, thread() + (secret & 1)); }

KERNEL own_of_64_banks(u32* memory, u64 secret) {
    look_up(memory, thread() * (secret & 1) * 64 + thread());
}

// Safe only where there are 32 banks.
KERNEL own_of_32_banks(u32* memory, u64 secret) {
    look_up(memory, thread() * (secret & 1) * 32 + thread() % 32);
}
