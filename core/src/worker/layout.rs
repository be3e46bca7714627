//! Where everything lies in the GPU's private memory, and what the status block holds.

use crate::credit::Credit;
use crate::device::{
    DeviceAddr, Direction, Fence, HostBuffer, KEY_CELL_BYTES, MAC_BYTES, Queue, SCRATCH_BYTES, Tag,
    TagAt,
};
use crate::limits::QUEUES;
use crate::record::QueueId;
use crate::terms::{Connection, Terms};

/// Takes the no-ops, so that they never pile up in front of real work.
pub(super) const COVER: Queue = Queue::Pump(0);
pub(super) const STATUS: Queue = Queue::Pump(1);
pub(super) const OPEN: Queue = Queue::Pump(2);
pub(super) const SEAL: Queue = Queue::Pump(3);
/// DMAs have queues of their own, so that each starts on the clock and not when a kernel ends.
pub(super) const DMA_UP: Queue = Queue::Pump(4);
pub(super) const DMA_DOWN: Queue = Queue::Pump(5);

/// Event times that can be on their way at once.
pub(super) const STAMPS: usize = 128;
/// Records that can be between the host and the GPU on one flow, and one spare.
const BAYS: usize = 4;

/// A place for one record's plaintext in a staging ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Slot(pub(super) usize);

/// A 64-bit word of the status block.
#[derive(Clone, Copy)]
pub(super) enum Word {
    /// The launches of a queue that have finished.
    Progress(QueueId),
    /// Records that the GPU found forged.
    Failures,
    Stamp(usize),
    Tag(Direction, Slot),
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
    up: Ring,
    down: Ring,
}

#[derive(Clone, Copy)]
struct Ring {
    addr: DeviceAddr,
    slots: usize,
    capacity: u64,
}

/// Hands out private memory, host buffers and fences. Run once with no device to learn the
/// totals, and again to place things.
pub(super) struct Planner {
    base: DeviceAddr,
    pub(super) private_bytes: u64,
    pub(super) host_buffers: Vec<usize>,
}

/// The docks of a session: that of the status block, and one each way for each data connection.
pub(super) struct Docks {
    pub(super) status: Dock,
    pub(super) data: Vec<(Connection, Dock, Dock)>,
}

impl Planner {
    pub(super) fn plan(terms: &Terms, base: DeviceAddr) -> (Self, Layout, Docks) {
        let mut planner = Self { base, private_bytes: 0, host_buffers: Vec::new() };
        let schedule = &terms.schedule;
        let slots = |direction| Credit::slots(schedule.data(direction).window).total() as usize;
        let words = QUEUES + 1 + STAMPS + slots(Direction::Up) + slots(Direction::Down);
        let status_bytes = (words * size_of::<u64>()).next_multiple_of(16);
        planner.take(status_bytes as u64);
        let sink = planner.take(16);
        let scratch = planner.take(SCRATCH_BYTES * (QUEUES + Queue::PUMPS) as u64);
        let [up, down] = [Direction::Up, Direction::Down].map(|direction| {
            let (slots, capacity) = (slots(direction), schedule.data(direction).record.into());
            // One more slot serves cover. It also lets a seal from mid-slot read a whole record.
            Ring { addr: planner.take(capacity * (slots as u64 + 1)), slots, capacity }
        });
        let status = planner.dock(status_bytes);
        let data = terms.connections().skip(1).map(|connection| {
            (connection, planner.dock(up.capacity as usize), planner.dock(down.capacity as usize))
        });
        let docks = Docks { status, data: data.collect() };
        (planner, Layout { base, status_bytes, sink, scratch, up, down }, docks)
    }

    fn take(&mut self, bytes: u64) -> DeviceAddr {
        let addr = self.base.offset(self.private_bytes);
        self.private_bytes += bytes.next_multiple_of(256);
        addr
    }

    fn dock(&mut self, capacity: usize) -> Dock {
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
        Dock { key_cell, bays }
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

    pub(super) fn tag_at(&self, direction: Direction, slot: Slot, tag: Tag) -> TagAt {
        TagAt { word: self.word(Word::Tag(direction, slot)), tag }
    }

    /// A tag that can be published to no effect, and that always counts as there for a seal.
    pub(super) fn no_tag(&self) -> TagAt {
        TagAt { word: self.sink.offset(8), tag: Tag(0) }
    }

    pub(super) fn scratch(&self, queue: Queue) -> DeviceAddr {
        let index = match queue {
            Queue::Program(index) => u64::from(index),
            Queue::Pump(index) => QUEUES as u64 + u64::from(index),
        };
        self.scratch.offset(index * SCRATCH_BYTES)
    }

    pub(super) fn slots(
        &self,
        direction: Direction,
    ) -> impl DoubleEndedIterator<Item = Slot> + use<> {
        (0..self.ring(direction).slots).map(Slot)
    }

    pub(super) fn slot(&self, direction: Direction, slot: Slot) -> DeviceAddr {
        let ring = self.ring(direction);
        ring.addr.offset(slot.0 as u64 * ring.capacity)
    }

    pub(super) fn cover_slot(&self, direction: Direction) -> DeviceAddr {
        self.slot(direction, Slot(self.ring(direction).slots))
    }

    fn ring(&self, direction: Direction) -> Ring {
        match direction {
            Direction::Up => self.up,
            Direction::Down => self.down,
        }
    }

    fn offset(&self, word: Word) -> usize {
        let tags = QUEUES + 1 + STAMPS;
        let index = match word {
            Word::Progress(queue) => queue.index(),
            Word::Failures => QUEUES,
            Word::Stamp(index) => QUEUES + 1 + index,
            Word::Tag(Direction::Up, slot) => tags + slot.0,
            Word::Tag(Direction::Down, slot) => tags + self.up.slots + slot.0,
        };
        index * size_of::<u64>()
    }
}
