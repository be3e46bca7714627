//! What a vendor's back end must provide.

use std::ptr::NonNull;

use evenbeat_core::console::Words;
use evenbeat_core::device::{
    Builtin, DeviceAddr, DeviceError, DeviceInfo, Direction, Made, ModuleInfo, Object, PageMove,
    Region,
};
use evenbeat_core::monitor::Sensors;

/// A context on one GPU.
///
/// The driver owns all that it hands out, and releases it when dropped. It is not dropped while
/// a kernel still runs, since releasing would wait for that kernel, but it is after a fault.
///
/// An error that kills the context is a [`DeviceError::Fault`], and any other a
/// [`DeviceError::Refused`].
///
/// # Safety
///
/// This is the whole contract on which the safety of host buffers rests. An implementation
/// promises:
///
/// - Memory from [`pin`](Self::pin) is as long as was asked, can be used from any thread, and stays
///   valid until the driver is dropped.
/// - The driver touches that memory only for a [`copy`](Self::copy) that names it.
/// - A copy is over once [`synchronize`](Self::synchronize) has succeeded on its stream, or once
///   [`is_reached`](Self::is_reached) has said so of an event recorded after it in that stream.
///
/// In return [`DriverDevice`](crate::DriverDevice) makes no reference to the memory from the start
/// of a copy until it has learnt in one of those ways that the copy is over, starts no copy while a
/// reference may exist, and keeps the driver alive as long as one may. It enforces this whatever
/// its own caller does.
///
/// Kernels are beyond this contract. A GPU may let them write pinned memory, so a program can spoil
/// the records of its own session. That is one reason why each session has a process of its own.
pub unsafe trait Driver {
    /// An in-order queue.
    type Stream;
    /// A marker in a stream.
    type Event;
    /// A kernel of a loaded module.
    type Function;

    /// The whole GPU. The arena and the reserved units are left for the caller to fill in.
    fn info(&mut self) -> Result<DeviceInfo, DeviceError>;

    /// As [`Device::copies_block`](evenbeat_core::device::Device::copies_block).
    fn copies_block(&self) -> bool {
        false
    }

    /// As [`Device::sensors`](evenbeat_core::device::Device::sensors).
    fn sensors(&mut self) -> Sensors {
        Box::new(|_| None)
    }

    /// Splits off compute units as [`Setup::reserved_units`] says, and returns how many that came
    /// to. Called once, before any stream is made.
    ///
    /// [`Setup::reserved_units`]: evenbeat_core::device::Setup::reserved_units
    fn reserve_units(&mut self, units: Option<u32>) -> Result<u32, DeviceError>;

    /// The fewest units whose room any stream of the program's can use. So many are kept
    /// [spare](DeviceInfo::compute_units).
    fn spare_units(&self) -> u32;

    /// Makes a stream that never waits for another, on the reserved units or on the rest. If none
    /// are reserved, both mean the whole GPU.
    fn stream(&mut self, units: Units) -> Result<Self::Stream, DeviceError>;

    /// Adds to `info` what depends on the units that a stream of the program's has.
    fn survey(&mut self, stream: &Self::Stream, info: &mut DeviceInfo) -> Result<(), DeviceError> {
        let _ = (stream, info);
        Ok(())
    }

    /// Makes an event.
    fn event(&mut self, keeps_time: bool) -> Result<Self::Event, DeviceError>;

    /// The GPU memory that is free.
    fn free_bytes(&mut self) -> Result<u64, DeviceError>;

    /// Allocates GPU memory, aligned to 256 bytes. `bytes` is never zero, here or below.
    fn allocate(&mut self, bytes: u64) -> Result<DeviceAddr, DeviceError>;

    /// Allocates the arena, aligned to 4 KiB, and at `addr` if the driver can.
    fn allocate_arena(&mut self, addr: DeviceAddr, bytes: u64) -> Result<DeviceAddr, DeviceError>;

    /// The means to move the pages of that arena, if the driver has any that waits for no kernel.
    /// It is dropped before the driver is.
    fn pager(&mut self) -> Option<Box<dyn Pager>> {
        None
    }

    /// Allocates pinned host memory.
    fn pin(&mut self, bytes: usize) -> Result<NonNull<u8>, DeviceError>;

    /// Loads `evenbeat_kernels`' code for this GPU.
    fn load_builtins(&mut self) -> Result<Module<Self::Function>, DeviceError>;

    /// Loads it again, so that a launch of these kernels takes time slices from whatever else runs.
    /// It still keeps its stream's order. Gives `None` if the GPU cannot do that.
    fn load_time_sliced(&mut self) -> Result<Option<Module<Self::Function>>, DeviceError> {
        Ok(None)
    }

    /// Has the text of the kernels that are loaded from now on go to a console. That is in GPU memory
    /// if there is an address, and otherwise where [`console`](Self::console) can reach it. Says where
    /// kernels find it.
    fn open_console(&mut self, addr: Option<DeviceAddr>) -> Result<DeviceAddr, DeviceError>;

    /// The console that was opened with no address.
    fn console(&mut self) -> Option<&mut dyn Words> {
        None
    }

    /// Submits the driver's own copy or fill in place of one of our kernels, if it has one that does
    /// the same. Says whether it did.
    fn replace_builtin(
        &mut self,
        stream: &Self::Stream,
        kernel: &Builtin,
    ) -> Result<bool, DeviceError> {
        let _ = (stream, kernel);
        Ok(false)
    }

    /// Loads a code object, which is a peer's bytes, and leaves no work for its first launch.
    fn load(&mut self, image: &[u8]) -> Result<Module<Self::Function>, DeviceError>;

    /// Makes an object, which is a peer's description. It is [unloaded](Self::unload) as a module is.
    fn make(&mut self, object: &Object) -> Result<Module<Self::Function>, DeviceError> {
        let _ = object;
        Err(Object::unsupported())
    }

    /// Gives up a module from [`load`](Self::load), none of whose kernels is running.
    fn unload(&mut self, module: Module<Self::Function>) -> Result<(), DeviceError>;

    /// Submits a kernel.
    ///
    /// # Safety
    ///
    /// The arguments are as long as the function's
    /// [`argument_bytes`](evenbeat_core::device::KernelInfo::argument_bytes).
    unsafe fn launch(
        &mut self,
        stream: &Self::Stream,
        function: &Self::Function,
        dispatch: &Dispatch<'_>,
    ) -> Result<(), DeviceError>;

    /// Starts a copy of a region that has one layer, and is not empty.
    ///
    /// # Safety
    ///
    /// `host` is the start of as many bytes from [`pin`](Self::pin), to which there is no
    /// reference until the copy is over.
    unsafe fn copy(
        &mut self,
        stream: &Self::Stream,
        direction: Direction,
        host: NonNull<u8>,
        gpu: Region,
    ) -> Result<(), DeviceError>;

    /// Moves an event to the end of a stream.
    fn record(&mut self, stream: &Self::Stream, event: &Self::Event) -> Result<(), DeviceError>;

    /// Whether all that was ahead of an event has finished. True of one never recorded.
    fn is_reached(&mut self, event: &Self::Event) -> Result<bool, DeviceError>;

    /// Holds a stream's later work until all that is now ahead of an event has finished.
    fn wait(&mut self, stream: &Self::Stream, event: &Self::Event) -> Result<(), DeviceError>;

    /// The milliseconds from one event that keeps time to another, which may be negative.
    fn elapsed_ms(&mut self, from: &Self::Event, to: &Self::Event) -> Result<f32, DeviceError>;

    /// Whether a stream is empty.
    fn is_idle(&mut self, stream: &Self::Stream) -> Result<bool, DeviceError>;

    /// Waits for a stream to empty.
    fn synchronize(&mut self, stream: &Self::Stream) -> Result<(), DeviceError>;
}

/// Moves the pages of an arena, while another thread uses the driver.
pub trait Pager: Send {
    /// The size of each.
    fn page_bytes(&self) -> u64;

    /// Does the whole of a [`Device::move_page`](evenbeat_core::device::Device::move_page), and
    /// says whether the page moved.
    fn move_page(&mut self, step: Option<PageMove>) -> Result<bool, DeviceError>;
}

/// The compute units that a stream runs on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Units {
    /// The pipeline's.
    Reserved,
    /// The program's.
    Rest,
    /// Both.
    All,
}

/// A loaded module.
pub struct Module<F> {
    /// What it holds.
    pub info: ModuleInfo,
    /// One function for each of [`ModuleInfo::kernels`].
    pub functions: Vec<F>,
    /// What its driver knows it by.
    pub handle: usize,
}

impl<F> From<Made> for Module<F> {
    /// One with no kernels, that its driver keeps nothing for.
    fn from(made: Made) -> Self {
        Self { info: made.info(), functions: Vec::new(), handle: 0 }
    }
}

/// The shape and arguments of a launch, as in [`Launch`](evenbeat_core::device::Launch).
#[derive(Clone, Copy)]
pub struct Dispatch<'a> {
    /// Blocks in the grid.
    pub grid: [u32; 3],
    /// Threads in a block.
    pub block: [u32; 3],
    /// Threads missing from the last block of each dimension.
    pub short_by: [u16; 3],
    /// Blocks in a cluster, or zeros for none.
    pub cluster: [u8; 3],
    /// Bytes of shared memory per block, beyond what the kernel declares.
    pub shared_bytes: u32,
    /// Whether all blocks must be resident at once.
    pub cooperative: bool,
    /// The explicit arguments. They may hold a key, so a driver wipes any copy that it makes.
    pub args: &'a [u8],
}
