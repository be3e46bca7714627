//! The attached processes, and the notices that wait for each.

use std::collections::{BTreeMap, VecDeque};

use crate::console::{Message, Owner};
use crate::failure::{Failure, Violation, ensure};
use crate::limits::PROCESSES;
use crate::program::Notice;
pub use crate::program::ProcessId;

/// A process that lets this many notices pile up and still makes requests is failed.
const UNREAD_NOTICES: usize = 1 << 20;

#[derive(Default)]
pub(super) struct Processes {
    all: BTreeMap<ProcessId, Process>,
    admitted: u64,
    stored_bytes: usize,
}

#[derive(Default)]
struct Process {
    notices: VecDeque<Notice>,
    /// What kernels' text among those costs.
    unread_text: usize,
    failed: bool,
    /// Whether the present workers have been sent any command of its.
    has_begun: bool,
    /// Its ID in its system. One that only asks questions gives none.
    pid: Option<u32>,
}

impl Processes {
    pub(super) fn admit(&mut self) -> Option<ProcessId> {
        (self.all.len() < PROCESSES).then(|| {
            self.admitted += 1;
            while self.is_taken(ProcessId(self.admitted).owner()) {
                self.admitted += 1;
            }
            self.all.insert(ProcessId(self.admitted), Process::default());
            ProcessId(self.admitted)
        })
    }

    fn is_taken(&self, owner: Owner) -> bool {
        owner == Owner::NONE || self.all.keys().any(|id| id.owner() == owner)
    }

    pub(super) fn remove(&mut self, id: ProcessId) {
        while self.next_notice(id).is_some() {}
        self.all.remove(&id);
    }

    pub(super) fn contains(&self, id: ProcessId) -> bool {
        self.all.contains_key(&id)
    }

    pub(super) fn is_live(&self, id: ProcessId) -> bool {
        self.all.get(&id).is_some_and(|process| !process.failed)
    }

    pub(super) fn live(&self) -> impl Iterator<Item = ProcessId> {
        self.all.iter().filter(|(_, process)| !process.failed).map(|(&id, _)| id)
    }

    pub(super) fn identify(&mut self, id: ProcessId, pid: u32) {
        self.all.entry(id).and_modify(|process| process.pid = Some(pid));
    }

    pub(super) fn identified(&self) -> impl Iterator<Item = (ProcessId, u32)> {
        self.all.iter().filter_map(|(&id, process)| Some((id, process.pid?)))
    }

    pub(super) fn has_begun(&self, id: ProcessId) -> bool {
        self.all.get(&id).is_some_and(|process| process.has_begun)
    }

    pub(super) fn set_begun(&mut self, id: ProcessId, has_begun: bool) {
        self.all.entry(id).and_modify(|process| process.has_begun = has_begun);
    }

    pub(super) fn check_reading(&self, id: ProcessId) -> Result<(), Failure> {
        let unread = self.all.get(&id).map_or(0, |process| process.notices.len());
        ensure(unread < UNREAD_NOTICES, Violation::UnreadNotices)
    }

    /// Queues a notice, unless the process has failed or gone.
    pub(super) fn tell(&mut self, id: ProcessId, notice: Notice) {
        if let Some(process) = self.all.get_mut(&id).filter(|process| !process.failed) {
            self.stored_bytes += stored_bytes(&notice);
            process.unread_text += text_cost(&notice);
            process.notices.push_back(notice);
        }
    }

    pub(super) fn fail(&mut self, id: ProcessId, failure: &Failure) {
        self.tell(id, Notice::Failed(failure.clone()));
        self.all.entry(id).and_modify(|process| process.failed = true);
    }

    pub(super) fn fail_all(&mut self, failure: &Failure) {
        for id in self.all.keys().copied().collect::<Vec<_>>() {
            self.fail(id, failure);
        }
    }

    pub(super) fn next_notice(&mut self, id: ProcessId) -> Option<Notice> {
        let process = self.all.get_mut(&id)?;
        let notice = process.notices.pop_front()?;
        process.unread_text -= text_cost(&notice);
        self.stored_bytes -= stored_bytes(&notice);
        Some(notice)
    }

    pub(super) fn unread_text(&self, id: ProcessId) -> usize {
        self.all.get(&id).map_or(0, |process| process.unread_text)
    }

    pub(super) fn has_notices(&self) -> bool {
        self.all.values().any(|process| !process.notices.is_empty())
    }

    /// Bytes of downloads that wait in notices.
    pub(super) fn stored_bytes(&self) -> usize {
        self.stored_bytes
    }
}

fn stored_bytes(notice: &Notice) -> usize {
    if let Notice::Store(_, bytes) = notice { bytes.len() } else { 0 }
}

fn text_cost(notice: &Notice) -> usize {
    if let Notice::Printed(all) = notice { all.iter().map(Message::cost).sum() } else { 0 }
}
