//! Code on its way from the processes to a server, over one GPU's channel of commands.
//!
//! Code that the server has is not sent again, whichever process, GPU or session it came for. What
//! becomes of it there is the business of `modules`.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytes::Bytes;

use super::catalogue::{Catalogue, CodeId, CodeNamer, Program, Stage};
use super::processes::ProcessId;
use super::queues::Queues;
use super::transfers::Tally;
use crate::device::GpuId;
use crate::failure::{Failure, LoadError, Violation};
use crate::limits::MODULE_BYTES;
use crate::message::Instruction;
use crate::store::{Access, Digest, Growth, Kind, Place};

/// Code goes in parts of this size, between commands.
const PART_BYTES: usize = 16 << 10;

pub(super) struct Code {
    gpu: GpuId,
    /// The GPUs of a server share it. They all belong to one client, so its lock is always free.
    catalogue: Arc<Mutex<Catalogue>>,
    /// What each process has sent of its next object, or why that is refused.
    partial: BTreeMap<ProcessId, Result<Partial, LoadError>>,
    /// Those that have no place yet, and their sizes.
    unsent: VecDeque<(ProcessId, CodeId, usize)>,
    /// Those that have. The first is `sent_bytes` along.
    begun: VecDeque<Object>,
    sent_bytes: usize,
    /// Those whose entries have changed.
    changed: BTreeSet<CodeId>,
    /// The entries that the worker has yet to confirm, each with its code unless the server had that.
    unconfirmed: VecDeque<(CodeId, Option<Object>)>,
    /// Bytes of code that wait for a record, that are in records on their way, and that have arrived.
    queued: u64,
    under_way: u64,
    pub(super) arrived: u64,
}

struct Partial {
    bytes: Vec<u8>,
    hash: blake3::Hasher,
}

struct Object {
    id: CodeId,
    at: u64,
    bytes: Bytes,
}

impl Code {
    pub(super) fn new(gpu: GpuId, catalogue: Arc<Mutex<Catalogue>>) -> Self {
        Self {
            gpu,
            catalogue,
            partial: BTreeMap::new(),
            unsent: VecDeque::new(),
            begun: VecDeque::new(),
            sent_bytes: 0,
            changed: BTreeSet::new(),
            unconfirmed: VecDeque::new(),
            queued: 0,
            under_way: 0,
            arrived: 0,
        }
    }

    /// Starts from what the server's store holds.
    pub(super) fn use_store(&mut self, access: Access) {
        *lock(&self.catalogue) = Catalogue::new(Some(access));
    }

    /// Takes a part of the store's table.
    pub(super) fn listed(&mut self, part: &[u8]) -> Result<(), Failure> {
        lock(&self.catalogue).listed(part)
    }

    /// Whether all of that table has come. Until then no code is sent, since it may be there.
    pub(super) fn is_listed(&self) -> bool {
        lock(&self.catalogue).listing.is_whole()
    }

    /// What the server will add to its store.
    pub(super) fn growth(&self) -> Growth {
        lock(&self.catalogue).growth()
    }

    /// Takes the next part of a process's code.
    pub(super) fn append(&mut self, process: ProcessId, part: &[u8]) {
        let mut catalogue = lock(&self.catalogue);
        let state = self.partial.entry(process).or_insert_with(|| {
            Ok(Partial { bytes: Vec::new(), hash: blake3::Hasher::new_keyed(&catalogue.naming.0) })
        });
        let Ok(Partial { bytes, hash }) = state else { return };
        let is_too_large = bytes.len() + part.len() > MODULE_BYTES;
        if is_too_large || !catalogue.reserve(part.len()) {
            catalogue.unreserve(bytes.len());
            *state = Err(if is_too_large { LoadError::TooLarge } else { LoadError::SessionFull });
        } else {
            bytes.extend_from_slice(part);
            hash.update(part);
        }
    }

    /// Names the parts that a process has sent, and sends them on unless the server has them.
    pub(super) fn finish(&mut self, process: ProcessId) -> Result<CodeId, LoadError> {
        let Partial { bytes, hash } = self.partial.remove(&process).ok_or(LoadError::Empty)??;
        let id = CodeId(Digest(hash.finalize().into()));
        let len = bytes.len();
        if len == 0 {
            return Err(LoadError::Empty);
        }
        let mut catalogue = lock(&self.catalogue);
        if let Some(&compressed) = catalogue.compressed.get(&id) {
            catalogue.unreserve(len);
            return Ok(compressed);
        }
        if catalogue.add(id, bytes)? {
            self.unsent.push_back((process, id, len));
        }
        Ok(id)
    }

    pub(super) fn namer(&self) -> CodeNamer {
        CodeNamer(blake3::Hasher::new_keyed(&lock(&self.catalogue).naming.0))
    }

    /// Sends code from a file, for no process, unless the server has it. `expanded` names the form
    /// in which a process will ask for it, if that is another. Says whether there was room.
    pub(super) fn add(&mut self, id: CodeId, bytes: Vec<u8>, expanded: Option<CodeId>) -> bool {
        let len = bytes.len();
        let mut catalogue = lock(&self.catalogue);
        if !(1..=MODULE_BYTES).contains(&len) || !catalogue.reserve(len) {
            return false;
        }
        let Ok(is_new) = catalogue.add(id, bytes) else { return false };
        self.unsent.extend(is_new.then_some((ProcessId::default(), id, len)));
        catalogue.compressed.extend(expanded.map(|expanded| (expanded, id)));
        true
    }

    /// Where the worker will find some code, if it is told to now. Once the server has code, it
    /// keeps it for the whole session.
    pub(super) fn place(&self, id: CodeId) -> Option<Place> {
        lock(&self.catalogue).entry(id, self.gpu).map(|(_, entry)| entry.place)
    }

    /// What the store held at the session's start with a program's tag, oldest first.
    pub(super) fn remembered(&self, program: Program) -> Vec<CodeId> {
        lock(&self.catalogue).stored(Some(program))
    }

    /// Tags code with a program, for later sessions. It keeps its five latest tags.
    pub(super) fn remember(&mut self, id: CodeId, program: Program) {
        if lock(&self.catalogue).remember(id, program) {
            self.changed.insert(id);
        }
    }

    /// Undoes that.
    pub(super) fn forget(&mut self, id: CodeId, program: Program) {
        if lock(&self.catalogue).forget(id, program) {
            self.changed.insert(id);
        }
    }

    /// Drops the code that only this process wants, unless some of it has been sent.
    pub(super) fn abandon(&mut self, process: ProcessId) {
        let mut catalogue = lock(&self.catalogue);
        if let Some(Ok(partial)) = self.partial.remove(&process) {
            catalogue.unreserve(partial.bytes.len());
        }
        self.unsent.retain(|&(owner, id, _)| {
            if owner == process {
                catalogue.withdraw(id);
            }
            owner != process
        });
    }

    /// Sends the next part or entry, if there is one. Says whether it did.
    pub(super) fn dispatch(&mut self, queues: &mut Queues) -> bool {
        if !self.is_listed() {
            return lock(&self.catalogue).listing.ask(Kind::Code, queues);
        }
        while self.begun.is_empty()
            && let Some((_, id, _)) = self.unsent.pop_front()
        {
            let begun = lock(&self.catalogue).begin(id);
            // It may have been tagged before the table showed that it was stored.
            self.changed.extend(begun.is_none().then_some(id));
            self.begun.extend(begun.map(|(place, bytes)| Object { id, at: place.at, bytes }));
        }
        let Some(Object { id, at, bytes }) = self.begun.front() else {
            return self.changed.pop_first().map(|id| self.record(id, None, queues)).is_some();
        };
        let id = *id;
        let part = bytes.slice(self.sent_bytes..bytes.len().min(self.sent_bytes + PART_BYTES));
        let at = at + self.sent_bytes as u64;
        self.sent_bytes += part.len();
        self.queued += part.len() as u64;
        queues.instruct(&Instruction::Code(at, part));
        if self.sent_bytes == bytes.len() {
            self.sent_bytes = 0;
            lock(&self.catalogue).set_stage(id, Stage::SentTo(self.gpu));
            let object = self.begun.pop_front();
            self.record(id, object, queues);
        }
        true
    }

    /// The worker has confirmed the oldest entry, and so all the code before it.
    pub(super) fn recorded(&mut self) -> Result<(), Failure> {
        let (id, object) = self.unconfirmed.pop_front().ok_or(Violation::UnaskedEntry)?;
        if object.is_some() {
            lock(&self.catalogue).set_stage(id, Stage::Held);
        }
        Ok(())
    }

    /// The worker has gone. What it had not confirmed is sent to the next.
    pub(super) fn reset(&mut self) {
        lock(&self.catalogue).listing.reset();
        self.sent_bytes = 0;
        self.queued = 0;
        self.under_way = 0;
        while let Some((id, object)) = self.unconfirmed.pop_back() {
            if let Some(object) = object {
                lock(&self.catalogue).set_stage(id, Stage::Begun);
                self.begun.push_front(object);
            } else {
                self.changed.insert(id);
            }
        }
    }

    /// Notes that a record of so many bytes is being sent, and says how many of them are code. Where
    /// code and commands both wait, the code is taken to go first, which is a few records early at most.
    pub(super) fn fill(&mut self, record_bytes: u64) -> u64 {
        let bytes = self.queued.min(record_bytes);
        self.queued -= bytes;
        self.under_way += bytes;
        bytes
    }

    /// The worker has taken a record with so much code.
    pub(super) fn arrive(&mut self, bytes: u64) {
        self.under_way -= bytes;
        self.arrived += bytes;
    }

    /// The bytes that have arrived, and that are still to come.
    pub(super) fn tally(&self) -> Tally {
        let begun = self.begun.iter().map(|object| object.bytes.len());
        let unsent: usize = begun.chain(self.unsent.iter().map(|&(.., len)| len)).sum();
        let left = self.queued + self.under_way + (unsent - self.sent_bytes) as u64;
        Tally { done: self.arrived, left, ..Tally::default() }
    }

    /// An object that is not yet whole needs no entry now, since one follows its last part.
    fn record(&mut self, id: CodeId, object: Option<Object>, queues: &mut Queues) {
        let Some((slot, entry)) = lock(&self.catalogue).entry(id, self.gpu) else { return };
        self.changed.remove(&id);
        queues.instruct(&Instruction::Record(Kind::Code, slot, entry));
        self.unconfirmed.push_back((id, object));
    }
}

fn lock(catalogue: &Mutex<Catalogue>) -> MutexGuard<'_, Catalogue> {
    catalogue.lock().unwrap_or_else(PoisonError::into_inner)
}
