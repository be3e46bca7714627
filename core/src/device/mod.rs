//! The [`Device`] trait, which is all that the core asks of a GPU, and the types in its calls.
//!
//! Start with [`Device`] and its contract. The other files hold what it takes and returns:
//!
//! | file | holds |
//! | --- | --- |
//! | `resources` | [`Setup`], and the handles of queues, fences and host buffers |
//! | `host_buffers` | who may touch pinned memory, and when |
//! | `launch` | a launch of one of the program's kernels |
//! | `builtin`, `patch`, `reduction` | evenbeat's own kernels: the cipher, copies, changes to host memory, and reductions |
//! | `info`, `amd`, `nvidia` | descriptions of a GPU and its modules, which go to the client |
//! | `object`, `texture` | what a driver makes as it loads a module: linked code, limits, arrays and textures |
//! | `region` | addresses and shapes in GPU memory |

mod amd;
mod builtin;
mod error;
mod host_buffers;
mod info;
mod launch;
mod nvidia;
mod object;
mod patch;
mod reduction;
mod region;
mod resources;
mod texture;

use std::time::Duration;

pub use self::amd::{AmdArchitecture, AmdInfo, AmdKernel};
pub use self::builtin::{
    Builtin, KEY_CELL_BYTES, Key, MAC_BYTES, Nonce, SCRATCH_BYTES, Tag, TagAt,
};
pub use self::error::DeviceError;
pub use self::host_buffers::{DmaTracker, HostBuffers, HostMemory, LentBuffer};
pub use self::info::{BadArguments, DeviceInfo, GlobalInfo, KernelInfo, ModuleInfo, Param, Vendor};
pub use self::launch::{BadLaunch, Launch, ModuleId};
pub use self::nvidia::{NvidiaInfo, NvidiaKernel};
pub use self::object::{
    ARRAY_KERNELS, JitOptions, Limit, LinkInput, Made, Object, THREADS_PER_BLOCK, is_numeric_option,
};
pub use self::patch::{
    ChangeList, Isolation, Patch, Patches, Scan, ScanEntry, ScanSummary, differing_bytes,
};
pub use self::reduction::{Element, Operation, Reduce, Reduction, SmallFloat};
pub use self::region::{DeviceAddr, Extent, Region};
pub use self::resources::{Direction, Dma, Fence, GpuId, HostBuffer, PageMove, Queue, Setup};
pub use self::texture::{ArrayShape, Format, Geometry, Sampler, Texels, View};
use crate::console::Words;
use crate::monitor::Sensors;

/// One GPU, opened with a [`Setup`] for one session.
///
/// The sequence of calls on this trait is what the bus observer sees, so a back end does all its
/// allocation, pinning and queue creation when it opens, and hides none beneath a call.
///
/// # Contract
///
/// - Work in one queue runs in order, and each item sees all that earlier ones wrote. Queues are
///   independent: work in one waits for work in another only for compute units, or where
///   [`wait`](Self::wait) says.
/// - Only [`load`](Self::load), [`unload`](Self::unload) and [`drain`](Self::drain) wait for the GPU.
///   The rest return at once, provided that no queue holds more than [`QUEUE_DEPTH`](crate::limits::QUEUE_DEPTH) items.
///   The exception is [`dma`](Self::dma) on a device whose [copies block](Self::copies_block).
/// - The arena and the private memory start as zeros, and are cleared when the device is dropped.
/// - After a [`DeviceError::Fault`], every call fails with it.
/// - The caller passes only queues, buffers and fences within the setup, lengths within their
///   buffers, and launches that pass [`Launch::check`]. Once it has started a DMA, it leaves that
///   host buffer alone until it has seen a later fence of that queue reached, or has drained.
///
/// Memory safety does not depend on either side keeping this contract. A back end checks what it
/// must, and refuses the call or panics.
pub trait Device {
    /// What the program is told about this GPU.
    fn info(&self) -> &DeviceInfo;

    /// The [`Setup::private_bytes`] of GPU memory outside the arena, aligned to 256 bytes.
    fn private_memory(&self) -> DeviceAddr;

    /// Loads a code object, or makes an [`Object`]. It may stall every queue until all submitted work
    /// has finished.
    fn load(&mut self, module: ModuleId, image: &[u8]) -> Result<ModuleInfo, DeviceError>;

    /// Gives up a loaded module that no submitted work uses. It may stall as a load does.
    fn unload(&mut self, module: ModuleId) -> Result<(), DeviceError>;

    /// The GPU memory that is left for modules, and for their kernels' private memory. It is asked
    /// for only between loads.
    fn spare_bytes(&mut self) -> Result<u64, DeviceError>;

    /// Submits one of the program's kernels.
    fn launch(&mut self, queue: Queue, launch: &Launch) -> Result<(), DeviceError>;

    /// Submits one of our kernels, as exactly one launch.
    fn builtin(&mut self, queue: Queue, kernel: &Builtin) -> Result<(), DeviceError>;

    /// The pinned memory of a host buffer. This makes no driver call.
    ///
    /// # Panics
    ///
    /// If the buffer is lent, or if a DMA may still be using it.
    fn host_buffer(&mut self, buffer: HostBuffer) -> &mut [u8];

    /// Gives up a host buffer's memory, so that another thread can fill or read it. Until it is
    /// back, a DMA with it is refused. This makes no driver call, and panics where
    /// [`host_buffer`](Self::host_buffer) does.
    fn lend(&mut self, buffer: HostBuffer) -> LentBuffer;

    /// Takes back what this device [lent](Self::lend), and says which buffer it is.
    fn take_back(&mut self, lent: LentBuffer) -> HostBuffer;

    /// Starts a copy between a host buffer and GPU memory.
    fn dma(&mut self, queue: Queue, dma: Dma) -> Result<(), DeviceError>;

    /// Whether `dma` returns only when its queue has drained and the copy is over, as in NVIDIA's
    /// confidential mode.
    fn copies_block(&self) -> bool {
        false
    }

    /// Moves a fence to the end of a queue.
    fn signal(&mut self, queue: Queue, fence: Fence) -> Result<(), DeviceError>;

    /// Whether all that was ahead of a fence has finished. True of one never signalled.
    fn reached(&mut self, fence: Fence) -> Result<bool, DeviceError>;

    /// Holds a queue's later work until all that is now ahead of a fence has finished. Moving the
    /// fence afterwards changes nothing.
    fn wait(&mut self, queue: Queue, fence: Fence) -> Result<(), DeviceError>;

    /// The ticks of the GPU's timer from one [timed](Setup::timed_fences) fence to another, to seven
    /// digits. Both have been signalled and found reached, and either may have been the first.
    fn elapsed(&mut self, from: Fence, to: Fence) -> Result<i64, DeviceError>;

    /// Starts to move one of the arena's [pages](DeviceInfo::page_bytes) from its address in the
    /// arena to another, or back. The page's contents are then undefined, and work that uses its
    /// old address faults. With `None` it moves a spare page, which is cover. The caller has seen
    /// the last move end, and no work uses the page.
    fn move_page(&mut self, step: Option<PageMove>) -> Result<(), DeviceError>;

    /// Whether that page moved, once the move has ended. It did not if there was no such page, or
    /// if the addresses are taken. This makes no driver call.
    fn page_moved(&mut self) -> Result<Option<bool>, DeviceError>;

    /// The [console](crate::console) of a [direct](Setup::is_direct) device that has one, with all that
    /// kernels wrote before a fence that has been seen reached. This makes no driver call.
    fn console(&mut self) -> Option<&mut dyn Words> {
        None
    }

    /// Where kernels find the console.
    fn console_addr(&self) -> DeviceAddr {
        self.private_memory()
    }

    /// Waits for all queues to empty. Never called while a schedule runs.
    fn drain(&mut self) -> Result<(), DeviceError>;

    /// Its sensors, for another thread to read. They make no call that waits for a queue.
    fn sensors(&mut self) -> Sensors {
        Box::new(|_| None)
    }

    /// Lets a GPU that lives in this process run, up to `now` on the caller's clock, for a short
    /// slice of the caller's time. Returns when it next has work to do, which is `now` or earlier
    /// if the slice ran out, or `None` if it is idle. A real GPU runs by itself.
    fn advance(&mut self, now: Duration) -> Option<Duration> {
        let _ = now;
        None
    }
}
