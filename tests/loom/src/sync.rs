//! Loom's primitives, under the names that the shipped code uses. Each can be given a [`flaw`].

use std::sync::LazyLock;
use std::sync::atomic::Ordering;
use std::time::Duration;

use loom::sync::atomic;
pub(crate) use loom::sync::atomic::AtomicU32;
pub use loom::sync::{LockResult, Mutex, MutexGuard};

use crate::flaw;
pub(crate) use crate::mapping::{copy, copy as copy_nontemporal};

/// Whether this process is to have the named flaw.
pub fn has_flaw(name: &str) -> bool {
    static FLAW: LazyLock<Option<String>> = LazyLock::new(flaw);
    FLAW.as_deref() == Some(name)
}

/// It only saves time.
pub fn spin_wait(_: Duration, _: impl FnMut() -> bool) {}

/// A fence, unless the flaw is `no fences`.
pub fn fence(order: Ordering) {
    if !has_flaw("no fences") {
        atomic::fence(order);
    }
}

/// A condition variable. Its flaws are `wakes one` and `wakes none`.
#[derive(Default)]
pub struct Condvar(loom::sync::Condvar);

#[allow(missing_docs, reason = "each is as in `std`")]
impl Condvar {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn wait<'a, T>(&self, guard: MutexGuard<'a, T>) -> LockResult<MutexGuard<'a, T>> {
        self.0.wait(guard)
    }

    pub fn wait_while<'a, T>(
        &self,
        mut guard: MutexGuard<'a, T>,
        mut condition: impl FnMut(&mut T) -> bool,
    ) -> LockResult<MutexGuard<'a, T>> {
        while condition(&mut guard) {
            guard = self.wait(guard)?;
        }
        Ok(guard)
    }

    pub fn notify_one(&self) {
        self.0.notify_one();
    }

    pub fn notify_all(&self) {
        if has_flaw("wakes one") {
            self.0.notify_one()
        } else if !has_flaw("wakes none") {
            self.0.notify_all()
        }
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
    pub word: Word,
    lock: Mutex<()>,
    woken: loom::sync::Condvar,
}

/// A word that several threads write. Loom lets a store come between a swap and the value that the
/// swap read, which no machine does. So a store is a swap here, which orders nothing more.
#[derive(Default)]
pub(crate) struct Word(AtomicU32);

impl Word {
    pub fn load(&self, order: Ordering) -> u32 {
        self.0.load(order)
    }

    pub fn store(&self, value: u32, order: Ordering) {
        self.swap(value, order);
    }

    pub fn swap(&self, value: u32, order: Ordering) -> u32 {
        self.0.swap(value, order)
    }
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
