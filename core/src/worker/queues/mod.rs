//! Holds each queue's commands until they can run without waiting, and deals them into batches.
//!
//! A kernel that waited for its data would deadlock where queues share hardware. So a command is
//! submitted only once the status block has shown its data to be staged, and the commands that it
//! waits for to be complete. `table` has each queue's counters, `takeover` shortens waits between
//! queues, and `replay` runs cached graphs.

mod replay;
mod submission;
mod table;
mod takeover;

use std::collections::VecDeque;

pub(super) use self::replay::Advance;
use self::replay::Replay;
pub(super) use self::submission::Submission;
use self::table::{Effect, QueueState, QueueTable, Stamp};
use super::cached_graphs::CachedGraphs;
use super::drain::{Hold, Launches};
use super::layout::{COVER, Layout, STAMPS, Word};
use super::peer_progress::PeerProgress;
use super::staging::{CopyLaunch, Staging};
use crate::codec::Outbox;
use crate::credit::Credit;
use crate::device::{Builtin, Isolation};
use crate::failure::{Failure, Violation, ensure};
use crate::limits::QUEUES;
use crate::message::{Command, Report};
use crate::params::SessionParams;
use crate::program::GpuOp;
use crate::record::QueueId;

/// Steps that submit nothing, such as waits, for each submission of a batch. This bounds the time
/// that planning takes.
const STEPS_PER_SUBMISSION: usize = 8;

pub(super) struct Queues {
    pub(super) cached_graphs: CachedGraphs,
    /// What is left out of batches for the sake of a load.
    pub(super) hold: Hold,
    table: QueueTable,
    /// For each queue, how far the replay at its front has come.
    replays: [Option<Box<Replay>>; QUEUES],
    credit: Credit,
    /// The stamp words not in use, each with the value that it holds.
    free_stamps: Vec<Stamp>,
    stamp_credit: Credit,
    /// The queue that was last given a submission.
    turn: QueueId,
    params: SessionParams,
}

impl Queues {
    pub(super) fn new(params: &SessionParams, layout: &Layout) -> Self {
        Self {
            cached_graphs: CachedGraphs::default(),
            hold: Hold::Nothing,
            table: QueueTable::new(layout),
            replays: Default::default(),
            credit: Command::credit(),
            free_stamps: (0..STAMPS).map(|index| Stamp { index, stale: 0 }).collect(),
            stamp_credit: Credit::new(1, (STAMPS - QUEUES) as u64),
            turn: QueueId::default(),
            params: params.clone(),
        }
    }

    pub(super) fn enqueue(&mut self, queue: QueueId, command: Command) -> Result<(), Failure> {
        ensure(command.is_well_formed(&self.params), Violation::MalformedCommand)?;
        ensure(self.credit.take(queue, command.cost()), Violation::CommandsBeyondCredit)?;
        self.table[queue].held.push_back(command);
        Ok(())
    }

    /// Adds real work to a batch until it has `size` submissions or nothing more can run.
    pub(super) fn plan(
        &mut self,
        batch: &mut VecDeque<Submission>,
        size: usize,
        staging: &mut Staging,
        peers: &PeerProgress,
    ) -> Result<(), Failure> {
        let mut take_turn = |this: &mut Self, queue| {
            let mut moved = false;
            while this.has_work_within(queue, size.saturating_sub(batch.len()))
                && this.step(queue, batch, staging, peers)?
            {
                moved = true;
                this.turn = queue;
                if !this.table.owners.keeps_turn() {
                    break;
                }
            }
            Ok::<_, Failure>(moved)
        };
        // The last batch may have ended between an announcement and its launch.
        if self.table.owners.keeps_turn() {
            take_turn(self, self.turn)?;
        }
        for _ in 0..size.saturating_mul(STEPS_PER_SUBMISSION) {
            let mut moved = false;
            for queue in self.turn.round() {
                moved |= take_turn(self, queue)?;
            }
            if !moved {
                break;
            }
        }
        for queue in QueueId::all() {
            if self.table.is_unmarked(queue) {
                self.table.mark(queue, batch);
            }
        }
        Ok(())
    }

    /// Reads a copy of the status block.
    pub(super) fn observe(&mut self, status: &[u8], staging: &mut Staging, outbox: &mut Outbox) {
        for (id, queue) in QueueId::all().zip(&mut self.table.states) {
            let shown =
                self.table.layout.read(status, Word::Progress(id)).max(staging.observe(id, status));
            queue.finished = shown.clamp(queue.finished, queue.launches);
            // The words of the block are read in no order, so a stamp can lag its progress.
            let time = |stamp: &Stamp| self.table.layout.read(status, Word::Stamp(stamp.index));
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
        self.table.reassign_displaced();
    }

    pub(super) fn latest_kernels(&self) -> Launches {
        self.table.states.each_ref().map(|queue| queue.latest_kernel)
    }

    pub(super) fn finished(&self) -> Launches {
        self.table.states.each_ref().map(|queue| queue.finished)
    }

    pub(super) fn completed(&self) -> [u64; QUEUES] {
        self.table.states.each_ref().map(|queue| queue.completed)
    }

    /// Whether all that was submitted is over.
    pub(super) fn has_drained(&self) -> bool {
        self.table.states.iter().all(QueueState::has_drained)
    }

    /// Whether a queue holds a command, and a batch with so much room left can take a step of it.
    fn has_work_within(&self, queue: QueueId, room: usize) -> bool {
        let Some(next) = self.table[queue].held.front() else { return false };
        // Each queue that gets work also needs room for its progress kernel. A replay may give its
        // work to another queue than its own.
        let lends = matches!(next, Command::Gpu(GpuOp::Replay { lent, .. }) if !lent.is_empty());
        let others = QueueId::all()
            .filter(|&other| (lends || other != queue) && self.table.is_unmarked(other))
            .count();
        others + 2 <= room
    }

    /// Takes a queue one launch further, or past one wait. Says whether it could.
    fn step(
        &mut self,
        id: QueueId,
        batch: &mut VecDeque<Submission>,
        staging: &mut Staging,
        peers: &PeerProgress,
    ) -> Result<bool, Failure> {
        let queue = &self.table[id];
        let on = self.table.driver_queue(id);
        let can_go =
            |command: &&Command| matches!(command, Command::Wait(..)) || self.table.has_room(id);
        let is_free = |command: &&Command| self.hold.allows(command);
        let Some(command) = queue.held.front().filter(can_go).filter(is_free) else {
            return Ok(false);
        };
        let cost = command.cost();
        let mut copied = 0;
        let mut effect = None;
        let mut copy = |step: Option<CopyLaunch>, total: u64| {
            let CopyLaunch { kernel, len, empties } = step?;
            copied = (queue.copied + len) % total;
            effect = empties.map(Effect::Empties);
            Some(Submission::Builtin(on, kernel))
        };
        let submission = match *command {
            Command::Gpu(GpuOp::Replay { cached_graph, lent }) => {
                let Some(replay) = &mut self.replays[id.index()] else {
                    let replay = Replay::start(id, lent, &mut self.table, batch);
                    self.replays[id.index()] = Some(Box::new(replay));
                    return Ok(true);
                };
                let graph = self.cached_graphs.finished(cached_graph)?;
                let outcome = replay.advance(graph, &mut self.table, batch);
                let over = outcome == Advance::Over;
                self.replays[id.index()].take_if(|_| over);
                return Ok(self.table[id].pass_if(over, cost) || outcome == Advance::Moved);
            }
            // A large launch could keep the pipeline's kernels off their units.
            Command::Gpu(GpuOp::Patch(all)) if all.isolation != Isolation::Preempting => {
                let part = all.part(queue.copied);
                copied = (queue.copied + u64::from(part.count)) % u64::from(all.count.max(1));
                Some(Submission::Builtin(on, Builtin::Patch(part)))
            }
            Command::Gpu(ref op) => {
                Submission::of(on, op.clone(), self.table.layout.scratch_of(id))
            }
            Command::Write(cached_graph, ref part) => {
                self.cached_graphs.write(cached_graph, part.clone())?;
                // It counts as a submission, which bounds the work of planning a batch.
                batch.push_back(Submission::Builtin(COVER, Builtin::NoOp));
                return Ok(self.table[id].pass_if(true, cost));
            }
            Command::Upload(to) => copy(staging.copy_in(id, to, queue.copied), to.bytes()),
            Command::Download(from) => {
                copy(staging.copy_out(id, from, queue.copied, queue.launches + 1), from.bytes())
            }
            Command::Mark => Some(Submission::Builtin(on, self.table.marker(id, None))),
            Command::Stamp if !self.stamp_credit.take(id, 1) => None,
            Command::Stamp => self.free_stamps.pop().map(|stamp| {
                effect = Some(Effect::Stamps(stamp));
                Submission::Builtin(on, self.table.marker(id, Some(stamp)))
            }),
            Command::Send(peer_channel, slot, from) => staging
                .send((id, queue.launches + 1), peer_channel, slot, from)
                .map(|kernel| Submission::Builtin(on, kernel)),
            Command::Receive(peer_channel, slot, to) => staging
                .receive(peer_channel, slot, to)
                .map(|kernel| Submission::Builtin(on, kernel)),
            Command::Wait(other, count) => {
                let over = self.table.wait(id, (other, count), batch);
                return Ok(self.table[id].pass_if(over, cost));
            }
            Command::WaitForPeer(peer_channel, other, count) => {
                let over = peers.has_completed(peer_channel, other, count);
                return Ok(self.table[id].pass_if(over, cost));
            }
        };
        let Some(submission) = submission else { return Ok(false) };
        if self.table.announce(id, &submission, batch) {
            return Ok(true);
        }
        self.table.submit(id, submission, batch);
        let queue = &mut self.table[id];
        queue.effects.extend(effect.map(|effect| (queue.launches, effect)));
        queue.copied = copied;
        queue.pass_if(copied == 0, cost);
        Ok(true)
    }
}
