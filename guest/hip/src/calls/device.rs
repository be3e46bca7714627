//! Choosing and resetting a GPU, its settings, and its peers.
//!
//! No kernel can reach another GPU's memory: the bus would show each access. Copies can.

use std::sync::atomic::Ordering;

use evenbeat_core::device::{AmdArchitecture, Limit};
use evenbeat_guest::lock;
use evenbeat_guest_common::entry::refuse;
use evenbeat_guest_common::ffi::{In, Out, require, require_or};
use evenbeat_guest_common::gpu_choice::make_current;
use evenbeat_guest_common::status::{Error, Result, Status};

use crate::entry::{api, local};
use crate::runtime::Runtime;

const LIMIT_STACK: u32 = 0;
const LIMIT_PRINTF: u32 = 1;
const LIMIT_HEAP: u32 = 2;
/// What AMD's runtime, at the other end, gives each thread of a kernel that recurses, unless told.
const STACK_BYTES: u64 = 1024;

#[unsafe(no_mangle)]
extern "C" fn hipInit(flags: u32) -> Status {
    api(|_| require(flags == 0))
}

#[unsafe(no_mangle)]
extern "C" fn hipGetDeviceCount(count: Out<i32>) -> Status {
    local(|| {
        count.set(0)?;
        let rt = Runtime::get()?;
        count.set(rt.gpus().count() as i32)?;
        require_or(rt.gpus().count() > 0, Error::NoDevice)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipGetDevice(device: Out<i32>) -> Status {
    api(|rt| device.set(rt.ordinal(rt.current())))
}

#[unsafe(no_mangle)]
pub extern "C" fn hipSetDevice(device: i32) -> Status {
    api(|rt| rt.gpu(device).map(make_current))
}

#[unsafe(no_mangle)]
extern "C" fn hipSetValidDevices(devices: In<i32>, count: i32) -> Status {
    api(|rt| {
        let count = usize::try_from(count).ok().filter(|&count| count <= rt.gpus().count());
        let devices = match count.ok_or(Error::InvalidValue)? {
            0 => &[],
            count => devices.array(count)?,
        };
        let gpus = devices.iter().map(|&device| rt.gpu(device)).collect::<Result<Vec<_>>>()?;
        make_current(gpus.first().copied().unwrap_or(rt.current()));
        Ok(())
    })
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
    api(|rt| rt.synchronize(rt.current()))
}

#[unsafe(no_mangle)]
extern "C" fn hipDeviceReset() -> Status {
    api(|rt| rt.reset(rt.current()))
}

/// The flags say how a thread should wait. They are kept, and every wait sleeps.
#[unsafe(no_mangle)]
extern "C" fn hipSetDeviceFlags(flags: u32) -> Status {
    const WAITING: u32 = 0x7;
    const ALWAYS_MET: u32 = 0x18;
    api(|rt| {
        require((flags & WAITING).count_ones() <= 1 && flags & !(WAITING | ALWAYS_MET) == 0)?;
        rt.device(rt.current()).flags.store(flags & WAITING, Ordering::Relaxed);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipGetDeviceFlags(flags: Out<u32>) -> Status {
    api(|rt| flags.set(rt.device(rt.current()).flags.load(Ordering::Relaxed)))
}

#[unsafe(no_mangle)]
extern "C" fn hipDeviceComputeCapability(major: Out<u32>, minor: Out<u32>, device: i32) -> Status {
    api(|rt| {
        let architecture = AmdArchitecture::of(&rt.info(device)?.arch);
        minor.check()?;
        major.set(architecture.major).and_then(|()| minor.set(architecture.minor))
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipDeviceGetLimit(value: Out<u64>, limit: u32) -> Status {
    api(|rt| {
        let default = match value.check().map(|()| limit)? {
            LIMIT_STACK => STACK_BYTES,
            LIMIT_PRINTF => return Err(Error::UnsupportedLimit),
            LIMIT_HEAP => rt.process.gpu(rt.current()).arena.len,
            _ => return Err(Error::InvalidValue),
        };
        value.set(lock(&rt.limits).get(&(rt.current(), limit)).copied().unwrap_or(default))
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipDeviceSetLimit(limit: u32, value: u64) -> Status {
    api(|rt| {
        match limit {
            LIMIT_STACK if value <= STACK_BYTES => {}
            LIMIT_STACK => rt.raise_limit(rt.current(), Limit::Stack, value)?,
            LIMIT_PRINTF => return Err(Error::UnsupportedLimit),
            LIMIT_HEAP => rt.raise_limit(rt.current(), Limit::Heap, value)?,
            _ => return Err(Error::InvalidValue),
        }
        lock(&rt.limits).insert((rt.current(), limit), value);
        Ok(())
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
extern "C" fn hipDeviceEnablePeerAccess(_peer: i32, flags: u32) -> Status {
    api(|_| require(flags == 0).and(Err(Error::InvalidDevice)))
}

#[unsafe(no_mangle)]
extern "C" fn hipDeviceDisablePeerAccess(_peer: i32) -> Status {
    api(|_| Err(Error::InvalidDevice))
}

#[unsafe(no_mangle)]
extern "C" fn hipDeviceGetP2PAttribute(value: Out<i32>, which: u32, from: i32, to: i32) -> Status {
    api(|rt| {
        value.check().and(rt.gpu(from)).and(rt.gpu(to))?;
        require_or(from != to, Error::InvalidDevice)?;
        require(which <= 3).and_then(|()| value.set(0))
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipExtGetLinkTypeAndHopCount(
    a: i32,
    b: i32,
    kind: Out<u32>,
    hops: Out<u32>,
) -> Status {
    api(|rt| {
        require(!kind.is_null() && !hops.is_null() && a != b && a >= 0 && b >= 0)?;
        rt.gpu(a).and(rt.gpu(b))?;
        Err(refuse("hipExtGetLinkTypeAndHopCount"))
    })
}
