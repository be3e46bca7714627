//! What is HIP's own about arrays: their limits, and the forms of its calls.

use evenbeat_core::device::{ArrayShape, DeviceInfo};
use evenbeat_guest::Until;
use evenbeat_guest_common::ffi::{Handle, In, Out, Ptr, Size3, require, require_or};
use evenbeat_guest_common::state::textures::{Array, ChannelFormat};
use evenbeat_guest_common::status::{Error, Result, Status};
use evenbeat_guest_common::strided::{End, Ends};

use super::copy::CopyKind;
use super::strided::said;
use crate::descriptor::Layout;
use crate::entry::api;
use crate::runtime::Runtime;

/// The greatest width, height, and depth or number of layers.
pub const MOST: [u32; 3] = [16_384, 16_384, 8192];

/// Which way a copy goes between an array and other memory.
#[derive(Clone, Copy, PartialEq)]
pub enum Way {
    In,
    Out,
}

/// As in AMD's runtime, there are no cubes.
pub fn rows(gpu: &DeviceInfo, shape: &ArrayShape) -> Result<[u64; 2]> {
    let layout = Layout::of(gpu)?;
    require(ChannelFormat::of(shape.format).is_some() && shape.flags & ArrayShape::CUBE == 0)?;
    require(shape.size.into_iter().zip(MOST).all(|(side, most)| side <= most.into()))?;
    Ok(layout.row_alignments())
}

pub fn allocate(
    rt: &Runtime,
    out: Out<Ptr>,
    channels: In<ChannelFormat>,
    size: [u64; 3],
    flags: u32,
) -> Result {
    let format = channels.get()?.format().ok_or(Error::InvalidValue)?;
    rt.create_array(out, ArrayShape { size, format, flags })
}

#[unsafe(no_mangle)]
extern "C" fn hipMalloc3DArray(
    out: Out<Ptr>,
    channels: In<ChannelFormat>,
    size: Size3,
    flags: u32,
) -> Status {
    api(|rt| allocate(rt, out, channels, size.0, flags))
}

#[unsafe(no_mangle)]
extern "C" fn hipArrayGetInfo(
    channels: Out<ChannelFormat>,
    size: Out<Size3>,
    flags: Out<u32>,
    handle: Ptr,
) -> Status {
    api(|rt| {
        let shape = rt.array(handle)?.shape;
        channels.set_optional(ChannelFormat::of(shape.format).unwrap_or_default());
        size.set_optional(Size3(shape.size));
        flags.set_optional(shape.flags);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipGetChannelDesc(channels: Out<ChannelFormat>, handle: Ptr) -> Status {
    if channels.is_null() {
        return api(|_| Err(Error::InvalidValue));
    }
    hipArrayGetInfo(channels, Out::NULL, Out::NULL, handle)
}

#[unsafe(no_mangle)]
extern "C" fn hipCreateChannelDesc(x: i32, y: i32, z: i32, w: i32, kind: i32) -> ChannelFormat {
    ChannelFormat([x, y, z, w, kind])
}

/// Copies a rectangle. With no stream it is the call that waits, in the null stream.
pub fn copy_2d(
    rt: &'static Runtime,
    way: Way,
    (array, origin): (Ptr, [u64; 2]),
    (ptr, pitch): (Ptr, u64),
    [width, height]: [u64; 2],
    kind: u32,
    stream: Option<Handle>,
) -> Result {
    let said = said(CopyKind::from_number(kind)?)[usize::from(way == Way::In)];
    rt.stream_or(stream.unwrap_or_default(), Error::InvalidValue)?;
    rt.array(array).and(ptr.addr())?;
    require_or(pitch >= width.max(1), Error::InvalidPitchValue)?;
    let mut ends = [Ok(End::in_array(array, origin)), Ok(End { pitch, ..End::dense(ptr, said) })];
    if way == Way::Out {
        ends.reverse();
    }
    let until = if stream.is_some() { Until::Enqueued } else { Until::Done };
    Ends(ends, [width, height, 1]).run(rt, stream.unwrap_or_default(), until)
}

/// Copies so many bytes, row after row, from a byte of a row.
pub fn copy_run(
    rt: &'static Runtime,
    way: Way,
    (array, [x, y]): (Ptr, [u64; 2]),
    (ptr, len): (Ptr, u64),
    kind: u32,
) -> Result {
    let Array { storage, .. } = *rt.array(array).or(Err(Error::InvalidValue))?;
    let row = storage.width;
    require(x < row && y < storage.height && len <= row * (storage.height - y) - x)?;
    let head = len.min((row - x) % row);
    let (rows, tail) = ((len - head) / row, (len - head) % row);
    let below = y + u64::from(head > 0);
    let parts = [
        (0, [x, y], [head, 1]),
        (head, [0, below], [row, rows]),
        (len - tail, [0, below + rows], [tail, 1]),
    ];
    parts.into_iter().try_for_each(|(skipped, origin, size)| {
        let memory = (ptr.addr()?.offset(skipped).into(), row);
        copy_2d(rt, way, (array, origin), memory, size, kind, None)
    })
}

pub fn copy_between(
    rt: &'static Runtime,
    ends: [(Ptr, [u64; 2]); 2],
    [width, height]: [u64; 2],
    kind: u32,
) -> Result {
    CopyKind::from_number(kind)?;
    let ends = ends.map(|(array, origin)| rt.array(array).map(|_| End::in_array(array, origin)));
    Ends(ends, [width, height, 1]).run(rt, Handle::NULL, Until::Done)
}
