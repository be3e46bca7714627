//! Runs a cached graph from the front of a queue.
//!
//! Its first strand runs on the queue itself, and the others on the queues that the client has lent.
//! The driver keeps the order between them, so the whole graph can be submitted at once.

use super::driver_queues::DriverQueues;
use crate::cached_graph::Step;
use crate::device::{Device, DeviceError};
use crate::limits::STRANDS;
use crate::record::{QueueId, QueueSet};
use crate::worker::cached_graphs::CachedGraph;
use crate::worker::error::TaskError;
use crate::worker::queues::Advance;

/// How far a replay has come.
pub(super) struct Replay {
    /// Its queue, and the item there that it follows.
    start: (QueueId, u64),
    strands: [Strand; STRANDS],
    /// The strand that took the latest step.
    turn: usize,
}

#[derive(Default)]
struct Strand {
    queue: QueueId,
    /// Whether its queue waits for the replay's start, and the replay's queue for its end.
    has_forked: bool,
    has_joined: bool,
    /// The steps that it has taken.
    done: usize,
    /// The item of each of its signals.
    signals: Vec<u64>,
}

impl Replay {
    pub(super) fn start(
        queue: QueueId,
        lent: QueueSet,
        driver: &mut DriverQueues,
        device: &mut dyn Device,
    ) -> Result<Self, DeviceError> {
        if !lent.is_empty() {
            driver.mark(queue, device)?;
        }
        let mut queues =
            std::iter::repeat_with(|| std::iter::once(queue).chain(lent.iter())).flatten();
        let strand = |_| Strand { queue: queues.next().unwrap_or(queue), ..Strand::default() };
        Ok(Self {
            start: (queue, driver.end(queue)),
            strands: std::array::from_fn(strand),
            turn: 0,
        })
    }

    /// Takes one step, in the next strand that can.
    pub(super) fn advance(
        &mut self,
        graph: &CachedGraph,
        driver: &mut DriverQueues,
        device: &mut dyn Device,
    ) -> Result<Advance, TaskError> {
        let mut is_submitted = true;
        for strand in (self.turn + 1..).take(STRANDS).map(|strand| strand % STRANDS) {
            let Some(index) = graph.strand(strand).nth(self.strands[strand].done) else { continue };
            is_submitted = false;
            if self.take_step(strand, || graph.step(index), driver, device)? {
                self.strands[strand].done += 1;
                self.turn = strand;
                return Ok(Advance::Moved);
            }
        }
        if !is_submitted {
            return Ok(Advance::Blocked);
        }
        for strand in self.strands.iter_mut().filter(|it| it.has_forked && !it.has_joined) {
            let end = (strand.queue, driver.end(strand.queue));
            strand.has_joined = driver.follow(self.start.0, end, device)?;
            if !strand.has_joined {
                return Ok(Advance::Blocked);
            }
        }
        Ok(Advance::Over)
    }

    /// Says whether the step could be taken.
    fn take_step(
        &mut self,
        index: usize,
        step: impl FnOnce() -> Step,
        driver: &mut DriverQueues,
        device: &mut dyn Device,
    ) -> Result<bool, TaskError> {
        let strand = &mut self.strands[index];
        let queue = strand.queue;
        strand.has_forked = strand.has_forked || driver.follow(queue, self.start, device)?;
        if !strand.has_forked || !driver.has_room(queue) {
            return Ok(false);
        }
        match step() {
            Step::Wait(other, signal) => {
                let other = &self.strands[usize::from(other)];
                let Some(&item) = other.signals.get(signal as usize) else { return Ok(false) };
                Ok(driver.follow(queue, (other.queue, item), device)?)
            }
            Step::Signal => {
                if self.strands.iter().any(|other| other.queue != queue) {
                    driver.mark(queue, device)?;
                }
                self.strands[index].signals.push(driver.end(queue));
                Ok(true)
            }
            Step::Skip => Ok(true),
            Step::Work(op, _) => driver.run(queue, &op, device),
        }
    }
}
