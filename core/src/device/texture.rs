//! Descriptions of arrays and textures. Their numbers are those of CUDA's driver, which HIP's share, and
//! a structure with C's layout is the front of theirs.

use serde::{Deserialize, Serialize};

use super::region::DeviceAddr;

/// The format of an element: a `CUarray_format`, and its number of channels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[repr(C)]
pub struct Format {
    /// The type of each channel, or of the whole.
    pub code: u32,
    /// One, two or four.
    pub channels: u32,
}

impl Format {
    /// The size of an element, unless this is no format, or one whose elements share their bytes.
    pub fn bytes(self) -> Option<u64> {
        let channel = match self.code {
            0x01 | 0x08 | 0xc0..=0xc2 | 0xc6..=0xc8 => 1,
            0x02 | 0x09 | 0x10 | 0xc3..=0xc5 | 0xc9..=0xcb => 2,
            0x03 | 0x0a | 0x20 => 4,
            // Four channels in 32 bits.
            0x50 if self.channels == 4 => 1,
            _ => return None,
        };
        // The normalised formats name their channels too.
        let named = self.code.checked_sub(0xc0).map_or(self.channels, |it| 1 << (it % 3));
        (matches!(named, 1 | 2 | 4) && named == self.channels).then(|| channel * u64::from(named))
    }
}

/// `CUDA_ARRAY3D_DESCRIPTOR`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[repr(C)]
pub struct ArrayShape {
    /// Elements, rows, and layers or faces. A dimension that it lacks is zero.
    pub size: [u64; 3],
    /// That of its elements.
    pub format: Format,
    /// Any of the constants below.
    pub flags: u32,
}

/// How the elements of an array are addressed. A cube's faces are layers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[expect(missing_docs, reason = "the names say it")]
pub enum Geometry {
    Row,
    Plane,
    Volume,
    LayeredRow,
    LayeredPlane,
}

impl ArrayShape {
    /// Its third dimension counts layers.
    pub const LAYERED: u32 = 1;
    /// Kernels may use it as a surface.
    pub const SURFACE: u32 = 2;
    /// Each six of its layers are the faces of a cube.
    pub const CUBE: u32 = 4;
    /// Kernels may gather from it.
    pub const GATHER: u32 = 8;

    /// `None` if it lacks a dimension that its flags or its other dimensions need.
    pub fn geometry(&self) -> Option<Geometry> {
        let has_layers = self.flags & (Self::LAYERED | Self::CUBE) != 0;
        match (self.size, has_layers) {
            ([0, ..], _) | ([.., 0], true) => None,
            ([_, 0, 0], false) => Some(Geometry::Row),
            ([_, _, 0], false) => Some(Geometry::Plane),
            ([_, 0, _], false) => None,
            (_, false) => Some(Geometry::Volume),
            ([_, 0, _], true) => Some(Geometry::LayeredRow),
            (_, true) => Some(Geometry::LayeredPlane),
        }
    }

    /// The number of levels of detail down to a single element.
    pub fn most_levels(&self) -> u32 {
        self.size[..self.halved()].iter().max().map_or(0, |side| u64::BITS - side.leading_zeros())
    }

    /// The shape of one of those.
    #[must_use]
    pub fn level(mut self, level: u32) -> Self {
        let halved = self.halved();
        for side in self.size[..halved].iter_mut().filter(|side| **side > 0) {
            *side = side.checked_shr(level).unwrap_or(0).max(1);
        }
        self
    }

    /// The dimensions that each level halves.
    fn halved(&self) -> usize {
        if self.geometry() == Some(Geometry::Volume) { 3 } else { 2 }
    }
}

/// What a texture reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Texels {
    /// The array of a [number](super::Made::Array): one level of it, or with `None` them all.
    Array(u32, Option<u32>),
    /// So many bytes of linear memory.
    Linear(DeviceAddr, Format, u64),
    /// Linear memory of this width in elements, height, and pitch in bytes.
    Pitched(DeviceAddr, Format, [u64; 3]),
}

/// The front of `CUDA_TEXTURE_DESC`. A float is held as its bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[repr(C)]
pub struct Sampler {
    /// For each axis: wrap, clamp, mirror or border.
    pub address_modes: [u32; 3],
    /// Nearest or linear.
    pub filter: u32,
    /// Any of the constants below, and others that only the driver reads.
    pub flags: u32,
    /// The most anisotropy.
    pub anisotropy: u32,
    /// The filter between levels of detail.
    pub level_filter: u32,
    /// What is added to the level, and its least and greatest value.
    pub levels: [u32; 3],
    /// The colour outside the texture.
    pub border: [u32; 4],
}

impl Sampler {
    /// Integers are read as they are, and not as fractions.
    pub const AS_INTEGER: u32 = 1;
    /// Coordinates run from 0 to 1.
    pub const NORMALISED: u32 = 2;
    /// Colours are converted from sRGB.
    pub const SRGB: u32 = 0x10;
}

/// The front of `CUDA_RESOURCE_VIEW_DESC`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[repr(C)]
pub struct View {
    /// Its `CUresourceViewFormat`.
    pub format: u32,
    /// As [`ArrayShape::size`].
    pub size: [u64; 3],
    /// The first and the last.
    pub levels: [u32; 2],
    /// The first and the last.
    pub layers: [u32; 2],
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn levels_halve_all_but_layers_and_dimensions_that_are_lacking() {
        let shape = |size, flags| ArrayShape { size, flags, ..ArrayShape::default() };
        let volume = shape([5, 2, 16], 0);
        assert_eq!((volume.most_levels(), volume.level(2).size), (5, [1, 1, 4]));
        let layers = shape([5, 0, 16], ArrayShape::LAYERED);
        assert_eq!((layers.most_levels(), layers.level(1).size), (3, [2, 0, 16]));
        assert_eq!(shape([5, 0, 16], 0).geometry(), None);
    }
}
