//! Holds each queue's commands until they can run without waiting, and deals them into batches.

use std::collections::VecDeque;

use super::layout::{Layout, STAMPS, Slot, Word};
use super::staging::{Staging, Step};
use crate::codec::Outbox;
use crate::credit::Credit;
use crate::device::{Builtin, Launch, Queue, Tag, TagAt};
use crate::failure::{Failure, ensure};
use crate::limits::{QUEUE_DEPTH, QUEUES};
use crate::message::{Command, Report};
use crate::program::GpuOp;
use crate::record::QueueId;
use crate::terms::Hop;

/// One place in a batch.
pub(super) enum Submission {
    Launch(Queue, Launch),
    Builtin(Queue, Builtin),
}

pub(super) struct Queues {
    layout: Layout,
    queues: [State; QUEUES],
    credit: Credit,
    /// The stamp words not in use, each with the value that it holds.
    free_stamps: Vec<Stamp>,
    turn: QueueId,
    /// For each hop, the commands that the GPU that far back is known to have completed.
    peers: Vec<[u64; QUEUES]>,
}

#[derive(Default)]
struct State {
    held: VecDeque<Command>,
    /// The bytes of the first held copy that have been submitted.
    copied: u64,
    completed: u64,
    /// Launches submitted, which are numbered from one.
    launches: u64,
    /// The latest launch whose end will show in the status block.
    marked: u64,
    /// The latest launch known to be over.
    finished: u64,
    /// What follows when each launch is over.
    effects: VecDeque<(u64, Effect)>,
}

enum Effect {
    Completes(u64),
    Empties(Slot),
    Stamps(Stamp),
}

#[derive(Clone, Copy)]
struct Stamp {
    index: usize,
    stale: u64,
}

impl Queues {
    pub(super) fn new(layout: &Layout) -> Self {
        Self {
            layout: layout.clone(),
            queues: Default::default(),
            credit: Command::credit(),
            free_stamps: (0..STAMPS).map(|index| Stamp { index, stale: 0 }).collect(),
            turn: QueueId::default(),
            peers: vec![[0; QUEUES]; layout.rings.len() - 1],
        }
    }

    pub(super) fn enqueue(
        &mut self,
        queue: QueueId,
        command: Command,
        staging: &Staging,
    ) -> Result<(), Failure> {
        let well_formed = match &command {
            Command::Gpu(GpuOp::Copy { from, to }) => {
                from.same_shape(to) && from.span().and(to.span()).is_some()
            }
            Command::Gpu(GpuOp::Fill { to: region, .. })
            | Command::Upload(region)
            | Command::Download(region) => region.span().is_some(),
            Command::Gpu(GpuOp::Launch(_)) | Command::Stamp | Command::Wait(..) => true,
            Command::WaitForPeer(hop, ..) => hop.index() < self.peers.len(),
            Command::Send(hop, slot, region) | Command::Receive(hop, slot, region) => {
                region.span().is_some() && staging.can_carry(*hop, *slot, region)
            }
        };
        ensure(well_formed, "a malformed command")?;
        ensure(self.credit.take(queue, command.cost()), "commands beyond their credit")?;
        self.queues[queue.index()].held.push_back(command);
        Ok(())
    }

    /// Adds real work to a batch until it has `size` submissions or nothing more can run.
    pub(super) fn plan(
        &mut self,
        batch: &mut VecDeque<Submission>,
        size: usize,
        staging: &mut Staging,
    ) {
        let mut moved = true;
        while std::mem::take(&mut moved) {
            for queue in self.turn.round() {
                // Each queue that gets work also needs a place for its progress kernel.
                let others = QueueId::all()
                    .filter(|&other| other != queue && self.is_unmarked(other))
                    .count();
                if batch.len() + others + 2 <= size && self.step(queue, batch, staging) {
                    (moved, self.turn) = (true, queue);
                }
            }
        }
        for queue in QueueId::all() {
            if self.is_unmarked(queue) {
                let kernel = self.marker(queue, None);
                self.submit(queue, Submission::Builtin(on(queue), kernel), batch);
            }
        }
    }

    /// Reads a copy of the status block.
    pub(super) fn observe(&mut self, status: &[u8], staging: &mut Staging, outbox: &mut Outbox) {
        for (id, queue) in QueueId::all().zip(&mut self.queues) {
            let shown =
                self.layout.read(status, Word::Progress(id)).max(staging.observe(id, status));
            queue.finished = shown.clamp(queue.finished, queue.launches);
            // The words of the block are read in no order, so a stamp can lag its progress.
            let time = |stamp: &Stamp| self.layout.read(status, Word::Stamp(stamp.index));
            let is_due = |(launch, effect): &mut (u64, Effect)| {
                *launch <= queue.finished
                    && !matches!(effect, Effect::Stamps(stamp) if time(stamp) == stamp.stale)
            };
            while let Some((_, effect)) = queue.effects.pop_front_if(is_due) {
                match effect {
                    Effect::Completes(cost) => {
                        queue.completed += 1;
                        self.credit.give_back(id, cost);
                    }
                    Effect::Empties(slot) => staging.free_up(id, slot),
                    Effect::Stamps(stamp) => {
                        outbox.push(&Report::Stamped(id, time(&stamp)));
                        self.free_stamps.insert(0, Stamp { stale: time(&stamp), ..stamp });
                    }
                }
            }
        }
    }

    pub(super) fn hear(&mut self, hop: Hop, completed: [u64; QUEUES]) {
        self.peers[hop.index()] = completed;
    }

    pub(super) fn completed(&self) -> [u64; QUEUES] {
        self.queues.each_ref().map(|queue| queue.completed)
    }

    /// Whether all that was submitted is over.
    pub(super) fn has_drained(&self) -> bool {
        self.queues.iter().all(|queue| queue.finished == queue.launches)
    }

    pub(super) fn is_idle(&self) -> bool {
        self.queues.iter().all(|queue| queue.held.is_empty() && queue.effects.is_empty())
    }

    /// Takes a queue one launch further, or past one wait. Says whether it could.
    fn step(
        &mut self,
        id: QueueId,
        batch: &mut VecDeque<Submission>,
        staging: &mut Staging,
    ) -> bool {
        let queue = &self.queues[id.index()];
        let Some(command) =
            queue.held.front().filter(|_| queue.launches - queue.finished + 2 <= QUEUE_DEPTH)
        else {
            return false;
        };
        let (cost, mut copied, mut effect) = (command.cost(), 0, None);
        let mut copy = |step: Option<Step>, total: u64| {
            let Step { kernel, len, empties } = step?;
            (copied, effect) = ((queue.copied + len) % total, empties.map(Effect::Empties));
            Some(Submission::Builtin(on(id), kernel))
        };
        let submission = match *command {
            Command::Gpu(GpuOp::Launch(ref launch)) => {
                Some(Submission::Launch(on(id), launch.clone()))
            }
            Command::Gpu(GpuOp::Copy { from, to }) => {
                Some(Submission::Builtin(on(id), Builtin::Copy { from, to }))
            }
            Command::Gpu(GpuOp::Fill { to, pattern }) => {
                Some(Submission::Builtin(on(id), Builtin::Fill { to, pattern }))
            }
            Command::Upload(to) => copy(staging.copy_in(id, to, queue.copied), to.bytes()),
            Command::Download(from) => {
                copy(staging.copy_out(id, from, queue.copied, queue.launches + 1), from.bytes())
            }
            Command::Stamp => self.free_stamps.pop().map(|stamp| {
                effect = Some(Effect::Stamps(stamp));
                Submission::Builtin(on(id), self.marker(id, Some(stamp)))
            }),
            Command::Send(hop, slot, from) => staging
                .send((id, queue.launches + 1), hop, slot, from)
                .map(|kernel| Submission::Builtin(on(id), kernel)),
            Command::Receive(hop, slot, to) => {
                staging.receive(hop, slot, to).map(|kernel| Submission::Builtin(on(id), kernel))
            }
            Command::Wait(other, count) => {
                let over = other == id || count <= self.queues[other.index()].completed;
                return self.queues[id.index()].pass_if(over, cost);
            }
            Command::WaitForPeer(hop, other, count) => {
                let over = count <= self.peers[hop.index()][other.index()];
                return self.queues[id.index()].pass_if(over, cost);
            }
        };
        let Some(submission) = submission else { return false };
        self.submit(id, submission, batch);
        let queue = &mut self.queues[id.index()];
        queue.effects.extend(effect.map(|effect| (queue.launches, effect)));
        queue.copied = copied;
        queue.pass_if(copied == 0, cost);
        true
    }

    fn submit(&mut self, id: QueueId, submission: Submission, batch: &mut VecDeque<Submission>) {
        let queue = &mut self.queues[id.index()];
        queue.launches += 1;
        if matches!(
            submission,
            Submission::Builtin(_, Builtin::Progress { .. } | Builtin::CopyOut { .. })
        ) {
            queue.marked = queue.launches;
        }
        batch.push_back(submission);
    }

    /// A progress kernel, for the queue's next launch.
    fn marker(&self, id: QueueId, stamp: Option<Stamp>) -> Builtin {
        let tag = TagAt {
            word: self.layout.word(Word::Progress(id)),
            tag: Tag(self.queues[id.index()].launches + 1),
        };
        Builtin::Progress {
            tag,
            stamp: stamp.map(|stamp| self.layout.word(Word::Stamp(stamp.index))),
        }
    }

    fn is_unmarked(&self, id: QueueId) -> bool {
        self.queues[id.index()].marked < self.queues[id.index()].launches
    }
}

impl State {
    /// Lets go of the first held command. It is complete when the latest launch is over.
    fn pass_if(&mut self, done: bool, cost: u64) -> bool {
        if done {
            self.held.pop_front();
            self.effects.push_back((self.launches, Effect::Completes(cost)));
        }
        done
    }
}

fn on(queue: QueueId) -> Queue {
    Queue::Program(queue.index() as u8)
}
