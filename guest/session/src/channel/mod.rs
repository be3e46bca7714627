//! The process's channel to its client: a ring of requests, a ring of notices, and shared buffers.
//!
//! The program's threads write requests through [`Channel`], and then wait on its [`state`] if they
//! need a result. One [`service`] thread reads every notice and updates that state.
//!
//! The client *pulls* bulk data, so a copy is only recorded here as a [`Transfer`]. The service
//! thread moves its bytes when the client asks for them or delivers them. Small pieces travel in
//! the rings, and large ones in shared buffers, through [`pooled`].
//!
//! `tests/loom` compiles this whole module on loom's primitives, so it takes its locks from
//! `evenbeat_ipc::sync`.

mod copy_threads;
mod host_function;
mod loaded;
mod pooled;
mod printer;
mod requests;
pub(crate) mod service;
mod staging;
mod state;
mod transfer;

pub(crate) use self::copy_threads::CopyThreads;
#[cfg(test)]
pub(crate) use self::copy_threads::Job;
pub use self::host_function::in_host_function;
pub(crate) use self::loaded::{Loaded, Loading};
pub(crate) use self::pooled::PooledCopier;
pub(crate) use self::requests::{Admitted, Channel};
pub(crate) use self::staging::STAGED_BYTES;
pub(crate) use self::state::{Membership, State};
pub(crate) use self::transfer::{Role, Transfer};
