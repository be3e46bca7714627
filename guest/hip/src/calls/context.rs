//! Contexts. As in AMD's runtime, a context is only another name for its GPU.

use std::cell::RefCell;
use std::sync::atomic::Ordering;

use evenbeat_guest::GpuId;
use evenbeat_guest_common::ffi::{Class, Handle, Out};
use evenbeat_guest_common::gpu_choice::make_current;
use evenbeat_guest_common::status::{Error, Result, Status};

use super::device;
use crate::entry::api;
use crate::runtime::Runtime;

/// How deep a thread's stack of contexts may be.
const DEPTH: usize = 1 << 16;

thread_local! {
    /// The GPU that was current before each push.
    static BENEATH: RefCell<Vec<GpuId>> = const { RefCell::new(Vec::new()) };
}

#[unsafe(no_mangle)]
extern "C" fn hipCtxCreate(context: Out<Handle>, flags: u32, device: i32) -> Status {
    api(|rt| {
        let gpu = rt.gpu(device).or(Err(Error::InvalidValue))?;
        context.set(context_of(gpu))?;
        rt.device(gpu).flags.store(flags, Ordering::Relaxed);
        push(rt, gpu)
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipCtxDestroy(context: Handle) -> Status {
    api(|rt| {
        if gpu_of(rt, context).or(Err(Error::InvalidValue))? == rt.current() {
            let _ = pop(rt);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipCtxPushCurrent(context: Handle) -> Status {
    api(|rt| push(rt, gpu_of(rt, context)?))
}

#[unsafe(no_mangle)]
extern "C" fn hipCtxPopCurrent(context: Out<Handle>) -> Status {
    api(|rt| pop(rt).map(|gpu| context.set_optional(context_of(gpu))))
}

#[unsafe(no_mangle)]
extern "C" fn hipCtxSetCurrent(context: Handle) -> Status {
    api(|rt| {
        let _ = pop(rt);
        if context.is_null() { Ok(()) } else { push(rt, gpu_of(rt, context)?) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipCtxGetCurrent(context: Out<Handle>) -> Status {
    api(|rt| context.set(context_of(rt.current())))
}

#[unsafe(no_mangle)]
extern "C" fn hipDevicePrimaryCtxRetain(context: Out<Handle>, device: i32) -> Status {
    api(|rt| context.set(context_of(rt.gpu(device)?)))
}

/// The primary context lasts as long as the process, so this only checks the number.
#[unsafe(no_mangle)]
extern "C" fn hipDevicePrimaryCtxRelease(device: i32) -> Status {
    api(|rt| rt.gpu(device).map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn hipDevicePrimaryCtxGetState(
    device: i32,
    flags: Out<u32>,
    active: Out<i32>,
) -> Status {
    api(|rt| {
        rt.gpu(device)?;
        flags.set_optional(0);
        active.set_optional(1);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipDevicePrimaryCtxSetFlags(device: i32, _flags: u32) -> Status {
    api(|rt| rt.gpu(device).and(Err(Error::ContextAlreadyInUse)))
}

#[unsafe(no_mangle)]
extern "C" fn hipDevicePrimaryCtxReset(device: i32) -> Status {
    api(|rt| rt.reset(rt.gpu(device)?))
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
}

fn context_of(gpu: GpuId) -> Handle {
    Handle::new(Class::Context, u64::from(gpu.0) + 1)
}

fn gpu_of(rt: &Runtime, context: Handle) -> Result<GpuId> {
    rt.gpus().find(|&gpu| context_of(gpu) == context).ok_or(Error::InvalidContext)
}

fn push(rt: &Runtime, gpu: GpuId) -> Result {
    let pushed =
        BENEATH.with_borrow_mut(|stack| (stack.len() < DEPTH).then(|| stack.push(rt.current())));
    pushed.map(|()| make_current(gpu)).ok_or(Error::OutOfMemory)
}

/// Gives the GPU that was current.
fn pop(rt: &Runtime) -> Result<GpuId> {
    let popped = rt.current();
    make_current(BENEATH.with_borrow_mut(Vec::pop).ok_or(Error::InvalidContext)?);
    Ok(popped)
}
