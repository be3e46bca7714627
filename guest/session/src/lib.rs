//! A program's side of a session. The drop-in libraries for HIP and CUDA and the Rust API are all
//! built on it.
//!
//! A [`Process`] turns calls into requests to the session's *client*, which usually runs in another
//! process and owns the connection to the server. A thread of this crate's moves data as the client
//! asks for it. No call waits for the GPU unless its result depends on work that is still
//! outstanding.
//!
//! # The parts
//!
//! `Process` only attaches, and puts together parts that each have one job. A part uses only parts
//! that are further down this table.
//!
//! | parts | modules | job |
//! | --- | --- | --- |
//! | [`Instances`], [`Replays`], [`GraphMemory`] | `graph` | run graphs |
//! | [`Modules`], [`Launches`] | `modules`, `launches` | load code, and launch kernels |
//! | [`Collectives`] | `collectives` | join communicators, and enqueue their calls |
//! | [`Copies`] | `copy` | copy and fill |
//! | [`Memory`], [`HostMemory`], [`Pages`], [`AddressMap`] | `memory` | allocate, map, free, and look up addresses |
//! | [`Streams`], [`Events`] | `order` | order work, and wait for it |
//! | [`Captures`] | `capture`, `work` | record calls as a graph's nodes in place of running them |
//! | | `coherence`, `host` | keep host memory that kernels use the same on both sides |
//! | | `channel` | write requests, read notices, and move the bytes of copies |
//! | | `trace` | write what the channel sees to the timeline of `evenbeat run --trace` |
//! | | `os` | threads, forks and mappings that are safe in someone else's process |
//!
//! # Where to start
//!
//! Follow [`Launches::launch`]. It asks [`Captures`] whether the stream is being captured, shares
//! any host memory that the arguments point to, pushes the host's changes to that memory, and
//! appends the launch to its stream in `channel`, which writes one request. Then follow
//! [`Streams::synchronize`], which sleeps until the service thread has read that the stream's last
//! *point* has *settled*: the GPU has done all up to there, and its downloads have arrived.

mod access;
mod arena;
mod args;
mod buffers;
mod capture;
mod channel;
mod coherence;
mod collectives;
mod copy;
#[cfg(test)]
mod copy_threads_tests;
mod error;
mod gpus;
mod graph;
mod host;
mod kernel;
mod launches;
mod memory;
mod modules;
mod order;
mod os;
mod process;
mod trace;
mod work;

pub use evenbeat_core::device::GpuId;
pub use evenbeat_core::order::{EventId, NULL_STREAM, OrderError, StreamKind};
pub use evenbeat_core::program::StreamId;
pub use evenbeat_core::share::ShareId;
pub use evenbeat_ipc::SESSION_VARIABLE;

pub use self::access::Access;
pub use self::args::Args;
pub use self::buffers::{Buffer, BufferPos, Kind};
pub use self::capture::{CaptureInfo, Captures};
pub use self::channel::in_host_function;
pub use self::collectives::Collectives;
pub use self::copy::{Copies, Until};
pub use self::error::{AttachError, CaptureError, CollectiveError, Error, OsError, Unsupported};
pub use self::graph::{GraphMemory, GraphMemoryUsage, Instance, Instances, Replays};
pub use self::kernel::{Grid, Kernel, Module};
pub use self::launches::Launches;
pub use self::memory::{AddressMap, HostMemory, Memory, Pages};
pub use self::modules::Modules;
pub use self::order::{Events, Streams};
pub use self::os::lock;
pub use self::process::Process;
pub use self::trace::TRACE_VARIABLE;
pub use self::work::{Action, Allocation, Note, Work};
