//! Copies in two and three dimensions.

use evenbeat_core::device::Region;
use evenbeat_guest::Until;
use evenbeat_guest_common::abi::Abi;
use evenbeat_guest_common::ffi::{Handle, In, Pitched, Ptr, Size3, require, require_or};
use evenbeat_guest_common::memory::MAX_PITCH;
use evenbeat_guest_common::status::{Error, Result, Status};
use evenbeat_guest_common::strided::{DriverCopy2D, End, Ends, Memory, Said, driver_2d};

use super::copy::{CopyKind, check_direction};
use crate::entry::api;
use crate::runtime::Runtime;
use crate::version::abi;

/// `hipMemcpy3DParms`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Copy3D {
    from: End3D,
    to: End3D,
    size: Size3,
    kind: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct End3D {
    array: Ptr,
    origin: Size3,
    memory: Pitched,
}

/// `HIP_MEMCPY3D`, whose numbers have 32 bits before ROCm 6.
#[repr(C)]
struct DriverCopy3D<N> {
    from_origin: [N; 4],
    from: Memory,
    from_steps: [N; 2],
    to_origin: [N; 4],
    to: Memory,
    to_steps: [N; 2],
    size: [N; 3],
}

impl Copy3D {
    pub fn between(to: Region, from: Region, kind: u32) -> Self {
        let end = |Region { addr, width, height, depth, row_pitch, layer_pitch }| {
            let height = layer_pitch.checked_div(row_pitch).filter(|_| depth > 1).unwrap_or(height);
            let memory = Pitched { ptr: Ptr::from(addr), pitch: row_pitch, width, height };
            End3D { array: Ptr::NULL, origin: Size3([0; 3]), memory }
        };
        Self { from: end(from), to: end(to), size: Size3([to.width, to.height, to.depth]), kind }
    }

    /// If either end is an array, the width counts its elements. So does the start in an array.
    pub fn ends(&self, rt: &Runtime) -> Result<Ends> {
        let ends = [&self.to, &self.from];
        require(ends.iter().all(|end| end.array.is_null() != end.memory.ptr.is_null()))?;
        let mut element = None;
        for end in ends.iter().filter(|end| !end.array.is_null()) {
            let bytes = rt.array(end.array).or(Err(Error::InvalidValue))?.element();
            require(element.replace(bytes).is_none_or(|other| other == bytes))?;
        }
        let in_bytes = |[x, y, z]: [u64; 3]| [x.saturating_mul(element.unwrap_or(1)), y, z];
        let size = in_bytes(self.size.0);
        let wide_enough = ends.iter().all(|end| end.memory.pitch >= end.memory.width);
        require_or(wide_enough, Error::InvalidPitchValue)?;
        for End3D { origin: Size3([x, ..]), memory, array } in ends {
            let fits = !array.is_null() || x.saturating_add(size[0]) <= memory.pitch;
            require(memory.pitch < MAX_PITCH && fits)?;
        }
        let direction = CopyKind::from_number(self.kind)?;
        if element.is_none() {
            check_direction(rt, self.to.memory.ptr, self.from.memory.ptr, direction)?;
        }
        let end = |side: usize| {
            let End3D { array, origin: Size3(origin), memory } = *ends[side];
            let Pitched { ptr, pitch, height: rows, .. } = memory;
            if array.is_null() {
                return Ok(End { ptr, said: said(direction)[side], origin, pitch, rows });
            }
            Ok(End { origin: in_bytes(origin), ..End::dense(array, Said::Array) })
        };
        Ok(Ends([end(0), end(1)], size))
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn hipMemcpy2D(
    to: Ptr,
    to_pitch: u64,
    from: Ptr,
    from_pitch: u64,
    width: u64,
    height: u64,
    kind: u32,
) -> Status {
    let ends = [(to, to_pitch), (from, from_pitch)];
    api(|rt| copy_2d(rt, ends, [width, height], kind, Handle::NULL, Until::Done))
}

#[unsafe(no_mangle)]
pub extern "C" fn hipMemcpy2DAsync(
    to: Ptr,
    to_pitch: u64,
    from: Ptr,
    from_pitch: u64,
    width: u64,
    height: u64,
    kind: u32,
    stream: Handle,
) -> Status {
    let ends = [(to, to_pitch), (from, from_pitch)];
    api(|rt| copy_2d(rt, ends, [width, height], kind, stream, Until::Enqueued))
}

#[unsafe(no_mangle)]
pub extern "C" fn hipMemcpy3D(copy: In<Copy3D>) -> Status {
    api(|rt| copy.get()?.ends(rt)?.run(rt, Handle::NULL, Until::Done))
}

#[unsafe(no_mangle)]
pub extern "C" fn hipMemcpy3DAsync(copy: In<Copy3D>, stream: Handle) -> Status {
    api(|rt| copy.get()?.ends(rt)?.run(rt, stream, Until::Enqueued))
}

#[unsafe(no_mangle)]
extern "C" fn hipMemcpyParam2D(copy: In<DriverCopy2D>) -> Status {
    api(|rt| driver_2d(rt, copy, Handle::NULL, Until::Done))
}

#[unsafe(no_mangle)]
extern "C" fn hipDrvMemcpy2DUnaligned(copy: In<DriverCopy2D>) -> Status {
    hipMemcpyParam2D(copy)
}

#[unsafe(no_mangle)]
extern "C" fn hipMemcpyParam2DAsync(copy: In<DriverCopy2D>, stream: Handle) -> Status {
    api(|rt| driver_2d(rt, copy, stream, Until::Enqueued))
}

#[unsafe(no_mangle)]
extern "C" fn hipDrvMemcpy3D(copy: In<u8>) -> Status {
    api(|rt| driver_3d(&copy)?.run(rt, Handle::NULL, Until::Done))
}

#[unsafe(no_mangle)]
extern "C" fn hipDrvMemcpy3DAsync(copy: In<u8>, stream: Handle) -> Status {
    api(|rt| driver_3d(&copy)?.run(rt, stream, Until::Enqueued))
}

fn copy_2d(
    rt: &'static Runtime,
    ends: [(Ptr, u64); 2],
    [width, height]: [u64; 2],
    kind: u32,
    stream: Handle,
    until: Until,
) -> Result {
    let said = said(CopyKind::from_number(kind)?);
    rt.stream_or(stream, Error::InvalidValue)?;
    let end = |side: usize| {
        let (ptr, pitch) = ends[side];
        require_or(width <= pitch, Error::InvalidPitchValue)?;
        Ok(End { ptr, said: said[side], origin: [0; 3], pitch, rows: 0 })
    };
    Ends([end(0), end(1)], [width, height, 1]).run(rt, stream, until)
}

/// Reads a `HIP_MEMCPY3D`.
pub fn driver_3d(copy: &In<u8>) -> Result<Ends> {
    fn read<N: Copy + Into<u64>>(copy: &DriverCopy3D<N>) -> Ends {
        let end = |memory: &Memory, [x, y, z, _]: [N; 4], steps: [N; 2]| {
            memory.end(abi(), [x, y, z].map(N::into), steps.map(N::into))
        };
        let to = end(&copy.to, copy.to_origin, copy.to_steps);
        Ends([to, end(&copy.from, copy.from_origin, copy.from_steps)], copy.size.map(N::into))
    }
    Ok(match abi() {
        Abi::V5 => read::<u32>(copy.cast().get()?),
        _ => read::<u64>(copy.cast().get()?),
    })
}

/// For the destination and the source.
pub fn said(direction: CopyKind) -> [Said; 2] {
    [CopyKind::HostToDevice, CopyKind::DeviceToHost]
        .map(|it| direction == it || direction == CopyKind::DeviceToDevice)
        .map(|on_gpu| if on_gpu { Said::OnGpu } else { Said::Anywhere })
}
