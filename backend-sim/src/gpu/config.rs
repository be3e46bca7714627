//! Which GPU to simulate, and what a program is told about it.

use evenbeat_core::device::{DeviceInfo, Extent, Setup, Vendor};

use super::model::UnitSpace;
use crate::Arch;
use crate::arch::{CLOCK_KHZ, TIMER_KHZ};

/// Which GPU to simulate.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SimConfig {
    /// Its instruction set.
    pub arch: Arch,
    /// Decides how queues, blocks and waves interleave. The same seed and calls give the same run.
    pub seed: u64,
    /// Whether our own kernels run as their shipped machine code, which is far slower.
    pub machine_code_builtins: bool,
    /// All its compute units, the reserved ones included. From 1 to 128. If any are reserved, it has
    /// one spare unit more.
    pub compute_units: u32,
    /// Multiplies the modelled time of all work. From 1 to 1,000,000.
    pub slowdown: u32,
    /// Whether it plays the driver of NVIDIA's confidential mode, where a DMA is slow, and blocks its
    /// caller until its queue has drained.
    pub blocking_copies: bool,
}

impl Default for SimConfig {
    fn default() -> Self {
        let arch = Arch::default();
        Self {
            arch,
            seed: 0,
            machine_code_builtins: false,
            compute_units: 16,
            slowdown: 1,
            blocking_copies: false,
        }
    }
}

/// Why the caller's configuration describes no GPU.
#[derive(Debug, thiserror::Error)]
pub enum BadConfig {
    #[error("the simulator takes 1 to 128 compute units, 1 to 1000000 times slower")]
    OutOfRange,
    #[error("reserving {reserved_units} of {units} compute units leaves none")]
    NoUnitsLeft { reserved_units: u32, units: u32 },
}

pub fn describe(config: &SimConfig, setup: &Setup) -> Result<DeviceInfo, BadConfig> {
    let units = config.compute_units;
    if !(1..=128).contains(&units) || !(1..=1_000_000).contains(&config.slowdown) {
        return Err(BadConfig::OutOfRange);
    }
    let reserved_units = setup.reserved_units.unwrap_or(units / 8);
    if reserved_units >= units {
        return Err(BadConfig::NoUnitsLeft { reserved_units, units });
    }
    let arena_bytes = setup.arena_bytes.unwrap_or(4 << 30);
    Ok(DeviceInfo {
        vendor: Vendor::Amd,
        name: format!("evenbeat simulated {}", config.arch),
        arch: config.arch.target().to_string(),
        arena: Extent { addr: setup.gpu.arena_room().addr, len: arena_bytes },
        page_bytes: 1 << (arena_bytes / 128).clamp(64 << 10, 32 << 20).ilog2(),
        preemption_bytes: 1 << 30,
        compute_units: units - reserved_units,
        reserved_units,
        wave_size: config.arch.wave_size(),
        max_block_threads: 1024,
        max_block: [1024; 3],
        max_grid: [i32::MAX as u32, 65_536, 65_536],
        block_shared_bytes: config.arch.shared_bytes(),
        unit_shared_bytes: config.arch.shared_bytes(),
        unit_threads: UnitSpace::THREADS,
        unit_registers: 128 << 10,
        l2_bytes: 8 << 20,
        clock_khz: CLOCK_KHZ,
        memory_clock_khz: 1_000_000,
        memory_bus_bits: 64,
        timer_khz: TIMER_KHZ,
        amd: Default::default(),
        nvidia: Default::default(),
        cooperative: true,
    })
}
