//! Lets one thread sleep until another process has changed something.

use std::sync::atomic::{AtomicU32, Ordering, fence};
use std::time::Instant;

use rustix::thread::futex::{self, Flags, Timespec};

/// One while its owner is asleep or about to be. Ringing costs a system call only then.
#[repr(transparent)]
pub(crate) struct Bell(AtomicU32);

impl Bell {
    /// Call after the change.
    pub(crate) fn ring(&self) {
        // Pairs with the fence in `wait`: either it sees the change, or we see it asleep.
        fence(Ordering::SeqCst);
        if self.0.load(Ordering::Relaxed) != 0 && self.0.swap(0, Ordering::Relaxed) != 0 {
            let _ = futex::wake(&self.0, Flags::empty(), 1);
        }
    }

    /// Sleeps until `ready` holds, and says whether it did before the deadline.
    pub(crate) fn wait(&self, deadline: Option<Instant>, ready: impl Fn() -> bool) -> bool {
        while !ready() {
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            if left.is_some_and(|left| left.is_zero()) {
                return false;
            }
            self.0.store(1, Ordering::Relaxed);
            fence(Ordering::SeqCst);
            if !ready() {
                let timeout = left.and_then(|left| Timespec::try_from(left).ok());
                // Every outcome, a signal included, leads back to `ready`.
                let _ = futex::wait(&self.0, Flags::empty(), 1, timeout.as_ref());
            }
            self.0.store(0, Ordering::Relaxed);
        }
        true
    }
}
