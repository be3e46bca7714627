//! The [`Device`] trait: all that the core asks of a GPU.

mod builtin;
mod info;
mod nvidia;
mod patch;
mod region;

use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

pub use self::builtin::{
    Builtin, KEY_CELL_BYTES, Key, MAC_BYTES, Nonce, SCRATCH_BYTES, Tag, TagAt,
};
pub use self::info::{DeviceInfo, GlobalInfo, KernelInfo, ModuleInfo, Param, Vendor};
pub use self::nvidia::{NvidiaInfo, NvidiaKernel};
pub use self::patch::{ChangeList, Patch, Patches, Scan, ScanEntry, ScanSummary, differing_bytes};
pub use self::region::{DeviceAddr, Extent, Region};
use crate::failure::FaultKind;
use crate::limits::QUEUES;

/// One GPU, opened with a [`Setup`] for one session.
///
/// The sequence of calls on this trait is what the bus observer sees, so a back end does all its
/// allocation, pinning and queue creation when it opens, and hides none beneath a call.
///
/// # Contract
///
/// - Work in one queue runs in order, and each item sees all that earlier ones wrote. Queues are
///   independent: work in one never waits for work in another, except for compute units.
/// - Only [`load`](Self::load), [`unload`](Self::unload) and [`drain`](Self::drain) wait for the GPU.
///   The rest return at once, provided that no queue holds more than [`QUEUE_DEPTH`](crate::limits::QUEUE_DEPTH) items.
/// - The arena and the private memory start as zeros, and are cleared when the device is dropped.
/// - After a [`DeviceError::Fault`], every call fails with it.
/// - The caller passes only queues, buffers and fences within the setup, lengths within their
///   buffers, and launches that pass [`Launch::check`]. It leaves a host buffer alone from the
///   start of a DMA until a later fence of that queue is reached.
pub trait Device {
    /// What the program is told about this GPU.
    fn info(&self) -> &DeviceInfo;

    /// The [`Setup::private_bytes`] of GPU memory outside the arena, aligned to 256 bytes.
    fn private_memory(&self) -> DeviceAddr;

    /// Loads a code object. It may stall every queue until all submitted work has finished.
    fn load(&mut self, module: ModuleId, image: &[u8]) -> Result<ModuleInfo, DeviceError>;

    /// Gives up a loaded module that no submitted work uses. It may stall as a load does.
    fn unload(&mut self, module: ModuleId) -> Result<(), DeviceError>;

    /// Submits one of the program's kernels.
    fn launch(&mut self, queue: Queue, launch: &Launch) -> Result<(), DeviceError>;

    /// Submits one of our kernels, as exactly one launch.
    fn builtin(&mut self, queue: Queue, kernel: &Builtin) -> Result<(), DeviceError>;

    /// The pinned memory of a host buffer. Touching it is no driver call.
    fn host_buffer(&mut self, buffer: HostBuffer) -> &mut [u8];

    /// Starts a copy between the front of a host buffer and GPU memory.
    fn dma(&mut self, queue: Queue, dma: Dma) -> Result<(), DeviceError>;

    /// Moves a fence to the end of a queue.
    fn signal(&mut self, queue: Queue, fence: Fence) -> Result<(), DeviceError>;

    /// Whether all that was ahead of a fence has finished. True of one never signalled.
    fn reached(&mut self, fence: Fence) -> Result<bool, DeviceError>;

    /// Starts to move one of the arena's [pages](DeviceInfo::page_bytes) from its own place to
    /// other addresses, or back. What the page then holds means nothing, and work that uses the
    /// place that it left faults. With `None` it moves a spare page, which is cover. The caller has
    /// seen the last move end, and no work uses the page.
    fn move_page(&mut self, step: Option<PageMove>) -> Result<(), DeviceError>;

    /// Whether that page moved, once the move has ended. It did not if there was no such page, or if
    /// the addresses are taken. Asking is no driver call.
    fn page_moved(&mut self) -> Result<Option<bool>, DeviceError>;

    /// Waits for all queues to empty. Never called while a schedule runs.
    fn drain(&mut self) -> Result<(), DeviceError>;

    /// Lets a GPU that lives in this process run, up to `now` on the caller's clock, for a short
    /// slice of the caller's time. Returns when it next has work to do, which is `now` or earlier
    /// if the slice ran out, or `None` if it is idle. A real GPU runs by itself.
    fn advance(&mut self, now: Duration) -> Option<Duration> {
        let _ = now;
        None
    }
}

/// All that a back end must take from its driver when it opens.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Setup {
    /// Which of its session's GPUs this is. That decides where its arena belongs.
    pub gpu: GpuId,
    /// The size of the arena, or `None` for nearly all free memory.
    pub arena_bytes: Option<u64>,
    /// GPU memory outside the arena, for keys, slots and the status block.
    pub private_bytes: u64,
    /// Compute units that only the pipeline's queues use, rounded up to what the GPU can split off.
    /// `None` leaves the number to the back end. With zero, all queues share the whole GPU.
    pub reserved_units: Option<u32>,
    /// The size of each [`HostBuffer`].
    pub host_buffers: Vec<usize>,
    /// The number of [`Fence`]s.
    pub fences: u32,
}

/// One of a session's GPUs. They are numbered from zero, server by server.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize,
)]
pub struct GpuId(pub u8);

impl GpuId {
    /// The first `count` of them.
    pub fn all(count: usize) -> impl Iterator<Item = Self> + Clone {
        (0..count as u8).map(Self)
    }

    /// Its number.
    pub fn index(self) -> usize {
        self.0.into()
    }

    /// Where a back end puts its arena if it can choose. No two of a session overlap here, and
    /// neither Linux nor a driver puts anything here unasked, so the program's process has room. The
    /// low half of the first addresses is no small number, so that data seldom looks like one.
    pub const fn arena_room(self) -> Extent {
        Extent { addr: DeviceAddr(0x2000_8000_0000 + ((self.0 as u64) << 39)), len: 1 << 39 }
    }
}

/// An in-order queue of the GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Queue {
    /// One of [`QUEUES`] on the compute units that the program has.
    Program(u8),
    /// One of [`Queue::PIPELINES`] on the reserved compute units.
    Pipeline(u8),
}

impl Queue {
    /// The one program queue that has the reserved units too, so that a copy can run beside a kernel
    /// that fills the rest. Our kernels are kept small there, so that the pipeline always finds room.
    pub const COPIES: Self = Self::Program(QUEUES as u8 - 1);
    /// The number of pipeline queues.
    pub const PIPELINES: usize = 6;
}

/// An index into [`Setup::host_buffers`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HostBuffer(pub u32);

/// A marker in a queue that can be polled without waiting; an index below [`Setup::fences`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fence(pub u32);

/// A copy between a host buffer and GPU memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dma {
    /// Which way the bytes go.
    pub direction: Direction,
    /// The host's side.
    pub buffer: HostBuffer,
    /// The GPU's side.
    pub addr: DeviceAddr,
    /// The number of bytes.
    pub len: usize,
}

/// A change of the addresses at which a page of GPU memory is mapped. Both are aligned to its size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PageMove {
    /// Where it is.
    pub from: DeviceAddr,
    /// Where it goes.
    pub to: DeviceAddr,
}

impl PageMove {
    /// No GPU has an address with this bit.
    const NOWHERE: u64 = 1 << 63;

    /// Takes a page from its place in the arena, and maps it nowhere. So it needs no addresses, which
    /// a driver may refuse.
    pub fn out_of_reach(home: DeviceAddr) -> Self {
        Self { from: home, to: DeviceAddr(home.0 | Self::NOWHERE) }
    }

    /// Whether a page at this place is mapped.
    pub fn is_in_reach(place: DeviceAddr) -> bool {
        place.0 & Self::NOWHERE == 0
    }
}

/// Which way bytes travel, on the wire or on the bus.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Direction {
    /// Toward the GPU.
    Up,
    /// Toward the program.
    Down,
}

/// A loaded module. The client numbers them, and no number is used twice in a session.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ModuleId(pub u32);

/// A launch of one of the program's kernels.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Launch<Args = Bytes> {
    /// The module that holds the kernel.
    pub module: ModuleId,
    /// An index into that module's [`ModuleInfo::kernels`].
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
    /// A launch of whole blocks that are independent, and have no more shared memory.
    pub fn plain(
        module: ModuleId,
        kernel: u32,
        grid: [u32; 3],
        block: [u32; 3],
        args: Bytes,
    ) -> Self {
        let (short_by, cluster, shared_bytes, cooperative) = Default::default();
        Self { module, kernel, grid, block, short_by, cluster, shared_bytes, cooperative, args }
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

/// Why a call on a [`Device`], or opening one, failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DeviceError {
    /// There is no driver or no GPU. Only opening fails like this.
    #[error("{0}")]
    Unavailable(String),
    /// This call did nothing, and the device is still usable.
    #[error("{0}")]
    Refused(String),
    /// The context is dead.
    #[error("GPU fault: {1}")]
    Fault(FaultKind, String),
}
