//! Pages of one GPU's arena that are mapped at the addresses of a process's host memory, or that
//! have been [withdrawn](super::withdrawals).

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::processes::{ProcessId, Processes};
use super::queues::Queues;
use crate::arena::Arena;
use crate::device::{DeviceAddr, Extent, PageMove};
use crate::failure::{Failure, Violation, ensure};
use crate::message::Instruction;
use crate::program::{Mapping, Notice, Question};

/// Owns a page in the arena while it is away. No process has this number.
pub(super) const CLIENT: ProcessId = ProcessId(0);

pub(super) struct Pages {
    /// Zero if the GPU cannot move any.
    page_bytes: u64,
    /// By where they are mapped.
    away: BTreeMap<DeviceAddr, Page>,
    /// What follows as the server reports each move.
    steps: VecDeque<Step>,
    /// Whether a move out has failed since the last answer.
    has_failed: bool,
    /// The processes with a page that could not be withdrawn.
    unprotected: BTreeSet<ProcessId>,
}

struct Page {
    home: DeviceAddr,
    owner: ProcessId,
    /// The owner's mappings that lie in it. One that is withdrawn has none.
    users: u32,
}

enum Step {
    Leaves,
    Withdraws(ProcessId),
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
            steps: VecDeque::new(),
            has_failed: false,
            unprotected: BTreeSet::new(),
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
        let places = self.places(extent).ok_or(Mapping::NoRoom)?;
        let first = places.clone().next().unwrap_or(extent.addr);
        if self
            .away
            .range(first..extent.addr.offset(extent.len))
            .any(|(_, page)| page.owner != owner)
        {
            return Err(Mapping::Taken);
        }
        let mut moves = Vec::new();
        let has_room = places.clone().filter(|to| !self.away.contains_key(to)).all(|to| {
            let from = arena.allocate_aligned(self.page_bytes, self.page_bytes, CLIENT);
            from.inspect(|&from| moves.push(PageMove { from, to })).is_some()
        });
        if !has_room {
            moves.iter().for_each(|step| _ = arena.free(step.from, CLIENT));
            return Err(Mapping::NoRoom);
        }
        for step in moves {
            self.away.insert(step.to, Page { home: step.from, owner, users: 0 });
            self.send(step, Step::Leaves, queues);
        }
        places.for_each(|place| _ = self.away.entry(place).and_modify(|page| page.users += 1));
        Ok(())
    }

    /// Undoes a [`map`](Self::map).
    pub(super) fn unmap(
        &mut self,
        owner: ProcessId,
        extent: Extent,
        queues: &mut Queues,
    ) -> Result<(), Failure> {
        let mut places = self.places(extent).into_iter().flatten();
        let was_mapped = places.all(|place| {
            let page = self.away.get_mut(&place).filter(|page| page.owner == owner);
            let users = page.map(|page| {
                page.users -= 1;
                page.users
            });
            if users == Some(0) {
                self.send_home(place, queues);
            }
            users.is_some()
        });
        ensure(was_mapped, Violation::InvalidUnmap)
    }

    /// Takes a page that is the client's out of every kernel's reach.
    pub(super) fn withdraw(&mut self, owner: ProcessId, step: PageMove, queues: &mut Queues) {
        self.away.insert(step.to, Page { home: step.from, owner, users: 0 });
        self.send(step, Step::Withdraws(owner), queues);
    }

    pub(super) fn is_withdrawing(&self, owner: ProcessId) -> bool {
        self.steps.iter().any(|step| matches!(step, Step::Withdraws(it) if *it == owner))
    }

    pub(super) fn failed_to_withdraw(&self, owner: ProcessId) -> bool {
        self.unprotected.contains(&owner)
    }

    /// Whether a process has any behind its host memory.
    pub(super) fn has_mapped(&self, owner: ProcessId) -> bool {
        self.away.values().any(|page| page.owner == owner && page.users > 0)
    }

    /// The processes that wait for an answer.
    pub(super) fn askers(&self) -> impl Iterator<Item = ProcessId> {
        self.steps.iter().filter_map(|step| match step {
            Step::Answer(process, _) => Some(*process),
            _ => None,
        })
    }

    /// For a process that has gone, and has no work left.
    pub(super) fn unmap_all(&mut self, owner: ProcessId, queues: &mut Queues) {
        self.unprotected.remove(&owner);
        let owned = self.away.iter().filter(|(_, page)| page.owner == owner);
        for place in owned.map(|(&place, _)| place).collect::<Vec<_>>() {
            self.send_home(place, queues);
        }
    }

    /// The worker has gone, and the next starts with every page in the arena.
    pub(super) fn reset(
        &mut self,
        arena: &mut Arena<ProcessId>,
        queues: &mut Queues,
        processes: &mut Processes,
    ) {
        let steps = std::mem::take(&mut self.steps);
        self.unprotected.clear();
        let leave = |(&to, page): (&DeviceAddr, &Page)| {
            let then = if page.users == 0 { Step::Withdraws(page.owner) } else { Step::Leaves };
            (PageMove { from: page.home, to }, then)
        };
        for (step, then) in self.away.iter().map(leave).collect::<Vec<_>>() {
            self.send(step, then, queues);
        }
        for step in steps {
            match step {
                Step::Leaves | Step::Withdraws(_) => {}
                Step::Returns(home) => _ = arena.free(home, CLIENT),
                Step::Answer(..) => self.steps.push_back(step),
            }
        }
        self.give_answers(processes);
    }

    /// Answers a question once the moves so far are over.
    pub(super) fn answer(&mut self, process: ProcessId, question: Question, all: &mut Processes) {
        self.steps.push_back(Step::Answer(process, question));
        self.give_answers(all);
    }

    pub(super) fn moved(
        &mut self,
        moved: bool,
        arena: &mut Arena<ProcessId>,
        processes: &mut Processes,
    ) -> Result<(), Failure> {
        match self.steps.pop_front() {
            Some(Step::Leaves) => self.has_failed |= !moved,
            Some(Step::Withdraws(owner)) => self.unprotected.extend((!moved).then_some(owner)),
            // A page that did not move had never left.
            Some(Step::Returns(home)) => _ = arena.free(home, CLIENT),
            Some(Step::Answer(..)) | None => ensure(false, Violation::UnaskedMove)?,
        }
        self.give_answers(processes);
        Ok(())
    }

    /// Whether a range lies wholly in such pages.
    pub(super) fn hold(&self, span: Extent) -> bool {
        self.places(span).is_some_and(|mut places| places.all(|at| self.away.contains_key(&at)))
    }

    /// The starts of the pages that a range touches.
    fn places(&self, extent: Extent) -> Option<impl Iterator<Item = DeviceAddr> + Clone + use<>> {
        let start = extent.addr.0 - extent.addr.0.checked_rem(self.page_bytes)?;
        let end = extent.addr.0.checked_add(extent.len)?;
        Some((start..end).step_by(self.page_bytes as usize).map(DeviceAddr))
    }

    pub(super) fn send_home(&mut self, from: DeviceAddr, queues: &mut Queues) {
        if let Some(Page { home, .. }) = self.away.remove(&from) {
            self.send(PageMove { from, to: home }, Step::Returns(home), queues);
        }
    }

    fn send(&mut self, step: PageMove, then: Step, queues: &mut Queues) {
        queues.instruct(&Instruction::Move(step));
        self.steps.push_back(then);
    }

    fn give_answers(&mut self, processes: &mut Processes) {
        while let Some(&Step::Answer(process, question)) = self.steps.front() {
            self.steps.pop_front();
            let outcome =
                if std::mem::take(&mut self.has_failed) { Mapping::Failed } else { Mapping::Done };
            processes.tell(process, Notice::Mapped(question, outcome));
        }
    }
}
