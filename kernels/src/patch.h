// Writes chosen bytes of memory that other kernels may be using, and of its shadow.
namespace evenbeat {

constexpr u32 PATCH_WORDS = 16;
// A neighbour in the same word that changes all the time must not hold a thread for ever.
constexpr u32 PATCH_TRIES = 8;

struct Patch {
    u64 *to, *shadow;
    u8 masks[PATCH_WORDS];
    u64 words[PATCH_WORDS];
};

struct PatchArgs {
    const Patch *patches;
    u64 count;
    u64 *conflict;
};

// Replaces some bits of a word, and returns what the word held.
EVENBEAT_FN u64 replace_bits(u64 *to, u64 old, u64 word, u64 bits) {
#pragma nounroll
    for (u32 tries = 0; tries < PATCH_TRIES; tries++) {
        u64 found = atomicCAS(to, old, (old & ~bits) | (word & bits));
        if (found == old) return old;
        old = found;
    }
#pragma unroll
    for (u32 i = 0; i < 8; i++) {
        if (bits >> i * 8 & 1) ((volatile u8 *)to)[i] = word >> i * 8;
    }
    return old;
}

extern "C" __global__ void __launch_bounds__(COPY_THREADS) evenbeat_patch(PatchArgs args) {
    u64 index = (u64)blockIdx.x * (COPY_THREADS / PATCH_WORDS) + threadIdx.x / PATCH_WORDS;
    if (index >= args.count) return;
    const Patch &patch = args.patches[index];
    u32 at = threadIdx.x % PATCH_WORDS, mask = patch.masks[at];
    if (mask == 0) return;
    u64 *to = patch.to + at, word = patch.words[at], known = patch.shadow[at], bits = 0;
#pragma unroll
    for (u32 i = 0; i < 8; i++) bits |= (u64)((mask >> i & 1) * 0xff) << i * 8;

    if (args.conflict) {
        u64 old = replace_bits(to, *(volatile u64 *)to, word, bits);
        if ((old ^ known) & bits) *args.conflict = (u64)to;
    }
    patch.shadow[at] = (known & ~bits) | (word & bits);
}

} // namespace evenbeat
