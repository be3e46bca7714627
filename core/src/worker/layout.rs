//! Where everything lies in the GPU's private memory, and what the status block holds.

use crate::credit::Credit;
use crate::device::{
    DeviceAddr, Direction, Fence, HostBuffer, KEY_CELL_BYTES, MAC_BYTES, Queue, SCRATCH_BYTES, Tag,
    TagAt,
};
use crate::limits::QUEUES;
use crate::params::{Connection, SessionParams};
use crate::record::QueueId;
use crate::schedule::Lane;

/// Takes the no-ops, so that they never pile up in front of real work.
pub(super) const COVER: Queue = Queue::Pipeline(0);
pub(super) const STATUS: Queue = Queue::Pipeline(1);
pub(super) const OPEN: Queue = Queue::Pipeline(2);
pub(super) const SEAL: Queue = Queue::Pipeline(3);
/// DMAs have queues of their own, so that each starts on the clock and not when a kernel ends.
pub(super) const DMA_UP: Queue = Queue::Pipeline(4);
pub(super) const DMA_DOWN: Queue = Queue::Pipeline(5);

/// Event times that can be on their way at once.
pub(super) const STAMPS: usize = 128;
const FIRST_TAG: usize = QUEUES + 1 + STAMPS;
/// Records that can be between the host and the GPU on one flow, and one spare.
const BAYS: usize = 4;

/// A place for one record's plaintext in a staging ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Slot {
    pub(super) addr: DeviceAddr,
    /// Its place among the tags of the status block.
    word: usize,
}

/// A 64-bit word of the status block.
#[derive(Clone, Copy)]
pub(super) enum Word {
    /// The launches of a queue that have finished.
    Progress(QueueId),
    /// Records that the GPU found forged.
    Failures,
    Stamp(usize),
    Tag(Slot),
}

/// A place for one record's ciphertext on each side of the bus.
#[derive(Clone, Copy)]
pub(super) struct Bay {
    pub(super) buffer: HostBuffer,
    pub(super) addr: DeviceAddr,
    pub(super) fence: Fence,
}

/// What one flow has to itself.
pub(super) struct Dock {
    pub(super) key_cell: DeviceAddr,
    /// Stands in for a slot when a record is cover.
    pub(super) cover: DeviceAddr,
    pub(super) bays: [Bay; BAYS],
}

#[derive(Clone)]
pub(super) struct Layout {
    /// The status block comes first.
    base: DeviceAddr,
    pub(super) status_bytes: usize,
    /// Takes the tags and failures that mean nothing.
    pub(super) sink: DeviceAddr,
    scratch: DeviceAddr,
    /// Up and down: the rings for the client's data, and then those of each peer channel.
    pub(super) rings: Vec<[Ring; 2]>,
}

#[derive(Clone, Copy)]
pub(super) struct Ring {
    first: Slot,
    slots: usize,
    pub(super) capacity: u64,
}

/// Hands out private memory, host buffers and fences. Run once with no device to learn the
/// totals, and again to place things.
pub(super) struct Planner {
    base: DeviceAddr,
    pub(super) private_bytes: u64,
    pub(super) host_buffers: Vec<usize>,
}

/// The docks of a GPU: that of the status block, and one each way for each data connection and peer channel.
pub(super) struct Docks {
    pub(super) status: Dock,
    pub(super) data: Vec<(Connection, Dock, Dock)>,
}

impl Planner {
    pub(super) fn plan(params: &SessionParams, base: DeviceAddr) -> (Self, Layout, Docks) {
        let mut planner = Self { base, private_bytes: 0, host_buffers: Vec::new() };
        let schedule = &params.schedule;
        let data =
            |direction| (Credit::slots(schedule.data(direction).window), schedule.data(direction));
        let peer_channels = params
            .peer_channels()
            .map(|_| [(); 2].map(|()| (params.peer_channel_credit(), schedule.peers)));
        let lanes: Vec<_> = std::iter::once([Direction::Up, Direction::Down].map(data))
            .chain(peer_channels)
            .collect();
        let tags: u64 = lanes.iter().flatten().map(|(credit, _)| credit.total()).sum();
        let status_bytes = ((FIRST_TAG + tags as usize) * size_of::<u64>()).next_multiple_of(16);
        planner.take(status_bytes as u64);
        let sink = planner.take(16);
        let scratch = planner.take(SCRATCH_BYTES * (QUEUES + Queue::PIPELINES) as u64);
        let mut word = 0;
        let mut ring = |(credit, lane): (Credit, Lane)| {
            let slots = credit.total() as usize;
            let capacity = lane.record.into();
            // One more slot serves cover. It also lets a seal from mid-slot read a whole record.
            let first = Slot { addr: planner.take(capacity * (slots as u64 + 1)), word };
            word += slots;
            Ring { first, slots, capacity }
        };
        let rings: Vec<_> = lanes.into_iter().map(|pair| pair.map(&mut ring)).collect();
        // The status block can be larger than a slot, so it stands in for itself.
        let status = planner.dock(status_bytes, base);
        let peer_channels = params.peer_channels().map(Connection::PeerData).zip(&rings[1..]);
        let data = params
            .data_connections()
            .map(|connection| (connection, &rings[0]))
            .chain(peer_channels);
        let data = data.map(|(connection, rings)| {
            let [up, down] = rings.map(|ring| planner.dock(ring.capacity as usize, ring.cover()));
            (connection, up, down)
        });
        let docks = Docks { status, data: data.collect() };
        (planner, Layout { base, status_bytes, sink, scratch, rings }, docks)
    }

    fn take(&mut self, bytes: u64) -> DeviceAddr {
        let addr = self.base.offset(self.private_bytes);
        self.private_bytes += bytes.next_multiple_of(256);
        addr
    }

    fn dock(&mut self, capacity: usize, cover: DeviceAddr) -> Dock {
        let key_cell = self.take(KEY_CELL_BYTES);
        let bays = std::array::from_fn(|_| {
            let index = self.host_buffers.len() as u32;
            self.host_buffers.push(capacity + MAC_BYTES);
            Bay {
                buffer: HostBuffer(index),
                addr: self.take((capacity + MAC_BYTES) as u64),
                fence: Fence(index),
            }
        });
        Dock { key_cell, cover, bays }
    }
}

impl Ring {
    pub(super) fn slots(self) -> impl DoubleEndedIterator<Item = Slot> {
        (0..self.slots).map(move |index| self.slot(index))
    }

    fn slot(self, index: usize) -> Slot {
        Slot {
            addr: self.first.addr.offset(index as u64 * self.capacity),
            word: self.first.word + index,
        }
    }

    fn cover(self) -> DeviceAddr {
        self.slot(self.slots).addr
    }
}

impl Layout {
    pub(super) fn status(&self) -> DeviceAddr {
        self.base
    }

    pub(super) fn word(&self, word: Word) -> DeviceAddr {
        self.base.offset(self.offset(word) as u64)
    }

    /// A word of a copy of the status block.
    pub(super) fn read(&self, status: &[u8], word: Word) -> u64 {
        u64::from_le_bytes(
            *status[self.offset(word)..].first_chunk().expect("the block holds every word"),
        )
    }

    pub(super) fn tag_at(&self, slot: Slot, tag: Tag) -> TagAt {
        TagAt { word: self.word(Word::Tag(slot)), tag }
    }

    /// A tag that can be published to no effect, and that always counts as there for a seal.
    pub(super) fn no_tag(&self) -> TagAt {
        TagAt { word: self.sink.offset(8), tag: Tag(0) }
    }

    pub(super) fn scratch(&self, queue: Queue) -> DeviceAddr {
        let index = match queue {
            Queue::Program(index) => u64::from(index),
            Queue::Pipeline(index) => QUEUES as u64 + u64::from(index),
        };
        self.scratch.offset(index * SCRATCH_BYTES)
    }

    fn offset(&self, word: Word) -> usize {
        let index = match word {
            Word::Progress(queue) => queue.index(),
            Word::Failures => QUEUES,
            Word::Stamp(index) => QUEUES + 1 + index,
            Word::Tag(slot) => FIRST_TAG + slot.word,
        };
        index * size_of::<u64>()
    }
}
