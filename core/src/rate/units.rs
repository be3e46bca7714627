//! Rates, in bits a second.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::device::Direction;

/// Bits a second on the wire, with the headers of IP and UDP or TCP.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Rate(pub u64);

/// A rate for each direction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rates {
    /// To the server.
    pub up: Rate,
    /// From it.
    pub down: Rate,
}

impl Rate {
    /// The least that a session sends each way, however slow its link.
    pub const LEAST: Self = Self(64_000);
    /// The most that anyone may ask for.
    pub const MOST: Self = Self::megabits(400_000);

    /// So many million bits a second.
    pub const fn megabits(count: u64) -> Self {
        Self(count * 1_000_000)
    }

    /// The rate at which some bytes take some time.
    pub fn of(bytes: u64, time: Duration) -> Self {
        let bits = u128::from(bytes) * 8_000_000_000 / time.as_nanos().max(1);
        Self(bits.try_into().unwrap_or(u64::MAX))
    }

    /// The nearest that a session can have.
    #[must_use]
    pub fn bounded(self) -> Self {
        self.clamp(Self::LEAST, Self::MOST)
    }

    /// The whole bytes that it carries in some time.
    pub fn bytes_in(self, time: Duration) -> u64 {
        (u128::from(self.0) * time.as_nanos() / 8_000_000_000).try_into().unwrap_or(u64::MAX)
    }

    /// The time that some bytes take, rounded up.
    pub fn time_for(self, bytes: u64) -> Duration {
        let nanos = (u128::from(bytes) * 8_000_000_000).div_ceil(self.0.max(1).into());
        Duration::from_nanos(nanos.try_into().unwrap_or(u64::MAX))
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (scale, unit) = match self.0 {
            ..999_500 => (1e3, "kb/s"),
            999_500..999_500_000 => (1e6, "Mb/s"),
            _ => (1e9, "Gb/s"),
        };
        let value = self.0 as f64 / scale;
        let precision = if value < 10.0 {
            100.0
        } else if value < 100.0 {
            10.0
        } else {
            1.0
        };
        write!(f, "{} {unit}", (value * precision).round() / precision)
    }
}

impl Rates {
    /// The same rate each way.
    pub const fn both(rate: Rate) -> Self {
        Self { up: rate, down: rate }
    }

    /// That of one direction.
    pub fn of(self, direction: Direction) -> Rate {
        match direction {
            Direction::Up => self.up,
            Direction::Down => self.down,
        }
    }

    /// Changes each.
    #[must_use]
    pub fn map(self, change: impl Fn(Rate) -> Rate) -> Self {
        Self { up: change(self.up), down: change(self.down) }
    }

    /// The lower of two, in each direction.
    #[must_use]
    pub fn least(self, other: Self) -> Self {
        Self { up: self.up.min(other.up), down: self.down.min(other.down) }
    }
}
