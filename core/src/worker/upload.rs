//! The pipeline of one flow up. A DMA brings each record to the GPU, and a kernel opens it into a
//! slot.

use super::bounce::BounceQueue;
use super::error::TaskError;
use super::filler::Filler;
use super::layout::{DMA_UP, FlowBuffers, Layout, OPEN, Slot, Word};
use super::policy::{Policy, renews_filler};
use super::ring_io::RingReader;
use super::rings::Rings;
use crate::device::{
    Builtin, Device, DeviceAddr, DeviceError, Direction, Dma, Key, MAC_BYTES, Region, Tag,
};
use crate::failure::Failure;
use crate::keys::{Chain, Cipher, nonce};
use crate::params::{Connection, Flow, SessionParams};
use crate::record::Header;

pub(super) struct Uploader<C> {
    capacity: usize,
    policy: Policy,
    reader: RingReader,
    bounce: BounceQueue<Upload>,
    layout: Layout,
    chain: Chain<C>,
    key_cell: DeviceAddr,
    key: KeyState,
    /// Where cover is opened to.
    cover: DeviceAddr,
    filler: Filler<C>,
    renews_filler: bool,
    /// Whether its records come from another GPU. All their bytes then cross this bus as they
    /// crossed that GPU's, or an observer of both would see where the ciphertext ends.
    is_from_peer: bool,
    /// Records with content so far.
    taken: u64,
}

/// A record on its way to a slot.
#[derive(Clone, Copy)]
struct Upload {
    /// What it was sealed with. `None` for filler, and where the bus is not encrypted.
    counter: Option<u64>,
    /// `None` for cover and filler.
    slot: Option<(Slot, Tag)>,
    /// The bytes that its MAC covers.
    sealed: u32,
    /// The bytes of its body that come from the ring.
    copied: usize,
    /// Its size on the bus, with the MAC.
    len: usize,
}

/// Whether the GPU has the key that `chain` has reached.
///
/// When a new key is first needed depends on the backlog, and so on the program. The kernel that
/// installs it therefore cannot be a call of its own, and goes in a batch in place of a no-op.
#[derive(PartialEq)]
enum KeyState {
    Installed,
    Wanted,
    InBatch,
}

impl<C: Cipher> Uploader<C> {
    pub(super) fn new(
        params: &SessionParams,
        flow: Flow,
        reader: RingReader,
        layout: &Layout,
        buffers: &FlowBuffers,
        secret: &Key,
    ) -> Self {
        let policy = Policy::new(params);
        Self {
            capacity: flow.capacity,
            policy,
            reader,
            bounce: BounceQueue::new(buffers),
            layout: layout.clone(),
            chain: Chain::new(secret, &flow),
            key_cell: buffers.key_cell,
            key: KeyState::Installed,
            cover: buffers.cover,
            filler: Filler::new(&flow, secret),
            renews_filler: renews_filler(params, &flow),
            is_from_peer: matches!(flow.connection, Connection::PeerData(_)),
            taken: 0,
        }
    }

    pub(super) fn taken(&self) -> u64 {
        self.taken
    }

    pub(super) fn install_key(&self) -> Builtin {
        Builtin::InstallKey { cell: self.key_cell, key: self.chain.key().clone() }
    }

    /// Called as each batch is planned, when the one before has been submitted. Returns the kernel
    /// that installs a new key, if one is needed and the batch has room.
    pub(super) fn key_for_batch(&mut self, has_room: bool) -> Option<Builtin> {
        match self.key {
            KeyState::Wanted if has_room => self.key = KeyState::InBatch,
            KeyState::InBatch => self.key = KeyState::Installed,
            KeyState::Wanted | KeyState::Installed => {}
        }
        (self.key == KeyState::InBatch).then(|| self.install_key())
    }

    /// The first step: starts the DMA of the next record, for which `admit` finds a slot and a tag.
    /// It is `None` once the session has failed, and then only filler crosses.
    pub(super) fn dma(
        &mut self,
        device: &mut dyn Device,
        rings: &mut dyn Rings,
        admit: Option<impl FnOnce(&Header) -> Result<(Slot, Tag), Failure>>,
    ) -> Result<(), TaskError> {
        self.bounce.finish(device, true)?;
        let record = self.next_record(rings, admit)?;
        let upload = record.unwrap_or(self.filler_upload());
        let has_content = upload.slot.is_some();
        let enters = has_content || self.bounce.is_empty();
        if let Some(bounce) = self.bounce.next_free().filter(|_| enters) {
            let filler = &self.filler.bytes()[..upload.len];
            let empty = bounce.buffer;
            match record {
                Some(Upload { copied, .. }) => {
                    bounce.buffer = self.reader.take_body(device, rings, empty, copied, filler)?;
                }
                None => self.reader.fill(device, empty, filler),
            }
        }
        let bounce = self.bounce.start_first_step(enters.then_some(upload));
        device.dma(DMA_UP, Dma::new(Direction::Up, bounce.buffer, bounce.addr, upload.len))?;
        device.signal(DMA_UP, bounce.fence)?;
        if record.is_some() {
            self.reader.pop(rings);
            self.taken += u64::from(has_content);
        }
        if self.renews_filler {
            self.filler.renew();
        }
        Ok(())
    }

    /// The second step: launches the kernel that puts the oldest record in its slot and tags it.
    pub(super) fn open(&mut self, device: &mut dyn Device) -> Result<(), DeviceError> {
        let (bounce, upload) = self.bounce.start_second_step(device)?;
        let Upload { counter, slot, sealed: used, len, .. } =
            upload.unwrap_or(self.filler_upload());
        let layout = &self.layout;
        let (to, tag) = match slot {
            Some((slot, tag)) => (slot.addr, layout.tag_at(slot, tag)),
            None => (self.cover, layout.no_tag()),
        };
        let len = (len - MAC_BYTES) as u32;
        let scratch = layout.scratch(OPEN);
        let kernel = if self.policy.encrypts_bus {
            // Filler never opens, so its failure is counted where nobody looks.
            let failures = counter.map_or(layout.sink, |_| layout.word(Word::Failures));
            let nonce = nonce(counter.unwrap_or(0));
            let cell = self.key_cell;
            let from = bounce.addr;
            Builtin::Open { cell, nonce, scratch, from, used, len, to, tag, failures }
        } else {
            let len = len.into();
            let from = Region::linear(bounce.addr, len);
            Builtin::CopyOut { from, start: 0, len, to, tag, scratch }
        };
        device.builtin(OPEN, &kernel)?;
        device.signal(OPEN, bounce.fence)
    }

    /// The oldest record in the ring, if there is a bounce buffer and a key for it.
    fn next_record(
        &mut self,
        rings: &mut dyn Rings,
        admit: Option<impl FnOnce(&Header) -> Result<(Slot, Tag), Failure>>,
    ) -> Result<Option<Upload>, Failure> {
        let waiting = self.reader.peek(rings).zip(admit);
        let Some((head, admit)) = waiting.filter(|_| self.bounce.has_room()) else {
            return Ok(None);
        };
        let header = Header::read(&head, self.capacity)?;
        if !self.has_key(header.gpu_counter)? {
            return Ok(None);
        }
        let len = self.capacity + MAC_BYTES;
        let copied = match header.gpu_counter {
            _ if self.is_from_peer => len,
            Some(_) => len.min(header.sealed as usize + MAC_BYTES),
            None => header.used as usize,
        };
        Ok(Some(Upload {
            counter: header.gpu_counter,
            slot: (!header.is_cover()).then(|| admit(&header)).transpose()?,
            sealed: header.sealed,
            copied,
            len,
        }))
    }

    fn filler_upload(&self) -> Upload {
        Upload { counter: None, slot: None, sealed: 0, copied: 0, len: self.capacity + MAC_BYTES }
    }

    /// Whether the GPU will hold the key for a counter by the time that it opens the record. If
    /// not, this asks for that key as soon as no record needs the old one.
    fn has_key(&mut self, counter: Option<u64>) -> Result<bool, Failure> {
        let Some(counter) = counter else { return Ok(true) };
        let old_key_needed = self.bounce.in_first_step().any(|upload| upload.counter.is_some());
        if !self.chain.covers(counter) && self.key == KeyState::Installed && !old_key_needed {
            self.chain.advance(counter)?;
            self.key = KeyState::Wanted;
        }
        Ok(self.chain.covers(counter) && self.key == KeyState::Installed)
    }
}
