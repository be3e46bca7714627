//! The code that one server holds or is being sent, by its content.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::listing::Listing;
use crate::device::{GpuId, Key};
use crate::failure::{Failure, LoadError};
use crate::limits::{CODE_BYTES, CODE_OBJECTS};
use crate::store::{Access, Digest, Entry, Growth, Place, Summary};

/// The name of a code object on one server. Equal code has equal names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CodeId(pub(super) Digest);

/// Gives code the name that it has on one server.
#[derive(Clone)]
pub struct CodeNamer(pub(super) blake3::Hasher);

impl CodeNamer {
    /// Takes time in proportion to the code, so hold no lock meanwhile.
    pub fn name(&self, code: &[u8]) -> CodeId {
        CodeId(Digest(self.0.clone().update(code).finalize().into()))
    }
}

/// A tag for the code that one program has used. Two programs seldom share one, and if they do,
/// each is only given some code that it does not need.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Program([u8; 4]);

pub(super) struct Catalogue {
    /// Keys the hash.
    pub(super) naming: Key,
    /// For code that a library expands before it loads it, the compressed code in its file.
    pub(super) compressed: BTreeMap<CodeId, CodeId>,
    pub(super) listing: Listing,
    placed: BTreeMap<CodeId, Placed>,
    waiting: BTreeMap<CodeId, Waiting>,
    /// The bytes of those that wait, and of the parts that have no name yet.
    unplaced_bytes: u64,
    /// Where the next object goes.
    next_slot: u32,
    next_byte: u64,
    /// The store at the session's start.
    stored: Summary,
}

struct Placed {
    slot: u32,
    entry: Entry,
    stage: Stage,
}

/// Code that no GPU's channel has begun to carry.
struct Waiting {
    bytes: Bytes,
    /// How often it has been added, and not withdrawn.
    claims: usize,
    programs: [u8; 20],
}

/// How far a placed object has come.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stage {
    /// Some of it has yet to be sent.
    Begun,
    /// It is all ahead of whatever is sent to this GPU next.
    SentTo(GpuId),
    /// The server has it.
    Held,
}

impl Program {
    /// The tag for any bytes that tell a program from others.
    pub(super) fn named(name: &[u8]) -> Self {
        let [a, b, c, d, ..] = *blake3::hash(name).as_bytes();
        // Zeros stand for no program.
        Self([a | 1, b, c, d])
    }
}

impl Catalogue {
    /// For a server that has this store, or none.
    pub(super) fn new(store: Option<Access>) -> Self {
        let (naming, stored) =
            store.map_or((Key([0; 32]), Summary::default()), |it| (it.naming, it.summary));
        Self {
            naming,
            compressed: BTreeMap::new(),
            listing: Listing::new(stored),
            placed: BTreeMap::new(),
            waiting: BTreeMap::new(),
            unplaced_bytes: 0,
            next_slot: stored.slots,
            next_byte: stored.bytes,
            stored,
        }
    }

    /// Takes a part of the store's table.
    pub(super) fn listed(&mut self, part: &[u8]) -> Result<(), Failure> {
        for (slot, entry) in self.listing.check(part)? {
            self.placed.entry(CodeId(entry.digest)).or_insert(Placed {
                slot,
                entry,
                stage: Stage::Held,
            });
        }
        Ok(())
    }

    /// What the server will add to the store, if all that has a place arrives.
    pub(super) fn growth(&self) -> Growth {
        let Summary { slots, bytes, room, .. } = self.stored;
        let objects = if room > 0 { self.next_slot - slots } else { 0 };
        Growth::of((self.next_byte - bytes).min(room), objects, bytes == 0)
    }

    /// Counts a part of some code against the limit, if that leaves room.
    pub(super) fn reserve(&mut self, bytes: usize) -> bool {
        let has_room = self.unplaced_bytes + bytes as u64 <= CODE_BYTES;
        self.unplaced_bytes += if has_room { bytes as u64 } else { 0 };
        has_room
    }

    pub(super) fn unreserve(&mut self, bytes: usize) {
        self.unplaced_bytes -= bytes as u64;
    }

    /// Takes code whose parts were reserved, and says whether it has yet to be placed.
    pub(super) fn add(&mut self, id: CodeId, bytes: Vec<u8>) -> Result<bool, LoadError> {
        let len = bytes.len();
        let objects = (self.next_slot - self.stored.slots) as usize + self.waiting.len();
        let is_full = objects >= CODE_OBJECTS as usize
            || self.next_byte - self.stored.bytes + self.unplaced_bytes > CODE_BYTES;
        if let Some(waiting) = self.waiting.get_mut(&id) {
            waiting.claims += 1;
            self.unreserve(len);
            Ok(true)
        } else if self.placed.contains_key(&id) {
            self.unreserve(len);
            Ok(false)
        } else if is_full {
            self.unreserve(len);
            Err(LoadError::SessionFull)
        } else {
            let bytes = bytes.into_boxed_slice().into();
            self.waiting.insert(id, Waiting { bytes, claims: 1, programs: [0; 20] });
            Ok(true)
        }
    }

    /// Undoes an [`add`](Self::add), unless the code has been placed since.
    pub(super) fn withdraw(&mut self, id: CodeId) {
        let Some(waiting) = self.waiting.get_mut(&id) else { return };
        waiting.claims -= 1;
        if waiting.claims == 0 {
            self.unplaced_bytes -= waiting.bytes.len() as u64;
            self.waiting.remove(&id);
        }
    }

    /// Gives code its place, unless it has one by now. The caller must send all of it.
    pub(super) fn begin(&mut self, id: CodeId) -> Option<(Place, Bytes)> {
        let Waiting { bytes, programs, .. } = self.waiting.remove(&id)?;
        self.unreserve(bytes.len());
        if self.placed.contains_key(&id) {
            let tags = programs.as_chunks().0.iter().rev().filter(|&&tag| tag != [0; 4]);
            tags.for_each(|&tag| _ = self.remember(id, Program(tag)));
            return None;
        }
        let place = Place { at: self.next_byte, len: bytes.len() as u32 };
        let entry = Entry { digest: id.0, place, extra: programs };
        self.placed.insert(id, Placed { slot: self.next_slot, entry, stage: Stage::Begun });
        self.next_slot += 1;
        self.next_byte = place.end();
        Some((place, bytes))
    }

    pub(super) fn set_stage(&mut self, id: CodeId, stage: Stage) {
        self.placed.entry(id).and_modify(|placed| placed.stage = stage);
    }

    /// An object's slot and entry, if a GPU's worker will find all of it when it is told to now.
    pub(super) fn entry(&self, id: CodeId, gpu: GpuId) -> Option<(u32, Entry)> {
        let &Placed { slot, entry, stage } = self.placed.get(&id)?;
        (stage == Stage::Held || stage == Stage::SentTo(gpu)).then_some((slot, entry))
    }

    /// Tags some code with a program, in place of its oldest tag. Says whether that changed anything.
    /// A tag that it has already does not move, or a later session's loads would show this use.
    pub(super) fn remember(&mut self, id: CodeId, program: Program) -> bool {
        let placed = self.placed.get_mut(&id).map(|placed| &mut placed.entry.extra);
        let waiting = self.waiting.get_mut(&id).map(|waiting| &mut waiting.programs);
        let Some(programs) = placed.or(waiting) else { return false };
        let (programs, _) = programs.as_chunks_mut();
        let is_new = !programs.contains(&program.0);
        if is_new {
            programs.rotate_right(1);
            programs[0] = program.0;
        }
        is_new
    }

    /// Takes a program's tag off some code that has a place. Says whether it had that tag.
    pub(super) fn forget(&mut self, id: CodeId, program: Program) -> bool {
        let Some(placed) = self.placed.get_mut(&id) else { return false };
        let (programs, _) = placed.entry.extra.as_chunks_mut();
        let Some(at) = programs.iter().position(|&it| it == program.0) else { return false };
        programs[at] = [0; 4];
        programs[at..].rotate_left(1);
        true
    }

    /// What the store held at the session's start, oldest first: all of it, or one program's.
    pub(super) fn stored(&self, program: Option<Program>) -> Vec<CodeId> {
        let is_wanted = |placed: &Placed| {
            let (programs, _) = placed.entry.extra.as_chunks();
            placed.slot < self.stored.slots && program.is_none_or(|it| programs.contains(&it.0))
        };
        let mut stored: Vec<_> = self.placed.values().filter(|it| is_wanted(it)).collect();
        stored.sort_by_key(|placed| placed.slot);
        stored.iter().map(|placed| CodeId(placed.entry.digest)).collect()
    }
}
