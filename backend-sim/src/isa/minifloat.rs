//! The floating-point formats of eight bits or fewer.

use super::float::{small_bits, small_value};
use crate::Arch;

/// gfx942's own 8-bit formats.
pub static E4M3_FNUZ: Minifloat = Minifloat::new(8, 3, 8, Specials::NegativeZeroIsNan);
pub static E5M2_FNUZ: Minifloat = Minifloat::new(8, 2, 16, Specials::NegativeZeroIsNan);
/// Those of the Open Compute Project, which gfx950 has instead.
pub static E4M3: Minifloat = Minifloat::new(8, 3, 7, Specials::LargestIsNan);
pub static E5M2: Minifloat = Minifloat::new(8, 2, 15, Specials::Ieee);
pub static E2M3: Minifloat = Minifloat::new(6, 3, 1, Specials::None);
pub static E3M2: Minifloat = Minifloat::new(6, 2, 3, Specials::None);
pub static E2M1: Minifloat = Minifloat::new(4, 1, 1, Specials::None);

pub struct Minifloat {
    pub bits: u32,
    mantissa_bits: u32,
    bias: i32,
    specials: Specials,
    /// The bits of the largest finite value.
    top: u32,
    values: [f32; 256],
}

/// Which bit patterns are not numbers.
#[derive(Clone, Copy)]
enum Specials {
    Ieee,
    LargestIsNan,
    NegativeZeroIsNan,
    None,
}

impl Minifloat {
    /// The format that a mnemonic calls `fp8`, `bf8`, `fp6`, `bf6` or `fp4`.
    pub fn named(arch: Arch, name: &str) -> Option<&'static Self> {
        Some(match (name, arch) {
            ("fp8", Arch::Gfx942) => &E4M3_FNUZ,
            ("bf8", Arch::Gfx942) => &E5M2_FNUZ,
            ("fp8", _) => &E4M3,
            ("bf8", _) => &E5M2,
            ("fp6", _) => &E2M3,
            ("bf6", _) => &E3M2,
            ("fp4", _) => &E2M1,
            _ => return None,
        })
    }

    #[inline(always)]
    pub fn widen(&self, bits: u8) -> f32 {
        self.values[usize::from(bits)]
    }

    pub fn largest(&self) -> f32 {
        self.widen(self.top as u8)
    }

    /// Rounds to nearest, ties to even. What is too large becomes infinity, or failing that NaN, or
    /// failing that the largest number.
    pub fn narrow(&self, value: f64) -> u32 {
        let sign = u32::from(value.is_sign_negative()) << (self.bits - 1);
        let magnitude = small_bits(value.abs(), self.mantissa_bits, self.bias);
        match self.specials {
            Specials::NegativeZeroIsNan if magnitude == 0 => 0,
            _ if magnitude <= self.top => sign | magnitude,
            Specials::NegativeZeroIsNan => 0x80,
            Specials::None => sign | self.top,
            Specials::Ieee if value.is_nan() => 0xfe,
            Specials::LargestIsNan if value.is_nan() => 0xff,
            Specials::Ieee | Specials::LargestIsNan => sign | (self.top + 1),
        }
    }

    const fn new(bits: u32, mantissa_bits: u32, bias: i32, specials: Specials) -> Self {
        let sign = 1 << (bits - 1);
        let top = match specials {
            Specials::Ieee => sign - 1 - (1 << mantissa_bits),
            Specials::LargestIsNan => sign - 2,
            Specials::NegativeZeroIsNan | Specials::None => sign - 1,
        };
        let mut values = [0.0; 256];
        let mut magnitude = 0;
        while magnitude < sign {
            let value = match specials {
                _ if magnitude <= top => small_value(magnitude, mantissa_bits, bias) as f32,
                Specials::Ieee if magnitude == top + 1 => f32::INFINITY,
                _ => f32::NAN,
            };
            values[magnitude as usize] = value;
            values[(sign | magnitude) as usize] = -value;
            magnitude += 1;
        }
        if matches!(specials, Specials::NegativeZeroIsNan) {
            values[sign as usize] = f32::NAN;
        }
        Self { bits, mantissa_bits, bias, specials, top, values }
    }
}
