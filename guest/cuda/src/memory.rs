//! Allocation in a context, and what a pointer points to.

use evenbeat_core::device::{DeviceAddr, Extent};
use evenbeat_guest::{Access, BufferPos, Kind, lock};
use evenbeat_guest_common::advice::{self, CPU, NO_DEVICE};
use evenbeat_guest_common::entry::refuse_call;
use evenbeat_guest_common::ffi::{Handle, In, Location, Out, Ptr, require};
use evenbeat_guest_common::memory::{self, kind_of};
use evenbeat_guest_common::status::{Error, Result};
use evenbeat_guest_common::strided::MemoryType;
use evenbeat_guest_common::virtual_memory;

use crate::runtime::Runtime;

/// NVIDIA's driver aligns rows for textures.
const PITCH_ALIGNMENT: u64 = 512;
const SYNC_MEMOPS: u32 = 6;

pub fn allocate(rt: &Runtime, ptr: Out<Ptr>, len: u64) -> Result {
    require(len > 0)?;
    made(rt, ptr, |ptr| memory::malloc(rt, ptr, len))
}

pub fn allocate_pitched(
    rt: &Runtime,
    ptr: Out<Ptr>,
    pitch: Out<u64>,
    width: u64,
    height: u64,
    element: u32,
) -> Result {
    let row = width.checked_next_multiple_of(PITCH_ALIGNMENT).ok_or(Error::InvalidValue)?;
    require([4, 8, 16].contains(&element)).and_then(|()| pitch.set(row))?;
    allocate(rt, ptr, row.saturating_mul(height))
}

pub fn allocate_managed(rt: &Runtime, ptr: Out<Ptr>, len: u64, flags: u32) -> Result {
    made(rt, ptr, |ptr| memory::malloc_managed(rt, ptr, len, flags))
}

pub fn allocate_on_host(rt: &Runtime, ptr: Out<Ptr>, len: u64, flags: u32) -> Result {
    require(flags <= 0x7)?;
    made(rt, ptr, |ptr| memory::host_malloc(rt, ptr, len, flags))
}

pub fn register(rt: &Runtime, ptr: Ptr, len: u64, flags: u32) -> Result {
    const IO_MEMORY: u32 = 0x4;
    const READ_ONLY: u32 = 0x8;
    if flags & IO_MEMORY != 0 {
        return Err(refuse_call("for another device's memory"));
    }
    memory::host_register(rt, ptr, len, flags)?;
    if flags & READ_ONLY != 0 {
        rt.process.host_memory().forbid_writes(Extent { addr: ptr.addr()?, len })?;
    }
    Ok(())
}

/// Frees pinned memory, or else memory of any other kind.
pub fn free(rt: &Runtime, ptr: Ptr, pinned: bool) -> Result {
    if ptr.is_null() {
        return Ok(());
    }
    let pos = rt.locate(ptr)?;
    require((kind_of(&pos) == Kind::Pinned) == pinned)?;
    rt.free_in(rt.contexts.owner(ptr, &pos.buffer), ptr)
}

pub fn get_range(rt: &Runtime, start: Out<Ptr>, len: Out<u64>, ptr: Ptr) -> Result {
    let is_open = |pos: &BufferPos| rt.process.addresses().access(pos.addr()) != Access::None;
    let pos = rt.locate(ptr).ok().filter(is_open).ok_or(Error::NotFound)?;
    let whole = Extent { addr: DeviceAddr(ptr.0 as u64 - pos.offset), ..pos.buffer.extent };
    let range = lock(&rt.virtual_memory).range_of(ptr).unwrap_or(whole);
    start.set_optional(range.addr.into());
    len.set_optional(range.len);
    Ok(())
}

pub fn advise(rt: &Runtime, ptr: Ptr, len: u64, advice: u32, location: Location) -> Result {
    advice::advise(rt, ptr, len, advice, processor(location))
}

pub fn prefetch(
    rt: &'static Runtime,
    ptr: Ptr,
    len: u64,
    location: Location,
    flags: u32,
    stream: Handle,
) -> Result {
    require(flags == 0)?;
    advice::prefetch_async(rt, ptr, len, processor(location), stream)
}

pub fn get_attribute(rt: &Runtime, value: Out<()>, attribute: u32, ptr: Ptr) -> Result {
    let pos = rt.locate(ptr)?;
    const HOST_POINTER: u32 = 4;
    require(attribute != HOST_POINTER || pos.buffer.kind.is_host())?;
    answer(rt, &value, attribute, ptr, Some(pos))
}

/// Memory that the driver does not know has the default of each attribute.
pub fn get_attributes(
    rt: &Runtime,
    count: u32,
    attributes: In<u32>,
    values: In<Out<()>>,
    ptr: Ptr,
) -> Result {
    let mut asked = attributes.array(count as usize)?.iter().zip(values.array(count as usize)?);
    let pos = rt.locate(ptr).ok();
    asked.try_for_each(|(&attribute, value)| answer(rt, value, attribute, ptr, pos))
}

pub fn set_attribute(rt: &Runtime, value: In<u8>, attribute: u32, ptr: Ptr) -> Result {
    let buffer = require(attribute == SYNC_MEMOPS).and(rt.locate(ptr))?.buffer;
    lock(&rt.buffer_settings).entry(buffer.id).or_default().sync_memops = *value.get()? != 0;
    Ok(())
}

/// By the numbers of `CUpointer_attribute`.
fn answer(
    rt: &Runtime,
    value: &Out<()>,
    attribute: u32,
    ptr: Ptr,
    pos: Option<BufferPos>,
) -> Result {
    let word = |read: &dyn Fn(BufferPos) -> u64| value.cast().set(pos.map_or(0, read));
    let int = |read: &dyn Fn(BufferPos) -> u32| value.cast().set(pos.map_or(0, read));
    match attribute {
        1 => word(&|it| rt.context_on(it.buffer.gpu).0),
        2 => int(&|it| {
            let is_managed = kind_of(&it) == Kind::Managed;
            if is_managed { MemoryType::Device } else { MemoryType::of(&it) }.number(rt.abi)
        }),
        // Asking must not make pinned memory coherent: PyTorch asks to learn whether it is pinned.
        // The host's own pointer does for a kernel.
        3 => word(&|it| rt.process.addresses().on_gpu(&it, it.buffer.gpu).unwrap_or(it.addr()).0),
        4 if pos.is_none() => value.cast().set(ptr),
        4 => word(&|it| if it.buffer.kind.is_host() { it.addr().0 } else { 0 }),
        SYNC_MEMOPS => int(&|it| rt.syncs_memops(&it).into()),
        7 | 20 => word(&|it| it.buffer.id),
        8 => int(&|it| (kind_of(&it) == Kind::Managed).into()),
        9 => value.cast().set(pos.map_or(NO_DEVICE, |it| rt.ordinal(it.buffer.gpu))),
        11 | 19 => word(&|it| ptr.0 as u64 - it.offset),
        12 | 18 => word(&|it| it.buffer.extent.len),
        13 => int(&|_| 1),
        16 => int(&|it| match it.buffer.gpu == rt.current() || it.buffer.kind.is_host() {
            true => virtual_memory::flags_of(rt.process.addresses().access(it.addr())),
            false => 0,
        }),
        10 => int(&|_| rt.is_exportable(ptr).into()),
        // No memory can be given to another device, or is said to be in a pool.
        15 | 21 => int(&|_| 0),
        14 | 17 => word(&|_| 0),
        _ => Err(Error::InvalidValue),
    }
}

fn made(rt: &Runtime, ptr: Out<Ptr>, allocate: impl FnOnce(Out<Ptr>) -> Result) -> Result {
    let mut made = Ptr::NULL;
    ptr.check().and_then(|()| allocate(Out::at(Ptr::of(&raw mut made))))?;
    ptr.set(made)?;
    if made.is_null() { Ok(()) } else { rt.adopt(made) }
}

/// Every location but a GPU is the host.
fn processor(location: Location) -> i32 {
    location.device().unwrap_or(CPU)
}
