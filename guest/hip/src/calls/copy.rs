//! Copies of unbroken ranges. A copy goes where its pointers say, whatever kind it is given.

use evenbeat_core::device::Region;
use evenbeat_guest::{StreamId, Until};
use evenbeat_guest_common::ffi::{Handle, Ptr, require, require_or};
use evenbeat_guest_common::status::{Error, Result, Status};
use evenbeat_guest_common::stderr::print_once;

use crate::entry::api;
use crate::runtime::Runtime;

/// `hipMemcpyKind`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CopyKind {
    HostToHost,
    HostToDevice,
    DeviceToHost,
    DeviceToDevice,
    Inferred,
}

impl CopyKind {
    pub fn from_number(kind: u32) -> Result<Self> {
        Ok(match kind {
            0 => Self::HostToHost,
            1 => Self::HostToDevice,
            2 => Self::DeviceToHost,
            3 | 1024 => Self::DeviceToDevice,
            4 => Self::Inferred,
            _ => return Err(Error::InvalidMemcpyDirection),
        })
    }
}

/// The way that a copy between two regions goes.
pub fn direction_of(rt: &Runtime, to: Region, from: Region) -> CopyKind {
    let on_gpu = |side: Region| {
        rt.process.addresses().locate(side.addr).is_some_and(|it| !it.buffer.kind.is_host())
    };
    [
        [CopyKind::HostToHost, CopyKind::HostToDevice],
        [CopyKind::DeviceToHost, CopyKind::DeviceToDevice],
    ][usize::from(on_gpu(from))][usize::from(on_gpu(to))]
}

/// Fails if a copy is said to involve the GPU and neither end is in a buffer, or if an end that is said to
/// be on the GPU is no memory that this process knows.
pub fn check_direction(rt: &Runtime, to: Ptr, from: Ptr, direction: CopyKind) -> Result {
    let on_host = matches!(direction, CopyKind::HostToHost | CopyKind::Inferred);
    let writes_gpu = matches!(direction, CopyKind::HostToDevice | CopyKind::DeviceToDevice);
    let reads_gpu = matches!(direction, CopyKind::DeviceToHost | CopyKind::DeviceToDevice);
    let is_unknown = |end: Ptr| end.addr().is_ok_and(|it| rt.process.addresses().is_unknown(it));
    if writes_gpu && is_unknown(to) || reads_gpu && is_unknown(from) {
        print_once(
            "a copy names GPU memory in no buffer; none can reach that of a kernel's malloc",
        );
        return Err(Error::InvalidValue);
    }
    require(on_host || rt.locate(to).is_ok() || rt.locate(from).is_ok())
}

#[unsafe(no_mangle)]
pub extern "C" fn hipMemcpy(to: Ptr, from: Ptr, len: u64, kind: u32) -> Status {
    hipMemcpyWithStream(to, from, len, kind, Handle::NULL)
}

#[unsafe(no_mangle)]
extern "C" fn hipMemcpyWithStream(
    to: Ptr,
    from: Ptr,
    len: u64,
    kind: u32,
    stream: Handle,
) -> Status {
    api(|rt| {
        let stream = rt.stream(stream)?;
        if len == 0 {
            return Ok(());
        }
        to.addr().and(from.addr())?;
        linear(rt, stream, to, from, len, CopyKind::from_number(kind)?, Until::Done)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipMemcpyAsync(
    to: Ptr,
    from: Ptr,
    len: u64,
    kind: u32,
    stream: Handle,
) -> Status {
    api(|rt| {
        let direction = CopyKind::from_number(kind)?;
        linear(rt, rt.stream(stream)?, to, from, len, direction, Until::Enqueued)
    })
}

macro_rules! one_direction {
    ($($now:ident, $later:ident: $direction:ident;)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $now(to: Ptr, from: Ptr, len: u64) -> Status {
            hipMemcpy(to, from, len, CopyKind::$direction as u32)
        }

        #[unsafe(no_mangle)]
        extern "C" fn $later(to: Ptr, from: Ptr, len: u64, stream: Handle) -> Status {
            hipMemcpyAsync(to, from, len, CopyKind::$direction as u32, stream)
        }
    )*};
}

one_direction! {
    hipMemcpyHtoD, hipMemcpyHtoDAsync: HostToDevice;
    hipMemcpyDtoH, hipMemcpyDtoHAsync: DeviceToHost;
    hipMemcpyDtoD, hipMemcpyDtoDAsync: DeviceToDevice;
}

#[unsafe(no_mangle)]
extern "C" fn hipMemcpyPeer(to: Ptr, to_gpu: i32, from: Ptr, from_gpu: i32, len: u64) -> Status {
    api(|rt| between_gpus(rt, Handle::NULL, (to, to_gpu), (from, from_gpu), len, Until::Done))
}

#[unsafe(no_mangle)]
extern "C" fn hipMemcpyPeerAsync(
    to: Ptr,
    to_gpu: i32,
    from: Ptr,
    from_gpu: i32,
    len: u64,
    stream: Handle,
) -> Status {
    api(|rt| between_gpus(rt, stream, (to, to_gpu), (from, from_gpu), len, Until::Enqueued))
}

macro_rules! symbol_copies {
    ($($now:ident, $later:ident: $direction:ident;)*) => {$(
        #[unsafe(no_mangle)]
        pub extern "C" fn $now(to: Ptr, from: Ptr, len: u64, offset: u64, kind: u32) -> Status {
            api(|rt| with_symbol(rt, [to, from], len, offset, kind, CopyKind::$direction, None))
        }

        #[unsafe(no_mangle)]
        pub extern "C" fn $later(
            to: Ptr, from: Ptr, len: u64, offset: u64, kind: u32, stream: Handle,
        ) -> Status {
            api(|rt| with_symbol(rt, [to, from], len, offset, kind, CopyKind::$direction, Some(stream)))
        }
    )*};
}

symbol_copies! {
    hipMemcpyToSymbol, hipMemcpyToSymbolAsync: HostToDevice;
    hipMemcpyFromSymbol, hipMemcpyFromSymbolAsync: DeviceToHost;
}

fn linear(
    rt: &Runtime,
    stream: StreamId,
    to: Ptr,
    from: Ptr,
    len: u64,
    direction: CopyKind,
    until: Until,
) -> Result {
    if len == 0 {
        return Ok(());
    }
    check_direction(rt, to, from, direction)?;
    // AMD's runtime waits for an unbroken copy from pageable memory, though not for a strided one.
    let until = if rt.locate(from).is_ok()
        || rt.process.captures().info(stream).is_ok_and(|info| info.is_some())
    {
        until
    } else {
        Until::Done
    };
    rt.copy(stream, Region::linear(to.addr()?, len), Region::linear(from.addr()?, len), until)
}

fn between_gpus(
    rt: &'static Runtime,
    stream: Handle,
    (to, to_gpu): (Ptr, i32),
    (from, from_gpu): (Ptr, i32),
    len: u64,
    until: Until,
) -> Result {
    rt.gpu(to_gpu).and(rt.gpu(from_gpu))?;
    linear(rt, rt.stream(stream)?, to, from, len, CopyKind::DeviceToDevice, until)
}

fn with_symbol(
    rt: &'static Runtime,
    ends: [Ptr; 2],
    len: u64,
    offset: u64,
    kind: u32,
    expected: CopyKind,
    stream: Option<Handle>,
) -> Result {
    let [to, from] = symbol_ends(rt, ends, len, offset, kind, expected)?;
    let until = if stream.is_some() { Until::Enqueued } else { Until::Done };
    linear(
        rt,
        rt.stream(stream.unwrap_or_default())?,
        to,
        from,
        len,
        CopyKind::from_number(kind)?,
        until,
    )
}

/// The destination and source of a copy that goes the `expected` way or within the GPU. A symbol
/// names that way's end on the GPU.
pub fn symbol_ends(
    rt: &Runtime,
    [mut to, mut from]: [Ptr; 2],
    len: u64,
    offset: u64,
    kind: u32,
    expected: CopyKind,
) -> Result<[Ptr; 2]> {
    let allowed = [expected, CopyKind::DeviceToDevice, CopyKind::Inferred]
        .contains(&CopyKind::from_number(kind)?);
    require_or(allowed, Error::InvalidMemcpyDirection)?;
    let symbol = if expected == CopyKind::HostToDevice { &mut to } else { &mut from };
    let variable = rt.variable(*symbol)?;
    require(offset.checked_add(len).is_some_and(|end| end <= variable.len))?;
    *symbol = variable.addr.offset(offset).into();
    Ok([to, from])
}
