// AES-256-GCM in one launch.
//
// A record is a list of cipher blocks and then the block of lengths. Its hash is the sum of each
// item times H^(p + 1), where p counts places from the end. A block of threads takes a span of
// places; a thread hashes every CIPHER_THREADS-th of them by Horner's rule. The sums are brought
// to their true power and added up, and the last block to finish has the MAC.
//
// The MAC covers only the used bytes, but their count is secret, so every launch works through the
// whole length. Zeros in front of a list do not change its hash. So the cipher blocks are rotated:
// the unused ones take the first places and are masked to zeros, and the last used one comes just
// before the lengths. One more place, the very first, covers the room for the MAC.
namespace evenbeat {

#ifdef __NVPTX__
// Leaves registers for a second block on each compute unit, so that a seal and an open overlap.
#define EVENBEAT_CIPHER_BOUNDS __attribute__((launch_bounds(CIPHER_THREADS, 2)))
#else
#define EVENBEAT_CIPHER_BOUNDS __launch_bounds__(CIPHER_THREADS)
#endif

struct Record {
    const KeyCell *cell;
    Scratch *scratch;
    const u8 *from;
    u8 *to;
    u32 nonce[3];
    u32 len;
    // Places for each block of threads, and the number of those.
    u32 span, blocks;
    u64 used;
};

struct SealArgs {
    Record record;
    TagAt after;
};

struct OpenArgs {
    Record record;
    TagAt done;
    u64 *failures;
};

struct CipherShared {
    RoundTable table;
    // Holds the threads' sums once they are done with the multiples.
    Multiples stride;
    Quad round_keys[ROUNDS + 1];
};

// Hides a value from the compiler, which might otherwise turn arithmetic on it into branches.
EVENBEAT_FN u32 opaque(u32 value) {
#ifdef __NVPTX__
    asm("" : "+r"(value));
#else
    asm("" : "+v"(value));
#endif
    return value;
}

// Reads each 64-bit word once and whole, whoever else is writing it.
EVENBEAT_FN Quad load_once(const u8 *from) {
    using Pair = u64 __attribute__((ext_vector_type(2)));
    using GlobalPair = const volatile __attribute__((address_space(1))) Pair;
    Pair pair = *(GlobalPair *)(u64)from;
    return __builtin_bit_cast(Quad, pair);
}

// Ones in the first `kept` bytes, up to 16. It is arithmetic because `kept` may be secret.
EVENBEAT_FN Quad byte_mask(u32 kept) {
    u32 flags = (1u << opaque(kept)) - 1;
    Quad mask;
#pragma unroll
    for (u32 w = 0; w < 4; w++) mask[w] = ((flags >> w * 4 & 15) * 0x204081 & 0x01010101) * 0xff;
    return mask;
}

// How many of the 16 bytes at `offset` lie below `end`.
EVENBEAT_FN u32 bytes_below(u32 end, u64 offset) {
    u64 left = end - offset;
    u32 bytes = (u32)left & ~opaque(left >> 32);
    return bytes < 16 ? bytes : 16;
}

// The cipher blocks that some bytes touch.
EVENBEAT_FN u32 quads_in(u32 bytes) { return ((u64)bytes + 15) / 16; }

// `value` modulo `count`, for a secret value below twice that.
EVENBEAT_FN u32 wrap(u32 value, u32 count) {
    u32 over = value - count;
    return over + (count & opaque((int)over >> 31));
}

// The MAC moves a byte at a time, since its alignment is secret.
EVENBEAT_FN void store_mac(u8 *to, Quad mac) {
#pragma unroll
    for (u32 i = 0; i < 16; i++) to[i] = mac[i / 4] >> i % 4 * 8;
}

EVENBEAT_FN Quad load_mac(const u8 *from) {
    Quad mac = 0;
#pragma unroll
    for (u32 i = 0; i < 16; i++) mac[i / 4] |= (u32)from[i] << i % 4 * 8;
    return mac;
}

// Enciphers or deciphers this thread's share of a span, and returns its hash, short of the power
// of the span's first place. The thread that has the lengths also has the MAC's mask.
template <bool SEALING>
EVENBEAT_FN Quad crypt_share(const Record &record, const CipherShared &shared) {
    u32 quads = quads_in(record.len), used = record.used;
    u32 first = blockIdx.x * record.span;
    u32 places = quads + 2 - first < record.span ? quads + 2 - first : record.span;
    if (threadIdx.x >= places) return 0;

    Quad hash = 0, stream;
    u32 place = first + threadIdx.x + (places - 1 - threadIdx.x) / CIPHER_THREADS * CIPHER_THREADS;
#pragma nounroll
    for (;; place -= CIPHER_THREADS) {
        bool is_lengths = place == 0, is_data = place - 1 < quads;
        u32 item = is_data ? wrap(quads_in(used) + quads - place, quads) : quads;
        u64 offset = (u64)item * 16;
        Quad input = 0;
        const u8 *from = record.from + offset;
        if (is_data) input = SEALING ? load_once(from) : *(const Quad *)from;
        u32 counter = __builtin_bswap32(is_lengths ? 1 : item + 2);
        stream = encrypt(shared.table, shared.round_keys,
                         Quad{record.nonce[0], record.nonce[1], record.nonce[2], counter});
        if (is_lengths) {
            hash ^= Quad{0, 0, __builtin_bitreverse32(used >> 29),
                         __builtin_bitreverse32(used << 3)};
        } else if (SEALING || is_data) {
            Quad kept = byte_mask(bytes_below(used, offset));
            Quad output = SEALING ? (input & kept) ^ stream : (input ^ stream) & kept;
            *(Quad *)(record.to + offset) = output;
            hash ^= reflect((SEALING ? output : input) & kept);
        }
        if (place < first + CIPHER_THREADS) break;
        hash = multiply(hash, shared.stride);
    }
    Quad mask = place == 0 ? reflect(stream) : 0;
    return multiply(hash, record.cell->powers[0][threadIdx.x]) ^ mask;
}

// Adds up `COUNT` quads that lie `STEP` apart, and wipes them.
template <u32 COUNT, u32 STEP> EVENBEAT_FN Quad take_sum(Quad *quads) {
    Quad sum = 0;
#pragma unroll
    for (u32 i = 0; i < COUNT; i++) sum ^= quads[i * STEP];
#pragma unroll
    for (u32 i = 0; i < COUNT; i++) wipe(quads[i * STEP]);
    return sum;
}

// Returns true, with the MAC, to one thread of the launch, once all the data has been written.
template <bool SEALING> EVENBEAT_FN bool crypt(const Record &record, Quad &mac) {
    __shared__ CipherShared shared;
    const KeyCell *cell = record.cell;
    u32 thread = threadIdx.x;

    load_table<CIPHER_THREADS>(shared.table, cell->round_entries);
    shared.stride.entries[thread] = cell->stride.entries[thread];
    if (thread <= ROUNDS) shared.round_keys[thread] = cell->round_keys[thread];
    __syncthreads();
    Quad hash = crypt_share<SEALING>(record, shared);
    finish_writes();
    __syncthreads();

    Quad *sums = shared.stride.entries;
    sums[thread] = hash;
    if (thread <= ROUNDS) wipe(shared.round_keys[thread]);
    __syncthreads();
    if (thread < 32) sums[thread] = take_sum<CIPHER_THREADS / 32, 32>(sums + thread);
    __syncthreads();
    if (thread != 0) return false;
    hash = take_sum<32, 1>(sums);

    u32 exponent = blockIdx.x * record.span;
#pragma nounroll
    for (u32 digit = 0; exponent; digit++, exponent /= CIPHER_THREADS) {
        u32 value = exponent % CIPHER_THREADS;
        if (value) hash = multiply(hash, cell->powers[digit][value - 1]);
    }

    if (record.blocks > 1) {
#pragma unroll
        for (u32 w = 0; w < 4; w++) atomicXor(&record.scratch->hash[w], hash[w]);
        if (!finishes_last(record.scratch, record.blocks)) return false;
#pragma unroll
        for (u32 w = 0; w < 4; w++) hash[w] = atomicExch(&record.scratch->hash[w], 0u);
    }
    mac = reflect(hash);
    return true;
}

extern "C" __global__ void EVENBEAT_CIPHER_BOUNDS evenbeat_seal(SealArgs args) {
    if (load_acquire(args.after.word) < args.after.tag) __builtin_trap();
    Quad mac;
    if (crypt<true>(args.record, mac)) store_mac(args.record.to + args.record.used, mac);
}

// Filler never opens, so the verdict is secret too. Both words are written either way.
extern "C" __global__ void EVENBEAT_CIPHER_BOUNDS evenbeat_open(OpenArgs args) {
    Quad mac;
    if (!crypt<false>(args.record, mac)) return;
    Quad difference = mac ^ load_mac(args.record.from + args.record.used);
    u32 wrong_bits = opaque(difference[0] | difference[1] | difference[2] | difference[3]);
    u64 is_wrong = opaque((wrong_bits | -wrong_bits) >> 31);
    u64 before = load_acquire(args.done.word);
    atomicAdd(args.failures, is_wrong);
    store_release(args.done.word, args.done.tag ^ ((args.done.tag ^ before) & -is_wrong));
}

} // namespace evenbeat
