//! Pages of one GPU's arena that are mapped at the addresses of a process's host memory or at those
//! that it has reserved, or that have been [quarantined](super::quarantine).

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::processes::{ProcessId, Processes};
use super::queues::Queues;
use crate::arena::Arena;
use crate::device::{DeviceAddr, Extent, PageMove};
use crate::failure::{Failure, Violation, ensure};
use crate::message::Instruction;
use crate::program::{Mapping, Notice, Question, VIRTUAL_ADDRESSES};

/// Owns a page in the arena while it is away. No process has this number.
pub(super) const CLIENT: ProcessId = ProcessId(0);

pub(super) struct Pages {
    /// Zero if the GPU cannot move any.
    page_bytes: u64,
    /// By where they are mapped.
    away: BTreeMap<DeviceAddr, Page>,
    /// What follows as the server reports each move.
    pending: VecDeque<Pending>,
    /// Whether a move out has failed since the last answer.
    has_failed: bool,
    /// The processes with a page that could not be quarantined.
    unprotected: BTreeSet<ProcessId>,
    /// Pages that are still in the arena, and that only one process's reserved addresses may get.
    set_aside: BTreeMap<ProcessId, Vec<DeviceAddr>>,
}

struct Page {
    home: DeviceAddr,
    owner: ProcessId,
    /// The owner's mappings that lie in it. One that is quarantined has none.
    users: u32,
    /// Whether it is behind reserved addresses, and its contents went with a worker.
    is_lost: bool,
}

enum Pending {
    Leaves,
    Quarantines(ProcessId),
    /// The arena then has this page again.
    Returns(DeviceAddr),
    /// No move: all those of a request are over.
    Answer(ProcessId, Question),
}

impl Pages {
    pub(super) fn new(page_bytes: u64) -> Self {
        Self {
            page_bytes,
            away: BTreeMap::new(),
            pending: VecDeque::new(),
            has_failed: false,
            unprotected: BTreeSet::new(),
            set_aside: BTreeMap::new(),
        }
    }

    /// Sends pages to where a range has none, or says why not and changes nothing.
    pub(super) fn map(
        &mut self,
        owner: ProcessId,
        extent: Extent,
        arena: &mut Arena<ProcessId>,
        queues: &mut Queues,
    ) -> Result<(), Mapping> {
        let starts = self.starts(extent).ok_or(Mapping::NoRoom)?;
        let first = starts.clone().next().unwrap_or(extent.addr);
        if self
            .away
            .range(first..extent.addr.offset(extent.len))
            .any(|(_, page)| page.owner != owner)
        {
            return Err(Mapping::Taken);
        }
        // The count stops early, since a range may be of any size.
        let missing = starts.clone().filter(|to| !self.away.contains_key(to));
        let mut none = Vec::new();
        let own = self.set_aside.get_mut(&owner).filter(|_| VIRTUAL_ADDRESSES.contains(extent));
        let own = own.unwrap_or(&mut none);
        let most = own.len() + (arena.free_bytes() / self.page_bytes) as usize;
        let missing: Vec<_> = missing.take(most + 1).collect();
        top_up(own, missing.len() as u64, self.page_bytes, arena)?;
        let homes = own.split_off(own.len() - missing.len());
        for step in homes.into_iter().zip(missing).map(|(from, to)| PageMove { from, to }) {
            self.away.insert(step.to, Page { home: step.from, owner, users: 0, is_lost: false });
            self.send(step, Pending::Leaves, queues);
        }
        starts.for_each(|start| _ = self.away.entry(start).and_modify(|page| page.users += 1));
        Ok(())
    }

    /// Keeps so many pages for a process, or says why not and changes nothing.
    pub(super) fn set_aside(
        &mut self,
        owner: ProcessId,
        count: u64,
        arena: &mut Arena<ProcessId>,
    ) -> Result<(), Mapping> {
        let own = self.set_aside.entry(owner).or_default();
        top_up(own, count, self.page_bytes, arena)?;
        own.drain(count as usize..).for_each(|home| _ = arena.free(home, CLIENT));
        Ok(())
    }

    /// Undoes a [`map`](Self::map).
    pub(super) fn unmap(
        &mut self,
        owner: ProcessId,
        extent: Extent,
        queues: &mut Queues,
    ) -> Result<(), Failure> {
        let mut starts = self.starts(extent).into_iter().flatten();
        let was_mapped = starts.all(|start| {
            let page = self.away.get_mut(&start).filter(|page| page.owner == owner);
            let users = page.map(|page| {
                page.users -= 1;
                page.users
            });
            if users == Some(0) {
                self.send_home(start, queues);
            }
            users.is_some()
        });
        ensure(was_mapped, Violation::InvalidUnmap)
    }

    /// Takes a page that is the client's out of every kernel's reach.
    pub(super) fn quarantine(&mut self, owner: ProcessId, step: PageMove, queues: &mut Queues) {
        self.away.insert(step.to, Page { home: step.from, owner, users: 0, is_lost: false });
        self.send(step, Pending::Quarantines(owner), queues);
    }

    pub(super) fn is_quarantining(&self, owner: ProcessId) -> bool {
        self.pending.iter().any(|step| matches!(step, Pending::Quarantines(it) if *it == owner))
    }

    pub(super) fn failed_to_quarantine(&self, owner: ProcessId) -> bool {
        self.unprotected.contains(&owner)
    }

    /// Whether a process still has reserved addresses whose contents went with a worker.
    pub(super) fn has_lost(&self, owner: ProcessId) -> bool {
        self.away.values().any(|page| page.owner == owner && page.is_lost)
    }

    /// Whether a process has any behind its host memory or its reserved addresses.
    pub(super) fn has_mapped(&self, owner: ProcessId) -> bool {
        self.away.values().any(|page| page.owner == owner && page.users > 0)
    }

    /// The processes that wait for an answer.
    pub(super) fn awaiting_answers(&self) -> impl Iterator<Item = ProcessId> {
        self.pending.iter().filter_map(|step| match step {
            Pending::Answer(process, _) => Some(*process),
            _ => None,
        })
    }

    /// For a process that has gone, and has no work left.
    pub(super) fn unmap_all(
        &mut self,
        owner: ProcessId,
        arena: &mut Arena<ProcessId>,
        queues: &mut Queues,
    ) {
        let unused = self.set_aside.remove(&owner).unwrap_or_default();
        unused.into_iter().for_each(|home| _ = arena.free(home, CLIENT));
        self.unprotected.remove(&owner);
        let owned = self.away.iter().filter(|(_, page)| page.owner == owner);
        for start in owned.map(|(&start, _)| start).collect::<Vec<_>>() {
            self.send_home(start, queues);
        }
    }

    /// The worker has gone, and the next starts with every page in the arena.
    pub(super) fn reset(
        &mut self,
        arena: &mut Arena<ProcessId>,
        queues: &mut Queues,
        processes: &mut Processes,
    ) {
        let pending = std::mem::take(&mut self.pending);
        self.unprotected.clear();
        for (&addr, page) in &mut self.away {
            let is_reserved = VIRTUAL_ADDRESSES.contains(Extent { addr, len: 1 });
            page.is_lost |= is_reserved && processes.has_begun(page.owner);
        }
        let leave = |(&to, page): (&DeviceAddr, &Page)| {
            let then =
                if page.users == 0 { Pending::Quarantines(page.owner) } else { Pending::Leaves };
            (PageMove { from: page.home, to }, then)
        };
        for (step, then) in self.away.iter().map(leave).collect::<Vec<_>>() {
            self.send(step, then, queues);
        }
        for step in pending {
            match step {
                Pending::Leaves | Pending::Quarantines(_) => {}
                Pending::Returns(home) => _ = arena.free(home, CLIENT),
                Pending::Answer(..) => self.pending.push_back(step),
            }
        }
        self.give_answers(processes);
    }

    /// Answers a question once the moves so far are over.
    pub(super) fn answer(&mut self, process: ProcessId, question: Question, all: &mut Processes) {
        self.pending.push_back(Pending::Answer(process, question));
        self.give_answers(all);
    }

    pub(super) fn moved(
        &mut self,
        moved: bool,
        arena: &mut Arena<ProcessId>,
        processes: &mut Processes,
    ) -> Result<(), Failure> {
        match self.pending.pop_front() {
            Some(Pending::Leaves) => self.has_failed |= !moved,
            Some(Pending::Quarantines(owner)) => self.unprotected.extend((!moved).then_some(owner)),
            // A page that did not move had never left.
            Some(Pending::Returns(home)) => _ = arena.free(home, CLIENT),
            Some(Pending::Answer(..)) | None => ensure(false, Violation::UnaskedMove)?,
        }
        self.give_answers(processes);
        Ok(())
    }

    /// Whether a range lies wholly in such pages.
    pub(super) fn contain(&self, span: Extent) -> bool {
        self.starts(span).is_some_and(|mut starts| starts.all(|at| self.away.contains_key(&at)))
    }

    /// The starts of the pages that a range touches.
    fn starts(&self, extent: Extent) -> Option<impl Iterator<Item = DeviceAddr> + Clone + use<>> {
        let start = extent.addr.0 - extent.addr.0.checked_rem(self.page_bytes)?;
        let end = extent.addr.0.checked_add(extent.len)?;
        Some((start..end).step_by(self.page_bytes as usize).map(DeviceAddr))
    }

    pub(super) fn send_home(&mut self, from: DeviceAddr, queues: &mut Queues) {
        if let Some(Page { home, .. }) = self.away.remove(&from) {
            self.send(PageMove { from, to: home }, Pending::Returns(home), queues);
        }
    }

    fn send(&mut self, step: PageMove, then: Pending, queues: &mut Queues) {
        queues.instruct(&Instruction::Move(step));
        self.pending.push_back(then);
    }

    fn give_answers(&mut self, processes: &mut Processes) {
        while let Some(&Pending::Answer(process, question)) = self.pending.front() {
            self.pending.pop_front();
            let outcome =
                if std::mem::take(&mut self.has_failed) { Mapping::Failed } else { Mapping::Done };
            processes.tell(process, Notice::Mapped(question, outcome));
        }
    }
}

/// Takes pages from the arena until there are `count` at least, or takes none.
fn top_up(
    pages: &mut Vec<DeviceAddr>,
    count: u64,
    page_bytes: u64,
    arena: &mut Arena<ProcessId>,
) -> Result<(), Mapping> {
    let before = pages.len();
    while (pages.len() as u64) < count {
        let Some(home) = arena.allocate_aligned(page_bytes, page_bytes, CLIENT) else {
            pages.drain(before..).for_each(|home| _ = arena.free(home, CLIENT));
            return Err(Mapping::NoRoom);
        };
        pages.push(home);
    }
    Ok(())
}
