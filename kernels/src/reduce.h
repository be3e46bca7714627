// Combines one array from each rank of a collective, in the order of the ranks.
namespace evenbeat {

enum class Operation : u32 { SUM, PRODUCT, MAX, MIN, AVERAGE, SCALED_SUM };
enum class Number : u32 { UNSIGNED, SIGNED, SMALL_FLOAT, FLOAT, DOUBLE };

// A format of 8 or 16 bits. All but `nan` leave out the sign.
struct SmallFloat {
    u32 mantissa_bits, bias;
    u32 largest, infinity, overflow, nan;
};

struct ReduceArgs {
    u8 *to;
    const u8 *own, *others, *factors;
    u64 stride, count;
    // One over the ranks, as a float or a double.
    u64 share;
    u32 ranks, rank, bytes, threads;
    Operation operation;
    Number number;
    SmallFloat format;
};

EVENBEAT_FN u64 load_element(const u8 *from, u32 bytes) {
    if (bytes == 1) return *from;
    if (bytes == 2) return *(const unsigned short *)from;
    return bytes == 4 ? *(const u32 *)from : *(const u64 *)from;
}

EVENBEAT_FN void store_element(u8 *to, u32 bytes, u64 value) {
    if (bytes == 1) *to = value;
    if (bytes == 2) *(unsigned short *)to = value;
    if (bytes == 4) *(u32 *)to = value;
    if (bytes == 8) *(u64 *)to = value;
}

EVENBEAT_FN u64 input_of(const ReduceArgs &args, u32 rank, u64 offset) {
    const u8 *other = args.others + (rank - (rank > args.rank)) * args.stride;
    return load_element((rank == args.rank ? args.own : other) + offset, args.bytes);
}

EVENBEAT_FN u64 factor_of(const ReduceArgs &args, u32 rank) {
    return load_element(args.factors + 8 * rank, args.bytes);
}

EVENBEAT_FN u64 reduce_integers(const ReduceArgs &args, u64 offset) {
    constexpr u64 TOP = 1ull << 63;
    // With an element in the top bits, it wraps and compares as its own type does.
    u32 unused = 64 - 8 * args.bytes;
    u64 sign = args.number == Number::SIGNED ? TOP : 0, total = 0;
#pragma nounroll
    for (u32 rank = 0; rank < args.ranks; rank++) {
        u64 bits = input_of(args, rank, offset), next = bits << unused;
        if (args.operation == Operation::SCALED_SUM) next *= factor_of(args, rank);
        if (rank == 0) total = next;
        else if (args.operation == Operation::PRODUCT) total *= bits;
        else if (args.operation == Operation::MAX) total = (next ^ sign) > (total ^ sign) ? next : total;
        else if (args.operation == Operation::MIN) total = (next ^ sign) < (total ^ sign) ? next : total;
        else total += next;
    }
    if (args.operation != Operation::AVERAGE) return total >> unused;
    u64 quotient = ((total & sign ? -total : total) >> unused) / args.ranks;
    return total & sign ? -quotient : quotient;
}

EVENBEAT_FN float multiply_add(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
EVENBEAT_FN double multiply_add(double a, double b, double c) { return __builtin_fma(a, b, c); }

template <class Real, class Widen>
EVENBEAT_FN Real reduce_reals(const ReduceArgs &args, u64 offset, Real share, Widen widen) {
    bool scales = args.operation >= Operation::AVERAGE;
    Real total = 0;
#pragma nounroll
    for (u32 rank = 0; rank < args.ranks; rank++) {
        Real next = widen(input_of(args, rank, offset));
        Real factor = args.operation == Operation::SCALED_SUM ? widen(factor_of(args, rank)) : share;
        if (rank == 0) total = scales ? next * factor : next;
        else if (scales) total = multiply_add(next, factor, total);
        else if (args.operation == Operation::SUM) total += next;
        else if (args.operation == Operation::PRODUCT) total *= next;
        else if (total != total || (args.operation == Operation::MAX ? next > total : next < total))
            total = next;
    }
    return total;
}

EVENBEAT_FN float widen_small(const SmallFloat &format, u32 bits, u32 sign) {
    u32 magnitude = bits & (sign - 1);
    float value = __builtin_bit_cast(float, magnitude << (23 - format.mantissa_bits)) *
                  __builtin_bit_cast(float, (254 - format.bias) << 23);
    if (magnitude > format.largest || bits == format.nan)
        value = magnitude == format.infinity ? __builtin_inff() : __builtin_nanf("");
    return bits & sign ? -value : value;
}

// Rounds to nearest, ties to even.
EVENBEAT_FN u32 narrow_small(const SmallFloat &format, float value, u32 sign) {
    if (value != value) return format.nan;
    u32 bits = __builtin_bit_cast(u32, value), field = bits >> 23 & 0xff;
    u32 significand = (bits & 0x7fffff) | (field ? 1 << 23 : 0);
    int exponent = (int)((field ? field : 1) + format.bias) - 128;
    u32 shift = 23 - format.mantissa_bits + (exponent < 0 ? -exponent : 0);
    if (shift > 25) shift = 25;
    u32 rounded = (significand + (1 << (shift - 1)) - 1 + (significand >> shift & 1)) >> shift;
    u32 magnitude = ((exponent < 0 ? 0 : exponent) << format.mantissa_bits) + rounded;
    if (magnitude > format.largest) magnitude = format.overflow;
    u32 result = magnitude | (bits >> 31 ? sign : 0);
    // Some formats have their NaN in place of a negative zero.
    return result == format.nan ? 0 : result;
}

EVENBEAT_FN u64 reduce_element(const ReduceArgs &args, u64 offset) {
    if (args.number <= Number::SIGNED) return reduce_integers(args, offset);
    if (args.number == Number::DOUBLE) {
        auto widen = [](u64 bits) { return __builtin_bit_cast(double, bits); };
        double total = reduce_reals(args, offset, widen(args.share), widen);
        return total != total ? ~0ull >> 1 : __builtin_bit_cast(u64, total);
    }
    bool is_small = args.number == Number::SMALL_FLOAT;
    u32 sign = 1u << (8 * args.bytes - 1);
    float total = reduce_reals(args, offset, __builtin_bit_cast(float, (u32)args.share), [&](u32 bits) {
        return is_small ? widen_small(args.format, bits, sign) : __builtin_bit_cast(float, bits);
    });
    if (is_small) return narrow_small(args.format, total, sign);
    return total != total ? ~0u >> 1 : __builtin_bit_cast(u32, total);
}

extern "C" __global__ void __launch_bounds__(COPY_THREADS) evenbeat_reduce(ReduceArgs args) {
#pragma nounroll
    for (u64 i = blockIdx.x * COPY_THREADS + threadIdx.x; i < args.count; i += args.threads) {
        store_element(args.to + i * args.bytes, args.bytes, reduce_element(args, i * args.bytes));
    }
}

} // namespace evenbeat
