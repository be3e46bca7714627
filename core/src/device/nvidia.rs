//! What NVIDIA's driver says of a GPU and its kernels, beyond what every vendor's does.

use serde::{Deserialize, Serialize};

/// The answers that a CUDA program may ask for.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NvidiaInfo {
    /// The latest CUDA that the driver supports: 13000 is 13.0.
    pub version: u32,
    /// The driver's own version, if the server has NVML to ask: `580.65.06`.
    pub driver: Option<String>,
    /// The best generation and width of its PCIe link, if so.
    pub link: Option<[u32; 2]>,
    /// By the numbers of `CUdevice_attribute`, for the whole GPU.
    pub attributes: Vec<Option<i32>>,
    /// The clusters that the program's units hold at once. A row is for kernels of which one unit
    /// holds 1, 2 and so on blocks, and has the count for clusters of 1, 2 and so on blocks.
    pub clusters: Vec<Vec<u32>>,
}

impl NvidiaInfo {
    /// The value of a `CUdevice_attribute`, if the driver knows it.
    pub fn attribute(&self, number: u32) -> Option<i32> {
        *self.attributes.get(number as usize)?
    }

    /// The clusters of `size` blocks that run at once, where a unit holds `unit_blocks`.
    pub fn resident_clusters(&self, unit_blocks: u32, size: u32) -> u32 {
        let count = || {
            let row = (unit_blocks as usize).min(self.clusters.len()).checked_sub(1)?;
            self.clusters[row].get((size as usize).checked_sub(1)?).copied()
        };
        count().unwrap_or(0)
    }
}

/// The attributes that a kernel was built with.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NvidiaKernel {
    /// The constant memory that it uses.
    pub constant_bytes: u32,
    /// The architectures of its PTX and of its machine code: 90 is `sm_90`.
    pub versions: [u32; 2],
    /// Whether it caches global loads in L1.
    pub caches_loads: bool,
    /// Whether it runs only in clusters.
    pub needs_cluster: bool,
    /// The cluster that it was built for, or zeros.
    pub cluster: [u8; 3],
    /// The most blocks of it on one unit, however small they are. Its barriers can limit that.
    pub unit_blocks: u32,
    /// Whether it may launch other kernels.
    pub launches_children: bool,
}
