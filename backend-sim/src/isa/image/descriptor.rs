//! The descriptors of images, of buffers with a format, and of samplers.

use std::ops::Range;

use super::texel::Format;
use super::unsupported;
use crate::isa::access::Buffer;
use crate::isa::wave::Wave;
use crate::{Arch, Fault};

/// Elements in linear memory, with one level of detail.
pub struct Image {
    base: u64,
    pub format: Format,
    /// For each result: zero, one, or four more than the number of its channel.
    selectors: [u32; 4],
    /// Its third axis counts layers, if it has those.
    pub size: [u32; 3],
    /// The bytes from one element to the next along each axis.
    steps: [u64; 3],
    /// The axes that a filter spans.
    pub axes: usize,
    pub has_layers: bool,
}

pub struct Sampler {
    /// For each axis: 0 to wrap, 1 to mirror, 2 to clamp, and 6 for a border.
    modes: [u32; 3],
    pub counts_elements: bool,
    pub is_linear: bool,
}

/// The registers of a descriptor.
struct Words<'a>(&'a Wave, u8);

impl Words<'_> {
    /// A field may run on into the next word.
    fn field(&self, word: u8, bits: Range<u32>) -> u32 {
        (self.0.pair(self.1 + word) >> bits.start & ((1 << bits.len()) - 1)) as u32
    }

    fn selectors(&self) -> [u32; 4] {
        [0, 3, 6, 9].map(|at| self.field(3, at..at + 3))
    }
}

impl Image {
    pub fn read(arch: Arch, wave: &Wave, register: u8) -> Result<Self, Fault> {
        let w = Words(wave, register);
        let (axes, has_layers) = match w.field(3, 28..32) {
            kind @ 8..=10 => (kind as usize - 7, false),
            kind @ (12 | 13) => (kind as usize - 11, true),
            _ => return Err(unsupported("an image of this type")),
        };
        let is_flat = axes < 3 && !has_layers;
        let (format, width, height, pitch, levels) = match arch {
            Arch::Gfx1100 => {
                let pitch = if is_flat { w.field(4, 0..14) } else { 0 };
                let format = Format::of_rdna(w.field(1, 20..28));
                (format, w.field(1, 30..44), w.field(2, 14..28), pitch, w.field(3, 12..20))
            }
            Arch::Gfx1201 => {
                let pitch = if is_flat { w.field(4, 0..16) } else { 0 };
                let format = Format::of_rdna(w.field(1, 17..25));
                (format, w.field(1, 30..46), w.field(2, 14..30), pitch, w.field(3, 15..20))
            }
            _ => {
                let format = Format::of_gfx9(w.field(1, 20..26), w.field(1, 26..30));
                let pitch = w.field(4, 13..29);
                (format, w.field(2, 0..14), w.field(2, 14..28), pitch, w.field(3, 12..20))
            }
        };
        let format = format.ok_or_else(|| unsupported("an image of this format"))?;
        if levels != 0 || w.field(3, 20..25) != 0 {
            return Err(unsupported("an image with tiles or levels of detail"));
        }
        let element = format.bytes() as u64;
        let row = u64::from(pitch.max(width) + 1) * element;
        let row = row.next_multiple_of(if arch == Arch::Gfx1201 { 128 } else { 256 });
        let size = [width, height, if is_flat { 0 } else { w.field(4, 0..13) }].map(|it| it + 1);
        Ok(Self {
            base: (wave.pair(register) & ((1 << 40) - 1)) << 8,
            format,
            selectors: w.selectors(),
            size,
            steps: [element, row, row.next_multiple_of(256) * u64::from(size[1])],
            axes,
            has_layers,
        })
    }

    /// A buffer as one row, each of whose elements lies so far into a record.
    pub fn of_buffer(arch: Arch, wave: &Wave, register: u8, skip: u64) -> Result<Self, Fault> {
        let w = Words(wave, register);
        let format = if arch.is_rdna() {
            Format::of_rdna(w.field(3, 12..18))
        } else {
            Format::of_gfx9(w.field(3, 15..19), w.field(3, 12..15))
        };
        let Buffer { base, stride, records, by_thread } = Buffer::read(wave, register);
        let format = format.filter(|it| it.bytes() <= stride as usize && !by_thread);
        Ok(Self {
            base: base + skip,
            format: format.ok_or_else(|| unsupported("a buffer of this format"))?,
            selectors: w.selectors(),
            size: [records, 1, 1],
            steps: [stride.into(), 0, 0],
            axes: 1,
            has_layers: false,
        })
    }

    /// `None` outside it.
    pub fn address(&self, at: [u32; 3]) -> Option<u64> {
        let offset = |axis: usize| u64::from(at[axis]) * self.steps[axis];
        let is_inside = at.iter().zip(self.size).all(|(&at, side)| at < side);
        is_inside.then(|| self.base + offset(0) + offset(1) + offset(2))
    }

    /// The four results for an element's channels.
    pub fn select(&self, channels: [u32; 4]) -> [u32; 4] {
        let one = if self.format.is_integer() { 1 } else { 1f32.to_bits() };
        self.selectors.map(|it| if it < 4 { it % 2 * one } else { channels[it as usize - 4] })
    }
}

impl Sampler {
    pub fn read(wave: &Wave, register: u8) -> Result<Self, Fault> {
        let w = Words(wave, register);
        let modes = [0, 3, 6].map(|at| w.field(0, at..at + 3));
        let filter = w.field(2, 20..22);
        let is_plain = modes.iter().all(|mode| matches!(mode, 0..=2 | 6))
            && filter <= 1
            && filter == w.field(2, 22..24)
            // Neither anisotropy, nor a comparison, nor a border of any colour.
            && w.field(0, 9..15) | w.field(3, 30..32) == 0;
        if !is_plain {
            return Err(unsupported("a sampler of this kind"));
        }
        Ok(Self { modes, counts_elements: w.field(0, 15..16) == 1, is_linear: filter == 1 })
    }

    /// The element that stands for one on an axis of this length. The border is outside any image.
    pub fn fold(&self, axis: usize, at: i64, side: u32) -> u32 {
        let side = i64::from(side);
        let folded = match self.modes[axis] {
            0 => at.rem_euclid(side),
            1 => at.rem_euclid(2 * side).min((-1 - at).rem_euclid(2 * side)),
            2 => at.clamp(0, side - 1),
            _ => at,
        };
        folded.try_into().unwrap_or(u32::MAX)
    }
}
