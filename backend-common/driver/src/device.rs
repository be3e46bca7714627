//! The calls of an open device.

use std::collections::HashMap;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::time::{Duration, Instant};

use evenbeat_core::console::{PATIENCE, Words, mention_loss};
use evenbeat_core::device::{
    Builtin, Device, DeviceAddr, DeviceError, DeviceInfo, Dma, DmaTracker, Extent, Fence,
    HostBuffer, HostBuffers, Launch, LentBuffer, ModuleId, ModuleInfo, Object, PageMove, Queue,
    Region,
};
use evenbeat_core::limits::QUEUES;
use evenbeat_core::monitor::Sensors;
use evenbeat_kernels::Plan;

use crate::driver::{Dispatch, Driver, Module};
use crate::pages::Mover;
use crate::watchdog::Watchdog;

/// How long closing waits for the program's kernels, which may never end.
const KERNEL_TIMEOUT: Duration = Duration::from_secs(2);
/// How long it then waits for the memory to be cleared.
const CLEAR_TIMEOUT: Duration = Duration::from_secs(10);

/// A [`Device`] on a real driver.
pub struct DriverDevice<D: Driver> {
    pub(crate) context: Context<D>,
    pub(crate) info: DeviceInfo,
    pub(crate) private: Extent,
    pub(crate) console: DeviceAddr,
    pub(crate) mover: Option<Mover>,
    pub(crate) streams: Streams<D::Stream>,
    pub(crate) fences: Vec<D::Event>,
    pub(crate) buffers: HostBuffers,
    /// Where each of those lies. These pointers only ever go to the driver.
    pub(crate) buffer_addresses: Vec<NonNull<[u8]>>,
    pub(crate) dmas: DmaTracker,
    /// In the order of `Kernel::ALL`.
    pub(crate) builtins: Vec<D::Function>,
    /// The same for [`Queue::TIME_SLICED`] and for those that preempt, if the driver has time slices.
    pub(crate) time_sliced: Option<Vec<D::Function>>,
    pub(crate) is_direct: bool,
    pub(crate) watchdog: Watchdog,
    pub(crate) modules: HashMap<ModuleId, Module<D::Function>>,
}

/// A driver, and the fault that killed its context.
pub(crate) struct Context<D> {
    pub driver: ManuallyDrop<D>,
    pub fault: Option<DeviceError>,
    /// Whether a launch has kept the console's reader waiting so long that a kernel may have given up on it.
    pub has_blocked: bool,
}

pub(crate) struct Streams<S> {
    pub program: Vec<S>,
    pub pipeline: Vec<S>,
}

impl<D: Driver> Device for DriverDevice<D> {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn copies_block(&self) -> bool {
        self.context.driver.copies_block()
    }

    fn sensors(&mut self) -> Sensors {
        self.context.driver.sensors()
    }

    fn private_memory(&self) -> DeviceAddr {
        self.private.addr
    }

    fn load(&mut self, module: ModuleId, image: &[u8]) -> Result<ModuleInfo, DeviceError> {
        self.context.call(|driver| {
            if self.modules.contains_key(&module) {
                return Err(DeviceError::Refused(format!("module {} is loaded already", module.0)));
            }
            let loaded = match Object::in_image(image)? {
                Some(object) => driver.make(&object)?,
                None => driver.load(image)?,
            };
            Ok(self.modules.entry(module).or_insert(loaded).info.clone())
        })
    }

    fn spare_bytes(&mut self) -> Result<u64, DeviceError> {
        self.context.call(Driver::free_bytes)
    }

    fn unload(&mut self, module: ModuleId) -> Result<(), DeviceError> {
        self.context.call(|driver| {
            driver.unload(self.modules.remove(&module).ok_or_else(|| missing("module"))?)
        })
    }

    fn launch(&mut self, queue: Queue, launch: &Launch) -> Result<(), DeviceError> {
        let start = Instant::now();
        let outcome = self.context.call(|driver| {
            let module = self.modules.get(&launch.module).ok_or_else(|| missing("module"))?;
            let index = launch.kernel as usize;
            let kernel = module.info.kernels.get(index).ok_or_else(|| missing("kernel"))?;
            launch
                .check(&self.info, kernel)
                .map_err(|bad| DeviceError::Refused(bad.to_string()))?;
            let &Launch {
                grid, block, short_by, cluster, shared_bytes, cooperative, ref args, ..
            } = launch;
            let dispatch =
                Dispatch { grid, block, short_by, cluster, shared_bytes, cooperative, args };
            // SAFETY: `check` compared the length of the arguments with the kernel's.
            unsafe { driver.launch(self.streams.get(queue)?, &module.functions[index], &dispatch) }
        });
        // A direct device's console outlasts a fault.
        self.context.has_blocked |= !self.is_direct && start.elapsed() >= PATIENCE / 2;
        outcome.map_err(|error| self.context.explain(error))
    }

    fn builtin(&mut self, queue: Queue, kernel: &Builtin) -> Result<(), DeviceError> {
        let is_time_sliced = kernel.preempts() || self.is_direct && queue == Queue::TIME_SLICED;
        let time_sliced = self.time_sliced.as_ref().filter(|_| is_time_sliced);
        if kernel.preempts() && time_sliced.is_none() {
            return Err(DeviceError::Refused("this GPU cannot preempt a kernel".into()));
        }
        let units = match queue {
            _ if kernel.preempts() => self.info.compute_units,
            Queue::Pipeline(_) if self.info.reserved_units > 0 => self.info.reserved_units,
            Queue::COPIES if self.info.reserved_units > 0 => 1,
            _ => self.info.compute_units,
        };
        let functions = time_sliced.unwrap_or(&self.builtins);
        self.context.call(|driver| {
            let stream = self.streams.get(queue)?;
            if self.is_direct && time_sliced.is_none() && driver.replace_builtin(stream, kernel)? {
                return Ok(());
            }
            Plan::with(kernel, units, |plan| {
                let dispatch = Dispatch {
                    grid: [plan.blocks, 1, 1],
                    block: [plan.threads, 1, 1],
                    short_by: [0; 3],
                    cluster: [0; 3],
                    shared_bytes: 0,
                    cooperative: false,
                    args: plan.args(),
                };
                let function = &functions[plan.kernel as usize];
                // SAFETY: a plan holds the whole of its kernel's argument.
                self.watchdog.during(|| unsafe { driver.launch(stream, function, &dispatch) })
            })
        })
    }

    fn host_buffer(&mut self, buffer: HostBuffer) -> &mut [u8] {
        self.dmas.assert_idle(buffer);
        self.buffers.bytes(buffer)
    }

    fn lend(&mut self, buffer: HostBuffer) -> LentBuffer {
        self.dmas.assert_idle(buffer);
        self.buffers.lend(buffer)
    }

    fn take_back(&mut self, lent: LentBuffer) -> HostBuffer {
        self.buffers.take_back(lent)
    }

    fn dma(&mut self, queue: Queue, dma: Dma) -> Result<(), DeviceError> {
        self.context.call(|driver| {
            let stream = self.streams.get(queue)?;
            let buffer = self.buffer_addresses.get(dma.buffer.0 as usize);
            let bytes = dma.host_bytes();
            let buffer =
                buffer.filter(|it| bytes.end <= it.len() && self.buffers.holds(dma.buffer));
            let host = buffer.ok_or_else(|| missing("host buffer of that size"))?.cast::<u8>();
            if bytes.is_empty() {
                return Ok(());
            }
            self.dmas.starting(queue, dma.buffer);
            // SAFETY: the buffer came from `pin`, and is long enough. It is not lent, and `&mut
            // self` shows that it is not borrowed. The tracker refuses both until this copy is
            // over.
            self.watchdog.during(|| unsafe {
                driver.copy(stream, dma.direction, host.add(bytes.start), dma.region)
            })
        })
    }

    fn signal(&mut self, queue: Queue, fence: Fence) -> Result<(), DeviceError> {
        self.context.call(|driver| {
            let (stream, event) = (self.streams.get(queue)?, event(&self.fences, fence)?);
            self.watchdog.during(|| driver.record(stream, event))
        })?;
        self.dmas.signalled(queue, fence);
        Ok(())
    }

    fn reached(&mut self, fence: Fence) -> Result<bool, DeviceError> {
        let reached = self.context.call(|driver| {
            self.watchdog.during(|| driver.is_reached(event(&self.fences, fence)?))
        })?;
        if reached {
            self.dmas.reached(fence);
        }
        Ok(reached)
    }

    fn wait(&mut self, queue: Queue, fence: Fence) -> Result<(), DeviceError> {
        self.context
            .call(|driver| driver.wait(self.streams.get(queue)?, event(&self.fences, fence)?))
    }

    fn elapsed(&mut self, from: Fence, to: Fence) -> Result<i64, DeviceError> {
        let events = (event(&self.fences, from), event(&self.fences, to));
        let ms = self.context.call(|driver| driver.elapsed_ms(events.0?, events.1?))?;
        Ok((f64::from(ms) * f64::from(self.info.timer_khz)).round() as i64)
    }

    fn move_page(&mut self, step: Option<PageMove>) -> Result<(), DeviceError> {
        self.context.call(|_| self.mover.as_mut().ok_or_else(|| missing("page"))?.begin(step))
    }

    fn page_moved(&mut self) -> Result<Option<bool>, DeviceError> {
        self.context.call(|_| self.mover.as_mut().ok_or_else(|| missing("page"))?.poll())
    }

    fn console(&mut self) -> Option<&mut dyn Words> {
        self.context.driver.console()
    }

    fn console_addr(&self) -> DeviceAddr {
        self.console
    }

    fn drain(&mut self) -> Result<(), DeviceError> {
        self.context.call(|driver| {
            queues().try_for_each(|queue| driver.synchronize(self.streams.get(queue)?))
        })?;
        self.dmas.drained();
        Ok(())
    }
}

impl<D: Driver> DriverDevice<D> {
    /// Submits the clearing of the private memory, where the keys are, and then of the arena.
    pub(crate) fn clear(&mut self, queue: Queue, arena: &[Extent]) -> Result<(), DeviceError> {
        let private = self.private;
        [private].iter().chain(arena).try_for_each(|&Extent { addr, len }| {
            self.builtin(queue, &Builtin::Fill { to: Region::linear(addr, len), pattern: [0; 4] })
        })
    }

    /// Whether some queues stop running within `timeout`, by finishing or by a fault.
    fn stop_within(&mut self, queues: impl IntoIterator<Item = Queue>, timeout: Duration) -> bool {
        let deadline = Instant::now() + timeout;
        queues.into_iter().all(|queue| {
            while self.context.call(|driver| driver.is_idle(self.streams.get(queue)?)) == Ok(false)
            {
                if Instant::now() >= deadline {
                    return false;
                }
                std::thread::sleep(Duration::from_millis(1));
            }
            true
        })
    }
}

impl<D: Driver> Drop for DriverDevice<D> {
    fn drop(&mut self) {
        // Reserved units or time slices can still clear the memory beside a kernel that never ends.
        // After a fault nothing can, and the memory goes back to the driver as it is.
        let stopped = self.stop_within(queues(), KERNEL_TIMEOUT);
        let queue = if stopped { Queue::Program(0) } else { Queue::Pipeline(0) };
        let DeviceInfo { arena, page_bytes, .. } = self.info;
        let arena = self.mover.take().map_or(vec![arena], |mover| mover.stop(arena, page_bytes));
        let _ = self.clear(queue, &arena);
        let cleared = self.stop_within([queue], CLEAR_TIMEOUT);
        let none_is_lent = std::mem::take(&mut self.buffers).release();
        // Dropping the driver would wait for a running kernel, and would free the memory of a lent
        // buffer. In those cases the context is left for the end of the process.
        if none_is_lent && cleared && self.stop_within(queues(), Duration::ZERO) {
            // SAFETY: this is the driver's last use.
            unsafe { ManuallyDrop::drop(&mut self.context.driver) };
        }
    }
}

impl<D> Context<D> {
    /// Calls the driver unless its context is dead, and remembers if that call finds it so.
    fn call<T>(
        &mut self,
        call: impl FnOnce(&mut D) -> Result<T, DeviceError>,
    ) -> Result<T, DeviceError> {
        if let Some(fault) = &self.fault {
            return Err(fault.clone());
        }
        call(&mut self.driver).map_err(|error| self.explain(error))
    }

    fn explain(&mut self, mut error: DeviceError) -> DeviceError {
        if let DeviceError::Fault(_, text) = &mut error {
            if self.has_blocked {
                mention_loss(text);
            }
            self.fault = Some(error.clone());
        }
        error
    }
}

impl<S> Streams<S> {
    fn get(&self, queue: Queue) -> Result<&S, DeviceError> {
        match queue {
            Queue::Program(index) => self.program.get(usize::from(index)),
            Queue::Pipeline(index) => self.pipeline.get(usize::from(index)),
        }
        .ok_or_else(|| missing("queue"))
    }
}

pub(crate) fn queues() -> impl Iterator<Item = Queue> {
    (0..Queue::PIPELINES as u8).map(Queue::Pipeline).chain((0..QUEUES as u8).map(Queue::Program))
}

fn event<E>(fences: &[E], fence: Fence) -> Result<&E, DeviceError> {
    fences.get(fence.0 as usize).ok_or_else(|| missing("fence"))
}

fn missing(what: &str) -> DeviceError {
    DeviceError::Refused(format!("the device has no such {what}"))
}
