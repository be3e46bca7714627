//! Stream order: when an operation may be sent, and when it has settled.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::downloads::Downloads;
use super::processes::{ProcessId, Processes};
use super::queues::Queues;
use super::uploads::Uploads;
use crate::arena::Arena;
use crate::device::DeviceAddr;
use crate::failure::{Failure, ensure};
use crate::limits::{PROCESS_OPS, STREAM_OPS, STREAM_OPS_ASSURED, STREAMS};
use crate::message::Command;
use crate::program::{Notice, Op, Point, StreamId};
use crate::record::QueueId;

/// A process's limits allow no more than this. Each of its streams is a call or a step behind.
const MOST_OPS: u64 = PROCESS_OPS + STREAM_OPS + STREAM_OPS_ASSURED * STREAMS as u64;

/// What operations act on.
pub(super) struct Parts {
    pub(super) processes: Processes,
    pub(super) arena: Arena<ProcessId>,
    pub(super) queues: Queues,
    pub(super) uploads: Uploads,
    pub(super) downloads: Downloads,
}

type Key = (ProcessId, StreamId);

#[derive(Default)]
pub(super) struct Streams {
    all: BTreeMap<Key, Stream>,
    /// Streams with unsent operations, in the order of their turns.
    waiting: VecDeque<Key>,
    /// Streams with operations in flight.
    flying: BTreeSet<Key>,
    usage: BTreeMap<ProcessId, Usage>,
}

#[derive(Default)]
struct Usage {
    streams: usize,
    ops: u64,
    /// The process has failed or gone. Its memory is freed once its last operation has settled.
    abandoned: bool,
}

#[derive(Default)]
struct Stream {
    unsent: VecDeque<Op>,
    flight: VecDeque<Sent>,
    settled: u64,
    /// Chosen afresh whenever nothing is in flight.
    queue: QueueId,
    call: Call,
    destroyed: bool,
}

/// The state of an [`Op::Call`] at the front of a stream.
#[derive(Clone, Copy, Default, PartialEq)]
enum Call {
    #[default]
    Undue,
    Running,
    Returned,
}

/// What an operation in flight needs in order to settle.
#[derive(Default)]
struct Sent {
    /// The stream's latest command, up to this operation.
    command: u64,
    /// For a download, the end of its bytes in the queue's stream of data.
    delivered: u64,
    after: Option<Point>,
    frees: Option<DeviceAddr>,
}

impl Streams {
    pub(super) fn enqueue(
        &mut self,
        process: ProcessId,
        id: StreamId,
        op: Op,
    ) -> Result<(), Failure> {
        if let Op::Wait(point) = &op {
            let enqueued = self
                .all
                .get(&(process, point.stream))
                .is_none_or(|other| point.count <= other.enqueued());
            ensure(enqueued, "a wait for an operation that is not enqueued")?;
        }
        let usage = self.usage.entry(process).or_default();
        let stream = self.all.entry((process, id)).or_insert_with(|| {
            usage.streams += 1;
            Stream::default()
        });
        // A destroyed stream lingers while it has operations, so it counts among those.
        ensure(
            usage.ops < MOST_OPS && usage.streams <= STREAMS + usage.ops as usize,
            "too many streams or operations",
        )?;
        usage.ops += 1;
        if stream.unsent.is_empty() {
            self.waiting.push_back((process, id));
        }
        stream.unsent.push_back(op);
        Ok(())
    }

    pub(super) fn destroy(&mut self, process: ProcessId, id: StreamId) {
        if let Some(stream) = self.all.get_mut(&(process, id)) {
            stream.destroyed = true;
            self.sweep((process, id));
        }
    }

    pub(super) fn returned(&mut self, process: ProcessId, id: StreamId) -> Result<(), Failure> {
        let stream = self.all.get_mut(&(process, id)).filter(|stream| stream.call == Call::Running);
        stream.ok_or_else(|| Failure::Protocol("a return from no host function".into()))?.call =
            Call::Returned;
        Ok(())
    }

    pub(super) fn abandon(&mut self, process: ProcessId, parts: &mut Parts) {
        self.waiting.retain(|key| key.0 != process);
        self.usage.entry(process).or_default().abandoned = true;
        let range = (process, StreamId(0))..=(process, StreamId(u64::MAX));
        for key in self.all.range(range).map(|(key, _)| *key).collect::<Vec<_>>() {
            self.all.entry(key).and_modify(|stream| stream.unsent.clear());
            self.destroy(process, key.1);
        }
        self.bury(process, parts);
    }

    /// Gives each waiting stream one turn, while there is room. Says whether any moved.
    pub(super) fn dispatch(&mut self, parts: &mut Parts) -> bool {
        let mut moved = false;
        for _ in 0..self.waiting.len() {
            let Some(key) = self.waiting.pop_front_if(|_| parts.queues.has_room()) else { break };
            let sent = self.send(key, parts);
            if self.all.get(&key).is_some_and(|stream| !stream.unsent.is_empty()) {
                self.waiting.push_back(key);
            }
            // One that needed no command settles now, with no word from the server.
            if sent && self.settle_one(key, parts) {
                self.settle(parts);
            }
            moved |= sent;
        }
        moved
    }

    pub(super) fn settle(&mut self, parts: &mut Parts) {
        let mut moved = true;
        while std::mem::take(&mut moved) {
            for key in self.flying.iter().copied().collect::<Vec<_>>() {
                moved |= self.settle_one(key, parts);
            }
        }
    }

    /// Sends a stream's next operation if it may go.
    fn send(&mut self, key @ (process, id): Key, parts: &mut Parts) -> bool {
        let Some((stream, op)) =
            self.all.get(&key).and_then(|stream| Some((stream, stream.unsent.front()?)))
        else {
            return false;
        };
        let point = Point { stream: id, count: stream.settled + stream.flight.len() as u64 + 1 };
        let latest = stream.flight.back();
        let queue = latest.map_or_else(|| parts.queues.least_busy(), |_| stream.queue);
        let mut sent = Sent { command: latest.map_or(0, |sent| sent.command), ..Sent::default() };
        let command = match op {
            Op::Gpu(op) => Some(Command::Gpu(op.clone())),
            Op::Upload { after_downloads: true, .. } | Op::Call if latest.is_some() => {
                return false;
            }
            Op::Upload { to, .. } => Some(Command::Upload(*to)),
            Op::Download { from, .. } => Some(Command::Download(*from)),
            Op::Stamp => Some(Command::Stamp),
            Op::Wait(awaited) => match self.unsettled(process, *awaited) {
                None => None,
                Some((other, index)) => {
                    let Some(target) = other.flight.get(index) else { return false };
                    sent.after = Some(*awaited);
                    let done = parts.queues.is_complete(other.queue, target.command);
                    (!done).then_some(Command::Wait(other.queue, target.command))
                }
            },
            Op::Call if stream.call == Call::Returned => None,
            Op::Call => {
                if stream.call == Call::Undue {
                    parts.processes.tell(process, Notice::Call(point));
                    self.all.entry(key).and_modify(|stream| stream.call = Call::Running);
                }
                return false;
            }
            Op::Free(_) => None,
        };
        if let Some(command) = command {
            let Some(number) = parts.queues.send(queue, command) else { return false };
            sent.command = number;
        }
        match *op {
            Op::Upload { transfer, to, .. } => {
                parts.uploads.expect(queue, process, transfer, to.bytes())
            }
            Op::Download { transfer, from } => {
                sent.delivered = parts.downloads.expect(queue, process, transfer, from.bytes());
            }
            Op::Stamp => parts.queues.expect_stamp(queue, process, point),
            Op::Free(addr) => sent.frees = Some(addr),
            Op::Gpu(_) | Op::Wait(_) | Op::Call => {}
        }
        if self.flying.insert(key) {
            parts.queues.join(queue);
        }
        self.all.entry(key).and_modify(|stream| {
            stream.unsent.pop_front();
            stream.flight.push_back(sent);
            (stream.queue, stream.call) = (queue, Call::Undue);
        });
        true
    }

    /// The stream of a point that has not settled, and the point's place in its flight.
    fn unsettled(&self, process: ProcessId, point: Point) -> Option<(&Stream, usize)> {
        let stream = self.all.get(&(process, point.stream))?;
        Some((stream, point.count.checked_sub(stream.settled + 1)? as usize))
    }

    fn settle_one(&mut self, key @ (process, id): Key, parts: &mut Parts) -> bool {
        let Some(stream) = self.all.get(&key) else { return false };
        let is_done = |sent: &&Sent| {
            parts.queues.is_complete(stream.queue, sent.command)
                && parts.downloads.has_delivered(stream.queue, sent.delivered)
                && sent.after.is_none_or(|point| self.unsettled(process, point).is_none())
        };
        let count = stream.flight.iter().take_while(is_done).count();
        let Some(stream) = self.all.get_mut(&key).filter(|_| count > 0) else { return false };
        for addr in stream.flight.drain(..count).filter_map(|sent| sent.frees) {
            parts.arena.free(addr, process);
        }
        stream.settled += count as u64;
        parts.processes.tell(process, Notice::Settled(Point { stream: id, count: stream.settled }));
        self.usage.entry(process).and_modify(|usage| usage.ops -= count as u64);
        if stream.flight.is_empty() {
            parts.queues.leave(stream.queue);
            self.flying.remove(&key);
            self.sweep(key);
            self.bury(process, parts);
        }
        true
    }

    /// Forgets a destroyed stream that has no work left.
    fn sweep(&mut self, key: Key) {
        if self
            .all
            .get(&key)
            .is_some_and(|stream| stream.destroyed && stream.enqueued() == stream.settled)
        {
            self.all.remove(&key);
            self.usage.entry(key.0).and_modify(|usage| usage.streams -= 1);
        }
    }

    /// Frees the memory of an abandoned process that has no work left.
    fn bury(&mut self, process: ProcessId, parts: &mut Parts) {
        if self.usage.get(&process).is_some_and(|usage| usage.abandoned && usage.streams == 0) {
            self.usage.remove(&process);
            parts.arena.free_all(process);
        }
    }
}

impl Stream {
    fn enqueued(&self) -> u64 {
        self.settled + (self.flight.len() + self.unsent.len()) as u64
    }
}
