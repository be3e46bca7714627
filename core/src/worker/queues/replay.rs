//! Runs a cached graph from the front of a queue, with its other lanes on the queues that were lent to it.

use std::collections::VecDeque;

use super::{Queues, Submission};
use crate::cached_graph::{CachedGraphId, Step};
use crate::device::Builtin;
use crate::failure::Failure;
use crate::limits::LANES;
use crate::record::{QueueId, QueueSet};
use crate::worker::layout::COVER;

/// How far a replay has come.
pub(super) struct Replay {
    /// The launch of its own queue that the other lanes wait for.
    start: u64,
    lanes: [Lane; LANES],
    turn: usize,
}

#[derive(Default)]
struct Lane {
    queue: QueueId,
    done: usize,
    /// Its latest launch, and the launch of each of its signals.
    latest: u64,
    signals: Vec<u64>,
}

impl Queues {
    /// Takes a replay one step further, or ends it. Says whether it could.
    pub(super) fn replay(
        &mut self,
        id: QueueId,
        (cached_graph, lent, cost): (CachedGraphId, QueueSet, u64),
        batch: &mut VecDeque<Submission>,
    ) -> Result<bool, Failure> {
        let Some(mut replay) = self.queues[id.index()].replay.take() else {
            // Or the other lanes would learn of the start only after this one's first kernels.
            if !lent.is_empty() && self.is_unmarked(id) {
                self.mark(id, batch);
            }
            let queues: Vec<_> = std::iter::once(id).chain(lent.iter()).collect();
            let lanes = std::array::from_fn(|lane| Lane {
                queue: queues[lane % queues.len()],
                ..Lane::default()
            });
            let queue = &mut self.queues[id.index()];
            queue.replay = Some(Box::new(Replay { start: queue.launches, lanes, turn: 0 }));
            return Ok(true);
        };
        let mut moved = false;
        let mut over = true;
        for lane in (replay.turn + 1..).take(LANES).map(|lane| lane % LANES) {
            let steps = self.cached_graphs.finished(cached_graph)?;
            let Lane { queue, done, latest, .. } = &replay.lanes[lane];
            let Some(place) = steps.lane(lane).nth(*done) else {
                over &= *queue == id || self.has_finished(*queue, *latest);
                continue;
            };
            over = false;
            let begun = *queue == id || self.has_finished(id, replay.start);
            if begun
                && self.has_room(*queue)
                && self.take_step(&mut replay, lane, steps.step(place), batch)
            {
                (moved, replay.turn) = (true, lane);
                break;
            }
        }
        let queue = &mut self.queues[id.index()];
        queue.replay = (!over).then_some(replay);
        Ok(queue.pass_if(over, cost) || moved)
    }

    fn take_step(
        &mut self,
        replay: &mut Replay,
        lane: usize,
        step: Step,
        batch: &mut VecDeque<Submission>,
    ) -> bool {
        let queue = replay.lanes[lane].queue;
        match step {
            Step::Wait(other, signal) => {
                let other = &replay.lanes[usize::from(other)];
                let is_over =
                    |&launch: &u64| other.queue == queue || self.has_finished(other.queue, launch);
                if !other.signals.get(signal as usize).is_some_and(is_over) {
                    return false;
                }
            }
            Step::Signal => {
                if self.is_unmarked(queue) && replay.lanes.iter().any(|other| other.queue != queue)
                {
                    self.mark(queue, batch);
                }
                replay.lanes[lane].signals.push(self.queues[queue.index()].launches);
            }
            // It takes a place, which bounds the work of planning a batch.
            Step::Skip => batch.push_back(Submission::Builtin(COVER, Builtin::NoOp)),
            Step::Work(op, _) => {
                if let Some(submission) = Submission::of(self.on(queue), op, &self.layout) {
                    self.submit(queue, submission, batch);
                    replay.lanes[lane].latest = self.queues[queue.index()].launches;
                }
            }
        }
        replay.lanes[lane].done += 1;
        true
    }

    fn has_finished(&self, queue: QueueId, launch: u64) -> bool {
        launch <= self.queues[queue.index()].finished
    }
}
