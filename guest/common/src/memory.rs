//! Allocating, registering and freeing memory.

use std::sync::atomic::Ordering;

use evenbeat_core::device::{DeviceAddr, Extent};
use evenbeat_guest::{BufferPos, GpuId, Kind, lock};

use crate::abi::Abi;
use crate::ffi::{Out, Pitched, Ptr, Size3, require, require_or};
use crate::runtime::Runtime;
use crate::status::{Error, Result};

pub const PITCH_ALIGNMENT: u64 = 256;
pub const MAX_PITCH: u64 = i32::MAX as u64;
pub(crate) const ATTACH_GLOBAL: u32 = 1;
pub(crate) const ATTACH_HOST: u32 = 2;
const HOST_MAPPED: u32 = 0x2;
const HOST_COHERENT: u32 = 0x4000_0000;
pub(crate) const HOST_NON_COHERENT: u32 = 0x8000_0000;
/// Marks, in a buffer's flags, memory that its GPU has from the start but that the program calls
/// pinned, not managed. No flag of a vendor's has this bit.
pub const MAPPED: u32 = 0x0100_0000;

/// What the program calls a buffer.
pub fn kind_of(pos: &BufferPos) -> Kind {
    if pos.buffer.flags & MAPPED != 0 { Kind::Pinned } else { pos.buffer.kind }
}

/// The flags that the program made a buffer with.
pub fn flags_of(pos: &BufferPos) -> u32 {
    pos.buffer.flags & !MAPPED
}

impl Runtime {
    /// Whether the program has asked that copies and fills of a buffer always wait.
    pub fn syncs_memops(&self, pos: &BufferPos) -> bool {
        lock(&self.buffer_settings)
            .get(&pos.buffer.id)
            .is_some_and(|buffer_settings| buffer_settings.sync_memops)
    }

    /// Allocates GPU memory, taking it back from the pools if need be.
    pub fn allocate(&self, gpu: GpuId, len: u64, flags: u32) -> Result<DeviceAddr> {
        self.or_reclaim(gpu, len, || self.process.memory().allocate(gpu, len, flags))
    }

    /// Waits for all streams, and frees an allocation of any kind.
    pub fn free(&self, ptr: Ptr) -> Result {
        self.free_with(ptr, |addr| self.process.memory().free(addr))
    }

    /// The same, where the caller says how a plain allocation is to go.
    pub fn free_with(
        &self,
        ptr: Ptr,
        free: impl FnOnce(DeviceAddr) -> std::result::Result<(), evenbeat_guest::Error>,
    ) -> Result {
        let pos = self.locate(ptr)?;
        if let Some(freed) = self.process.graph_memory().free_live(ptr.addr()?) {
            return Ok(freed.and_then(|()| self.process.streams().synchronize_gpu(pos.buffer.gpu))?);
        }
        require(!lock(&self.imports).contains_key(&pos.buffer.id))?;
        lock(&self.pools).take_out(ptr)?;
        require(!lock(&self.virtual_memory).holds(ptr))?;
        free(ptr.addr()?)?;
        lock(&self.buffer_settings).remove(&pos.buffer.id);
        Ok(())
    }

    pub fn allocate_managed(&self, len: u64, flags: u32) -> Result<DeviceAddr> {
        self.or_reclaim(self.current(), len, || {
            self.process.host_memory().allocate_managed(self.current(), len, flags)
        })
    }

    /// Tries again if the pools have memory to give back, or freed memory is on its way.
    pub(crate) fn or_reclaim<T>(
        &self,
        gpu: GpuId,
        len: u64,
        allocate: impl Fn() -> std::result::Result<T, evenbeat_guest::Error>,
    ) -> Result<T> {
        require_or(len <= self.process.gpu(gpu).arena.len, Error::OutOfMemory)?;
        match allocate() {
            Err(evenbeat_guest::Error::OutOfMemory)
                if self.empty_pools()?
                    | self.process.pages().await_returns()?
                    | self.await_late_frees()? =>
            {
                Ok(allocate()?)
            }
            result => Ok(result?),
        }
    }

    /// Says whether there may have been any.
    fn await_late_frees(&self) -> Result<bool> {
        let has_any = self.has_late_frees.load(Ordering::Relaxed);
        self.gpus().filter(|_| has_any).try_for_each(|gpu| self.finish_earlier_work(gpu))?;
        Ok(has_any)
    }
}

/// Gives the program an allocation. An empty one, and a failed one, is null.
pub fn write_allocation(
    ptr: &Out<Ptr>,
    len: u64,
    allocate: impl FnOnce() -> Result<DeviceAddr>,
) -> Result {
    ptr.set(Ptr::NULL)?;
    if len == 0 { Ok(()) } else { ptr.set(allocate()?.into()) }
}

pub fn malloc(rt: &Runtime, ptr: Out<Ptr>, len: u64) -> Result {
    write_allocation(&ptr, len, || rt.allocate(rt.current(), len, 0))
}

pub fn malloc_pitch(
    rt: &Runtime,
    ptr: Out<Ptr>,
    pitch: Out<u64>,
    width: u64,
    height: u64,
) -> Result {
    ptr.check().and(pitch.check())?;
    let pitched = allocate_pitched(rt, Size3([width, height, 1]))?;
    ptr.set(pitched.ptr).and(pitch.set(pitched.pitch))
}

pub fn malloc_managed(rt: &Runtime, ptr: Out<Ptr>, len: u64, flags: u32) -> Result {
    require(len > 0 && [ATTACH_GLOBAL, ATTACH_HOST].contains(&flags))?;
    write_allocation(&ptr, len, || rt.allocate_managed(len, 0))
}

/// Memory with a flag about mapping or coherence is meant for kernels, and the GPU has it from
/// the start. Other memory costs the GPU nothing until a kernel is given it.
pub fn host_malloc(rt: &Runtime, ptr: Out<Ptr>, len: u64, flags: u32) -> Result {
    ptr.set(Ptr::NULL)?;
    require(flags & HOST_COHERENT == 0 || flags & HOST_NON_COHERENT == 0)?;
    write_allocation(&ptr, len, || {
        match flags & (HOST_MAPPED | HOST_COHERENT | HOST_NON_COHERENT) {
            0 => {
                Ok(rt.process.host_memory().allocate_pinned(rt.current(), len, flags & !MAPPED)?)
            }
            _ => rt.allocate_managed(len, flags | MAPPED),
        }
    })
}

pub fn free(rt: &Runtime, ptr: Ptr) -> Result {
    if ptr.is_null() { Ok(()) } else { rt.free(ptr) }
}

pub fn host_register(rt: &Runtime, ptr: Ptr, len: u64, flags: u32) -> Result {
    require(flags <= 0xf)?;
    let extent = Extent { addr: ptr.addr()?, len };
    // SAFETY: the program keeps registered memory while its copies and kernels use it.
    match unsafe { rt.process.host_memory().register(rt.current(), extent, flags) } {
        // Before ROCm 7, registering memory again is no error.
        Err(evenbeat_guest::Error::Registered)
            if rt.abi < Abi::V7 && rt.locate(ptr).is_ok_and(|it| len <= it.room()) =>
        {
            require(rt.locate(ptr)?.buffer.kind.is_host())
        }
        result => Ok(result?),
    }
}

pub fn host_unregister(rt: &Runtime, ptr: Ptr) -> Result {
    let pos = rt.process.addresses().locate(ptr.addr()?);
    // NVIDIA's driver tells its own memory from memory that it does not know.
    require(rt.abi != Abi::Cuda || pos.is_none_or(|it| it.buffer.kind == Kind::Registered))?;
    let pos = pos.filter(|it| it.buffer.kind == Kind::Registered);
    let buffer = pos.ok_or(Error::HostMemoryNotRegistered)?.buffer;
    rt.process.host_memory().unregister(ptr.addr()?)?;
    lock(&rt.buffer_settings).remove(&buffer.id);
    Ok(())
}

pub fn host_get_device_pointer(rt: &Runtime, on_gpu: Out<Ptr>, ptr: Ptr, flags: u32) -> Result {
    require(!on_gpu.is_null() && flags == 0)?;
    on_gpu.set(rt.process.host_memory().reach(rt.locate(ptr)?, rt.current())?.into())
}

pub fn host_get_flags(rt: &Runtime, flags: Out<u32>, ptr: Ptr) -> Result {
    let pos = rt.locate(ptr)?;
    require(matches!(pos.buffer.kind, Kind::Pinned | Kind::Managed))?;
    // NVIDIA's driver maps all pinned memory, and says so.
    flags.set(flags_of(&pos) | if rt.abi == Abi::Cuda { HOST_MAPPED } else { 0 })
}

pub fn get_info(rt: &Runtime, free: Out<u64>, total: Out<u64>) -> Result {
    rt.process.pages().await_returns()?;
    free.set_optional(rt.process.memory().free_bytes(rt.current())?);
    total.set_optional(rt.process.gpu(rt.current()).arena.len);
    Ok(())
}

pub fn allocate_pitched(rt: &Runtime, Size3([width, height, depth]): Size3) -> Result<Pitched> {
    if [width, height, depth].contains(&0) {
        return Ok(Pitched { ptr: Ptr::NULL, pitch: 0, width, height });
    }
    let pitch = width.checked_next_multiple_of(PITCH_ALIGNMENT).ok_or(Error::InvalidValue)?;
    let addr = rt.allocate(rt.current(), pitch.saturating_mul(height).saturating_mul(depth), 0)?;
    Ok(Pitched { ptr: addr.into(), pitch, width, height })
}
