//! What the [reduction kernel](super::Builtin::Reduce) computes, to the bit.

use std::ops::{Add, Mul};

use serde::{Deserialize, Serialize};

use super::region::DeviceAddr;

/// Combines one array from each rank of a collective. Every address is aligned to an element.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reduce {
    /// How.
    pub reduction: Reduction,
    /// The elements in each array.
    pub count: u64,
    /// The number of arrays.
    pub ranks: u8,
    /// Which of them is `own`.
    pub rank: u8,
    /// That array.
    pub own: DeviceAddr,
    /// The first of the rest.
    pub others: DeviceAddr,
    /// The bytes from one of those to the next.
    pub stride: u64,
    /// For [`Operation::ScaledSum`], one element in [`FACTOR_BYTES`](Self::FACTOR_BYTES) for each rank.
    pub factors: DeviceAddr,
    /// Takes the result. It may be `own`.
    pub to: DeviceAddr,
}

impl Reduce {
    /// The distance between two ranks' factors.
    pub const FACTOR_BYTES: u64 = 8;

    /// One of no elements.
    pub fn nothing(to: DeviceAddr) -> Self {
        let reduction = Reduction { element: Element::U8, operation: Operation::Sum };
        let [own, others, factors] = [to; 3];
        Self { reduction, count: 0, ranks: 1, rank: 0, own, others, stride: 0, factors, to }
    }

    /// Where a rank's array is.
    pub fn input(&self, rank: u8) -> DeviceAddr {
        let index = rank - u8::from(rank > self.rank);
        if rank == self.rank {
            self.own
        } else {
            self.others.offset(self.stride.wrapping_mul(index.into()))
        }
    }
}

/// A way to combine elements. They are taken in the order of their ranks.
///
/// Integers wrap. Floats of under 32 bits are combined as `f32` and rounded once, and those of 8 bits
/// saturate. Each format has one NaN that results take.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reduction {
    /// Their type.
    pub element: Element,
    /// What is done with them.
    pub operation: Operation,
}

/// What a [`Reduction`] does. The kernel's source has the same order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Operation {
    /// Adds.
    Sum,
    /// Multiplies.
    Product,
    /// Takes the largest that is not a NaN.
    Max,
    /// Takes the smallest that is not a NaN.
    Min,
    /// Divides the sum of integers, towards zero. Floats are scaled first, so that they do not overflow.
    Average,
    /// Multiplies each by its rank's factor, and adds.
    ScaledSum,
}

/// The type of an element.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the names are the usual ones")]
pub enum Element {
    I8,
    U8,
    I32,
    U32,
    I64,
    U64,
    F16,
    F32,
    F64,
    Bf16,
    E4m3,
    E5m2,
    E4m3Fnuz,
    E5m2Fnuz,
}

/// A floating-point format of 8 or 16 bits. Its bit patterns are without a sign, but for `nan`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SmallFloat {
    /// The stored bits of the mantissa.
    pub mantissa_bits: u32,
    /// The exponent's bias.
    pub bias: u32,
    /// The largest finite number.
    pub largest: u32,
    /// Infinity, if there is one.
    pub infinity: Option<u32>,
    /// What a larger number is rounded to.
    pub overflow: u32,
    /// The NaN that results take.
    pub nan: u32,
}

impl Operation {
    /// Every one.
    pub const ALL: [Self; 6] =
        [Self::Sum, Self::Product, Self::Max, Self::Min, Self::Average, Self::ScaledSum];
}

impl Element {
    /// Every one. The first twelve are in the order of NCCL's numbers.
    pub const ALL: [Self; 14] = {
        use Element::*;
        [I8, U8, I32, U32, I64, U64, F16, F32, F64, Bf16, E4m3, E5m2, E4m3Fnuz, E5m2Fnuz]
    };

    /// Its size.
    pub fn bytes(self) -> u64 {
        match self {
            Self::F16 | Self::Bf16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
            _ => 1,
        }
    }

    /// Whether it is a signed integer.
    pub fn is_signed(self) -> bool {
        matches!(self, Self::I8 | Self::I32 | Self::I64)
    }

    /// Its format, if it is a float of under 32 bits.
    pub fn small_float(self) -> Option<SmallFloat> {
        let (mantissa_bits, bias, largest, infinity, nan) = match self {
            Self::F16 => (10, 15, 0x7bff, Some(0x7c00), 0x7fff),
            Self::Bf16 => (7, 127, 0x7f7f, Some(0x7f80), 0x7fff),
            Self::E4m3 => (3, 7, 0x7e, None, 0x7f),
            Self::E5m2 => (2, 15, 0x7b, Some(0x7c), 0x7f),
            Self::E4m3Fnuz => (3, 8, 0x7f, None, 0x80),
            Self::E5m2Fnuz => (2, 16, 0x7f, None, 0x80),
            _ => return None,
        };
        let overflow = infinity.filter(|_| self.bytes() == 2).unwrap_or(largest);
        Some(SmallFloat { mantissa_bits, bias, largest, infinity, overflow, nan })
    }

    /// The bits of the element at the start of some bytes.
    pub fn read(self, bytes: &[u8]) -> u64 {
        let mut word = [0; 8];
        let len = self.bytes() as usize;
        word[..len].copy_from_slice(&bytes[..len]);
        u64::from_le_bytes(word)
    }
}

impl Reduction {
    /// Combines arrays of one length. Each comes with the bits of its rank's factor.
    pub fn apply(self, inputs: &[(impl AsRef<[u8]>, u64)]) -> Vec<u8> {
        let len = inputs.first().map_or(0, |(bytes, _)| bytes.as_ref().len());
        let size = self.element.bytes() as usize;
        let combine = |at: usize| {
            let column = inputs.iter().map(|it| (self.element.read(&it.0.as_ref()[at..]), it.1));
            self.combine(column).to_le_bytes().into_iter().take(size)
        };
        (0..len).step_by(size).flat_map(combine).collect()
    }

    fn combine(self, column: impl ExactSizeIterator<Item = (u64, u64)>) -> u64 {
        let share = 1.0 / column.len() as f64;
        let sign = 1 << (8 * self.element.bytes() - 1);
        match (self.element, self.element.small_float()) {
            (_, Some(format)) => {
                let widen = |bits| format.widen(bits, sign);
                format.narrow(self.of_reals(column, widen, share as f32, f32::mul_add), sign)
            }
            (Element::F32, _) => {
                let widen = |bits| f32::from_bits(bits as u32);
                let total = self.of_reals(column, widen, share as f32, f32::mul_add);
                if total.is_nan() { sign - 1 } else { total.to_bits().into() }
            }
            (Element::F64, _) => {
                let total = self.of_reals(column, f64::from_bits, share, f64::mul_add);
                if total.is_nan() { sign - 1 } else { total.to_bits() }
            }
            _ => self.of_integers(column, sign) as u64,
        }
    }

    fn of_integers(self, column: impl ExactSizeIterator<Item = (u64, u64)>, sign: u64) -> i128 {
        let ranks = column.len() as i128;
        let least = if self.element.is_signed() { -i128::from(sign) } else { 0 };
        let wrap = |it: i128| it.wrapping_sub(least).rem_euclid(2 * i128::from(sign)) + least;
        let values = column.map(|(bits, factor)| match self.operation {
            Operation::ScaledSum => wrap(bits.wrapping_mul(factor).into()),
            _ => wrap(bits.into()),
        });
        match self.operation {
            Operation::Sum | Operation::ScaledSum => values.sum(),
            Operation::Product => values.fold(1, i128::wrapping_mul),
            Operation::Max => values.max().unwrap_or(0),
            Operation::Min => values.min().unwrap_or(0),
            Operation::Average => wrap(values.sum()) / ranks,
        }
    }

    fn of_reals<T: Copy + Default + PartialOrd + Add<Output = T> + Mul<Output = T>>(
        self,
        column: impl Iterator<Item = (u64, u64)>,
        widen: impl Fn(u64) -> T,
        share: T,
        multiply_add: fn(T, T, T) -> T,
    ) -> T {
        let step = |total: Option<T>, (bits, factor)| {
            let next = widen(bits);
            let factor = if self.operation == Operation::Average { share } else { widen(factor) };
            Some(match (self.operation, total) {
                (Operation::Average | Operation::ScaledSum, None) => next * factor,
                (Operation::Average | Operation::ScaledSum, Some(total)) => {
                    multiply_add(next, factor, total)
                }
                (_, None) => next,
                (Operation::Sum, Some(total)) => total + next,
                (Operation::Product, Some(total)) => total * next,
                (_, Some(total)) if total.partial_cmp(&total).is_none() => next,
                (Operation::Max, Some(total)) if next > total => next,
                (Operation::Min, Some(total)) if next < total => next,
                (_, Some(total)) => total,
            })
        };
        column.fold(None, step).unwrap_or_default()
    }
}

impl SmallFloat {
    fn widen(&self, bits: u64, sign: u64) -> f32 {
        let magnitude = (bits & (sign - 1)) as u32;
        let exponent = (magnitude >> self.mantissa_bits).max(1);
        let steps = magnitude - ((exponent - 1) << self.mantissa_bits);
        let value = match magnitude {
            _ if Some(magnitude) == self.infinity => f32::INFINITY,
            _ if magnitude > self.largest || bits == self.nan.into() => f32::NAN,
            _ => (f64::from(steps) * self.step(exponent)) as f32,
        };
        if bits & sign == 0 { value } else { -value }
    }

    fn narrow(&self, value: f32, sign: u64) -> u64 {
        if value.is_nan() {
            return self.nan.into();
        }
        let size = f64::from(value.abs());
        let exponent = ((size.to_bits() >> 52) as u32 + self.bias).saturating_sub(1023).max(1);
        let steps = (size / self.step(exponent.min(300))).round_ties_even() as u32;
        let magnitude = ((exponent - 1) << self.mantissa_bits).saturating_add(steps);
        let magnitude = if magnitude > self.largest { self.overflow } else { magnitude };
        let bits = u64::from(magnitude) | if value.is_sign_negative() { sign } else { 0 };
        if bits == self.nan.into() { 0 } else { bits }
    }

    /// The distance between neighbours that have this in their exponent's field.
    fn step(&self, exponent: u32) -> f64 {
        f64::from_bits(u64::from(1023 + exponent - self.bias - self.mantissa_bits) << 52)
    }
}

#[cfg(test)]
mod tests {
    use super::Element::*;
    use super::Operation::*;
    use super::*;

    #[test]
    fn known_answers() {
        let cases: [(_, _, &[u64], u64); 16] = [
            (I8, Sum, &[0x7f, 1], 0x80),
            (I8, Max, &[0xff, 1], 1),
            (U8, Max, &[0xff, 1], 0xff),
            (I32, Average, &[0xffff_fff9, 0], 0xffff_fffd),
            (U64, Product, &[u64::MAX, u64::MAX, 3], 3),
            // 2048 + 1 + 1 would stay 2048 if each sum were rounded.
            (F16, Sum, &[0x6800, 0x3c00, 0x3c00], 0x6801),
            (F16, Sum, &[0x6800, 0x3c00], 0x6800),
            (F16, Sum, &[0x7bff, 0x7bff], 0x7c00),
            (F16, Average, &[0x7bff, 0x7bff], 0x7bff),
            (F16, Average, &[3, 0], 2),
            (Bf16, Product, &[0x4040, 0xc000], 0xc0c0),
            (F32, Min, &[0x7fc0_0000, 0x4000_0000, 0xffc0_0001], 0x4000_0000),
            (E4m3, Sum, &[0x7e, 0x7e], 0x7e),
            (E4m3, Product, &[0x38, 0x44], 0x44),
            (E4m3Fnuz, Product, &[0x38, 0x44], 0x3c),
            (E5m2Fnuz, Product, &[0x81, 0x01], 0),
        ];
        for (element, operation, column, wanted) in cases {
            let size = element.bytes() as usize;
            let inputs = column.iter().map(|it| (it.to_le_bytes()[..size].to_vec(), 0));
            let found = Reduction { element, operation }.apply(&inputs.collect::<Vec<_>>());
            assert_eq!(element.read(&found), wanted, "{element:?} {operation:?} {column:x?}");
        }
    }

    #[test]
    fn every_small_float_comes_back_from_f32() {
        for (element, format) in Element::ALL.iter().filter_map(|it| Some((it, it.small_float()?)))
        {
            let sign = 1 << (8 * element.bytes() - 1);
            for bits in (0..=u64::from(format.largest)).flat_map(|it| [it, it | sign]) {
                assert_eq!(format.narrow(format.widen(bits, sign), sign), bits, "{element:?}");
            }
        }
    }
}
