//! NVML, as far as it describes the session's GPUs. It sets nothing.
//!
//! As with NVIDIA's, it sees all of them whatever `CUDA_VISIBLE_DEVICES` says, and does not start CUDA.
//!
//! | file | holds the calls on |
//! | --- | --- |
//! | `identity` | finding a GPU, and what never changes about it |
//! | `usage` | its memory, its processes and its sensors |
//! | `refused` | all else |

use std::ffi::c_char;
use std::sync::atomic::{AtomicU32, Ordering};

use evenbeat_core::device::Vendor;
use evenbeat_guest_common::entry::code_of;
use evenbeat_guest_common::ffi::{Class, Handle, Out, require_or};
use evenbeat_guest_common::monitor::{Gpu, gpus_of};
use evenbeat_guest_common::status::{Error, Result};

use crate::runtime::VERSION;

/// Exports functions, each under all its names. `$enter` turns a body's `Result` into NVML's code.
macro_rules! calls {
    ($enter:path; $($(#[$doc:meta])* $($name:ident)|+ ($($args:tt)*) => $body:expr;)*) => {
        $(calls!(@names $enter, [$($name)+] ($($args)*) $body);)*
    };
    (@names $enter:path, [$($name:ident)+] $args:tt $body:expr) => {
        $(calls!(@export $enter, $name $args $body);)+
    };
    (@export $enter:path, $name:ident($($arg:ident: $type:ty),*) $body:expr) => {
        #[unsafe(no_mangle)]
        pub extern "C" fn $name($($arg: $type),*) -> $crate::nvml::Return {
            $enter(|| $body)
        }
    };
}

mod identity;
mod refused;
pub mod usage;

/// `nvmlReturn_t`.
pub type Return = u32;

const UNINITIALIZED: Return = 1;
const INVALID_ARGUMENT: Return = 2;
const NOT_SUPPORTED: Return = 3;
const NOT_FOUND: Return = 6;
const INSUFFICIENT_SIZE: Return = 7;
const DRIVER_NOT_LOADED: Return = 9;
const GPU_IS_LOST: Return = 15;

/// The calls of `nvmlInit` that no `nvmlShutdown` has undone.
static USERS: AtomicU32 = AtomicU32::new(0);

calls! {
    anytime;
    nvmlInit | nvmlInit_v2 | nvmlInitWithFlags() =>
        gpus_of(Vendor::Nvidia).map(|_| _ = USERS.fetch_add(1, Ordering::Relaxed));
    nvmlShutdown() => shut_down();
    nvmlSystemGetCudaDriverVersion | nvmlSystemGetCudaDriverVersion_v2(version: Out<u32>) =>
        version.set(cuda_version()?);
}

calls! {
    enter;
    nvmlSystemGetDriverVersion(text: Out<u8>, room: u32) => set_text(&text, room, driver()?);
    nvmlSystemGetNVMLVersion(text: Out<u8>, room: u32) =>
        set_text(&text, room, &format!("{}.{}", cuda_version()? / 1000, driver()?));
    /// `nvidia-smi` makes a set before all else. No event can be added to one.
    nvmlEventSetCreate(set: Out<Handle>) => set.set(Handle::new(Class::Event, 0));
    nvmlEventSetFree() => Ok(());
}

#[unsafe(no_mangle)]
extern "C" fn nvmlErrorString(code: Return) -> *const c_char {
    let text = match code {
        0 => c"Success",
        UNINITIALIZED => c"Uninitialized",
        INVALID_ARGUMENT => c"Invalid Argument",
        NOT_SUPPORTED => c"Not Supported",
        NOT_FOUND => c"Not Found",
        INSUFFICIENT_SIZE => c"Insufficient Size",
        DRIVER_NOT_LOADED => c"Driver Not Loaded",
        GPU_IS_LOST => c"GPU is lost",
        _ => c"Unknown Error",
    };
    text.as_ptr()
}

/// Runs a call that needs `nvmlInit`.
pub fn enter(call: impl FnOnce() -> Result) -> Return {
    let is_initialised = require_or(USERS.load(Ordering::Relaxed) > 0, Error::NotInitialized);
    anytime(|| is_initialised.and_then(|()| call()))
}

pub fn anytime(call: impl FnOnce() -> Result) -> Return {
    let codes = [
        (Error::NotInitialized, UNINITIALIZED),
        (Error::InvalidValue, INVALID_ARGUMENT),
        (Error::NotSupported, NOT_SUPPORTED),
        (Error::NotFound, NOT_FOUND),
        (Error::OutOfMemory, INSUFFICIENT_SIZE),
        (Error::NoDevice, DRIVER_NOT_LOADED),
    ];
    code_of(call, &codes, GPU_IS_LOST)
}

pub fn nth(index: u64) -> Result<Gpu> {
    gpus_of(Vendor::Nvidia)?.get(index as usize).copied().ok_or(Error::InvalidValue)
}

pub fn gpu(device: Handle) -> Result<Gpu> {
    nth(device.number(Class::Device).ok_or(Error::InvalidValue)?)
}

pub fn set_text(out: &Out<u8>, room: u32, text: &str) -> Result {
    out.check().and(require_or(room as usize > text.len(), Error::OutOfMemory))?;
    out.set_text(text, room as usize)
}

fn shut_down() -> Result {
    let users = USERS.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |it| it.checked_sub(1));
    require_or(users.is_ok(), Error::NotInitialized)
}

/// The latest that both this library and every server's driver support.
fn cuda_version() -> Result<u32> {
    Ok(gpus_of(Vendor::Nvidia)?.iter().map(|gpu| gpu.info.nvidia.version).fold(VERSION, u32::min))
}

/// That of the first GPU's server.
fn driver() -> Result<&'static str> {
    nth(0)?.info.nvidia.driver.as_deref().ok_or(Error::NotSupported)
}
