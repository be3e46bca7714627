//! What both ends agree before a session, and the timetable that follows from it.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::device::Direction;
use crate::length::{self, Length};
use crate::record::OVERHEAD_BYTES;
use crate::schedule::{Lane, Schedule};

/// The most bytes sealed under one key. TLS 1.3 allows AES-GCM over twenty times as many.
pub const EPOCH_BYTES: u64 = 16 << 30;

/// How much a session hides. Each mode adds to the one before; all encrypt the wire.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Mode {
    /// Each call is forwarded as it comes. Sizes and times show.
    Baseline,
    /// Launches go in batches. Sizes and times still show.
    Batched,
    /// Sizes and rates are fixed. The server's CPU sees bulk data.
    Managed,
    /// As `Managed`, with bulk data sealed between the client and the GPU.
    #[default]
    Encrypted,
}

impl Mode {
    const NAMES: [(Self, &str); 4] = [
        (Self::Baseline, "baseline"),
        (Self::Batched, "batched"),
        (Self::Managed, "managed"),
        (Self::Encrypted, "encrypted"),
    ];

    /// Whether sizes and times follow from the schedule alone.
    pub fn is_padded(self) -> bool {
        self >= Self::Managed
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(Self::NAMES[*self as usize].1)
    }
}

impl FromStr for Mode {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let found = Self::NAMES.iter().find(|(_, name)| *name == text);
        found
            .map(|(mode, _)| *mode)
            .ok_or_else(|| "the modes are baseline, batched, managed and encrypted".into())
    }
}

/// The terms of a session. They are public.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Terms {
    /// How much it hides.
    pub mode: Mode,
    /// Its sizes and rates.
    pub schedule: Schedule,
    /// When it ends.
    pub length: Length,
    /// Keys rotate after about this many bytes of records. At most [`EPOCH_BYTES`].
    pub epoch_bytes: u64,
}

impl Default for Terms {
    fn default() -> Self {
        Self {
            mode: Mode::default(),
            schedule: Schedule::default(),
            length: Length::default(),
            epoch_bytes: EPOCH_BYTES,
        }
    }
}

impl Terms {
    /// Checks every limit. The rest of the core relies on this.
    pub fn check(&self) -> Result<(), String> {
        self.schedule.check().map_err(|broken| format!("the schedule's {broken}"))?;
        if matches!(self.length, Length::Fixed(length) if !length::FIXED.contains(&length)) {
            return Err("a session's fixed length must be from 100ms to 365 days".into());
        }
        if self.epoch_bytes > EPOCH_BYTES {
            return Err("keys must rotate at least every 16 GiB".into());
        }
        Ok(())
    }

    /// The session's connections, the one for commands first.
    pub fn connections(&self) -> impl Iterator<Item = Connection> + use<> {
        (0..=self.schedule.connections).map(Connection)
    }

    /// The records that go one way on one connection.
    pub fn flow(&self, connection: Connection, direction: Direction) -> Flow {
        let (lane, turn, turns) = match connection.0 {
            0 => (self.schedule.commands, 0, 1),
            n => (
                self.schedule.data(direction),
                u32::from(n - 1),
                u32::from(self.schedule.connections),
            ),
        };
        let Lane { interval, record, window } = lane;
        Flow {
            connection,
            direction,
            mode: self.mode,
            beat: Beat { first: interval * turn, period: interval * turns },
            capacity: record as usize,
            window: window.div_ceil(turns).into(),
            epoch_records: (self.epoch_bytes / u64::from(record)).max(16),
        }
    }
}

/// One of a session's connections. Number zero carries commands, and the rest carry data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Connection(pub u8);

impl Connection {
    /// Carries commands up and reports down.
    pub const COMMANDS: Self = Self(0);

    /// Its place in [`Terms::connections`].
    pub fn index(self) -> usize {
        self.0.into()
    }
}

/// The records that go one way on one connection.
#[derive(Clone, Copy, Debug)]
pub struct Flow {
    /// The connection.
    pub connection: Connection,
    /// The way.
    pub direction: Direction,
    /// The session's mode.
    pub mode: Mode,
    /// The bytes that a record can carry.
    pub capacity: usize,
    /// Records with content that may be unacknowledged.
    pub window: u64,
    /// Records sealed under one key.
    pub epoch_records: u64,
    beat: Beat,
}

impl Flow {
    /// The size of its largest record, which in a padded mode is the size of them all.
    pub fn record_bytes(&self) -> usize {
        self.capacity + OVERHEAD_BYTES
    }

    /// Whether the GPU, and not the server's CPU, holds the key to its bodies.
    pub fn reaches_gpu(&self) -> bool {
        self.mode == Mode::Encrypted && self.connection != Connection::COMMANDS
    }

    /// The time allowed for one step of work on a record: a copy, a kernel or a seal.
    pub fn stride(&self) -> Duration {
        let generous = Duration::from_micros(200) + Duration::from_nanos(self.capacity as u64 / 4);
        generous.min(self.beat.period / 4)
    }

    /// The times that lie a number of strides into each of this flow's periods. Each end counts
    /// from its own start, and the server's is later by the time that a record takes to reach it.
    ///
    /// | stride | up | down |
    /// | --- | --- | --- |
    /// | 0 | the client sends | the GPU seals |
    /// | 1 | | DMA |
    /// | 2 | DMA | the worker hands the record to the wire's process |
    /// | 3 | the GPU opens | that process finishes it |
    /// | 4 | | it sends |
    pub fn beat(&self, strides: u32) -> Beat {
        Beat { first: self.beat.first + self.stride() * strides, ..self.beat }
    }

    /// When its records are sent.
    pub fn sends(&self) -> Beat {
        match self.direction {
            Direction::Up => self.beat(0),
            Direction::Down => self.beat(4),
        }
    }
}

/// Equally spaced times, counted from the session's start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Beat {
    /// The time of tick zero.
    pub first: Duration,
    /// The time between ticks.
    pub period: Duration,
}

impl Beat {
    /// The time of a tick.
    pub fn tick(&self, index: u64) -> Duration {
        self.first + Duration::from_nanos((self.period.as_nanos() as u64).saturating_mul(index))
    }

    /// The index of the first tick at or after a time.
    pub fn index_from(&self, time: Duration) -> u64 {
        time.saturating_sub(self.first).as_nanos().div_ceil(self.period.as_nanos()) as u64
    }
}
