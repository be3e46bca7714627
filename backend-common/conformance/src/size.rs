//! How large the checks' inputs are.

/// How much work the checks do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Size {
    /// Tens of KiB at a time, for a GPU whose instructions are emulated.
    Small,
    /// Up to a MiB at a time.
    Medium,
    /// For a real GPU. The largest checks pass 4 GiB, and need 16 GiB on the GPU and 8 on the host.
    Large,
}

impl Size {
    /// The most bytes of one random input.
    pub(crate) fn bytes(self) -> u64 {
        self.pick(40 << 10, 1 << 20, 16 << 20)
    }

    /// The number of random inputs.
    pub(crate) fn cases(self) -> u64 {
        self.pick(8, 40, 300)
    }

    pub(crate) fn pick(self, small: u64, medium: u64, large: u64) -> u64 {
        match self {
            Self::Small => small,
            Self::Medium => medium,
            Self::Large => large,
        }
    }
}
