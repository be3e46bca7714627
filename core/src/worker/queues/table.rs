//! How far each of the client's queues has come, in commands and in launches.

use std::collections::VecDeque;
use std::ops::{Index, IndexMut};

use super::submission::Submission;
use crate::device::{Builtin, Queue, Tag, TagAt};
use crate::limits::{QUEUE_DEPTH, QUEUES};
use crate::message::Command;
use crate::record::QueueId;
use crate::worker::layout::{Layout, Slot, Word};
use crate::worker::owners::Owners;

pub(super) struct QueueTable {
    pub(super) layout: Layout,
    pub(super) states: [QueueState; QUEUES],
    pub(super) owners: Owners,
}

/// One of the client's queues.
#[derive(Default)]
pub(super) struct QueueState {
    /// Commands that have not been wholly submitted.
    pub(super) held: VecDeque<Command>,
    /// The bytes of the first held copy that have been submitted.
    pub(super) copied: u64,
    /// Commands that it no longer holds, and those of them that are over.
    pub(super) passed: u64,
    pub(super) completed: u64,
    /// The driver queue that its launches go to, and whether another queue has taken that over.
    pub(super) driver_queue: u8,
    pub(super) is_displaced: bool,
    /// The queue that it last waited for, and its own launches until then.
    pub(super) branch: Option<(QueueId, u64)>,
    /// Launches submitted, which are numbered from one.
    pub(super) launches: u64,
    /// The latest launch of one of the program's kernels.
    pub(super) latest_kernel: u64,
    /// The latest launch whose end will show in the status block.
    pub(super) marked: u64,
    /// The latest launch known to be over.
    pub(super) finished: u64,
    /// What follows when each launch is over.
    pub(super) effects: VecDeque<(u64, Effect)>,
}

/// What the end of a launch means.
pub(super) enum Effect {
    /// A command is complete, and gives back this much credit.
    Completes(u64),
    /// A slot up is free.
    Empties(Slot),
    /// An event has its time.
    Stamps(Stamp),
}

/// A word of the status block for an event's time, and the old value that it holds until then.
#[derive(Clone, Copy)]
pub(super) struct Stamp {
    pub(super) index: usize,
    pub(super) stale: u64,
}

impl QueueTable {
    pub(super) fn new(layout: &Layout) -> Self {
        let state = |index| QueueState { driver_queue: index as u8, ..QueueState::default() };
        let owners = Owners::new(layout.console_word(0));
        Self { layout: layout.clone(), states: std::array::from_fn(state), owners }
    }

    pub(super) fn driver_queue(&self, id: QueueId) -> Queue {
        Queue::Program(self[id].driver_queue)
    }

    /// Whether a queue has a driver queue that would take a launch and its progress kernel without
    /// blocking.
    pub(super) fn has_room(&self, id: QueueId) -> bool {
        let sharing =
            self.states.iter().filter(|queue| queue.driver_queue == self[id].driver_queue);
        let depth: u64 = sharing.map(|queue| queue.launches - queue.finished).sum();
        !self[id].is_displaced && depth + 2 <= QUEUE_DEPTH
    }

    pub(super) fn has_finished(&self, id: QueueId, launch: u64) -> bool {
        launch <= self[id].finished
    }

    /// Adds a queue's next launch to a batch.
    pub(super) fn submit(
        &mut self,
        id: QueueId,
        submission: Submission,
        batch: &mut VecDeque<Submission>,
    ) {
        let queue = &mut self[id];
        queue.launches += 1;
        if matches!(submission, Submission::Launch(..)) {
            queue.latest_kernel = queue.launches;
        }
        if matches!(
            submission,
            Submission::Builtin(_, Builtin::Progress { .. } | Builtin::CopyOut { .. })
        ) {
            queue.marked = queue.launches;
        }
        batch.push_back(submission);
    }

    /// If a launch's owner must be announced first, adds that in its place. Says whether it did.
    pub(super) fn announce(
        &mut self,
        id: QueueId,
        submission: &Submission,
        batch: &mut VecDeque<Submission>,
    ) -> bool {
        let Some(kernel) = self.owners.announce(submission) else { return false };
        self.submit(id, Submission::Builtin(self.driver_queue(id), kernel), batch);
        true
    }

    /// Adds a progress kernel, so that the status block will show the queue's launches so far to be
    /// over.
    pub(super) fn mark(&mut self, id: QueueId, batch: &mut VecDeque<Submission>) {
        self.submit(id, Submission::Builtin(self.driver_queue(id), self.marker(id, None)), batch);
    }

    /// A progress kernel, for the queue's next launch.
    pub(super) fn marker(&self, id: QueueId, stamp: Option<Stamp>) -> Builtin {
        let tag =
            TagAt { word: self.layout.word(Word::Progress(id)), tag: Tag(self[id].launches + 1) };
        Builtin::Progress {
            tag,
            stamp: stamp.map(|stamp| self.layout.word(Word::Stamp(stamp.index))),
        }
    }

    /// Whether the end of a queue's latest launch would not show in the status block.
    pub(super) fn is_unmarked(&self, id: QueueId) -> bool {
        self[id].marked < self[id].launches
    }
}

impl Index<QueueId> for QueueTable {
    type Output = QueueState;

    fn index(&self, id: QueueId) -> &QueueState {
        &self.states[id.index()]
    }
}

impl IndexMut<QueueId> for QueueTable {
    fn index_mut(&mut self, id: QueueId) -> &mut QueueState {
        &mut self.states[id.index()]
    }
}

impl QueueState {
    pub(super) fn has_drained(&self) -> bool {
        self.finished == self.launches
    }

    /// If `done`, drops the first held command, which is complete when the latest launch is over.
    /// Returns `done`.
    pub(super) fn pass_if(&mut self, done: bool, cost: u64) -> bool {
        if done {
            self.held.pop_front();
            self.passed += 1;
            self.effects.push_back((self.launches, Effect::Completes(cost)));
        }
        done
    }
}
