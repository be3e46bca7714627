//! Where everything lies in the GPU's private memory, and what the status block holds.

use super::policy::has_copy_thread;
use super::ring_io::CopyBuffers;
use super::rings::data_channels;
use crate::console::{self, WINDOW_WORDS};
use crate::credit::Credit;
use crate::device::{
    DeviceAddr, Direction, Fence, HostBuffer, KEY_CELL_BYTES, MAC_BYTES, Queue, SCRATCH_BYTES,
    Setup, Tag, TagAt,
};
use crate::limits::QUEUES;
use crate::params::{Connection, PeerChannel, SessionParams};
use crate::record::QueueId;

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
/// The status block starts with the console's count of words, and then a window on its ring.
const WINDOW: usize = 2;
const FIRST_QUEUE: usize = WINDOW + WINDOW_WORDS as usize;
const FIRST_TAG: usize = FIRST_QUEUE + QUEUES + 1 + STAMPS;
/// Records that can be between the host and the GPU on one flow, and one spare.
pub(super) const BOUNCE_BUFFERS: usize = 4;

/// Room in GPU memory for one record's plaintext.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Slot {
    pub(super) addr: DeviceAddr,
    /// Which of the status block's tags is its own.
    word: usize,
}

/// A 64-bit word of the status block.
#[derive(Clone, Copy)]
pub(super) enum Word {
    /// The launches of a queue that have finished.
    Progress(QueueId),
    /// Records that the GPU found forged.
    Failures,
    /// The time of an event.
    Stamp(usize),
    /// Says what a slot holds.
    Tag(Slot),
}

/// Room for one record's ciphertext on each side of the bus, and a fence for the latest step on it.
#[derive(Clone, Copy)]
pub(super) struct BounceBuffer {
    pub(super) buffer: HostBuffer,
    pub(super) addr: DeviceAddr,
    pub(super) fence: Fence,
}

/// The memory that one flow has to itself.
pub(super) struct FlowBuffers {
    /// The bytes that one of its records can carry.
    pub(super) capacity: usize,
    pub(super) key_cell: DeviceAddr,
    /// Stands in for a slot when a record is cover.
    pub(super) cover: DeviceAddr,
    pub(super) bounce: [BounceBuffer; BOUNCE_BUFFERS],
    pub(super) for_copy_thread: Option<CopyBuffers>,
}

/// The buffers of one data connection or peer channel.
pub(super) struct ChannelBuffers {
    pub(super) connection: Connection,
    pub(super) peer: Option<PeerChannel>,
    pub(super) up: FlowBuffers,
    pub(super) down: FlowBuffers,
}

/// The buffers of all of a worker's flows.
pub(super) struct Buffers {
    pub(super) status: FlowBuffers,
    pub(super) data: Vec<ChannelBuffers>,
}

/// The memory that a worker's flows share.
#[derive(Clone)]
pub(super) struct Layout {
    /// The console comes first, and the status block begins with its last words.
    console: DeviceAddr,
    base: DeviceAddr,
    pub(super) status_bytes: usize,
    /// Takes the tags and failures that mean nothing.
    pub(super) sink: DeviceAddr,
    scratch: DeviceAddr,
    pub(super) client_slots: SlotArrays,
    /// One for each peer channel.
    pub(super) peer_slots: Vec<SlotArrays>,
}

#[derive(Clone, Copy)]
pub(super) struct SlotArrays {
    pub(super) up: SlotArray,
    pub(super) down: SlotArray,
}

/// Slots of one size that lie end to end.
#[derive(Clone, Copy)]
pub(super) struct SlotArray {
    first: Slot,
    slots: usize,
    pub(super) capacity: u64,
}

/// Hands out private memory, host buffers, fences and words for tags, and adds up what that takes.
#[derive(Default)]
struct Allocator {
    base: DeviceAddr,
    setup: Setup,
    tags: usize,
}

/// What a device must be opened with for a session with these parameters.
pub fn setup(params: &SessionParams) -> Setup {
    if !params.mode.pads_bus() {
        return super::direct::setup(params);
    }
    let mut allocator = Allocator::default();
    allocator.lay_out(params);
    Setup { preloads: true, has_console: true, ..allocator.setup }
}

impl Allocator {
    fn lay_out(&mut self, params: &SessionParams) -> (Layout, Buffers) {
        let schedule = &params.schedule;
        let slots_up = Credit::slots(schedule.up.window).total();
        let slots_down = Credit::slots(schedule.down.window).total();
        let slots_per_peer = params.peer_channel_credit().total();
        let tags =
            slots_up + slots_down + 2 * slots_per_peer * params.peer_channels().count() as u64;
        let status_bytes = ((FIRST_TAG + tags as usize) * size_of::<u64>()).next_multiple_of(16);
        let console = self.private_memory(console::HEAD_BYTES);
        let base = self.private_memory(status_bytes as u64);
        let sink = self.private_memory(16);
        let scratch = self.private_memory(SCRATCH_BYTES * Queue::COUNT as u64);
        let client_slots = SlotArrays {
            up: self.slot_array(slots_up, schedule.up.record),
            down: self.slot_array(slots_down, schedule.down.record),
        };
        let for_peer = |_| SlotArrays {
            up: self.slot_array(slots_per_peer, schedule.peers.record),
            down: self.slot_array(slots_per_peer, schedule.peers.record),
        };
        let peer_slots: Vec<_> = params.peer_channels().map(for_peer).collect();

        // The status block can be larger than a slot, so it serves as its own cover.
        let status = self.flow_buffers(status_bytes, base);
        let for_channel = |connection| {
            let peer = match connection {
                Connection::PeerData(peer) => Some(peer),
                _ => None,
            };
            let SlotArrays { up, down } = peer.map_or(client_slots, |it| peer_slots[it.index()]);
            let up = self.flow_buffers(up.capacity as usize, up.cover());
            let down = self.flow_buffers(down.capacity as usize, down.cover());
            ChannelBuffers { connection, peer, up, down }
        };
        let mut data: Vec<_> = data_channels(params).map(for_channel).collect();
        for ChannelBuffers { connection, up, down, .. } in &mut data {
            for (buffers, way) in [(up, Direction::Up), (down, Direction::Down)] {
                let allocate = || std::array::from_fn(|_| self.host_buffer(buffers.capacity));
                buffers.for_copy_thread =
                    has_copy_thread(params, &params.flow(*connection, way)).then(allocate);
            }
        }
        let layout =
            Layout { console, base, status_bytes, sink, scratch, client_slots, peer_slots };
        (layout, Buffers { status, data })
    }

    fn private_memory(&mut self, bytes: u64) -> DeviceAddr {
        let addr = self.base.offset(self.setup.private_bytes);
        self.setup.private_bytes += bytes.next_multiple_of(256);
        addr
    }

    fn host_buffer(&mut self, capacity: usize) -> HostBuffer {
        self.setup.host_buffers.push(capacity + MAC_BYTES);
        HostBuffer(self.setup.host_buffers.len() as u32 - 1)
    }

    fn slot_array(&mut self, slots: u64, capacity: u32) -> SlotArray {
        let capacity = capacity.into();
        // One more slot serves for cover. It also lets a seal that starts within the last slot read
        // a whole record.
        let first = Slot { addr: self.private_memory(capacity * (slots + 1)), word: self.tags };
        self.tags += slots as usize;
        SlotArray { first, slots: slots as usize, capacity }
    }

    fn flow_buffers(&mut self, capacity: usize, cover: DeviceAddr) -> FlowBuffers {
        let key_cell = self.private_memory(KEY_CELL_BYTES);
        let bounce = std::array::from_fn(|_| {
            self.setup.fences += 1;
            BounceBuffer {
                buffer: self.host_buffer(capacity),
                addr: self.private_memory((capacity + MAC_BYTES) as u64),
                fence: Fence(self.setup.fences - 1),
            }
        });
        FlowBuffers { capacity, key_cell, cover, bounce, for_copy_thread: None }
    }
}

impl SlotArray {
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
    /// Lays out a device with the [`setup`] of these parameters, whose private memory starts at
    /// `base`.
    pub(super) fn new(params: &SessionParams, base: DeviceAddr) -> (Self, Buffers) {
        Allocator { base, ..Allocator::default() }.lay_out(params)
    }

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

    pub(super) fn console_word(&self, index: u64) -> DeviceAddr {
        self.console.offset(index * 8)
    }

    pub(super) fn window(&self) -> DeviceAddr {
        self.base.offset(WINDOW as u64 * 8)
    }

    /// The console's count and the window, in a copy of the status block.
    pub(super) fn read_console<'a>(&self, status: &'a [u8]) -> (u64, &'a [[u8; 8]]) {
        let words = status.as_chunks().0;
        (u64::from_le_bytes(words[0]), &words[WINDOW..FIRST_QUEUE])
    }

    pub(super) fn tag_at(&self, slot: Slot, tag: Tag) -> TagAt {
        TagAt { word: self.word(Word::Tag(slot)), tag }
    }

    /// A tag that can be published to no effect, and that always counts as there for a seal.
    pub(super) fn no_tag(&self) -> TagAt {
        TagAt { word: self.sink.offset(8), tag: Tag(0) }
    }

    /// That of a client's queue goes with it from one driver queue to another, which is safe since its
    /// unfinished launches all lie in one.
    pub(super) fn scratch_of(&self, queue: QueueId) -> DeviceAddr {
        self.scratch(Queue::Program(queue.index() as u8))
    }

    /// That of one of the pipeline's queues.
    pub(super) fn scratch(&self, queue: Queue) -> DeviceAddr {
        self.scratch.offset(queue.index() as u64 * SCRATCH_BYTES)
    }

    fn offset(&self, word: Word) -> usize {
        let index = match word {
            Word::Progress(queue) => FIRST_QUEUE + queue.index(),
            Word::Failures => FIRST_QUEUE + QUEUES,
            Word::Stamp(index) => FIRST_QUEUE + QUEUES + 1 + index,
            Word::Tag(slot) => FIRST_TAG + slot.word,
        };
        index * size_of::<u64>()
    }
}
