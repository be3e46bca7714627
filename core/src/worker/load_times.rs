//! Tells the ticks at which loads may start on a padded bus, by the [public times](crate::loading).

use std::time::Duration;

use crate::loading::{first_step, moment_interval, step_after};
use crate::schedule::Schedule;

/// The GPU starts to empty this many moments before a step.
const MOMENTS_AHEAD: u32 = 4;

pub(super) struct LoadTimes {
    interval: Duration,
    next_moment: Duration,
    /// The number and the time of the next step.
    next_step: (u32, Duration),
}

/// What one tick allows.
#[derive(Clone, Copy)]
pub(super) struct LoadTime {
    /// Whether it is the first since a moment. Every tick of the opening phase counts as one.
    pub(super) is_moment: bool,
    /// The step that it is the first since, if there is one.
    pub(super) step: Option<u32>,
    pub(super) is_near_step: bool,
}

impl LoadTimes {
    pub(super) fn new(schedule: &Schedule) -> Self {
        Self {
            interval: moment_interval(schedule),
            next_moment: Duration::ZERO,
            next_step: (0, first_step(schedule)),
        }
    }

    /// Call once in each tick.
    pub(super) fn advance(&mut self, now: Duration, is_opening: bool) -> LoadTime {
        let is_moment = now >= self.next_moment;
        if is_moment {
            let since = Duration::from_nanos((now.as_nanos() % self.interval.as_nanos()) as u64);
            self.next_moment = now - since + self.interval;
        }
        let mut step = None;
        while let (number, time) = self.next_step
            && time <= now
        {
            step = Some(number);
            self.next_step = (number + 1, step_after(time));
        }
        let is_near_step = self.next_step.1 <= now + self.interval * MOMENTS_AHEAD;
        LoadTime { is_moment: is_moment || is_opening, step, is_near_step }
    }
}
