//! How long work takes, in nanoseconds, and how much of it fits on a compute unit.
//!
//! Machine code is modelled a little faster than a host core runs it, so that under a real clock
//! the host sets the pace. DMA and our own kernels are modelled nearer to a real GPU.

use std::ops::Range;

use crate::Arch;
use crate::isa::Usage;

/// From the end of one item of a queue to the start of the next.
pub const LATENCY_NS: Range<u64> = 2000..4000;
/// The effort of a block's turn, in simple instructions.
pub const TURN: Range<u64> = 32..512;
/// The host time that one call of `advance` may start work for.
pub const SLICE_NS: u64 = 40_000;
/// Bytes that DMA or a native kernel moves in one turn.
pub const CHUNK_BYTES: u64 = 16 << 10;
/// Work on other engines takes this many times longer beside a purely memory-bound program.
const MOST_STRETCH: u64 = 3;

/// What a compute unit has, or a block needs.
#[derive(Clone, Copy)]
pub struct UnitSpace {
    pub waves: u32,
    pub shared_bytes: u32,
}

impl UnitSpace {
    /// The threads that a compute unit holds.
    pub const THREADS: u32 = 2048;

    pub fn of_unit(arch: Arch) -> Self {
        Self { waves: Self::THREADS / arch.wave_size(), shared_bytes: arch.shared_bytes() }
    }

    /// How many blocks like this fit on one compute unit.
    pub fn per_unit(self, arch: Arch) -> u32 {
        let unit = Self::of_unit(arch);
        (unit.waves / self.waves).min(unit.shared_bytes / self.shared_bytes.max(1))
    }
}

/// The price of one turn.
#[derive(Clone, Copy, Default)]
pub struct Cost {
    /// Simulated time.
    pub ns: u64,
    /// The part of that time in which the memory is busy.
    pub memory_ns: u64,
    /// An estimate of the host's time, which bounds a call of `advance`.
    pub host_ns: u64,
}

impl Cost {
    pub fn executing(usage: Usage) -> Self {
        let memory_ns = 2 * u64::from(usage.memory_accesses);
        let arithmetic_ns = 20 * u64::from(usage.instructions) + u64::from(usage.products) / 64;
        let busy = arithmetic_ns + u64::from(usage.shared_accesses) + memory_ns;
        Self {
            ns: busy + u64::from(usage.sleep_cycles),
            memory_ns,
            host_ns: 300 + 30 * u64::from(usage.effort()),
        }
    }

    /// Moving `bytes` that lie in `runs` unbroken ranges.
    pub fn moving(bytes: u64, runs: u64) -> Self {
        let memory_ns = bytes / 16 + 4 * runs;
        Self { ns: 200 + memory_ns, memory_ns, host_ns: 300 + bytes + 30 * runs }
    }

    pub fn ciphering(bytes: u64) -> Self {
        Self { host_ns: 1000 + 5 * bytes / 2, ..Self::moving(bytes, 1) }
    }

    /// Its simulated time while the program runs a turn like `beside`.
    pub fn ns_beside(self, beside: Cost) -> u64 {
        self.ns + self.memory_ns * (MOST_STRETCH - 1) * beside.memory_ns / beside.ns.max(1)
    }
}

/// What a confidential mode's driver adds to a copy, as it enciphers the bytes on the CPU.
pub fn blocking_copy_ns(bytes: usize) -> u64 {
    30_000 + bytes as u64 / 5
}

pub fn load_ns(image_bytes: usize) -> u64 {
    200_000 + image_bytes as u64 / 4
}
