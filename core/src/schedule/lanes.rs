//! A schedule's lanes, and the limits on them.

use std::ops::RangeInclusive;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::device::Direction;
use crate::limits::DATA_CONNECTIONS;
use crate::rate::{Rate, Rates};

const INTERVALS: RangeInclusive<Duration> = Duration::from_micros(20)..=Duration::from_secs(1);
const RECORDS: RangeInclusive<u32> = 1 << 10..=16 << 20;
pub(super) const WINDOWS: RangeInclusive<u32> = 1..=4096;
const WINDOW_BYTES: u64 = 1 << 30;
const LAUNCHES: RangeInclusive<u32> = 4..=512;
const CONNECTIONS: RangeInclusive<u8> = 1..=DATA_CONNECTIONS;
/// A lane with an interval this short or shorter is a low-latency lane.
pub(crate) const SHORT_INTERVAL: Duration = Duration::from_micros(400);
/// The largest record of data that is [in step](Schedule::is_in_step) with the reports: so many bytes, or
/// so many for each nanosecond of a low-latency interval. Sealing a larger one would hold the next report up.
const LARGEST_IN_STEP: u32 = 64 << 10;
const IN_STEP_BYTES_PER_NANO: u32 = 2;
/// What the format of schedule files adds to each record, in working out a rate.
const RECORD_ALLOWANCE: u64 = 64;
/// The most that a schedule's [`opening`](Schedule::opening) may be.
pub const LONGEST_OPENING: Duration = Duration::from_secs(600);

/// The records and batches that cross the bus of each GPU, idle or busy.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Schedule {
    /// Commands up, and reports down.
    pub commands: Lane,
    /// Bulk data to the GPU.
    pub up: Lane,
    /// Bulk data from the GPU.
    pub down: Lane,
    /// Bulk data from each GPU to the others of its server. It never reaches the wire.
    pub peers: Lane,
    /// Submissions in the batch of each command tick.
    pub launches: u32,
    /// Connections that take turns with the records of the data lanes.
    pub connections: u8,
    /// The time at the start in which modules load and the bus is otherwise silent. The
    /// [program's own code](crate::loading) can make it longer.
    pub opening: Duration,
}

/// A sequence of equal records at equal intervals.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lane {
    /// The time from one record to the next.
    pub interval: Duration,
    /// The bytes that a record can carry.
    pub record: u32,
    /// Records with content that may be unacknowledged.
    pub window: u32,
}

/// A value that no schedule may have.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("`{key}` {limit}")]
pub struct InvalidSchedule {
    /// The value's key, as a file spells it: `up.record`.
    pub key: String,
    /// The limit that it breaks.
    pub limit: ScheduleLimit,
}

/// A limit on one of a schedule's values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "each message says it")]
pub enum ScheduleLimit {
    #[error("must be from 20us to 1s")]
    Interval,
    #[error("must be from 1 KiB to 16 MiB")]
    RecordSize,
    #[error("must be a multiple of 16 bytes")]
    RecordAlignment,
    #[error("must be from 1 to 4096")]
    WindowRecords,
    #[error("must hold at most 1 GiB of records")]
    WindowBytes,
    #[error("must be from 4 to 512")]
    Launches,
    #[error("must be at most one for each microsecond of the interval")]
    LaunchRate,
    #[error("must be from 1 to 8")]
    Connections,
    #[error("must be at most 10 minutes")]
    Opening,
}

impl Schedule {
    /// Checks every limit. The rest of the core relies on this.
    pub fn check(&self) -> Result<(), InvalidSchedule> {
        let Self { commands, up, down, peers, .. } = *self;
        for (name, lane) in [("commands", commands), ("up", up), ("down", down), ("peers", peers)] {
            let key = |key| format!("{name}.{key}");
            require(INTERVALS.contains(&lane.interval), key("interval"), ScheduleLimit::Interval)?;
            require(RECORDS.contains(&lane.record), key("record"), ScheduleLimit::RecordSize)?;
            require(lane.record.is_multiple_of(16), key("record"), ScheduleLimit::RecordAlignment)?;
            require(WINDOWS.contains(&lane.window), key("window"), ScheduleLimit::WindowRecords)?;
            let bytes = u64::from(lane.window) * u64::from(lane.record);
            require(bytes <= WINDOW_BYTES, key("window"), ScheduleLimit::WindowBytes)?;
        }
        require(LAUNCHES.contains(&self.launches), "commands.launches", ScheduleLimit::Launches)?;
        let time_for_each = self.commands.interval / self.launches;
        let possible = time_for_each >= Duration::from_micros(1);
        require(possible, "commands.launches", ScheduleLimit::LaunchRate)?;
        require(
            CONNECTIONS.contains(&self.connections),
            "connections",
            ScheduleLimit::Connections,
        )?;
        require(self.opening <= LONGEST_OPENING, "opening", ScheduleLimit::Opening)
    }

    /// The data lane of a direction.
    pub fn data(&self, direction: Direction) -> Lane {
        match direction {
            Direction::Up => self.up,
            Direction::Down => self.down,
        }
    }

    /// Whether each report has a record of data down in the same tick. A short download can then
    /// leave together with the report that it is complete.
    pub fn is_in_step(&self) -> bool {
        let Lane { interval, record, .. } = self.commands;
        let nanos = if interval <= SHORT_INTERVAL { interval.subsec_nanos() } else { 0 };
        let largest = LARGEST_IN_STEP.max(nanos * IN_STEP_BYTES_PER_NANO);
        self.down.interval == interval && (record..=largest).contains(&self.down.record)
    }

    /// How long a thread on the client's machine may stay awake while it waits for the GPU. It is
    /// zero where ticks are so far apart that waking from a sleep adds little to a wait.
    pub fn spin_budget(&self) -> Duration {
        let interval = self.commands.interval;
        if interval <= SHORT_INTERVAL { interval * 8 } else { Duration::ZERO }
    }

    /// What its lanes add up to for one GPU. A schedule file has no other way to state a rate.
    pub fn rates(&self) -> Rates {
        let rate =
            |lane: Lane| Rate::of(u64::from(lane.record) + RECORD_ALLOWANCE, lane.interval).0;
        let with_commands = |lane| Rate(rate(self.commands) + rate(lane));
        Rates { up: with_commands(self.up), down: with_commands(self.down) }
    }
}

fn require(
    holds: bool,
    key: impl Into<String>,
    limit: ScheduleLimit,
) -> Result<(), InvalidSchedule> {
    if holds { Ok(()) } else { Err(InvalidSchedule { key: key.into(), limit }) }
}
