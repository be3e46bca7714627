//! The bus observer: the simulator, with every call on it written down.

use std::collections::HashMap;
use std::time::Duration;

use evenbeat_backend_sim::SimGpu;
use evenbeat_core::device::*;

use crate::nonces;

/// All that the observer learns of a call. It does not see inside a submission.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Call {
    Load(usize),
    Submit,
    Dma(Direction, usize),
    Signal,
    Poll,
    Drain,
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
    keys: HashMap<DeviceAddr, Key>,
}

impl Bus {
    pub fn new(gpu: SimGpu) -> Self {
        let (now, calls, uploaded, keys) = Default::default();
        Self { gpu, now, calls, uploaded, corrupts: false, refuses_launches: false, keys }
    }

    fn see(&mut self, call: Call) -> &mut SimGpu {
        self.calls.push((self.now, call));
        &mut self.gpu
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

    fn launch(&mut self, queue: Queue, launch: &Launch) -> Result<(), DeviceError> {
        // A launch that the driver refuses never reaches the bus.
        if self.refuses_launches {
            return Err(DeviceError::Refused("too many resources".into()));
        }
        self.see(Call::Submit).launch(queue, launch)
    }

    fn builtin(&mut self, queue: Queue, kernel: &Builtin) -> Result<(), DeviceError> {
        match kernel {
            Builtin::InstallKey { cell, key } => drop(self.keys.insert(*cell, key.clone())),
            Builtin::Seal { cell, nonce, .. } => nonces::note(&self.keys[cell], *nonce),
            _ => {}
        }
        self.see(Call::Submit).builtin(queue, kernel)
    }

    fn host_buffer(&mut self, buffer: HostBuffer) -> &mut [u8] {
        self.gpu.host_buffer(buffer)
    }

    fn dma(&mut self, queue: Queue, dma: Dma) -> Result<(), DeviceError> {
        if dma.direction == Direction::Up {
            let bytes = &mut self.gpu.host_buffer(dma.buffer)[..dma.len];
            bytes[0] ^= u8::from(self.corrupts);
            self.uploaded.extend_from_slice(bytes);
        }
        self.see(Call::Dma(dma.direction, dma.len)).dma(queue, dma)
    }

    fn signal(&mut self, queue: Queue, fence: Fence) -> Result<(), DeviceError> {
        self.see(Call::Signal).signal(queue, fence)
    }

    fn reached(&mut self, fence: Fence) -> Result<bool, DeviceError> {
        self.see(Call::Poll).reached(fence)
    }

    fn drain(&mut self) -> Result<(), DeviceError> {
        self.see(Call::Drain).drain()
    }
}
