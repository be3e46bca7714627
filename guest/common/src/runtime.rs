//! The process's one attachment, and the state that the calls keep beside it.

use std::any::Any;
use std::collections::HashMap;
use std::ptr;
use std::sync::atomic::{AtomicPtr, AtomicU32, AtomicU64, Ordering};
use std::sync::{Mutex, Once, OnceLock};
use std::time::Duration;

use evenbeat_guest::{GpuId, Process, StreamId, StreamKind, in_host_function, lock};

use crate::devices::Device;
use crate::entry::{notice, quietly};
use crate::face::{Abi, Face};
use crate::ffi::{Class, Handle};
use crate::graph::GraphState;
use crate::memory::Notes;
use crate::pool::Pools;
use crate::status::{Error, Result};
use crate::stream::Stream;
use crate::virtual_memory::VirtualMemory;

/// How long an exit waits while no work ends. A kernel that never does must not keep the process.
const EXIT_PATIENCE: Duration = Duration::from_secs(2);

/// It is never dropped: the program may call from its last destructor.
static RUNTIME: AtomicPtr<Runtime> = AtomicPtr::new(ptr::null_mut());
static ATTACHING: Mutex<()> = Mutex::new(());

pub struct Runtime {
    pub process: Process,
    pub abi: Abi,
    pub(crate) face: &'static Face,
    pub(crate) devices: Vec<Device>,
    /// Found when first needed, since a program may set its variable after its constructors.
    pub(crate) visible: OnceLock<Vec<GpuId>>,
    pub streams: Mutex<HashMap<StreamId, Stream>>,
    /// Taken before the process's graphs, where both are.
    pub graphs: Mutex<GraphState>,
    /// By the number of the buffer.
    pub notes: Mutex<HashMap<u64, Notes>>,
    pub pools: Mutex<Pools>,
    pub virtual_memory: Mutex<VirtualMemory>,
    /// The latest kernel that was asked for by its name and not found.
    pub(crate) missed: Mutex<Option<String>>,
    last_handle: AtomicU64,
    extension: OnceLock<Box<dyn Any + Send + Sync>>,
}

impl Runtime {
    /// Attaches at the first call, and at the first call in a forked child.
    pub fn get(face: &'static Face) -> Result<&'static Self> {
        if let Some(runtime) = Self::attached() {
            return Ok(runtime);
        }
        watch_forks();
        let _alone = lock(&ATTACHING);
        if let Some(runtime) = Self::attached() {
            return Ok(runtime);
        }
        let runtime = Box::leak(Box::new(Self::new(face)?));
        RUNTIME.store(runtime, Ordering::Release);
        watch_exit();
        Ok(runtime)
    }

    pub fn attached() -> Option<&'static Self> {
        // SAFETY: the pointer is null or came from a leaked box.
        unsafe { RUNTIME.load(Ordering::Acquire).as_ref() }
    }

    /// The state that a library keeps for this attachment. It has only one type of it.
    pub fn extension<T: Any + Send + Sync>(&self, make: impl FnOnce() -> T) -> &T {
        let extension = self.extension.get_or_init(|| Box::new(make()));
        extension.downcast_ref().expect("a library asks for one type")
    }

    /// A handle that nothing has had.
    pub fn new_handle(&self, class: Class) -> Handle {
        Handle::new(class, self.last_handle.fetch_add(1, Ordering::Relaxed) + 1)
    }

    fn new(face: &'static Face) -> Result<Self> {
        let abi = (face.abi)();
        let process = Process::attach_from_environment()?;
        if let Some(other) = process.gpus().iter().find(|gpu| gpu.vendor != abi.vendor()) {
            let needs = if abi == Abi::Cuda { "CUDA needs an NVIDIA" } else { "HIP needs an AMD" };
            notice(&format!("{needs} GPU, and the session has {}", other.name));
            return Err(Error::NoDevice);
        }
        // Only now: the other vendor's library may be in this process too, and need the addresses.
        let process = process.reserve_addresses()?;
        let device = |gpu| {
            let own_stream = process.streams().create(gpu, StreamKind::NonBlocking)?;
            Ok(Device { own_stream, flags: AtomicU32::new(0) })
        };
        Ok(Self {
            devices: GpuId::all(process.gpus().len()).map(device).collect::<Result<_>>()?,
            process,
            abi,
            face,
            visible: OnceLock::new(),
            streams: Mutex::default(),
            graphs: Mutex::default(),
            notes: Mutex::default(),
            pools: Mutex::default(),
            virtual_memory: Mutex::default(),
            missed: Mutex::default(),
            last_handle: AtomicU64::new(0),
            extension: OnceLock::new(),
        })
    }
}

/// Has a lock held across every fork, so that the child does not find it taken by a thread that it
/// lacks. The child then evaluates the expression, if there is one.
#[macro_export]
macro_rules! hold_across_forks {
    ($mutex:ident: $type:ty $(, $in_child:expr)?) => {{
        thread_local! {
            /// A raw box has no destructor, and so outlasts the thread's others.
            static HELD: std::cell::Cell<*mut std::sync::MutexGuard<'static, $type>> =
                const { std::cell::Cell::new(std::ptr::null_mut()) };
        }
        extern "C" fn before() {
            HELD.set(Box::into_raw(Box::new(evenbeat_guest::lock(&$mutex))));
        }
        extern "C" fn after() {
            // SAFETY: `before` made the box, in this thread and for this fork.
            drop(unsafe { Box::from_raw(HELD.get()) });
        }
        extern "C" fn in_child() {
            $($in_child;)?
            after();
        }
        static HANDLERS: std::sync::Once = std::sync::Once::new();
        HANDLERS.call_once(|| {
            // SAFETY: the handlers live as long as the process, since the library is never unloaded.
            _ = unsafe { libc::pthread_atfork(Some(before), Some(after), Some(in_child)) }
        });
    }};
}

/// Lets the work of a process that exits finish, so that its data gets to the GPU and a fault is known.
fn watch_exit() {
    extern "C" fn wind_down() {
        let runtime = Runtime::attached().filter(|_| !in_host_function());
        quietly(|| Ok(runtime.map(|it| it.process.streams().drain(EXIT_PATIENCE))));
    }
    static HANDLER: Once = Once::new();
    // SAFETY: the handler lives as long as the process, since the library is never unloaded.
    HANDLER.call_once(|| _ = unsafe { libc::atexit(wind_down) });
}

/// Makes a forked child start afresh.
fn watch_forks() {
    hold_across_forks!(ATTACHING: (), RUNTIME.store(ptr::null_mut(), Ordering::Relaxed));
}
