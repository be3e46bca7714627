//! Lets one thread sleep until another process has changed something.

use std::sync::atomic::Ordering;
use std::time::Instant;

use crate::sync::{Futex, fence};

/// A futex word that is one while its waiter is asleep or about to be. Notifying costs a system
/// call only then.
#[derive(Default)]
#[repr(transparent)]
pub(crate) struct Notifier(Futex);

impl Notifier {
    /// Wakes the waiter, if there is one. Call after the change that it waits for.
    pub(crate) fn notify(&self) {
        // Pairs with the fence in `wait`: either it sees the change, or we see it asleep.
        fence(Ordering::SeqCst);
        if self.0.word.load(Ordering::Relaxed) != 0 && self.0.word.swap(0, Ordering::Relaxed) != 0 {
            self.0.wake();
        }
    }

    /// The same, but wakes a waiter even if the other process has overwritten the word.
    pub(crate) fn notify_surely(&self) {
        fence(Ordering::SeqCst);
        self.0.word.store(0, Ordering::Relaxed);
        self.0.wake();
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
