//! How much of a kernel a compute unit holds at once.

use evenbeat_core::device::{DeviceInfo, Vendor};

use crate::{Kernel, Process};

/// Both vendors split a compute unit's registers among four SIMDs, and hand them out in eights.
const SIMDS: u32 = 4;
const REGISTER_GRANULE: u32 = 8;

impl Process {
    /// The threads of a kernel that one compute unit has the registers and the room for.
    pub fn resident_threads(&self, kernel: &Kernel) -> u32 {
        let gpu = self.gpu(kernel.gpu());
        let wave = gpu.wave_size.max(1);
        let granules = kernel.info().registers.div_ceil(REGISTER_GRANULE).max(1);
        let waves_per_simd = gpu.unit_registers / SIMDS / wave / REGISTER_GRANULE / granules;
        gpu.unit_threads.min(waves_per_simd.max(1) * SIMDS * wave)
    }

    /// The blocks of a kernel that one compute unit holds at once.
    pub fn resident_blocks(&self, kernel: &Kernel, threads: u32, shared_bytes: u64) -> u32 {
        let gpu = self.gpu(kernel.gpu());
        if threads == 0 || threads > gpu.max_block_threads {
            return 0;
        }
        let whole_waves = threads.next_multiple_of(gpu.wave_size.max(1));
        let shared = shared_bytes.saturating_add(kernel.info().shared_bytes.into());
        let by_shared = u64::from(gpu.unit_shared_bytes).checked_div(allotted(gpu, shared));
        let by_count = match gpu.vendor {
            Vendor::Amd => u32::MAX,
            Vendor::Nvidia => kernel.info().nvidia.unit_blocks,
        };
        let by_threads = self.resident_threads(kernel) / whole_waves;
        by_threads.min(by_count).min(by_shared.map_or(u32::MAX, |blocks| blocks as u32))
    }
}

/// The shared memory that a block takes from its unit.
fn allotted(gpu: &DeviceInfo, bytes: u64) -> u64 {
    const RESERVED_SHARED_MEMORY_PER_BLOCK: u32 = 111;
    let reserved = gpu.nvidia.attribute(RESERVED_SHARED_MEMORY_PER_BLOCK);
    let granule = match reserved {
        None => 1,
        // That is so before Ampere.
        Some(0) => 256,
        Some(_) => 128,
    };
    (bytes.min(u32::MAX.into()) + u64::from(reserved.unwrap_or(0) as u32)).next_multiple_of(granule)
}
