//! `--leak-bits`: a low rate while the program needs little, within a bound on what that leaks.
//!
//! The history of rates is fixed by the set of moments at which a change was made. That set has at
//! most K of the N moments, so an observer learns at most log2 of the sum of C(N, k) for k up to K.
//! The bound does not depend on how a choice is made, so it holds too against someone who drops and
//! delays packets to steer the choices.

use std::time::Duration;

use super::Rate;
use super::moments::{Plan, histories};
use crate::length::Length;

/// The rate each way while the program needs little.
pub const LOW_RATE: Rate = Rate::megabits(1);
/// The most bits that a user can grant.
pub const MOST_LEAK_BITS: u8 = 64;

/// About the time between packets at the low rate.
const SLICE: Duration = Duration::from_millis(10);
/// A window, "the last few seconds", is this part of a period.
const WINDOWS_PER_PERIOD: u32 = 20;

/// Chooses between the full rate and [`LOW_RATE`], for both directions of a whole session.
///
/// The rate is full until the first moment. There the low rate is the default, and staying at the
/// full rate counts as a change. So a burst costs two changes wherever it falls.
#[derive(Clone, Debug)]
pub struct Governor {
    plan: Plan,
    passed: usize,
    /// The moments at which a change was made.
    changes: Vec<Duration>,
    /// Since the last moment.
    period: Demand,
    /// Whether the period before that one called for the full rate.
    was_busy: bool,
    window: Demand,
    window_end: Duration,
    /// The ends of the last windows that were busy, and that would have filled the low rate.
    busy_at: Duration,
    saturated_at: Duration,
    /// The first slice that has not been counted as having content.
    next_slice: u64,
}

/// What changes of rate have cost.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Spent {
    /// The changes made.
    pub changes: u32,
    /// The most that the bits allow. None without `--leak-bits`.
    pub allowed: u32,
    /// The moments that have passed.
    pub moments: u32,
    /// The most that those moments can have leaked. Not to change also tells something.
    pub bits: f64,
    /// The most that all the moments can leak.
    pub planned_bits: f64,
    /// Whether the last change is spent, and left the rate low.
    pub low_for_good: bool,
}

/// The content of some stretch of time.
#[derive(Clone, Copy, Debug, Default)]
struct Demand {
    bytes: u64,
    /// The slices that had any.
    slices: u64,
}

impl Governor {
    /// With no bits, the rate is never low. More than [`MOST_LEAK_BITS`] count as that many.
    pub fn new(bits: u8, length: Length) -> Self {
        let plan = Plan::new(bits.min(MOST_LEAK_BITS), length);
        Self {
            passed: 0,
            changes: Vec::with_capacity(plan.changes as usize),
            period: Demand::default(),
            was_busy: false,
            window: Demand::default(),
            window_end: plan.period / WINDOWS_PER_PERIOD,
            busy_at: Duration::ZERO,
            saturated_at: Duration::ZERO,
            next_slice: 0,
            plan,
        }
    }

    /// Whether a sender's tick that is due then is at the low rate. `content_bytes` is what that
    /// sender has sent and received since its last call.
    ///
    /// Senders may call out of order: a `due` always gets the same answer.
    pub fn poll(&mut self, due: Duration, content_bytes: u64) -> bool {
        self.count(due, content_bytes);
        while let Some(&moment) = self.plan.moments.get(self.passed).filter(|&&at| at <= due) {
            self.close_window(moment);
            self.decide(moment);
        }
        self.close_window(due);
        self.is_low(due)
    }

    /// What has been spent so far.
    pub fn spent(&self) -> Spent {
        let bits = |moments: usize| (histories(moments as u32, self.plan.changes) as f64).log2();
        Spent {
            changes: self.changes.len() as u32,
            allowed: self.plan.changes,
            moments: self.passed as u32,
            bits: bits(self.passed),
            planned_bits: bits(self.plan.moments.len()),
            low_for_good: self.is_low(Duration::MAX),
        }
    }

    /// This runs on a sender's thread just before a packet leaves, so it does not branch on content.
    fn count(&mut self, due: Duration, bytes: u64) {
        let slice = (due.as_millis() / SLICE.as_millis()) as u64;
        let slices = u64::from((bytes > 0) & (slice >= self.next_slice));
        self.next_slice = self.next_slice.max(slices * slice.saturating_add(1));
        for demand in [&mut self.period, &mut self.window] {
            demand.bytes = demand.bytes.saturating_add(bytes);
            demand.slices += slices;
        }
    }

    fn close_window(&mut self, now: Duration) {
        if now < self.window_end {
            return;
        }
        let length = self.window_length();
        let window = std::mem::take(&mut self.window);
        if window.is_busy(length) {
            self.busy_at = self.window_end;
        }
        // Headers and repair take some of the rate, so content never fills it.
        if window.bytes > LOW_RATE.bytes_in(length) * 2 / 3 {
            self.saturated_at = self.window_end;
        }
        let into_window = (now - self.window_end).as_nanos() % length.as_nanos();
        self.window_end = (now - Duration::from_nanos(into_window as u64)).saturating_add(length);
    }

    fn decide(&mut self, moment: Duration) {
        let start = self.passed.checked_sub(1).map(|last| self.plan.moments[last]);
        let within = |at: Duration, time| moment.saturating_sub(at) < time;
        let period = std::mem::take(&mut self.period);
        let busy = within(self.saturated_at, self.window_length())
            || match start {
                Some(start) => period.is_busy(moment - start),
                // Every program is busy while it starts, which says nothing of what follows.
                None => within(self.busy_at, self.plan.period / 4),
            };
        let is_full = self.changes.len() % 2 == 1;
        let pausing = is_full && self.was_busy && within(self.busy_at, self.plan.period);
        if (busy || pausing) != is_full && self.has_changes_left() {
            self.changes.push(moment);
        }
        self.was_busy = busy;
        self.passed += 1;
    }

    fn is_low(&self, due: Duration) -> bool {
        let started = self.plan.moments.first().is_some_and(|&first| due >= first);
        let ended = due >= self.plan.end && self.has_changes_left();
        started && !ended && self.changes.partition_point(|&change| change <= due) % 2 == 0
    }

    fn has_changes_left(&self) -> bool {
        self.changes.len() < self.plan.changes as usize
    }

    fn window_length(&self) -> Duration {
        self.plan.period / WINDOWS_PER_PERIOD
    }
}

impl Demand {
    /// Whether the low rate would hold the program back: by its bytes, or by lengthening its waits.
    fn is_busy(self, time: Duration) -> bool {
        let slices = (time.as_millis() / SLICE.as_millis()) as u64;
        (self.bytes > LOW_RATE.bytes_in(time) / 2) | (self.slices > slices / 5)
    }
}
