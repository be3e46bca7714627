//! Runs a cached graph from the front of a queue.
//!
//! The graph's steps are divided into lanes, each of which runs in order. The first lane runs on
//! the queue itself, and the others on idle queues that the client has lent to the replay.

use std::collections::VecDeque;

use super::submission::Submission;
use super::table::QueueTable;
use crate::cached_graph::Step;
use crate::device::Builtin;
use crate::limits::LANES;
use crate::record::{QueueId, QueueSet};
use crate::worker::cached_graphs::CachedGraph;
use crate::worker::layout::COVER;

/// How far a replay has come.
pub(super) struct Replay {
    queue: QueueId,
    /// The launch of that queue that lanes on other queues wait for.
    start: u64,
    lanes: [LaneProgress; LANES],
    /// The lane that took the latest step.
    turn: usize,
}

#[derive(Default)]
struct LaneProgress {
    queue: QueueId,
    /// The steps that it has taken.
    done: usize,
    /// Its latest launch, and the launch of each of its signals.
    latest: u64,
    signals: Vec<u64>,
}

/// What came of trying to take a step.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Advance {
    Moved,
    Blocked,
    /// All steps have been taken, and the lanes on lent queues have finished.
    Over,
}

impl Replay {
    pub(super) fn start(
        queue: QueueId,
        lent: QueueSet,
        table: &mut QueueTable,
        batch: &mut VecDeque<Submission>,
    ) -> Self {
        // Without a mark here, other lanes would learn of the start only after the graph's first
        // kernels.
        if !lent.is_empty() && table.is_unmarked(queue) {
            table.mark(queue, batch);
        }
        let queues: Vec<_> = std::iter::once(queue).chain(lent.iter()).collect();
        let lane = |lane| LaneProgress { queue: queues[lane % queues.len()], ..Default::default() };
        Self { queue, start: table[queue].launches, lanes: std::array::from_fn(lane), turn: 0 }
    }

    /// Takes one step, in the next lane that can.
    pub(super) fn advance(
        &mut self,
        graph: &CachedGraph,
        table: &mut QueueTable,
        batch: &mut VecDeque<Submission>,
    ) -> Advance {
        let mut over = true;
        for lane in (self.turn + 1..).take(LANES).map(|lane| lane % LANES) {
            let LaneProgress { queue, done, latest, .. } = self.lanes[lane];
            let Some(index) = graph.lane(lane).nth(done) else {
                over &= queue == self.queue || table.has_finished(queue, latest);
                continue;
            };
            over = false;
            let begun = queue == self.queue || table.has_finished(self.queue, self.start);
            if begun
                && table.has_room(queue)
                && self.take_step(lane, graph.step(index), table, batch)
            {
                self.turn = lane;
                return Advance::Moved;
            }
        }
        if over { Advance::Over } else { Advance::Blocked }
    }

    /// Says whether the step could be taken.
    fn take_step(
        &mut self,
        lane: usize,
        step: Step,
        table: &mut QueueTable,
        batch: &mut VecDeque<Submission>,
    ) -> bool {
        let queue = self.lanes[lane].queue;
        match step {
            Step::Wait(other, signal) => {
                let other = &self.lanes[usize::from(other)];
                let is_over =
                    |&launch: &u64| other.queue == queue || table.has_finished(other.queue, launch);
                if !other.signals.get(signal as usize).is_some_and(is_over) {
                    return false;
                }
            }
            Step::Signal => {
                if table.is_unmarked(queue) && self.lanes.iter().any(|other| other.queue != queue) {
                    table.mark(queue, batch);
                }
                self.lanes[lane].signals.push(table[queue].launches);
            }
            // It counts as a submission, which bounds the work of planning a batch.
            Step::Skip => batch.push_back(Submission::Builtin(COVER, Builtin::NoOp)),
            Step::Work(op, _) => {
                if let Some(work) = Submission::of(table.driver_queue(queue), op, &table.layout) {
                    table.submit(queue, work, batch);
                    self.lanes[lane].latest = table[queue].launches;
                }
            }
        }
        self.lanes[lane].done += 1;
        true
    }
}
