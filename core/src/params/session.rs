//! The parameters that both ends agree on, and their limits.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::connection::{Connection, PeerChannel};
use super::mode::Mode;
use crate::credit::Credit;
use crate::device::GpuId;
use crate::length::{self, Length};
use crate::limits::GPUS;
use crate::rate::{MOST_LEAK_BITS, Rate, Rates};
use crate::schedule::{DEFAULT_CEILING, InvalidSchedule, Schedule, Tempo};

/// The most bytes sealed under one key. TLS 1.3 allows AES-GCM over twenty times as many.
pub const EPOCH_BYTES: u64 = 16 << 30;

/// How long a cut link has to resume, unless the client asks for another time.
pub const GRACE: Duration = Duration::from_secs(30);
/// The longest that a client may ask for. The server holds its GPUs meanwhile.
pub const LONGEST_GRACE: Duration = Duration::from_secs(600);

/// The parameters of a session. They are public.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SessionParams {
    /// How much it hides.
    pub mode: Mode,
    /// The sizes and rates of its lanes.
    pub schedule: Schedule,
    /// The most that it sends to and from each server. With none, that is what the schedule's lanes add
    /// up to.
    pub rates: Option<Rates>,
    /// The bits that changes of rate may leak. At most [`MOST_LEAK_BITS`].
    pub leak_bits: u8,
    /// When it ends.
    pub length: Length,
    /// Keys rotate after about this many bytes of records. At most [`EPOCH_BYTES`].
    pub epoch_bytes: u64,
    /// The GPUs that it takes on each of its servers. Each has connections of its own.
    pub gpus: u8,
    /// How long each end waits for a cut link to resume. At most [`LONGEST_GRACE`].
    pub grace: Duration,
}

/// A limit that a session's parameters break. The fault lies with whoever chose them.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ParamsError {
    /// The schedule breaks one of its own.
    #[error("the schedule's {0}")]
    Schedule(InvalidSchedule),
    /// A fixed or longest length is outside [`length::FIXED`].
    #[error("a session's fixed or longest length must be from 100ms to 365 days")]
    FixedLength,
    /// The grace period is over [`LONGEST_GRACE`].
    #[error("the grace period for a cut link is at most 10 minutes")]
    Grace,
    /// An epoch is over [`EPOCH_BYTES`].
    #[error("keys must rotate at least every 16 GiB")]
    Epoch,
    /// There is no GPU, or there are too many.
    #[error("a session has from 1 to {GPUS} GPUs")]
    GpuCount,
    /// A rate is below [`Rate::LEAST`] or above [`Rate::MOST`].
    #[error("a rate must be from {} to {}", Rate::LEAST, Rate::MOST)]
    Rate,
    /// There are more bits than [`MOST_LEAK_BITS`].
    #[error("at most {MOST_LEAK_BITS} bits may leak")]
    LeakBits,
}

impl Default for SessionParams {
    fn default() -> Self {
        Self {
            mode: Mode::default(),
            schedule: Schedule::derive(Rates::both(DEFAULT_CEILING), Tempo::Slow),
            rates: None,
            leak_bits: 0,
            length: Length::default(),
            epoch_bytes: EPOCH_BYTES,
            gpus: 1,
            grace: GRACE,
        }
    }
}

impl SessionParams {
    /// Checks every limit. The rest of the core relies on this.
    pub fn check(&self) -> Result<(), ParamsError> {
        self.schedule.check().map_err(ParamsError::Schedule)?;
        if self.length.longest().is_some_and(|length| !length::FIXED.contains(&length)) {
            Err(ParamsError::FixedLength)
        } else if self.grace > LONGEST_GRACE {
            Err(ParamsError::Grace)
        } else if self.epoch_bytes > EPOCH_BYTES {
            Err(ParamsError::Epoch)
        } else if !(1..=GPUS).contains(&self.gpus) {
            Err(ParamsError::GpuCount)
        } else if self.rates.is_some_and(|rates| rates != rates.map(Rate::bounded)) {
            Err(ParamsError::Rate)
        } else if self.leak_bits > MOST_LEAK_BITS {
            Err(ParamsError::LeakBits)
        } else {
            Ok(())
        }
    }

    /// The most that it sends to and from each server.
    pub fn ceiling(&self) -> Rates {
        let for_all = |rate: Rate| Rate(rate.0.saturating_mul(self.gpus.into())).bounded();
        self.rates.unwrap_or_else(|| self.schedule.rates().map(for_all))
    }

    /// The connections of one GPU to the client, the one for commands first.
    pub fn connections(&self) -> impl Iterator<Item = Connection> + Clone + use<> {
        std::iter::once(Connection::Commands).chain(self.data_connections())
    }

    /// Those of them that carry bulk data.
    pub fn data_connections(&self) -> impl Iterator<Item = Connection> + Clone + use<> {
        (0..self.schedule.connections).map(Connection::Data)
    }

    /// The connections of one GPU to the others of its server: all for data, and then all for progress.
    pub fn peer_connections(&self) -> impl Iterator<Item = Connection> + Clone + use<> {
        let data = self.peer_channels().map(Connection::PeerData);
        data.chain(self.peer_channels().map(Connection::PeerProgress))
    }

    /// All that a GPU's worker has: those to the client, and then those to other GPUs.
    pub fn ring_connections(&self) -> impl Iterator<Item = Connection> + Clone + use<> {
        self.connections().chain(self.peer_connections())
    }

    /// The channels from one GPU to the others of its server.
    pub fn peer_channels(&self) -> impl Iterator<Item = PeerChannel> + Clone + use<> {
        (1..self.gpus).map(PeerChannel)
    }

    /// The channel from one GPU to another, if they are different GPUs of one server.
    pub fn peer_channel(&self, from: GpuId, to: GpuId) -> Option<PeerChannel> {
        let together = from != to && from.0 / self.gpus == to.0 / self.gpus;
        together
            .then(|| PeerChannel((to.0 % self.gpus + self.gpus - from.0 % self.gpus) % self.gpus))
    }

    /// The slots for copies from one GPU to one other.
    pub(crate) fn peer_channel_credit(&self) -> Credit {
        Credit::slots(self.schedule.peers.window.div_ceil(u32::from(self.gpus - 1).max(1)))
    }
}
