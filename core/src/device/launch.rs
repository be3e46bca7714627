//! A launch of one of the program's kernels, and the limits that it must keep.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::info::{DeviceInfo, KernelInfo, Vendor};
use crate::console::Owner;

/// A loaded module. The client numbers them, and no number is used twice in a session.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ModuleId(pub u32);

/// A launch of one of the program's kernels.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Launch<Args = Bytes> {
    /// The module that holds the kernel.
    pub module: ModuleId,
    /// An index into that module's [`kernels`](super::ModuleInfo::kernels).
    pub kernel: u32,
    /// Blocks in the grid.
    pub grid: [u32; 3],
    /// Threads in a block.
    pub block: [u32; 3],
    /// Threads missing from the last block of each dimension. Only AMD's GPUs allow any.
    pub short_by: [u16; 3],
    /// Blocks in a cluster, or zeros for none. Only NVIDIA's GPUs have clusters.
    pub cluster: [u8; 3],
    /// Bytes of shared memory per block, beyond what the kernel declares.
    pub shared_bytes: u32,
    /// Whether all blocks must be resident at once, so that they can wait for each other.
    pub cooperative: bool,
    /// Whose it is, if the kernel may print. The client fills this in.
    pub owner: Owner,
    /// The explicit arguments, laid out as [`KernelInfo::params`] says.
    pub args: Args,
}

/// Why a launch cannot run on a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadLaunch {
    /// The grid is empty or too large.
    #[error("the grid is empty or larger than the GPU allows")]
    Grid,
    /// The block is empty or too large.
    #[error("the block is empty or larger than the GPU allows")]
    Block,
    /// The block is within the GPU's limit, but not the kernel's.
    #[error("the block has more threads than the kernel was built for")]
    Bounds,
    /// The cluster does not divide the grid, or the GPU or the kernel cannot have it.
    #[error("the GPU cannot run this grid in clusters of this size")]
    Cluster,
    /// Too much shared memory.
    #[error("the block needs more shared memory than the GPU has")]
    Shared,
    /// The arguments are not the size that the kernel declares.
    #[error("the kernel takes {expected} bytes of arguments, not {given}")]
    Arguments {
        /// What the kernel declares.
        expected: usize,
        /// What the launch holds.
        given: usize,
    },
}

impl Launch {
    /// An ordinary launch: whole blocks, no clusters, no extra shared memory, and not cooperative.
    pub fn plain(
        module: ModuleId,
        kernel: u32,
        grid: [u32; 3],
        block: [u32; 3],
        args: Bytes,
    ) -> Self {
        Self {
            module,
            kernel,
            grid,
            block,
            short_by: [0; 3],
            cluster: [0; 3],
            shared_bytes: 0,
            cooperative: false,
            owner: Owner::NONE,
            args,
        }
    }

    /// Checks this launch against the limits of a GPU and of its kernel.
    pub fn check(&self, gpu: &DeviceInfo, kernel: &KernelInfo) -> Result<(), BadLaunch> {
        let within =
            |size: [u32; 3], most: [u32; 3]| (0..3).all(|i| (1..=most[i]).contains(&size[i]));
        let threads: u128 = self.block.iter().map(|&n| u128::from(n)).product();
        if !within(self.block, gpu.max_block) || threads > gpu.max_block_threads.into() {
            return Err(BadLaunch::Block);
        }
        // An AMD dispatch counts the threads of each dimension in 32 bits.
        let fits = |i: usize| match gpu.vendor {
            Vendor::Amd => {
                let short_by = u32::from(self.short_by[i]);
                let whole = u64::from(self.grid[i]) * u64::from(self.block[i]);
                short_by < self.block[i] && whole - u64::from(short_by) <= u32::MAX.into()
            }
            Vendor::Nvidia => self.short_by[i] == 0,
        };
        if !within(self.grid, gpu.max_grid) || !(0..3).all(fits) {
            return Err(BadLaunch::Grid);
        }
        if threads > kernel.max_block_threads.into() {
            return Err(BadLaunch::Bounds);
        }
        if self.shared_bytes.saturating_add(kernel.shared_bytes) > gpu.block_shared_bytes {
            return Err(BadLaunch::Shared);
        }
        if !self.has_sound_cluster(gpu, kernel) {
            return Err(BadLaunch::Cluster);
        }
        let expected = kernel.argument_bytes();
        let given = self.args.len();
        if expected != given {
            return Err(BadLaunch::Arguments { expected, given });
        }
        Ok(())
    }

    fn has_sound_cluster(&self, gpu: &DeviceInfo, kernel: &KernelInfo) -> bool {
        let built_for = kernel.nvidia.cluster;
        let cluster = if self.cluster == [0; 3] { built_for } else { self.cluster };
        if cluster == [0; 3] {
            return !kernel.nvidia.needs_cluster;
        }
        let sides = cluster.map(u32::from);
        [[0; 3], cluster].contains(&built_for)
            && gpu.nvidia.resident_clusters(1, sides.iter().product()) > 0
            && (0..3).all(|i| self.grid[i].is_multiple_of(sides[i]))
    }
}
