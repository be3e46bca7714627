// AES-256 by table look-ups whose memory banks do not depend on the data.
//
// A block is a Quad of columns, each with its first row in the low byte.
namespace evenbeat {

constexpr u32 ROUNDS = 14;

// The round table, once for each bank of shared memory. Both vendors serve 4-byte reads to at most
// as many consecutive lanes as there are banks, and a lane reads only its own bank.
struct RoundTable {
    alignas(16) u32 entries[256 * BANKS];
};

// A product in AES's field. Its operands are public.
EVENBEAT_FN u32 multiply_bytes(u32 a, u32 b) {
    u32 product = 0;
#pragma unroll
    for (u32 bit = 0; bit < 8; bit++) {
        product ^= a * (b >> bit & 1);
        a = a << 1 ^ (a >> 7) * 0x11b;
    }
    return product;
}

// What a byte in the first row adds to its column after SubBytes and MixColumns.
EVENBEAT_FN u32 round_entry(u32 byte) {
    // The inverse is byte^254, the product of byte^2, byte^4 and so on up to byte^128.
    u32 inverse = 1;
#pragma nounroll
    for (u32 i = 0; i < 7; i++) {
        byte = multiply_bytes(byte, byte);
        inverse = multiply_bytes(inverse, byte);
    }
    u32 spread = inverse ^ inverse << 1 ^ inverse << 2 ^ inverse << 3 ^ inverse << 4;
    u32 s = (spread ^ spread >> 8 ^ 0x63) & 0xff;
    u32 twice = multiply_bytes(s, 2);
    return twice | s << 8 | s << 16 | (twice ^ s) << 24;
}

// Fills the table from one copy of its entries. A barrier must follow.
template <u32 THREADS> EVENBEAT_FN void load_table(RoundTable &table, const u32 *entries) {
#pragma unroll
    for (u32 pass = 0; pass < sizeof table / sizeof(Quad) / THREADS; pass++) {
        u32 i = pass * THREADS + threadIdx.x;
        ((Quad *)table.entries)[i] = entries[i / (BANKS / 4)];
    }
}

EVENBEAT_FN u32 look_up(const RoundTable &table, u32 column, u32 row) {
#ifdef __NVPTX__
    // One instruction, where a shift and a mask would be two on the busiest pipeline.
    u32 byte = __nvvm_prmt(column, 0, 0x4440 + row);
#else
    u32 byte = column >> row * 8 & 0xff;
#endif
    return *(const u32 *)((const u8 *)table.entries + (byte * BANKS + threadIdx.x % BANKS) * 4);
}

// SubBytes of row 0 of `a`, row 1 of `b`, row 2 of `c` and row 3 of `d`.
EVENBEAT_FN u32 substitute(const RoundTable &table, u32 a, u32 b, u32 c, u32 d) {
    return (look_up(table, a, 0) >> 8 & 0xff) | (look_up(table, b, 1) & 0xff00) |
           (look_up(table, c, 2) & 0xff0000) | (look_up(table, d, 3) << 8 & 0xff000000);
}

EVENBEAT_FN Quad encrypt(const RoundTable &table, const Quad *round_keys, Quad block) {
    block ^= round_keys[0];
#pragma nounroll
    for (u32 round = 1; round < ROUNDS; round++) {
        Quad next = round_keys[round];
#pragma unroll
        for (u32 i = 0; i < 16; i++) {
            u32 column = i / 4, row = i % 4;
            u32 entry = look_up(table, block[(column + row) % 4], row);
            next[column] ^= __builtin_rotateleft32(entry, row * 8);
        }
        block = next;
    }
    Quad last = round_keys[ROUNDS];
#pragma unroll
    for (u32 c = 0; c < 4; c++) {
        last[c] ^= substitute(table, block[c], block[(c + 1) % 4], block[(c + 2) % 4],
                              block[(c + 3) % 4]);
    }
    return last;
}

// Writes the ROUNDS + 1 round keys of the key whose halves are `older` and `newer`.
EVENBEAT_FN void expand_key(const RoundTable &table, Quad older, Quad newer, Quad *round_keys) {
    round_keys[0] = older;
    round_keys[1] = newer;
#pragma nounroll
    for (u32 round = 2; round <= ROUNDS; round++) {
        u32 word = substitute(table, newer[3], newer[3], newer[3], newer[3]);
        if (round % 2 == 0) word = __builtin_rotateright32(word, 8) ^ 1u << (round / 2 - 1);
        Quad next;
#pragma unroll
        for (u32 c = 0; c < 4; c++) next[c] = word ^= older[c];
        older = newer;
        round_keys[round] = newer = next;
    }
}

} // namespace evenbeat
