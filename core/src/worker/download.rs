//! The pipeline of one flow down. A kernel seals a stretch of GPU memory, and a DMA brings it to
//! the host. It serves both data and the status block.

use super::bounce::BounceQueue;
use super::layout::{DMA_DOWN, FlowBuffers, Layout};
use super::policy::Policy;
use crate::device::{
    Builtin, Device, DeviceAddr, DeviceError, Direction, Dma, HostBuffer, Key, MAC_BYTES, Queue,
    Region, TagAt,
};
use crate::keys::{Chain, Cipher, nonce};
use crate::params::Flow;

/// Each record has a label of type `T`, which its caller gets back with it.
pub(super) struct Downloader<C, T> {
    /// The size of a padded record.
    capacity: usize,
    policy: Policy,
    /// Where its seals run, and that queue's scratch memory.
    queue: Queue,
    scratch: DeviceAddr,
    bounce: BounceQueue<Download<T>>,
    chain: Chain<C>,
    key_cell: DeviceAddr,
    cover: SealInput<()>,
    /// Seals so far, those into the spare buffer too. So it follows from the schedule alone.
    counter: u64,
}

/// What to seal.
#[derive(Clone, Copy)]
pub(super) struct SealInput<T> {
    pub(super) from: DeviceAddr,
    pub(super) used: u32,
    /// The tag that shows the bytes to be there.
    pub(super) after: TagAt,
    pub(super) label: T,
}

/// A record that has wholly reached the host.
pub(super) struct Downloaded<T> {
    pub(super) label: T,
    /// What it was sealed with. `None` where the bus is not encrypted.
    pub(super) counter: Option<u64>,
    /// The bytes that were sealed, which the MAC follows.
    pub(super) sealed: u32,
    /// What crossed the bus is the first `len` bytes of this buffer.
    pub(super) buffer: HostBuffer,
    pub(super) len: usize,
}

/// A record on its way to the host.
#[derive(Clone, Copy)]
struct Download<T> {
    label: T,
    counter: u64,
    used: u32,
}

impl<C: Cipher, T: Copy> Downloader<C, T> {
    pub(super) fn new(
        flow: &Flow,
        policy: Policy,
        queue: Queue,
        layout: &Layout,
        buffers: &FlowBuffers,
        secret: &Key,
    ) -> Self {
        Self {
            capacity: buffers.capacity,
            policy,
            queue,
            scratch: layout.scratch(queue),
            bounce: BounceQueue::new(buffers),
            chain: Chain::new(secret, flow),
            key_cell: buffers.key_cell,
            cover: SealInput { from: buffers.cover, used: 0, after: layout.no_tag(), label: () },
            counter: 0,
        }
    }

    pub(super) fn has_room(&self) -> bool {
        self.bounce.has_room()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.bounce.is_empty()
    }

    /// An input with no content, which is sealed and passed on like any other.
    pub(super) fn cover(&self, label: T) -> SealInput<T> {
        self.cover.with_label(label)
    }

    pub(super) fn install_key(&self, device: &mut dyn Device) -> Result<(), DeviceError> {
        let key = self.chain.key().clone();
        device.builtin(self.queue, &Builtin::InstallKey { cell: self.key_cell, key })
    }

    /// The first step: launches the kernel that fills a bounce buffer. If there is an input, there
    /// must be room for it.
    pub(super) fn seal(
        &mut self,
        device: &mut dyn Device,
        input: Option<SealInput<T>>,
    ) -> Result<(), DeviceError> {
        let SealInput { from, used, after, .. } = input.map_or(self.cover, |it| it.with_label(()));
        let len = self.capacity;
        let download =
            input.map(|input| Download { label: input.label, counter: self.counter, used });
        let bounce = self.bounce.start_first_step(download);
        let to = bounce.addr;
        let kernel = if self.policy.encrypts_bus {
            if !self.chain.covers(self.counter) {
                self.chain.advance(self.counter).expect("the counter rises by one");
                self.install_key(device)?;
            }
            let cell = self.key_cell;
            let nonce = nonce(self.counter);
            let scratch = self.scratch;
            Builtin::Seal { cell, nonce, scratch, after, from, used, len: len as u32, to }
        } else {
            let len = len as u64;
            Builtin::Copy { from: Region::linear(from, len), to: Region::linear(to, len) }
        };
        self.counter += 1;
        device.builtin(self.queue, &kernel)?;
        device.signal(self.queue, bounce.fence)
    }

    /// The second step: starts the DMA of the oldest record that has been sealed.
    pub(super) fn dma(&mut self, device: &mut dyn Device) -> Result<(), DeviceError> {
        let (bounce, _) = self.bounce.start_second_step(device)?;
        let dma = Dma::new(Direction::Down, bounce.buffer, bounce.addr, self.capacity + MAC_BYTES);
        device.dma(DMA_DOWN, dma)?;
        device.signal(DMA_DOWN, bounce.fence)
    }

    /// Takes out the oldest record, if its DMA is over and it is `wanted`.
    pub(super) fn collect(
        &mut self,
        device: &mut dyn Device,
        wanted: bool,
    ) -> Result<Option<Downloaded<T>>, DeviceError> {
        let finished = self.bounce.finish(device, wanted)?;
        Ok(finished.map(|(bounce, Download { label, counter, used })| Downloaded {
            label,
            counter: self.policy.encrypts_bus.then_some(counter),
            sealed: used,
            buffer: bounce.buffer,
            len: self.capacity + MAC_BYTES,
        }))
    }

    /// From now on uses another host buffer in place of that of the record just collected.
    pub(super) fn replace_buffer(&mut self, empty: HostBuffer) {
        if let Some(bounce) = self.bounce.next_free() {
            bounce.buffer = empty;
        }
    }
}

impl<T> SealInput<T> {
    fn with_label<U>(self, label: U) -> SealInput<U> {
        SealInput { from: self.from, used: self.used, after: self.after, label }
    }
}
