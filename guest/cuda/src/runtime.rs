//! The shared runtime, with the state that only CUDA keeps.

use std::collections::HashMap;
use std::ops::Deref;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, RwLock};

use evenbeat_guest::{GpuId, StreamId, lock};
use evenbeat_guest_common::abi::{Abi, VendorHooks};
use evenbeat_guest_common::ffi::{Handle, Ptr, require_or};
use evenbeat_guest_common::gpu_choice::make_current;
use evenbeat_guest_common::runtime::Runtime as Shared;
use evenbeat_guest_common::status::{Error, Result};

use crate::current_context::{current, null_of, primary, set_thread_context};
use crate::state::code::Code;
use crate::state::contexts::{Context, Contexts};
use crate::state::{Link, StreamHints};

/// The latest CUDA whose calls this library has.
pub const VERSION: u32 = 13000;

static HOOKS: VendorHooks = VendorHooks {
    abi: || Abi::Cuda,
    null_stream: || Runtime::initialised()?.null_stream_of(Handle::NULL).map(Some),
    syncs_memops: || Runtime::initialised().is_ok_and(crate::context::syncs_memops),
    array_rows: crate::array::rows,
};

pub struct Runtime {
    shared: &'static Shared,
    /// Whether this process has called `cuInit`.
    pub initialised: AtomicBool,
    pub contexts: Contexts,
    pub code: RwLock<Code>,
    pub stream_hints: Mutex<StreamHints>,
    pub links: Mutex<HashMap<Handle, Link>>,
}

impl Runtime {
    /// Attaches at the first call, and at the first call in a forked child.
    pub fn get() -> Result<&'static Self> {
        Shared::get(&HOOKS).map(Self::of)
    }

    /// Fails until this process has called `cuInit`.
    pub fn initialised() -> Result<&'static Self> {
        let runtime = Shared::attached().map(Self::of);
        runtime.filter(|it| it.initialised.load(Ordering::Acquire)).ok_or(Error::NotInitialized)
    }

    /// The latest CUDA that both this library and every server's driver support.
    pub fn version(&self) -> u32 {
        self.process.gpus().iter().map(|gpu| gpu.nvidia.version).fold(VERSION, u32::min)
    }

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

    /// The null stream of a context that is live.
    pub fn null_stream_of(&self, context: Handle) -> Result<StreamId> {
        self.gpu_of(context)?;
        null_of(if context.is_null() { current() } else { context }).ok_or(Error::InvalidContext)
    }

    /// Whether a GPU has a live context besides one.
    pub fn has_other_context(&self, context: Handle) -> bool {
        let Ok((context, gpu)) = self.parse(context) else { return false };
        let is_other = |it: &Handle| *it != context && self.parse(*it).is_ok_and(|it| it.1 == gpu);
        lock(&self.contexts.live).keys().any(is_other)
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
        let buffer = self.locate(ptr)?.buffer;
        if current() == primary(buffer.gpu) {
            return Ok(());
        }
        self.with_context(current(), |context| _ = context.allocations.insert(ptr, buffer.id))
    }

    /// The context that a handle means, live or not, and its GPU.
    pub fn parse(&self, context: Handle) -> Result<(Handle, GpuId)> {
        let context = if context.is_null() { current() } else { context };
        let gpu = null_of(context).ok_or(Error::InvalidContext)?.gpu();
        require_or(gpu.index() < self.process.gpus().len(), Error::InvalidContext)?;
        Ok((context, gpu))
    }

    /// Makes a context this thread's.
    pub fn enter(&self, context: Handle) -> Result {
        if !context.is_null() {
            make_current(self.parse(context)?.1);
        }
        set_thread_context(context);
        Ok(())
    }

    fn of(shared: &'static Shared) -> &'static Self {
        shared.extension(|| Self {
            shared,
            initialised: AtomicBool::new(false),
            contexts: Contexts::new(shared.process.gpus().len()),
            code: RwLock::default(),
            stream_hints: Mutex::default(),
            links: Mutex::default(),
        })
    }
}

impl Deref for Runtime {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        self.shared
    }
}
