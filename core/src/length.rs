//! How long a session lasts.

use std::ops::RangeInclusive;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The lengths that a session can be fixed at, or limited to.
pub const FIXED: RangeInclusive<Duration> =
    Duration::from_millis(100)..=Duration::from_secs(365 * 86_400);

const FIRST_STEP_MS: u64 = 1000;

/// When a session ends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Length {
    /// At the first step of the [`ladder`] that leaves time to tell the server, once the program
    /// has ended.
    #[default]
    Ladder,
    /// At this time, whatever the program does.
    Fixed(Duration),
    /// As `Ladder`, or at this time if that comes first.
    LadderUpTo(Duration),
}

impl Length {
    /// The latest that it can end, if there is a limit.
    pub fn longest(self) -> Option<Duration> {
        match self {
            Self::Ladder => None,
            Self::Fixed(length) | Self::LadderUpTo(length) => Some(length),
        }
    }
}

/// The public ladder: one second, and then each step a quarter longer, rounded down to a
/// millisecond.
pub fn ladder() -> impl Iterator<Item = Duration> {
    std::iter::successors(Some(FIRST_STEP_MS), |step| step.checked_add(step / 4))
        .map(Duration::from_millis)
}

/// The first step at or after a time.
pub fn step_from(time: Duration) -> Duration {
    ladder().find(|&step| step >= time).unwrap_or(Duration::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The most that the length can leak about a program known to end within `longest`.
    fn leaked_bits(longest: Duration) -> f64 {
        let steps = 1 + ladder().take_while(|&step| step < longest).count();
        (steps as f64).log2()
    }

    #[test]
    fn steps_grow_by_at_most_a_quarter() {
        for (step, next) in ladder().zip(ladder().skip(1)) {
            assert!(step < next && next <= step + step / 4);
        }
        let at = |ms| step_from(Duration::from_millis(ms)).as_millis();
        assert_eq!([at(0), at(1000), at(1001), at(1251)], [1000, 1000, 1250, 1562]);
    }

    #[test]
    fn the_stated_bits() {
        let bits = |seconds| format!("{:.1}", leaked_bits(Duration::from_secs(seconds)));
        assert_eq!([bits(1), bits(60), bits(3600), bits(86_400)], ["0.0", "4.3", "5.2", "5.7"]);
    }
}
