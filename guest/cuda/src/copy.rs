//! Copies. Each goes where its pointers say.

use evenbeat_core::device::Region;
use evenbeat_guest::Until;
use evenbeat_guest_common::ffi::{Handle, In, Ptr, require};
use evenbeat_guest_common::status::Result;
use evenbeat_guest_common::strided::{Ends, Memory, MemoryType};

use crate::runtime::Runtime;

/// Which ends of a copy the call says are in the driver's memory: the destination, the source.
pub type Known = [bool; 2];
pub const ANY: Known = [false, false];
pub const UP: Known = [true, false];
pub const DOWN: Known = [false, true];
pub const WITHIN: Known = [true, true];

/// `CUDA_MEMCPY3D`, and `CUDA_MEMCPY3D_PEER`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Copy3D {
    from: End3D,
    to: End3D,
    size: [u64; 3],
}

#[derive(Clone, Copy)]
#[repr(C)]
struct End3D {
    origin: [u64; 3],
    level: u64,
    memory: Memory,
    context: Handle,
    steps: [u64; 2],
}

/// The front of `CUmemcpyAttributes`.
#[repr(C)]
pub struct BatchAttributes {
    order: u32,
    hints: [u32; 5],
}

impl Copy3D {
    pub fn between(rt: &Runtime, to: Region, from: Region) -> Self {
        let end = |Region { addr, height, depth, row_pitch, layer_pitch, .. }| {
            let rows = layer_pitch.checked_div(row_pitch).filter(|_| depth > 1).unwrap_or(height);
            let kind = rt
                .process
                .addresses()
                .locate(addr)
                .map_or(MemoryType::Host, |it| MemoryType::of(&it));
            let memory_type = kind.number(rt.abi);
            let ptr = Ptr::from(addr);
            let memory = Memory { memory_type, host: ptr, device: ptr, array: Ptr::NULL };
            End3D {
                origin: [0; 3],
                level: 0,
                memory,
                context: Handle::NULL,
                steps: [row_pitch, rows],
            }
        };
        Self { from: end(from), to: end(to), size: [to.width, to.height, to.depth] }
    }

    pub fn ends(&self, rt: &Runtime) -> Ends {
        Ends(
            [self.to, self.from].map(|end| end.memory.end(rt.abi, end.origin, end.steps)),
            self.size,
        )
    }
}

/// With no stream it is the call that waits, in the null stream.
pub fn linear(
    rt: &'static Runtime,
    ends: [Ptr; 2],
    len: u64,
    known: Known,
    stream: Option<Handle>,
) -> Result {
    let until = if stream.is_some() { Until::Enqueued } else { Until::Done };
    copy(rt, ends, len, known, stream.unwrap_or_default(), until)
}

/// A copy between the memory of two contexts.
pub fn between(
    rt: &'static Runtime,
    ends: [Ptr; 2],
    contexts: [Handle; 2],
    len: u64,
    stream: Option<Handle>,
) -> Result {
    let copy = || linear(rt, ends, len, WITHIN, stream);
    if stream.is_none() {
        return in_turn_with(rt, contexts, copy);
    }
    contexts.into_iter().try_for_each(|context| rt.gpu_of(context).map(drop)).and_then(|()| copy())
}

/// The same, in three dimensions and with no stream.
pub fn strided_between(rt: &'static Runtime, copy: In<Copy3D>) -> Result {
    let &Copy3D { from, to, .. } = copy.get()?;
    in_turn_with(rt, [to.context, from.context], || strided(rt, copy, Handle::NULL, Until::Done))
}

pub fn strided(rt: &'static Runtime, copy: In<Copy3D>, stream: Handle, until: Until) -> Result {
    copy.get()?.ends(rt).run(rt, stream, until)
}

pub fn batch(
    rt: &'static Runtime,
    [to, from]: [In<Ptr>; 2],
    lens: In<u64>,
    count: usize,
    (attributes, kinds): (In<BatchAttributes>, usize),
    stream: Handle,
) -> Result {
    /// The source may be gone once the call has returned.
    const DURING_THE_CALL: u32 = 2;
    require(count > 0 && (1..=count).contains(&kinds))?;
    let waits = attributes.array(kinds)?.iter().any(|it| it.order == DURING_THE_CALL);
    let until = if waits { Until::Done } else { Until::Enqueued };
    let mut copies = to.array(count)?.iter().zip(from.array(count)?).zip(lens.array(count)?);
    copies.try_for_each(|((&to, &from), &len)| copy(rt, [to, from], len, ANY, stream, until))
}

/// Makes a copy in the default stream take its turn in the null streams of its two contexts too.
fn in_turn_with(
    rt: &'static Runtime,
    [to, from]: [Handle; 2],
    copy: impl FnOnce() -> Result,
) -> Result {
    let streams = rt.process.streams();
    let own = rt.stream(Handle::NULL)?;
    let here = rt.null_stream_of(Handle::NULL)?;
    let nulls = [rt.null_stream_of(to)?, rt.null_stream_of(from)?];
    let mut others = nulls.into_iter().filter(|&null| null != here);
    others.clone().try_for_each(|null| streams.put_after(own, null))?;
    copy()?;
    Ok(others.try_for_each(|null| streams.put_after(null, own))?)
}

fn copy(
    rt: &'static Runtime,
    ends: [Ptr; 2],
    len: u64,
    known: Known,
    stream: Handle,
    until: Until,
) -> Result {
    let stream = rt.stream(stream)?;
    if len == 0 {
        return Ok(());
    }
    require((0..2).all(|end| !known[end] || rt.locate(ends[end]).is_ok()))?;
    rt.copy(
        stream,
        Region::linear(ends[0].addr()?, len),
        Region::linear(ends[1].addr()?, len),
        until,
    )
}
