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
    pub(super) is_low_latency: bool,
}

impl Flow {
    /// The size of its largest record, which in a padded mode is the size of them all.
    pub fn record_bytes(&self) -> usize {
        self.capacity + OVERHEAD_BYTES
    }

    /// Whether the GPU, and not the server's CPU, seals or opens its bodies. The server derives that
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

    /// How long before its tick a sender starts work on a record.
    ///
    /// The server has one stage budget. The client also copies the record and hashes it twice, and
    /// has three. A low-latency lane takes only what its size needs, except for uploads: their
    /// content may have to come from main memory, which is slower than cover from the cache.
    pub(crate) fn lead(&self) -> Duration {
        let (stages, bytes_per_nano) = match self.direction {
            Direction::Up => (3, 2),
            Direction::Down => (1, 4),
        };
        let work =
            LOW_LATENCY_SLACK / 2 + Duration::from_nanos(self.capacity as u64 / bytes_per_nano);
        let is_upload = self.direction == Direction::Up && self.connection != Connection::Commands;
        let whole = self.stage_budget * stages;
        if self.is_low_latency && !is_upload { work.min(whole) } else { whole }
    }

    /// The times that lie a number of stage budgets into each of this flow's periods. Each end counts
    /// from its own start, and the server's is later by the time that a record takes to reach it.
    ///
    /// | stage | up | down |
    /// | --- | --- | --- |
    /// | 0 | the client sends | the GPU seals |
    /// | 1 | | DMA |
    /// | 2 | DMA | the worker hands the record to the server's main process |
    /// | 3 | the GPU opens | that process seals its header |
    /// | 4, or sooner in a low-latency lane | | that process sends it |
    pub fn ticks(&self, stages: u32) -> TickSchedule {
        TickSchedule { first: self.ticks.first + self.stage_budget() * stages, ..self.ticks }
    }

    /// When its records are sent, in a padded mode.
    pub fn sends(&self) -> TickSchedule {
        match self.direction {
            Direction::Up => self.ticks(0),
            Direction::Down => {
                TickSchedule { first: self.ticks(3).first + self.lead(), ..self.ticks }
            }
        }
    }
}
