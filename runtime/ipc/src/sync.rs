//! The primitives of the rings, and of the link that a guest makes from them. `models` builds both
//! on loom's in their place.

use std::num::NonZeroU64;
use std::sync::LazyLock;
pub(crate) use std::sync::atomic::{AtomicU32, AtomicU64, fence};
pub use std::sync::{Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use rustix::thread::futex::{self, Flags, Timespec};
use rustix::thread::set_current_timer_slack;

/// What any machine can spare for [`linger`].
const A_MOMENT: Duration = Duration::from_micros(50);
/// With fewer cores than this beside the clock's, threads that linger would keep others from their
/// work.
const MANY_CORES: usize = 6;

/// Stays awake a while for something that the caller would next sleep on. Waking a thread can take
/// as long as a short schedule's whole tick. It only saves time, and may return at any moment.
pub fn linger(patience: Duration, mut is_ready: impl FnMut() -> bool) {
    static HAS_MANY_CORES: LazyLock<bool> = LazyLock::new(|| {
        std::thread::available_parallelism().is_ok_and(|cores| cores.get() >= MANY_CORES)
    });
    let patience = if patience > A_MOMENT && !*HAS_MANY_CORES { A_MOMENT } else { patience };
    let start = Instant::now();
    while start.elapsed() < patience && !is_ready() {
        std::thread::yield_now();
    }
}

/// The same, in naps. It answers a little later, and leaves its core to others.
pub fn doze(patience: Duration, mut is_ready: impl FnMut() -> bool) {
    const NAP: Duration = Duration::from_micros(10);
    if is_ready() {
        return;
    }
    let start = Instant::now();
    let _ = set_current_timer_slack(NonZeroU64::new(1));
    while start.elapsed() < patience && !is_ready() {
        std::thread::sleep(NAP);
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
