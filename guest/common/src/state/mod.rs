//! What the [`Runtime`](crate::runtime::Runtime) keeps beside its process, so that calls can behave
//! as the vendors' do. Nothing here is an exported call, or knows of the runtime.

pub mod buffers;
pub(crate) mod communicators;
pub mod graphs;
pub mod pools;
pub mod textures;
pub mod virtual_memory;

use std::sync::atomic::AtomicU32;

use evenbeat_core::device::Limit;
use evenbeat_guest::{Module, StreamId};

/// What is kept for each GPU.
pub struct Device {
    /// For the library's own copies, which must not wait for the program's streams.
    pub own_stream: StreamId,
    pub flags: AtomicU32,
}

/// What a stream was made with.
#[derive(Clone, Copy)]
pub struct Stream {
    /// That of its context.
    pub null: StreamId,
    /// The thread whose default stream it is, if any.
    pub(crate) thread: Option<libc::pthread_t>,
    pub(crate) flags: u32,
    pub(crate) priority: i32,
}

/// A limit that the server has raised for this process.
pub struct Raised {
    pub(crate) limit: Limit,
    pub(crate) value: u64,
    pub(crate) module: Module,
}
