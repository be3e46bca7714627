//! Floating-point formats, and the operations on them that Rust lacks.
//!
//! Where the hardware may be off by one unit in the last place, these round correctly.

/// An IEEE 754 binary format. A double holds every value of each, so operations go through it.
pub trait Float: Copy {
    const MANTISSA_BITS: u32;
    const BIAS: i32;

    fn to_raw(self) -> u64;
    fn from_raw(bits: u64) -> Self;
    fn wide(self) -> f64;
    /// Rounds to nearest, ties to even.
    fn narrow(value: f64) -> Self;

    /// The exponent's field, bias included.
    #[inline]
    fn exponent(self) -> i32 {
        (self.to_raw() >> Self::MANTISSA_BITS) as i32 & (2 * Self::BIAS + 1)
    }

    #[inline]
    fn signalling(self) -> bool {
        self.wide().is_nan() & (self.to_raw() >> (Self::MANTISSA_BITS - 1) & 1 == 0)
    }

    #[inline]
    fn quiet(self) -> Self {
        Self::from_raw(self.to_raw() | 1 << (Self::MANTISSA_BITS - 1))
    }

    #[inline]
    fn map(self, f: impl Fn(f64) -> f64) -> Self {
        Self::narrow(f(self.wide()))
    }
}

/// The bits of a 16-bit float.
#[derive(Clone, Copy)]
pub struct Half(pub u16);

impl Half {
    const INFINITY: u16 = 0x7c00;

    /// Unlike the `half` crate's conversion, a loop of these is vectorised.
    #[inline(always)]
    pub fn single(self) -> f32 {
        let bits = u32::from(self.0 & 0x7fff);
        let magnitude = match bits {
            ..0x400 => (bits as i32 as f32 * power_of_two(-24) as f32).to_bits(),
            0x7c00.. => bits << 13 | f32::INFINITY.to_bits(),
            _ => (bits << 13).wrapping_add(((f32::BIAS - Self::BIAS) as u32) << 23),
        };
        f32::from_bits(magnitude | u32::from(self.0 & 0x8000) << 16)
    }

    pub fn toward_zero(value: f32) -> Self {
        let nearest = Self::narrow(value.into());
        Self(nearest.0 - u16::from(nearest.wide().abs() > f64::from(value).abs()))
    }
}

impl Float for Half {
    const MANTISSA_BITS: u32 = 10;
    const BIAS: i32 = 15;

    #[inline]
    fn to_raw(self) -> u64 {
        self.0.into()
    }

    #[inline]
    fn from_raw(bits: u64) -> Self {
        Self(bits as u16)
    }

    #[inline(always)]
    fn wide(self) -> f64 {
        self.single().into()
    }

    /// Like [`single`](Self::single), it has no branch.
    #[inline(always)]
    fn narrow(value: f64) -> Self {
        let bits = value.abs().to_bits();
        // Adding this leaves a denormal's bits, rounded, at the bottom of the sum.
        let offset = power_of_two(52 - 24);
        let denormal = (value.abs() + offset).to_bits().wrapping_sub(offset.to_bits());
        let rounded = bits.wrapping_add((1 << 41) - 1).wrapping_add(bits >> 42 & 1) >> 42;
        let normal = rounded.wrapping_sub(((f64::BIAS - Self::BIAS) as u64) << 10);
        let magnitude = match value.abs() {
            nan if nan.is_nan() => 0x7e00 | bits >> 42 & 0x3ff,
            large if large >= power_of_two(Self::BIAS + 1) => Self::INFINITY.into(),
            small if small < power_of_two(1 - Self::BIAS) => denormal,
            _ => normal,
        };
        Self(magnitude as u16 | u16::from(value.is_sign_negative()) << 15)
    }
}

macro_rules! native_float {
    ($float:ty) => {
        impl Float for $float {
            const MANTISSA_BITS: u32 = <$float>::MANTISSA_DIGITS - 1;
            const BIAS: i32 = <$float>::MAX_EXP - 1;

            #[inline]
            fn to_raw(self) -> u64 {
                self.to_bits().into()
            }

            #[inline]
            fn from_raw(bits: u64) -> Self {
                Self::from_bits(bits as _)
            }

            #[inline]
            fn wide(self) -> f64 {
                self.into()
            }

            #[inline]
            fn narrow(value: f64) -> Self {
                value as _
            }
        }
    };
}
native_float!(f32);
native_float!(f64);

/// The value of the unsigned, finite `bits` of a format smaller than a double.
pub const fn small_value(bits: u32, mantissa_bits: u32, bias: i32) -> f64 {
    let steps = (bits >> mantissa_bits).saturating_sub(1);
    let significand = bits - (steps << mantissa_bits);
    significand as f64 * power_of_two(steps as i32 + 1 - bias - mantissa_bits as i32)
}

/// The inverse, rounded to nearest. What is too large gives bits beyond the format's.
pub fn small_bits(magnitude: f64, mantissa_bits: u32, bias: i32) -> u32 {
    if magnitude.is_nan() || magnitude >= power_of_two(2 * bias + 2) {
        return u32::MAX;
    }
    let exponent = (magnitude.exponent() - f64::BIAS).max(1 - bias);
    let significand = (magnitude * power_of_two(mantissa_bits as i32 - exponent)).round_ties_even();
    (((exponent + bias - 1) as u32) << mantissa_bits) + significand as u32
}

#[inline]
pub const fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + f64::BIAS) as u64) << 52)
}

#[inline]
pub fn flush(value: f32) -> f32 {
    if value.exponent() == 0 { 0f32.copysign(value) } else { value }
}

#[inline]
pub fn min<F: Float>(a: F, b: F) -> F {
    choose(a, b, (a.wide() < b.wide()) | (a.wide() == b.wide()) & a.wide().is_sign_negative())
}

#[inline]
pub fn max<F: Float>(a: F, b: F) -> F {
    choose(a, b, (a.wide() > b.wide()) | (a.wide() == b.wide()) & b.wide().is_sign_negative())
}

/// IEEE 754's `minimum`, in which any NaN wins.
pub fn minimum<F: Float>(a: F, b: F) -> F {
    either_nan(a, b).unwrap_or(min(a, b))
}

pub fn maximum<F: Float>(a: F, b: F) -> F {
    either_nan(a, b).unwrap_or(max(a, b))
}

fn either_nan<F: Float>(a: F, b: F) -> Option<F> {
    [a, b].into_iter().find(|value| value.wide().is_nan()).map(F::quiet)
}

/// A quiet NaN loses to a number, and a signalling one wins.
#[inline]
fn choose<F: Float>(a: F, b: F, first: bool) -> F {
    match (a.signalling(), b.signalling()) {
        (true, _) => a.quiet(),
        (_, true) => b.quiet(),
        _ if first | b.wide().is_nan() => a,
        _ => b,
    }
}

pub fn median<F: Float>(a: F, b: F, c: F) -> F {
    if [a, b, c].iter().any(|value| value.wide().is_nan()) {
        return min(min(a, b), c);
    }
    max(min(a, b), min(max(a, b), c))
}

/// Never rounds up to one.
pub fn fraction<F: Float>(value: F) -> F {
    let fraction = value.map(|x| x - x.floor());
    if fraction.wide() == 1.0 { F::from_raw(fraction.to_raw() - 1) } else { fraction }
}

/// An angle in turns, as radians between -π and π.
pub fn radians(turns: f64) -> f64 {
    let reduced = if turns.abs() < 0.5 { turns } else { turns - turns.round_ties_even() };
    reduced * std::f64::consts::TAU
}

/// Which bit of `v_cmp_class`'s mask a value answers to.
pub fn class<F: Float>(value: F) -> u32 {
    let wide = value.wide();
    let rank = match value.exponent() {
        _ if wide.is_nan() => return u32::from(!value.signalling()),
        _ if wide.is_infinite() => 3,
        0 => u32::from(wide != 0.0),
        _ => 2,
    };
    if wide.is_sign_negative() { 5 - rank } else { 6 + rank }
}

/// The power of two by which a division's operands are moved away from the ends of the range.
fn division_shift<F: Float>() -> i32 {
    if F::MANTISSA_BITS == f64::MANTISSA_BITS { 128 } else { 64 }
}

/// `v_div_scale`: scales `value`, which is one of the other two. The flag says that only one of
/// them is scaled, so that [`div_fmas`] must scale the quotient back.
pub fn div_scale<F: Float>(value: F, divisor: F, dividend: F) -> (F, bool) {
    let scaled = |sign: i32| value.map(|x| libm::scalbn(x, sign * division_shift::<F>()));
    let only = |which: F, sign| (scaled(if value.wide() == which.wide() { sign } else { 0 }), true);
    let tiny = |x: f64| x.abs() < power_of_two(1 - F::BIAS);
    let over = dividend.wide();
    let under = divisor.wide();
    match (tiny(1.0 / under), tiny(over / under)) {
        _ if over == 0.0 || under == 0.0 => (F::narrow(f64::NAN), false),
        _ if dividend.exponent() - divisor.exponent() >= (F::BIAS + 1) / 4 * 3 => only(divisor, 1),
        _ if tiny(under) => (scaled(1), false),
        (true, true) => only(divisor, -1),
        (true, false) => (scaled(-1), false),
        (false, true) => only(dividend, 1),
        _ if dividend.exponent() <= F::MANTISSA_BITS as i32 + 1 => (scaled(1), false),
        _ => (value, false),
    }
}

/// `v_div_fmas`: `a * b + c`, scaled back if need be, and rounded once.
#[inline]
pub fn div_fmas<F: Float>(a: F, b: F, c: F, rescale: bool) -> F {
    let a = a.wide();
    let b = b.wide();
    let c = c.wide();
    let shift = i32::from(rescale) * if c.abs() >= 1.0 { 1 } else { -1 } * division_shift::<F>();
    let round = |sum: f64| F::narrow(sum * power_of_two(shift));
    let sum = a.mul_add(b, c);
    let lost = a.mul_add(b, c - sum);
    let rounded = round(sum);
    // If the first rounding landed on a tie of the second, what it lost settles the tie.
    let error = sum - rounded.wide() * power_of_two(-shift);
    let other = round(sum + error);
    let tie = error != 0.0 && other.wide() * power_of_two(-shift) - sum == error;
    if tie && lost != 0.0 && (lost > 0.0) == (error > 0.0) { other } else { rounded }
}

/// `v_div_fixup`: gives a quotient its sign, and deals with what the refinement cannot.
pub fn div_fixup<F: Float>(quotient: F, divisor: F, dividend: F) -> F {
    let over = dividend.wide();
    let under = divisor.wide();
    if [over, under].iter().any(|x| *x == 0.0 || !x.is_finite()) {
        return F::narrow(over / under);
    }
    let magnitude = match dividend.exponent() - divisor.exponent() {
        gap if gap < -(F::BIAS + F::MANTISSA_BITS as i32) => 0.0,
        _ if quotient.wide().is_nan() => f64::INFINITY,
        _ => quotient.wide(),
    };
    F::narrow(magnitude.copysign(over.signum() * under.signum()))
}

/// `v_trig_preop_f64`: one 53-bit segment of 2/π, from where it starts to matter for an angle.
pub fn trig_preop(angle: f64, segment: u32) -> f64 {
    let shift = (segment % 32 * 53) as i32 + (angle.exponent() - 1077).max(0);
    let word = |index: i32| u128::from(*TWO_OVER_PI.get(index as usize).unwrap_or(&0));
    let window = (word(shift / 64) << 64 | word(shift / 64 + 1)) << (shift % 64);
    let boost = if angle.exponent() >= 1968 { 128 } else { 0 };
    libm::scalbn((window >> (128 - 53)) as f64, boost - 53 - shift)
}

#[rustfmt::skip]
const TWO_OVER_PI: [u64; 19] = [
    0xa2f9836e4e441529, 0xfc2757d1f534ddc0, 0xdb6295993c439041, 0xfe5163abdebbc561,
    0xb7246e3a424dd2e0, 0x06492eea09d1921c, 0xfe1deb1cb129a73e, 0xe88235f52ebb4484,
    0xe99c7026b45f7e41, 0x3991d639835339f4, 0x9c845f8bbdf9283b, 0x1ff897ffde05980f,
    0xef2f118b5a0a6d1f, 0x6d367ecf27cb09b7, 0x4f463f669e5fea2d, 0x7527bac7ebe5f17b,
    0x3d0739f78a5292ea, 0x6bfb5fb11f8d5d08, 0x56033046fc7b6bab,
];
