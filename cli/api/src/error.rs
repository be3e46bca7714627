//! Why a call failed.

use evenbeat_core::failure::Failure;
use evenbeat_guest as guest;
use evenbeat_runtime::HandshakeError;

/// Why a call failed. Its text gives the details.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{text}")]
pub struct Error {
    kind: ErrorKind,
    text: String,
}

/// What a caller may want to tell apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The call was wrong, and did nothing.
    Invalid,
    /// There is no room in the GPU's memory. The session goes on.
    OutOfMemory,
    /// No session could be had.
    Connect,
    /// One end does not know the other's key.
    WrongKey,
    /// A kernel faulted, or the GPU was lost. Every later call fails too.
    Gpu,
    /// A record was altered, dropped, repeated or reordered. Every later call fails too.
    Integrity,
    /// The link was lost. Every later call fails too.
    Link,
    /// The session has reached its length.
    Ended,
    /// A server has no evidence, or evidence that the policy refuses.
    Attestation,
}

impl Error {
    /// What kind of error it is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub(crate) fn new(kind: ErrorKind, text: impl ToString) -> Self {
        Self { kind, text: text.to_string() }
    }

    /// Says which server it befell.
    pub(crate) fn at(self, server: &str) -> Self {
        Self::new(self.kind, format!("{server}: {self}"))
    }

    // These are not `From`, which would make the types of the inner crates public.

    pub(crate) fn failure(failure: Failure) -> Self {
        let kind = match failure {
            Failure::Access(_)
            | Failure::Fault(..)
            | Failure::Launch(_)
            | Failure::WorkerDied(_)
            | Failure::Lost(_)
            | Failure::Forked(_)
            | Failure::HostMemory(_)
            | Failure::EventAbandoned
            | Failure::Zeros
            | Failure::Collective(_)
            | Failure::NoQueue
            | Failure::TextOfSeveral
            | Failure::NoRoom => ErrorKind::Gpu,
            Failure::MissingKernel(_) => ErrorKind::Invalid,
            Failure::Integrity(_) => ErrorKind::Integrity,
            Failure::Protocol(_) | Failure::Link(_) => ErrorKind::Link,
            Failure::Ended | Failure::Withdrawn(_) => ErrorKind::Ended,
        };
        Self::new(kind, failure)
    }

    pub(crate) fn guest(error: guest::Error) -> Self {
        match error {
            guest::Error::Failed(failure) => Self::failure(failure),
            guest::Error::NoSession | guest::Error::Attach(_) => {
                Self::new(ErrorKind::Connect, error)
            }
            guest::Error::OutOfMemory => Self::new(ErrorKind::OutOfMemory, error),
            _ => Self::new(ErrorKind::Invalid, error),
        }
    }

    pub(crate) fn handshake(error: HandshakeError) -> Self {
        match error {
            HandshakeError::WrongKey | HandshakeError::KeyNotAccepted => {
                Self::new(ErrorKind::WrongKey, error)
            }
            HandshakeError::SessionParams(_) | HandshakeError::OverlappingArenas(..) => {
                Self::new(ErrorKind::Invalid, error)
            }
            HandshakeError::NoEvidence(_) | HandshakeError::Evidence(_) => {
                Self::new(ErrorKind::Attestation, error)
            }
            _ => Self::new(ErrorKind::Connect, error),
        }
    }
}
