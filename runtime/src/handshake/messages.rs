//! The handshake's messages. A change to any of their encodings needs a new version.

use std::time::Duration;

use evenbeat_core::device::GpuId;
use evenbeat_core::failure::Failure;
use evenbeat_core::params::{Connection, SessionParams};
use serde::{Deserialize, Serialize};

/// The version of the handshake and of everything after it.
pub(crate) const VERSION: u32 = 3;

/// A client's first message. It follows [`VERSION`], which is a message of its own.
#[derive(Serialize, Deserialize)]
pub(crate) enum Hello {
    /// With the number that this server's first GPU has in the session.
    Open(SessionParams, GpuId),
    Join(SessionId, Attempt, Line),
    Resume(SessionId, Attempt),
    /// See [`probe`](crate::probe).
    Probe,
}

/// Numbers a client's sets of connections, so that a straggler from one cannot upset the next.
#[derive(Clone, Copy, PartialEq, PartialOrd, Serialize, Deserialize)]
pub(crate) struct Attempt(u64);

impl Attempt {
    pub(crate) const FIRST: Self = Self(0);

    pub(crate) fn next(self) -> Self {
        Self(self.0 + 1)
    }
}

/// A number that depends on the program, in an encoding whose size does not.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Count([u8; 8]);

impl From<u64> for Count {
    fn from(count: u64) -> Self {
        Self(count.to_le_bytes())
    }
}

impl From<Count> for u64 {
    fn from(count: Count) -> Self {
        Self::from_le_bytes(count.0)
    }
}

/// The server's answer to [`Hello::Resume`].
#[derive(Serialize, Deserialize)]
pub(crate) enum Standing {
    /// With the records with content that it has received on each connection.
    Waiting(Vec<Count>),
    /// With why the link broke, if it did.
    Over(Result<(), Failure>),
}

/// The client's last message on resuming.
#[derive(Serialize, Deserialize)]
pub(crate) struct Restart {
    /// The records with content that it has received on each connection.
    pub(crate) counts: Vec<Count>,
    /// In nanoseconds, or all ones if it is not settled.
    end: Count,
}

impl Restart {
    pub(crate) fn new(counts: Vec<Count>, end: Option<Duration>) -> Self {
        let end = end.and_then(|end| end.as_nanos().try_into().ok()).unwrap_or(u64::MAX);
        Self { counts, end: end.into() }
    }

    /// When the session ends, if that is settled.
    pub(crate) fn end(&self) -> Option<Duration> {
        Some(self.end.into()).filter(|&end| end != u64::MAX).map(Duration::from_nanos)
    }
}

/// One connection of one GPU.
pub(crate) type Line = (GpuId, Connection);

/// The connections to a server whose GPUs start at `first`, in the order in which they are made.
pub(crate) fn lines(params: &SessionParams, first: GpuId) -> impl Iterator<Item = Line> {
    (0..params.gpus).flat_map(move |gpu| {
        params.connections().map(move |connection| (GpuId(first.0 + gpu), connection))
    })
}

/// The client's last message. Its clock starts as it sends this, and the server's as it arrives.
#[derive(Serialize, Deserialize)]
pub(crate) struct Start;

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct SessionId(pub(crate) [u8; 16]);
