//! The handshake's messages. A change to any of their encodings needs a new version.

use std::time::Duration;

use evenbeat_core::device::GpuId;
use evenbeat_core::failure::Failure;
use evenbeat_core::params::{Mode, SessionParams};
use evenbeat_core::rate::Rate;
use evenbeat_core::store::KeepName;
use evenbeat_core::wire::{Route, Train, Transport};
use serde::{Deserialize, Serialize};

use crate::server::GpuSummary;
use crate::store::Which;

/// The version of the handshake and of everything after it.
pub(crate) const VERSION: u32 = 7;

/// Each of the server's answers may be a refusal. That has the same form in every version.
pub(crate) type Answer<T> = Result<T, RefusalText>;

/// The server's reason for refusing, as the user is to read it.
#[derive(Serialize, Deserialize)]
pub(crate) struct RefusalText(pub(crate) String);

/// A client's first message. It follows [`VERSION`], which is a message of its own.
#[derive(Serialize, Deserialize)]
pub(crate) enum Hello {
    /// Asks what the server offers, for a new session.
    Open,
    /// Adds the connection of a path to an attempt.
    Join(SessionId, Attempt, u8),
    /// Starts an attempt to resume a cut link.
    Resume(SessionId, Attempt),
    /// See [`probe`](crate::probe).
    Probe,
    /// Asks for the client's stores, or to clear some. See [`remote`](crate::store::remote).
    Stores(Option<Which>),
    /// As `Open`, for a session whose server must give its evidence just after the [`SessionId`].
    OpenAttested,
    /// Asks for the evidence alone. See [`attestation`](crate::attestation).
    Evidence,
    /// Joins the queue for so many GPUs, or stays in it. Answered with a [`Place`]. Once that is 0, `Open`
    /// or `OpenAttested` may follow on the same connection.
    Wait(Mode, u8),
    /// Asks for 16 bytes that the server drew at its start. They order the queues of servers with one key.
    Rank,
    /// As `Stores`, for a client that says what it wants once it has verified the evidence of the CPU.
    StoresAttested,
}

/// How long either end waits for the other's next message in the queue.
pub(crate) const QUEUE_SILENCE: Duration = Duration::from_secs(30);

/// A client's place in the queue, from 1, or 0 once GPUs are held for it. Its size is fixed.
#[derive(Serialize, Deserialize)]
pub(crate) struct Place([u8; 2]);

impl From<u16> for Place {
    fn from(place: u16) -> Self {
        Self(place.to_le_bytes())
    }
}

impl From<Place> for u16 {
    fn from(Place(bytes): Place) -> Self {
        Self::from_le_bytes(bytes)
    }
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

/// The server's answer to [`Hello::Open`] and [`Hello::Probe`].
#[derive(Serialize, Deserialize)]
pub(crate) struct Offer {
    pub(crate) gpus: Vec<GpuSummary>,
    /// The CPUs that it may use.
    pub(crate) cpus: u16,
    /// Whether it has no session, and so lets its link be measured.
    pub(crate) is_free: bool,
}

/// Asks for a session, and gives the number that this server's first GPU has in it.
#[derive(Serialize, Deserialize)]
pub(crate) struct Terms(pub(crate) SessionParams, pub(crate) GpuId);

/// Follows the [`Terms`], with the name under which uploads are to be kept.
#[derive(Serialize, Deserialize)]
pub(crate) struct Keep(pub(crate) Option<KeepName>);

/// The server's answer to [`Hello::Resume`].
#[derive(Serialize, Deserialize)]
pub(crate) enum ResumeAnswer {
    /// The session can resume.
    Waiting,
    /// The session is over. An error says why its link broke.
    Over(Result<(), Failure>),
}

/// What a client says as it looks for a route.
#[derive(Serialize, Deserialize)]
pub(crate) enum RouteStep {
    /// Answered at once, with a [`Proof`].
    Begin,
    /// The client has responded to a challenge. Answered with a [`Proof`].
    AskForProof,
    /// Both ends send a train, up and down. Answered with an [`Estimate`].
    Trains(Transport, [Train; 2]),
    /// The last step. It has no answer.
    Choose(Route),
}

/// The rate at which a train up arrived, or zero. Its size is fixed, so that handshakes over one clear
/// link all have the same bytes.
#[derive(Serialize, Deserialize)]
pub(crate) struct Estimate([u8; 8]);

impl From<Option<Rate>> for Estimate {
    fn from(rate: Option<Rate>) -> Self {
        Self(rate.map_or(0, |rate| rate.0).to_le_bytes())
    }
}

impl From<Estimate> for Option<Rate> {
    fn from(Estimate(bytes): Estimate) -> Self {
        Some(u64::from_le_bytes(bytes)).filter(|&rate| rate > 0).map(Rate)
    }
}

/// Whether the server can send datagrams to its client.
#[derive(PartialEq, Serialize, Deserialize)]
pub(crate) enum Proof {
    /// Never, since it has no UDP port.
    NoPort,
    /// Not yet.
    Awaited,
    /// The client has proved an address.
    Given,
}

/// The client's last message. At a session's start its clock starts as it sends this, and the server's as it arrives.
#[derive(Serialize, Deserialize)]
pub(crate) struct Start;

/// A random name that the server gives a session.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct SessionId(pub(crate) [u8; 16]);
