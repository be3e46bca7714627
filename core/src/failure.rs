//! Why a session can do no more work.

use serde::{Deserialize, Serialize};

/// An error that ends all work in a session. Every later call of the program reports it.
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
    Protocol(String),
    /// A connection closed or fell silent.
    #[error("link lost: {0}")]
    Link(String),
    /// The session reached its length while the program still needed it.
    #[error("the session reached its length before the program finished")]
    Ended,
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
}
