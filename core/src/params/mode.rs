//! How much a session hides.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// How much a session hides. All encrypt the wire, and one that compares greater hides more.
// Stored files hold a variant's place in this list, so a new one goes last. The numbers give the order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Mode {
    /// Each call is forwarded as it comes. Sizes and times show.
    Baseline = 0,
    /// Launches go in batches. Sizes and times still show.
    Batched = 1,
    /// Sizes and rates are fixed, on the wire and on the bus. The server's CPU sees bulk data.
    Managed = 3,
    /// As `Managed`, with bulk data sealed between the client and the GPU.
    #[default]
    Encrypted = 4,
    /// The wire is as in `Encrypted`. The server runs work as it arrives, on the whole GPU, so its
    /// CPU sees bulk data and its bus shows sizes and times.
    Wire = 2,
}

/// A name that is not a [`Mode`]'s.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the modes are baseline, batched, wire, managed and encrypted")]
pub struct UnknownMode;

impl Mode {
    /// All of them, from the one that hides least.
    pub const ALL: [Self; 5] =
        [Self::Baseline, Self::Batched, Self::Wire, Self::Managed, Self::Encrypted];

    /// Whether the sizes and times of packets follow from public values alone.
    pub fn pads_wire(self) -> bool {
        self >= Self::Wire
    }

    /// Whether the sizes and times of calls on the GPU's driver do.
    pub fn pads_bus(self) -> bool {
        self >= Self::Managed
    }

    fn name(self) -> &'static str {
        match self {
            Self::Baseline => "baseline",
            Self::Batched => "batched",
            Self::Wire => "wire",
            Self::Managed => "managed",
            Self::Encrypted => "encrypted",
        }
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Mode {
    type Err = UnknownMode;

    fn from_str(text: &str) -> Result<Self, UnknownMode> {
        Self::ALL.into_iter().find(|mode| mode.name() == text).ok_or(UnknownMode)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stored_modes_keep_their_numbers_and_each_mode_hides_more_than_the_last() {
        let stored = (0..5).map(|number| postcard::from_bytes::<Mode>(&[number]).unwrap().name());
        assert!(stored.eq(["baseline", "batched", "managed", "encrypted", "wire"]));
        assert!(Mode::ALL.is_sorted());
        assert_eq!(Mode::ALL.map(|mode| mode.name().parse()), Mode::ALL.map(Ok));
    }
}
