//! Holds each queue's commands until they can run without waiting, and deals them into batches.

mod replay;
mod tracks;

use std::collections::VecDeque;

use self::replay::Replay;
use super::cached_graphs::CachedGraphs;
use super::drain::{Hold, Launches};
use super::layout::{COVER, Layout, STAMPS, Slot, Word};
use super::staging::{Staging, Step};
use crate::codec::Outbox;
use crate::credit::Credit;
use crate::device::{Builtin, Launch, Queue, Tag, TagAt};
use crate::failure::{Failure, ensure};
use crate::limits::QUEUES;
use crate::message::{Command, Report};
use crate::params::PeerChannel;
use crate::program::GpuOp;
use crate::record::QueueId;

/// Steps that submit nothing, such as waits, for each place in a batch. This bounds the planning.
const STEPS_PER_PLACE: usize = 8;

/// One place in a batch.
pub(super) enum Submission {
    Launch(Queue, Launch),
    Builtin(Queue, Builtin),
}

impl Submission {
    /// A replay is no single submission.
    fn of(queue: Queue, op: GpuOp, layout: &Layout) -> Option<Self> {
        Some(match op {
            GpuOp::Launch(launch) => Self::Launch(queue, launch),
            GpuOp::Copy { from, to } => Self::Builtin(queue, Builtin::Copy { from, to }),
            GpuOp::Fill { to, pattern } => Self::Builtin(queue, Builtin::Fill { to, pattern }),
            GpuOp::Patch(patches) => Self::Builtin(queue, Builtin::Patch(patches)),
            GpuOp::Scan(scan) => {
                Self::Builtin(queue, Builtin::Scan { scan, scratch: layout.scratch(queue) })
            }
            GpuOp::Snapshot(list) => Self::Builtin(queue, Builtin::Snapshot(list)),
            GpuOp::Replay { .. } => return None,
        })
    }
}

pub(super) struct Queues {
    pub(super) cached_graphs: CachedGraphs,
    /// What is left out of batches for the sake of a load.
    pub(super) hold: Hold,
    layout: Layout,
    queues: [State; QUEUES],
    credit: Credit,
    /// The stamp words not in use, each with the value that it holds.
    free_stamps: Vec<Stamp>,
    stamp_credit: Credit,
    turn: QueueId,
    /// For each peer channel, the commands that the GPU that far back is known to have completed.
    peers: Vec<[u64; QUEUES]>,
}

#[derive(Default)]
struct State {
    held: VecDeque<Command>,
    /// The bytes of the first held copy that have been submitted.
    copied: u64,
    /// How far the first held replay has come.
    replay: Option<Box<Replay>>,
    /// Commands that it has let go of, and those of them that are over.
    passed: u64,
    completed: u64,
    /// The device's queue that its launches go to, and whether another has taken that over.
    track: u8,
    has_lost_track: bool,
    /// The queue that it last waited for, and its own launches until then.
    branch: Option<(QueueId, u64)>,
    /// Launches submitted, which are numbered from one.
    launches: u64,
    /// The latest launch of one of the program's kernels.
    latest_kernel: u64,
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
            cached_graphs: CachedGraphs::default(),
            hold: Hold::Nothing,
            layout: layout.clone(),
            queues: std::array::from_fn(|id| State { track: id as u8, ..State::default() }),
            credit: Command::credit(),
            free_stamps: (0..STAMPS).map(|index| Stamp { index, stale: 0 }).collect(),
            stamp_credit: Credit::new(1, (STAMPS - QUEUES) as u64),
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
        let is_sound = |op: &GpuOp| match op {
            GpuOp::Copy { from, to } => from.same_shape(to) && from.span().and(to.span()).is_some(),
            GpuOp::Fill { to, .. } => to.span().is_some(),
            // Like a launch, these can at worst fault.
            GpuOp::Patch(_) | GpuOp::Scan(_) | GpuOp::Snapshot(_) => true,
            GpuOp::Launch(_) | GpuOp::Replay { .. } => true,
        };
        let well_formed = match &command {
            Command::Gpu(_) | Command::Write(..) => command.work().all(is_sound),
            Command::Upload(region) | Command::Download(region) => region.span().is_some(),
            Command::Stamp | Command::Mark | Command::Wait(..) => true,
            Command::WaitForPeer(peer_channel, ..) => peer_channel.index() < self.peers.len(),
            Command::Send(peer_channel, slot, region)
            | Command::Receive(peer_channel, slot, region) => {
                region.span().is_some() && staging.can_copy_to_peer(*peer_channel, *slot, region)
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
    ) -> Result<(), Failure> {
        for _ in 0..size.saturating_mul(STEPS_PER_PLACE) {
            let mut moved = false;
            for queue in self.turn.round() {
                let Some(next) = self.queues[queue.index()].held.front() else { continue };
                // Each queue that gets work also needs a place for its progress kernel. A replay may give
                // its work to another queue than its own.
                let lends =
                    matches!(next, Command::Gpu(GpuOp::Replay { lent, .. }) if !lent.is_empty());
                let others = QueueId::all()
                    .filter(|&other| (lends || other != queue) && self.is_unmarked(other))
                    .count();
                if batch.len() + others + 2 <= size && self.step(queue, batch, staging)? {
                    (moved, self.turn) = (true, queue);
                }
            }
            if !moved {
                break;
            }
        }
        for queue in QueueId::all() {
            if self.is_unmarked(queue) {
                self.mark(queue, batch);
            }
        }
        Ok(())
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
                        self.stamp_credit.give_back(id, 1);
                        outbox.push(&Report::Stamped(id, time(&stamp)));
                        self.free_stamps.insert(0, Stamp { stale: time(&stamp), ..stamp });
                    }
                }
            }
        }
        self.move_to_empty_tracks();
    }

    pub(super) fn latest_kernels(&self) -> Launches {
        self.queues.each_ref().map(|queue| queue.latest_kernel)
    }

    pub(super) fn finished(&self) -> Launches {
        self.queues.each_ref().map(|queue| queue.finished)
    }

    pub(super) fn hear(&mut self, peer_channel: PeerChannel, completed: [u64; QUEUES]) {
        self.peers[peer_channel.index()] = completed;
    }

    pub(super) fn completed(&self) -> [u64; QUEUES] {
        self.queues.each_ref().map(|queue| queue.completed)
    }

    /// Whether all that was submitted is over.
    pub(super) fn has_drained(&self) -> bool {
        self.queues.iter().all(State::has_drained)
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
    ) -> Result<bool, Failure> {
        let queue = &self.queues[id.index()];
        let on = self.on(id);
        let can_go = |command: &&Command| matches!(command, Command::Wait(..)) || self.has_room(id);
        let is_free = |command: &&Command| match command {
            Command::Gpu(GpuOp::Launch(_) | GpuOp::Replay { .. }) => self.hold == Hold::Nothing,
            _ => self.hold != Hold::Everything,
        };
        let Some(command) = queue.held.front().filter(can_go).filter(is_free) else {
            return Ok(false);
        };
        let cost = command.cost();
        let mut copied = 0;
        let mut effect = None;
        let mut copy = |step: Option<Step>, total: u64| {
            let Step { kernel, len, empties } = step?;
            (copied, effect) = ((queue.copied + len) % total, empties.map(Effect::Empties));
            Some(Submission::Builtin(on, kernel))
        };
        let submission = match *command {
            Command::Gpu(GpuOp::Replay { cached_graph, lent }) => {
                return self.replay(id, (cached_graph, lent, cost), batch);
            }
            Command::Gpu(ref op) => Submission::of(on, op.clone(), &self.layout),
            Command::Write(cached_graph, ref part) => {
                self.cached_graphs.write(cached_graph, part.clone())?;
                // It takes a place, which bounds the work of planning a batch.
                batch.push_back(Submission::Builtin(COVER, Builtin::NoOp));
                return Ok(self.queues[id.index()].pass_if(true, cost));
            }
            Command::Upload(to) => copy(staging.copy_in(id, to, queue.copied), to.bytes()),
            Command::Download(from) => {
                copy(staging.copy_out(id, from, queue.copied, queue.launches + 1), from.bytes())
            }
            Command::Mark => Some(Submission::Builtin(on, self.marker(id, None))),
            Command::Stamp if !self.stamp_credit.take(id, 1) => None,
            Command::Stamp => self.free_stamps.pop().map(|stamp| {
                effect = Some(Effect::Stamps(stamp));
                Submission::Builtin(on, self.marker(id, Some(stamp)))
            }),
            Command::Send(peer_channel, slot, from) => staging
                .send((id, queue.launches + 1), peer_channel, slot, from)
                .map(|kernel| Submission::Builtin(on, kernel)),
            Command::Receive(peer_channel, slot, to) => staging
                .receive(peer_channel, slot, to)
                .map(|kernel| Submission::Builtin(on, kernel)),
            Command::Wait(other, count) => {
                let over = self.wait(id, (other, count), batch);
                return Ok(self.queues[id.index()].pass_if(over, cost));
            }
            Command::WaitForPeer(peer_channel, other, count) => {
                let over = count <= self.peers[peer_channel.index()][other.index()];
                return Ok(self.queues[id.index()].pass_if(over, cost));
            }
        };
        let Some(submission) = submission else { return Ok(false) };
        self.submit(id, submission, batch);
        let queue = &mut self.queues[id.index()];
        queue.effects.extend(effect.map(|effect| (queue.launches, effect)));
        queue.copied = copied;
        queue.pass_if(copied == 0, cost);
        Ok(true)
    }

    fn submit(&mut self, id: QueueId, submission: Submission, batch: &mut VecDeque<Submission>) {
        let queue = &mut self.queues[id.index()];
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

    fn mark(&mut self, id: QueueId, batch: &mut VecDeque<Submission>) {
        self.submit(id, Submission::Builtin(self.on(id), self.marker(id, None)), batch);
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
    fn has_drained(&self) -> bool {
        self.finished == self.launches
    }

    /// Lets go of the first held command. It is complete when the latest launch is over.
    fn pass_if(&mut self, done: bool, cost: u64) -> bool {
        if done {
            self.held.pop_front();
            self.passed += 1;
            self.effects.push_back((self.launches, Effect::Completes(cost)));
        }
        done
    }
}
