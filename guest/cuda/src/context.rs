//! Contexts. All of a GPU's contexts share its memory and its null stream.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};
use std::sync::{Mutex, Once};

use evenbeat_guest::{GpuId, lock};
use evenbeat_guest_common::devices::make_current;
use evenbeat_guest_common::entry::refuse_call;
use evenbeat_guest_common::ffi::{Class, Handle, In, Out, Ptr, require, require_or};
use evenbeat_guest_common::status::{Error, Result};

use crate::runtime::Runtime;
use crate::undocumented::Storage;

/// How deep a thread's stack of contexts may be.
const DEPTH: usize = 1 << 16;
/// A handle holds its GPU below a number, which is zero for the primary context.
const GPU_BITS: u32 = 8;
const MAP_HOST: u32 = 0x8;
const FLAGS: u32 = 0xff;
const API_VERSION: u32 = 3020;

static EXITING: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// It has no destructor, so calls work in the thread's other destructors.
    static CURRENT: Cell<Handle> = const { Cell::new(Handle::NULL) };
    static BENEATH: RefCell<Vec<Handle>> = const { RefCell::new(Vec::new()) };
}

pub struct Contexts {
    /// For each GPU, the ID of its primary context, or zero while that is not active.
    primary_ids: Vec<AtomicU64>,
    retained: Mutex<Vec<u64>>,
    live: Mutex<HashMap<Handle, Context>>,
    last_id: AtomicU64,
    cache_preference: AtomicU32,
}

#[derive(Default)]
pub struct Context {
    id: u64,
    /// Those of a primary context are its GPU's, since they can be set before it is active.
    flags: u32,
    pub limits: BTreeMap<usize, u64>,
    /// What goes with it, unless it is primary: allocations with their buffers' numbers.
    allocations: HashMap<Ptr, u64>,
    pub storage: Storage,
}

impl Contexts {
    pub fn new(gpus: usize) -> Self {
        Self {
            primary_ids: (0..gpus).map(|_| AtomicU64::new(0)).collect(),
            retained: Mutex::new(vec![0; gpus]),
            live: Mutex::default(),
            last_id: AtomicU64::new(0),
            cache_preference: AtomicU32::new(0),
        }
    }

    fn open(&self, handle: impl FnOnce(u64) -> Handle, flags: u32) -> (Handle, u64) {
        let id = self.last_id.fetch_add(1, Ordering::Relaxed) + 1;
        let handle = handle(id);
        lock(&self.live).insert(handle, Context { id, flags, ..Context::default() });
        (handle, id)
    }
}

pub fn primary(gpu: GpuId) -> Handle {
    Handle::new(Class::Context, gpu.0.into())
}

pub fn current() -> Handle {
    CURRENT.get()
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
    /// The GPU of this thread's context.
    pub fn context(&self) -> Result<GpuId> {
        self.gpu_of(Handle::NULL)
    }

    /// The GPU of a context that is live. Null stands for this thread's, here and below.
    pub fn gpu_of(&self, context: Handle) -> Result<GpuId> {
        let (context, gpu) = self.parse(context)?;
        let is_live = match context == primary(gpu) {
            true => self.contexts.primary_ids[gpu.index()].load(Ordering::Acquire) != 0,
            false => lock(&self.contexts.live).contains_key(&context),
        };
        require_or(is_live, Error::ContextIsDestroyed).map(|()| gpu)
    }

    pub fn with_context<T>(
        &self,
        context: Handle,
        visit: impl FnOnce(&mut Context) -> T,
    ) -> Result<T> {
        let (context, _) = self.parse(context)?;
        lock(&self.contexts.live).get_mut(&context).map(visit).ok_or(Error::ContextIsDestroyed)
    }

    /// The context that a thing on a GPU counts as being in: this thread's, if that is on the GPU.
    pub fn context_on(&self, gpu: GpuId) -> Handle {
        if self.context() == Ok(gpu) { current() } else { primary(gpu) }
    }

    /// Has an allocation go with this thread's context.
    pub fn adopt(&self, ptr: Ptr) -> Result {
        let buffer = self.place(ptr)?.buffer;
        if current() == primary(buffer.gpu) {
            return Ok(());
        }
        self.with_context(current(), |context| _ = context.allocations.insert(ptr, buffer.id))
    }

    fn parse(&self, context: Handle) -> Result<(Handle, GpuId)> {
        let context = if context.is_null() { current() } else { context };
        let gpu = GpuId(context.number(Class::Context).ok_or(Error::InvalidContext)? as u8);
        require_or(gpu.index() < self.process.gpus().len(), Error::InvalidContext)?;
        Ok((context, gpu))
    }

    fn enter(&self, context: Handle) -> Result {
        if !context.is_null() {
            make_current(self.parse(context)?.1);
        }
        CURRENT.set(context);
        Ok(())
    }

    /// Ends a context, and gives it. Its libraries' destructors run first, and may still use it.
    fn close(&self, context: Handle) -> Result<Context> {
        let storage = self.with_context(context, |it| std::mem::take(&mut it.storage))?;
        storage.destroy(context);
        self.unload_modules_of(context);
        lock(&self.contexts.live).remove(&context).ok_or(Error::ContextIsDestroyed)
    }

    fn reset_primary(&self, gpu: GpuId) -> Result {
        if EXITING.load(Ordering::Relaxed) || self.close(primary(gpu)).is_err() {
            return Ok(());
        }
        self.contexts.primary_ids[gpu.index()].store(0, Ordering::Release);
        let shares_the_gpu = |other: &Handle| self.parse(*other).is_ok_and(|(_, on)| on == gpu);
        if lock(&self.contexts.live).keys().any(shares_the_gpu) {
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
        id.store(rt.contexts.open(|_| primary(gpu), 0).1, Ordering::Release);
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

/// The flags say how a thread should wait. They are kept, and every wait sleeps.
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
    let handle = |id: u64| Handle::new(Class::Context, id << GPU_BITS | u64::from(gpu.0));
    let (handle, _) = rt.contexts.open(handle, flags);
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
    let gpu = rt.gpu_of(context)?;
    require_or(context != primary(gpu), Error::InvalidContext)?;
    rt.process.streams().synchronize_gpu(gpu)?;
    for (ptr, id) in rt.close(context)?.allocations {
        if rt.place(ptr).is_ok_and(|place| place.buffer.id == id) {
            rt.free(ptr)?;
        }
    }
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
    context.offer(current());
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
    let gpu = rt.context()?;
    flags.set(match current() == primary(gpu) {
        true => rt.device(gpu).flags.load(Ordering::Relaxed) | MAP_HOST,
        false => rt.with_context(current(), |it| it.flags)?,
    })
}

pub fn set_flags(rt: &Runtime, flags: u32) -> Result {
    let gpu = check_flags(flags).and(rt.context())?;
    match current() == primary(gpu) {
        true => set_primary_flags(rt, rt.ordinal(gpu), flags),
        false => rt.with_context(current(), |it| it.flags = flags),
    }
}

pub fn synchronize(rt: &Runtime, context: Handle) -> Result {
    rt.synchronize(rt.gpu_of(context)?)
}

pub fn get_cache_preference(rt: &Runtime, preference: Out<u32>) -> Result {
    preference.set(rt.contexts.cache_preference.load(Ordering::Relaxed))
}

/// It is a hint, which is kept for the program to read back.
pub fn set_cache_preference(rt: &Runtime, preference: u32) -> Result {
    require(preference <= 3)
        .map(|()| rt.contexts.cache_preference.store(preference, Ordering::Relaxed))
}

fn check_flags(flags: u32) -> Result {
    require(flags <= FLAGS && (flags & 0x7).count_ones() <= 1)
}
