//! The time that a worker's thread takes.
//!
//! A session's clock stands still while a worker is polled. The thread has a clock of its own,
//! which runs ahead of the session's as it waits for time slots, calls the driver and handles
//! records. Its calls are stamped with that clock, and it is not polled again until the session has
//! caught up.

use std::cell::Cell;
use std::time::Duration;

use evenbeat_core::worker::Pause;

/// Work that follows a pause of this length finds the caches cold.
const COLD_AFTER: Duration = Duration::from_micros(60);
/// A sleep of this length lets the core and the driver power down.
const LONG_SLEEP: Duration = Duration::from_micros(200);

/// How long each thing takes. By default nothing takes any time.
#[derive(Clone, Copy, Debug, Default)]
pub struct Costs {
    /// Submitting any kernel but a no-op.
    pub launch: Duration,
    pub no_op: Duration,
    pub dma: Duration,
    pub poll: Duration,
    pub signal: Duration,
    /// Reading and planning the most commands that a tick takes, which is one full record. Less
    /// takes less, in proportion.
    pub plan: Duration,
    /// Writing a report, which only a tick with news does.
    pub report: Duration,
    /// Passing on a record of data, and copying each KiB of it if no copy thread does.
    pub handover: Duration,
    pub copy_kib: Duration,
    /// What a copy thread takes for one record.
    pub copy_thread: Duration,
    /// How late a sleep ends.
    pub oversleep: Duration,
    /// What a task prepares before its first call, if the thread was waiting for it.
    pub prepare: Duration,
    /// Added to the first work after a pause, and to the first task after a long sleep.
    pub cold: Duration,
    pub after_long_sleep: Duration,
    /// Asking for a page to be moved, which another thread then does.
    pub request_move: Duration,
    /// How long that move holds up every other call, for a page of the arena and for the spare
    /// page.
    pub real_move: Duration,
    pub spare_move: Duration,
}

/// One worker's thread. Its bus and its rings share it, and each charges it for what it does.
#[derive(Default)]
pub struct Cpu {
    pub costs: Cell<Costs>,
    now: Cell<Duration>,
    /// When it last did any work.
    worked: Cell<Duration>,
    /// What its next poll costs before any work is done.
    waking: Cell<Duration>,
    /// When the driver has finished moving a page.
    driver_free: Cell<Duration>,
}

impl Cpu {
    pub(crate) fn now(&self) -> Duration {
        self.now.get()
    }

    pub(crate) fn wait_until(&self, time: Duration) {
        self.now.set(self.now().max(time));
    }

    /// Charges for some work.
    pub(crate) fn spend(&self, cost: impl FnOnce(Costs) -> Duration) {
        let costs = self.costs.get();
        let is_cold = self.now() > self.worked.get() + COLD_AFTER;
        self.now.set(self.now() + cost(costs) + costs.cold * is_cold.into());
        self.worked.set(self.now());
    }

    /// Charges for a call, and returns when the driver took it up.
    pub(crate) fn call_driver(&self, cost: impl FnOnce(Costs) -> Duration) -> Duration {
        self.wait_until(self.driver_free.get());
        let start = self.now();
        self.spend(cost);
        start
    }

    pub(crate) fn hold_driver_until(&self, time: Duration) {
        self.driver_free.set(time);
    }

    /// Follows a worker's pauses, and returns when the thread next polls it. `None` means when a
    /// command comes.
    pub(crate) fn next_poll(
        &self,
        due: Option<Duration>,
        pause: impl Fn(Duration) -> Pause,
    ) -> Option<Duration> {
        let due = due?;
        let costs = self.costs.get();
        let mut now = self.now();
        let mut waking = costs.prepare * (now < due).into();
        while now < due {
            now = match pause(now) {
                Pause::Spin | Pause::Poll(_) => due,
                Pause::Sleep(until) => {
                    waking += costs.after_long_sleep * (until >= now + LONG_SLEEP).into();
                    until + costs.oversleep
                }
                Pause::AwaitCommand { .. } => unreachable!("the worker is due at a time"),
            };
        }
        self.waking.set(waking);
        Some(now)
    }

    /// Starts a poll at this time.
    pub(crate) fn wake(&self, now: Duration) {
        self.wait_until(now + self.waking.take());
    }
}
