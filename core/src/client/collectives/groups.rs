//! The groups that are in flight, and the order in which their commands are sent.
//!
//! All of a group's commands go to one queue, which keeps them in order with no wait. A step is *begun* in
//! its target's order, and for a piece that sends the copy-out and takes a slot. The target then sends
//! its own half of each begun step. That needs no further slot, so every slot comes back.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::iter::Peekable;
use std::time::Duration;

use super::Seat;
use super::buffers::Buffer;
use super::communicator::Released;
use super::plan::{Flow, Step};
use crate::client::peer_copies::{PeerCopies, Ticket};
use crate::client::processes::ProcessId;
use crate::client::resources::{Resources, StreamOp};
use crate::client::streams::StreamKey;
use crate::device::{GpuId, Region};
use crate::program::{Op, Point};
use crate::record::QueueId;

/// No number is used twice.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::client) struct GroupId(u64);

#[derive(Default)]
pub(super) struct Groups {
    open: BTreeMap<GroupId, Group>,
    /// Those that have sent their last command, and have yet to settle.
    closed: BTreeMap<GroupId, Group>,
    /// For each target, its lines in the order of their turns.
    lines: BTreeMap<GroupId, VecDeque<Line>>,
    numbers: u64,
}

struct Group {
    stream: StreamKey,
    queue: QueueId,
    opened: Duration,
    seats: BTreeSet<Seat>,
    /// Its calls that wait for partners.
    unmatched: isize,
    /// The flows that it is the target of, and those that it is a source of.
    flows: isize,
    begun: VecDeque<Begun>,
    /// For each exchange, the bytes of its share that it has sent the commands for.
    produced: BTreeMap<u64, u64>,
    /// For each exchange, the bytes that it has sent the copy-outs for.
    sent: BTreeMap<u64, u64>,
    /// The copy-ins that are not known to be complete, and whose slots they have.
    receiving: VecDeque<(u64, Ticket)>,
    /// Whether a piece that it sends or receives has found no slot.
    is_backlogged: bool,
    /// Its latest, or zero.
    command: u64,
}

/// The flows of one target and origin that have steps to begin, oldest first.
struct Line {
    origin: Option<GpuId>,
    flows: VecDeque<Running>,
}

/// What became of a line's turn.
#[derive(PartialEq)]
enum Turn {
    Taken,
    /// It waits for a step of another line.
    Passed,
    /// It waits for a slot, or for room for a command.
    Kept,
}

struct Running {
    communicator: u64,
    /// Numbers the matched calls that it is for.
    exchange: u64,
    /// Its sources, and its target.
    groups: Vec<GroupId>,
    steps: Peekable<Box<dyn Iterator<Item = Step> + Send>>,
}

enum Begun {
    Send(StreamOp),
    Produced { exchange: u64, bytes: u64 },
}

impl Groups {
    pub(super) fn is_empty(&self) -> bool {
        self.open.is_empty() && self.closed.is_empty()
    }

    /// The workers have gone, and every group with them.
    pub(super) fn reset(&mut self) {
        *self = Self { numbers: self.numbers, ..Self::default() };
    }

    pub(super) fn open(&mut self, stream: StreamKey, queue: QueueId, now: Duration) -> GroupId {
        self.numbers += 1;
        let (seats, begun, produced, sent, receiving) = Default::default();
        let group = Group {
            stream,
            queue,
            opened: now,
            seats,
            unmatched: 0,
            flows: 0,
            begun,
            produced,
            sent,
            receiving,
            is_backlogged: false,
            command: 0,
        };
        self.open.insert(GroupId(self.numbers), group);
        GroupId(self.numbers)
    }

    pub(super) fn add_seat(&mut self, group: GroupId, seat: Seat) {
        self.open.entry(group).and_modify(|group| _ = group.seats.insert(seat));
    }

    pub(super) fn count_unmatched(&mut self, group: GroupId, change: isize) {
        self.open.entry(group).and_modify(|group| group.unmatched += change);
    }

    /// Has a group download an input of its own.
    pub(super) fn download(&mut self, group: GroupId, from: Region, to: Buffer) {
        let step = Begun::Send(StreamOp::Buffer(from, to));
        self.open.entry(group).and_modify(|group| group.begun.push_back(step));
    }

    /// Takes calls that wait no longer, and starts their flows.
    pub(super) fn release(&mut self, communicator: u64, Released { calls, flows }: Released) {
        calls.into_iter().for_each(|group| self.count_unmatched(group, -1));
        self.numbers += 1;
        for Flow { target, origin, sources: mut groups, steps } in flows {
            groups.push(target);
            count_flow(&mut self.open, &groups, 1);
            let steps = steps.peekable();
            let flow = Running { communicator, exchange: self.numbers, groups, steps };
            let lines = self.lines.entry(target).or_default();
            match lines.iter_mut().find(|line| line.origin == origin) {
                Some(line) => line.flows.push_back(flow),
                None => lines.push_back(Line { origin, flows: [flow].into() }),
            }
        }
    }

    /// Begins no more steps for a communicator.
    pub(super) fn cancel(&mut self, communicator: u64) {
        for Line { flows, .. } in self.lines.values_mut().flatten() {
            let cancelled = flows.iter().filter(|flow| flow.communicator == communicator);
            cancelled.for_each(|flow| count_flow(&mut self.open, &flow.groups, -1));
            flows.retain(|flow| flow.communicator != communicator);
        }
    }

    /// Sends all that may go. Says whether anything did.
    pub(super) fn dispatch(&mut self, resources: &mut Resources) -> bool {
        let mut moved = false;
        self.open.values_mut().for_each(|group| group.is_backlogged = false);
        self.open
            .values_mut()
            .chain(self.closed.values_mut())
            .for_each(|it| it.free_slots(resources));
        loop {
            let mut began = false;
            self.lines.retain(|&target, lines| {
                began |= begin_in_turn(lines, target, &mut self.open, resources);
                !lines.is_empty()
            });
            if !began {
                break;
            }
            moved = true;
        }
        self.open.values_mut().fold(moved, |moved, group| group.send_begun(resources) | moved)
    }

    /// The open ones that have no command left to send.
    pub(super) fn all_sent(&self) -> impl Iterator<Item = GroupId> {
        let is_sent = |it: &Group| it.unmatched == 0 && it.flows == 0 && it.begun.is_empty();
        self.open.iter().filter(move |(_, group)| is_sent(group)).map(|(&id, _)| id)
    }

    /// Gives an open group's stream and queue, and its last command or zero.
    pub(super) fn close(&mut self, id: GroupId) -> (StreamKey, QueueId, u64) {
        let group = self.open.remove(&id).expect("only an open group is closed");
        let last = (group.stream, group.queue, group.command);
        self.closed.insert(id, group);
        last
    }

    pub(super) fn end(&mut self, id: GroupId, peer_copies: &mut PeerCopies) {
        let receiving = self.closed.remove(&id).into_iter().flat_map(|group| group.receiving);
        receiving.for_each(|(_, ticket)| peer_copies.end(ticket));
    }

    /// Whether a rank has a call in flight.
    pub(super) fn has(&self, seat: Seat) -> bool {
        self.open.values().chain(self.closed.values()).any(|group| group.seats.contains(&seat))
    }

    pub(super) fn closed(&self) -> impl Iterator<Item = GroupId> {
        self.closed.keys().copied()
    }

    /// The seats of the groups that a closed one's process has opened since. They may use its results.
    pub(super) fn seats_after(&self, id: GroupId) -> impl Iterator<Item = Seat> {
        let process = self.closed.get(&id).map(|group| group.stream.0);
        let later = self.open.range(id..).chain(self.closed.range(id..));
        let own = later.filter(move |(_, group)| Some(group.stream.0) == process);
        own.flat_map(|(_, group)| group.seats.iter().copied())
    }

    pub(super) fn seats(&self, id: GroupId) -> impl Iterator<Item = Seat> {
        let group = self.open.get(&id).or_else(|| self.closed.get(&id));
        group.into_iter().flat_map(|group| group.seats.iter().copied())
    }

    pub(super) fn owners(&self) -> impl Iterator<Item = (GroupId, ProcessId)> {
        self.open.iter().chain(&self.closed).map(|(&id, group)| (id, group.stream.0))
    }

    /// Those that wait for a partner, oldest first, with their streams and when they opened.
    pub(super) fn waiting(&self) -> impl Iterator<Item = (GroupId, StreamKey, Duration)> {
        let waiting = self.open.iter().filter(|(_, group)| group.unmatched > 0);
        waiting.map(|(&id, group)| (id, group.stream, group.opened))
    }

    /// The owner and the number of the oldest of those.
    pub(super) fn waiter(&self) -> Option<(ProcessId, u64)> {
        self.waiting().next().map(|(id, (process, _), _)| (process, id.0))
    }
}

impl Group {
    fn gpu(&self) -> GpuId {
        self.stream.1.gpu()
    }

    fn free_slots(&mut self, resources: &mut Resources) {
        let queues = &resources.gpus[self.gpu().index()].queues;
        let is_over = |it: &mut (u64, Ticket)| queues.is_complete(self.queue, it.0);
        while let Some((_, ticket)) = self.receiving.pop_front_if(is_over) {
            resources.peer_copies.end(ticket);
        }
    }

    /// Sends its own halves of the steps that have begun. Says whether it sent any.
    ///
    /// A copy-in holds the queue until its piece has crossed, and with it the copy-outs behind it. So while
    /// there is more to send, copy-ins lag. They stop lagging if nothing else would free a slot.
    fn send_begun(&mut self, resources: &mut Resources) -> bool {
        let lag = resources.params.schedule.peers.window as usize / 4;
        let before = self.begun.len();
        let lags = self.is_backlogged && (before > lag || !self.receiving.is_empty());
        while let Some(next) = self.begun.pop_front() {
            let is_sent = match next {
                Begun::Produced { exchange, bytes } => {
                    self.produced.insert(exchange, bytes);
                    true
                }
                Begun::Send(StreamOp::Receive(..)) if lags && self.begun.len() < lag => false,
                Begun::Send(ref step) => self.send(step, resources),
            };
            if !is_sent {
                self.begun.push_front(next);
                break;
            }
        }
        self.begun.len() < before
    }

    /// Sends the command for a step, if it may go.
    fn send(&mut self, step: &StreamOp, resources: &mut Resources) -> bool {
        let (process, stream) = self.stream;
        let has_room = resources.gpus[self.gpu().index()].queues.has_room();
        let send = || resources.send(process, Point { stream, count: 0 }, self.queue, step);
        let Some(sent) = has_room.then(send).flatten() else { return false };
        resources.gpus[self.gpu().index()].queues.set_latest(self.queue, self.stream);
        self.command = sent.command;
        if let StreamOp::Receive(ticket, ..) = *step {
            self.receiving.push_back((sent.command, ticket));
        }
        true
    }
}

/// Begins a target's next step, and says whether it could. A line keeps its turn while it waits for a slot.
/// Otherwise one GPU's pieces would bunch up in the queue, and the others' slots would stay full behind them.
fn begin_in_turn(
    lines: &mut VecDeque<Line>,
    target: GroupId,
    open: &mut BTreeMap<GroupId, Group>,
    resources: &mut Resources,
) -> bool {
    lines.retain(|line| !line.flows.is_empty());
    // A reduction draws on all its sources evenly, and the other lines may be waiting for its results.
    if let Some(reductions) = lines.iter_mut().find(|line| line.origin.is_none()) {
        return begin_next(&mut reductions.flows, target, open, resources) == Turn::Taken;
    }
    for _ in 0..lines.len() {
        let turn = begin_next(&mut lines[0].flows, target, open, resources);
        lines.rotate_left(usize::from(turn != Turn::Kept));
        if turn != Turn::Passed {
            return turn == Turn::Taken;
        }
    }
    false
}

/// Begins the next step of the oldest of some flows, or ends that flow.
fn begin_next(
    flows: &mut VecDeque<Running>,
    target: GroupId,
    open: &mut BTreeMap<GroupId, Group>,
    resources: &mut Resources,
) -> Turn {
    let Some(Running { exchange, groups, steps, .. }) = flows.front_mut() else {
        return Turn::Passed;
    };
    let begun = match steps.peek().cloned() {
        None => {
            count_flow(open, groups, -1);
            flows.pop_front();
            return Turn::Taken;
        }
        Some(Step::Work(op)) => Begun::Send(StreamOp::Op(Op::Gpu(op))),
        Some(Step::Upload(to, bytes)) => Begun::Send(StreamOp::Unbuffer(to, bytes)),
        Some(Step::Produced(bytes)) => Begun::Produced { exchange: *exchange, bytes },
        Some(Step::Sent(bytes)) if open[&target].sent.get(exchange) < Some(&bytes) => {
            return Turn::Passed;
        }
        Some(Step::Sent(_)) => {
            steps.next();
            return Turn::Taken;
        }
        Some(Step::Piece { source, from, to, needs }) => {
            let there = open[&target].gpu();
            let source = open.get_mut(&source).expect("a group stays open for its flows");
            if source.produced.get(exchange).copied().unwrap_or(0) < needs {
                return Turn::Passed;
            }
            let ticket = resources.peer_copies.ticket();
            if !source.send(&StreamOp::Send(ticket, from, there), resources) {
                source.is_backlogged = true;
                open.entry(target).and_modify(|target| target.is_backlogged = true);
                return Turn::Kept;
            }
            *source.sent.entry(*exchange).or_default() += from.bytes();
            Begun::Send(StreamOp::Receive(ticket, Region { addr: to, ..from }, source.gpu()))
        }
    };
    steps.next();
    open.entry(target).and_modify(|target| target.begun.push_back(begun));
    Turn::Taken
}

fn count_flow(open: &mut BTreeMap<GroupId, Group>, groups: &[GroupId], change: isize) {
    for &group in groups {
        open.entry(group).and_modify(|group| group.flows += change);
    }
}
