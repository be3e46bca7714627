//! Launches of kernels that the GPU does not have.
//!
//! Such a launch only returns an error, and many programs never look. So it counts for the exit
//! status of `evenbeat run`. Asking whether a kernel exists does not: libraries do that to choose
//! one.

use evenbeat_core::failure::Failure;
use evenbeat_guest::lock;

use crate::ffi::{Class, Handle};
use crate::runtime::Runtime;
use crate::status::{Error, Result};

impl Runtime {
    /// Passes on the outcome of finding a kernel for a launch.
    pub fn for_launch<T>(&self, found: Result<T>) -> Result<T> {
        let why = match found {
            Err(Error::NoBinaryForGpu) => "the program has no code for this GPU",
            Err(Error::OutOfMemory) => "the GPU had no room for its module",
            Err(error) if error.is_of_load() => "its module did not load",
            Err(Error::NotFound) => "its module does not have it",
            _ => return found,
        };
        self.process.count_error(Failure::MissingKernel(why.into()));
        found
    }

    /// Passes on the outcome of asking a module for a kernel by its name.
    pub fn by_name<T>(&self, name: &str, found: Result<T>) -> Result<T> {
        found.inspect_err(|_| *lock(&self.missed) = Some(name.into()))
    }

    /// Call for each launch by a handle. One that never named a kernel is what a failed search
    /// left.
    pub fn check_launched(&self, handle: Handle) {
        if handle.number(Class::Function).or(handle.number(Class::Kernel)).is_none()
            && let Some(name) = lock(&self.missed).take()
        {
            let why = format!("`{}` was not found", name.escape_debug());
            self.process.count_error(Failure::MissingKernel(why));
        }
    }
}
