//! The primitives that the client's threads synchronise with.
//!
//! `tests/loom` compiles the same threads with loom's primitives in place of this module.

use std::ops::Range;
pub(super) use std::os::unix::net::UnixStream;
/// A reference to a shared buffer. Dropping one is how a thread hands the buffer back to its pool.
pub(super) use std::sync::Arc as BufferArc;
pub(super) use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender, sync_channel};

use evenbeat_core::bulk::Bulk;
pub(super) use evenbeat_ipc::sync::poll_wait;
pub(super) use parking_lot::{Condvar, Mutex};

/// Part of a buffer, which stays out of its pool until the last clone of that part is dropped.
pub(super) fn lend<Buffer>(buffer: BufferArc<Buffer>, range: Range<usize>) -> Bulk
where
    Buffer: AsRef<[u8]> + Send + Sync + 'static,
{
    Bulk::lent(buffer, range)
}
