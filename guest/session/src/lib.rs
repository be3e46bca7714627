//! A program's side of a session, shared by the drop-in libraries and the Rust API.
//!
//! A [`Process`] turns calls into requests to the session's client, and a thread of its own moves
//! data as the client asks for it. No call waits for the GPU unless its result depends on work
//! that is still outstanding.

mod address_space;
mod args;
mod buffers;
mod coherence;
mod copy;
mod crew;
mod crossing;
mod error;
mod fork;
mod graph;
mod host;
mod link;
mod memory;
mod module;
mod occupancy;
mod process;
mod service;
mod shelved;
mod spares;
mod thread;
mod transfer;

pub use evenbeat_core::device::GpuId;
pub use evenbeat_core::order::{EventId, NULL_STREAM, OrderError, StreamKind};
pub use evenbeat_core::program::StreamId;

pub use self::args::Args;
pub use self::buffers::{Buffer, Kind, Place};
pub use self::copy::Until;
pub use self::error::Error;
pub use self::graph::{
    Action, Allocation, CaptureError, CaptureInfo, GraphMemory, Instance, Note, Work,
};
pub use self::module::{Grid, Kernel, Module};
pub use self::process::Process;
pub use self::service::in_host_function;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks a mutex, poisoned or not: a library cannot give up on the process that it lives in.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
