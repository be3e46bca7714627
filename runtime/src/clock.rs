//! A session's clock, which the server's main process and the worker can share.

use std::num::NonZeroU64;
use std::time::{Duration, Instant};

use rustix::thread::set_current_timer_slack;
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

/// Lets every thread start before the first tick.
const START_DELAY: Duration = Duration::from_millis(10);

/// Counts from a session's start, on a clock that also runs while the machine is suspended, so
/// that a laptop wakes in step with its server.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Clock {
    start: Duration,
}

impl Clock {
    /// One that starts in a moment.
    pub(crate) fn starting() -> Self {
        Self { start: since_boot() + START_DELAY }
    }

    /// Zero until the start.
    pub(crate) fn now(self) -> Duration {
        since_boot().saturating_sub(self.start)
    }

    /// The moment that is `lead` before a time.
    pub(crate) fn instant_before(self, time: Duration, lead: Duration) -> Instant {
        Instant::now() + self.until(time, lead)
    }

    /// Sleeps until `lead` before a time.
    pub(crate) fn sleep_before(self, time: Duration, lead: Duration) {
        std::thread::sleep(self.until(time, lead));
    }

    /// The same, in sleeps of at most `longest`.
    pub(crate) fn nap_before(self, time: Duration, lead: Duration, longest: Duration) {
        while self.until(time, lead) > longest {
            std::thread::sleep(longest);
        }
        self.sleep_before(time, lead);
    }

    /// Spins until `lead` before a time, which should be near.
    pub(crate) fn spin_before(self, time: Duration, lead: Duration) {
        while !self.until(time, lead).is_zero() {
            std::hint::spin_loop();
        }
    }

    fn until(self, time: Duration, lead: Duration) -> Duration {
        (self.start + time).saturating_sub(since_boot() + lead)
    }
}

/// Makes this thread's sleeps end on time, and not up to 50 us later.
pub(crate) fn sharpen_sleeps() {
    let _ = set_current_timer_slack(NonZeroU64::new(1));
}

/// How late each of some sleeps ends on a thread like a sender's, from the least to the most.
pub fn oversleeps(sleep: Duration, count: usize) -> Vec<Duration> {
    sharpen_sleeps();
    let measure = || {
        let start = Instant::now();
        std::thread::sleep(sleep);
        start.elapsed().saturating_sub(sleep)
    };
    let mut late: Vec<_> = std::iter::repeat_with(measure).take(count).collect();
    late.sort_unstable();
    late
}

fn since_boot() -> Duration {
    clock_gettime(ClockId::Boottime).try_into().unwrap_or_default()
}
