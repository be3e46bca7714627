//! The primitives that the rings and pools are built on, and a guest's channel to its client too.
//!
//! `tests/loom` compiles the same code with loom's primitives in place of this module.

use std::num::NonZeroU64;
pub(crate) use std::ptr::copy;
use std::sync::LazyLock;
pub(crate) use std::sync::atomic::{AtomicU32, AtomicU64, fence};
pub use std::sync::{Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use rustix::thread::futex::{self, Flags, Timespec};
use rustix::thread::set_current_timer_slack;

pub(crate) use crate::nontemporal::copy_raw as copy_nontemporal;

/// The longest that [`spin_wait`] spins on a machine with few cores.
const SHORT_SPIN: Duration = Duration::from_micros(50);
/// With fewer cores than this beside the clock's, spinning threads would keep others from their
/// work.
const MANY_CORES: usize = 6;

/// Spins for up to `budget` on a condition that the caller would otherwise sleep on, since waking a
/// thread can take as long as a short schedule's whole tick.
///
/// This only saves time. It may return at any moment, so the caller must still check and sleep.
pub fn spin_wait(budget: Duration, mut is_ready: impl FnMut() -> bool) {
    static HAS_MANY_CORES: LazyLock<bool> = LazyLock::new(|| {
        std::thread::available_parallelism().is_ok_and(|cores| cores.get() >= MANY_CORES)
    });
    let budget = if budget > SHORT_SPIN && !*HAS_MANY_CORES { SHORT_SPIN } else { budget };
    let start = Instant::now();
    while start.elapsed() < budget && !is_ready() {
        std::thread::yield_now();
    }
}

/// Like [`spin_wait`], but polls between sleeps of `interval`. It notices a little later, and leaves
/// its core to others.
pub fn poll_wait(budget: Duration, interval: Duration, mut is_ready: impl FnMut() -> bool) {
    if is_ready() {
        return;
    }
    let start = Instant::now();
    let _ = set_current_timer_slack(NonZeroU64::new(1));
    while start.elapsed() < budget && !is_ready() {
        std::thread::sleep(interval);
    }
}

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
