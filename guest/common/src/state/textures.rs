//! The program's arrays, textures and surfaces.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use evenbeat_core::device::{ArrayShape, Format, Object, Region, Sampler, View};
use evenbeat_guest::{GpuId, Kernel, Module};

use crate::ffi::Ptr;

#[derive(Default)]
pub struct Textures {
    /// By their handles, which are their addresses. The levels of mipmapped arrays are among them.
    pub(crate) arrays: HashMap<Ptr, Arc<Array>>,
    /// The levels of each.
    pub(crate) mipmapped: HashMap<Ptr, Vec<Arc<Array>>>,
    /// By what kernels know them by. On NVIDIA, several that the program has made may be one.
    pub(crate) textures: HashMap<(GpuId, u64), Texture>,
    pub(crate) surfaces: HashMap<(GpuId, u64), Texture>,
    /// The latest that the server's driver has made, and what kernels know each by. A program that makes
    /// and destroys one in each step of a loop then waits for the driver only once.
    pub(crate) recent: VecDeque<(Object, Module, u64)>,
}

/// An array, or a level of one.
#[repr(C)]
pub struct Array {
    /// `hipArray`, which programs for ROCm 5 may read.
    pub(crate) public: PublicArray,
    pub gpu: GpuId,
    pub shape: ArrayShape,
    /// The allocation with its elements, row after row.
    pub storage: Region,
    pub(crate) is_level: bool,
    pub(crate) twin: Option<Twin>,
}

#[repr(C)]
pub(crate) struct PublicArray {
    pub(crate) data: Ptr,
    pub(crate) channels: ChannelFormat,
    pub(crate) kind: u32,
    pub(crate) size: [u32; 3],
    pub(crate) format: Format,
    pub(crate) unused: [u32; 2],
    pub(crate) flags: u32,
}

/// NVIDIA's driver keeps an array in a layout of its own, which is the one that kernels use.
pub(crate) struct Twin {
    pub(crate) number: u32,
    pub(crate) level: u32,
    pub(crate) surface: u64,
    /// They copy to it and from it, and keep it on the GPU.
    pub(crate) kernels: [Kernel; 2],
}

/// A texture, or a surface.
#[derive(Clone)]
pub struct Texture {
    pub resource: Resource,
    pub sampler: Sampler,
    pub view: Option<View>,
    /// How many times the program must destroy it.
    pub(crate) count: u64,
    pub(crate) _module: Option<Module>,
}

/// `CUDA_RESOURCE_DESC` and `HIP_RESOURCE_DESC`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Resource {
    pub kind: u32,
    /// An array or an address. The fields after it are only for the latter.
    pub start: Ptr,
    pub format: Format,
    /// A size in bytes, or a width, a height and a pitch.
    pub sizes: [u64; 3],
    pub unused: [u64; 11],
    pub flags: u32,
}

impl Resource {
    pub const ARRAY: u32 = 0;
    pub const MIPMAPPED: u32 = 1;
    pub const LINEAR: u32 = 2;
    pub const PITCHED: u32 = 3;
}

/// `hipChannelFormatDesc`: the bits of each channel, and whether they are signed, unsigned or floats.
#[derive(Clone, Copy, Default, PartialEq)]
#[repr(C)]
pub struct ChannelFormat(pub [i32; 5]);

impl ChannelFormat {
    /// Each `hipArray_Format`, with its bits and its kind.
    const CODES: [(u32, i32, i32); 8] = [
        (1, 8, 1),
        (2, 16, 1),
        (3, 32, 1),
        (8, 8, 0),
        (9, 16, 0),
        (10, 32, 0),
        (16, 16, 2),
        (32, 32, 2),
    ];

    /// `None` for a format that only CUDA has.
    pub fn of(format: Format) -> Option<Self> {
        let (_, bits, kind) = Self::CODES.into_iter().find(|it| it.0 == format.code)?;
        let [x, y, z, w] =
            [0, 1, 2, 3].map(|channel| if channel < format.channels { bits } else { 0 });
        Some(Self([x, y, z, w, kind]))
    }

    /// `None` unless it has one, two or four equal channels of a known kind.
    pub fn format(self) -> Option<Format> {
        let all = Self::CODES
            .into_iter()
            .flat_map(|(code, ..)| [1, 2, 4].map(|channels| Format { code, channels }));
        all.into_iter().find(|&format| Self::of(format) == Some(self))
    }
}
