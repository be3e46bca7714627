//! The primitives of the rings, and of the link that a guest makes from them. `models` builds both
//! on loom's in their place.

pub(crate) use std::sync::atomic::{AtomicU32, AtomicU64, fence};
pub use std::sync::{Condvar, Mutex, MutexGuard};
use std::time::Duration;

use rustix::thread::futex::{self, Flags, Timespec};

/// A word that a thread of any process can sleep on.
#[derive(Default)]
#[repr(transparent)]
pub(crate) struct Futex {
    pub(crate) word: AtomicU32,
}

impl Futex {
    /// Sleeps if the word has this value. It may return early, as after a signal.
    pub(crate) fn sleep(&self, value: u32, limit: Option<Duration>) {
        let limit = limit.and_then(|limit| Timespec::try_from(limit).ok());
        let _ = futex::wait(&self.word, Flags::empty(), value, limit.as_ref());
    }

    pub(crate) fn wake(&self) {
        let _ = futex::wake(&self.word, Flags::empty(), 1);
    }
}
