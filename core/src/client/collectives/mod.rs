//! Collectives: the client matches the ranks' calls, and turns them into copies between GPUs and
//! reductions.
//!
//! A group *opens* when its turn comes in its stream. Like a kept upload it then has a queue, counts as
//! in flight, and holds back what must follow it. It *closes* once its last command has been sent. No
//! command is sent for a call until its partners' groups are open too, so nothing on a server ever waits
//! for a rank, and an observer sees only the lanes that run anyway.
//!
//! | file | job |
//! | --- | --- |
//! | `meetings` | gathers the ranks of new communicators |
//! | `communicator` | matches the calls of one |
//! | `plan` | says what moves where for matched calls |
//! | `groups` | sends those commands, in an order that cannot deadlock and keeps the lanes full |
//! | `waits` | looks at the groups that wait, for the next two |
//! | `buffers` | holds the inputs of calls that need nothing from the ranks that they wait for |
//! | `deadlocks` | finds ranks that wait for each other |
//!
//! A communicator *breaks* when a call can never be matched, or a rank leaves in the midst of one. Its
//! ranks are told, and their groups are then *held*: they neither close nor settle. A rank that leaves
//! within [`ABORT_WAIT`] goes on with undefined results, as under NCCL. Otherwise its process fails.

mod buffers;
mod communicator;
mod deadlocks;
mod groups;
mod meetings;
mod plan;
mod waits;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use self::buffers::Budget;
pub(super) use self::buffers::Buffer;
use self::communicator::{Communicator, Rank};
use self::deadlocks::Deadlocks;
pub(super) use self::groups::GroupId;
use self::groups::Groups;
use self::meetings::{Guest, Meetings, Name, Outcome};
use super::Client;
use super::diagnostics::{WaitReason, Waiter};
use super::gpu::Gpu;
use super::peer_copies::PeerCopies;
use super::processes::{ProcessId, Processes};
use super::resources::Resources;
use super::streams::StreamKey;
use crate::collective::{Breakage, Call, FACTORS_BYTES, Join, Meeting, MemberId, Position};
use crate::device::{Extent, Region};
use crate::failure::{Failure, Violation, ensure};
use crate::limits::{ABORT_WAIT, COMMUNICATORS, GPUS, GROUP_CALLS};
use crate::program::{Notice, StreamId};
use crate::record::{COPY_ALIGNMENT, QueueId};

type Member = (ProcessId, MemberId);
/// A communicator's number, which is never used again, and a rank of it.
type Seat = (u64, u8);

#[derive(Default)]
pub(super) struct Collectives {
    /// `None` for one that is in a meeting, or whose meeting has failed.
    members: BTreeMap<Member, Option<Seat>>,
    meetings: Meetings,
    communicators: BTreeMap<u64, Communicator>,
    made: u64,
    groups: Groups,
    budget: Budget,
    deadlocks: Deadlocks,
    now: Duration,
    next_buffering: Duration,
    next_search: Duration,
}

impl Collectives {
    pub(super) fn join(
        &mut self,
        process: ProcessId,
        Join { member, meeting, gpu, scratch }: Join,
        processes: &mut Processes,
    ) -> Result<(), Failure> {
        let member = (process, member);
        let is_new = !self.members.contains_key(&member);
        let has_room = self.members_of(process).count() < COMMUNICATORS;
        let (name, Position { rank, ranks }, colour, key) = match meeting {
            Meeting::Named { name, ranks, rank } => {
                (Name::Given(name), Position { rank, ranks }, Some(0), 0)
            }
            Meeting::Split { parent, colour, key } => {
                let (number, position) = self.position((process, parent))?;
                let split = self.communicator(number).count_split(position.rank);
                (Name::Split(number, split), position, colour, key)
            }
            Meeting::Shrink { parent, excluded } => {
                let (number, Position { rank, ranks }) = self.position((process, parent))?;
                let kept = |end: u8| (0..end).filter(|it| excluded >> it & 1 == 0).count() as u8;
                let position = Position { rank: kept(rank), ranks: kept(ranks) };
                (Name::Shrink(number, excluded), position, Some(0), 0)
            }
        };
        let least = FACTORS_BYTES + u64::from(ranks.saturating_sub(1)) * COPY_ALIGNMENT;
        let has_scratch = scratch.len >= least && scratch.addr.0.is_multiple_of(COPY_ALIGNMENT);
        let is_sound = colour.is_none() || is_new && has_room && has_scratch;
        let fits = rank < ranks && ranks <= GPUS && self.meetings.has_room();
        ensure(is_sound && fits, Violation::MalformedCollective)?;
        self.members.extend(colour.map(|_| (member, None)));
        let guest = Guest { rank: Rank::new(member, gpu, scratch), colour, key };
        let outcomes = self.meetings.arrive(name, Position { rank, ranks }, guest, self.now);
        self.conclude(outcomes, processes);
        self.end_hopeless_meetings(processes);
        Ok(())
    }

    /// Takes a rank out of its communicator or its meeting. Its calls that have not been made never are.
    pub(super) fn leave(
        &mut self,
        member: Member,
        why: fn(u8) -> Breakage,
        processes: &mut Processes,
    ) {
        if let Some((number, rank)) = self.members.remove(&member).flatten() {
            let is_busy = self.groups.has((number, rank));
            let is_needed = self.communicator(number).leave(rank, why(rank));
            if is_busy || is_needed {
                self.break_up(number, why(rank), processes);
                self.break_dependents(processes);
            }
            self.end_hopeless_meetings(processes);
            if self.communicator(number).members().next().is_none() {
                self.communicators.remove(&number);
            }
        } else {
            let outcomes = self.meetings.leave(member, why);
            self.conclude(outcomes, processes);
        }
    }

    pub(super) fn abandon(&mut self, process: ProcessId, processes: &mut Processes) {
        for member in self.members_of(process).collect::<Vec<_>>() {
            self.leave(member, Breakage::Ended, processes);
        }
    }

    /// The workers have gone, and every process that had a group open fails.
    pub(super) fn reset(&mut self) {
        self.groups.reset();
        self.communicators.values_mut().for_each(Communicator::reset);
    }

    /// Checks and notes a group as it is enqueued. One thread may abort a communicator as another calls on
    /// it, so the calls of ranks that have left are only taken out.
    pub(super) fn admit(
        &mut self,
        (process, stream): (ProcessId, StreamId),
        calls: &mut Vec<Call>,
        gpu: &Gpu,
    ) -> Result<(), Failure> {
        let malformed = Violation::MalformedCollective;
        ensure(calls.len() <= GROUP_CALLS && !stream.is_urgent(), malformed)?;
        calls.retain(|call| self.members.contains_key(&(process, call.member)));
        let mut seats = BTreeSet::new();
        for call in calls {
            let (number, position) = self.position((process, call.member))?;
            seats.insert((number, position.rank));
            let rank = self.communicators[&number].rank(position.rank);
            ensure(rank.gpu == stream.gpu() && call.bytes > 0, malformed)?;
            let [read, written] = call.lengths(position).ok_or(malformed)?;
            let buffers = [(call.from, read), (call.to, written)];
            let buffers = buffers.map(|(addr, len)| Extent { addr, len });
            let all = buffers.into_iter().chain([rank.scratch]).chain(call.factor_extent());
            let mut used = all.filter(|it| it.len > 0);
            used.try_for_each(|it| gpu.check_region(&Region::linear(it.addr, it.len)))?;
        }
        for (number, rank) in seats {
            self.communicator(number).rank_mut(rank).pending.push_back((process, stream));
        }
        Ok(())
    }

    /// Takes a group whose turn has come in a queue. Its data will move in pieces of this size.
    pub(super) fn open(
        &mut self,
        (stream, queue): (StreamKey, QueueId),
        calls: &[Call],
        piece_bytes: u64,
        processes: &mut Processes,
    ) -> GroupId {
        let group = self.groups.open(stream, queue, self.now);
        for call in calls {
            let Some(&Some(seat @ (number, rank))) = self.members.get(&(stream.0, call.member))
            else {
                continue;
            };
            self.groups.add_seat(group, seat);
            if self.communicator(number).broken.is_some() {
                continue;
            }
            self.groups.count_unmatched(group, 1);
            match self.communicator(number).offer((rank, group), *call, piece_bytes) {
                Ok(released) => self.groups.release(number, released),
                Err(why) => self.break_up(number, why, processes),
            }
        }
        self.break_dependents(processes);
        group
    }

    /// Whether a group may neither close nor settle, since its results would be wrong.
    pub(super) fn holds(&self, group: GroupId) -> bool {
        self.breakage_of(group).is_some()
    }

    /// The processes of such groups.
    pub(super) fn held_processes(&self) -> impl Iterator<Item = ProcessId> {
        self.groups.owners().filter(|&(group, _)| self.holds(group)).map(|(_, process)| process)
    }

    /// Forgets a group that has settled.
    pub(super) fn end(&mut self, group: GroupId, peer_copies: &mut PeerCopies) {
        self.groups.end(group, peer_copies);
    }

    /// A process that waits for other ranks.
    pub(super) fn waiter(&self) -> Option<Waiter> {
        let joining = self.meetings.waiter().map(|(process, id)| (process, id.0));
        let (process, number) = joining.or_else(|| self.groups.waiter())?;
        Some((process, WaitReason::Ranks, number))
    }

    /// Gives an open group's stream and queue, and its last command or zero.
    fn close(&mut self, group: GroupId) -> (StreamKey, QueueId, u64) {
        let last @ (stream, ..) = self.groups.close(group);
        for (number, rank) in self.groups.seats(group) {
            let Some(communicator) = self.communicators.get_mut(&number) else { continue };
            let pending = &mut communicator.rank_mut(rank).pending;
            pending.iter().position(|&it| it == stream).and_then(|index| pending.remove(index));
        }
        last
    }

    /// Lets time pass.
    fn poll(&mut self, now: Duration, processes: &mut Processes) {
        self.now = now;
        let outcomes = self.meetings.expire(now);
        self.conclude(outcomes, processes);
    }

    /// A process whose group has been held for too long.
    fn overdue(&self) -> Option<(ProcessId, Failure)> {
        let now = self.now;
        self.groups.owners().find_map(|(group, process)| {
            let (why, since) = self.breakage_of(group)?;
            (now - *since >= ABORT_WAIT).then(|| (process, Failure::Collective(why.to_string())))
        })
    }

    fn breakage_of(&self, group: GroupId) -> Option<&(Breakage, Duration)> {
        self.groups.seats(group).find_map(|(number, rank)| {
            let communicator = self.communicators.get(&number)?;
            communicator.broken.as_ref().filter(|_| communicator.rank(rank).gone.is_none())
        })
    }

    fn break_up(&mut self, number: u64, why: Breakage, processes: &mut Processes) {
        let now = self.now;
        let communicator = self.communicator(number);
        if communicator.broken.is_some() {
            return;
        }
        for (process, member) in communicator.members() {
            processes.tell(process, Notice::Member(member, Err(why.clone())));
        }
        communicator.broken = Some((why, now));
        for group in communicator.take_unmatched() {
            self.groups.count_unmatched(group, -1);
        }
        self.groups.cancel(number);
    }

    /// A held group that had closed has let its stream go on, perhaps with the zeros that stand for a dead
    /// rank's uploads. So this breaks the communicators to which those could be passed on.
    fn break_dependents(&mut self, processes: &mut Processes) {
        while self.communicators.values().any(|it| it.broken.is_some()) {
            let works =
                |(it, _): &Seat| self.communicators.get(it).is_some_and(|it| it.broken.is_none());
            let mut held = self.groups.closed().filter(|&group| self.holds(group));
            let found = held.find_map(|group| self.groups.seats_after(group).find(works));
            drop(held);
            let Some((number, rank)) = found else { return };
            self.break_up(number, Breakage::Spoiled(rank), processes);
        }
    }

    /// Ends the meetings that wait for a rank of their parent which has gone.
    fn end_hopeless_meetings(&mut self, processes: &mut Processes) {
        let gone = |parent: u64| {
            let ranks = self.communicators.get(&parent).map(Communicator::ranks);
            ranks.unwrap_or_default().iter().map(|rank| rank.gone.clone()).collect()
        };
        let outcomes = self.meetings.end_hopeless(gone);
        self.conclude(outcomes, processes);
    }

    fn conclude(&mut self, outcomes: Vec<Outcome>, processes: &mut Processes) {
        for Outcome { ranks, failure } in outcomes {
            self.made += 1;
            let count = ranks.len() as u8;
            for (rank, &Rank { member, .. }) in (0..).zip(&ranks) {
                let answer = failure.clone().map_or(Ok(Position { rank, ranks: count }), Err);
                let seat = answer.is_ok().then_some((self.made, rank));
                self.members.entry(member).and_modify(|it| *it = seat);
                processes.tell(member.0, Notice::Member(member.1, answer));
            }
            if failure.is_none() {
                self.communicators.insert(self.made, Communicator::new(ranks));
            }
        }
    }

    fn members_of(&self, process: ProcessId) -> impl Iterator<Item = Member> {
        let all = self.members.range((process, MemberId(0))..=(process, MemberId(u64::MAX)));
        all.map(|(&member, _)| member)
    }

    fn position(&self, member: Member) -> Result<(u64, Position), Violation> {
        let seat = self.members.get(&member).copied().flatten();
        let (number, rank) = seat.ok_or(Violation::MalformedCollective)?;
        Ok((number, Position { rank, ranks: self.communicators[&number].ranks().len() as u8 }))
    }

    fn communicator(&mut self, number: u64) -> &mut Communicator {
        self.communicators.get_mut(&number).expect("a communicator lasts as long as its members")
    }
}

impl Client {
    /// Sends what the open groups may, and closes those that are done. Says whether anything moved.
    pub(super) fn dispatch_collectives(&mut self) -> bool {
        if self.resources.collectives.groups.is_empty() {
            return false;
        }
        let mut groups = std::mem::take(&mut self.resources.collectives.groups);
        let moved = groups.dispatch(&mut self.resources);
        let collectives = &mut self.resources.collectives;
        collectives.groups = groups;
        let done = collectives.groups.all_sent().find(|&group| !collectives.holds(group));
        let Some((stream, queue, command)) = done.map(|it| collectives.close(it)) else {
            return moved;
        };
        self.resources.gpus[stream.1.gpu().index()].queues.close_group(queue);
        self.streams.close(stream, command, &mut self.resources);
        true
    }

    /// Looks at the groups that wait. Fails the processes that wait for a broken communicator, and have had
    /// their time to abort it.
    pub(super) fn watch_collectives(&mut self, now: Duration) {
        let Resources { collectives, processes, params, .. } = &mut self.resources;
        collectives.poll(now, processes);
        collectives.break_deadlocks(&self.streams, processes);
        if collectives.buffer(&params.schedule) {
            self.dispatch();
        }
        while let Some((process, failure)) = self.resources.collectives.overdue() {
            self.reject(process, failure);
            self.advance();
        }
    }
}
