//! The bus observer: the simulator, with every call on it written down.

use std::collections::HashMap;
use std::rc::Rc;
use std::time::Duration;

use evenbeat_backend_sim::SimGpu;
use evenbeat_core::console::Words;
use evenbeat_core::device::*;

use crate::cpu::{Costs, Cpu};
use crate::monitor::Monitor;
use crate::nonces;

/// All that the observer learns of a call. It does not see inside a submission.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Call {
    Load(usize),
    Unload,
    Submit,
    Dma(Direction, usize),
    Signal,
    Poll,
    Drain,
    Move,
}

pub struct Bus {
    pub gpu: SimGpu,
    pub calls: Vec<(Duration, Call)>,
    /// All bytes that crossed toward the GPU.
    pub uploaded: Vec<u8>,
    /// Flips a bit in each DMA toward the GPU.
    pub corrupts: bool,
    pub refuses_launches: bool,
    /// Whether the GPU says that it has no memory to spare.
    pub is_nearly_full: bool,
    /// Polls that found the GPU still at work.
    pub unreached: u64,
    pub monitor: Option<Monitor>,
    /// Changes or drops each of our kernels, as a broken worker would.
    pub flaw: Option<fn(Builtin) -> Option<Builtin>>,
    keys: HashMap<DeviceAddr, Key>,
    /// Holds the worker to the rule for host buffers that a real back end enforces.
    dmas: DmaTracker,
    cpu: Rc<Cpu>,
}

impl Bus {
    /// `setup` is the worker's.
    pub(crate) fn new(cpu: Rc<Cpu>, gpu: SimGpu, setup: &Setup) -> Self {
        Self {
            gpu,
            calls: Vec::new(),
            uploaded: Vec::new(),
            corrupts: false,
            refuses_launches: false,
            is_nearly_full: false,
            unreached: 0,
            monitor: None,
            flaw: None,
            keys: HashMap::new(),
            dmas: DmaTracker::new(setup),
            cpu,
        }
    }

    pub(crate) fn replace_gpu(&mut self, gpu: SimGpu, setup: &Setup) {
        self.gpu = gpu;
        self.dmas = DmaTracker::new(setup);
    }

    /// Writes a call down, and charges the worker's thread for it.
    fn see(&mut self, call: Call, cost: impl FnOnce(Costs) -> Duration) -> &mut SimGpu {
        self.calls.push((self.cpu.call_driver(cost), call));
        &mut self.gpu
    }

    /// The time of the latest call.
    fn latest(&self) -> Duration {
        self.calls.last().map_or(Duration::ZERO, |&(time, _)| time)
    }

    /// Runs a check of the monitor's, if there is one.
    fn watch(&mut self, check: impl FnOnce(&mut Monitor, &mut SimGpu, Duration)) {
        let now = self.latest();
        if let Some(monitor) = &mut self.monitor {
            check(monitor, &mut self.gpu, now);
        }
    }
}

impl Device for Bus {
    fn info(&self) -> &DeviceInfo {
        self.gpu.info()
    }

    fn private_memory(&self) -> DeviceAddr {
        self.gpu.private_memory()
    }

    fn load(&mut self, module: ModuleId, image: &[u8]) -> Result<ModuleInfo, DeviceError> {
        self.see(Call::Load(image.len()), |_| Duration::ZERO).load(module, image)
    }

    fn console(&mut self) -> Option<&mut dyn Words> {
        self.gpu.console()
    }

    fn spare_bytes(&mut self) -> Result<u64, DeviceError> {
        if self.is_nearly_full { Ok(0) } else { self.gpu.spare_bytes() }
    }

    fn unload(&mut self, module: ModuleId) -> Result<(), DeviceError> {
        self.see(Call::Unload, |_| Duration::ZERO).unload(module)
    }

    fn launch(&mut self, queue: Queue, launch: &Launch) -> Result<(), DeviceError> {
        // A launch that the driver refuses never reaches the bus.
        if self.refuses_launches {
            return Err(DeviceError::Refused("too many resources".into()));
        }
        self.see(Call::Submit, |costs| costs.launch).launch(queue, launch)?;
        self.watch(|monitor, gpu, now| monitor.submitted(gpu, now, queue, None));
        Ok(())
    }

    fn builtin(&mut self, queue: Queue, kernel: &Builtin) -> Result<(), DeviceError> {
        let flawed = self.flaw.map(|flaw| flaw(kernel.clone()));
        let Some(kernel) = flawed.as_ref().map_or(Some(kernel), Option::as_ref) else {
            return Ok(());
        };
        match kernel {
            Builtin::InstallKey { cell, key } => drop(self.keys.insert(*cell, key.clone())),
            Builtin::Seal { cell, nonce, .. } => nonces::note(&self.keys[cell], *nonce),
            _ => {}
        }
        let is_no_op = matches!(kernel, Builtin::NoOp);
        self.see(Call::Submit, |costs| if is_no_op { costs.no_op } else { costs.launch })
            .builtin(queue, kernel)?;
        self.watch(|monitor, gpu, now| monitor.submitted(gpu, now, queue, Some(kernel)));
        Ok(())
    }

    fn host_buffer(&mut self, buffer: HostBuffer) -> &mut [u8] {
        self.dmas.assert_idle(buffer);
        self.gpu.host_buffer(buffer)
    }

    fn lend(&mut self, buffer: HostBuffer) -> LentBuffer {
        self.dmas.assert_idle(buffer);
        self.gpu.lend(buffer)
    }

    fn take_back(&mut self, lent: LentBuffer) -> HostBuffer {
        self.gpu.take_back(lent)
    }

    fn dma(&mut self, queue: Queue, dma: Dma) -> Result<(), DeviceError> {
        if dma.direction == Direction::Up {
            let bytes = &mut self.gpu.host_buffer(dma.buffer)[dma.host_bytes()];
            bytes[0] ^= u8::from(self.corrupts);
            self.uploaded.extend_from_slice(bytes);
        }
        self.dmas.starting(queue, dma.buffer);
        self.see(Call::Dma(dma.direction, dma.host_bytes().len()), |costs| costs.dma);
        if !self.gpu.copies_block() {
            return self.gpu.dma(queue, dma);
        }
        let start = self.cpu.now();
        while self.gpu.advance(start).is_some_and(|due| due <= start) {}
        let before = self.gpu.blocked();
        let outcome = self.gpu.dma(queue, dma);
        self.cpu.spend(|_| self.gpu.blocked() - before);
        outcome
    }

    fn copies_block(&self) -> bool {
        self.gpu.copies_block()
    }

    fn signal(&mut self, queue: Queue, fence: Fence) -> Result<(), DeviceError> {
        self.dmas.signalled(queue, fence);
        self.see(Call::Signal, |costs| costs.signal).signal(queue, fence)
    }

    fn reached(&mut self, fence: Fence) -> Result<bool, DeviceError> {
        let reached = self.see(Call::Poll, |costs| costs.poll).reached(fence)?;
        match reached {
            true => self.dmas.reached(fence),
            false => self.unreached += 1,
        }
        Ok(reached)
    }

    fn wait(&mut self, queue: Queue, fence: Fence) -> Result<(), DeviceError> {
        self.see(Call::Signal, |costs| costs.signal).wait(queue, fence)
    }

    fn elapsed(&mut self, from: Fence, to: Fence) -> Result<i64, DeviceError> {
        self.see(Call::Poll, |costs| costs.poll).elapsed(from, to)
    }

    fn move_page(&mut self, step: Option<PageMove>) -> Result<(), DeviceError> {
        self.see(Call::Move, |costs| costs.request_move).move_page(step)?;
        let Costs { real_move, spare_move, .. } = self.cpu.costs.get();
        self.cpu.hold_driver_until(self.latest() + step.map_or(spare_move, |_| real_move));
        Ok(())
    }

    fn page_moved(&mut self) -> Result<Option<bool>, DeviceError> {
        self.gpu.page_moved()
    }

    fn drain(&mut self) -> Result<(), DeviceError> {
        self.see(Call::Drain, |_| Duration::ZERO).drain()?;
        self.dmas.drained();
        Ok(())
    }
}
