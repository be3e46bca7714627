//! Allocation.

use evenbeat_core::device::{DeviceAddr, Extent};
use evenbeat_guest::{GpuId, Kind, Place, lock};

use crate::entry::api;
use crate::ffi::{Out, Pitched, Ptr, Size3, require, require_or};
use crate::library::Abi;
use crate::runtime::{Runtime, current};
use crate::status::{Error, Result, Status};

pub const PITCH_ALIGNMENT: u64 = 256;
pub const MAX_PITCH: u64 = i32::MAX as u64;

pub const ATTACH_GLOBAL: u32 = 1;
pub const ATTACH_HOST: u32 = 2;

const HOST_MAPPED: u32 = 0x2;
const HOST_COHERENT: u32 = 0x4000_0000;
pub const HOST_NON_COHERENT: u32 = 0x8000_0000;
/// Marks, in a buffer's flags, memory that has one address on both sides but that HIP calls
/// pinned, not managed. No flag of HIP's has this bit.
const MAPPED: u32 = 0x0100_0000;

/// What HIP calls a buffer.
pub fn kind_of(place: &Place) -> Kind {
    if place.buffer.flags & MAPPED != 0 { Kind::Pinned } else { place.buffer.kind }
}

/// The flags that the program made a buffer with.
pub fn flags_of(place: &Place) -> u32 {
    place.buffer.flags & !MAPPED
}

impl Runtime {
    /// The buffer that a pointer lies in.
    pub fn place(&self, ptr: Ptr) -> Result<Place> {
        self.process.locate(ptr.addr()?).ok_or(Error::InvalidValue)
    }

    /// Allocates GPU memory, taking it back from the pools if need be.
    pub fn allocate(&self, gpu: GpuId, len: u64, flags: u32) -> Result<DeviceAddr> {
        self.or_reclaim(gpu, len, || self.process.allocate(gpu, len, flags))
    }

    /// Waits for all streams, and frees an allocation of any kind.
    pub fn free(&self, ptr: Ptr) -> Result {
        let place = self.place(ptr)?;
        if let Some(freed) = self.process.free_from_graph(ptr.addr()?) {
            return Ok(freed.and_then(|()| self.process.synchronize_gpu(place.buffer.gpu))?);
        }
        lock(&self.pools).take_out(ptr)?;
        require(!lock(&self.virtual_memory).holds(ptr))?;
        self.process.free(ptr.addr()?)?;
        lock(&self.notes).remove(&place.buffer.id);
        Ok(())
    }

    fn allocate_managed(&self, len: u64, flags: u32) -> Result<DeviceAddr> {
        self.or_reclaim(current(), len, || self.process.allocate_managed(current(), len, flags))
    }

    fn or_reclaim(
        &self,
        gpu: GpuId,
        len: u64,
        allocate: impl Fn() -> std::result::Result<DeviceAddr, evenbeat_guest::Error>,
    ) -> Result<DeviceAddr> {
        require_or(len <= self.process.gpu(gpu).arena.len, Error::OutOfMemory)?;
        match allocate() {
            Err(evenbeat_guest::Error::OutOfMemory) if self.empty_pools()? => Ok(allocate()?),
            result => Ok(result?),
        }
    }
}

/// Gives the program an allocation. An empty one, and a failed one, is null.
pub fn give(ptr: &Out<Ptr>, len: u64, allocate: impl FnOnce() -> Result<DeviceAddr>) -> Result {
    ptr.set(Ptr::NULL)?;
    if len == 0 { Ok(()) } else { ptr.set(allocate()?.into()) }
}

#[unsafe(no_mangle)]
extern "C" fn hipMalloc(ptr: Out<Ptr>, len: u64) -> Status {
    api(|rt| give(&ptr, len, || rt.allocate(current(), len, 0)))
}

/// The host can touch signal memory, so that is mapped. The other kinds differ only in caching.
#[unsafe(no_mangle)]
extern "C" fn hipExtMallocWithFlags(ptr: Out<Ptr>, len: u64, flags: u32) -> Status {
    const SIGNAL: u32 = 2;
    api(|rt| match flags {
        SIGNAL if len == 8 => give(&ptr, len, || rt.allocate_managed(len, flags | MAPPED)),
        SIGNAL | 5.. => Err(Error::InvalidValue),
        _ => give(&ptr, len, || rt.allocate(current(), len, flags)),
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipMallocPitch(ptr: Out<Ptr>, pitch: Out<u64>, width: u64, height: u64) -> Status {
    api(|rt| {
        ptr.check().and(pitch.check())?;
        let pitched = allocate_pitched(rt, Size3([width, height, 1]))?;
        ptr.set(pitched.ptr).and(pitch.set(pitched.pitch))
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipMemAllocPitch(
    ptr: Out<Ptr>,
    pitch: Out<u64>,
    width: u64,
    height: u64,
    element: u32,
) -> Status {
    if width == 0 || height == 0 || ![4, 8, 16].contains(&element) {
        return api(|_| Err(Error::InvalidValue));
    }
    hipMallocPitch(ptr, pitch, width, height)
}

#[unsafe(no_mangle)]
extern "C" fn hipMalloc3D(pitched: Out<Pitched>, size: Size3) -> Status {
    api(|rt| pitched.check().and_then(|()| pitched.set(allocate_pitched(rt, size)?)))
}

#[unsafe(no_mangle)]
extern "C" fn hipMallocManaged(ptr: Out<Ptr>, len: u64, flags: u32) -> Status {
    api(|rt| {
        require(len > 0 && [ATTACH_GLOBAL, ATTACH_HOST].contains(&flags))?;
        give(&ptr, len, || rt.allocate_managed(len, 0))
    })
}

/// Memory with a flag about mapping or coherence is meant for kernels, and gets one address on
/// both sides. Other memory costs the GPU nothing until a kernel is given it.
#[unsafe(no_mangle)]
extern "C" fn hipHostMalloc(ptr: Out<Ptr>, len: u64, flags: u32) -> Status {
    api(|rt| {
        ptr.set(Ptr::NULL)?;
        require(flags & HOST_COHERENT == 0 || flags & HOST_NON_COHERENT == 0)?;
        give(&ptr, len, || match flags & (HOST_MAPPED | HOST_COHERENT | HOST_NON_COHERENT) {
            0 => Ok(rt.process.allocate_pinned(current(), len, flags & !MAPPED)?),
            _ => rt.allocate_managed(len, flags | MAPPED),
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipHostAlloc(ptr: Out<Ptr>, len: u64, flags: u32) -> Status {
    hipHostMalloc(ptr, len, flags)
}

#[unsafe(no_mangle)]
extern "C" fn hipMallocHost(ptr: Out<Ptr>, len: u64) -> Status {
    hipHostMalloc(ptr, len, 0)
}

#[unsafe(no_mangle)]
extern "C" fn hipMemAllocHost(ptr: Out<Ptr>, len: u64) -> Status {
    hipHostMalloc(ptr, len, 0)
}

#[unsafe(no_mangle)]
extern "C" fn hipFree(ptr: Ptr) -> Status {
    api(|rt| if ptr.is_null() { Ok(()) } else { rt.free(ptr) })
}

#[unsafe(no_mangle)]
extern "C" fn hipHostFree(ptr: Ptr) -> Status {
    hipFree(ptr)
}

#[unsafe(no_mangle)]
extern "C" fn hipFreeHost(ptr: Ptr) -> Status {
    hipFree(ptr)
}

#[unsafe(no_mangle)]
extern "C" fn hipHostRegister(ptr: Ptr, len: u64, flags: u32) -> Status {
    api(|rt| {
        require(flags <= 0xf)?;
        let extent = Extent { addr: ptr.addr()?, len };
        // SAFETY: HIP has the program keep registered memory until it unregisters it.
        match unsafe { rt.process.register(current(), extent, flags) } {
            // Before ROCm 7, registering memory again is no error.
            Err(evenbeat_guest::Error::Registered)
                if Abi::get() < Abi::V7 && rt.place(ptr).is_ok_and(|it| len <= it.room()) =>
            {
                require(rt.place(ptr)?.buffer.kind.is_host())
            }
            result => Ok(result?),
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipHostUnregister(ptr: Ptr) -> Status {
    api(|rt| {
        let place = rt.process.locate(ptr.addr()?).filter(|it| it.buffer.kind == Kind::Registered);
        let buffer = place.ok_or(Error::HostMemoryNotRegistered)?.buffer;
        rt.process.unregister(ptr.addr()?)?;
        lock(&rt.notes).remove(&buffer.id);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipHostGetDevicePointer(on_gpu: Out<Ptr>, ptr: Ptr, flags: u32) -> Status {
    api(|rt| {
        require(!on_gpu.is_null() && flags == 0)?;
        on_gpu.set(rt.process.reach(rt.place(ptr)?, current())?.into())
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipHostGetFlags(flags: Out<u32>, ptr: Ptr) -> Status {
    api(|rt| {
        let place = rt.place(ptr)?;
        require(matches!(place.buffer.kind, Kind::Pinned | Kind::Managed))?;
        flags.set(flags_of(&place))
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipMemGetInfo(free: Out<u64>, total: Out<u64>) -> Status {
    api(|rt| {
        free.offer(rt.process.free_bytes(current())?);
        total.offer(rt.process.gpu(current()).arena.len);
        Ok(())
    })
}

fn allocate_pitched(rt: &Runtime, Size3([width, height, depth]): Size3) -> Result<Pitched> {
    if [width, height, depth].contains(&0) {
        return Ok(Pitched { ptr: Ptr::NULL, pitch: 0, width, height });
    }
    let pitch = width.checked_next_multiple_of(PITCH_ALIGNMENT).ok_or(Error::InvalidValue)?;
    let addr = rt.allocate(current(), pitch.saturating_mul(height).saturating_mul(depth), 0)?;
    Ok(Pitched { ptr: addr.into(), pitch, width, height })
}
