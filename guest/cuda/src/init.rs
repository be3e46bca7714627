//! `cuInit`, and the driver's version and log.

use std::sync::atomic::Ordering;

use evenbeat_guest_common::ffi::{Out, Ptr, require, require_or};
use evenbeat_guest_common::status::{Error, Result};
use evenbeat_guest_common::stderr::print_once;

use crate::context;
use crate::runtime::{Runtime, VERSION};

pub fn init(flags: u32) -> Result {
    require(flags == 0)?;
    let rt = Runtime::get()?;
    require_or(rt.gpus().next().is_some(), Error::NoDevice)?;
    for version in rt.process.gpus().iter().map(|gpu| gpu.nvidia.version) {
        if version != VERSION {
            warn_untested("the server's driver", version);
        }
    }
    // Each of NVIDIA's libraries calls this before it uses the GPU.
    rt.process.modules().name_files();
    context::watch_exit();
    rt.initialised.store(true, Ordering::Release);
    Ok(())
}

/// With no NVIDIA GPU to ask, it is this library's own. `cuInit` then says what is wrong.
pub fn driver_version(version: Out<u32>) -> Result {
    version.set(Runtime::get().map_or(VERSION, Runtime::version))
}

/// It is never called, since the causes of errors go to stderr. It serves as its own handle.
pub fn register_logger(callback: Ptr, _data: Ptr, handle: Out<Ptr>) -> Result {
    require(!callback.is_null()).map(|()| handle.set_optional(callback))
}

pub fn unregister_logger(handle: Ptr) -> Result {
    require(!handle.is_null())
}

pub fn warn_untested(what: &str, version: u32) {
    let major = version / 1000;
    let minor = version % 1000 / 10;
    print_once(&format!("warning: {what} is for CUDA {major}.{minor}, which is untested"));
}
