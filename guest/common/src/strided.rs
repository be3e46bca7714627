//! The ends of copies in two and three dimensions.

use evenbeat_core::device::Region;
use evenbeat_guest::{BufferPos, Until};

use crate::abi::Abi;
use crate::entry::refuse;
use crate::ffi::{Handle, In, Ptr, require};
use crate::runtime::Runtime;
use crate::status::{Error, Result};

pub const ARRAYS: &str = "a copy to or from an array";

/// `CUmemorytype`, and `hipMemoryType`, whose numbers changed in ROCm 6.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum MemoryType {
    Host,
    Device,
    Managed,
    Array,
    Unified,
}

impl MemoryType {
    pub fn of(pos: &BufferPos) -> Self {
        if pos.buffer.kind.is_host() { Self::Host } else { Self::Device }
    }

    pub fn number(self, abi: Abi) -> u32 {
        let numbers = match abi {
            Abi::V5 => [0, 1, 4, 2, 3],
            Abi::V6 | Abi::V7 => [1, 2, 3, 10, 11],
            Abi::Cuda => [1, 2, 4, 3, 4],
        };
        numbers[self as usize]
    }

    fn from_number(abi: Abi, number: u32) -> Result<Self> {
        let all = [Self::Host, Self::Device, Self::Managed, Self::Array, Self::Unified];
        all.into_iter().find(|it| it.number(abi) == number).ok_or(Error::InvalidValue)
    }
}

/// `hip_Memcpy2D` and `CUDA_MEMCPY2D`.
#[repr(C)]
pub struct DriverCopy2D {
    from: DriverEnd2D,
    to: DriverEnd2D,
    size: [u64; 2],
}

#[repr(C)]
struct DriverEnd2D {
    origin: [u64; 2],
    memory: Memory,
    pitch: u64,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Memory {
    pub memory_type: u32,
    pub host: Ptr,
    pub device: Ptr,
    pub array: Ptr,
}

/// One end of a copy, whichever structure named it.
pub struct End {
    pub ptr: Ptr,
    /// Whether it is said to be on the GPU.
    pub on_gpu: bool,
    pub origin: [u64; 3],
    /// Zero for rows with no gap.
    pub pitch: u64,
    /// The rows in a layer, or zero for as many as are copied.
    pub rows: u64,
}

/// The destination and the source of a copy, or why either is wrong, and its size.
pub struct Ends(pub [Result<End>; 2], pub [u64; 3]);

impl Ends {
    /// `None` for a copy of nothing, which succeeds whatever its ends are.
    pub fn regions(self, rt: &Runtime) -> Result<Option<[Region; 2]>> {
        let Self([to, from], size) = self;
        if size.contains(&0) {
            return Ok(None);
        }
        let to = to?;
        let from = from?;
        Ok(Some([to.region(rt, size)?, from.region(rt, size)?]))
    }

    pub fn run(self, rt: &'static Runtime, stream: Handle, until: Until) -> Result {
        let stream = rt.stream(stream)?;
        self.regions(rt)?.map_or(Ok(()), |[to, from]| rt.copy(stream, to, from, until))
    }
}

impl Memory {
    pub fn end(&self, abi: Abi, origin: [u64; 3], [pitch, rows]: [u64; 2]) -> Result<End> {
        let (ptr, on_gpu) = match MemoryType::from_number(abi, self.memory_type)? {
            MemoryType::Host => (self.host, false),
            MemoryType::Device => (self.device, true),
            MemoryType::Unified | MemoryType::Managed => (self.device, false),
            MemoryType::Array => return Err(refuse(ARRAYS)),
        };
        Ok(End { ptr, on_gpu, origin, pitch, rows })
    }
}

impl End {
    fn region(&self, rt: &Runtime, [width, height, depth]: [u64; 3]) -> Result<Region> {
        let [x, y, z] = self.origin;
        let row_pitch = if self.pitch == 0 { width } else { self.pitch };
        let rows = if self.rows == 0 { height } else { self.rows };
        require(width <= row_pitch && height <= rows)?;
        let layer_pitch = row_pitch.saturating_mul(rows);
        let before = layer_pitch.saturating_mul(z).saturating_add(row_pitch.saturating_mul(y));
        let skipped = before.saturating_add(x);
        match rt.locate(self.ptr) {
            Ok(pos) => require(skipped < pos.room())?,
            Err(_) => require(!self.on_gpu && skipped < isize::MAX as u64)?,
        }
        let addr = self.ptr.addr()?.offset(skipped);
        Ok(Region { addr, width, height, depth, row_pitch, layer_pitch })
    }
}

pub fn driver_2d(
    rt: &'static Runtime,
    copy: In<DriverCopy2D>,
    stream: Handle,
    until: Until,
) -> Result {
    let copy = copy.get()?;
    let end = |end: &DriverEnd2D| {
        end.memory.end(rt.abi, [end.origin[0], end.origin[1], 0], [end.pitch, 0])
    };
    Ends([end(&copy.to), end(&copy.from)], [copy.size[0], copy.size[1], 1]).run(rt, stream, until)
}
