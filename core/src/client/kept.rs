//! The pieces of uploads that one GPU keeps, and the memory that they take from its arena.
//!
//! That memory is only borrowed. When the program needs it, the newest pieces go, and from then on none
//! is added.

use std::collections::BTreeMap;

use super::listing::Listing;
use super::pages::CLIENT;
use super::processes::ProcessId;
use super::queues::Queues;
use crate::arena::Arena;
use crate::device::{DeviceAddr, Extent, MAC_BYTES};
use crate::failure::Failure;
use crate::limits::{KEPT_OBJECTS, QUEUES};
use crate::message::Instruction;
use crate::record::QueueId;
use crate::store::{Access, Area, BLOCK_BYTES, Digest, Entry, Growth, Kind, Place};

pub(super) struct Kept {
    access: Access,
    area: Area,
    pub(super) listing: Listing,
    pieces: BTreeMap<Digest, Piece>,
    /// Where each piece that this session has added ends, in the order of their slots.
    added: Vec<u64>,
    /// The area's blocks that it has from the arena, after the margin. `None` if it has not even that.
    held: Option<u64>,
    /// Those of them that it will go on having.
    usable: Option<u64>,
    may_grow: bool,
    /// Whether a piece has found no room, in the arena or on the disk.
    pub(super) was_full: bool,
    /// The latest command of each queue that reads or writes a piece.
    last_uses: [u64; QUEUES],
}

#[derive(Clone, Copy)]
struct Piece {
    place: Place,
    /// The command that writes it, if it is new in this session.
    written_by: Option<(QueueId, u64)>,
}

/// What is to be done with a piece.
pub(super) enum Found {
    /// It lies here.
    At(DeviceAddr),
    /// It is to be sent here, and then [added](Kept::add).
    RoomAt(DeviceAddr),
    /// It is to be sent as any other upload.
    Nowhere,
}

impl Kept {
    /// Takes the memory of a store that the worker has opened. The arena is still empty.
    pub(super) fn new(access: Access, whole: Extent, arena: &mut Arena<ProcessId>) -> Self {
        let area = Area::of(whole);
        let held = arena.allocate_at(area.margin(), CLIENT).then_some(0);
        let mut kept = Self {
            listing: Listing::new(access.summary),
            access,
            area,
            pieces: BTreeMap::new(),
            added: Vec::new(),
            held,
            usable: held,
            may_grow: true,
            was_full: false,
            last_uses: [0; QUEUES],
        };
        kept.reach(kept.access.summary.bytes, arena);
        kept
    }

    /// Takes a part of the store's table.
    pub(super) fn listed(&mut self, part: &[u8]) -> Result<(), Failure> {
        let full = self.listing.check(part)?;
        let piece = |entry: &Entry| (entry.digest, Piece { place: entry.place, written_by: None });
        self.pieces.extend(full.iter().map(|(_, entry)| piece(entry)));
        Ok(())
    }

    pub(super) fn digest(&self, bytes: &[u8]) -> Digest {
        Digest(blake3::keyed_hash(&self.access.naming.0, bytes).into())
    }

    /// Whether [`find`](Self::find) may be called.
    pub(super) fn is_ready(&self) -> bool {
        self.listing.is_whole()
    }

    /// Looks for a piece on behalf of a queue's next command.
    pub(super) fn find(
        &mut self,
        (digest, len): (Digest, usize),
        (queue, queues): (QueueId, &Queues),
        arena: &mut Arena<ProcessId>,
    ) -> Found {
        // Another use would put off the end of that, and an upload must not wait for it.
        if self.is_shrinking() {
            return Found::Nowhere;
        }
        if let Some(&Piece { place, written_by }) = self.pieces.get(&digest) {
            let is_written = written_by.is_none_or(|(other, command)| {
                other == queue || queues.is_complete(other, command)
            });
            let is_there = is_written && place.len as usize == len && self.covers(place);
            return self.area.address(place).filter(|_| is_there).map_or(Found::Nowhere, Found::At);
        }
        let place = self.next_place(len);
        let has_room = self.may_grow
            && self.added.len() < KEPT_OBJECTS as usize
            && Area::after(place) - self.access.summary.bytes <= self.access.summary.room
            && self.reach(Area::after(place), arena);
        let room = self.area.address(place).filter(|_| has_room);
        self.was_full |= room.is_none() && self.access.summary.is_saved();
        room.map_or(Found::Nowhere, Found::RoomAt)
    }

    /// Adds the piece for which [`find`](Self::find) has just found room, and that a command writes.
    pub(super) fn add(
        &mut self,
        (digest, bytes): (Digest, &[u8]),
        written_by: (QueueId, u64),
        queues: &mut Queues,
    ) {
        let place = self.next_place(bytes.len());
        let slot = self.next_slot();
        let mut entry = Entry { digest, place, ..Entry::default() };
        entry.extra[..MAC_BYTES].copy_from_slice(&self.access.check(slot, bytes));
        queues.instruct(&Instruction::Record(Kind::Uploads, slot, entry));
        self.pieces.insert(digest, Piece { place, written_by: Some(written_by) });
        self.added.push(Area::after(place));
        self.note_use(written_by);
    }

    pub(super) fn note_use(&mut self, (queue, command): (QueueId, u64)) {
        self.last_uses[queue.index()] = command;
    }

    /// The bytes that the program could have if it asked.
    pub(super) fn borrowed_bytes(&self) -> u64 {
        self.held.map_or(0, |blocks| (blocks + 1) * BLOCK_BYTES)
    }

    pub(super) fn is_shrinking(&self) -> bool {
        self.usable != self.held
    }

    /// Starts to give up enough memory for an allocation that has failed, if that can be enough.
    pub(super) fn shrink_for(&mut self, len: u64, arena: &Arena<ProcessId>, queues: &mut Queues) {
        let Some(held) = self.held.filter(|_| !self.is_shrinking()) else { return };
        let lowest = self.area.margin().addr.0 - held * BLOCK_BYTES;
        let blocks = len.saturating_sub(arena.gap_below(DeviceAddr(lowest))).div_ceil(BLOCK_BYTES);
        if blocks == 0 || blocks > held + 1 {
            return;
        }
        self.usable = held.checked_sub(blocks);
        self.may_grow = false;
        let reach = self.usable.unwrap_or(0) * BLOCK_BYTES;
        self.added.truncate(self.added.partition_point(|&end| end <= reach));
        // The worker saves the slots before the first empty one.
        queues.instruct(&Instruction::Record(Kind::Uploads, self.next_slot(), Entry::default()));
    }

    /// Ends that, if no command can still use the memory.
    pub(super) fn settle(&mut self, arena: &mut Arena<ProcessId>, queues: &Queues) {
        let is_over = |queue: QueueId| queues.is_complete(queue, self.last_uses[queue.index()]);
        if self.is_shrinking() && QueueId::all().all(is_over) {
            self.release(self.usable, arena);
        }
    }

    /// Frees all the blocks after some, or with `None` the margin too.
    pub(super) fn release(&mut self, keep: Option<u64>, arena: &mut Arena<ProcessId>) {
        let blocks = (keep.unwrap_or(0)..self.held.unwrap_or(0)).map(|it| self.area.block(it));
        let margin = (keep.is_none() && self.held.is_some()).then(|| self.area.margin());
        blocks.chain([margin]).flatten().for_each(|block| _ = arena.free(block.addr, CLIENT));
        self.held = keep;
        self.usable = keep;
    }

    /// What the worker will add to the store.
    pub(super) fn growth(&self) -> Growth {
        let stored = self.access.summary.bytes;
        let bytes = self.added.last().map_or(0, |end| end - stored);
        Growth::of(bytes, self.added.len() as u32, stored == 0)
    }

    fn next_slot(&self) -> u32 {
        self.access.summary.slots + self.added.len() as u32
    }

    fn next_place(&self, len: usize) -> Place {
        Place { at: *self.added.last().unwrap_or(&self.access.summary.bytes), len: len as u32 }
    }

    fn covers(&self, place: Place) -> bool {
        Area::after(place) <= self.usable.unwrap_or(0) * BLOCK_BYTES
    }

    /// Takes blocks from the arena until they hold so many bytes. Says whether they do.
    fn reach(&mut self, bytes: u64, arena: &mut Arena<ProcessId>) -> bool {
        let Some(held) = &mut self.held else { return false };
        let mut take =
            |number| self.area.block(number).is_some_and(|it| arena.allocate_at(it, CLIENT));
        while *held * BLOCK_BYTES < bytes && take(*held) {
            *held += 1;
        }
        self.usable = Some(*held);
        *held * BLOCK_BYTES >= bytes
    }
}
