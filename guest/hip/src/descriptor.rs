//! The words by which an AMD GPU knows an image and a sampler. They are those that ROCr writes for an
//! image in linear memory.

use evenbeat_core::device::{AmdArchitecture, DeviceInfo, Format, Geometry, Region, Sampler};
use evenbeat_guest_common::entry::refuse;
use evenbeat_guest_common::ffi::require;
use evenbeat_guest_common::status::{Error, Result};

/// The GPUs with texture units, by the layout of their descriptors.
#[derive(Clone, Copy, PartialEq)]
pub enum Layout {
    Gfx9,
    Gfx11,
    Gfx12,
}

/// An element as a kernel reads it.
#[derive(Clone, Copy)]
pub struct Texel {
    channel_bytes: u32,
    channels: u32,
    number: Number,
}

/// With gfx9's numbers.
#[derive(Clone, Copy, PartialEq)]
enum Number {
    UnsignedFraction = 0,
    SignedFraction = 1,
    Unsigned = 4,
    Signed = 5,
    Float = 7,
    Srgb = 9,
}

const WRAP: u32 = 0;
const MIRROR: u32 = 1;
const CLAMP: u32 = 2;
const BORDER: u32 = 6;

impl Layout {
    /// `None` for gfx942 and gfx950, which have no texture units.
    pub fn find(gpu: &DeviceInfo) -> Option<Self> {
        let AmdArchitecture { major, minor, .. } = AmdArchitecture::of(&gpu.arch);
        match (major, minor) {
            (9, 0) => Some(Self::Gfx9),
            (11, _) => Some(Self::Gfx11),
            (12, 0) => Some(Self::Gfx12),
            _ => None,
        }
    }

    /// The same, with a refusal.
    pub fn of(gpu: &DeviceInfo) -> Result<Self> {
        let target = gpu.arch.split(':').next().unwrap_or_default();
        Self::find(gpu).ok_or_else(|| refuse(&format!("an array or a texture on {target}")))
    }

    /// Only an image of one plane says its pitch. For others the GPU rounds a row up to the first of
    /// these, and to the second to find the next layer.
    pub fn row_alignments(self) -> [u64; 2] {
        if self == Self::Gfx12 { [128, 256] } else { [256; 2] }
    }

    /// For an array, or for pitched memory. Fails if the pitch does not fit.
    pub fn image(self, texel: Texel, geometry: Geometry, region: &Region) -> Result<[u32; 12]> {
        let [width, pitch] = [region.width, region.row_pitch].map(|it| it / texel.bytes());
        require(pitch <= if self == Self::Gfx11 { 1 << 14 } else { 1 << 16 })?;
        let [x, y, z, pitch] = [width, region.height, region.depth, pitch].map(|it| it as u32 - 1);
        let kind = match geometry {
            Geometry::Row => 8,
            Geometry::Plane => 9,
            Geometry::Volume => 10,
            Geometry::LayeredRow => 12,
            Geometry::LayeredPlane => 13,
        };
        let high = (region.addr.0 >> 40) as u32;
        let border_order = u32::from(texel.channels == 1);
        let both = texel.selectors() | kind << 28;
        let [first, second, third, fourth] = if self == Self::Gfx9 {
            let format = texel.gfx9_format() << 20 | (texel.number as u32) << 26;
            [high | format, x | y << 14, both, z | pitch << 13 | border_order << 29]
        } else {
            let format = texel.rdna_format() << if self == Self::Gfx11 { 20 } else { 17 };
            let last = if kind <= 9 { pitch } else { z };
            [high | format | x << 30, x >> 2 | y << 14, both | border_order << 25, last]
        };
        Ok(texel.complete([(region.addr.0 >> 8) as u32, first, second, third, fourth], width))
    }

    /// For one row of linear memory.
    pub fn buffer(self, texel: Texel, addr: u64, width: u64) -> Result<[u32; 12]> {
        require(texel.number != Number::Srgb)?;
        let format = match self {
            Self::Gfx9 => texel.number as u32 | texel.gfx9_format() << 3,
            _ => texel.rdna_format(),
        };
        let high = (addr >> 32 | texel.bytes() << 16) as u32;
        let words = [addr as u32, high, width as u32, texel.selectors() | format << 12, 0];
        Ok(texel.complete(words, width))
    }

    /// Coordinates that count elements cannot wrap or be mirrored, and are clamped.
    pub fn sampler(self, sampler: &Sampler) -> Result<[u32; 4]> {
        let is_normalised = sampler.flags & Sampler::NORMALISED != 0;
        let [wrap, mirror] = if is_normalised { [WRAP, MIRROR] } else { [CLAMP; 2] };
        let mut modes = u32::from(!is_normalised) << 15;
        for (axis, &mode) in sampler.address_modes.iter().enumerate() {
            let all = [wrap, CLAMP, mirror, BORDER];
            modes |= all.get(mode as usize).ok_or(Error::InvalidValue)? << (3 * axis);
        }
        require(sampler.filter <= 1)?;
        let last_level = 4095 << if self == Self::Gfx12 { 13 } else { 12 };
        Ok([modes, last_level, sampler.filter << 20 | sampler.filter << 22, 0])
    }
}

impl Texel {
    /// Given the flags of a [`Sampler`]. Integers of 32 bits are never read as fractions.
    pub fn new(format: Format, flags: u32) -> Result<Self> {
        let channel_bytes = format.bytes().ok_or(Error::InvalidValue)? as u32 / format.channels;
        let is_whole = flags & Sampler::AS_INTEGER != 0 || channel_bytes == 4;
        let mut number = match (format.code, is_whole) {
            (1..=3, true) => Number::Unsigned,
            (1..=3, false) => Number::UnsignedFraction,
            (8..=10, true) => Number::Signed,
            (8..=10, false) => Number::SignedFraction,
            (16 | 32, _) => Number::Float,
            _ => return Err(Error::InvalidValue),
        };
        if flags & Sampler::SRGB != 0 && format.channels == 4 {
            require(number == Number::UnsignedFraction && channel_bytes == 1)?;
            number = Number::Srgb;
        }
        Ok(Self { channel_bytes, channels: format.channels, number })
    }

    pub fn bytes(self) -> u64 {
        (self.channel_bytes * self.channels).into()
    }

    /// Its entry in a table by the size of a channel, and then by their number.
    fn pick(self, table: [[u32; 3]; 3]) -> u32 {
        table[self.channel_bytes.ilog2() as usize][self.channels.ilog2() as usize]
    }

    fn gfx9_format(self) -> u32 {
        self.pick([[1, 3, 10], [2, 5, 12], [4, 11, 14]])
    }

    fn rdna_format(self) -> u32 {
        // The formats of 32 bits have no fractions.
        let first = self.pick([[1, 14, 42], [7, 23, 51], [20 - 4, 48 - 4, 61 - 4]]);
        match self.number {
            Number::Srgb => 66,
            Number::Float => first + 6,
            number => first + number as u32,
        }
    }

    /// Where each of the four results comes from. A channel that it lacks is zero, but alpha is one.
    fn selectors(self) -> u32 {
        let source = |at| if at < self.channels { 4 + at } else { u32::from(at == 3) };
        (0..4).map(|at| source(at) << (3 * at)).sum()
    }

    /// Adds what the device library reads and the GPU does not: HSA's type and order, and the width.
    fn complete(self, front: [u32; 5], width: u64) -> [u32; 12] {
        let size = self.channel_bytes.ilog2();
        let kind = match self.number {
            Number::SignedFraction => size,
            Number::UnsignedFraction | Number::Srgb => 2 + size,
            Number::Signed => 8 + size,
            Number::Unsigned => 11 + size,
            Number::Float => 13 + size,
        };
        let order = if self.number == Number::Srgb { 14 } else { self.pick([[1, 3, 8]; 3]) };
        let mut words = [0; 12];
        words[..5].copy_from_slice(&front);
        words[8..11].copy_from_slice(&[kind, order, width as u32]);
        words
    }
}
