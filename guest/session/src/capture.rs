//! Capturing a graph from the calls on some streams, in place of running them.
//!
//! A stream that waits for an event of a capture joins that capture, which is a fork. It must be
//! joined again, by an event the other way, before the capture ends.

use std::collections::{BTreeSet, HashMap};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use evenbeat_core::graph::{Body, GraphId, Graphs, NodeId};
use evenbeat_core::order::EventId;
use evenbeat_core::program::StreamId;

use crate::channel::Channel;
use crate::error::{CaptureError, Error};
use crate::os::lock;
use crate::work::{Note, Work};

/// The captures that are under way. Every call that enqueues work asks here first.
pub struct Captures {
    pub(crate) channel: Arc<Channel>,
    pub(crate) graphs: Arc<GraphStore>,
    /// Taken before `graphs`.
    pub(crate) table: Mutex<Table>,
    /// How many there are. While there is none, no call needs the lock.
    pub(crate) under_way: AtomicUsize,
    /// Whether any graph has had a kernel that a local GPU might start before the one ahead has ended.
    pub(crate) has_dependants: AtomicBool,
}

impl Captures {
    /// Starts to capture a stream, into a new graph or after some nodes of one that exists. With
    /// `own_thread`, only this thread may end it.
    pub fn begin(
        &self,
        stream: StreamId,
        own_thread: bool,
        into: Option<(GraphId, &[NodeId])>,
    ) -> Result<(), Error> {
        self.channel.state()?.order.kind(stream)?;
        let mut captures = lock(&self.table);
        if self.is_null(stream)? {
            return Err(CaptureError::Unsupported.into());
        }
        if captures.streams.contains_key(&stream) {
            return Err(CaptureError::State.into());
        }
        let (graph, after) =
            into.map_or_else(|| self.graphs.lock().create().map(|graph| (graph, &[][..])), Ok)?;
        self.graphs.lock().check_members(graph, after.iter().copied())?;
        captures.last_id += 1;
        let id = captures.last_id;
        let thread = own_thread.then(this_thread);
        captures.all.insert(
            id,
            Capture {
                graph,
                owns_graph: into.is_none(),
                origin: stream,
                thread,
                invalidated: false,
            },
        );
        captures
            .streams
            .insert(stream, Position { capture: id, frontier: after.iter().copied().collect() });
        self.under_way.fetch_add(1, Ordering::Release);
        Ok(())
    }

    /// Ends the capture that began in a stream, in all its streams, and gives its graph.
    pub fn end(&self, stream: StreamId) -> Result<GraphId, Error> {
        let mut captures = lock(&self.table);
        let id = captures.streams.get(&stream).ok_or(CaptureError::State)?.capture;
        if captures.all[&id].origin != stream {
            return Err(captures.invalidate(id, CaptureError::Unmatched));
        }
        if captures.all[&id].thread.is_some_and(|thread| thread != this_thread()) {
            return Err(CaptureError::WrongThread.into());
        }
        self.finish_capture(captures, id)
    }

    /// The capture that a stream is in.
    pub fn info(&self, stream: StreamId) -> Result<Option<CaptureInfo>, Error> {
        let Some(captures) = self.table_if_capturing() else { return Ok(None) };
        if self.blocked_by_capture(&captures, stream).is_some() {
            return Err(CaptureError::Implicit.into());
        }
        Ok(captures.streams.get(&stream).map(|Position { capture, frontier }| {
            let Capture { graph, invalidated, .. } = captures.all[capture];
            CaptureInfo {
                id: *capture,
                graph,
                frontier: frontier.iter().copied().collect(),
                invalidated,
            }
        }))
    }

    /// Makes a captured stream's next node wait for these too, or for these alone.
    pub fn move_frontier(
        &self,
        stream: StreamId,
        nodes: &[NodeId],
        alone: bool,
    ) -> Result<(), Error> {
        let mut captures = lock(&self.table);
        let (graph, position) = captures.working(stream)?.ok_or(CaptureError::State)?;
        self.graphs.lock().check_members(graph, nodes.iter().copied())?;
        position.frontier.retain(|_| !alone);
        position.frontier.extend(nodes);
        Ok(())
    }

    /// If a stream is being captured, adds a node for it and says so.
    pub fn capture(
        &self,
        stream: StreamId,
        work: impl FnOnce() -> Result<Work, Error>,
    ) -> Result<bool, Error> {
        let Some(mut captures) = self.table_if_capturing() else { return Ok(false) };
        if let Some(capture) = self.blocked_by_capture(&captures, stream) {
            return Err(captures.invalidate(capture, CaptureError::Implicit));
        }
        let Some((_, position)) = captures.working(stream)? else { return Ok(false) };
        let capture = position.capture;
        // Making the work may need other streams, and so this lock.
        drop(captures);
        let work = work();
        let mut captures = lock(&self.table);
        let work = work.map_err(|error| match error {
            Error::Capture(why) => captures.invalidate(capture, why),
            other => other,
        })?;
        let (graph, position) = captures.working(stream)?.ok_or(CaptureError::State)?;
        let before: Vec<_> = position.frontier.iter().copied().collect();
        position.frontier = [self.graphs.lock().add(graph, &before, Body::Work(work))?].into();
        Ok(true)
    }

    /// Fails, and invalidates the capture, if a stream is being captured.
    pub(crate) fn refuse(&self, stream: StreamId) -> Result<(), Error> {
        self.capture(stream, || Err(CaptureError::Unsupported.into())).map(drop)
    }

    /// The same, for all the streams of some kind.
    pub fn refuse_in(&self, is_meant: impl Fn(StreamId) -> bool) -> Result<(), Error> {
        let Some(mut captures) = self.table_if_capturing() else { return Ok(()) };
        let positions = captures.streams.iter().filter(|(stream, _)| is_meant(**stream));
        let all: Vec<_> = positions.map(|(_, position)| position.capture).collect();
        let mut outcome = Ok(());
        for capture in all {
            outcome = Err(captures.invalidate(capture, CaptureError::Unsupported));
        }
        outcome
    }

    /// Gives a note to the node that was just captured from a stream, if one was.
    pub fn note_captured(
        &self,
        stream: StreamId,
        note: impl FnOnce() -> Note,
    ) -> Result<(), Error> {
        let Some(&node) = self.info(stream)?.as_ref().and_then(|info| info.frontier.last()) else {
            return Ok(());
        };
        let mut graphs = self.graphs.lock();
        if let Body::Work(work) = graphs.node(node)?.body.clone() {
            graphs.replace(node, Body::Work(work.with_note(note())))?;
        }
        Ok(())
    }

    /// If a stream is being captured, moves an event to its position there and says so.
    pub(crate) fn capture_record(&self, event: EventId, stream: StreamId) -> Result<bool, Error> {
        let Some(mut captures) = self.table_if_capturing() else { return Ok(false) };
        self.channel.state()?.order.event(event)?;
        let Some(position) = captures.working(stream)?.map(|(_, position)| position.clone()) else {
            captures.events.remove(&event);
            drop(captures);
            return self.refuse(stream).map(|()| false);
        };
        captures.events.insert(event, position);
        Ok(true)
    }

    /// If a stream or an event belongs to a capture, does the wait there and says so.
    pub(crate) fn capture_wait(&self, stream: StreamId, event: EventId) -> Result<bool, Error> {
        let Some(mut captures) = self.table_if_capturing() else { return Ok(false) };
        let recorded = self.channel.state()?.order.event(event)?.point;
        let awaited = captures.events.get(&event).cloned();
        let is_null = self.is_null(stream)?;
        match (captures.working(stream)?.map(|(_, position)| position), awaited) {
            (None, None) => return Ok(false),
            (None, Some(awaited)) if is_null => {
                return Err(captures.invalidate(awaited.capture, CaptureError::Implicit));
            }
            (None, Some(awaited)) => drop(captures.streams.insert(stream, awaited)),
            (Some(position), Some(awaited)) if position.capture == awaited.capture => {
                position.frontier.extend(awaited.frontier)
            }
            (Some(&mut Position { capture, .. }), Some(_)) => {
                return Err(captures.invalidate(capture, CaptureError::Merge));
            }
            // Any other event is waited for now, which also holds later launches in this stream.
            (Some(&mut Position { capture, .. }), None) => {
                if recorded.is_some_and(|point| captures.streams.contains_key(&point.stream)) {
                    return Err(captures.invalidate(capture, CaptureError::Isolation));
                }
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Fails, and invalidates the capture, if an event belongs to one.
    pub(crate) fn refuse_event(&self, event: EventId) -> Result<(), Error> {
        let Some(mut captures) = self.table_if_capturing() else { return Ok(()) };
        match captures.events.get(&event) {
            Some(&Position { capture, .. }) => {
                Err(captures.invalidate(capture, CaptureError::Event))
            }
            None => Ok(()),
        }
    }

    /// A stream that is destroyed leaves its capture, and ends one that began in it.
    pub(crate) fn leave(&self, stream: StreamId) {
        let Some(mut captures) = self.table_if_capturing() else { return };
        match captures.streams.get(&stream) {
            Some(&Position { capture, .. }) if captures.all[&capture].origin == stream => {
                captures.invalidate(capture, CaptureError::Invalidated);
                let _ = self.finish_capture(captures, capture);
            }
            _ => drop(captures.streams.remove(&stream)),
        }
    }

    fn finish_capture(
        &self,
        mut captures: MutexGuard<'_, Table>,
        id: u64,
    ) -> Result<GraphId, Error> {
        let Capture { graph, owns_graph, origin, invalidated, .. } =
            captures.all.remove(&id).ok_or(CaptureError::State)?;
        let positions: HashMap<_, _> =
            captures.streams.extract_if(|_, position| position.capture == id).collect();
        captures.events.retain(|_, position| position.capture != id);
        self.under_way.fetch_sub(1, Ordering::Release);
        drop(captures);
        let mut graphs = self.graphs.lock();
        let dangles = |node| {
            !positions[&origin].frontier.contains(node)
                && graphs.node(*node).is_ok_and(|it| it.after.is_empty())
        };
        let why = match positions.values().flat_map(|position| &position.frontier).any(dangles) {
            _ if invalidated => CaptureError::Invalidated,
            true => CaptureError::Unjoined,
            false => return Ok(graph),
        };
        let work = owns_graph.then(|| graphs.destroy(graph));
        drop((graphs, work));
        Err(why.into())
    }

    fn table_if_capturing(&self) -> Option<MutexGuard<'_, Table>> {
        (self.under_way.load(Ordering::Acquire) > 0).then(|| lock(&self.table))
    }

    fn is_null(&self, stream: StreamId) -> Result<bool, Error> {
        Ok(self.channel.state()?.order.null_of(stream) == Some(stream))
    }

    /// If this is a null stream, the capture of a stream that takes turns with it.
    fn blocked_by_capture(&self, captures: &Table, null: StreamId) -> Option<u64> {
        let state = self.channel.state().ok()?;
        let blocks = |stream: StreamId| state.order.null_of(stream) == Some(null);
        captures
            .streams
            .iter()
            .find(|(stream, _)| blocks(**stream))
            .map(|(_, position)| position.capture)
    }
}

/// The process's graphs.
#[derive(Default)]
pub(crate) struct GraphStore(Mutex<Graphs<Work>>);

impl GraphStore {
    pub(crate) fn lock(&self) -> MutexGuard<'_, Graphs<Work>> {
        lock(&self.0)
    }
}

/// The capture that a stream is in.
#[derive(Clone, Debug)]
pub struct CaptureInfo {
    /// A number that no other capture of the process has.
    pub id: u64,
    /// The graph so far.
    pub graph: GraphId,
    /// The nodes that the stream's next one will wait for.
    pub frontier: Vec<NodeId>,
    /// Whether an error has invalidated it.
    pub invalidated: bool,
}

#[derive(Default)]
pub(crate) struct Table {
    all: HashMap<u64, Capture>,
    streams: HashMap<StreamId, Position>,
    events: HashMap<EventId, Position>,
    last_id: u64,
}

struct Capture {
    graph: GraphId,
    /// Whether the graph was made for it, and so goes if it fails.
    owns_graph: bool,
    origin: StreamId,
    thread: Option<libc::pthread_t>,
    invalidated: bool,
}

/// A position in a capture: the nodes that whatever comes next will wait for.
#[derive(Clone)]
struct Position {
    capture: u64,
    frontier: BTreeSet<NodeId>,
}

impl Table {
    fn invalidate(&mut self, capture: u64, why: CaptureError) -> Error {
        self.all.entry(capture).and_modify(|capture| capture.invalidated = true);
        why.into()
    }

    /// The graph and position of a stream whose capture can go on.
    fn working(&mut self, stream: StreamId) -> Result<Option<(GraphId, &mut Position)>, Error> {
        let Some(position) = self.streams.get_mut(&stream) else { return Ok(None) };
        let capture = &self.all[&position.capture];
        if capture.invalidated {
            Err(CaptureError::Invalidated.into())
        } else {
            Ok(Some((capture.graph, position)))
        }
    }
}

fn this_thread() -> libc::pthread_t {
    // SAFETY: this only reads the thread's own ID.
    unsafe { libc::pthread_self() }
}
