//! Choosing and resetting the GPU, its settings, and its peers, of which it has none.

use std::sync::atomic::Ordering;

use evenbeat_guest::{Kind, lock};

use crate::entry::{api, local, refuse};
use crate::ffi::{In, Out, require, require_or};
use crate::properties::Architecture;
use crate::registry::REGISTRY;
use crate::runtime::Runtime;
use crate::status::{Error, Result, Status};

/// A remote GPU is on no bus of this machine.
const PCI_BUS_ID: &str = "0000:00:00.0";
pub const UUID: [u8; 16] = *b"evenbeat-gpu-000";

const LIMIT_STACK: u32 = 0;
const LIMIT_PRINTF: u32 = 1;
const LIMIT_HEAP: u32 = 2;
/// What AMD's runtime, at the other end, gives each thread of a kernel that recurses.
const STACK_BYTES: u64 = 1024;

/// A session has one GPU.
pub fn check_device(device: i32) -> Result {
    require_or(device == 0, Error::InvalidDevice)
}

#[unsafe(no_mangle)]
extern "C" fn hipInit(flags: u32) -> Status {
    api(|_| require(flags == 0))
}

#[unsafe(no_mangle)]
extern "C" fn hipGetDeviceCount(count: Out<i32>) -> Status {
    local(|| {
        count.set(0)?;
        Runtime::get()?;
        count.set(1)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipGetDevice(device: Out<i32>) -> Status {
    api(|_| device.set(0))
}

#[unsafe(no_mangle)]
pub extern "C" fn hipSetDevice(device: i32) -> Status {
    api(|_| check_device(device))
}

#[unsafe(no_mangle)]
extern "C" fn hipSetValidDevices(devices: In<i32>, count: i32) -> Status {
    api(|_| match count {
        0 => Ok(()),
        1 => check_device(*devices.get()?),
        _ => Err(Error::InvalidValue),
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipDeviceGet(device: Out<i32>, ordinal: i32) -> Status {
    api(|_| device.check().and(check_device(ordinal)).and_then(|()| device.set(0)))
}

#[unsafe(no_mangle)]
extern "C" fn hipChooseDevice(device: Out<i32>, wanted: In<u8>) -> Status {
    api(|_| wanted.get().and_then(|_| device.set(0)))
}

#[unsafe(no_mangle)]
extern "C" fn hipChooseDeviceR0000(device: Out<i32>, wanted: In<u8>) -> Status {
    hipChooseDevice(device, wanted)
}

#[unsafe(no_mangle)]
extern "C" fn hipChooseDeviceR0600(device: Out<i32>, wanted: In<u8>) -> Status {
    hipChooseDevice(device, wanted)
}

#[unsafe(no_mangle)]
pub extern "C" fn hipDeviceSynchronize() -> Status {
    api(|rt| {
        rt.process.synchronize()?;
        rt.trim_pools()
    })
}

/// Modules stay, and so do `__managed__` variables.
#[unsafe(no_mangle)]
pub extern "C" fn hipDeviceReset() -> Status {
    api(|rt| {
        rt.process.synchronize()?;
        let streams: Vec<_> = lock(&rt.streams).keys().copied().collect();
        streams.into_iter().try_for_each(|stream| rt.destroy_stream(stream))?;
        lock(&rt.pools).forget_all(rt)?;
        *lock(&rt.virtual_memory) = Default::default();
        lock(&rt.notes).clear();
        for buffer in rt.process.all_buffers()? {
            match buffer.kind {
                Kind::Global => {}
                Kind::Managed if lock(&REGISTRY).is_managed(buffer.extent.addr.into()) => {}
                Kind::Registered => rt.process.unregister(buffer.extent.addr)?,
                _ => rt.process.free(buffer.extent.addr)?,
            }
        }
        rt.device_flags.store(0, Ordering::Relaxed);
        Ok(())
    })
}

/// The flags say how a thread should wait. They are kept, and every wait sleeps.
#[unsafe(no_mangle)]
extern "C" fn hipSetDeviceFlags(flags: u32) -> Status {
    const WAITING: u32 = 0x7;
    const ALWAYS_MET: u32 = 0x18;
    api(|rt| {
        require((flags & WAITING).count_ones() <= 1 && flags & !(WAITING | ALWAYS_MET) == 0)?;
        rt.device_flags.store(flags & WAITING, Ordering::Relaxed);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipGetDeviceFlags(flags: Out<u32>) -> Status {
    api(|rt| flags.set(rt.device_flags.load(Ordering::Relaxed)))
}

#[unsafe(no_mangle)]
extern "C" fn hipDeviceGetName(name: Out<u8>, room: i32, device: i32) -> Status {
    api(|rt| {
        check_device(device)?;
        name.set_text(&rt.process.gpu().name, room.try_into().unwrap_or(0))
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipDeviceGetUuid(uuid: Out<[u8; 16]>, device: i32) -> Status {
    api(|_| check_device(device).and_then(|()| uuid.set(UUID)))
}

#[unsafe(no_mangle)]
extern "C" fn hipDeviceTotalMem(bytes: Out<u64>, device: i32) -> Status {
    api(|rt| check_device(device).and_then(|()| bytes.set(rt.process.gpu().arena.len)))
}

#[unsafe(no_mangle)]
extern "C" fn hipDeviceComputeCapability(major: Out<u32>, minor: Out<u32>, device: i32) -> Status {
    api(|rt| {
        check_device(device).and(minor.check())?;
        let architecture = Architecture::of(&rt.process.gpu().arch);
        major.set(architecture.major).and_then(|()| minor.set(architecture.minor))
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipDeviceGetPCIBusId(id: Out<u8>, room: i32, device: i32) -> Status {
    api(|_| {
        let room = room.try_into().unwrap_or(0);
        check_device(device)?;
        id.set_text(PCI_BUS_ID, room).and(require(room > PCI_BUS_ID.len()))
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipDeviceGetByPCIBusId(device: Out<i32>, id: In<u8>) -> Status {
    api(|_| require(id.name()? == PCI_BUS_ID).and_then(|()| device.set(0)))
}

#[unsafe(no_mangle)]
extern "C" fn hipDeviceGetLimit(value: Out<u64>, limit: u32) -> Status {
    api(|rt| match value.check().map(|()| limit)? {
        LIMIT_STACK => value.set(STACK_BYTES),
        LIMIT_PRINTF => Err(Error::UnsupportedLimit),
        LIMIT_HEAP => value.set(rt.process.gpu().arena.len),
        _ => Err(Error::InvalidValue),
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipDeviceSetLimit(limit: u32, value: u64) -> Status {
    api(|_| match limit {
        LIMIT_STACK if value <= STACK_BYTES => Ok(()),
        LIMIT_STACK => Err(refuse("hipDeviceSetLimit with a larger stack")),
        LIMIT_PRINTF => Err(Error::UnsupportedLimit),
        LIMIT_HEAP => Err(refuse("hipDeviceSetLimit with a heap for device-side malloc")),
        _ => Err(Error::InvalidValue),
    })
}

/// AMD's GPUs have one layout of cache and of shared memory, so a preference changes nothing.
#[unsafe(no_mangle)]
pub extern "C" fn hipDeviceSetCacheConfig(preference: u32) -> Status {
    api(|_| require(preference <= 3))
}

#[unsafe(no_mangle)]
pub extern "C" fn hipDeviceGetCacheConfig(preference: Out<u32>) -> Status {
    api(|_| preference.set(0))
}

#[unsafe(no_mangle)]
pub extern "C" fn hipDeviceSetSharedMemConfig(bank_size: u32) -> Status {
    api(|_| require(bank_size <= 2))
}

#[unsafe(no_mangle)]
pub extern "C" fn hipDeviceGetSharedMemConfig(bank_size: Out<u32>) -> Status {
    const FOUR_BYTES: u32 = 1;
    api(|_| bank_size.set(FOUR_BYTES))
}

#[unsafe(no_mangle)]
extern "C" fn hipDeviceCanAccessPeer(can: Out<i32>, device: i32, peer: i32) -> Status {
    api(|_| {
        can.check().and(require_or(device == peer, Error::InvalidDevice))?;
        can.set(0)
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipDeviceEnablePeerAccess(_peer: i32, flags: u32) -> Status {
    api(|_| require(flags == 0).and(Err(Error::InvalidDevice)))
}

#[unsafe(no_mangle)]
extern "C" fn hipDeviceDisablePeerAccess(_peer: i32) -> Status {
    api(|_| Err(Error::InvalidDevice))
}

#[unsafe(no_mangle)]
extern "C" fn hipDeviceGetP2PAttribute(
    value: Out<i32>,
    _which: u32,
    _from: i32,
    _to: i32,
) -> Status {
    api(|_| value.check().and(Err(Error::InvalidDevice)))
}

#[unsafe(no_mangle)]
extern "C" fn hipExtGetLinkTypeAndHopCount(
    a: i32,
    b: i32,
    kind: Out<u32>,
    hops: Out<u32>,
) -> Status {
    api(|_| {
        require(!kind.is_null() && !hops.is_null() && a != b && a >= 0 && b >= 0)?;
        Err(Error::InvalidDevice)
    })
}

/// `hipChannelFormatDesc`. Making one needs no texture.
#[repr(C)]
struct ChannelFormat([i32; 5]);

#[unsafe(no_mangle)]
extern "C" fn hipCreateChannelDesc(x: i32, y: i32, z: i32, w: i32, kind: i32) -> ChannelFormat {
    ChannelFormat([x, y, z, w, kind])
}
