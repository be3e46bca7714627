// AES-256-GCM in one launch.
//
// A record is a list of cipher blocks and then the block of lengths. Its hash is the sum of each
// item times H^(p + 1), where p counts places from the end. A block of threads takes a span of
// places; a thread hashes every CIPHER_THREADS-th of them by Horner's rule. The sums are brought
// to their true power and added up, and the last block to finish has the MAC.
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
};

struct SealArgs {
    Record record;
    TagAt after;
    u64 used;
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

// Zeroes all but the first `kept` bytes, up to 16. It is arithmetic because `kept` may be secret.
EVENBEAT_FN Quad keep_bytes(Quad quad, u32 kept) {
    u32 flags = (1u << opaque(kept)) - 1;
#pragma unroll
    for (u32 w = 0; w < 4; w++) quad[w] &= ((flags >> w * 4 & 15) * 0x204081 & 0x01010101) * 0xff;
    return quad;
}

// How many of the 16 bytes at `offset` lie below `end`.
EVENBEAT_FN u32 bytes_below(u32 end, u32 offset) {
    u64 left = (u64)end - offset;
    u32 bytes = (u32)left & ~opaque(left >> 32);
    return bytes < 16 ? bytes : 16;
}

EVENBEAT_FN void store_bytes(u8 *to, Quad quad, u32 count) {
#pragma unroll
    for (u32 i = 0; i < 16; i++) {
        if (i < count) to[i] = quad[i / 4] >> i % 4 * 8;
    }
}

// Enciphers or deciphers this thread's share of a span, and returns its hash, short of the power
// of the span's first place. The thread that has the lengths also has the MAC's mask.
template <bool SEALING>
EVENBEAT_FN Quad crypt_share(const Record &record, u32 used, const CipherShared &shared) {
    u32 lengths = record.len / 16 + (record.len % 16 != 0);
    u32 first = blockIdx.x * record.span;
    u32 places = lengths + 1 - first < record.span ? lengths + 1 - first : record.span;
    if (threadIdx.x >= places) return 0;

    Quad hash = 0, mask = 0;
    u32 last = lengths - first - threadIdx.x;
    u32 item = last - (places - 1 - threadIdx.x) / CIPHER_THREADS * CIPHER_THREADS;
#pragma nounroll
    for (;; item += CIPHER_THREADS) {
        bool is_data = item != lengths;
        u32 offset = item * 16;
        Quad input = 0;
        // The MAC follows the ciphertext, so the last quad is readable when opening too.
        const u8 *from = record.from + offset;
        if (is_data) input = SEALING ? load_once(from) : *(const Quad *)from;
        u32 counter = __builtin_bswap32(is_data ? item + 2 : 1);
        Quad stream = encrypt(shared.table, shared.round_keys,
                              Quad{record.nonce[0], record.nonce[1], record.nonce[2], counter});
        if (is_data) {
            if (SEALING) input = keep_bytes(input, bytes_below(used, offset));
            Quad output = input ^ stream, ciphertext = SEALING ? output : input;
            if (record.len - offset >= 16) {
                *(Quad *)(record.to + offset) = output;
            } else {
                store_bytes(record.to + offset, output, record.len % 16);
                ciphertext = keep_bytes(ciphertext, record.len % 16);
            }
            hash ^= reflect(ciphertext);
        } else {
            hash ^= Quad{0, 0, __builtin_bitreverse32(record.len >> 29),
                         __builtin_bitreverse32(record.len << 3)};
            mask = reflect(stream);
        }
        if (item == last) break;
        hash = multiply(hash, shared.stride);
    }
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
template <bool SEALING> EVENBEAT_FN bool crypt(const Record &record, u32 used, Quad &mac) {
    __shared__ CipherShared shared;
    const KeyCell *cell = record.cell;
    u32 thread = threadIdx.x;

    load_table<CIPHER_THREADS>(shared.table, cell->round_entries);
    shared.stride.entries[thread] = cell->stride.entries[thread];
    if (thread <= ROUNDS) shared.round_keys[thread] = cell->round_keys[thread];
    __syncthreads();
    Quad hash = crypt_share<SEALING>(record, used, shared);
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
    if (crypt<true>(args.record, args.used, mac)) {
        store_bytes(args.record.to + args.record.len, mac, 16);
    }
}

extern "C" __global__ void EVENBEAT_CIPHER_BOUNDS evenbeat_open(OpenArgs args) {
    Quad mac;
    if (!crypt<false>(args.record, args.record.len, mac)) return;
    Quad difference = mac ^ load_unaligned(args.record.from + args.record.len);
    if (opaque(difference[0] | difference[1] | difference[2] | difference[3]) == 0) {
        store_release(args.done.word, args.done.tag);
    } else {
        atomicAdd(args.failures, 1ull);
    }
}

} // namespace evenbeat
