//! Finds the HIP runtime, and turns its codes into errors.

use std::env;
use std::ffi::CStr;
use std::ops::Deref;
use std::path::PathBuf;
use std::sync::LazyLock;

use evenbeat_core::device::DeviceError;
use evenbeat_core::failure::FaultKind;
use libloading::Library;

use crate::sys::{self, Functions, Status};

/// The runtime. It is never unloaded, since it leaves threads running.
pub struct Runtime {
    pub library: Library,
    functions: Functions,
}

/// Why this machine has no HIP runtime to use.
#[derive(Debug, thiserror::Error)]
enum NoRuntime {
    #[error("the linked HIP runtime {0}")]
    Linked(Unusable),
    #[error(
        "AMD's HIP runtime (libamdhip64.so from ROCm 5, 6 or 7) is not in $ROCM_PATH/lib, on the \
         library path or in /opt/rocm/lib{}",
        .0.iter().map(|library| format!("; {library}")).collect::<String>()
    )]
    NotFound(Vec<Rejected>),
}

/// A library with the runtime's name that was passed over.
#[derive(Debug, thiserror::Error)]
enum Rejected {
    #[error("{0}")]
    Unloadable(libloading::Error),
    #[error("{path} {1}", path = .0.display())]
    Unusable(PathBuf, Unusable),
}

/// Why a library that did load cannot serve.
#[derive(Debug, thiserror::Error)]
enum Unusable {
    #[error("is evenbeat's own drop-in library")]
    DropIn,
    #[error("is older than ROCm 5.2: {0}")]
    TooOld(libloading::Error),
}

/// Calls a function of the runtime, which is unsafe, and names it if it fails.
macro_rules! call {
    ($hip:expr, $name:ident($($arg:expr),*)) => {
        $hip.check(stringify!($name), ($hip.$name)($($arg),*))
    };
}
pub(crate) use call;

impl Runtime {
    pub fn get() -> Result<&'static Self, DeviceError> {
        static RUNTIME: LazyLock<Result<Runtime, NoRuntime>> = LazyLock::new(Runtime::find);
        RUNTIME.as_ref().map_err(|why| DeviceError::Unavailable(why.to_string()))
    }

    /// Starts the runtime, and makes a GPU this thread's own.
    pub fn select(&self, gpu: u32) -> Result<i32, DeviceError> {
        let mut count = 0;
        // SAFETY: the one pointer is to a local.
        let started = unsafe {
            call!(self, hipInit(0)).and_then(|()| call!(self, hipGetDeviceCount(&mut count)))
        };
        started.map_err(|error| {
            DeviceError::Unavailable(format!(
                "ROCm finds no AMD GPU ({error}); it needs the amdgpu driver, and access to \
                 /dev/kfd and /dev/dri"
            ))
        })?;
        let absent =
            || DeviceError::Unavailable(format!("there is no AMD GPU {gpu}; ROCm finds {count}"));
        let gpu = i32::try_from(gpu).ok().filter(|&gpu| gpu < count).ok_or_else(absent)?;
        // SAFETY: it takes no pointer.
        unsafe { call!(self, hipSetDevice(gpu)) }.map(|()| gpu)
    }

    /// The major and minor version of a started runtime.
    pub fn version(&self) -> Result<(i32, i32), DeviceError> {
        let mut version = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(self, hipRuntimeGetVersion(&mut version)) }?;
        Ok((version / 10_000_000, version / 100_000 % 100))
    }

    pub fn check(&self, call: &str, status: Status) -> Result<(), DeviceError> {
        if status == sys::SUCCESS {
            return Ok(());
        }
        // SAFETY: it gives a constant string for any code.
        let name = unsafe { CStr::from_ptr((self.hipGetErrorName)(status)) };
        let message = format!("{call} gave {} ({status})", name.to_string_lossy());
        Err(match status {
            sys::ILLEGAL_ADDRESS => DeviceError::Fault(FaultKind::Address, message),
            sys::ASSERT => DeviceError::Fault(FaultKind::Trap, message),
            sys::LAUNCH_FAILURE
            | sys::LAUNCH_TIMEOUT
            | sys::CONTEXT_DESTROYED
            | sys::BAD_MEMORY_CELL => DeviceError::Fault(FaultKind::Other, message),
            _ => DeviceError::Refused(message),
        })
    }

    /// Reads the answer to a query.
    pub fn is_ready(&self, call: &str, status: Status) -> Result<bool, DeviceError> {
        if status == sys::NOT_READY { Ok(false) } else { self.check(call, status).map(|()| true) }
    }

    fn find() -> Result<Self, NoRuntime> {
        if cfg!(feature = "hip-sys") {
            let linked = libloading::os::unix::Library::this().into();
            return Self::new(linked).map_err(NoRuntime::Linked);
        }
        let mut rejected = Vec::new();
        for path in search_paths("libamdhip64.so", &[7, 6, 5]) {
            // SAFETY: a HIP runtime's initialisers ask nothing of the process.
            match unsafe { Library::new(&path) } {
                Ok(library) => match Self::new(library) {
                    Ok(runtime) => return Ok(runtime),
                    Err(why) => rejected.push(Rejected::Unusable(path, why)),
                },
                Err(error) if !is_absence(&path, &error) => {
                    rejected.push(Rejected::Unloadable(error))
                }
                Err(_) => {}
            }
        }
        Err(NoRuntime::NotFound(rejected))
    }

    fn new(library: Library) -> Result<Self, Unusable> {
        // SAFETY: the symbol is not used.
        let is_ours = unsafe { library.get::<*const ()>(DROP_IN_MARK) }.is_ok();
        // SAFETY: the library has HIP's name, and stays loaded whether we take it or not.
        let found = match unsafe { Functions::find(&library) } {
            _ if is_ours => Err(Unusable::DropIn),
            found => found.map_err(Unusable::TooOld),
        };
        match found {
            Ok(functions) => Ok(Self { library, functions }),
            Err(why) => {
                std::mem::forget(library);
                Err(why)
            }
        }
    }
}

impl Deref for Runtime {
    type Target = Functions;

    fn deref(&self) -> &Functions {
        &self.functions
    }
}

/// Where a library of ROCm's may be, best first. A bare name is for the loader to find.
pub fn search_paths(library: &str, majors: &[i32]) -> Vec<PathBuf> {
    let chosen = env::var_os("ROCM_PATH").filter(|root| !root.is_empty());
    let chosen = chosen.map(|root| PathBuf::from(root).join("lib"));
    let folders = chosen.into_iter().chain(["", "/opt/rocm/lib"].map(PathBuf::from));
    let within =
        |folder: PathBuf| majors.iter().map(move |n| folder.join(format!("{library}.{n}")));
    folders.flat_map(within).collect()
}

/// A symbol that evenbeat's drop-in library has and AMD's does not.
const DROP_IN_MARK: &[u8] = b"evenbeat_drop_in";

/// Whether the library itself is missing, and not something that it needs.
fn is_absence(path: &std::path::Path, error: &libloading::Error) -> bool {
    error.to_string().starts_with(&format!("{}: cannot open", path.display()))
}
