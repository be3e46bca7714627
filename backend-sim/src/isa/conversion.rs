//! Conversions to and from packed small floats, most of them with a scale.
//!
//! Their operands take up to 32 registers, or a part of one, so they are no formulas of the vector
//! table.

use super::element::{Element, write_field};
use super::float::power_of_two;
use super::lanes::Lanes;
use super::vector::modifiers::Source;
use super::wave::Wave;

pub struct Conversion {
    pub from: Element,
    pub to: Element,
    /// The elements of the result.
    pub count: u32,
    /// With two, the elements come from each in turn.
    pub sources: Vec<Packed>,
    /// The number of the first element that is read of a source, and written of the result.
    pub first_read: u32,
    pub first_written: u32,
    pub dest: u16,
    /// Only its exponent counts. Narrowing divides by it, and widening multiplies.
    pub scale: Option<Source>,
}

pub enum Packed {
    /// An operand of one word, which may have modifiers.
    Word(Source),
    Registers(u16),
}

impl Conversion {
    pub fn execute(&self, wave: &mut Wave) {
        let bits = self.to.bits();
        let words = ((self.first_written + self.count) * bits).div_ceil(32) as usize;
        let mut results = wave.vectors_from(self.dest)[..words].to_vec();
        let scales = self.scale.map(|scale| word(&scale, wave));
        let mut values = [0.0; 64];
        for (index, source) in (0..self.count).zip(self.sources.iter().cycle()) {
            let read = self.first_read + index / self.sources.len() as u32;
            match source {
                Packed::Word(source) => self.from.read(&[word(source, wave)], read, &mut values),
                Packed::Registers(first) => {
                    self.from.read(wave.vectors_from(*first), read, &mut values);
                }
            }
            let converted = std::array::from_fn(|lane| {
                let scale = scales.as_ref().map(|scales| scales[lane]);
                self.convert(values[lane].into(), scale, wave.clamps_overflow())
            });
            write_field(&mut results, (self.first_written + index) * bits, bits, &converted);
        }
        for (register, values) in (self.dest..).zip(&results) {
            wave.blend(register, values, wave.exec());
        }
    }

    fn convert(&self, value: f64, scale: Option<u32>, clamps: bool) -> u32 {
        let narrows = matches!(self.to, Element::Mini(_));
        let value = match scale.map(|single| (single >> 23) as u8) {
            None => value,
            Some(u8::MAX) if narrows => f64::NAN.copysign(value),
            Some(exponent) if narrows => value / scale_factor(exponent),
            Some(exponent) => value * scale_factor(exponent),
        };
        // Only the scaled narrowing conversions take infinity for an overflow.
        let may_overflow = value.is_finite() || narrows && scale.is_some();
        if clamps && may_overflow && self.to.bits() < 32 {
            let largest = f64::from(self.to.largest());
            return self.to.narrow(value.clamp(-largest, largest));
        }
        self.to.narrow(value)
    }
}

/// The value of a scale, which is a biased exponent and nothing else.
#[inline]
pub fn scale_factor(exponent: u8) -> f64 {
    if exponent == u8::MAX { f64::NAN } else { power_of_two(i32::from(exponent) - 127) }
}

fn word(source: &Source, wave: &Wave) -> Lanes {
    let mut room = [[0; 64]; 2];
    source.gather::<64>(wave, &mut room);
    room[0]
}
