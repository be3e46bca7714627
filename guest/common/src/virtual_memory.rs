//! Reserving addresses, and mapping memory at them.
//!
//! The bus would show a change to the GPU's page tables, so none is made. A reservation is an
//! allocation of its full size, and a handle's bytes are copied in and out as it is mapped and
//! unmapped. It can therefore be mapped at only one place at a time, and only on the GPU that was
//! current when the addresses were reserved.

use evenbeat_core::device::{DeviceAddr, Extent, Region};
use evenbeat_guest::{GpuId, StreamId, lock};

use crate::abi::Abi;
use crate::entry::refuse_call;
use crate::ffi::{Access, Class, Handle, In, Location, Out, Ptr, require, require_or};
use crate::runtime::Runtime;
use crate::state::virtual_memory::{Backing, Mapping, Properties, VirtualMemory};
use crate::status::{Error, Result};

const GRANULE: u64 = 4096;

pub fn get_allocation_granularity(
    rt: &Runtime,
    granule: Out<u64>,
    properties: In<Properties>,
    option: u32,
) -> Result {
    read_properties(properties.get()?, rt)
        .and(require(option <= 1))
        .and_then(|()| granule.set(GRANULE))
}

pub fn address_reserve(
    rt: &Runtime,
    ptr: Out<Ptr>,
    len: u64,
    alignment: u64,
    _hint: Ptr,
    flags: u64,
) -> Result {
    require(!ptr.is_null() && flags == 0)?;
    let valid = len > 0 && len.is_multiple_of(GRANULE) && alignment.count_ones() <= 1;
    require_or(valid, Error::OutOfMemory)?;
    let alignment = alignment.max(GRANULE);
    let allocation = rt.allocate(rt.current(), len.saturating_add(alignment), 0)?;
    let addr = DeviceAddr(allocation.0.next_multiple_of(alignment));
    lock(&rt.virtual_memory).reserved.insert(addr.into(), (Extent { addr, len }, allocation));
    ptr.set(addr.into())
}

pub fn address_free(rt: &Runtime, ptr: Ptr, len: u64) -> Result {
    let mut memory = lock(&rt.virtual_memory);
    let &(extent, allocation) = memory.reserved.get(&ptr).ok_or(Error::InvalidValue)?;
    require(len == extent.len && memory.is_vacant(extent))?;
    memory.reserved.remove(&ptr);
    drop(memory);
    Ok(rt.process.memory().free(allocation)?)
}

pub fn create(
    rt: &Runtime,
    handle: Out<Handle>,
    len: u64,
    properties: In<Properties>,
    flags: u64,
) -> Result {
    let properties = *properties.get()?;
    require(!handle.is_null() && flags == 0)?;
    let (gpu, shareable_as) = read_properties(&properties, rt)?;
    // NCCL asks for them whether or not it has peers. Making one is refused.
    if shareable_as != 0 && rt.abi != Abi::Cuda {
        return Err(refuse_call("with handles for other processes"));
    }
    require_or(len <= rt.process.gpu(gpu).arena.len, Error::OutOfMemory)?;
    require(len > 0 && len.is_multiple_of(GRANULE))?;
    let backing = Backing { gpu, len, properties, references: 1, mapped: false, kept: None };
    let new = rt.new_handle(Class::Backing);
    lock(&rt.virtual_memory).backings.insert(new, backing);
    handle.set(new)
}

pub fn release(rt: &Runtime, handle: Handle) -> Result {
    let mut memory = lock(&rt.virtual_memory);
    memory.backing(handle)?.references -= 1;
    drop_if_unused(&mut memory, rt, handle)
}

pub fn retain_allocation_handle(rt: &Runtime, handle: Out<Handle>, ptr: Ptr) -> Result {
    let mut memory = lock(&rt.virtual_memory);
    let found = memory.mapping_at(ptr)?.backing;
    handle.set(found)?;
    memory.backings.entry(found).and_modify(|backing| backing.references += 1);
    Ok(())
}

pub fn get_allocation_properties_from_handle(
    rt: &Runtime,
    out: Out<Properties>,
    handle: Handle,
) -> Result {
    out.set(lock(&rt.virtual_memory).backing(handle)?.properties)
}

pub fn map(rt: &Runtime, ptr: Ptr, len: u64, offset: u64, handle: Handle, flags: u64) -> Result {
    let mut memory = lock(&rt.virtual_memory);
    let extent = Extent { addr: ptr.addr()?, len };
    let around = memory.reserved.range(..=ptr).next_back();
    require(around.is_some_and(|(_, (reserved, _))| reserved.contains(extent)))?;
    require(offset == 0 && flags == 0 && memory.is_vacant(extent))?;
    let backing = memory.backing(handle)?;
    require(len == backing.len)?;
    if backing.mapped {
        return Err(refuse_call("of one handle at two places"));
    }
    if backing.gpu != rt.locate(ptr)?.buffer.gpu {
        return Err(refuse_call("at addresses that were reserved on another GPU"));
    }
    if let Some(kept) = backing.kept.take() {
        copy(rt, extent.addr, kept, len)?;
        rt.process.memory().free_after(own_stream(rt, kept)?, kept)?;
    }
    backing.mapped = true;
    memory.mappings.insert(extent.addr, Mapping { len, backing: handle, access: 0 });
    Ok(())
}

pub fn unmap(rt: &Runtime, ptr: Ptr, len: u64) -> Result {
    rt.process.streams().synchronize_all()?;
    let mut memory = lock(&rt.virtual_memory);
    for start in memory.covering(ptr, len)? {
        let handle = memory.mappings[&start].backing;
        if let Ok(backing) = memory.backing(handle) {
            let kept = *backing.kept.insert(rt.allocate(backing.gpu, backing.len, 0)?);
            copy(rt, kept, start, backing.len)?;
        }
        memory.mappings.remove(&start);
        memory.backings.entry(handle).and_modify(|backing| backing.mapped = false);
        drop_if_unused(&mut memory, rt, handle)?;
    }
    Ok(())
}

/// Access is kept for the program to read back. A kernel that exceeds it does not fault.
pub fn set_access(rt: &Runtime, ptr: Ptr, len: u64, accesses: In<Access>, count: usize) -> Result {
    let accesses = accesses.array(count)?;
    let home = rt.ordinal(rt.locate(ptr)?.buffer.gpu);
    let valid = |it: &Access| it.location.device() == Ok(home) && it.flags <= Access::READ_WRITE;
    let last = accesses.last().filter(|_| accesses.iter().all(valid));
    let access = last.ok_or(Error::InvalidValue)?.flags;
    let mut memory = lock(&rt.virtual_memory);
    for start in memory.covering(ptr, len)? {
        memory.mappings.entry(start).and_modify(|mapping| mapping.access = access);
    }
    Ok(())
}

pub fn get_access(rt: &Runtime, flags: Out<u64>, location: In<Location>, ptr: Ptr) -> Result {
    let gpu = rt.gpu(location.get()?.device()?).or(Err(Error::InvalidValue))?;
    let access = lock(&rt.virtual_memory).mapping_at(ptr)?.access;
    flags.set(if rt.locate(ptr)?.buffer.gpu == gpu { access.into() } else { 0 })
}

fn copy(rt: &Runtime, to: DeviceAddr, from: DeviceAddr, len: u64) -> Result {
    let stream = own_stream(rt, to)?;
    rt.process.copies().copy_on_gpu(stream, Region::linear(to, len), Region::linear(from, len))?;
    Ok(rt.process.streams().synchronize(stream)?)
}

fn own_stream(rt: &Runtime, addr: DeviceAddr) -> Result<StreamId> {
    Ok(rt.device(rt.locate(addr.into())?.buffer.gpu).own_stream)
}

/// The GPU, and the kinds of handle that other processes are to get. Fails unless this asks for
/// pinned memory (1) on a device (1).
fn read_properties(properties: &Properties, rt: &Runtime) -> Result<(GpuId, u32)> {
    let (device, handles) = match properties.0 {
        [1, handles, 1, device, ..] => (device, handles),
        [_, 1, device, handles, 1, ..] if rt.abi == Abi::V5 => (device, handles),
        _ => return Err(Error::InvalidValue),
    };
    Ok((rt.gpu(device as i32).or(Err(Error::InvalidValue))?, handles))
}

fn drop_if_unused(memory: &mut VirtualMemory, rt: &Runtime, handle: Handle) -> Result {
    if memory.backings.get(&handle).is_some_and(|it| it.references == 0 && !it.mapped)
        && let Some(Backing { kept: Some(kept), .. }) = memory.backings.remove(&handle)
    {
        rt.process.memory().free_after(own_stream(rt, kept)?, kept)?;
    }
    Ok(())
}
