//! Why evidence is refused.

use std::fmt::{self, Display};

/// A check that evidence has failed. The fault is the server's.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the check of {check} failed: {detail}")]
pub struct Rejection {
    /// Which one.
    pub check: Check,
    /// What was found. It may quote the server's bytes.
    pub detail: String,
}

/// What evidence is checked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Check {
    /// It is whole, within its limits, and of a kind that is supported.
    Format,
    /// Its chains end at a pinned root.
    Root,
    /// Each certificate may do what it does, and fits the report.
    Certificate,
    /// Each signature is right.
    Signature,
    /// Each certificate and table is valid now.
    Expiry,
    /// Current lists show that no certificate is revoked.
    Revocation,
    /// It was made for this handshake.
    Binding,
    /// The host can neither debug nor migrate what it describes, and the GPUs are confidential.
    Mode,
    /// The firmware is new enough.
    Firmware,
    /// The policy lists what was measured.
    Measurement,
}

pub(crate) type Result<T> = std::result::Result<T, Rejection>;

impl Check {
    pub(crate) fn fails(self, detail: impl Display) -> Rejection {
        Rejection { check: self, detail: detail.to_string() }
    }

    pub(crate) fn require(self, holds: bool, otherwise: impl Display) -> Result<()> {
        if holds { Ok(()) } else { Err(self.fails(otherwise)) }
    }
}

impl Rejection {
    /// Says whose evidence it was.
    pub(crate) fn of(self, part: impl Display) -> Self {
        self.check.fails(format_args!("{part}: {}", self.detail))
    }
}

impl Display for Check {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Format => "the format",
            Self::Root => "the root",
            Self::Certificate => "the certificates",
            Self::Signature => "the signature",
            Self::Expiry => "expiry",
            Self::Revocation => "revocation",
            Self::Binding => "the binding",
            Self::Mode => "the mode",
            Self::Firmware => "the firmware",
            Self::Measurement => "the measurement",
        })
    }
}
