//! The ends of copies in two and three dimensions.

use evenbeat_core::device::Region;
use evenbeat_guest::{BufferPos, Until};

use crate::abi::Abi;
use crate::array::Part;
use crate::ffi::{Handle, In, Ptr, require};
use crate::runtime::Runtime;
use crate::status::{Error, Result};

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
    pub said: Said,
    pub origin: [u64; 3],
    /// Zero for rows with no gap.
    pub pitch: u64,
    /// The rows in a layer, or zero for as many as are copied.
    pub rows: u64,
}

/// What the program says that a pointer is.
#[derive(Clone, Copy, PartialEq)]
pub enum Said {
    Anywhere,
    OnGpu,
    Array,
}

/// An end that has been looked up.
struct Found {
    region: Region,
    part: Option<Part>,
}

/// The destination and the source of a copy, or why either is wrong, and its size.
pub struct Ends(pub [Result<End>; 2], pub [u64; 3]);

impl Ends {
    /// The regions of a copy that is one step. A copy of nothing has none.
    pub fn regions(self, rt: &Runtime) -> Result<Option<[Region; 2]>> {
        let Some(ends) = self.find(rt)? else { return Ok(None) };
        ends.iter().flat_map(|end| &end.part).try_for_each(Part::check_is_plain)?;
        Ok(Some(ends.map(|end| end.region)))
    }

    pub fn run(self, rt: &'static Runtime, stream: Handle, until: Until) -> Result {
        let stream = rt.stream(stream)?;
        let Some([to, from]) = self.find(rt)? else { return Ok(()) };
        from.part.map_or(Ok(()), |part| part.carry(rt, stream, Part::FROM_TWIN))?;
        rt.copy(stream, to.region, from.region, until)?;
        let Some(part) = to.part.filter(|part| part.array.twin.is_some()) else { return Ok(()) };
        part.carry(rt, stream, Part::TO_TWIN)?;
        if until == Until::Done {
            rt.process.streams().synchronize(stream)?;
        }
        Ok(())
    }

    /// `None` for a copy of nothing, which succeeds whatever its ends are.
    fn find(self, rt: &Runtime) -> Result<Option<[Found; 2]>> {
        let Self([to, from], size) = self;
        if size.contains(&0) {
            return Ok(None);
        }
        let to = to?;
        let from = from?;
        Ok(Some([to.find(rt, size)?, from.find(rt, size)?]))
    }
}

impl Memory {
    pub fn end(&self, abi: Abi, origin: [u64; 3], [pitch, rows]: [u64; 2]) -> Result<End> {
        let (ptr, said) = match MemoryType::from_number(abi, self.memory_type)? {
            MemoryType::Host => (self.host, Said::Anywhere),
            MemoryType::Device => (self.device, Said::OnGpu),
            MemoryType::Unified | MemoryType::Managed => (self.device, Said::Anywhere),
            MemoryType::Array => (self.array, Said::Array),
        };
        Ok(End { ptr, said, origin, pitch, rows })
    }
}

impl End {
    /// Memory whose rows have no gap.
    pub fn dense(ptr: Ptr, said: Said) -> Self {
        Self { ptr, said, origin: [0; 3], pitch: 0, rows: 0 }
    }

    /// The first layer of an array, from a byte of a row.
    pub fn in_array(array: Ptr, [x, y]: [u64; 2]) -> Self {
        Self { origin: [x, y, 0], ..Self::dense(array, Said::Array) }
    }

    fn find(&self, rt: &Runtime, size: [u64; 3]) -> Result<Found> {
        if self.said != Said::Array {
            return Ok(Found { region: self.region(rt, size)?, part: None });
        }
        let part = rt.array(self.ptr).or(Err(Error::InvalidValue))?.part(self.origin, size)?;
        Ok(Found { region: part.region, part: Some(part) })
    }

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
            Err(_) => require(self.said != Said::OnGpu && skipped < isize::MAX as u64)?,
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

/// Copies some bytes of one row. With no stream it is the call that waits, in the null stream.
pub fn row(rt: &'static Runtime, to: End, from: End, len: u64, stream: Option<Handle>) -> Result {
    let until = if stream.is_some() { Until::Enqueued } else { Until::Done };
    Ends([Ok(to), Ok(from)], [len, 1, 1]).run(rt, stream.unwrap_or_default(), until)
}
