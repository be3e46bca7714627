//! The process's one attachment, and the state that the calls keep beside it.

use std::any::Any;
use std::collections::HashMap;
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicU64, Ordering};
use std::sync::{Mutex, Once, OnceLock};
use std::time::Duration;

use evenbeat_core::device::DeviceInfo;
use evenbeat_guest::{BufferPos, GpuId, Process, StreamId, StreamKind, in_host_function, lock};

use crate::abi::{Abi, VendorHooks};
use crate::entry::quietly;
use crate::ffi::{Class, Handle, Ptr};
use crate::gpu_choice::{choose_by, chosen, visible_to_rocm};
use crate::state::buffers::BufferSettings;
use crate::state::communicators::Communicators;
use crate::state::graphs::GraphState;
use crate::state::pools::Pools;
use crate::state::textures::Textures;
use crate::state::virtual_memory::VirtualMemory;
use crate::state::{Device, Raised, Stream};
use crate::status::{Error, Result};
use crate::stderr::print_once;

/// How long an exit waits while no work ends. A kernel that never does must not keep the process.
const EXIT_IDLE_LIMIT: Duration = Duration::from_secs(2);

/// It is never dropped: the program may call from its last destructor.
static RUNTIME: AtomicPtr<Runtime> = AtomicPtr::new(ptr::null_mut());
static ATTACHING: Mutex<()> = Mutex::new(());

/// The state behind every call. Other modules add methods to it for their own calls.
pub struct Runtime {
    pub process: Process,
    pub abi: Abi,
    pub(crate) hooks: &'static VendorHooks,
    pub(crate) devices: Vec<Device>,
    /// The GPUs that the program sees. They are found when first needed, since a program may set
    /// the environment variable after its constructors have run.
    pub(crate) visible: OnceLock<Vec<GpuId>>,
    pub streams: Mutex<HashMap<StreamId, Stream>>,
    /// A thread that needs the process's graphs too takes this first.
    pub graphs: Mutex<GraphState>,
    /// By each buffer's ID.
    pub buffer_settings: Mutex<HashMap<u64, BufferSettings>>,
    /// How many times each buffer of another process has been opened, by its ID.
    pub(crate) imports: Mutex<HashMap<u64, u64>>,
    pub pools: Mutex<Pools>,
    pub virtual_memory: Mutex<VirtualMemory>,
    /// Whether that has changed since kernels were last held to its access.
    pub(crate) has_unenforced_access: AtomicBool,
    /// Whether memory has been freed that comes back only after work which nobody waited for.
    pub has_late_frees: AtomicBool,
    pub(crate) textures: Mutex<Textures>,
    pub(crate) limits: Mutex<Vec<Raised>>,
    pub(crate) communicators: Mutex<Communicators>,
    /// The latest kernel that was asked for by its name and not found.
    pub(crate) missed: Mutex<Option<String>>,
    last_handle: AtomicU64,
    extension: OnceLock<Box<dyn Any + Send + Sync>>,
}

impl Runtime {
    /// Attaches at the first call, and at the first call in a forked child.
    pub fn get(hooks: &'static VendorHooks) -> Result<&'static Self> {
        if let Some(runtime) = Self::attached() {
            return Ok(runtime);
        }
        watch_forks();
        let _alone = lock(&ATTACHING);
        if let Some(runtime) = Self::attached() {
            return Ok(runtime);
        }
        let runtime = Box::leak(Box::new(Self::new(hooks)?));
        RUNTIME.store(runtime, Ordering::Release);
        watch_exit();
        Ok(runtime)
    }

    /// The runtime, if this process has attached.
    pub fn attached() -> Option<&'static Self> {
        // SAFETY: the pointer is null or came from a leaked box.
        unsafe { RUNTIME.load(Ordering::Acquire).as_ref() }
    }

    /// The vendor's own state for this attachment. A library must always ask for the same type.
    pub fn extension<T: Any + Send + Sync>(&self, make: impl FnOnce() -> T) -> &T {
        let extension = self.extension.get_or_init(|| Box::new(make()));
        extension.downcast_ref().expect("a library asks for one type")
    }

    /// A handle that nothing has had.
    pub fn new_handle(&self, class: Class) -> Handle {
        Handle::new(class, self.last_handle.fetch_add(1, Ordering::Relaxed) + 1)
    }

    /// The GPUs that the program sees, in the order of its numbers.
    pub fn gpus(&self) -> impl Iterator<Item = GpuId> + '_ {
        let count = self.devices.len();
        let find = || match self.abi {
            Abi::Cuda => choose_by(&["CUDA_VISIBLE_DEVICES"], GpuId::all(count).collect()),
            _ => {
                choose_by(&["HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"], visible_to_rocm(count))
            }
        };
        self.visible.get_or_init(find).iter().copied()
    }

    /// Fails if the session has, or if the program sees no GPU.
    pub fn check(&self) -> Result {
        self.gpus().next().ok_or(Error::NoDevice)?;
        Ok(self.process.check()?)
    }

    /// The GPU with a number that the program has given.
    pub fn gpu(&self, device: i32) -> Result<GpuId> {
        let gpu = usize::try_from(device).ok().and_then(|device| self.gpus().nth(device));
        gpu.ok_or(Error::InvalidDevice)
    }

    /// The number that the program knows a GPU by.
    pub fn ordinal(&self, gpu: GpuId) -> i32 {
        self.gpus().position(|visible| visible == gpu).map_or(-1, |device| device as i32)
    }

    /// The GPU that this thread has chosen, or else the first.
    pub fn current(&self) -> GpuId {
        chosen().or_else(|| self.gpus().next()).unwrap_or_default()
    }

    pub fn info(&self, device: i32) -> Result<&DeviceInfo> {
        Ok(self.process.gpu(self.gpu(device)?))
    }

    pub fn device(&self, gpu: GpuId) -> &Device {
        &self.devices[gpu.index()]
    }

    /// The buffer that a pointer lies in.
    pub fn locate(&self, ptr: Ptr) -> Result<BufferPos> {
        self.process.addresses().locate(ptr.addr()?).ok_or(Error::InvalidValue)
    }

    /// Gives back what the pools hold beyond their thresholds. Each synchronisation does.
    pub(crate) fn trim_pools(&self) -> Result {
        lock(&self.pools)
            .all
            .values_mut()
            .try_for_each(|pool| pool.trim(&self.process, pool.threshold))
    }

    /// Gives back every idle block, however long that takes, and says whether there were any.
    pub(crate) fn empty_pools(&self) -> Result<bool> {
        let idle: Vec<_> =
            lock(&self.pools).all.values_mut().flat_map(|pool| pool.idle.drain(..)).collect();
        idle.iter().try_for_each(|block| block.release(&self.process))?;
        Ok(!idle.is_empty())
    }

    fn new(hooks: &'static VendorHooks) -> Result<Self> {
        let abi = (hooks.abi)();
        let process = Process::attach_from_environment()?;
        if let Some(other) = process.gpus().iter().find(|gpu| gpu.vendor != abi.vendor()) {
            let needs = if abi == Abi::Cuda { "CUDA needs an NVIDIA" } else { "HIP needs an AMD" };
            print_once(&format!("{needs} GPU, and the session has {}", other.name));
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
            hooks,
            visible: OnceLock::new(),
            streams: Mutex::default(),
            graphs: Mutex::default(),
            buffer_settings: Mutex::default(),
            imports: Mutex::default(),
            pools: Mutex::default(),
            virtual_memory: Mutex::default(),
            has_unenforced_access: AtomicBool::new(false),
            has_late_frees: AtomicBool::new(false),
            textures: Mutex::default(),
            limits: Mutex::default(),
            communicators: Mutex::default(),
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
            // SAFETY: the handlers live as long as the process, since the library is never
            // unloaded.
            _ = unsafe { libc::pthread_atfork(Some(before), Some(after), Some(in_child)) }
        });
    }};
}

/// Lets the work of a process that exits finish, so that its data gets to the GPU and a fault is
/// known.
fn watch_exit() {
    extern "C" fn drain_streams() {
        let runtime = Runtime::attached().filter(|_| !in_host_function());
        quietly(|| Ok(runtime.map(|it| it.process.streams().drain(EXIT_IDLE_LIMIT))));
    }
    static HANDLER: Once = Once::new();
    // SAFETY: the handler lives as long as the process, since the library is never unloaded.
    HANDLER.call_once(|| _ = unsafe { libc::atexit(drain_streams) });
}

/// Makes a forked child start afresh.
fn watch_forks() {
    hold_across_forks!(ATTACHING: (), RUNTIME.store(ptr::null_mut(), Ordering::Relaxed));
}
