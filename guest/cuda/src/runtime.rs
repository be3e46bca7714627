//! The shared runtime, with the state that only CUDA keeps.

use std::ops::Deref;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, RwLock};

use evenbeat_guest_common::entry::notice;
use evenbeat_guest_common::face::{Abi, Face};
use evenbeat_guest_common::ffi::{Out, require, require_or};
use evenbeat_guest_common::runtime::Runtime as Shared;
use evenbeat_guest_common::status::{Error, Result};

use crate::context::Contexts;
use crate::library::Code;
use crate::stream::Hints;

/// The latest CUDA whose calls this library has.
pub const VERSION: u32 = 13000;

static FACE: Face =
    Face { abi: || Abi::Cuda, has_context: || Runtime::initialised()?.context().map(drop) };

pub struct Runtime {
    shared: &'static Shared,
    initialised: AtomicBool,
    pub contexts: Contexts,
    pub code: RwLock<Code>,
    pub stream_hints: Mutex<Hints>,
}

impl Runtime {
    /// Attaches at the first call, and at the first call in a forked child.
    pub fn get() -> Result<&'static Self> {
        Shared::get(&FACE).map(Self::of)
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

    fn of(shared: &'static Shared) -> &'static Self {
        shared.extension(|| Self {
            shared,
            initialised: AtomicBool::new(false),
            contexts: Contexts::new(shared.process.gpus().len()),
            code: RwLock::default(),
            stream_hints: Mutex::default(),
        })
    }
}

impl Deref for Runtime {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        self.shared
    }
}

pub fn init(flags: u32) -> Result {
    require(flags == 0)?;
    let rt = Runtime::get()?;
    require_or(rt.gpus().next().is_some(), Error::NoDevice)?;
    for version in rt.process.gpus().iter().map(|gpu| gpu.nvidia.version) {
        if version != VERSION {
            warn_untested("the server's driver", version);
        }
    }
    crate::context::watch_exit();
    rt.initialised.store(true, Ordering::Release);
    Ok(())
}

/// With no NVIDIA GPU to ask, it is this library's own. `cuInit` then says what is wrong.
pub fn driver_version(version: Out<u32>) -> Result {
    version.set(Runtime::get().map_or(VERSION, Runtime::version))
}

pub fn warn_untested(what: &str, version: u32) {
    let major = version / 1000;
    let minor = version % 1000 / 10;
    notice(&format!("warning: {what} is for CUDA {major}.{minor}, which is untested"));
}
