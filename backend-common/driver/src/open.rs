//! Takes all that a session needs from the driver, and uses each piece once, so that the driver
//! has nothing left to set up beneath a later call.

use std::collections::HashMap;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;

use evenbeat_core::console::Owner;
use evenbeat_core::device::{
    Builtin, ChangeList, Device, DeviceError, Direction, Dma, DmaTracker, Extent, Fence,
    HostBuffer, HostBuffers, HostMemory, Isolation, KEY_CELL_BYTES, Key, Patches, Queue, Reduce,
    Region, SCRATCH_BYTES, Scan, Setup, Tag, TagAt,
};
use evenbeat_core::limits::QUEUES;
use evenbeat_kernels::Kernel;

use crate::device::{Context, DriverDevice, Streams, queues};
use crate::driver::{Driver, Module, Units};
use crate::pages::Mover;
use crate::pinned::Pinned;
use crate::watchdog::Watchdog;

/// The private memory that warming up uses: a key, scratch memory and a few words.
const WARM_BYTES: u64 = KEY_CELL_BYTES + SCRATCH_BYTES + 256;
/// A default arena is a multiple of this, the largest page that GPUs commonly map.
const ARENA_STEP: u64 = 2 << 20;
/// Room for all the code of PyTorch and the libraries that it comes with.
const PRELOAD_BYTES: u64 = 3 << 30;

impl<D: Driver> DriverDevice<D> {
    /// Opens a device on a driver's fresh context.
    pub fn open(mut driver: D, setup: &Setup) -> Result<Self, DeviceError> {
        let mut info = driver.info()?;
        if let Some(units) = setup.reserved_units.filter(|&units| units >= info.compute_units) {
            return Err(DeviceError::Refused(format!(
                "cannot reserve {units} compute units: the GPU has {}, and the program needs some",
                info.compute_units
            )));
        }
        info.reserved_units = driver.reserve_units(setup.reserved_units)?;
        info.compute_units -= info.reserved_units;
        // With none reserved, the program is to see the very GPU that it would have locally.
        if info.reserved_units > 0 && info.compute_units > driver.spare_units() {
            info.compute_units -= driver.spare_units();
        }

        let streams = Streams {
            pipeline: repeat(Queue::PIPELINES, || driver.stream(Units::Reserved))?,
            program: (0..QUEUES as u8)
                .map(|index| {
                    driver.stream(if Queue::Program(index) == Queue::COPIES {
                        Units::All
                    } else {
                        Units::Rest
                    })
                })
                .collect::<Result<_, _>>()?,
        };
        driver.survey(&streams.program[0], &mut info)?;
        let fences = (0..setup.fences)
            .map(|fence| driver.event(fence < setup.timed_fences))
            .collect::<Result<_, _>>()?;
        let pin = |&len: &usize| Ok(NonNull::slice_from_raw_parts(driver.pin(len.max(1))?, len));
        let buffer_addresses: Vec<_> =
            setup.host_buffers.iter().map(pin).collect::<Result<_, DeviceError>>()?;
        let buffers = HostBuffers::new(buffer_addresses.iter().map(|&memory| {
            // SAFETY: the memory is valid until the driver is dropped. On an error below, `buffers`
            // is dropped first; later, the device drops its driver only once every buffer has gone.
            // The device also keeps DMAs and borrows apart, as the safety contract of `Driver`
            // says.
            Box::new(unsafe { Pinned::new(memory) }) as HostMemory
        }));
        let builtins = in_kernel_order(driver.load_builtins()?)?;
        let time_sliced = driver.load_time_sliced()?.map(in_kernel_order).transpose()?;
        if time_sliced.is_none() {
            info.preemption_bytes = 0;
        }
        let len = setup.private_bytes.max(WARM_BYTES);
        let private = Extent { addr: driver.allocate(len)?, len };
        let console = match setup.has_console {
            true => driver.open_console((!setup.is_direct).then_some(private.addr))?,
            false => private.addr,
        };
        info.arena = allocate_arena(&mut driver, setup)?;
        let pager = driver.pager();
        info.page_bytes = pager.as_ref().map_or(0, |pager| pager.page_bytes());
        let mover = pager.map(Mover::start).transpose()?;
        let arena = info.arena;

        let context =
            Context { driver: ManuallyDrop::new(driver), fault: None, has_blocked: false };
        let mut device = Self {
            context,
            info,
            private,
            console,
            mover,
            streams,
            fences,
            buffers,
            buffer_addresses,
            dmas: DmaTracker::new(setup),
            builtins,
            time_sliced,
            is_direct: setup.is_direct,
            watchdog: Watchdog::default(),
            modules: HashMap::new(),
        };
        device.clear(Queue::Program(0), &[arena])?;
        device.drain()?;
        device.warm_queues()?;
        for queue in [Queue::Pipeline(0), Queue::Program(0)] {
            device.warm_builtins(queue)?;
        }
        if device.info.reserved_units > 0 {
            let no_thread = |error| DeviceError::Unavailable(format!("no thread: {error}"));
            device.watchdog.start().map_err(no_thread)?;
        }
        Ok(device)
    }

    /// Copies only zeros, so both memories stay clear.
    fn warm_queues(&mut self) -> Result<(), DeviceError> {
        let lens = self.buffer_addresses.iter().map(|buffer| buffer.len());
        let largest = lens.enumerate().max_by_key(|&(_, len)| len);
        for queue in queues() {
            self.builtin(queue, &Builtin::NoOp)?;
            if let (Queue::Pipeline(_), Some((index, len))) = (queue, largest) {
                let len = len.min(WARM_BYTES as usize);
                let buffer = HostBuffer(index as u32);
                let addr = self.private.addr;
                for direction in [Direction::Up, Direction::Down] {
                    self.dma(queue, Dma::new(direction, buffer, addr, len))?;
                }
            }
        }
        for fence in 0..self.fences.len() as u32 {
            self.signal(Queue::Pipeline(0), Fence(fence))?;
        }
        self.drain()
    }

    fn warm_builtins(&mut self, queue: Queue) -> Result<(), DeviceError> {
        let cell = self.private.addr;
        let scratch = cell.offset(KEY_CELL_BYTES);
        let word = scratch.offset(SCRATCH_BYTES);
        let failures = word.offset(8);
        let from = word.offset(16);
        let to = word.offset(32);
        let tag = TagAt { word, tag: Tag(1) };
        let nonce = [0; 12];
        let len = 0;
        let nothing = Region::linear(from, 0);
        let list = ChangeList { addr: to, capacity: 0 };
        let scan = Scan {
            table: from,
            entries: 0,
            tiles: 0,
            conflict: word,
            to: list,
            updates_shadows: false,
            isolation: Isolation::None,
        };
        for builtin in [
            Builtin::Progress { tag, stamp: None },
            Builtin::InstallKey { cell, key: Key([0; 32]) },
            Builtin::Seal { cell, nonce, scratch, after: tag, from, used: 0, len, to },
            Builtin::Open { cell, nonce, scratch, from: to, used: 0, len, to: from, tag, failures },
            Builtin::CopyIn { tag, from, to: nothing, start: 0, len: 0 },
            Builtin::CopyOut { from: nothing, start: 0, len: 0, to, tag, scratch },
            Builtin::Copy { from: nothing, to: nothing },
            Builtin::Patch(Patches { from, count: 0, conflict: None, isolation: Isolation::None }),
            Builtin::Scan { scan, scratch },
            Builtin::Snapshot(list),
            Builtin::Reduce(Reduce::nothing(to)),
            Builtin::Announce { word, owner: Owner::NONE },
            Builtin::Fill { to: Region::linear(cell, WARM_BYTES), pattern: [0; 4] },
        ] {
            self.builtin(queue, &builtin)?;
        }
        self.drain()
    }
}

fn repeat<T>(
    count: usize,
    mut make: impl FnMut() -> Result<T, DeviceError>,
) -> Result<Vec<T>, DeviceError> {
    (0..count).map(|_| make()).collect()
}

fn in_kernel_order<F>(module: Module<F>) -> Result<Vec<F>, DeviceError> {
    let names = module.info.kernels.into_iter().map(|kernel| kernel.name);
    let mut functions: HashMap<_, _> = names.zip(module.functions).collect();
    let take = |name: &str| {
        let lacking = || DeviceError::Refused(format!("the built-in kernels lack {name}"));
        functions.remove(name).ok_or_else(lacking)
    };
    Kernel::ALL.into_iter().map(Kernel::name).map(take).collect()
}

fn allocate_arena(driver: &mut impl Driver, setup: &Setup) -> Result<Extent, DeviceError> {
    let free = driver.free_bytes()?;
    // The driver still needs room for the program's modules and its kernels' private memory.
    let spare = (free / 32).max(512 << 20).min(free / 2);
    let spare = spare + if setup.preloads { PRELOAD_BYTES.min(free / 4) } else { 0 };
    let len = setup.arena_bytes.unwrap_or((free - spare) / ARENA_STEP * ARENA_STEP);
    if len > free {
        return Err(DeviceError::Refused(format!(
            "an arena of {len} bytes does not fit in the {free} that the GPU has free"
        )));
    }
    Ok(Extent { addr: driver.allocate_arena(setup.gpu.arena_room().addr, len.max(1))?, len })
}
