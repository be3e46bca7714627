//! Reserving addresses, and mapping memory at them.
//!
//! A reservation takes no memory: the worker moves pages of the arena behind what is mapped, on its
//! clock. Where no page can move, and where there are many that are smaller than a page, it is an allocation of its
//! full size. Either way a handle can be mapped at only one place at a time.

use std::collections::BTreeSet;

use evenbeat_core::device::{DeviceAddr, Extent};
use evenbeat_guest::{Access, GpuId, lock};

use crate::abi::Abi;
use crate::access::SHARE_OF_ARENA;
use crate::entry::refuse_call;
use crate::ffi::{self, Class, Handle, In, Location, Out, Ptr, require, require_or};
use crate::runtime::Runtime;
use crate::state::virtual_memory::{Backing, Mapping, Place, Properties, Reservation};
use crate::status::{Error, Result};
use crate::stderr::print_once;

pub fn get_allocation_granularity(
    rt: &Runtime,
    out: Out<u64>,
    properties: In<Properties>,
    option: u32,
) -> Result {
    read_properties(properties.get()?, rt).and(require(option <= 1))?;
    out.set(granule(rt))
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
    let valid = len > 0 && len.is_multiple_of(granule(rt)) && alignment.count_ones() <= 1;
    require_or(valid, if rt.abi == Abi::Cuda { Error::InvalidValue } else { Error::OutOfMemory })?;
    let alignment = alignment.max(granule(rt));
    let gpu = rt.current();
    let page = rt.process.gpus().iter().map(|it| it.page_bytes).min().unwrap_or(0);
    let padded = len.saturating_add(alignment);
    // Only a page that is not there makes a kernel fault, so the first small ones have their own.
    let is_among_first = || {
        let memory = lock(&rt.virtual_memory);
        let small = memory.reserved.values().filter(|it| it.extent.len < page).count() as u64;
        (small + 1) * page <= rt.process.gpu(gpu).arena.len / SHARE_OF_ARENA
    };
    // With several GPUs, it is not known yet whose memory will be mapped.
    let is_paged = page > 0 && (padded > page || rt.gpus().count() > 1 || is_among_first());
    let (addr, allocation) = if is_paged {
        (rt.process.pages().reserve(len, alignment)?, None)
    } else {
        let start = rt.allocate(gpu, padded, 0).inspect_err(|&error| {
            if page == 0 && error == Error::OutOfMemory {
                print_once(
                    "on this GPU reserved addresses take memory for their full size, so PyTorch's \
                     expandable_segments does not fit",
                );
            }
        })?;
        let addr = DeviceAddr(start.0.next_multiple_of(alignment));
        rt.process.pages().set_access(Extent { addr, len }, Access::None)?;
        (addr, Some((gpu, start)))
    };
    let reservation = Reservation { extent: Extent { addr, len }, allocation };
    lock(&rt.virtual_memory).reserved.insert(addr, reservation);
    ptr.set(addr.into())
}

pub fn address_free(rt: &Runtime, ptr: Ptr, len: u64) -> Result {
    let mut memory = lock(&rt.virtual_memory);
    let found = memory.reserved.get(&ptr.addr()?);
    let &Reservation { extent, allocation } = found.ok_or(Error::InvalidValue)?;
    require(len == extent.len && memory.is_vacant(extent))?;
    memory.vacate(rt, extent)?;
    memory.reserved.remove(&extent.addr);
    drop(memory);
    rt.process.pages().set_access(extent, Access::Write)?;
    Ok(match allocation {
        Some((_, start)) => rt.process.memory().free(start),
        None => rt.process.pages().release(extent.addr),
    }?)
}

/// Frameworks ask for handles that other processes could import, whether or not any will. Only
/// exporting one is refused.
pub fn create(
    rt: &Runtime,
    handle: Out<Handle>,
    len: u64,
    properties: In<Properties>,
    flags: u64,
) -> Result {
    let properties = *properties.get()?;
    require(!handle.is_null() && flags == 0)?;
    let gpu = read_properties(&properties, rt)?;
    require_or(len <= rt.process.gpu(gpu).arena.len, Error::OutOfMemory)?;
    require(len > 0 && len.is_multiple_of(granule(rt)))?;
    let mut memory = lock(&rt.virtual_memory);
    memory.set_aside(rt, gpu, len)?;
    *memory.unplaced.entry(gpu).or_default() += len;
    let backing = Backing {
        gpu,
        len,
        properties,
        references: 1,
        mapped: false,
        has_bytes: false,
        place: Place::Nowhere,
    };
    let new = rt.new_handle(Class::Backing);
    memory.backings.insert(new, backing);
    handle.set(new)
}

pub fn release(rt: &Runtime, handle: Handle) -> Result {
    let mut memory = lock(&rt.virtual_memory);
    memory.backing(handle)?.references -= 1;
    memory.drop_if_unused(rt, handle)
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

/// Nothing may use a mapping until it is given access. Its pages move only then, all in one wait.
pub fn map(rt: &Runtime, ptr: Ptr, len: u64, offset: u64, handle: Handle, flags: u64) -> Result {
    let mut memory = lock(&rt.virtual_memory);
    let extent = Extent { addr: ptr.addr()?, len };
    let around = memory.reservation_at(extent.addr).filter(|it| it.extent.contains(extent));
    let allocation = around.ok_or(Error::InvalidValue)?.allocation;
    require(offset == 0 && flags == 0 && memory.is_vacant(extent))?;
    let backing = memory.backing(handle)?;
    require(len == backing.len && extent.addr.0.is_multiple_of(granule(rt)))?;
    if backing.mapped {
        return Err(refuse_call("of one handle at two places"));
    }
    if allocation.is_some_and(|(gpu, _)| gpu != backing.gpu) {
        return Err(refuse_call("at addresses that were reserved on another GPU"));
    }
    backing.mapped = true;
    let gpu = backing.gpu;
    memory.unguard(rt, extent)?;
    let mapping = Mapping { len, backing: handle, access: Access::None, is_ready: false };
    memory.mappings.insert(extent.addr, mapping);
    rt.enforce_access_later();
    rt.process.pages().set_access(extent, Access::None)?;
    match allocation {
        Some(_) => memory.make_ready(rt, gpu, &[extent.addr]),
        None => Ok(rt.process.pages().show(gpu, extent)?),
    }
}

pub fn unmap(rt: &Runtime, ptr: Ptr, len: u64) -> Result {
    let memory = lock(&rt.virtual_memory);
    let gpu_of = |start| memory.backings[&memory.mappings[&start].backing].gpu;
    let gpus: BTreeSet<_> = memory.covering(ptr, len)?.into_iter().map(gpu_of).collect();
    drop(memory);
    // Another GPU may be in a collective that this thread has yet to join.
    gpus.into_iter().try_for_each(|gpu| match rt.abi {
        // NVIDIA's driver does not wait here, so a kernel may be polling for what comes next.
        Abi::Cuda => rt.finish_earlier_work(gpu),
        _ => Ok(rt.process.streams().synchronize_gpu(gpu)?),
    })?;
    let mut memory = lock(&rt.virtual_memory);
    let starts = memory.covering(ptr, len)?;
    memory.unguard(rt, Extent { addr: starts[0], len })?;
    starts.into_iter().try_for_each(|start| memory.remove_mapping(rt, start))
}

pub fn set_access(
    rt: &Runtime,
    ptr: Ptr,
    len: u64,
    accesses: In<ffi::Access>,
    count: usize,
) -> Result {
    let accesses = accesses.array(count)?;
    let access = read_access(accesses.last().ok_or(Error::InvalidValue)?.flags)?;
    let memory = lock(&rt.virtual_memory);
    let starts = memory.covering(ptr, len)?;
    let gpu_of = |start| memory.backings[&memory.mappings[start].backing].gpu;
    let home = gpu_of(&starts[0]);
    for ffi::Access { location, flags } in accesses {
        let gpu = rt.gpu(location.device()?).or(Err(Error::InvalidValue))?;
        read_access(*flags)?;
        if starts.iter().any(|start| gpu_of(start) != gpu) {
            print_once(
                "mapped memory is open only to its own GPU, since no kernel reaches another's",
            );
            return Err(Error::InvalidDevice);
        }
    }
    let could_be_used = |start| {
        let old = memory.mappings[start].access;
        old != access && old != Access::None
    };
    let waits = starts.iter().any(could_be_used);
    drop(memory);
    if waits {
        rt.finish_earlier_work(home)?;
    }
    let mut memory = lock(&rt.virtual_memory);
    let mut starts = memory.covering(ptr, len)?;
    starts.retain(|start| memory.mappings[start].access != access);
    let before = Vec::from_iter(starts.iter().map(|start| memory.mappings[start].access));
    let changed = memory.change_access(rt, home, &starts, access);
    let enforced =
        changed.and_then(|()| if access == Access::Read { memory.enforce(rt) } else { Ok(()) });
    enforced.inspect_err(|_| {
        for (&start, old) in starts.iter().zip(before) {
            let _ = memory.change_access(rt, home, &[start], old);
        }
    })
}

pub fn get_access(rt: &Runtime, flags: Out<u64>, location: In<Location>, ptr: Ptr) -> Result {
    let gpu = rt.gpu(location.get()?.device()?).or(Err(Error::InvalidValue))?;
    let memory = lock(&rt.virtual_memory);
    let mapping = memory.mapping_at(ptr)?;
    flags.set(if memory.backings[&mapping.backing].gpu == gpu {
        flags_of(mapping.access).into()
    } else {
        0
    })
}

/// Both vendors' number for some access.
pub fn flags_of(access: Access) -> u32 {
    match access {
        Access::None => 0,
        Access::Read => 1,
        Access::Write => ffi::Access::READ_WRITE,
    }
}

fn read_access(flags: u32) -> Result<Access> {
    let all = [Access::None, Access::Read, Access::Write];
    all.into_iter().find(|&access| flags_of(access) == flags).ok_or(Error::InvalidValue)
}

/// Each vendor's own.
fn granule(rt: &Runtime) -> u64 {
    if rt.abi == Abi::Cuda { 2 << 20 } else { 4096 }
}

/// The GPU. Fails unless this asks for pinned memory (1) on a device (1).
fn read_properties(properties: &Properties, rt: &Runtime) -> Result<GpuId> {
    let device = match properties.0 {
        [1, _, 1, device, ..] => device,
        [_, 1, device, _, 1, ..] if rt.abi == Abi::V5 => device,
        _ => return Err(Error::InvalidValue),
    };
    rt.gpu(device as i32).or(Err(Error::InvalidValue))
}
