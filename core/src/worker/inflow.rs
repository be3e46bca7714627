//! Takes one connection's data up, from the wire's process or another GPU, across the bus, into slots.

use super::conveyor::Conveyor;
use super::layout::{DMA_UP, Dock, Layout, OPEN, Slot, Word};

use super::{Body, Port, Stop};
use crate::device::{
    Builtin, Device, DeviceAddr, DeviceError, Direction, Dma, Key, MAC_BYTES, Region, Tag,
};
use crate::failure::Failure;
use crate::keys::{Chain, Cipher, nonce};
use crate::params::Flow;
use crate::record::Header;

pub(super) struct Inflow<C> {
    flow: Flow,
    conveyor: Conveyor<Item>,
    chain: Chain<C>,
    key_cell: DeviceAddr,
    cover: DeviceAddr,
    key: KeyState,
    /// Crosses the bus when no record has come, so that the tick takes the same work.
    filler: Vec<u8>,
    /// Records with content.
    taken: u64,
}

#[derive(Clone, Copy, Default)]
struct Item {
    /// `None` for the filler, which no key opens.
    counter: Option<u64>,
    slot: Option<(Slot, Tag)>,
    len: usize,
}

/// The time at which a new epoch's first record reaches the bus depends on the backlog, and so on
/// the program. Its key therefore goes in a batch, in place of a no-op.
#[derive(PartialEq)]
enum KeyState {
    Installed,
    Wanted,
    InBatch,
}

impl<C: Cipher> Inflow<C> {
    pub(super) fn new(flow: Flow, dock: &Dock, secret: &Key) -> Self {
        let mut filler = vec![0; flow.capacity + MAC_BYTES];
        Chain::<C>::new(&C::derive(secret, b"filler"), &flow).seal(0, &[], &mut filler);
        Self {
            conveyor: Conveyor::new(dock, flow.mode.is_padded()),
            chain: Chain::new(secret, &flow),
            key_cell: dock.key_cell,
            cover: dock.cover,
            key: KeyState::Installed,
            filler,
            taken: 0,
            flow,
        }
    }

    pub(super) fn flow(&self) -> &Flow {
        &self.flow
    }

    pub(super) fn taken(&self) -> u64 {
        self.taken
    }

    pub(super) fn install_key(&self) -> Builtin {
        Builtin::InstallKey { cell: self.key_cell, key: self.chain.key().clone() }
    }

    /// Called as each batch is planned, when the one before has been submitted. Returns a launch
    /// for the [`OPEN`] queue, if one is needed and `may` allows.
    pub(super) fn key_for_batch(&mut self, may: bool) -> Option<Builtin> {
        match self.key {
            KeyState::Wanted if may => self.key = KeyState::InBatch,
            KeyState::InBatch => self.key = KeyState::Installed,
            KeyState::Wanted | KeyState::Installed => {}
        }
        (self.key == KeyState::InBatch).then(|| self.install_key())
    }

    /// Starts the DMA of the next record. `admit` finds a slot and a tag for it. Without that,
    /// the session has failed, and only the filler crosses.
    pub(super) fn dma(
        &mut self,
        device: &mut dyn Device,
        port: &mut dyn Port,
        admit: Option<impl FnOnce(&Header) -> Result<(Slot, Tag), Failure>>,
    ) -> Result<(), Stop> {
        self.conveyor.retire(device, true)?;
        let connection = self.flow.connection;
        let whole = self.filler.len();
        let mut item = Item { len: whole, ..Item::default() };
        let mut taken = false;
        if let Some((record, admit)) =
            port.peek(connection).zip(admit).filter(|_| self.conveyor.has_room())
        {
            let header = Header::read(record, self.flow.capacity)?;
            if self.has_key(header.gpu_counter)? {
                let padded = self.flow.mode.is_padded();
                let len = if padded { whole } else { header.used as usize + MAC_BYTES };
                let slot = (!header.is_cover()).then(|| admit(&header)).transpose()?;
                (item, taken) = (Item { counter: header.gpu_counter, slot, len }, true);
            }
        }
        let boards =
            item.slot.is_some() || (self.flow.mode.is_padded() && self.conveyor.is_empty());
        if let Some(bay) = self.conveyor.next_free().filter(|_| boards) {
            let body = if taken { Body::Oldest(item.len) } else { Body::Filler(&self.filler) };
            let full = port.stage_up(connection, device, bay.buffer, body);
            bay.buffer =
                full.ok_or_else(|| Failure::Protocol("a record that is cut short".into()))?;
        }
        if let Some(bay) = self.conveyor.board(boards.then_some(item)) {
            device.dma(
                DMA_UP,
                Dma { direction: Direction::Up, buffer: bay.buffer, addr: bay.addr, len: item.len },
            )?;
            device.signal(DMA_UP, bay.fence)?;
        }
        if taken {
            port.pop(connection);
            self.taken += u64::from(item.slot.is_some());
        }
        Ok(())
    }

    /// Launches the kernel that puts the oldest record in its slot and tags it.
    pub(super) fn stage(
        &mut self,
        device: &mut dyn Device,
        layout: &Layout,
    ) -> Result<(), DeviceError> {
        let Some((bay, item)) = self.conveyor.promote(device)? else { return Ok(()) };
        let Item { counter, slot, len } =
            item.unwrap_or(Item { len: self.filler.len(), ..Item::default() });
        let (to, tag) = match slot {
            Some((slot, tag)) => (slot.addr, layout.tag_at(slot, tag)),
            None => (self.cover, layout.no_tag()),
        };
        let len = (len - MAC_BYTES) as u32;
        let scratch = layout.scratch(OPEN);
        let kernel = if self.flow.reaches_gpu() {
            let failures = counter.map_or(layout.sink, |_| layout.word(Word::Failures));
            let nonce = nonce(counter.unwrap_or(0));
            Builtin::Open {
                cell: self.key_cell,
                nonce,
                scratch,
                from: bay.addr,
                len,
                to,
                tag,
                failures,
            }
        } else {
            let len = len.into();
            Builtin::CopyOut {
                from: Region::linear(bay.addr, len),
                start: 0,
                len,
                to,
                tag,
                scratch,
            }
        };
        device.builtin(OPEN, &kernel)?;
        device.signal(OPEN, bay.fence)
    }

    /// Whether the GPU will hold the key for a counter by the time that it opens the record.
    fn has_key(&mut self, counter: Option<u64>) -> Result<bool, Stop> {
        let Some(counter) = counter else { return Ok(true) };
        let old_key_needed = self.conveyor.in_first_step().any(|item| item.counter.is_some());
        if !self.chain.covers(counter) && self.key == KeyState::Installed && !old_key_needed {
            self.chain.advance(counter)?;
            self.key = KeyState::Wanted;
        }
        Ok(self.chain.covers(counter) && self.key == KeyState::Installed)
    }
}
