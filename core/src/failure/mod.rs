//! Why a process, or a whole session, can do no more work.

mod load;
mod violation;

use serde::{Deserialize, Serialize};

pub use self::load::{LoadError, LoadFault};
pub use self::violation::{ProtocolError, Violation};

/// The exit status of a worker whose driver has [stalled](crate::limits::DRIVER_STALL).
pub const STALLED_STATUS: i32 = 75;

/// An error that ends all work of a process, or of a whole session. Every later call reports it.
///
/// Callers act on the variant. The text in one is only for the user: a driver's or the system's own
/// words, or the address that was at fault.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Failure {
    /// A kernel faulted, which kills the GPU's whole context.
    #[error("GPU fault: {1}")]
    Fault(FaultKind, String),
    /// The driver would not start a kernel.
    #[error("the GPU refused a launch: {0}")]
    Launch(String),
    /// The process that owns the GPU is gone. ROCm ends it like this on a fault.
    #[error("the GPU's worker died: {0}")]
    WorkerDied(String),
    /// Something was altered, dropped, repeated or reordered on its way.
    #[error("integrity failure: {0}")]
    Integrity(String),
    /// The other end holds the right keys but broke the protocol.
    #[error("protocol violation: {0}")]
    Protocol(ProtocolError),
    /// A connection closed or fell silent.
    #[error("link lost: {0}")]
    Link(String),
    /// The session reached its length while the program still needed it.
    #[error("the session reached its length before the program finished")]
    Ended,
    /// The workers were replaced for this cause, and the process had memory or work on their GPUs.
    #[error("this process lost its GPU memory and work when the GPU was reset: {0}")]
    Lost(String),
    /// A forked child gave the GPU an address of its parent's.
    #[error("a forked child cannot use its parent's GPU memory: {0}")]
    Forked(String),
    /// Memory that the host and kernels share was used in a way that cannot give the right result.
    #[error("host memory: {0}")]
    HostMemory(String),
    /// A launch named a kernel that has no code for the GPU. Only that launch fails.
    #[error("a kernel did not run: {0}")]
    MissingKernel(String),
    /// Kernels kept ours off the GPU for [`ROOM_WAIT`](crate::limits::ROOM_WAIT).
    #[error(
        "kernels have filled the GPU for 5 minutes with no block ending, and left no room for another stream's copy or event, or to read their own text; launch no more blocks than the GPU holds at once"
    )]
    NoRoom,
    /// A kernel held up unordered work for [`QUEUE_WAIT`](crate::limits::QUEUE_WAIT).
    #[error(
        "a kernel or a node of a graph has held up another stream, branch or dependent launch that shares its queue for 5 minutes (30 if it is a collective), and may be waiting for that; keep at most 12 streams busy, and launch kernels that poll for each other in separate streams and not in a graph"
    )]
    NoQueue,
    /// The process waits for, or asks about, a shared event that can never happen.
    #[error(
        "the process that recorded a shared event ended or failed before the work ahead of it was done"
    )]
    EventAbandoned,
    /// A stream waited for a communicator that had broken, and the process did not abort that.
    #[error("a collective cannot finish: {0}")]
    Collective(String),
    /// A lasting session goes on, but not for this process.
    #[error("this process no longer has the GPU: {0}")]
    Withdrawn(String),
    /// Work on the GPU wrote to reserved addresses that the program had closed to that.
    #[error("GPU fault: {0}")]
    Access(String),
    /// The process has shared memory that the zeros for another's unfinished upload may have reached.
    #[error(
        "a process ended or failed in the midst of a copy to the GPU, so memory that this one shares may hold wrong results"
    )]
    Zeros,
    /// A child grid has printed, and it may have been any of several processes'.
    #[error(
        "a kernel that another kernel launched has printed, and the GPU cannot tell which of several processes it belongs to; run the processes that print from such kernels one at a time"
    )]
    TextOfSeveral,
}

impl Failure {
    /// Replaces control characters, so that a peer's words stay text on a terminal and in logs.
    #[must_use]
    pub fn printable(mut self) -> Self {
        if let Some(text) = self.text_mut() {
            *text = printable(text);
        }
        self
    }

    /// Says which server or GPU it befell.
    #[must_use]
    pub fn at(mut self, place: impl std::fmt::Display) -> Self {
        if let Some(text) = self.text_mut() {
            *text = format!("{place}: {text}");
        }
        self
    }

    /// Whether it befell a worker alone, so that a new one can take over.
    pub(crate) fn spares_session(&self) -> bool {
        matches!(self, Self::Fault(..) | Self::Launch(_) | Self::WorkerDied(_))
    }

    pub(crate) fn text_mut(&mut self) -> Option<&mut String> {
        match self {
            Self::Fault(_, text)
            | Self::Launch(text)
            | Self::WorkerDied(text)
            | Self::Integrity(text)
            | Self::Protocol(ProtocolError { context: text, .. })
            | Self::Link(text)
            | Self::Lost(text)
            | Self::Forked(text)
            | Self::Access(text)
            | Self::HostMemory(text)
            | Self::Collective(text)
            | Self::Withdrawn(text)
            | Self::MissingKernel(text) => Some(text),
            Self::Ended
            | Self::NoRoom
            | Self::NoQueue
            | Self::EventAbandoned
            | Self::Zeros
            | Self::TextOfSeveral => None,
        }
    }

    /// Encodes it, with as much of its text as fits some room of over 16 bytes. Returns the length.
    pub(crate) fn encode_within(&self, room: &mut [u8]) -> usize {
        let mut failure = self.clone();
        if let Some(text) = failure.text_mut() {
            text.truncate(text.floor_char_boundary(room.len() - 16));
        }
        crate::codec::encode_into(&failure, room);
        crate::codec::encoded_len(&failure)
    }
}

impl From<Violation> for Failure {
    fn from(violation: Violation) -> Self {
        Self::Protocol(ProtocolError { violation, context: String::new() })
    }
}

/// A peer's text, with each control character replaced by a space.
pub fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}

/// Fails with [`Failure::Protocol`] unless a peer has kept a rule.
pub(crate) fn ensure(kept: bool, violation: Violation) -> Result<(), Failure> {
    if kept { Ok(()) } else { Err(violation.into()) }
}

/// The kinds of GPU fault that drivers tell apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FaultKind {
    /// An access to memory that the kernel does not have.
    Address,
    /// An instruction that the GPU does not have.
    Instruction,
    /// A trap, as from a failed `assert`.
    Trap,
    /// Any other.
    Other,
    /// A failed `assert`, on a GPU that tells it from another trap.
    Assertion,
}
