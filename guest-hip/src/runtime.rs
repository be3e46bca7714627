//! The process's one attachment, and the state that HIP keeps beside it.

use std::cell::Cell;
use std::collections::HashMap;
use std::ptr;
use std::sync::atomic::{AtomicPtr, AtomicU32, AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, Once};

use evenbeat_core::device::{DeviceInfo, Vendor};
use evenbeat_guest::{GpuId, Process, StreamId, StreamKind, lock};

use crate::entry::notice;
use crate::ffi::{Class, Handle};
use crate::graph::GraphState;
use crate::module::Modules;
use crate::pointer::Notes;
use crate::pool::Pools;
use crate::registry::{REGISTRY, Registry};
use crate::status::{Error, Result};
use crate::stream::Stream;
use crate::virtual_memory::VirtualMemory;

/// It is never dropped: the program may call from its last destructor.
static RUNTIME: AtomicPtr<Runtime> = AtomicPtr::new(ptr::null_mut());
static ATTACHING: Mutex<()> = Mutex::new(());

thread_local! {
    static CURRENT: Cell<GpuId> = const { Cell::new(GpuId(0)) };
}

/// The GPU that this thread has chosen.
pub fn current() -> GpuId {
    CURRENT.get()
}

pub fn make_current(gpu: GpuId) {
    CURRENT.set(gpu);
}

/// What HIP keeps for each GPU.
pub struct Device {
    /// For the library's own copies, which must not wait for the program's streams.
    pub own_stream: StreamId,
    pub flags: AtomicU32,
}

pub struct Runtime {
    pub process: Process,
    devices: Vec<Device>,
    pub streams: Mutex<HashMap<StreamId, Stream>>,
    pub modules: Mutex<Modules>,
    /// Taken before the process's graphs, where both are.
    pub graphs: Mutex<GraphState>,
    /// By the number of the buffer.
    pub notes: Mutex<HashMap<u64, Notes>>,
    pub pools: Mutex<Pools>,
    pub virtual_memory: Mutex<VirtualMemory>,
    last_handle: AtomicU64,
}

impl Runtime {
    /// Attaches at the first call, and at the first call in a forked child.
    pub fn get() -> Result<&'static Self> {
        if let Some(runtime) = Self::attached() {
            return Ok(runtime);
        }
        watch_forks();
        let _alone = lock(&ATTACHING);
        if let Some(runtime) = Self::attached() {
            return Ok(runtime);
        }
        let runtime = Box::leak(Box::new(Self::new(Process::from_environment()?)?));
        RUNTIME.store(runtime, Ordering::Release);
        Ok(runtime)
    }

    pub fn attached() -> Option<&'static Self> {
        // SAFETY: the pointer is null or came from a leaked box.
        unsafe { RUNTIME.load(Ordering::Acquire).as_ref() }
    }

    /// The GPU with a number that the program has given.
    pub fn gpu(&self, device: i32) -> Result<GpuId> {
        self.gpus().find(|gpu| i32::from(gpu.0) == device).ok_or(Error::InvalidDevice)
    }

    pub fn gpus(&self) -> impl Iterator<Item = GpuId> + use<> {
        GpuId::all(self.devices.len())
    }

    pub fn info(&self, device: i32) -> Result<&DeviceInfo> {
        Ok(self.process.gpu(self.gpu(device)?))
    }

    pub fn device(&self, gpu: GpuId) -> &Device {
        &self.devices[gpu.index()]
    }

    /// A handle that nothing has had.
    pub fn new_handle(&self, class: Class) -> Handle {
        Handle::new(class, self.last_handle.fetch_add(1, Ordering::Relaxed) + 1)
    }

    fn new(process: Process) -> Result<Self> {
        if let Some(other) = process.gpus().iter().find(|gpu| gpu.vendor != Vendor::Amd) {
            notice(&format!("HIP needs an AMD GPU, and the session has {}", other.name));
            return Err(Error::NoDevice);
        }
        let device = |gpu| {
            let own_stream = process.create_stream(gpu, StreamKind::NonBlocking)?;
            Ok(Device { own_stream, flags: AtomicU32::new(0) })
        };
        Ok(Self {
            devices: GpuId::all(process.gpus().len()).map(device).collect::<Result<_>>()?,
            process,
            streams: Mutex::default(),
            modules: Mutex::default(),
            graphs: Mutex::default(),
            notes: Mutex::default(),
            pools: Mutex::default(),
            virtual_memory: Mutex::default(),
            last_handle: AtomicU64::new(0),
        })
    }
}

/// Makes a forked child start afresh, with only what the program has registered.
pub fn watch_forks() {
    type Held = (MutexGuard<'static, ()>, MutexGuard<'static, Registry>);
    thread_local! {
        /// Held across the fork, so that the child does not find them locked by a thread that it
        /// lacks. A raw box has no destructor, and so outlasts the thread's others.
        static HELD: Cell<*mut Held> = const { Cell::new(ptr::null_mut()) };
    }
    extern "C" fn before() {
        HELD.set(Box::into_raw(Box::new((lock(&ATTACHING), lock(&REGISTRY)))));
    }
    extern "C" fn after() {
        // SAFETY: `before` made the box, in this thread and for this fork.
        drop(unsafe { Box::from_raw(HELD.get()) });
    }
    extern "C" fn in_child() {
        RUNTIME.store(ptr::null_mut(), Ordering::Relaxed);
        after();
    }
    static HANDLERS: Once = Once::new();
    HANDLERS.call_once(|| {
        // SAFETY: the handlers live as long as the process, since the library is never unloaded.
        _ = unsafe { libc::pthread_atfork(Some(before), Some(after), Some(in_child)) }
    });
}
