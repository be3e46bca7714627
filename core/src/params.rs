//! What both ends agree before a session, and the timetable that follows from it.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::credit::Credit;
use crate::device::{Direction, GpuId};
use crate::length::{self, Length};
use crate::limits::{GPUS, QUEUES};
use crate::record::OVERHEAD_BYTES;
use crate::schedule::{Lane, SHORT_INTERVAL, Schedule};

/// A driver takes about 0.3 ms to move a page.
const LEAST_MOVE_INTERVAL: Duration = Duration::from_millis(10);

/// The most bytes sealed under one key. TLS 1.3 allows AES-GCM over twenty times as many.
pub const EPOCH_BYTES: u64 = 16 << 30;

/// How long a cut link has to resume, unless the client asks for another time.
pub const GRACE: Duration = Duration::from_secs(30);
/// The longest that a client may ask for. The server holds its GPUs meanwhile.
pub const LONGEST_GRACE: Duration = Duration::from_secs(600);

/// What a stage budget allows beyond the time to move a record's bytes.
const SLACK: Duration = Duration::from_micros(200);
/// The same in a lane with a short interval, whose threads and caches stay warm.
const LOW_LATENCY_SLACK: Duration = Duration::from_micros(28);

/// A report of progress between two GPUs: the commands that each queue has completed.
pub(crate) const PROGRESS_BYTES: usize = QUEUES * size_of::<u64>();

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

/// The parameters of a session. They are public.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SessionParams {
    /// How much it hides.
    pub mode: Mode,
    /// Its sizes and rates.
    pub schedule: Schedule,
    /// When it ends.
    pub length: Length,
    /// Keys rotate after about this many bytes of records. At most [`EPOCH_BYTES`].
    pub epoch_bytes: u64,
    /// The GPUs that it takes on each of its servers. Each has connections of its own.
    pub gpus: u8,
    /// How long each end waits for a cut link to resume. At most [`LONGEST_GRACE`].
    pub grace: Duration,
}

impl Default for SessionParams {
    fn default() -> Self {
        Self {
            mode: Mode::default(),
            schedule: Schedule::default(),
            length: Length::default(),
            epoch_bytes: EPOCH_BYTES,
            gpus: 1,
            grace: GRACE,
        }
    }
}

impl SessionParams {
    /// Checks every limit. The rest of the core relies on this.
    pub fn check(&self) -> Result<(), String> {
        self.schedule.check().map_err(|broken| format!("the schedule's {broken}"))?;
        if matches!(self.length, Length::Fixed(length) if !length::FIXED.contains(&length)) {
            return Err("a session's fixed length must be from 100ms to 365 days".into());
        }
        if self.grace > LONGEST_GRACE {
            return Err("the grace period for a cut link is at most 10 minutes".into());
        }
        if self.epoch_bytes > EPOCH_BYTES {
            return Err("keys must rotate at least every 16 GiB".into());
        }
        if !(1..=GPUS).contains(&self.gpus) {
            return Err(format!("a session has from 1 to {GPUS} GPUs"));
        }
        Ok(())
    }

    /// The connections of one GPU to the client, the one for commands first.
    pub fn connections(&self) -> impl Iterator<Item = Connection> + use<> {
        (0..=self.schedule.connections).map(Connection)
    }

    /// The lanes from one GPU to the others of its server.
    pub fn peer_channels(&self) -> impl Iterator<Item = PeerChannel> + Clone + use<> {
        (1..self.gpus).map(PeerChannel)
    }

    /// The lane from one GPU to another, if they are different GPUs of one server.
    pub fn peer_channel(&self, from: GpuId, to: GpuId) -> Option<PeerChannel> {
        let together = from != to && from.0 / self.gpus == to.0 / self.gpus;
        together
            .then(|| PeerChannel((to.0 % self.gpus + self.gpus - from.0 % self.gpus) % self.gpus))
    }

    /// Where a worker's port has a peer channel's records, and where its reports of progress. Down, each
    /// leads to the GPU that far on; up, it comes from the GPU that far back.
    pub fn peer_channel_connections(&self, peer_channel: PeerChannel) -> [Connection; 2] {
        [0, self.gpus - 1]
            .map(|skipped| Connection(self.schedule.connections + skipped + peer_channel.0))
    }

    /// The slots for copies from one GPU to one other.
    pub(crate) fn peer_channel_credit(&self) -> Credit {
        Credit::slots(self.schedule.peers.window.div_ceil(u32::from(self.gpus - 1).max(1)))
    }

    /// The time in which the ticks of all flows repeat, if that is at most a second.
    pub fn cycle(&self) -> Option<Duration> {
        let ways =
            |connection| [Direction::Up, Direction::Down].map(|way| self.flow(connection, way));
        let mut periods = self.connections().flat_map(ways).map(|flow| flow.sends().period);
        periods.try_fold(Duration::from_nanos(1), |cycle, period| {
            let multiples = (1..).map(|count| cycle.max(period) * count);
            multiples
                .take_while(|&time| time <= Duration::from_secs(1))
                .find(|&time| is_multiple(time, cycle.min(period)))
        })
    }

    /// From one move of a page to the next. It is whole command intervals, and keeps in step with the
    /// [cycle](Self::cycle) if that makes it less than three times as long.
    pub fn move_interval(&self) -> Duration {
        let tick = self.schedule.commands.interval;
        let least = LEAST_MOVE_INTERVAL.as_nanos().div_ceil(tick.as_nanos()) as u32;
        let cycle = self.cycle().unwrap_or(tick);
        let is_in_step = |&time: &Duration| is_multiple(cycle.max(time), cycle.min(time));
        (least..3 * least).map(|ticks| tick * ticks).find(is_in_step).unwrap_or(tick * least)
    }

    /// The records that go one way on one connection, or on either connection of a peer channel.
    pub fn flow(&self, connection: Connection, direction: Direction) -> Flow {
        let data = self.schedule.connections;
        let peer_channels = self.gpus - 1;
        let shared = |lane: Lane, turn: u8, turns: u8| {
            (
                Lane { window: lane.window.div_ceil(turns.into()), ..lane },
                u32::from(turn),
                u32::from(turns),
            )
        };
        let (lane, turn, turns) = match connection.0 {
            0 => shared(self.schedule.commands, 0, 1),
            n if n <= data => shared(self.schedule.data(direction), n - 1, data),
            n if n <= data + peer_channels => {
                let window = self.peer_channel_credit().total() as u32;
                (
                    Lane { window, ..self.schedule.peers },
                    (n - data - 1).into(),
                    peer_channels.into(),
                )
            }
            _ => shared(
                Lane { record: PROGRESS_BYTES as u32, window: 1, ..self.schedule.commands },
                0,
                1,
            ),
        };
        let Lane { interval, record, window } = lane;
        let period = interval * turns;
        // Then the batch is planned one stage budget after its commands are sent, and not two.
        let commands = self.schedule.commands;
        let is_early = direction == Direction::Down
            && commands.interval <= SHORT_INTERVAL
            && (connection.0 == 0 || connection.0 <= data && self.schedule.is_in_step());
        let shift =
            (commands.interval - stage_budget(commands, commands.interval)) * is_early.into();
        Flow {
            connection,
            direction,
            mode: self.mode,
            ticks: TickSchedule { first: interval * turn + shift, period },
            stage_budget: stage_budget(lane, period),
            is_low_latency: interval <= SHORT_INTERVAL,
            capacity: record as usize,
            window: window.into(),
            epoch_records: (self.epoch_bytes / u64::from(record)).max(16),
        }
    }
}

fn stage_budget(Lane { interval, record, .. }: Lane, period: Duration) -> Duration {
    let slack = if interval <= SHORT_INTERVAL { LOW_LATENCY_SLACK } else { SLACK };
    (slack + Duration::from_nanos(u64::from(record) / 4)).min(period / 4)
}

/// How many places on one GPU is from another, where the GPUs of a server stand in a ring. Both
/// know the lane from the first to the second by this number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PeerChannel(pub u8);

impl PeerChannel {
    /// Its place in [`SessionParams::peer_channels`], if it has one.
    pub fn index(self) -> usize {
        usize::from(self.0).wrapping_sub(1)
    }
}

/// One of a GPU's connections. Number zero carries commands, and the rest carry data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Connection(pub u8);

impl Connection {
    /// Carries commands up and reports down.
    pub const COMMANDS: Self = Self(0);

    /// Its place in [`SessionParams::connections`].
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
    ticks: TickSchedule,
    stage_budget: Duration,
    is_low_latency: bool,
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
    pub fn stage_budget(&self) -> Duration {
        self.stage_budget
    }

    /// How long before its tick a sender starts on a record. The server has a stage budget, and the client,
    /// which also copies the record and hashes it twice, has three. A low-latency lane takes less if it can,
    /// but not for an upload, whose content may have to come from memory where cover is in the cache.
    pub(crate) fn lead(&self) -> Duration {
        let (stages, bytes_per_nano) =
            if self.direction == Direction::Up { (3, 2) } else { (1, 4) };
        let work =
            LOW_LATENCY_SLACK / 2 + Duration::from_nanos(self.capacity as u64 / bytes_per_nano);
        let is_upload = self.direction == Direction::Up && self.connection != Connection::COMMANDS;
        let whole = self.stage_budget * stages;
        if self.is_low_latency && !is_upload { work.min(whole) } else { whole }
    }

    /// The times that lie a number of stages into each of this flow's periods. Each end counts
    /// from its own start, and the server's is later by the time that a record takes to reach it.
    ///
    /// | stage budget | up | down |
    /// | --- | --- | --- |
    /// | 0 | the client sends | the GPU seals |
    /// | 1 | | DMA |
    /// | 2 | DMA | the worker hands the record to the wire's process |
    /// | 3 | the GPU opens | that process finishes it |
    /// | 4, or sooner in a low-latency lane | | it sends |
    pub fn ticks(&self, stages: u32) -> TickSchedule {
        TickSchedule { first: self.ticks.first + self.stage_budget() * stages, ..self.ticks }
    }

    /// When its records are sent.
    pub fn sends(&self) -> TickSchedule {
        match self.direction {
            Direction::Up => self.ticks(0),
            Direction::Down => {
                TickSchedule { first: self.ticks(3).first + self.lead(), ..self.ticks }
            }
        }
    }
}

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
}

fn is_multiple(time: Duration, of: Duration) -> bool {
    time.as_nanos().is_multiple_of(of.as_nanos())
}
