//! Equally spaced times.

use std::time::Duration;

/// Equally spaced times, counted from the session's start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TickSchedule {
    /// The time of tick zero.
    pub first: Duration,
    /// The time between ticks.
    pub period: Duration,
}

impl TickSchedule {
    /// The time of a tick.
    pub fn tick(&self, index: u64) -> Duration {
        self.first + Duration::from_nanos((self.period.as_nanos() as u64).saturating_mul(index))
    }

    /// The index of the first tick at or after a time.
    pub fn index_from(&self, time: Duration) -> u64 {
        time.saturating_sub(self.first).as_nanos().div_ceil(self.period.as_nanos()) as u64
    }

    /// The time of the first tick at or after a time.
    pub fn tick_from(&self, time: Duration) -> Duration {
        self.tick(self.index_from(time))
    }
}
