//! Seals stretches of GPU memory and brings them across the bus: data down, or the status block.

use super::conveyor::Conveyor;
use super::layout::{DMA_DOWN, Dock, Layout};
use crate::device::{
    Builtin, Device, DeviceAddr, DeviceError, Direction, Dma, HostBuffer, Key, MAC_BYTES, Queue,
    Region, TagAt,
};
use crate::keys::{Chain, Cipher, nonce};
use crate::params::{Flow, Mode};

pub(super) struct Outflow<C, T> {
    flow: Flow,
    /// The size of a padded record.
    capacity: usize,
    queue: Queue,
    conveyor: Conveyor<Item<T>>,
    chain: Chain<C>,
    key_cell: DeviceAddr,
    cover: DeviceAddr,
    /// Seals so far, those into the spare bay too. It follows from the schedule alone.
    counter: u64,
}

/// What to seal.
#[derive(Clone, Copy)]
pub(super) struct Source<T> {
    pub(super) from: DeviceAddr,
    pub(super) used: u32,
    pub(super) after: TagAt,
    /// Comes back with the record.
    pub(super) note: T,
}

/// A record that has wholly reached the host.
pub(super) struct Landed<T> {
    pub(super) note: T,
    /// `None` in a mode where the GPU does not seal.
    pub(super) counter: Option<u64>,
    /// Its body is this many bytes at the front of the buffer, with room for a MAC.
    pub(super) buffer: HostBuffer,
    pub(super) len: usize,
}

#[derive(Clone, Copy)]
struct Item<T> {
    note: T,
    counter: u64,
    len: usize,
}

impl<C: Cipher, T: Copy> Outflow<C, T> {
    pub(super) fn new(
        flow: Flow,
        capacity: usize,
        queue: Queue,
        dock: &Dock,
        secret: &Key,
    ) -> Self {
        let conveyor = Conveyor::new(dock, flow.mode.is_padded());
        let chain = Chain::new(secret, &flow);
        let Dock { key_cell, cover, .. } = *dock;
        Self { flow, capacity, queue, conveyor, chain, key_cell, cover, counter: 0 }
    }

    pub(super) fn flow(&self) -> &Flow {
        &self.flow
    }

    pub(super) fn has_room(&self) -> bool {
        self.conveyor.has_room()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.conveyor.is_empty()
    }

    /// Nothing, to be sealed as if it were something.
    pub(super) fn cover(&self, layout: &Layout, note: T) -> Source<T> {
        Source { from: self.cover, used: 0, after: layout.no_tag(), note }
    }

    pub(super) fn install_key(&self, device: &mut dyn Device) -> Result<(), DeviceError> {
        device.builtin(
            self.queue,
            &Builtin::InstallKey { cell: self.key_cell, key: self.chain.key().clone() },
        )
    }

    /// Launches the kernel that fills a bay. There must be room for a source.
    pub(super) fn seal(
        &mut self,
        device: &mut dyn Device,
        layout: &Layout,
        source: Option<Source<T>>,
    ) -> Result<(), DeviceError> {
        let len = source
            .filter(|_| !self.flow.mode.is_padded())
            .map_or(self.capacity, |source| source.used as usize);
        let item = source.map(|source| Item { note: source.note, counter: self.counter, len });
        let Some(bay) = self.conveyor.board(item) else { return Ok(()) };
        let (from, used, after) = source.map_or((self.cover, 0, layout.no_tag()), |source| {
            (source.from, source.used, source.after)
        });
        let kernel = if self.flow.mode == Mode::Encrypted {
            if !self.chain.covers(self.counter) {
                self.chain.advance(self.counter).expect("the counter rises by one");
                self.install_key(device)?;
            }
            let cell = self.key_cell;
            let nonce = nonce(self.counter);
            let scratch = layout.scratch(self.queue);
            Builtin::Seal { cell, nonce, scratch, after, from, used, len: len as u32, to: bay.addr }
        } else {
            Builtin::Copy {
                from: Region::linear(from, len as u64),
                to: Region::linear(bay.addr, len as u64),
            }
        };
        self.counter += 1;
        device.builtin(self.queue, &kernel)?;
        device.signal(self.queue, bay.fence)
    }

    /// Starts the DMA of the oldest bay that is full.
    pub(super) fn dma(&mut self, device: &mut dyn Device) -> Result<(), DeviceError> {
        let Some((bay, item)) = self.conveyor.promote(device)? else { return Ok(()) };
        let len = item.map_or(self.capacity, |item| item.len) + MAC_BYTES;
        device.dma(
            DMA_DOWN,
            Dma { direction: Direction::Down, buffer: bay.buffer, addr: bay.addr, len },
        )?;
        device.signal(DMA_DOWN, bay.fence)
    }

    /// The oldest record whose DMA is over, if it is `wanted`. A torn or late one never gets this far.
    pub(super) fn collect(
        &mut self,
        device: &mut dyn Device,
        wanted: bool,
    ) -> Result<Option<Landed<T>>, DeviceError> {
        let Some((bay, Item { note, counter, len })) = self.conveyor.retire(device, wanted)? else {
            return Ok(None);
        };
        let counter = (self.flow.mode == Mode::Encrypted).then_some(counter);
        Ok(Some(Landed { note, counter, buffer: bay.buffer, len: len + MAC_BYTES }))
    }

    /// Takes another host buffer for that of the record just collected.
    pub(super) fn trade(&mut self, empty: HostBuffer) {
        self.conveyor.next_free().into_iter().for_each(|bay| bay.buffer = empty);
    }
}
