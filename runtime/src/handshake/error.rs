//! Why a handshake failed.

use std::io;

use evenbeat_attest::Rejection;
use evenbeat_core::failure::{Failure, printable};
use evenbeat_core::params::ParamsError;
use rustls::AlertDescription;

use crate::tls;

/// Why a session could not start.
#[derive(Debug, thiserror::Error)]
pub enum HandshakeError {
    /// The other end's key is not one that this end was given.
    #[error("wrong key: the other end's key is not the one that was pinned")]
    WrongKey,
    /// The other end was not given this end's key.
    #[error("wrong key: the other end does not accept this end's key")]
    KeyNotAccepted,
    /// The server refused, in these words.
    #[error("the server refused the session: {0}")]
    Refused(String),
    /// The client has waited for this long, and is still at this place in the queue.
    #[error("the server is still busy after {0:?}, with this client at place {1} in its queue")]
    StillBusy(std::time::Duration, u16),
    /// The server was asked for evidence, and gave this reason for having none.
    #[error("the server offers no evidence: {0}")]
    NoEvidence(String),
    /// Its evidence is bad, or does not meet the policy.
    #[error("the server's evidence is refused: {}", printable(&.0.to_string()))]
    Evidence(Rejection),
    /// The caller's parameters break a limit.
    #[error(transparent)]
    SessionParams(ParamsError),
    /// The caller has chosen two GPUs that cannot be in one session.
    #[error(
        "GPUs {0} and {1} have memory at the same addresses, since a driver cannot choose them"
    )]
    OverlappingArenas(usize, usize),
    /// The other end is not evenbeat, or something altered or held up the handshake.
    #[error("the handshake failed: {0}")]
    Broken(HandshakeFault),
    /// The other end gave no reason.
    #[error("the handshake failed: the other end closed the connection")]
    Closed,
    /// The network or this machine failed.
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// What the other end, or the network, did wrong in a handshake.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum HandshakeFault {
    /// A step passed its deadline.
    #[error("it took too long")]
    TooSlow,
    /// A peer sent too much before it had proved its key.
    #[error("it is too long")]
    TooLong,
    /// The bytes are not a record of TLS.
    #[error("the other end does not speak TLS")]
    NotTls,
    /// TLS failed.
    #[error("{0}")]
    Tls(rustls::Error),
    /// A message does not decode.
    #[error("{0}")]
    Malformed(Failure),
    /// The server did not do as the parameters say.
    #[error("the server opened another number of GPUs")]
    GpuCount,
    /// The two ends count the session's stores differently.
    #[error("it has the wrong number of stores")]
    StoreCount,
    /// A connection belongs to an attempt that a later one has replaced.
    #[error("a connection that its client has given up")]
    StaleConnection,
    /// A client made more connections at once than a session has use for.
    #[error("a connection too many")]
    ExtraConnection,
    /// A client did not make all of its session's connections.
    #[error("a connection did not arrive")]
    MissingConnection,
    /// A client asked for a train or a route that no session has.
    #[error("a route that the session cannot take")]
    BadRoute,
    /// Measuring the link failed, for this reason.
    #[error("the link carries next to nothing: {0}")]
    NoThroughput(io::Error),
}

impl From<HandshakeFault> for HandshakeError {
    fn from(fault: HandshakeFault) -> Self {
        Self::Broken(fault)
    }
}

impl From<Rejection> for HandshakeError {
    fn from(rejection: Rejection) -> Self {
        Self::Evidence(rejection)
    }
}

impl From<rustls::Error> for HandshakeError {
    fn from(error: rustls::Error) -> Self {
        match error {
            rustls::Error::AlertReceived(AlertDescription::AccessDenied) => Self::KeyNotAccepted,
            error if error == tls::UNKNOWN_KEY => Self::WrongKey,
            error => HandshakeFault::Tls(error).into(),
        }
    }
}
