//! The bus observer: the simulator, with every call on it written down.

use std::collections::HashMap;
use std::time::Duration;

use evenbeat_backend_sim::SimGpu;
use evenbeat_core::device::*;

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
    pub now: Duration,
    pub calls: Vec<(Duration, Call)>,
    /// All bytes that crossed toward the GPU.
    pub uploaded: Vec<u8>,
    /// Flips a bit in each DMA toward the GPU.
    pub corrupts: bool,
    pub refuses_launches: bool,
    /// Polls that found the GPU still at work.
    pub unreached: u64,
    pub monitor: Option<Monitor>,
    /// Changes or drops each of our kernels, as a broken worker would.
    pub flaw: Option<fn(Builtin) -> Option<Builtin>>,
    keys: HashMap<DeviceAddr, Key>,
}

impl Bus {
    pub fn new(gpu: SimGpu) -> Self {
        let (now, calls, uploaded, corrupts, refuses_launches, unreached, monitor, flaw, keys) =
            Default::default();
        Self {
            gpu,
            now,
            calls,
            uploaded,
            corrupts,
            refuses_launches,
            unreached,
            monitor,
            flaw,
            keys,
        }
    }

    fn see(&mut self, call: Call) -> &mut SimGpu {
        self.calls.push((self.now, call));
        &mut self.gpu
    }

    fn watch(&mut self, check: impl FnOnce(&mut Monitor, &mut SimGpu, Duration)) {
        if let Some(monitor) = &mut self.monitor {
            check(monitor, &mut self.gpu, self.now);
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
        self.see(Call::Load(image.len())).load(module, image)
    }

    fn unload(&mut self, module: ModuleId) -> Result<(), DeviceError> {
        self.see(Call::Unload).unload(module)
    }

    fn launch(&mut self, queue: Queue, launch: &Launch) -> Result<(), DeviceError> {
        // A launch that the driver refuses never reaches the bus.
        if self.refuses_launches {
            return Err(DeviceError::Refused("too many resources".into()));
        }
        self.see(Call::Submit).launch(queue, launch)?;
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
        self.see(Call::Submit).builtin(queue, kernel)?;
        self.watch(|monitor, gpu, now| monitor.submitted(gpu, now, queue, Some(kernel)));
        Ok(())
    }

    fn host_buffer(&mut self, buffer: HostBuffer) -> &mut [u8] {
        self.watch(|monitor, gpu, _| monitor.touched(gpu, buffer));
        self.gpu.host_buffer(buffer)
    }

    fn dma(&mut self, queue: Queue, dma: Dma) -> Result<(), DeviceError> {
        if dma.direction == Direction::Up {
            let bytes = &mut self.gpu.host_buffer(dma.buffer)[..dma.len];
            bytes[0] ^= u8::from(self.corrupts);
            self.uploaded.extend_from_slice(bytes);
        }
        self.see(Call::Dma(dma.direction, dma.len)).dma(queue, dma)?;
        self.watch(|monitor, gpu, _| monitor.dma_started(gpu, queue, dma.buffer));
        Ok(())
    }

    fn signal(&mut self, queue: Queue, fence: Fence) -> Result<(), DeviceError> {
        self.see(Call::Signal).signal(queue, fence)
    }

    fn reached(&mut self, fence: Fence) -> Result<bool, DeviceError> {
        self.see(Call::Poll).reached(fence).inspect(|reached| self.unreached += u64::from(!reached))
    }

    fn move_page(&mut self, step: Option<PageMove>) -> Result<(), DeviceError> {
        self.see(Call::Move).move_page(step)
    }

    fn page_moved(&mut self) -> Result<Option<bool>, DeviceError> {
        self.gpu.page_moved()
    }

    fn drain(&mut self) -> Result<(), DeviceError> {
        self.see(Call::Drain).drain()
    }
}
