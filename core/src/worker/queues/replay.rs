//! Runs a cached graph from the front of a queue.
//!
//! The graph's steps are divided into strands, each of which runs in order. The first strand runs on
//! the queue itself, and the others on idle queues that the client has lent to the replay.

use std::collections::VecDeque;

use super::submission::Submission;
use super::table::QueueTable;
use crate::cached_graph::Step;
use crate::device::Builtin;
use crate::limits::STRANDS;
use crate::record::{QueueId, QueueSet};
use crate::worker::cached_graphs::CachedGraph;
use crate::worker::layout::COVER;

/// How far a replay has come.
pub(super) struct Replay {
    queue: QueueId,
    /// The launch of that queue that strands on other queues wait for.
    start: u64,
    strands: [StrandProgress; STRANDS],
    /// The strand that took the latest step.
    turn: usize,
}

#[derive(Default)]
struct StrandProgress {
    queue: QueueId,
    /// The steps that it has taken.
    done: usize,
    /// Its latest launch, and the launch of each of its signals.
    latest: u64,
    signals: Vec<u64>,
}

/// What came of trying to take a step.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::worker) enum Advance {
    Moved,
    Blocked,
    /// All steps have been taken, and what follows in the queue will run after them.
    Over,
}

impl Replay {
    pub(super) fn start(
        queue: QueueId,
        lent: QueueSet,
        table: &mut QueueTable,
        batch: &mut VecDeque<Submission>,
    ) -> Self {
        // Without a mark here, other strands would learn of the start only after the graph's first
        // kernels.
        if !lent.is_empty() && table.is_unmarked(queue) {
            table.mark(queue, batch);
        }
        let queues: Vec<_> = std::iter::once(queue).chain(lent.iter()).collect();
        let strand =
            |strand| StrandProgress { queue: queues[strand % queues.len()], ..Default::default() };
        Self { queue, start: table[queue].launches, strands: std::array::from_fn(strand), turn: 0 }
    }

    /// Takes one step, in the next strand that can.
    pub(super) fn advance(
        &mut self,
        graph: &CachedGraph,
        table: &mut QueueTable,
        batch: &mut VecDeque<Submission>,
    ) -> Advance {
        let mut over = true;
        for strand in (self.turn + 1..).take(STRANDS).map(|strand| strand % STRANDS) {
            let StrandProgress { queue, done, latest, .. } = self.strands[strand];
            let Some(index) = graph.strand(strand).nth(done) else {
                over &= queue == self.queue || table.has_finished(queue, latest);
                continue;
            };
            over = false;
            let begun = queue == self.queue || table.has_finished(self.queue, self.start);
            if begun
                && table.has_room(queue)
                && self.take_step(strand, graph.step(index), table, batch)
            {
                // A strand that has only announced its launch goes first next time.
                let has_stepped = self.strands[strand].done > done;
                self.turn = if has_stepped { strand } else { strand + STRANDS - 1 };
                return Advance::Moved;
            }
        }
        if over { Advance::Over } else { Advance::Blocked }
    }

    /// Says whether the step could be taken, or its owner announced.
    fn take_step(
        &mut self,
        strand: usize,
        step: Step,
        table: &mut QueueTable,
        batch: &mut VecDeque<Submission>,
    ) -> bool {
        let queue = self.strands[strand].queue;
        match step {
            Step::Wait(other, signal) => {
                let other = &self.strands[usize::from(other)];
                let is_over =
                    |&launch: &u64| other.queue == queue || table.has_finished(other.queue, launch);
                if !other.signals.get(signal as usize).is_some_and(is_over) {
                    return false;
                }
            }
            Step::Signal => {
                if table.is_unmarked(queue) && self.strands.iter().any(|other| other.queue != queue)
                {
                    table.mark(queue, batch);
                }
                self.strands[strand].signals.push(table[queue].launches);
            }
            // It counts as a submission, which bounds the work of planning a batch.
            Step::Skip => batch.push_back(Submission::Builtin(COVER, Builtin::NoOp)),
            Step::Work(op, _) => {
                let on = table.driver_queue(queue);
                if let Some(work) = Submission::of(on, op, table.layout.scratch_of(queue)) {
                    if table.announce(queue, &work, batch) {
                        return true;
                    }
                    table.submit(queue, work, batch);
                    self.strands[strand].latest = table[queue].launches;
                }
            }
        }
        self.strands[strand].done += 1;
        true
    }
}
