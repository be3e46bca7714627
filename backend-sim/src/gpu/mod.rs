//! The simulator as a [`Device`].
//!
//! [`SimGpu`] checks each call and hands the work to the `scheduler`, which keeps the queues and
//! the clock. An `engine` runs that work in short turns, at the prices in `model`. A program's
//! kernel runs as machine code once `launch` has set it up. DMA and evenbeat's own kernels run as
//! Rust, in `native`.

mod changes;
mod config;
mod engine;
mod gcm;
mod hardware;
mod hostcall;
mod launch;
mod layout;
mod model;
mod native;
mod rng;
mod scheduler;
mod sensors;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use evenbeat_codeobj::CodeObject;
use evenbeat_core::console::Words;
use evenbeat_core::device::{
    Builtin, Device, DeviceAddr, DeviceError, DeviceInfo, Direction, Dma, Extent, Fence,
    GlobalInfo, HostBuffer, HostBuffers, HostMemory, KernelInfo, Launch, LentBuffer, Limit, Made,
    ModuleId, ModuleInfo, Object, PageMove, Queue, Setup,
};
use evenbeat_core::failure::LoadFault;
use evenbeat_core::limits::{MODULES, QUEUES};
use evenbeat_core::monitor::Sensors;
use evenbeat_kernels::Plan;

pub use self::config::SimConfig;
use self::engine::{Engine, EngineId};
use self::hardware::Hardware;
use self::hostcall::HostcallServer;
use self::launch::{KernelLaunch, LoadedKernel};
use self::model::UnitSpace;
use self::native::NativeJob;
use self::scheduler::{Scheduler, Work};
use crate::{Arch, Machine};

/// A simulated GPU. It has no threads and reads no clock: it runs only inside
/// [`advance`](Device::advance) and the calls that wait.
///
/// Work counts as submitted at the time of the next call of `advance`.
pub struct SimGpu {
    info: DeviceInfo,
    arch: Arch,
    is_direct: bool,
    scheduler: Scheduler,
    modules: BTreeMap<ModuleId, LoadedModule>,
    /// Our own kernels, if they run as machine code.
    shipped: Option<Vec<Arc<LoadedKernel>>>,
    /// The size of each module, by its address.
    module_sizes: BTreeMap<u64, u64>,
    first_module: u64,
    module_bytes: u64,
    /// For each fence, a queue and the number of its items that must have finished.
    fences: Vec<(usize, u64)>,
    /// The same for each scratch memory, up to the latest kernel that was given it.
    scratch_uses: BTreeMap<DeviceAddr, (usize, u64)>,
    /// For each page that has left the arena: its present address, and its address in the arena.
    away: BTreeMap<DeviceAddr, DeviceAddr>,
    /// Whether the latest move of a page succeeded.
    moved: bool,
    /// If copies block, what holds the caller's thread up for as long.
    hold_caller: Option<fn(Duration)>,
}

/// A module in the GPU's memory.
struct LoadedModule {
    base: u64,
    kernels: Vec<Arc<LoadedKernel>>,
}

impl SimGpu {
    /// Opens a GPU. The arena is 4 GiB unless the setup says otherwise.
    pub fn open(config: &SimConfig, setup: &Setup) -> Result<Self, DeviceError> {
        let info = config::describe(config, setup)
            .map_err(|bad| DeviceError::Unavailable(bad.to_string()))?;
        let mut machine = Machine::new(config.arch);
        let unavailable = |error| DeviceError::Unavailable(format!("no simulated GPU: {error}"));
        layout::map(&mut machine.memory, setup.gpu, info.arena.len, setup.private_bytes)
            .map_err(unavailable)?;
        let with_spare = info.compute_units + u32::from(info.reserved_units > 0);
        // Time slices are modelled as a unit that nothing else can use.
        let apart = info.reserved_units.max(setup.is_direct.into());
        let unit = UnitSpace::of_unit(config.arch);
        let waves = (with_spare + apart) * unit.waves;
        let host = HostcallServer::new(&mut machine.memory, waves, setup.has_console);
        let buffers = HostBuffers::new(
            setup.host_buffers.iter().map(|&len| Box::new(vec![0_u8; len]) as HostMemory),
        );
        let engines = [with_spare, apart, 1, 1].map(|units| Engine::new(units, unit));
        let fence_times = vec![0; setup.timed_fences as usize];
        let hardware = Hardware { machine, host, buffers, fence_times };
        let mut gpu = Self {
            info,
            arch: config.arch,
            is_direct: setup.is_direct,
            scheduler: Scheduler::new(hardware, engines, config, setup.is_direct),
            modules: BTreeMap::new(),
            shipped: None,
            module_sizes: BTreeMap::new(),
            first_module: layout::modules(setup.gpu),
            module_bytes: 0,
            fences: vec![(0, 0); setup.fences as usize],
            scratch_uses: BTreeMap::new(),
            away: BTreeMap::new(),
            moved: false,
            hold_caller: config.blocking_copies.then_some(|_| {}),
        };
        if config.machine_code_builtins {
            let code = evenbeat_kernels::amd_code(&gpu.info.arch).unwrap_or_default();
            gpu.shipped = Some(gpu.place_module(code)?.0.kernels);
        }
        Ok(gpu)
    }

    /// For a caller on a real clock: a blocking copy ends by calling `wait` with the time that it took.
    #[must_use]
    pub fn waiting_with(self, wait: fn(Duration)) -> Self {
        Self { hold_caller: self.hold_caller.map(|_| wait), ..self }
    }

    /// The simulated time that calls have spent waiting: in [`load`](Device::load), in
    /// [`drain`](Device::drain), in a blocking copy, and for room in an overfull queue.
    pub fn blocked(&self) -> Duration {
        Duration::from_nanos(self.scheduler.blocked())
    }

    /// The index of a queue, and the engine that runs its kernels.
    fn route(&self, queue: Queue) -> Result<(usize, EngineId), DeviceError> {
        self.scheduler.alive()?;
        let pipeline =
            if self.info.reserved_units > 0 { EngineId::Reserved } else { EngineId::Program };
        match queue {
            Queue::TIME_SLICED if self.is_direct => Ok((queue.index(), EngineId::Reserved)),
            // It has both sets of units, and the reserved ones always have room.
            Queue::COPIES => Ok((QUEUES - 1, pipeline)),
            Queue::Program(n) if usize::from(n) < QUEUES => Ok((n.into(), EngineId::Program)),
            Queue::Pipeline(n) if usize::from(n) < Queue::PIPELINES => {
                Ok((QUEUES + usize::from(n), pipeline))
            }
            _ => Err(refused(format_args!("there is no queue {queue:?}"))),
        }
    }

    /// Notes that a queue's next item uses some scratch memory. On a real GPU, two kernels that met
    /// there would go wrong only now and then. Here it is refused every time.
    fn claim_scratch(&mut self, scratch: DeviceAddr, queue: usize) -> Result<(), DeviceError> {
        match self.scratch_uses.insert(scratch, (queue, self.scheduler.submitted(queue) + 1)) {
            Some((other, count)) if other != queue && self.scheduler.finished(other) < count => {
                Err(refused(format_args!("queue {other} still uses the scratch at {scratch:?}")))
            }
            _ => Ok(()),
        }
    }

    /// The lowest address with room for a module. As a driver does, it uses addresses again.
    fn room_for(&self, len: u64) -> u64 {
        let after = |base: u64, len: u64| (base + len + layout::GAP).next_multiple_of(layout::GAP);
        let mut room = self.first_module;
        for (&base, &taken) in &self.module_sizes {
            if after(room, len) <= base {
                break;
            }
            room = after(base, taken);
        }
        room
    }

    /// Gives an image its memory.
    fn place_module(&mut self, image: &[u8]) -> Result<(LoadedModule, ModuleInfo), DeviceError> {
        let file = evenbeat_codeobj::select(image, &self.arch.target()).map_err(refused)?;
        let object = CodeObject::parse(&file).map_err(refused)?;
        object.check_has_no_constructors().map_err(refused)?;
        let len = object.memory_bytes.next_multiple_of(layout::PAGE);
        let base = self.room_for(len);
        if self.module_bytes + len > layout::MODULE_BYTES {
            let why = "the GPU has no room for the module".into();
            return Err(DeviceError::NotLoaded(LoadFault::OutOfMemory, why));
        }
        let machine = &mut self.scheduler.hardware.machine;
        machine.memory.map(base, len).map_err(refused)?;
        if let Err(fault) = machine.load(&object, base) {
            machine.memory.unmap(base);
            return Err(refused(fault));
        }
        self.module_bytes += len;
        self.module_sizes.insert(base, len);
        let kernels = object.kernels.into_iter().map(|k| Arc::new(LoadedKernel::new(k, base)));
        let globals = object.globals.into_iter().map(|global| GlobalInfo {
            name: global.name,
            is_managed: false,
            extent: Extent { addr: DeviceAddr(base + global.addr), len: global.len },
        });
        let kernels: Vec<_> = kernels.collect();
        let info = ModuleInfo {
            kernels: kernels.iter().map(|kernel| kernel.info.clone()).collect(),
            globals: globals.collect(),
            has_state: object.has_state,
            made: None,
        };
        Ok((LoadedModule { base, kernels }, info))
    }

    /// A page's contents need not move, so its new address gets fresh memory and the arena keeps
    /// its own.
    fn remap(&mut self, PageMove { from, to }: PageMove) -> bool {
        let memory = &mut self.scheduler.hardware.machine.memory;
        let len = self.info.page_bytes;
        if self.away.get(&from) == Some(&to) {
            self.away.remove(&from);
            memory.unmap(from.0);
            return memory.map(to.0, len).is_ok();
        }
        let is_home = self.info.arena.contains(Extent { addr: from, len })
            && self.away.values().all(|&home| home != from);
        let moved = is_home
            && (from.0 | to.0).is_multiple_of(len)
            && (!PageMove::is_in_reach(to) || memory.map(to.0, len).is_ok());
        if moved {
            memory.cut(from.0, len as usize);
            self.away.insert(to, from);
        }
        moved
    }

    fn check_cooperative(&self, launch: &Launch, kernel: &KernelInfo) -> Result<(), DeviceError> {
        let waves = launch.block.iter().product::<u32>().div_ceil(self.info.wave_size);
        let need = UnitSpace { waves, shared_bytes: kernel.shared_bytes + launch.shared_bytes };
        let most = need.per_unit(self.arch) * self.info.compute_units;
        if launch.grid.iter().map(|&n| u128::from(n)).product::<u128>() > most.into() {
            let name = &kernel.name;
            return Err(refused(format_args!("only {most} blocks of {name} can be resident")));
        }
        Ok(())
    }
}

impl Device for SimGpu {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn sensors(&mut self) -> Sensors {
        Arc::clone(&self.scheduler.activity).sensors(&self.info)
    }

    fn private_memory(&self) -> DeviceAddr {
        DeviceAddr(layout::PRIVATE.start)
    }

    fn load(&mut self, module: ModuleId, image: &[u8]) -> Result<ModuleInfo, DeviceError> {
        self.scheduler.alive()?;
        if self.modules.contains_key(&module) || self.modules.len() >= MODULES as usize {
            return Err(refused(format_args!("{module:?} is in use, or is one module too many")));
        }
        self.scheduler.drain()?;
        self.scheduler.stall(model::load_ns(image.len()));
        let (placed, info) = match Object::in_image(image)? {
            // Its addresses are those of no module.
            Some(object) => (LoadedModule { base: 0, kernels: Vec::new() }, make(&object)?.info()),
            None => self.place_module(image)?,
        };
        self.modules.insert(module, placed);
        Ok(info)
    }

    fn console(&mut self) -> Option<&mut dyn Words> {
        let Hardware { machine, host, .. } = &mut self.scheduler.hardware;
        (self.is_direct && host.has_console()).then_some(&mut machine.memory)
    }

    fn spare_bytes(&mut self) -> Result<u64, DeviceError> {
        Ok(layout::MODULE_BYTES - self.module_bytes)
    }

    fn unload(&mut self, module: ModuleId) -> Result<(), DeviceError> {
        self.scheduler.drain()?;
        let placed = self.modules.remove(&module).ok_or_else(|| refused("no such module"))?;
        let machine = &mut self.scheduler.hardware.machine;
        machine.unload(placed.base);
        machine.memory.unmap(placed.base);
        self.module_bytes -= self.module_sizes.remove(&placed.base).unwrap_or(0);
        Ok(())
    }

    fn launch(&mut self, queue: Queue, launch: &Launch) -> Result<(), DeviceError> {
        let (queue, engine) = self.route(queue)?;
        let module = self.modules.get(&launch.module);
        let kernel = module.and_then(|module| module.kernels.get(launch.kernel as usize));
        let kernel = kernel.ok_or_else(|| refused("no such kernel is loaded"))?;
        launch.check(&self.info, &kernel.info).map_err(refused)?;
        if launch.cooperative {
            self.check_cooperative(launch, &kernel.info)?;
        }
        let work = Work::Kernel(KernelLaunch { kernel: kernel.clone(), launch: launch.clone() });
        Ok(self.scheduler.submit(queue, engine, work)?)
    }

    fn builtin(&mut self, queue: Queue, kernel: &Builtin) -> Result<(), DeviceError> {
        let (queue, engine) = self.route(queue)?;
        kernel.scratch().map_or(Ok(()), |scratch| self.claim_scratch(scratch, queue))?;
        let units = match engine {
            EngineId::Reserved => self.info.reserved_units,
            _ => self.info.compute_units,
        };
        let work = match self.shipped.as_ref().filter(|_| !kernel.preempts()) {
            Some(shipped) => Plan::with(kernel, units, |plan| planned(shipped, plan))?,
            None => Work::Native(NativeJob::builtin(kernel.clone())),
        };
        Ok(self.scheduler.submit(queue, engine, work)?)
    }

    fn host_buffer(&mut self, buffer: HostBuffer) -> &mut [u8] {
        self.scheduler.hardware.buffers.bytes(buffer)
    }

    fn lend(&mut self, buffer: HostBuffer) -> LentBuffer {
        self.scheduler.hardware.buffers.lend(buffer)
    }

    fn take_back(&mut self, lent: LentBuffer) -> HostBuffer {
        self.scheduler.hardware.buffers.take_back(lent)
    }

    fn dma(&mut self, queue: Queue, dma: Dma) -> Result<(), DeviceError> {
        let (queue, _) = self.route(queue)?;
        let buffers = &mut self.scheduler.hardware.buffers;
        if !buffers.holds(dma.buffer) || buffers.bytes(dma.buffer).len() < dma.host_bytes().end {
            return Err(refused(format_args!(
                "{:?} has no bytes {:?}",
                dma.buffer,
                dma.host_bytes()
            )));
        }
        let engine = if dma.direction == Direction::Up { EngineId::Up } else { EngineId::Down };
        let (before, len) = (self.blocked(), dma.host_bytes().len());
        self.scheduler.submit(queue, engine, Work::Native(NativeJob::dma(dma)))?;
        if let Some(hold_caller) = self.hold_caller {
            self.scheduler.drain_queue(queue)?;
            self.scheduler.stall(model::blocking_copy_ns(len));
            hold_caller(self.blocked() - before);
        }
        Ok(())
    }

    fn copies_block(&self) -> bool {
        self.hold_caller.is_some()
    }

    fn signal(&mut self, queue: Queue, fence: Fence) -> Result<(), DeviceError> {
        let (queue, _) = self.route(queue)?;
        if (fence.0 as usize) < self.scheduler.hardware.fence_times.len() {
            self.scheduler.submit(
                queue,
                EngineId::Up,
                Work::Native(NativeJob::marker(Some(fence))),
            )?;
        }
        let position = self.fences.get_mut(fence.0 as usize).ok_or_else(|| no_fence(fence))?;
        *position = (queue, self.scheduler.submitted(queue));
        Ok(())
    }

    fn reached(&mut self, fence: Fence) -> Result<bool, DeviceError> {
        self.scheduler.alive()?;
        let (queue, count) = *self.fences.get(fence.0 as usize).ok_or_else(|| no_fence(fence))?;
        Ok(self.scheduler.finished(queue) >= count)
    }

    fn wait(&mut self, queue: Queue, fence: Fence) -> Result<(), DeviceError> {
        let (queue, _) = self.route(queue)?;
        let &(other, count) = self.fences.get(fence.0 as usize).ok_or_else(|| no_fence(fence))?;
        Ok(self.scheduler.submit(queue, EngineId::Up, Work::Wait(other, count))?)
    }

    fn elapsed(&mut self, from: Fence, to: Fence) -> Result<i64, DeviceError> {
        self.scheduler.alive()?;
        let times = &self.scheduler.hardware.fence_times;
        let time = |fence: Fence| times.get(fence.0 as usize).ok_or_else(|| no_fence(fence));
        Ok(time(to)?.wrapping_sub(*time(from)?) as i64)
    }

    fn move_page(&mut self, step: Option<PageMove>) -> Result<(), DeviceError> {
        self.scheduler.alive()?;
        self.moved = step.is_none_or(|step| self.remap(step));
        Ok(())
    }

    fn page_moved(&mut self) -> Result<Option<bool>, DeviceError> {
        self.scheduler.alive()?;
        Ok(Some(self.moved))
    }

    fn drain(&mut self) -> Result<(), DeviceError> {
        Ok(self.scheduler.drain()?)
    }

    fn advance(&mut self, now: Duration) -> Option<Duration> {
        // Leaves centuries of room for sums of times.
        let now = now.as_nanos().min(1 << 62) as u64;
        self.scheduler.advance(now).map(Duration::from_nanos)
    }
}

/// Private memory and the heap grow as kernels use them, so a limit needs only to be within bounds.
fn make(object: &Object) -> Result<Made, DeviceError> {
    let &Object::Limit(limit, wanted) = object else { return Err(Object::unsupported()) };
    let most = match limit {
        Limit::Stack => crate::isa::PRIVATE_BYTES as u64 - 1,
        Limit::Heap => hostcall::HEAP_BYTES,
        Limit::PendingLaunches => 0,
    };
    limit.within(wanted, most).map(|()| Made::Limit)
}

/// A launch of the shipped machine code.
fn planned(shipped: &[Arc<LoadedKernel>], plan: &Plan) -> Result<Work, DeviceError> {
    let name = plan.kernel.name();
    let kernel = shipped.iter().find(|kernel| kernel.info.name == name);
    let kernel = kernel.ok_or_else(|| refused(format_args!("the shipped code lacks {name}")))?;
    let args = Bytes::copy_from_slice(plan.args());
    let launch = Launch::plain(ModuleId(0), 0, [plan.blocks, 1, 1], [plan.threads, 1, 1], args);
    Ok(Work::Kernel(KernelLaunch { kernel: kernel.clone(), launch }))
}

fn refused(why: impl ToString) -> DeviceError {
    DeviceError::Refused(why.to_string())
}

fn no_fence(fence: Fence) -> DeviceError {
    refused(format_args!("there is no {fence:?}"))
}
