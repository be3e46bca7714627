//! The GPUs that can be simulated, and the numbers that they share.

use std::fmt;
use std::str::FromStr;

use evenbeat_codeobj::Target;

/// Where flat addresses reach a block's shared memory.
pub const SHARED_APERTURE: u64 = 1 << 48;
/// Where flat addresses reach a thread's private memory.
pub const PRIVATE_APERTURE: u64 = 2 << 48;
/// The shared memory of a compute unit, and the most that a block can have.
pub const SHARED_BYTES: u32 = 64 << 10;
/// The rate of `s_memtime`, which `clock()` reads.
pub const CLOCK_KHZ: u32 = 1_000_000;
/// The rate of `s_memrealtime`, which `wall_clock64()` reads.
pub const TIMER_KHZ: u32 = 100_000;

/// An instruction set.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Arch {
    /// CDNA 2, as in the MI200 series.
    #[default]
    Gfx90a,
    /// CDNA 3, as in the MI300 series.
    Gfx942,
}

/// A name that is no [`Arch`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the simulator runs gfx90a and gfx942, not {0:?}")]
pub struct UnknownArch(String);

impl Arch {
    /// All of them, the default first.
    pub const ALL: [Self; 2] = [Self::Gfx90a, Self::Gfx942];

    /// Its target ID, with the features that these GPUs usually have.
    pub fn target(self) -> Target {
        Target { processor: self.to_string(), sramecc: Some(true), xnack: Some(false) }
    }

    /// The first that runs code for any of these targets.
    pub fn running(targets: &[Target]) -> Option<Self> {
        Self::ALL.into_iter().find(|arch| targets.iter().any(|code| code.runs_on(&arch.target())))
    }
}

impl fmt::Display for Arch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Gfx90a => "gfx90a",
            Self::Gfx942 => "gfx942",
        })
    }
}

impl FromStr for Arch {
    type Err = UnknownArch;

    fn from_str(name: &str) -> Result<Self, UnknownArch> {
        let found = Self::ALL.into_iter().find(|arch| arch.to_string() == name);
        found.ok_or_else(|| UnknownArch(name.to_owned()))
    }
}
