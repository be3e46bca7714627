// Multiplication in GCM's field, GF(2^128), in time that does not depend on the operands.
//
// An element is a Quad in which bit i of word w is the coefficient of x^(32w + i).
namespace evenbeat {

// Converts between an element and the 16 bytes that stand for it, either way.
EVENBEAT_FN Quad reflect(Quad quad) {
#pragma unroll
    for (u32 w = 0; w < 4; w++) quad[w] = __builtin_bitreverse32(__builtin_bswap32(quad[w]));
    return quad;
}

// A product without carries. Each integer product takes every fourth bit of its operands, so at
// most eight ones meet in a column and their carries die out in the gap.
EVENBEAT_FN u64 carryless(u32 a, u32 b) {
    u64 product = 0;
#pragma unroll
    for (u32 column = 0; column < 4; column++) {
        u64 sum = 0;
#pragma unroll
        for (u32 i = 0; i < 4; i++) {
            sum ^= (u64)(a & 0x11111111u << i) * (b & 0x11111111u << (column - i) % 4);
        }
        product |= sum & 0x1111111111111111ull << column;
    }
    return product;
}

struct Wide {
    u64 low, high;
};

// Karatsuba's three products in place of four.
EVENBEAT_FN Wide carryless(u64 a, u64 b) {
    u64 low = carryless((u32)a, (u32)b);
    u64 high = carryless((u32)(a >> 32), (u32)(b >> 32));
    u64 middle = carryless((u32)(a ^ a >> 32), (u32)(b ^ b >> 32)) ^ low ^ high;
    return {low ^ middle << 32, high ^ middle >> 32};
}

// Adds `overflow` times x^128, which is x^7 + x^2 + x + 1, to two words.
EVENBEAT_FN void reduce(u64 overflow, u64 &low, u64 &high) {
    low ^= overflow ^ overflow << 1 ^ overflow << 2 ^ overflow << 7;
    high ^= overflow >> 63 ^ overflow >> 62 ^ overflow >> 57;
}

// The product of any two elements.
EVENBEAT_FN Quad multiply(Quad a, Quad b) {
    Wide x = __builtin_bit_cast(Wide, a), y = __builtin_bit_cast(Wide, b);
    Wide low = carryless(x.low, y.low), high = carryless(x.high, y.high);
    Wide middle = carryless(x.low ^ x.high, y.low ^ y.high);
    middle = {middle.low ^ low.low ^ high.low, middle.high ^ low.high ^ high.high};
    low.high ^= middle.low;
    high.low ^= middle.high;
    reduce(high.high, low.high, high.low);
    reduce(high.low, low.low, low.high);
    return __builtin_bit_cast(Quad, low);
}

// The multiples of one element, for products that are several times cheaper.
//
// An element is cut into parts of ROW nibbles. Entry [p][v][n] is that element times the one whose
// part p holds v in nibble n. A row spans the banks, so a secret v picks the row and the public n
// picks the banks.
struct Multiples {
    static constexpr u32 ROW = BANKS / 4, PARTS = 32 / ROW, COUNT = PARTS * 16 * ROW;
    Quad entries[COUNT];
};

// The element that entry `index` is the multiple for.
EVENBEAT_FN Quad multiplier_at(u32 index) {
    constexpr u32 ROW = Multiples::ROW;
    u32 w = index / (16 * ROW) * (ROW / 8) + index % ROW / 8;
    u32 bits = index / ROW % 16 << index % 8 * 4;
    return Quad{w == 0 ? bits : 0, w == 1 ? bits : 0, w == 2 ? bits : 0, w == 3 ? bits : 0};
}

// Part `p` of an element, rotated to start at nibble `first`.
EVENBEAT_FN auto rotated_part(Quad a, u32 p, u32 first) {
    if constexpr (Multiples::ROW == 8) {
        return __builtin_rotateright32(a[p], first * 4);
    } else {
        return __builtin_rotateright64((u64)a[2 * p + 1] << 32 | a[2 * p], first * 4);
    }
}

// Both vendors serve 16-byte reads of shared memory to ROW lanes at a time, whose numbers differ
// modulo ROW. Each lane starts at its own nibble, so no two of them ever meet in a bank.
EVENBEAT_FN Quad multiply(Quad a, const Multiples &multiples) {
    constexpr u32 ROW = Multiples::ROW;
    u32 lane = threadIdx.x % ROW;
    Quad product = 0;
#pragma unroll
    for (u32 p = 0; p < Multiples::PARTS; p++) {
        auto part = rotated_part(a, p, lane);
#pragma unroll
        for (u32 n = 0; n < ROW; n++) {
            u32 offset = ((u32)(part >> n * 4) & 15) * (ROW * 16) | (lane + n) % ROW * 16;
            product ^= *(const Quad *)((const u8 *)&multiples.entries[p * 16 * ROW] + offset);
        }
    }
    return product;
}

} // namespace evenbeat
