//! The bus observer: a [`Device`] that notes each call on the one within it.

use std::io;
use std::path::Path;
use std::time::Duration;

use crate::trace::Channel;
use evenbeat_core::console::Words;
use evenbeat_core::device::*;
use evenbeat_core::monitor::Sensors;

use super::recorder::{Recorder, now};

/// The leak that the `planted` victim has.
const PLANTED_DELAY: Duration = Duration::from_micros(20);

/// A device whose calls are recorded.
pub struct Tap {
    device: Box<dyn Device>,
    recorder: Recorder,
    planted: bool,
}

/// Takes the time of the planted leak. It spins, since a sleep would add far more than it was asked for.
pub fn plant_delay() {
    let end = now() + PLANTED_DELAY;
    while now() < end {
        std::hint::spin_loop();
    }
}

impl Tap {
    /// Records a device's calls in a new file. With `planted`, it also delays each launch whose
    /// first byte of arguments is not zero: a known leak, which the audit must find.
    pub fn new(device: Box<dyn Device>, path: &Path, planted: bool) -> io::Result<Self> {
        Ok(Self { device, recorder: Recorder::create(path)?, planted })
    }

    fn see<T>(
        &mut self,
        channel: impl FnOnce(&T) -> Channel,
        bytes: usize,
        call: impl FnOnce(&mut dyn Device) -> T,
    ) -> T {
        let start = now();
        let outcome = call(&mut *self.device);
        let took = now() - start;
        self.recorder.handle().note(start, channel(&outcome), bytes, took);
        outcome
    }
}

impl Device for Tap {
    fn info(&self) -> &DeviceInfo {
        self.device.info()
    }

    fn copies_block(&self) -> bool {
        self.device.copies_block()
    }

    fn sensors(&mut self) -> Sensors {
        self.device.sensors()
    }

    fn private_memory(&self) -> DeviceAddr {
        self.device.private_memory()
    }

    fn load(&mut self, module: ModuleId, image: &[u8]) -> Result<ModuleInfo, DeviceError> {
        self.see(|_| Channel::Load, image.len(), |device| device.load(module, image))
    }

    fn console(&mut self) -> Option<&mut dyn Words> {
        self.device.console()
    }

    fn console_addr(&self) -> DeviceAddr {
        self.device.console_addr()
    }

    fn spare_bytes(&mut self) -> Result<u64, DeviceError> {
        self.device.spare_bytes()
    }

    fn unload(&mut self, module: ModuleId) -> Result<(), DeviceError> {
        self.see(|_| Channel::Load, 0, |device| device.unload(module))
    }

    fn launch(&mut self, queue: Queue, launch: &Launch) -> Result<(), DeviceError> {
        if self.planted && launch.args.first().is_some_and(|&secret| secret != 0) {
            plant_delay();
        }
        self.see(|_| Channel::Submit, 0, |device| device.launch(queue, launch))
    }

    fn builtin(&mut self, queue: Queue, kernel: &Builtin) -> Result<(), DeviceError> {
        self.see(|_| Channel::Submit, 0, |device| device.builtin(queue, kernel))
    }

    fn host_buffer(&mut self, buffer: HostBuffer) -> &mut [u8] {
        self.device.host_buffer(buffer)
    }

    fn lend(&mut self, buffer: HostBuffer) -> LentBuffer {
        self.device.lend(buffer)
    }

    fn take_back(&mut self, lent: LentBuffer) -> HostBuffer {
        self.device.take_back(lent)
    }

    fn dma(&mut self, queue: Queue, dma: Dma) -> Result<(), DeviceError> {
        self.see(
            |_| Channel::Dma(dma.direction),
            dma.host_bytes().len(),
            |device| device.dma(queue, dma),
        )
    }

    fn signal(&mut self, queue: Queue, fence: Fence) -> Result<(), DeviceError> {
        self.see(|_| Channel::Signal, 0, |device| device.signal(queue, fence))
    }

    fn reached(&mut self, fence: Fence) -> Result<bool, DeviceError> {
        self.see(|answer| Channel::Poll(*answer == Ok(true)), 0, |device| device.reached(fence))
    }

    fn wait(&mut self, queue: Queue, fence: Fence) -> Result<(), DeviceError> {
        self.see(|_| Channel::Signal, 0, |device| device.wait(queue, fence))
    }

    fn elapsed(&mut self, from: Fence, to: Fence) -> Result<i64, DeviceError> {
        self.see(|_| Channel::Poll(true), 0, |device| device.elapsed(from, to))
    }

    fn move_page(&mut self, step: Option<PageMove>) -> Result<(), DeviceError> {
        self.see(|_| Channel::Move, 0, |device| device.move_page(step))
    }

    fn page_moved(&mut self) -> Result<Option<bool>, DeviceError> {
        self.device.page_moved()
    }

    fn drain(&mut self) -> Result<(), DeviceError> {
        self.see(|_| Channel::Drain, 0, |device| device.drain())
    }

    fn advance(&mut self, now: Duration) -> Option<Duration> {
        self.device.advance(now)
    }
}
