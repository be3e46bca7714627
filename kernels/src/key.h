// Key setup: everything that a record's launch would otherwise have to work out again.
namespace evenbeat {

// Threads in a block of the cipher kernels, and so the stride of each thread's hash.
constexpr u32 CIPHER_THREADS = 512;
// Digits, in base CIPHER_THREADS, of the largest power of the hash key H that a record needs.
constexpr u32 DIGITS = 4;
static_assert(Multiples::COUNT == CIPHER_THREADS, "each thread handles one multiple");

struct KeyCell {
    Quad round_keys[ROUNDS + 2];
    u32 round_entries[256];
    // The multiples of H^CIPHER_THREADS.
    Multiples stride;
    // Entry [d][i] is H^((i + 1) * CIPHER_THREADS^d).
    Quad powers[DIGITS][CIPHER_THREADS];
};
static_assert(sizeof(KeyCell) <= 256 << 10, "KEY_CELL_BYTES");

struct InstallKeyArgs {
    KeyCell *cell;
    u32 key[8];
};

// Shared memory outlives a kernel. The compiler would drop a plain store that nothing reads.
EVENBEAT_FN void wipe(Quad &secret) {
    secret = 0;
    asm volatile("" ::: "memory");
}

// Runs as one block.
extern "C" __global__ void __launch_bounds__(CIPHER_THREADS)
    evenbeat_install_key(InstallKeyArgs args) {
    __shared__ RoundTable table;
    KeyCell *cell = args.cell;
    u32 thread = threadIdx.x;

    if (thread < 256) cell->round_entries[thread] = round_entry(thread);
    __syncthreads();
    load_table<CIPHER_THREADS>(table, cell->round_entries);
    __syncthreads();
    if (thread == 0) {
        const u32 *key = args.key;
        expand_key(table, Quad{key[0], key[1], key[2], key[3]},
                   Quad{key[4], key[5], key[6], key[7]}, cell->round_keys);
        cell->powers[0][0] = reflect(encrypt(table, cell->round_keys, 0));
    }

    // Each step doubles the number of powers that are known.
#pragma nounroll
    for (u32 digit = 0; digit < DIGITS; digit++) {
        Quad *powers = cell->powers[digit];
        if (thread == 0 && digit > 0) powers[0] = cell->powers[digit - 1][CIPHER_THREADS - 1];
        __syncthreads();
#pragma nounroll
        for (u32 known = 1; known < CIPHER_THREADS; known *= 2) {
            if (thread < known) powers[known + thread] = multiply(powers[thread], powers[known - 1]);
            __syncthreads();
        }
    }
    cell->stride.entries[thread] = multiply(multiplier_at(thread), cell->powers[1][0]);
}

} // namespace evenbeat
