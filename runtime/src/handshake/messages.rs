//! The handshake's messages. A change to any of their encodings needs a new version.

use std::time::Duration;

use evenbeat_core::device::GpuId;
use evenbeat_core::failure::Failure;
use evenbeat_core::params::{Connection, SessionParams};
use serde::{Deserialize, Serialize};

/// The version of the handshake and of everything after it.
pub(crate) const VERSION: u32 = 3;

/// Each of the server's answers may be a refusal. That has the same form in every version.
pub(crate) type Answer<T> = Result<T, RefusalText>;

/// The server's reason for refusing, as the user is to read it.
#[derive(Serialize, Deserialize)]
pub(crate) struct RefusalText(pub(crate) String);

/// A client's first message. It follows [`VERSION`], which is a message of its own.
#[derive(Serialize, Deserialize)]
pub(crate) enum Hello {
    /// Asks for a new session, and gives the number that this server's first GPU has in it.
    Open(SessionParams, GpuId),
    /// Adds a connection to an attempt.
    Join(SessionId, Attempt, ConnectionId),
    /// Starts an attempt to resume a cut link.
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
pub(crate) struct FixedU64([u8; 8]);

impl From<u64> for FixedU64 {
    fn from(count: u64) -> Self {
        Self(count.to_le_bytes())
    }
}

impl From<FixedU64> for u64 {
    fn from(count: FixedU64) -> Self {
        Self::from_le_bytes(count.0)
    }
}

/// The server's answer to [`Hello::Resume`].
#[derive(Serialize, Deserialize)]
pub(crate) enum ResumeAnswer {
    /// The session can resume. This counts the records with content that have come on each connection.
    Waiting(Vec<FixedU64>),
    /// The session is over. An error says why its link broke.
    Over(Result<(), Failure>),
}

/// The client's last message on resuming.
#[derive(Serialize, Deserialize)]
pub(crate) struct ResumeStart {
    /// The records with content that it has received on each connection.
    pub(crate) counts: Vec<FixedU64>,
    /// The session's end in nanoseconds, or all ones if it is not settled.
    end: FixedU64,
}

impl ResumeStart {
    pub(crate) fn new(counts: Vec<FixedU64>, end: Option<Duration>) -> Self {
        let end = end.and_then(|end| end.as_nanos().try_into().ok()).unwrap_or(u64::MAX);
        Self { counts, end: end.into() }
    }

    /// When the session ends, if that is settled.
    pub(crate) fn end(&self) -> Option<Duration> {
        Some(self.end.into()).filter(|&end| end != u64::MAX).map(Duration::from_nanos)
    }
}

/// One connection of one GPU.
pub(crate) type ConnectionId = (GpuId, Connection);

/// The connections to a server whose GPUs start at `first`, in the order in which they are made.
pub(crate) fn connection_ids(
    params: &SessionParams,
    first: GpuId,
) -> impl Iterator<Item = ConnectionId> {
    (0..params.gpus).flat_map(move |gpu| {
        params.connections().map(move |connection| (GpuId(first.0 + gpu), connection))
    })
}

/// The client's last message. Its clock starts as it sends this, and the server's as it arrives.
#[derive(Serialize, Deserialize)]
pub(crate) struct Start;

/// A random name that the server gives a session.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct SessionId(pub(crate) [u8; 16]);
