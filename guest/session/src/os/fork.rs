//! Keeps a forked child out of its parent's session.
//!
//! The child has the parent's rings and locks but none of its threads, so it must touch neither. It
//! must also let go of the socket, or the client would take the parent for alive as long as the
//! child is. If it attaches anew it names its ancestors, whose memory the client then keeps it out
//! of.

use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::Once;
use std::sync::atomic::{AtomicI32, AtomicU32, AtomicU64, Ordering};

use evenbeat_core::limits::{ANCESTORS, PROCESSES};
use evenbeat_core::program::ProcessId;

use crate::error::{AttachError, Error};

const VACANT: RawFd = -1;

/// The number of forks between the first process and this one.
static GENERATION: AtomicU32 = AtomicU32::new(0);
/// Atomics, since another thread could hold a lock at the moment of the fork.
static SOCKETS: [AtomicI32; PROCESSES] = [const { AtomicI32::new(VACANT) }; PROCESSES];

/// The attachment that each generation made to the session of `evenbeat run`, or zero.
static LINEAGE: [AtomicU64; ANCESTORS] = [const { AtomicU64::new(0) }; ANCESTORS];

/// Notes this process's attachment, and returns those of the processes that it was forked from.
pub(crate) fn join_lineage(own: ProcessId) -> Vec<ProcessId> {
    let generation = GENERATION.load(Ordering::Relaxed) as usize;
    LINEAGE[generation % ANCESTORS].store(own.0, Ordering::Relaxed);
    let all = LINEAGE.iter().map(|process| ProcessId(process.load(Ordering::Relaxed)));
    all.filter(|&process| process.0 != 0 && process != own).collect()
}

/// Whether this process was forked from one that had attached.
pub(crate) fn is_child() -> bool {
    GENERATION.load(Ordering::Relaxed) > 0
}

/// A socket that is closed in every forked child.
pub(crate) struct ForkSafeSocket {
    socket: UnixStream,
    slot: &'static AtomicI32,
    generation: u32,
}

impl ForkSafeSocket {
    pub(crate) fn new(socket: UnixStream) -> Result<Self, Error> {
        static HANDLER: Once = Once::new();
        // SAFETY: the handler only uses atomics and `close`, which a forked child may.
        HANDLER.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
        let fd = socket.as_raw_fd();
        let claim = |slot: &&AtomicI32| {
            slot.compare_exchange(VACANT, fd, Ordering::SeqCst, Ordering::SeqCst).is_ok()
        };
        let slot = SOCKETS.iter().find(claim).ok_or(AttachError::TooMany)?;
        Ok(Self { socket, slot, generation: GENERATION.load(Ordering::Relaxed) })
    }

    /// The socket, in the process that opened it. A child must never drop `self`.
    pub(crate) fn get(&self) -> Result<&UnixStream, Error> {
        let ours = self.generation == GENERATION.load(Ordering::Relaxed);
        ours.then_some(&self.socket).ok_or(Error::Forked)
    }
}

impl Drop for ForkSafeSocket {
    fn drop(&mut self) {
        self.slot.store(VACANT, Ordering::SeqCst);
    }
}

extern "C" fn in_child() {
    GENERATION.fetch_add(1, Ordering::Relaxed);
    for fd in SOCKETS.iter().map(|slot| slot.swap(VACANT, Ordering::Relaxed)) {
        if fd != VACANT {
            // SAFETY: the descriptor's owner is of an older generation, so it never uses it again.
            unsafe { libc::close(fd) };
        }
    }
}
