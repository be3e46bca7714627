//! The allocations that only HIP has.

use evenbeat_guest_common::ffi::{Out, Pitched, Ptr, Size3, require};
use evenbeat_guest_common::memory::{MAPPED, allocate_pitched, malloc_pitch, write_allocation};
use evenbeat_guest_common::status::{Error, Status};

use crate::entry::api;

/// The host can touch signal memory, so that is mapped. The other kinds differ only in caching.
#[unsafe(no_mangle)]
extern "C" fn hipExtMallocWithFlags(ptr: Out<Ptr>, len: u64, flags: u32) -> Status {
    const SIGNAL: u32 = 2;
    api(|rt| match flags {
        SIGNAL if len == 8 => {
            write_allocation(&ptr, len, || rt.allocate_managed(len, flags | MAPPED))
        }
        SIGNAL | 5.. => Err(Error::InvalidValue),
        _ => write_allocation(&ptr, len, || rt.allocate(rt.current(), len, flags)),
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
    api(|rt| {
        require(width > 0 && height > 0 && [4, 8, 16].contains(&element))?;
        malloc_pitch(rt, ptr, pitch, width, height)
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipMalloc3D(pitched: Out<Pitched>, size: Size3) -> Status {
    api(|rt| pitched.check().and_then(|()| pitched.set(allocate_pitched(rt, size)?)))
}
