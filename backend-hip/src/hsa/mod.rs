//! [`Driver`] on HSA's queues, for the modes that pad the bus.
//!
//! HIP adds packets, interrupts and allocations of its own, at times that depend on the kernels in a
//! stream. Here each call makes the same ones whatever it submits:
//!
//! | call | makes |
//! | --- | --- |
//! | a launch | one packet with no signal, and after every 32nd another that answers calls on the host |
//! | a copy | a barrier, the copy, and a barrier |
//! | an event, or a wait for one | a barrier |
//!
//! No signal raises an interrupt. HIP still describes the GPU and allocates its memory.

mod barriers;
mod function;
mod hostcalls;
mod module;
mod pool;
mod queue;
mod runtime;
mod signal;
mod sys;

use std::ffi::c_void;
use std::ptr::NonNull;
use std::rc::Rc;
use std::time::Duration;

use evenbeat_backend_driver::{Dispatch, Driver, Module, Units};
use evenbeat_core::device::{
    AmdArchitecture, DeviceAddr, DeviceError, DeviceInfo, Direction, Limit, Made, Object, Region,
};
use evenbeat_core::limits::QUEUES;
use evenbeat_core::monitor::Sensors;
use evenbeat_kernels::{SOURCE, amd_code};

use self::barriers::Barriers;
use self::function::{Function, MOST_STACK_BYTES, STACK_BYTES};
use self::hostcalls::Layout;
use self::module::LoadedModule;
pub use self::pool::GpuPool;
use self::queue::{Queue, SLOTS};
use self::runtime::Agents;
use self::signal::{Signal, Signals};
use crate::gpu::Gpu;
use crate::image::{check_arguments, refused};
use crate::runtime::call;

/// A kernel that calls its host waits for at most this many launches, wherever those go.
const LAUNCHES_PER_ANSWER: u64 = 32;
/// The pause between looks at a queue that is to empty.
const POLL: Duration = Duration::from_micros(100);

/// One GPU, and all that we have taken from it. Each field is dropped before what it uses.
pub struct Hsa {
    hsa: Agents,
    pool: sys::Pool,
    queues: Vec<Queue>,
    /// How many of them are the program's, which are made in their order.
    program_queues: usize,
    /// Where each was last recorded.
    events: Vec<Option<Rc<Signal>>>,
    signals: Rc<Signals>,
    hostcalls: Layout,
    barriers: Barriers,
    /// The kernel that answers those, and its queue. There is none until our kernels are loaded.
    answerer: Option<(Function, usize)>,
    /// Zero if there is none.
    console: DeviceAddr,
    launches: u64,
    /// Whether a kernel that may call its host has been launched.
    has_callers: bool,
    /// For kernels whose compiler could not bound theirs.
    stack_bytes: u32,
    modules: Vec<LoadedModule>,
    gpu: Gpu,
}

impl Hsa {
    pub fn new(gpu: Gpu) -> Result<Self, DeviceError> {
        let hsa = Agents::find(gpu.hip)?;
        Ok(Self {
            hsa,
            pool: hsa.argument_pool()?,
            queues: Vec::new(),
            program_queues: 0,
            events: Vec::new(),
            signals: Signals::new(hsa, SLOTS * evenbeat_core::device::Queue::PIPELINES)?,
            hostcalls: Layout::default(),
            barriers: Barriers::default(),
            answerer: None,
            console: DeviceAddr::default(),
            launches: 0,
            has_callers: false,
            stack_bytes: STACK_BYTES,
            modules: Vec::new(),
            gpu,
        })
    }

    fn load_own(
        &mut self,
        shipped: Option<&[u8]>,
        source: &str,
    ) -> Result<Module<Function>, DeviceError> {
        match shipped.map(|code| self.load(code)) {
            Some(Ok(module)) => Ok(module),
            Some(Err(_)) | None => self.load(&self.gpu.compile(source)?),
        }
    }

    fn start_answering(&mut self) -> Result<(), DeviceError> {
        let code = hostcalls::shipped(&self.gpu.info.arch);
        let mut functions = self.load_own(code, hostcalls::SOURCE)?.functions;
        let mut take = |name| {
            let at = functions.iter().position(|function| function.name == name);
            at.map(|at| functions.remove(at)).ok_or_else(|| refused(format!("there is no {name}")))
        };
        let (prepare, answer) = (take(hostcalls::PREPARE)?, take(hostcalls::ANSWER)?);
        self.hostcalls = Layout::new(&self.gpu.info.clone(), |bytes| self.gpu.allocate(bytes))?;
        let queue = self.stream(Units::Reserved)?;
        let args = self.hostcalls.preparation();
        let dispatch = one_block(hostcalls::PREPARE_THREADS, &args);
        submit(
            &mut self.queues[queue],
            &prepare,
            &dispatch,
            self.hostcalls,
            self.barriers,
            self.stack_bytes,
        );
        self.write_barriers(queue)?;
        self.synchronize(&queue)?;
        self.answerer = Some((answer, queue));
        Ok(())
    }

    fn write_barriers(&mut self, queue: usize) -> Result<(), DeviceError> {
        let contents = Barriers::contents(&self.gpu.info);
        let table =
            Region::linear(self.gpu.allocate(contents.len() as u64)?, contents.len() as u64);
        let host = self.gpu.pin(contents.len())?;
        self.barriers = Barriers(table.addr);
        // SAFETY: the pinned memory is that long, is used for nothing else, and lasts as long as we do.
        unsafe {
            host.as_ptr().copy_from_nonoverlapping(contents.as_ptr(), contents.len());
            self.copy(&queue, Direction::Up, host, table)
        }
    }

    fn answer(&mut self) {
        if let Some((function, queue)) = &self.answerer {
            let args = [self.hostcalls.server.0, self.console.0].map(u64::to_le_bytes);
            submit(
                &mut self.queues[*queue],
                function,
                &one_block(1, args.as_flattened()),
                self.hostcalls,
                self.barriers,
                self.stack_bytes,
            );
        }
    }

    /// Before gfx940, and on gfx10, a grid's barrier is in hardware that only one queue of a process has.
    /// Getting there and back would take packets that no other launch does.
    fn takes_cooperative_launches(&self) -> bool {
        let AmdArchitecture { major, minor, .. } = AmdArchitecture::of(&self.gpu.info.arch);
        major > 10 || (major == 9 && minor >= 4)
    }
}

// SAFETY: pinned memory is a fresh allocation, and is freed only when the driver is dropped. A barrier
// holds a queue until its copy is over.
unsafe impl Driver for Hsa {
    type Stream = usize;
    type Event = usize;
    type Function = Function;

    fn info(&mut self) -> Result<DeviceInfo, DeviceError> {
        Ok(DeviceInfo { cooperative: self.takes_cooperative_launches(), ..self.gpu.info.clone() })
    }

    fn sensors(&mut self) -> Sensors {
        self.gpu.sensors()
    }

    fn reserve_units(&mut self, units: Option<u32>) -> Result<u32, DeviceError> {
        self.gpu.reserve_units(units)
    }

    fn spare_units(&self) -> u32 {
        self.gpu.split.step
    }

    fn stream(&mut self, units: Units) -> Result<usize, DeviceError> {
        self.queues.push(Queue::new(
            self.hsa,
            self.pool,
            &self.gpu.info.arch,
            &self.gpu.split.cu_mask(units),
            self.program_queues % QUEUES,
        )?);
        self.program_queues += usize::from(units != Units::Reserved);
        Ok(self.queues.len() - 1)
    }

    fn event(&mut self, _keeps_time: bool) -> Result<usize, DeviceError> {
        self.events.push(None);
        Ok(self.events.len() - 1)
    }

    fn free_bytes(&mut self) -> Result<u64, DeviceError> {
        self.gpu.free_bytes()
    }

    fn allocate(&mut self, bytes: u64) -> Result<DeviceAddr, DeviceError> {
        self.gpu.allocate(bytes)
    }

    fn allocate_arena(&mut self, addr: DeviceAddr, bytes: u64) -> Result<DeviceAddr, DeviceError> {
        self.gpu.allocate_arena(addr, bytes)
    }

    fn pin(&mut self, bytes: usize) -> Result<NonNull<u8>, DeviceError> {
        self.gpu.pin(bytes)
    }

    fn open_console(&mut self, addr: Option<DeviceAddr>) -> Result<DeviceAddr, DeviceError> {
        self.console = addr.ok_or_else(|| refused("this driver's console is in GPU memory"))?;
        Ok(self.console)
    }

    fn load_builtins(&mut self) -> Result<Module<Function>, DeviceError> {
        self.start_answering()?;
        self.load_own(amd_code(&self.gpu.info.arch), SOURCE)
    }

    fn load(&mut self, image: &[u8]) -> Result<Module<Function>, DeviceError> {
        let (loaded, module) = module::load(self.hsa, &self.gpu.info.arch, image)?;
        self.modules.push(loaded);
        Ok(module)
    }

    fn make(&mut self, object: &Object) -> Result<Module<Function>, DeviceError> {
        match *object {
            Object::Limit(limit @ Limit::Stack, wanted) => {
                limit.within(wanted, MOST_STACK_BYTES)?;
                self.stack_bytes = self.stack_bytes.max(wanted.next_multiple_of(16) as u32);
            }
            Object::Limit(limit @ Limit::Heap, wanted) => {
                limit.within(wanted, hostcalls::HEAP_BYTES)?
            }
            _ => return Err(Object::unsupported()),
        }
        Ok(Made::Limit.into())
    }

    fn unload(&mut self, module: Module<Function>) -> Result<(), DeviceError> {
        self.modules.retain(|loaded| loaded.number() != module.handle);
        Ok(())
    }

    unsafe fn launch(
        &mut self,
        stream: &usize,
        function: &Function,
        dispatch: &Dispatch<'_>,
    ) -> Result<(), DeviceError> {
        check_arguments(&function.name, function.kernarg_bytes)?;
        if dispatch.cooperative {
            if !self.takes_cooperative_launches() {
                return Err(refused("this GPU takes cooperative launches only on an unpadded bus"));
            }
            self.gpu
                .check_resident(function.resident_blocks(&self.gpu.info, dispatch), dispatch)?;
        }
        self.has_callers |= function.calls_host;
        submit(
            &mut self.queues[*stream],
            function,
            dispatch,
            self.hostcalls,
            self.barriers,
            self.stack_bytes,
        );
        self.launches += 1;
        if self.launches.is_multiple_of(LAUNCHES_PER_ANSWER) {
            self.answer();
        }
        Ok(())
    }

    unsafe fn copy(
        &mut self,
        stream: &usize,
        direction: Direction,
        host: NonNull<u8>,
        gpu: Region,
    ) -> Result<(), DeviceError> {
        let hsa = self.hsa;
        let queue = &mut self.queues[*stream];
        let len = gpu.width as usize;
        let mut after = queue.barrier(&self.signals, None)?;
        // The worker's DMAs have one row.
        for row in 0..gpu.height as usize {
            let host = (host.as_ptr().wrapping_add(row * len).cast(), hsa.cpu);
            let addr = gpu.addr.0 as usize + row * gpu.row_pitch as usize;
            let ((to, taker), (from, giver)) = match direction {
                Direction::Up => ((addr as *mut c_void, hsa.gpu), host),
                Direction::Down => (host, (addr as *mut c_void, hsa.gpu)),
            };
            let done = self.signals.take()?;
            let (first, then) = (&after.handle, done.handle);
            // SAFETY: the caller vouches for the host's side, and a bad address on the GPU faults.
            // The barriers on either side hold the signals.
            unsafe {
                call!(hsa, hsa_amd_memory_async_copy(to, taker, from, giver, len, 1, first, then))
            }?;
            after = queue.barrier(&self.signals, Some(done))?;
        }
        Ok(())
    }

    fn record(&mut self, stream: &usize, event: &usize) -> Result<(), DeviceError> {
        self.events[*event] = Some(self.queues[*stream].barrier(&self.signals, None)?);
        Ok(())
    }

    fn is_reached(&mut self, event: &usize) -> Result<bool, DeviceError> {
        Ok(self.events[*event].as_deref().is_none_or(Signal::is_reached))
    }

    fn wait(&mut self, stream: &usize, event: &usize) -> Result<(), DeviceError> {
        self.queues[*stream].barrier(&self.signals, self.events[*event].clone()).map(drop)
    }

    fn elapsed_ms(&mut self, from: &usize, to: &usize) -> Result<f32, DeviceError> {
        const TIMER_HZ: u32 = 3;
        let time = |event: usize| {
            self.events[event]
                .as_ref()
                .ok_or_else(|| refused("a fence was never signalled"))?
                .time()
        };
        let mut hz = 0_u64;
        // SAFETY: the rate has 64 bits.
        unsafe { call!(self.hsa, hsa_system_get_info(TIMER_HZ, (&raw mut hz).cast())) }?;
        let ticks = time(*to)?.wrapping_sub(time(*from)?) as i64;
        Ok((ticks as f64 * 1e3 / hz as f64) as f32)
    }

    /// No schedule runs when this is asked, so nothing else would answer a kernel's calls.
    fn is_idle(&mut self, stream: &usize) -> Result<bool, DeviceError> {
        let is_idle = self.queues[*stream].is_idle(&self.signals)?;
        if !is_idle && self.has_callers {
            self.answer();
        }
        Ok(is_idle)
    }

    fn synchronize(&mut self, stream: &usize) -> Result<(), DeviceError> {
        while !self.is_idle(stream)? {
            std::thread::sleep(POLL);
        }
        Ok(())
    }
}

impl Drop for Hsa {
    fn drop(&mut self) {
        if let Some((_, queue)) = self.answerer.take() {
            let _ = self.synchronize(&queue);
        }
    }
}

fn submit(
    queue: &mut Queue,
    function: &Function,
    dispatch: &Dispatch<'_>,
    hostcalls: Layout,
    barriers: Barriers,
    stack_bytes: u32,
) {
    let packet = function.packet(dispatch, stack_bytes);
    let barrier = barriers.of(dispatch);
    queue.launch(packet, |slot, place| function.fill(slot, place, dispatch, hostcalls, barrier));
}

fn one_block(threads: u32, args: &[u8]) -> Dispatch<'_> {
    Dispatch {
        grid: [1; 3],
        block: [threads, 1, 1],
        short_by: [0; 3],
        cluster: [0; 3],
        shared_bytes: 0,
        cooperative: false,
        args,
    }
}
