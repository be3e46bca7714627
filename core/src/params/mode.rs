//! How much a session hides.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// How much a session hides. Each mode adds to the one before; all encrypt the wire.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Mode {
    /// Each call is forwarded as it comes. Sizes and times show.
    Baseline,
    /// Launches go in batches. Sizes and times still show.
    Batched,
    /// Sizes and rates are fixed. The server's CPU sees bulk data.
    Managed,
    /// As `Managed`, with bulk data sealed between the client and the GPU.
    #[default]
    Encrypted,
}

/// A name that is not a [`Mode`]'s.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the modes are baseline, batched, managed and encrypted")]
pub struct UnknownMode;

impl Mode {
    const NAMES: [(Self, &str); 4] = [
        (Self::Baseline, "baseline"),
        (Self::Batched, "batched"),
        (Self::Managed, "managed"),
        (Self::Encrypted, "encrypted"),
    ];

    /// Whether sizes and times follow from the schedule alone.
    pub fn is_padded(self) -> bool {
        self >= Self::Managed
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(Self::NAMES[*self as usize].1)
    }
}

impl FromStr for Mode {
    type Err = UnknownMode;

    fn from_str(text: &str) -> Result<Self, UnknownMode> {
        let found = Self::NAMES.iter().find(|(_, name)| *name == text);
        found.map(|(mode, _)| *mode).ok_or(UnknownMode)
    }
}
