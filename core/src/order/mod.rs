//! The order of one process's streams and events.
//!
//! The client knows only plain streams and [`Op::Wait`]. The rules of the null stream, and events,
//! are turned into those here, and a wait that could change nothing is left out.

use std::collections::{BTreeMap, BTreeSet};

use smallvec::{SmallVec, smallvec};

use crate::device::{GpuId, Region};
use crate::limits::{EVENTS, PROCESS_OPS, STREAM_OPS, STREAM_OPS_ASSURED, STREAMS};
use crate::program::{Op, Point, Request, StreamId};

/// The first GPU's null stream. Each GPU has one, which waits for all its blocking streams, as they
/// wait for it. A program may [make more](Order::create_context), each with streams of its own.
pub const NULL_STREAM: StreamId = StreamId(0);

/// Whether a stream takes turns with its GPU's null stream. A per-thread stream is a blocking one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StreamKind {
    /// It does.
    Blocking,
    /// It does not.
    NonBlocking,
}

/// An event of one process. No number is used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct EventId(pub u64);

/// What an event holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Event {
    /// Whether recording it reads the GPU's timer.
    pub timed: bool,
    /// Where it was last recorded.
    pub point: Option<Point>,
    /// The timer at that point, once it is known.
    pub stamp: Option<u64>,
}

/// Why a call on an [`Order`] did not take effect.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum OrderError {
    /// The stream is at its limit. Call again once more has settled.
    #[error("the stream is full")]
    Full,
    /// The stream was destroyed, or never made.
    #[error("no such stream")]
    NoStream,
    /// The event was destroyed, or never made.
    #[error("no such event")]
    NoEvent,
    /// The process is at [`STREAMS`].
    #[error("a process may have {STREAMS} streams")]
    TooManyStreams,
    /// The process is at [`EVENTS`].
    #[error("a process may have {EVENTS} events")]
    TooManyEvents,
}

/// Takes the requests that a call gives rise to. They must reach the client in this order.
pub type Emit<'a> = &'a mut dyn FnMut(Request);

/// The ends of some streams. Those of most programs take no allocation.
pub type Points = SmallVec<[Point; 16]>;

/// The streams and events of one process.
pub struct Order {
    streams: BTreeMap<StreamId, Stream>,
    /// The streams with unsettled operations, so that idle ones cost nothing.
    busy: BTreeSet<StreamId>,
    unsettled: u64,
    events: BTreeMap<EventId, Event>,
    awaiting_stamp: BTreeMap<Point, EventId>,
    promised: Option<Point>,
    /// Whether another process could tell a promise from the truth.
    is_watched: bool,
    /// The latest upload that has been [offered](Self::offer).
    offered: Option<Point>,
    last_id: u64,
}

impl Default for Order {
    fn default() -> Self {
        Self::new(1)
    }
}

impl Order {
    /// For a session of some GPUs.
    pub fn new(gpus: usize) -> Self {
        let null = |id| (id, Stream::new(StreamKind::Blocking, Some(id)));
        Self {
            streams: GpuId::all(gpus).map(|gpu| null(StreamId::new(gpu, 0))).collect(),
            busy: BTreeSet::new(),
            unsettled: 0,
            events: BTreeMap::new(),
            awaiting_stamp: BTreeMap::new(),
            promised: None,
            is_watched: false,
            offered: None,
            last_id: 0,
        }
    }

    /// Makes a stream. A destroyed one counts toward the limit until its work has settled.
    pub fn create_stream(&mut self, gpu: GpuId, kind: StreamKind) -> Result<StreamId, OrderError> {
        let context = (kind == StreamKind::Blocking).then_some(StreamId::new(gpu, 0));
        self.create(gpu, Stream::new(kind, context), 0)
    }

    /// Makes another null stream on a GPU. It names a *context*, whose streams take turns with it alone.
    pub fn create_context(&mut self, gpu: GpuId) -> Result<StreamId, OrderError> {
        let id = self.create_stream(gpu, StreamKind::Blocking)?;
        self.streams.entry(id).and_modify(|stream| stream.context = Some(id));
        Ok(id)
    }

    /// Makes a stream in the context of a null stream.
    pub fn create_in(&mut self, null: StreamId, kind: StreamKind) -> Result<StreamId, OrderError> {
        self.open(null)?;
        self.create(null.gpu(), Stream::new(kind, Some(null)), 0)
    }

    /// The null stream that an open stream takes turns with, or is.
    pub fn null_of(&self, id: StreamId) -> Option<StreamId> {
        self.open(id).ok().filter(|stream| stream.kind == StreamKind::Blocking)?.context
    }

    /// Makes one that is [urgent](StreamId::is_urgent), and does not take turns.
    pub fn create_urgent_stream(&mut self, gpu: GpuId) -> Result<StreamId, OrderError> {
        self.create(gpu, Stream::new(StreamKind::NonBlocking, None), StreamId::URGENT)
    }

    /// Closes a stream to new work. What it holds still runs, and is still waited for.
    pub fn destroy_stream(&mut self, id: StreamId, emit: Emit<'_>) -> Result<(), OrderError> {
        let stream = self.streams.get_mut(&id).filter(|stream| stream.open && id != id.null());
        stream.ok_or(OrderError::NoStream)?.open = false;
        self.forget_if_over(id, emit);
        Ok(())
    }

    /// Sends the waits that a stream owes before its next operation, and checks that there is
    /// room for that one. After [`OrderError::Full`], no wait is sent twice.
    pub fn admit(&mut self, id: StreamId, emit: Emit<'_>) -> Result<(), OrderError> {
        let before = match self.null_of(id) {
            Some(null) if id == null => self.frontier(id)?,
            Some(null) if self.busy.contains(&null) => smallvec![self.end(null)],
            _ => Points::new(),
        };
        for point in before.into_iter().chain(self.promised) {
            self.wait(id, point, emit)?;
        }
        self.room(id)
    }

    /// Appends an operation to a stream that was just [admitted](Self::admit).
    pub fn append(&mut self, id: StreamId, op: Op, emit: Emit<'_>) -> Point {
        emit(Request::Enqueue(id, op));
        self.count(id)
    }

    /// Whether a point is the unsettled end of an open stream that has room for so many more
    /// operations. They may be [appended](Self::append) if they concern only what came before.
    pub fn can_extend(&self, end: Point, operations: u64) -> bool {
        let has_room = |stream: &Stream| {
            let held = stream.enqueued - stream.settled;
            stream.enqueued == end.count && held > 0 && held + operations <= STREAM_OPS
        };
        self.unsettled + operations <= PROCESS_OPS && self.open(end.stream).is_ok_and(has_room)
    }

    /// Appends the two halves of a copy between GPUs, and gives the point at which it has arrived.
    pub fn copy_to_peer(
        &mut self,
        from: (StreamId, Region),
        to: (StreamId, Region),
        emit: Emit<'_>,
    ) -> Result<Point, OrderError> {
        self.admit(from.0, emit)?;
        self.admit(to.0, emit)?;
        emit(Request::CopyToPeer { from, to });
        self.count(from.0);
        Ok(self.count(to.0))
    }

    /// Whether a destroyed stream still counts toward the limit.
    pub fn has_lingering_streams(&self) -> bool {
        self.busy.iter().any(|id| !self.streams[id].open)
    }

    /// What kind of stream one is.
    pub fn kind(&self, id: StreamId) -> Result<StreamKind, OrderError> {
        Ok(self.open(id)?.kind)
    }

    /// The end of a stream that exists.
    pub fn end(&self, id: StreamId) -> Point {
        Point { stream: id, count: self.streams[&id].enqueued }
    }

    /// Holds a stream until a point.
    pub fn wait(&mut self, id: StreamId, point: Point, emit: Emit<'_>) -> Result<(), OrderError> {
        if self.follows(id, point)? || self.is_settled(point) {
            return Ok(());
        }
        self.room(id)?;
        self.append(id, Op::Wait(point), emit);
        self.streams.entry(id).and_modify(|stream| {
            stream.waited.insert(point.stream, point.count);
        });
        Ok(())
    }

    /// Whether a point is in a stream, or the stream still holds a wait that covers it.
    pub fn follows(&self, id: StreamId, point: Point) -> Result<bool, OrderError> {
        Ok(self.open(id)?.waited.get(&point.stream) >= Some(&point.count) || point.stream == id)
    }

    /// The other streams whose unsettled work a stream's next operation comes straight after. Work
    /// that is only [promised](Self::promise) does not count, since the program did not order it so.
    pub fn leaders(&self, id: StreamId) -> Result<Vec<StreamId>, OrderError> {
        let waits = self.open(id)?.waited.iter().map(|(&stream, &count)| Point { stream, count });
        let points = waits.filter(|&point| !self.looks_done(point)).chain(self.ahead(id)?);
        Ok(points.map(|point| point.stream).filter(|&stream| stream != id).collect())
    }

    /// The unsettled points that synchronising a stream waits for.
    pub fn frontier(&self, id: StreamId) -> Result<Points, OrderError> {
        self.open(id)?;
        if self.null_of(id) != Some(id) {
            return Ok(self.busy.get(&id).map(|&id| self.end(id)).into_iter().collect());
        }
        let mut points = self.context_frontier(id);
        points.retain(|point| self.streams[&point.stream].kind == StreamKind::Blocking);
        Ok(points)
    }

    /// The same, and for a blocking stream the null stream's unfinished work too.
    pub fn ahead(&self, id: StreamId) -> Result<Points, OrderError> {
        let mut points = self.frontier(id)?;
        let null = self.null_of(id).filter(|null| *null != id && self.busy.contains(null));
        points.extend(null.map(|null| self.end(null)).filter(|&end| !self.looks_done(end)));
        Ok(points)
    }

    /// The end of every stream with unsettled work, destroyed ones too.
    pub fn whole_frontier(&self) -> Points {
        self.busy.iter().map(|&id| self.end(id)).collect()
    }

    /// The same, for the streams of one GPU.
    pub fn gpu_frontier(&self, gpu: GpuId) -> Points {
        self.busy_on(gpu).map(|&id| self.end(id)).collect()
    }

    /// The same, for those in the context of a null stream.
    pub fn context_frontier(&self, null: StreamId) -> Points {
        let inside = self.busy_on(null.gpu()).filter(|id| self.streams[id].context == Some(null));
        inside.map(|&id| self.end(id)).collect()
    }

    /// Whether all operations up to a point have finished.
    pub fn is_settled(&self, point: Point) -> bool {
        self.streams.get(&point.stream).is_none_or(|stream| point.count <= stream.settled)
    }

    /// The operations up to a point that have yet to settle.
    pub fn left(&self, point: Point) -> u64 {
        self.streams.get(&point.stream).map_or(0, |it| point.count.saturating_sub(it.settled))
    }

    /// Whether a point is the end of its stream, and has yet to settle.
    pub fn is_unsettled_end(&self, point: Point) -> bool {
        !self.is_settled(point) && point == self.end(point.stream)
    }

    /// Lets the program take the operation at a point for done, if nothing unfinished is ahead of
    /// it. All later work of every stream then waits for it, so the program cannot tell, and is
    /// spared a round trip. Only for operations that no longer touch the process's memory.
    pub fn promise(&mut self, point: Point) -> bool {
        self.is_first_unfinished(point) && self.promise_up_to(point)
    }

    /// Makes no more promises, since another process is to share memory with this one. Gives the last
    /// one, which must settle before that.
    pub fn stop_promising(&mut self) -> Option<Point> {
        self.is_watched = true;
        self.promised
    }

    /// The latest point that has been promised.
    pub fn promised(&self) -> Option<Point> {
        self.promised
    }

    /// Whether nothing unfinished is ahead of a point, but for [offered](Self::offer) uploads.
    pub fn is_first_unfinished(&self, point: Point) -> bool {
        let before = Point { count: point.count.saturating_sub(1), ..point };
        self.looks_done(before) || self.offered == Some(before)
    }

    /// Notes an upload whose bytes have left the process's memory. If nothing unfinished but such uploads
    /// is ahead of it, the next wait for just that may be [spared](Self::spare).
    pub fn offer(&mut self, point: Point) {
        self.offered = self.is_first_unfinished(point).then_some(point);
    }

    /// Turns a wait for some points into a [promise](Self::promise), if they are the offered upload. That
    /// is how frameworks copy from pageable memory. A second wait is not spared, since it may be a timer's.
    pub fn spare(&mut self, points: &[Point]) -> bool {
        self.offered.take_if(|&mut it| points == [it]).is_some_and(|it| self.promise_up_to(it))
    }

    /// Whether a point is settled or [promised](Self::promise).
    pub fn looks_done(&self, point: Point) -> bool {
        let covers = |last: Point| last.stream == point.stream && point.count <= last.count;
        self.is_settled(point) || self.promised.is_some_and(covers)
    }

    /// Takes the client's word that a point has settled.
    pub fn settle(&mut self, point: Point, emit: Emit<'_>) {
        let Some(stream) = self.streams.get_mut(&point.stream) else { return };
        let settled = point.count.clamp(stream.settled, stream.enqueued);
        self.unsettled -= settled - stream.settled;
        stream.settled = settled;
        if settled == stream.enqueued {
            // `clear` would free the map's node.
            stream.waited.retain(|_, _| false);
            self.busy.remove(&point.stream);
            self.forget_if_over(point.stream, emit);
        }
    }

    /// Makes an event.
    pub fn create_event(&mut self, timed: bool) -> Result<EventId, OrderError> {
        if self.events.len() >= EVENTS {
            return Err(OrderError::TooManyEvents);
        }
        self.last_id += 1;
        self.events.insert(EventId(self.last_id), Event { timed, point: None, stamp: None });
        Ok(EventId(self.last_id))
    }

    /// Forgets an event. Waits on it that are already enqueued still hold.
    pub fn destroy_event(&mut self, id: EventId) -> Result<(), OrderError> {
        self.events.remove(&id).map(drop).ok_or(OrderError::NoEvent)
    }

    /// What an event holds.
    pub fn event(&self, id: EventId) -> Result<Event, OrderError> {
        self.events.get(&id).copied().ok_or(OrderError::NoEvent)
    }

    /// Moves an event to the end of a stream. An untimed one on a busy stream needs a stamp there too:
    /// the server would otherwise learn of it only after the kernels that follow it in a batch.
    pub fn record(
        &mut self,
        id: EventId,
        stream: StreamId,
        emit: Emit<'_>,
    ) -> Result<(), OrderError> {
        let timed = self.event(id)?.timed;
        self.admit(stream, emit)?;
        let end = self.end(stream);
        if timed || !(self.looks_done(end) || self.awaiting_stamp.contains_key(&end)) {
            let point = self.append(stream, Op::Stamp, emit);
            self.awaiting_stamp.insert(point, id);
        }
        self.events.insert(id, Event { timed, point: Some(self.end(stream)), stamp: None });
        Ok(())
    }

    /// Takes the GPU's timer at a point, unless its event has since been moved or destroyed.
    pub fn stamp(&mut self, point: Point, timer: u64) {
        let event = self.awaiting_stamp.remove(&point).and_then(|id| self.events.get_mut(&id));
        if let Some(event) = event.filter(|event| event.point == Some(point)) {
            event.stamp = Some(timer);
        }
    }

    fn promise_up_to(&mut self, point: Point) -> bool {
        let follows = |old: Point| old.stream == point.stream && old.count <= point.count;
        let can = !self.is_watched
            && self.promised.is_none_or(|old| follows(old) || self.is_settled(old));
        if can {
            self.promised = Some(point);
        }
        can
    }

    fn create(&mut self, gpu: GpuId, stream: Stream, flags: u64) -> Result<StreamId, OrderError> {
        self.open(StreamId::new(gpu, 0))?;
        if self.streams.len() >= STREAMS {
            return Err(OrderError::TooManyStreams);
        }
        self.last_id += 1;
        let id = StreamId::new(gpu, self.last_id | flags);
        self.streams.insert(id, stream);
        Ok(id)
    }

    fn open(&self, id: StreamId) -> Result<&Stream, OrderError> {
        self.streams.get(&id).filter(|stream| stream.open).ok_or(OrderError::NoStream)
    }

    fn busy_on(&self, gpu: GpuId) -> impl Iterator<Item = &StreamId> {
        self.busy.range(StreamId::new(gpu, 0)..).take_while(move |id| id.gpu() == gpu)
    }

    fn count(&mut self, id: StreamId) -> Point {
        let stream = self.streams.get_mut(&id).expect("the stream was admitted");
        stream.enqueued += 1;
        self.unsettled += 1;
        self.busy.insert(id);
        Point { stream: id, count: stream.enqueued }
    }

    fn room(&self, id: StreamId) -> Result<(), OrderError> {
        let stream = self.open(id)?;
        let most = if self.unsettled < PROCESS_OPS { STREAM_OPS } else { STREAM_OPS_ASSURED };
        if stream.enqueued - stream.settled < most { Ok(()) } else { Err(OrderError::Full) }
    }

    /// The client hears of a stream's end only now, so that no wait can name one it has forgotten.
    fn forget_if_over(&mut self, id: StreamId, emit: Emit<'_>) {
        if self.streams[&id].open || self.busy.contains(&id) {
            return;
        }
        if self.streams.remove(&id).is_some_and(|stream| stream.enqueued > 0) {
            emit(Request::DestroyStream(id));
        }
        for &other in &self.busy {
            self.streams.entry(other).and_modify(|other| {
                other.waited.remove(&id);
            });
        }
    }
}

struct Stream {
    kind: StreamKind,
    /// The null stream of its context, if it is in one.
    context: Option<StreamId>,
    open: bool,
    enqueued: u64,
    settled: u64,
    /// How far into each other stream it has already waited.
    waited: BTreeMap<StreamId, u64>,
}

impl Stream {
    fn new(kind: StreamKind, context: Option<StreamId>) -> Self {
        Self { kind, context, open: true, enqueued: 0, settled: 0, waited: BTreeMap::new() }
    }
}

#[cfg(test)]
mod tests;
