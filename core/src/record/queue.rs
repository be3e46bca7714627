//! Names for the queues whose data and commands records carry.

use crate::limits::QUEUES;

/// One of the [`QUEUES`] that a session's streams are spread over.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(try_from = "u8")]
pub struct QueueId(u8);

impl QueueId {
    /// Takes nothing that may have to wait, so that a copy can get past any number of polling kernels.
    /// It always runs on [`Queue::COPIES`](crate::device::Queue::COPIES).
    pub const COPIES: Self = Self(QUEUES as u8 - 1);

    /// All of them.
    pub fn all() -> impl Iterator<Item = Self> + Clone {
        (0..QUEUES as u8).map(Self)
    }

    /// All of them, starting after this one, so that they can take turns.
    pub fn round(self) -> impl Iterator<Item = Self> {
        Self::all().cycle().skip(self.index() + 1).take(QUEUES)
    }

    /// A number below [`QUEUES`].
    pub fn index(self) -> usize {
        self.0.into()
    }
}

/// A number that is not a [`QueueId`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("no such queue")]
pub struct NoSuchQueue;

/// Some of the queues.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct QueueSet(u16);

impl QueueSet {
    /// Its members.
    pub fn iter(self) -> impl Iterator<Item = QueueId> {
        QueueId::all().filter(move |queue| self.0 >> queue.0 & 1 == 1)
    }

    /// Whether it has none.
    pub fn is_empty(self) -> bool {
        self.iter().next().is_none()
    }

    /// Adds one.
    pub fn insert(&mut self, queue: QueueId) {
        self.0 |= 1 << queue.0;
    }
}

impl TryFrom<u8> for QueueId {
    type Error = NoSuchQueue;

    fn try_from(index: u8) -> Result<Self, Self::Error> {
        if usize::from(index) < QUEUES { Ok(Self(index)) } else { Err(NoSuchQueue) }
    }
}
