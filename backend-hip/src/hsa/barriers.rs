//! The barriers of cooperative grids, in GPU memory, so that `grid.sync()` does not cross the bus.
//!
//! The device library finds a grid's count of blocks beside its barrier's counter. To write that count
//! for a launch would take a call, so every count has a barrier of its own from the start. Each sync
//! leaves the counter ready for the next, and a GPU's cooperative launches run one at a time.

use evenbeat_backend_driver::Dispatch;
use evenbeat_core::device::{DeviceAddr, DeviceInfo};

/// The device library's `mg_info` takes 48 of them.
const ENTRY_BYTES: usize = 64;
/// Where that has the count. As under HIP, the fields for a launch on several GPUs are zeros.
const COUNT_AT: usize = 40;

/// The table of them, by a grid's count of blocks.
#[derive(Clone, Copy, Default)]
pub struct Barriers(pub DeviceAddr);

impl Barriers {
    /// The first contents of a table for every grid that fits the GPU.
    pub fn contents(gpu: &DeviceInfo) -> Vec<u8> {
        let entry = |blocks: u32| {
            let mut entry = [0; ENTRY_BYTES];
            entry[COUNT_AT..][..4].copy_from_slice(&blocks.to_le_bytes());
            entry
        };
        (0..=gpu.cus() * gpu.cu_waves()).flat_map(entry).collect()
    }

    /// The barrier of a launch that fits, or null if that is not cooperative.
    pub fn of(self, dispatch: &Dispatch<'_>) -> DeviceAddr {
        if !dispatch.cooperative {
            return DeviceAddr(0);
        }
        self.0
            .offset(dispatch.grid.into_iter().map(u64::from).product::<u64>() * ENTRY_BYTES as u64)
    }
}
