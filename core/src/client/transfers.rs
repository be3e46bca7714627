//! How far the program's uploads, downloads and code have come. It is told to the user, and never sent.

use std::collections::BTreeMap;

use super::processes::ProcessId;

/// A session's transfers so far, over all its GPUs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Transfers {
    /// Copies to a GPU. A byte is done once the worker has reported taking it.
    pub up: Tally,
    /// Copies from a GPU. A byte is done once the client has it.
    pub down: Tally,
    /// Modules' code. A byte is done as an upload's is.
    pub code: Tally,
    /// The kernels that have been enqueued, a cached graph's steps among them.
    pub kernels: u64,
}

/// The transfers of one kind.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    /// Bytes that have arrived.
    pub done: u64,
    /// Bytes that have been asked for, and will arrive unless their process or their worker ends.
    pub left: u64,
    /// The copies or modules that have been asked for.
    pub count: u64,
    /// Whether any is unfinished. A module is until it has loaded.
    pub is_awaited: bool,
}

/// Keeps a [`Tally`] at a cost that does not grow with the operations that wait.
#[derive(Default)]
pub(super) struct Meter {
    /// Bytes whose commands are still in a stream, and go if their process does.
    unsent: BTreeMap<ProcessId, u64>,
    under_way: u64,
    done: u64,
    count: u64,
}

impl Transfers {
    pub(super) fn plus(self, other: Self) -> Self {
        Self {
            up: self.up.plus(other.up),
            down: self.down.plus(other.down),
            code: self.code.plus(other.code),
            kernels: self.kernels.saturating_add(other.kernels),
        }
    }
}

impl Tally {
    fn plus(self, other: Self) -> Self {
        Self {
            done: self.done + other.done,
            left: self.left.saturating_add(other.left),
            count: self.count + other.count,
            is_awaited: self.is_awaited || other.is_awaited,
        }
    }
}

impl Meter {
    /// A process has enqueued a copy.
    pub(super) fn ask(&mut self, process: ProcessId, bytes: u64) {
        let unsent = self.unsent.entry(process).or_default();
        *unsent = unsent.saturating_add(bytes);
        self.count += 1;
    }

    /// A copy's command has been sent. One between two servers is no process's.
    pub(super) fn begin(&mut self, process: Option<ProcessId>, bytes: u64) {
        process.into_iter().for_each(|process| self.withdraw(process, bytes));
        self.under_way = self.under_way.saturating_add(bytes);
    }

    /// Some bytes of a copy are no longer waiting in their stream.
    pub(super) fn withdraw(&mut self, process: ProcessId, bytes: u64) {
        self.unsent.entry(process).and_modify(|unsent| *unsent = unsent.saturating_sub(bytes));
    }

    pub(super) fn arrive(&mut self, bytes: u64) {
        self.under_way = self.under_way.saturating_sub(bytes);
        self.done += bytes;
    }

    pub(super) fn abandon(&mut self, process: ProcessId) {
        self.unsent.remove(&process);
    }

    /// Takes all but what was under way, for the next worker.
    pub(super) fn carry_over(&mut self) -> Self {
        Self { under_way: 0, ..std::mem::take(self) }
    }

    pub(super) fn tally(&self) -> Tally {
        let left = self.unsent.values().fold(self.under_way, |sum, &it| sum.saturating_add(it));
        Tally { done: self.done, left, count: self.count, is_awaited: left > 0 }
    }
}
