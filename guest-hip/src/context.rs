//! Contexts. As in AMD's runtime, a context is only another name for its GPU.

use std::cell::Cell;
use std::sync::atomic::Ordering;

use crate::device::{self, check_device};
use crate::entry::api;
use crate::ffi::{Class, Handle, Out, require, require_or};
use crate::status::{Error, Result, Status};

const CONTEXT: Handle = Handle::new(Class::Context, 1);

thread_local! {
    /// The height of this thread's stack of contexts, which are all the same one.
    static DEPTH: Cell<u64> = const { Cell::new(0) };
}

#[unsafe(no_mangle)]
extern "C" fn hipCtxCreate(context: Out<Handle>, flags: u32, device: i32) -> Status {
    api(|rt| {
        require(device == 0)?;
        context.set(CONTEXT)?;
        rt.device_flags.store(flags, Ordering::Relaxed);
        push(CONTEXT)
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipCtxDestroy(context: Handle) -> Status {
    api(|_| require(context == CONTEXT).map(|()| _ = pop()))
}

#[unsafe(no_mangle)]
extern "C" fn hipCtxPushCurrent(context: Handle) -> Status {
    api(|_| push(context))
}

#[unsafe(no_mangle)]
extern "C" fn hipCtxPopCurrent(context: Out<Handle>) -> Status {
    api(|_| pop().map(|()| context.offer(CONTEXT)))
}

#[unsafe(no_mangle)]
extern "C" fn hipCtxSetCurrent(context: Handle) -> Status {
    api(|_| {
        let _ = pop();
        if context.is_null() { Ok(()) } else { push(context) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipCtxGetCurrent(context: Out<Handle>) -> Status {
    api(|_| context.set(CONTEXT))
}

#[unsafe(no_mangle)]
extern "C" fn hipDevicePrimaryCtxRetain(context: Out<Handle>, device: i32) -> Status {
    api(|_| check_device(device).and_then(|()| context.set(CONTEXT)))
}

#[unsafe(no_mangle)]
extern "C" fn hipDevicePrimaryCtxGetState(
    device: i32,
    flags: Out<u32>,
    active: Out<i32>,
) -> Status {
    api(|_| {
        check_device(device)?;
        flags.offer(0);
        active.offer(1);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipDevicePrimaryCtxSetFlags(device: i32, _flags: u32) -> Status {
    api(|_| check_device(device).and(Err(Error::ContextAlreadyInUse)))
}

#[unsafe(no_mangle)]
extern "C" fn hipDevicePrimaryCtxReset(device: i32) -> Status {
    if device == 0 { device::hipDeviceReset() } else { device::hipSetDevice(device) }
}

macro_rules! aliases {
    ($($alias:ident = $call:ident($($arg:ident: $type:ty)?);)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $alias($($arg: $type)?) -> Status {
            device::$call($($arg)?)
        }
    )*};
}

aliases! {
    hipCtxGetDevice = hipGetDevice(device: Out<i32>);
    hipCtxGetFlags = hipGetDeviceFlags(flags: Out<u32>);
    hipCtxSynchronize = hipDeviceSynchronize();
    hipCtxGetCacheConfig = hipDeviceGetCacheConfig(preference: Out<u32>);
    hipCtxSetCacheConfig = hipDeviceSetCacheConfig(preference: u32);
    hipCtxGetSharedMemConfig = hipDeviceGetSharedMemConfig(bank_size: Out<u32>);
    hipCtxSetSharedMemConfig = hipDeviceSetSharedMemConfig(bank_size: u32);
    // The primary context lasts as long as the process, so this only checks the number.
    hipDevicePrimaryCtxRelease = hipSetDevice(device: i32);
}

fn push(context: Handle) -> Result {
    require_or(context == CONTEXT, Error::InvalidContext)?;
    DEPTH.set(DEPTH.get() + 1);
    Ok(())
}

fn pop() -> Result {
    DEPTH.set(DEPTH.get().checked_sub(1).ok_or(Error::InvalidContext)?);
    Ok(())
}
