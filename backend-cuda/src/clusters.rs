//! Asks how many clusters the program's units hold, which depends on how the GPU groups them.
//!
//! The answers go to the client at the start, so that no query of a program's reaches the driver.

use evenbeat_core::device::{DeviceError, DeviceInfo};

use crate::api::{Api, Handle, LaunchAttribute, LaunchConfig, get};

/// The kernel that is asked about. Its shared memory decides how many blocks a unit holds.
pub const KERNEL: &[u8] = b".version 7.0\n.target sm_75\n.address_size 64\n.entry idle() { ret; }";

const CLUSTER_LAUNCH: u32 = 120;
const RESERVED_SHARED_MEMORY_PER_BLOCK: u32 = 111;
const SHARED_GRANULE: u32 = 256;
/// Both are above what any GPU allows.
const MOST_UNIT_BLOCKS: u32 = 16;
const LARGEST_CLUSTER: u8 = 32;

pub fn are_supported(gpu: &DeviceInfo) -> bool {
    gpu.nvidia.attribute(CLUSTER_LAUNCH) == Some(1)
}

/// The table that [`NvidiaInfo::clusters`](evenbeat_core::device::NvidiaInfo::clusters) is.
pub fn count(
    api: &Api,
    gpu: &DeviceInfo,
    kernel: Handle,
    stream: Handle,
) -> Result<Vec<Vec<u32>>, DeviceError> {
    let reserved = gpu.nvidia.attribute(RESERVED_SHARED_MEMORY_PER_BLOCK).unwrap_or(0) as u32;
    let row = |unit_blocks: u32| {
        let share = gpu.unit_shared_bytes / unit_blocks / SHARED_GRANULE * SHARED_GRANULE;
        let resident = |size| {
            let config = LaunchConfig {
                grid: [u32::from(size), 1, 1],
                block: [gpu.wave_size, 1, 1],
                shared_bytes: share.saturating_sub(reserved).min(gpu.block_shared_bytes),
                stream,
                attributes: &LaunchAttribute::cluster([size, 1, 1]),
                attribute_count: 1,
            };
            // SAFETY: the kernel and the stream are live, and the attribute outlives the call.
            match unsafe { get!(api, cuOccupancyMaxActiveClusters(kernel, &config)) } {
                // That is how the driver says that the size is too large.
                Err(DeviceError::Refused(_)) => Ok(0),
                // The stream has the spare units too.
                answer => Ok(answer?.min(gpu.compute_units * unit_blocks / u32::from(size))),
            }
        };
        (1..=LARGEST_CLUSTER).map(resident).collect()
    };
    (1..=MOST_UNIT_BLOCKS).map(row).collect()
}
