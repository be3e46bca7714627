//! Loom's primitives, under the names that the shipped code uses. Each can be given a [`flaw`].

use std::sync::LazyLock;
use std::sync::atomic::Ordering;
use std::time::Duration;

pub use loom::sync::atomic::{AtomicBool, AtomicU32};
use loom::sync::{Condvar, Mutex, atomic};

use crate::flaw;

/// Whether this process is to have the named flaw.
pub fn has_flaw(name: &str) -> bool {
    static FLAW: LazyLock<Option<String>> = LazyLock::new(flaw);
    FLAW.as_deref() == Some(name)
}

/// A fence, unless the flaw is `no fences`.
pub fn fence(order: Ordering) {
    if !has_flaw("no fences") {
        atomic::fence(order);
    }
}

/// A counter, whose flaws are `relaxed loads` and `relaxed stores`.
#[derive(Default)]
pub(crate) struct AtomicU64(atomic::AtomicU64);

impl AtomicU64 {
    pub fn load(&self, order: Ordering) -> u64 {
        self.0.load(if has_flaw("relaxed loads") { Ordering::Relaxed } else { order })
    }

    pub fn store(&self, value: u64, order: Ordering) {
        self.0.store(value, if has_flaw("relaxed stores") { Ordering::Relaxed } else { order });
    }
}

/// As in the kernel, the word is compared under a lock that waking takes too.
#[derive(Default)]
pub(crate) struct Futex {
    pub word: AtomicU32,
    lock: Mutex<()>,
    woken: Condvar,
}

impl Futex {
    /// No time passes in a model, so a lost wake-up is a deadlock whatever the limit.
    pub fn sleep(&self, value: u32, _: Option<Duration>) {
        let guard = self.lock.lock().unwrap();
        if self.word.load(Ordering::Relaxed) == value {
            drop(self.woken.wait(guard));
        }
    }

    pub fn wake(&self) {
        let _guard = self.lock.lock().unwrap();
        self.woken.notify_one();
    }
}
