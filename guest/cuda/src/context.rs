//! The calls on contexts.

use std::cell::RefCell;
use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering};

use evenbeat_core::limits::QUEUE_WAIT;
use evenbeat_guest::{GpuId, Kind, lock};
use evenbeat_guest_common::entry::refuse_call;
use evenbeat_guest_common::ffi::{Handle, In, Out, Ptr, require, require_or};
use evenbeat_guest_common::status::{Error, Result};
use evenbeat_guest_common::stderr::print_once;

use crate::current_context::{context_of, current, primary};
use crate::runtime::Runtime;
use crate::state::contexts::Context;

/// How deep a thread's stack of contexts may be.
const DEPTH: usize = 1 << 16;
const MAP_HOST: u32 = 0x8;
const SYNC_MEMOPS: u32 = 0x80;
const FLAGS: u32 = 0xff;
const API_VERSION: u32 = 3020;

static EXITING: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// The contexts beneath the current one on this thread's stack.
    static BENEATH: RefCell<Vec<Handle>> = const { RefCell::new(Vec::new()) };
}

/// Libraries release their contexts as the process ends, while others still use what is in them.
pub fn watch_exit() {
    extern "C" fn note() {
        EXITING.store(true, Ordering::Relaxed);
    }
    static HANDLER: Once = Once::new();
    // SAFETY: the handler lives as long as the process, since the library is never unloaded.
    HANDLER.call_once(|| _ = unsafe { libc::atexit(note) });
}

impl Runtime {
    /// Ends a context, and gives it. Its libraries' destructors run first, and may still use it.
    fn close(&self, context: Handle) -> Result<Context> {
        let storage = self.with_context(context, |it| std::mem::take(&mut it.storage))?;
        storage.destroy(context);
        // After a fault there is nothing to wait for, and the context still ends.
        let _ = self.wait_for_context(context);
        self.unload_modules_of(context);
        lock(&self.contexts.live).remove(&context).ok_or(Error::ContextIsDestroyed)
    }

    /// Waits for a context's work. Another's may be polling for what the program does next.
    fn wait_for_context(&self, context: Handle) -> Result {
        let null = self.null_stream_of(context)?;
        let streams = self.process.streams();
        Ok(match self.has_other_context(context) {
            true => streams.synchronize_context(null),
            false => streams.synchronize_gpu(null.gpu()),
        }?)
    }

    /// Waits for a context's work, and frees an allocation.
    pub fn free_in(&self, context: Handle, ptr: Ptr) -> Result {
        if !self.has_other_context(context) {
            return self.free(ptr);
        }
        if self.gpu_of(context).is_ok() {
            self.wait_for_context(context)?;
        }
        let buffer = self.locate(ptr)?.buffer;
        if buffer.kind != Kind::Device {
            return self.wait_for_all_on(buffer.gpu).and_then(|()| self.free(ptr));
        }
        self.has_late_frees.store(true, Ordering::Relaxed);
        self.free_with(ptr, |addr| self.process.memory().free_soon(addr))
    }

    /// Comes before a call that waits for every context on this thread's GPU.
    pub fn wait_for_other_contexts(&self) -> Result {
        let has_any = self.context().ok().filter(|_| self.has_other_context(Handle::NULL));
        let Some(gpu) = has_any else { return Ok(()) };
        self.wait_for_context(Handle::NULL).and_then(|()| self.wait_for_all_on(gpu))
    }

    /// Gives up if a context seems to be polling for the program.
    fn wait_for_all_on(&self, gpu: GpuId) -> Result {
        let has_ended = self.process.streams().drain_gpu(gpu, QUEUE_WAIT)?;
        if !has_ended {
            print_once(
                "freeing memory that any context may use has waited 5 minutes for another context's \
                 work, which may be polling for this thread; free it once that has ended",
            );
        }
        require_or(has_ended, Error::LaunchFailure)
    }

    fn reset_primary(&self, gpu: GpuId) -> Result {
        if EXITING.load(Ordering::Relaxed) || self.close(primary(gpu)).is_err() {
            return Ok(());
        }
        self.contexts.primary_ids[gpu.index()].store(0, Ordering::Release);
        if self.has_other_context(primary(gpu)) {
            return Ok(());
        }
        let managed = self.forget_code_on(gpu);
        self.reset(gpu, |ptr| managed.contains(&ptr))
    }
}

pub fn retain_primary(rt: &Runtime, context: Out<Handle>, device: i32) -> Result {
    let gpu = context.check().and(rt.gpu(device))?;
    let mut retained = lock(&rt.contexts.retained);
    let id = &rt.contexts.primary_ids[gpu.index()];
    retained[gpu.index()] += 1;
    if id.load(Ordering::Acquire) == 0 {
        id.store(rt.contexts.open(primary(gpu), 0), Ordering::Release);
    }
    context.set(primary(gpu))
}

pub fn release_primary(rt: &Runtime, device: i32) -> Result {
    let gpu = rt.gpu(device)?;
    let mut retained = lock(&rt.contexts.retained);
    let left = retained[gpu.index()].checked_sub(1).ok_or(Error::InvalidContext)?;
    retained[gpu.index()] = left;
    drop(retained);
    if left == 0 { rt.reset_primary(gpu) } else { Ok(()) }
}

pub fn reset_primary(rt: &Runtime, device: i32) -> Result {
    rt.reset_primary(rt.gpu(device)?)
}

pub fn get_primary_state(rt: &Runtime, device: i32, flags: Out<u32>, active: Out<u32>) -> Result {
    let gpu = rt.gpu(device)?;
    flags.set(rt.device(gpu).flags.load(Ordering::Relaxed))?;
    active.set((rt.contexts.primary_ids[gpu.index()].load(Ordering::Acquire) != 0).into())
}

/// Most flags say how a thread should wait. They are kept, and every wait sleeps.
pub fn set_primary_flags(rt: &Runtime, device: i32, flags: u32) -> Result {
    let gpu = check_flags(flags).and(rt.gpu(device))?;
    rt.device(gpu).flags.store(flags & !MAP_HOST, Ordering::Relaxed);
    Ok(())
}

/// The front of `CUctxCreateParams`.
#[repr(C)]
pub struct CreateParams {
    affinities: Ptr,
    affinity_count: u32,
    graphics: Ptr,
}

pub fn create(
    rt: &Runtime,
    context: Out<Handle>,
    params: In<CreateParams>,
    flags: u32,
    device: i32,
) -> Result {
    if params.get().is_ok_and(|it| it.affinity_count > 0 || !it.graphics.is_null()) {
        return Err(refuse_call("with affinities or for graphics"));
    }
    let gpu = context.check().and(check_flags(flags)).and(rt.gpu(device))?;
    let handle = context_of(rt.process.streams().create_context(gpu)?);
    rt.contexts.open(handle, flags);
    push(rt, handle).and(context.set(handle))
}

pub fn create_with_affinities(
    rt: &Runtime,
    context: Out<Handle>,
    affinities: Ptr,
    affinity_count: u32,
    flags: u32,
    device: i32,
) -> Result {
    let params = CreateParams { affinities, affinity_count, graphics: Ptr::NULL };
    create(rt, context, In::at(Ptr::of(&params)), flags, device)
}

pub fn destroy(rt: &Runtime, context: Handle) -> Result {
    require(!context.is_null())?;
    let null = rt.null_stream_of(context)?;
    require_or(context != primary(null.gpu()), Error::InvalidContext)?;
    rt.wait_for_context(context)?;
    for (ptr, id) in rt.close(context)?.allocations {
        if rt.locate(ptr).is_ok_and(|pos| pos.buffer.id == id) {
            rt.free_in(context, ptr)?;
        }
    }
    rt.streams_in(null).into_iter().try_for_each(|stream| rt.destroy_stream(stream))?;
    rt.process.streams().destroy(null)?;
    if current() == context { pop(rt, Out::NULL) } else { Ok(()) }
}

pub fn push(rt: &Runtime, context: Handle) -> Result {
    require(!context.is_null()).and(rt.parse(context))?;
    let pushed = BENEATH.try_with(|stack| {
        let mut stack = stack.borrow_mut();
        (stack.len() < DEPTH).then(|| stack.push(current()))
    });
    pushed.ok().flatten().ok_or(Error::OutOfMemory)?;
    rt.enter(context)
}

pub fn pop(rt: &Runtime, context: Out<Handle>) -> Result {
    require_or(!current().is_null(), Error::InvalidContext)?;
    context.set_optional(current());
    let beneath = BENEATH.try_with(|stack| stack.borrow_mut().pop());
    rt.enter(beneath.ok().flatten().unwrap_or_default())
}

pub fn set_current(rt: &Runtime, context: Handle) -> Result {
    match context.is_null() && !current().is_null() {
        true => pop(rt, Out::NULL),
        false => rt.enter(context),
    }
}

pub fn get_current(_: &Runtime, context: Out<Handle>) -> Result {
    context.set(current())
}

pub fn get_device(rt: &Runtime, device: Out<i32>, context: Handle) -> Result {
    device.set(rt.ordinal(rt.gpu_of(context)?))
}

pub fn get_id(rt: &Runtime, context: Handle, id: Out<u64>) -> Result {
    id.set(rt.with_context(context, |it| it.id)?)
}

pub fn get_api_version(rt: &Runtime, context: Handle, version: Out<u32>) -> Result {
    // This code tells the runtime to retain a primary context again.
    rt.gpu_of(context).or(Err(Error::InvalidContext))?;
    version.set(API_VERSION)
}

pub fn get_flags(rt: &Runtime, flags: Out<u32>) -> Result {
    flags.set(current_flags(rt)?)
}

pub fn syncs_memops(rt: &Runtime) -> bool {
    current_flags(rt).is_ok_and(|flags| flags & SYNC_MEMOPS != 0)
}

pub fn set_flags(rt: &Runtime, flags: u32) -> Result {
    let gpu = check_flags(flags).and(rt.context())?;
    match current() == primary(gpu) {
        true => set_primary_flags(rt, rt.ordinal(gpu), flags),
        false => rt.with_context(current(), |it| it.flags = flags),
    }
}

pub fn synchronize(rt: &Runtime, context: Handle) -> Result {
    match rt.has_other_context(context) {
        true => rt.synchronize_context(rt.null_stream_of(context)?),
        false => rt.synchronize(rt.gpu_of(context)?),
    }
}

pub fn get_cache_preference(rt: &Runtime, preference: Out<u32>) -> Result {
    preference.set(rt.contexts.cache_preference.load(Ordering::Relaxed))
}

/// It is a hint, which is kept for the program to read back.
pub fn set_cache_preference(rt: &Runtime, preference: u32) -> Result {
    require(preference <= 3)
        .map(|()| rt.contexts.cache_preference.store(preference, Ordering::Relaxed))
}

fn current_flags(rt: &Runtime) -> Result<u32> {
    let gpu = rt.context()?;
    match current() == primary(gpu) {
        true => Ok(rt.device(gpu).flags.load(Ordering::Relaxed) | MAP_HOST),
        false => rt.with_context(current(), |it| it.flags),
    }
}

fn check_flags(flags: u32) -> Result {
    require(flags <= FLAGS && (flags & 0x7).count_ones() <= 1)
}
