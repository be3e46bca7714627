//! What holds each stream up, for the parts that end waits which would otherwise last for ever.

use std::collections::{BTreeMap, BTreeSet};

use super::{StreamKey, StreamState, Streams};
use crate::client::gpu::Gpu;
use crate::client::keep::OPEN;
use crate::client::processes::ProcessId;
use crate::client::resources::{InFlight, Resources, StreamOp};
use crate::failure::{Failure, Violation, ensure};
use crate::limits::STREAMS;
use crate::program::{Op, Point};

impl Streams {
    /// Takes a [`Request::HoldsBranches`](crate::program::Request::HoldsBranches).
    pub(in crate::client) fn note_holding(
        &mut self,
        process: ProcessId,
        start: Point,
        end: u64,
    ) -> Result<(), Failure> {
        let Some(stream) = self.all.get_mut(&(process, start.stream)) else { return Ok(()) };
        ensure(end <= stream.enqueued(), Violation::InvalidWait)?;
        let start = start.count.max(stream.holding.back().map_or(stream.settled, |it| it.end));
        stream.holding.extend((start < end).then_some(start..end));
        Ok(())
    }

    /// Takes a [`Request::HoldsDependants`](crate::program::Request::HoldsDependants).
    pub(in crate::client) fn note_dependants(
        &mut self,
        process: ProcessId,
        Point { stream, count }: Point,
    ) -> Result<(), Failure> {
        let Some(stream) = self.all.get_mut(&(process, stream)) else { return Ok(()) };
        ensure(count <= stream.enqueued(), Violation::InvalidWait)?;
        let is_new = count > *stream.with_dependants.back().unwrap_or(&stream.settled);
        stream.with_dependants.extend(is_new.then_some(count));
        Ok(())
    }

    /// The streams that hold unordered work up: with a kernel or a wait at the front of their queue, or with a
    /// node of a graph. Each comes with its [progress](Self::progress), and with the process of that work,
    /// which must be live.
    pub(in crate::client) fn holding_up(
        &self,
        resources: &Resources,
    ) -> impl Iterator<Item = ((StreamKey, u64), ProcessId)> {
        let is_live = |process| resources.processes.is_live(process);
        let mut queues = BTreeMap::<_, Vec<_>>::new();
        for (key, stream) in self.busy() {
            queues.entry((key.1.gpu(), stream.queue.index())).or_default().push((key, stream));
        }
        let in_queues = queues.into_values().filter_map(|streams| {
            let blocking =
                streams.iter().filter_map(|&(key, _)| Some((key, self.first_blocking(key)?)));
            let (key, front) = blocking.min_by_key(|(_, sent)| sent.command)?;
            let is_held = |(other, stream): &&(StreamKey, &StreamState)| match *other == key {
                true => front.orders_branches || self.holds_dependant(key, front),
                false => stream.flight.back().is_some_and(|sent| sent.command > front.command),
            };
            let mut held = streams.iter().filter(is_held).map(|(other, _)| other.0);
            Some((key, held.find(|&process| is_live(process))?))
        });
        let in_graphs = self.all.iter().filter_map(|(&key, stream)| {
            let is_holding = stream.holding.front()?.contains(&stream.settled);
            (is_holding && is_live(key.0)).then_some((key, key.0))
        });
        let all: Vec<_> = in_queues.chain(in_graphs).collect();
        all.into_iter().map(|(key, process)| ((key, self.progress(key, resources)), process))
    }

    /// The stream whose open step must close before one can send its next: itself, or one that it waits for.
    pub(in crate::client) fn open_step_ahead(&self, key: StreamKey) -> Option<StreamKey> {
        let awaited = |key: &StreamKey| {
            let (owner, point) = self.all.get(key)?.next_wait(key.0)?;
            let (other, index) = self.unsettled(owner, point)?;
            let is_unsent = other.flight.get(index).is_none_or(|sent| sent.command == OPEN);
            is_unsent.then_some((owner, point.stream))
        };
        let is_open = |key: &StreamKey| {
            let latest = self.all.get(key).and_then(|stream| stream.flight.back());
            latest.is_some_and(|sent| sent.command == OPEN)
        };
        std::iter::successors(Some(key), awaited).take(self.all.len()).find(is_open)
    }

    /// Each process with a stream that stands at another's event, and that other.
    pub(in crate::client) fn waits_for_processes(
        &self,
    ) -> impl Iterator<Item = (ProcessId, ProcessId)> {
        self.waiting.iter().flatten().filter_map(|key @ &(process, _)| {
            let (owner, _) = self.all.get(key)?.next_wait(process)?;
            (owner != process).then_some((process, owner))
        })
    }

    /// Whether a process's program has a step in flight, other than the open ones of these streams.
    pub(in crate::client) fn is_working(
        &self,
        process: ProcessId,
        stalled: &BTreeSet<StreamKey>,
    ) -> bool {
        let mut streams = self.of(process).filter(|((_, id), _)| id.is_programs());
        streams.any(|(key, stream)| stream.flight.len() > usize::from(stalled.contains(key)))
    }

    /// A number that changes whenever a step of a process's program is enqueued or settles.
    pub(in crate::client) fn activity(&self, process: ProcessId) -> u64 {
        self.counts.get(&process).map_or(0, |counts| counts.activity)
    }

    /// A number that changes when a step of a stream settles or moves data, or one of the stream that it
    /// waits for.
    fn progress(&self, key: StreamKey, resources: &Resources) -> u64 {
        let awaited = |key @ &(process, _): &StreamKey| {
            let stream = self.all.get(key)?;
            let (owner, point) = match self.first_blocking(*key) {
                Some(sent) => (process, sent.after?),
                None => stream.next_wait(process)?,
            };
            Some((owner, point.stream))
        };
        let of_one = |key: StreamKey| {
            let stream = self.all.get(&key)?;
            let Gpu { uploads, downloads, .. } = &resources.gpus[key.1.gpu().index()];
            let moved = || uploads.sent(stream.queue) + downloads.delivered(stream.queue);
            Some(stream.settled + stream.flight.front().map_or(0, |_| moved()))
        };
        std::iter::successors(Some(key), awaited).take(STREAMS).filter_map(of_one).sum()
    }

    /// Whether a stream's first blocking step is a kernel that has one with dependants behind it, or is that.
    /// The server reports several kernels together, so it is not known which is running.
    fn holds_dependant(&self, key @ (process, _): StreamKey, front: &InFlight) -> bool {
        let stream = &self.all[&key];
        let mut sent = (stream.settled + 1..).zip(&stream.flight);
        front.after.is_none_or(|point| self.is_settled(process, point))
            && sent.any(|(count, sent)| {
                sent.command >= front.command
                    && stream.with_dependants.binary_search(&count).is_ok()
            })
    }

    /// A stream's oldest step in flight that may never end. Those before it may be over, and not yet known
    /// to be.
    fn first_blocking(&self, key @ (process, _): StreamKey) -> Option<&InFlight> {
        let waits = |sent: &InFlight| sent.after.is_some_and(|it| !self.is_settled(process, it));
        self.all.get(&key)?.flight.iter().find(|sent| sent.runs_kernels || waits(sent))
    }
}

impl StreamState {
    /// The point that its next step waits for, and whose that is. The stream is a process's.
    fn next_wait(&self, process: ProcessId) -> Option<(ProcessId, Point)> {
        match *self.unsent.front()? {
            StreamOp::Op(Op::Wait(point)) => Some((process, point)),
            StreamOp::WaitForProcess(awaited) => awaited,
            _ => None,
        }
    }
}
