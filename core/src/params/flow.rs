//! The sizes and times of the records that go one way on one connection.

use std::time::Duration;

use super::connection::Connection;
use super::mode::Mode;
use super::ticks::TickSchedule;
use crate::device::Direction;
use crate::record::OVERHEAD_BYTES;

/// What a stage budget allows beyond the time to move a record's bytes.
pub(super) const SLACK: Duration = Duration::from_micros(200);
/// The same in a lane with a short interval, whose threads and caches stay warm.
pub(super) const LOW_LATENCY_SLACK: Duration = Duration::from_micros(28);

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
    /// The start of each period.
    pub(super) ticks: TickSchedule,
    pub(super) stage_budget: Duration,
}

impl Flow {
    /// The size of its largest record.
    pub fn record_bytes(&self) -> usize {
        self.capacity + OVERHEAD_BYTES
    }

    /// The time from one of its ticks to the next.
    pub fn period(&self) -> Duration {
        self.ticks.period
    }

    /// Whether the GPU, and not the server's CPU, seals or opens its bodies. The worker derives that
    /// key and installs it on the GPU, but never decrypts bulk data with it.
    pub fn reaches_gpu(&self) -> bool {
        self.mode == Mode::Encrypted && self.connection != Connection::Commands
    }

    /// Whether it takes commands to the server.
    pub fn carries_commands(&self) -> bool {
        self.connection == Connection::Commands && self.direction == Direction::Up
    }

    /// Whether it takes reports to the client.
    pub fn carries_reports(&self) -> bool {
        self.connection == Connection::Commands && self.direction == Direction::Down
    }

    /// The time allowed for one stage of work on a record: a copy, a kernel or a seal.
    pub fn stage_budget(&self) -> Duration {
        self.stage_budget
    }

    /// The times that lie a number of stage budgets into each of this flow's periods. Each end counts
    /// from its own start, and the server's is later by the time that a record takes to reach it.
    ///
    /// | stage | up | down |
    /// | --- | --- | --- |
    /// | 0 | the client's path has a tick | the GPU seals |
    /// | 1 | | DMA |
    /// | 2 | DMA | the worker hands the record to the server's main process |
    /// | 3 | the GPU opens | that process starts on a tick of its path |
    pub fn ticks(&self, stages: u32) -> TickSchedule {
        TickSchedule { first: self.ticks.first + self.stage_budget() * stages, ..self.ticks }
    }

    /// When a path can best take its records.
    pub fn handovers(&self) -> TickSchedule {
        self.ticks(if self.direction == Direction::Up { 0 } else { 3 })
    }
}
