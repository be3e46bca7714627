// Counts the characters that a call of `printf` makes with glibc, as its words go by.
//
// It is plain C++, so a test compares it with `snprintf` on the host.

#ifdef __HIP__
#define EVENBEAT_FN static __attribute__((device, always_inline)) inline
#else
#define EVENBEAT_FN static inline
#endif

namespace evenbeat {

using u8 = unsigned char;
using u32 = unsigned;
using u64 = unsigned long long;

// A conversion that waits for its arguments.
struct Conversion {
    // The next of its call, or of the free cells. Zero is none.
    u32 next;
    // Each is ABSENT, STARRED or a number.
    int width, precision;
    u8 letter, bits;
    bool has_sign, is_alternate;
};
constexpr int ABSENT = -1, STARRED = -2, MOST_BYTES = 1 << 20;

enum Stage : u32 { CONTROL, TEXT, WIDTH, PRECISION, ARGUMENTS, UNCOUNTED };

// A call that has more words to come.
struct Call {
    u32 first, last;
    Stage stage;
    // The bytes so far of a string among its arguments.
    u32 string_bytes;
    u64 count;
};

union Cell {
    Conversion conversion;
    Call call;
};

constexpr u32 CELLS = 1 << 17, LIMB = 1000000000, LIMB_DIGITS = 9;

// It starts as zeros.
struct Counter {
    u32 used, free;
    // Grows with the time that is spent on digits.
    u32 work;
    // The digits of a double, lowest first. It has at most 767.
    u32 limbs[87];
    Cell cells[CELLS];
};

EVENBEAT_FN int larger(int a, int b) { return a > b ? a : b; }

EVENBEAT_FN int digits_of(u64 value, u32 base) {
    int digits = 1;
    while (base == 10 ? value /= 10 : value >>= base == 8 ? 3 : 4) ++digits;
    return digits;
}

EVENBEAT_FN int integer_length(const Conversion &it, u64 value) {
    const bool is_pointer = it.letter == 'p', is_signed = it.letter == 'd' || it.letter == 'i';
    if (is_pointer && !value) return sizeof "(nil)" - 1;
    const u32 unused = is_pointer ? 0 : 64 - it.bits;
    const bool is_negative = is_signed && (value << unused) >> 63;
    value = (is_negative ? -value : value) << unused >> unused;
    const u32 base = it.letter == 'o' ? 8 : is_signed || it.letter == 'u' ? 10 : 16;
    int digits = value || it.precision ? digits_of(value, base) : 0;
    if (it.is_alternate && base == 8 && (value || !digits)) ++digits;
    const bool has_sign = is_negative || (it.has_sign && (is_signed || is_pointer));
    const bool has_prefix = base == 16 && value && (it.is_alternate || is_pointer);
    return has_sign + 2 * has_prefix + larger(digits, it.precision);
}

// All the digits of a number, in a counter's limbs.
struct Decimal {
    const u32 *limbs;
    int digits;
    // That of the first digit.
    int exponent;
};

// Expands mantissa * 2^power.
EVENBEAT_FN Decimal expand(Counter &counter, u64 mantissa, int power) {
    u32 *const limbs = counter.limbs;
    const int zeros = mantissa ? __builtin_ctzll(mantissa) : -power;
    mantissa = mantissa ? mantissa >> zeros : 0;
    power += zeros;
    limbs[0] = mantissa % LIMB;
    limbs[1] = mantissa / LIMB;
    u32 used = limbs[1] ? 2 : 1;
    // Halving is multiplying by five and moving the point.
    for (int left = power < 0 ? -power : power; left;) {
        u32 factor = 1, carry = 0;
        for (; left && factor < LIMB / 5; --left) factor *= power < 0 ? 5 : 2;
        for (u32 at = 0; at < used; ++at) {
            const u64 product = (u64)limbs[at] * factor + carry;
            limbs[at] = product % LIMB;
            carry = product / LIMB;
        }
        if (carry) limbs[used++] = carry;
        counter.work += used;
    }
    const int digits = LIMB_DIGITS * (used - 1) + digits_of(limbs[used - 1], 10);
    return {limbs, digits, digits - 1 + (power < 0 ? power : 0)};
}

// Counted from the first.
EVENBEAT_FN u32 digit(const Decimal &number, int at) {
    const u32 from_end = number.digits - 1 - at;
    u32 limb = number.limbs[from_end / LIMB_DIGITS];
    for (u32 below = from_end % LIMB_DIGITS; below; --below) limb /= 10;
    return limb % 10;
}

struct Rounded {
    int exponent;
    // The digits up to the last that is not zero, and at least one.
    int significant;
};

// Keeps so many digits. A tie goes to the even one.
EVENBEAT_FN Rounded round_to(const Decimal &number, int kept) {
    bool is_up = false;
    if (kept >= 0 && kept < number.digits) {
        int last = number.digits - 1;
        while (last > kept && !digit(number, last)) --last;
        const u32 next = digit(number, kept);
        is_up = next > 5 || (next == 5 && (last > kept || (kept && digit(number, kept - 1) % 2)));
    }
    int significant = kept < number.digits ? larger(kept, 0) : number.digits;
    while (significant && digit(number, significant - 1) == (is_up ? 9 : 0)) --significant;
    return {number.exponent + (is_up && !significant), larger(significant, 1)};
}

// A point and so many digits.
EVENBEAT_FN int fraction(const Conversion &it, int digits) { return digits + (digits || it.is_alternate); }

// Without its sign.
EVENBEAT_FN int real_length(Counter &counter, const Conversion &it, u64 bits) {
    const int biased = bits >> 52 & 0x7ff, power = larger(biased, 1) - 1023;
    const u64 stored = bits << 12 >> 12, mantissa = stored | (u64)(biased != 0) << 52;
    const u8 style = it.letter | 32;
    if (biased == 0x7ff) return sizeof "inf" - 1;
    if (style == 'a') {
        const int exact = stored ? 13 - __builtin_ctzll(stored) / 4 : 0;
        const int exponent = mantissa ? digits_of(larger(power, -power), 10) : 1;
        return sizeof "0x1p+" - 1 + fraction(it, it.precision < 0 ? exact : it.precision) + exponent;
    }
    const Decimal number = expand(counter, mantissa, power - 52);
    int precision = it.precision < 0 ? 6 : it.precision;
    const int kept = style == 'g' ? larger(precision, 1) : precision + 1 + (style == 'f' ? number.exponent : 0);
    const Rounded rounded = round_to(number, kept);
    bool is_fixed = style == 'f';
    if (style == 'g') {
        is_fixed = rounded.exponent >= -4 && rounded.exponent < kept;
        // glibc drops the zeros where it was the rounding that made an exponent needed.
        const bool has_zeros = it.is_alternate && (is_fixed || number.exponent != kept - 1);
        const int shown = has_zeros ? kept : rounded.significant;
        precision = larger(shown - 1 - (is_fixed ? rounded.exponent : 0), 0);
    }
    if (is_fixed) return larger(rounded.exponent + 1, 1) + fraction(it, precision);
    return sizeof "1e+00" - 1 + fraction(it, precision) + (larger(rounded.exponent, -rounded.exponent) > 99);
}

// Gives zero if none is left.
EVENBEAT_FN u32 take_cell(Counter &counter) {
    const u32 cell = counter.free;
    if (cell) counter.free = counter.cells[cell].conversion.next;
    return cell ? cell : counter.used + 1 < CELLS ? ++counter.used : 0;
}

EVENBEAT_FN void free_cell(Counter &counter, u32 cell) {
    counter.cells[cell].conversion.next = counter.free;
    counter.free = cell;
}

EVENBEAT_FN void drop_first(Counter &counter, Call &call) {
    const u32 first = call.first;
    call.first = counter.cells[first].conversion.next;
    free_cell(counter, first);
}

EVENBEAT_FN void read_format(Counter &counter, Call &call, u8 byte) {
    if (call.stage == TEXT) {
        if (byte != '%') return (void)++call.count;
        const u32 cell = take_cell(counter);
        call.stage = cell ? WIDTH : UNCOUNTED;
        if (!cell) return;
        counter.cells[cell].conversion = {0, ABSENT, ABSENT, 0, 32, false, false};
        (call.first ? counter.cells[call.last].conversion.next : call.first) = cell;
        call.last = cell;
        return;
    }
    Conversion &it = counter.cells[call.last].conversion;
    int &number = call.stage == WIDTH ? it.width : it.precision;
    if (byte >= '0' && byte <= '9') {
        number = larger(number, 0) * 10 + byte - '0';
        if (number > MOST_BYTES) number = MOST_BYTES;
    } else if (byte == '*') {
        number = STARRED;
    } else if (byte == '.') {
        call.stage = PRECISION;
        it.precision = 0;
    } else if (byte == 'h') {
        it.bits = it.bits == 32 ? 16 : 8;
    } else if (byte == 'l' || byte == 'L' || byte == 'z' || byte == 'j' || byte == 't') {
        it.bits = 64;
    } else if (byte == '%' || (u32)((byte | 32) - 'a') < 26) {
        it.letter = byte;
        call.stage = TEXT;
        call.count += byte == '%';
    } else {
        it.has_sign |= byte == '+' || byte == ' ';
        it.is_alternate |= byte == '#';
    }
}

// Takes a word of the first conversion's arguments. Says whether that was its last.
EVENBEAT_FN bool read_argument(Counter &counter, Call &call, u64 word) {
    Conversion &it = counter.cells[call.first].conversion;
    if (it.width == STARRED || it.precision == STARRED) {
        const bool is_negative = (int)word < 0;
        const u32 size = is_negative ? -(u32)word : word;
        const int number = size < MOST_BYTES ? size : MOST_BYTES;
        if (it.width == STARRED) it.width = number;
        else it.precision = is_negative ? ABSENT : number;
        return false;
    }
    const u8 style = it.letter | 32;
    int length = 1;
    if (it.letter == 'n') return true;
    if (it.letter == 's') {
        u32 bytes = 0;
        while (bytes < 8 && (u8)(word >> 8 * bytes)) ++bytes;
        call.string_bytes += bytes;
        if (bytes == 8) return false;
        length = it.precision >= 0 && (u32)it.precision < call.string_bytes ? it.precision : call.string_bytes;
        call.string_bytes = 0;
    } else if (style == 'a' || (style >= 'e' && style <= 'g')) {
        length = (word >> 63 || it.has_sign) + real_length(counter, it, word);
    } else if (it.letter != 'c') {
        length = integer_length(it, word);
    }
    call.count += larger(length, it.width);
    return true;
}

// Gives the cell of a new call, or zero if there is no room.
EVENBEAT_FN u32 begin_call(Counter &counter) {
    const u32 cell = take_cell(counter);
    if (cell) counter.cells[cell].call = {0, 0, CONTROL, 0, 0};
    return cell;
}

// A call has a word that names its stream, its format and then its arguments. Each fills whole words.
EVENBEAT_FN void read_word(Counter &counter, u32 cell, u64 word) {
    Call &call = counter.cells[cell].call;
    if (call.stage == CONTROL) {
        call.stage = TEXT;
    } else if (call.stage == ARGUMENTS) {
        while (call.first && counter.cells[call.first].conversion.letter == '%') drop_first(counter, call);
        if (call.first && read_argument(counter, call, word)) drop_first(counter, call);
    } else {
        for (u32 at = 0; at < 8 && call.stage < ARGUMENTS; ++at, word >>= 8) {
            if ((u8)word) read_format(counter, call, word);
            else call.stage = ARGUMENTS;
        }
    }
}

// What the call returns.
EVENBEAT_FN int end_call(Counter &counter, u32 cell) {
    Call &call = counter.cells[cell].call;
    const int count = call.stage == UNCOUNTED || call.count >> 31 ? -1 : call.count;
    while (call.first) drop_first(counter, call);
    free_cell(counter, cell);
    return count;
}

}  // namespace evenbeat
