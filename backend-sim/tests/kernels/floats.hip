// Floating-point operations whose results IEEE 754 fixes to the bit.
#include "case.h"

#define E(name) __builtin_elementwise_##name

// The CPU would round a half's fused multiply-add twice.
template <class T> INLINE T fused(T a, T b, T c) { return E(fma)(a, b, c); }
INLINE f16 fused(f16 a, f16 b, f16 c) { return EITHER(E(fma)(a, b, c), f16(f64(a) * b + c)); }

// C leaves the sign of a zero open here, and what a signalling NaN does.
template <class T> INLINE T least(T a, T b) { return E(min)(a + T(0), b + T(0)); }
template <class T> INLINE T most(T a, T b) { return E(max)(a + T(0), b + T(0)); }

template <class To, class T> INLINE To whole(T value) {
    f64 top = f64(1ul << (8 * sizeof(To) - 1)) * (To(-1) < 0 ? 1 : 2);
    return value < top && value > (To(-1) < 0 ? -top : -1) ? To(value) : 0;
}

#define FORMAT(T)                                                                                 \
    VECTOR(add_##T, T, return mix(T(a + b), T(a - c), T(T(4) - b), T(E(abs)(a) - E(abs)(c))))     \
    VECTOR(multiply_##T, T, return mix(T(a * b), T(-a * c), T(b * T(0.5)), T(c * T(3.25))))       \
    BOTH(fuse_##T, T, return mix(fused(a, b, c), fused(a, T(2.5), c), fused(T(-b), c, T(7))))     \
    VECTOR(divide_##T, T, return T(a / b))                                                        \
    VECTOR(invert_##T, T, return mix(T(T(1) / a), T(b / T(3))))                                   \
    VECTOR(root_##T, T, return E(sqrt)(a))                                                        \
    VECTOR(round_##T, T,                                                                          \
           return mix(E(floor)(a), E(ceil)(b), E(trunc)(c), E(rint)(a), E(round)(b)))             \
    VECTOR(limit_##T, T, return mix(least(a, b), most(b, c), least(least(a, c), T(b * b)),        \
                                    least(most(T(a * c), T(0)), T(1)),                            \
                                    least(most(b, T(2)), T(4)), E(copysign)(a, b)))               \
    BOTH(compare_##T, T, return mix(a < b, a <= c, a > c, a >= b, a == b, a != c, !(b < c),       \
                                    !(b >= a), __builtin_isunordered(a, c),                       \
                                    __builtin_islessgreater(b, c), a < c ? -b : c))               \
    VECTOR(classify_##T, T,                                                                       \
           return mix(__builtin_isfpclass(a, 0x155), __builtin_isfpclass(a, 0xcc),                \
                      __builtin_isfpclass(a, 0x30f), __builtin_isfpclass(a, 0x3c)))               \
    VECTOR(convert_##T, T, return mix(f16(a), f32(b), f64(c)))                                    \
    VECTOR(to_integer_##T, T, return mix(whole<i16>(a), whole<u16>(b), whole<i32>(c),             \
                                         whole<u32>(a), whole<i64>(b), whole<u64>(c)))            \
    BOTH(from_integer_##T, u64, return mix(T(u8(a >> 8)), T(u8(a >> 24)), T(i16(b)), T(u16(c)),   \
                                           T(i32(a)), T(u32(b)), T(i64(c)), T(a)))

FORMAT(f16)
FORMAT(f32)
FORMAT(f64)

using f16x2 = vec<f16, 2>;
using f32x2 = vec<f32, 2>;
#define PAIRS(T)                                                                             \
    VECTOR(pairs_##T, T, return mix(a + b, a * c, a - b.yx, -a.yy * c, b + 1, a * T{2, 9},   \
                                    T{a.y, c.x}, least(a, b), most(b, c)))                   \
    VECTOR(fuse_pairs_##T, T,                                                                \
           return EITHER(E(fma)(a, b.yx, -c), (T{fused(a.x, b.y, -c.x), fused(a.y, b.x, -c.y)})))
PAIRS(f16x2)
PAIRS(f32x2)

VECTOR(mixed_precision, f16x2, f32 wide = as<f32>(raw(c));
       return mix(fused(f32(a.x), f32(b.y), wide), f16(fused(-f32(a.y), wide, f32(b.x))),
                  f16x2{c.x, f16(fused(E(abs)(f32(a.x)), f32(b.x), f32(c.y)))}))
VECTOR(scale_f32, f32, int by; f32 mantissa = __builtin_frexpf(a, &by);
       return mix(mantissa, __builtin_isfinite(a) ? by : 0, __builtin_ldexpf(b, i16(raw(c)) / 128)))
VECTOR(scale_f64, f64, int by; f64 mantissa = __builtin_frexp(a, &by);
       return mix(mantissa, __builtin_isfinite(a) ? by : 0, __builtin_ldexp(b, i16(raw(c)) / 16)))
// Quotients that are denormal, which the last step of a division must round only once.
VECTOR(tiny_quotient_f32, u32,
       return as<f32>(a & 0x03ffffff) / as<f32>(b & 0x03ffffff | 0x40000000))
VECTOR(tiny_quotient_f64, u64, return as<f64>(a >> 9) / as<f64>(b >> 9 | 1ul << 62))
VECTOR(median, f32, if (a != a || b != b || c != c) return 0.f;
       return EITHER(__builtin_amdgcn_fmed3f(a, b, c),
                     most(least(a, b), least(most(a, b), c))) + 0.f)
VECTOR(fraction, f32, f32 below_one = 0x1.fffffep-1f; f32 rest = a - E(floor)(a);
       return EITHER(__builtin_amdgcn_fractf(a), rest > below_one ? below_one : rest))

INLINE f16 toward_zero(f32 value) {
    f16 nearest = f16(value);
    return as<f16>(raw(nearest) - (E(abs)(f32(nearest)) > E(abs)(value)));
}
VECTOR(pack_toward_zero, f32,
       return EITHER(as<f16x2>(raw(__builtin_amdgcn_cvt_pkrtz(a, b))),
                     (f16x2{toward_zero(a), toward_zero(b)})))

// Small whole numbers, whose sum is exact in any order.
INLINE f16x2 small(u32 bits) { return {f16(i8(bits)), f16(i8(bits >> 8))}; }
VECTOR(dot_halves, u32, f16x2 x = small(a), y = small(b).yx; f32 z = i16(c);
       return EITHER(__builtin_amdgcn_fdot2(x, -y, z, false),
                     z - f32(x.x) * y.x - f32(x.y) * y.y) + 0.f)
