//! The formats of an image's elements.

use crate::isa::float::{Float, Half};

/// An element of one, two or four equal channels.
#[derive(Clone, Copy)]
pub struct Format {
    channel_bytes: usize,
    channels: usize,
    number: Number,
}

#[derive(Clone, Copy, PartialEq)]
enum Number {
    UnsignedFraction,
    SignedFraction,
    Unsigned,
    Signed,
    Float,
    Srgb,
}

/// The bytes of a channel, the channels, gfx9's number for that, and the first of RDNA's.
const SHAPES: [(usize, usize, u32, u32); 9] = [
    (1, 1, 1, 1),
    (2, 1, 2, 7),
    (1, 2, 3, 14),
    (4, 1, 4, 20),
    (2, 2, 5, 23),
    (1, 4, 10, 42),
    (4, 2, 11, 48),
    (2, 4, 12, 51),
    (4, 4, 14, 61),
];

impl Format {
    /// From gfx9's two fields.
    pub fn of_gfx9(data: u32, number: u32) -> Option<Self> {
        let &(channel_bytes, channels, ..) = SHAPES.iter().find(|it| it.2 == data)?;
        let number = match (number, channel_bytes) {
            (0, 1 | 2) => Number::UnsignedFraction,
            (1, 1 | 2) => Number::SignedFraction,
            (4, _) => Number::Unsigned,
            (5, _) => Number::Signed,
            (7, 2 | 4) => Number::Float,
            (9, 1) => Number::Srgb,
            _ => return None,
        };
        Some(Self { channel_bytes, channels, number })
    }

    /// From RDNA's one.
    pub fn of_rdna(code: u32) -> Option<Self> {
        if code == 66 {
            return Self::of_gfx9(10, 9);
        }
        let &(bytes, _, data, first) = SHAPES.iter().rfind(|it| it.3 <= code)?;
        let numbers: &[u32] = if bytes == 4 { &[4, 5, 7] } else { &[0, 1, 2, 3, 4, 5, 7] };
        Self::of_gfx9(data, *numbers.get((code - first) as usize)?)
    }

    pub fn bytes(self) -> usize {
        self.channel_bytes * self.channels
    }

    pub fn is_integer(self) -> bool {
        matches!(self.number, Number::Unsigned | Number::Signed)
    }

    /// What registers get for an element.
    pub fn widen(self, bytes: &[u8]) -> [u32; 4] {
        let spare = 32 - 8 * self.channel_bytes as u32;
        let most = (u32::MAX >> spare) as f32;
        let mut words = [0; 4];
        for (at, channel) in bytes.chunks(self.channel_bytes).enumerate() {
            let raw = channel.iter().rev().fold(0, |raw, &byte| raw << 8 | u32::from(byte));
            let signed = (raw << spare) as i32 >> spare;
            words[at] = match self.number {
                Number::Float if spare > 0 => Half(raw as u16).single().to_bits(),
                Number::Unsigned | Number::Float => raw,
                Number::Signed => signed as u32,
                Number::Srgb if at < 3 => from_srgb(raw as f32 / most).to_bits(),
                Number::UnsignedFraction | Number::Srgb => (raw as f32 / most).to_bits(),
                Number::SignedFraction => {
                    (signed as f32 / (most / 2.0).floor()).max(-1.0).to_bits()
                }
            };
        }
        words
    }

    /// The element for these registers, with integers clamped to their range. `None` for sRGB.
    pub fn narrow(self, words: [u32; 4]) -> Option<Vec<u8>> {
        let most = u32::MAX >> (32 - 8 * self.channel_bytes);
        let most_signed = (most / 2) as i32;
        let mut bytes = Vec::new();
        for &word in &words[..self.channels] {
            let value = f32::from_bits(word);
            let scaled = |least, by: u32| (value.clamp(least, 1.0) * by as f32).round_ties_even();
            let raw = match self.number {
                Number::Float if self.channel_bytes == 2 => Half::narrow(value.into()).0.into(),
                Number::Float => word,
                Number::Unsigned => word.min(most),
                Number::Signed => (word as i32).clamp(-most_signed - 1, most_signed) as u32,
                Number::UnsignedFraction => scaled(0.0, most) as u32,
                Number::SignedFraction => scaled(-1.0, most / 2) as i32 as u32,
                Number::Srgb => return None,
            };
            bytes.extend(&raw.to_le_bytes()[..self.channel_bytes]);
        }
        Some(bytes)
    }
}

fn from_srgb(value: f32) -> f32 {
    if value <= 0.04045 { value / 12.92 } else { ((value + 0.055) / 1.055).powf(2.4) }
}
