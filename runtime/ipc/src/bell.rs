//! Lets one thread sleep until another process has changed something.

use std::sync::atomic::Ordering;
use std::time::Instant;

use crate::sync::{Futex, fence};

/// One while its owner is asleep or about to be. Ringing costs a system call only then.
#[derive(Default)]
#[repr(transparent)]
pub(crate) struct Bell(Futex);

impl Bell {
    /// Call after the change.
    pub(crate) fn ring(&self) {
        // Pairs with the fence in `wait`: either it sees the change, or we see it asleep.
        fence(Ordering::SeqCst);
        if self.0.word.load(Ordering::Relaxed) != 0 && self.0.word.swap(0, Ordering::Relaxed) != 0 {
            self.0.wake();
        }
    }

    /// Sleeps until `ready` holds, and says whether it did before the deadline.
    pub(crate) fn wait(&self, deadline: Option<Instant>, ready: impl Fn() -> bool) -> bool {
        while !ready() {
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            if left.is_some_and(|left| left.is_zero()) {
                return false;
            }
            self.0.word.store(1, Ordering::Relaxed);
            fence(Ordering::SeqCst);
            if !ready() {
                self.0.sleep(1, left);
            }
            self.0.word.store(0, Ordering::Relaxed);
        }
        true
    }
}
