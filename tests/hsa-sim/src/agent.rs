//! The machine that HIP finds: one CPU and one GPU.

use std::env;
use std::sync::LazyLock;

/// The variable that names the GPU's processor.
pub const PROCESSOR_VARIABLE: &str = "HSA_SIM_PROCESSOR";
/// The GPU's compute units.
pub const UNITS: u32 = 32;

/// `hsa_agent_t`.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct Agent(u64);

impl Agent {
    pub const CPU: Self = Self(1);
    pub const GPU: Self = Self(2);
}

/// The GPU's processor, such as `gfx90a`.
pub static PROCESSOR: LazyLock<String> =
    LazyLock::new(|| env::var(PROCESSOR_VARIABLE).unwrap_or_else(|_| "gfx90a".into()));
