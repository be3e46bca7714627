//! Capturing a graph from the calls on some streams, in place of running them.
//!
//! A stream that waits for an event of a capture joins that capture, which is a fork. It must be
//! joined again, by an event the other way, before the capture ends.

use std::collections::{BTreeSet, HashMap};
use std::sync::MutexGuard;
use std::sync::atomic::Ordering;

use evenbeat_core::device::GpuId;
use evenbeat_core::graph::{Body, GraphId, NodeId};
use evenbeat_core::order::{EventId, StreamKind};
use evenbeat_core::program::StreamId;

use super::{Note, Work};
use crate::{Error, Process, lock};

/// A rule of capturing that a call broke.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CaptureError {
    /// The call cannot be a node. The capture is spoilt.
    #[error("a stream that is being captured cannot do this")]
    Unsupported,
    /// An earlier error spoilt the capture.
    #[error("an earlier error has spoilt the capture")]
    Spoilt,
    /// The stream and the event belong to different captures.
    #[error("this would merge two captures")]
    Merge,
    /// The capture began in another stream.
    #[error("the capture began in another stream")]
    Unmatched,
    /// A forked stream has work that the first does not wait for.
    #[error("a forked stream was not joined")]
    Unjoined,
    /// A captured stream would wait for work from before a capture began.
    #[error("a stream that is being captured cannot wait for work from before a capture")]
    Isolation,
    /// The null stream would have to take turns with a captured stream.
    #[error("the null stream cannot be used while a blocking stream is being captured")]
    Implicit,
    /// The event was last recorded in a capture, so it never happens.
    #[error("the event belongs to a capture")]
    Event,
    /// The capture must end in the thread that began it.
    #[error("the capture began in another thread")]
    WrongThread,
    /// The stream is being captured already, or not at all.
    #[error("the stream is being captured already, or not at all")]
    State,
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
    /// Whether an error has spoilt it.
    pub spoilt: bool,
}

#[derive(Default)]
pub(super) struct Captures {
    all: HashMap<u64, Capture>,
    streams: HashMap<StreamId, Mark>,
    events: HashMap<EventId, Mark>,
    last_id: u64,
}

struct Capture {
    graph: GraphId,
    /// Whether the graph was made for it, and so goes if it fails.
    owns_graph: bool,
    origin: StreamId,
    thread: Option<libc::pthread_t>,
    spoilt: bool,
}

/// A place in a capture.
#[derive(Clone)]
struct Mark {
    capture: u64,
    frontier: BTreeSet<NodeId>,
}

impl Captures {
    fn spoil(&mut self, capture: u64, why: CaptureError) -> Error {
        self.all.entry(capture).and_modify(|capture| capture.spoilt = true);
        why.into()
    }

    /// The place of a stream whose capture can go on.
    fn working(&mut self, stream: StreamId) -> Result<Option<(GraphId, &mut Mark)>, Error> {
        let Some(mark) = self.streams.get_mut(&stream) else { return Ok(None) };
        let capture = &self.all[&mark.capture];
        if capture.spoilt {
            Err(CaptureError::Spoilt.into())
        } else {
            Ok(Some((capture.graph, mark)))
        }
    }
}

impl Process {
    /// Starts to capture a stream, into a new graph or after some nodes of one that exists. With
    /// `own_thread`, only this thread may end it.
    pub fn begin_capture(
        &self,
        stream: StreamId,
        own_thread: bool,
        into: Option<(GraphId, &[NodeId])>,
    ) -> Result<(), Error> {
        self.link.state()?.order.kind(stream)?;
        let mut captures = lock(&self.graph_state.captures);
        if stream == stream.null() {
            return Err(CaptureError::Unsupported.into());
        }
        if captures.streams.contains_key(&stream) {
            return Err(CaptureError::State.into());
        }
        let (graph, after) =
            into.map_or_else(|| self.graphs().create().map(|graph| (graph, &[][..])), Ok)?;
        self.graphs().check_members(graph, after.iter().copied())?;
        captures.last_id += 1;
        let id = captures.last_id;
        let thread = own_thread.then(this_thread);
        captures.all.insert(
            id,
            Capture { graph, owns_graph: into.is_none(), origin: stream, thread, spoilt: false },
        );
        captures
            .streams
            .insert(stream, Mark { capture: id, frontier: after.iter().copied().collect() });
        self.graph_state.capturing.fetch_add(1, Ordering::Release);
        Ok(())
    }

    /// Ends the capture that began in a stream, in all its streams, and gives its graph.
    pub fn end_capture(&self, stream: StreamId) -> Result<GraphId, Error> {
        let mut captures = lock(&self.graph_state.captures);
        let id = captures.streams.get(&stream).ok_or(CaptureError::State)?.capture;
        if captures.all[&id].origin != stream {
            return Err(captures.spoil(id, CaptureError::Unmatched));
        }
        if captures.all[&id].thread.is_some_and(|thread| thread != this_thread()) {
            return Err(CaptureError::WrongThread.into());
        }
        self.finish_capture(captures, id)
    }

    /// The capture that a stream is in.
    pub fn capture_info(&self, stream: StreamId) -> Result<Option<CaptureInfo>, Error> {
        let Some(captures) = self.captures() else { return Ok(None) };
        if self.blocked_by_capture(&captures, stream).is_some() {
            return Err(CaptureError::Implicit.into());
        }
        Ok(captures.streams.get(&stream).map(|Mark { capture, frontier }| {
            let Capture { graph, spoilt, .. } = captures.all[capture];
            CaptureInfo {
                id: *capture,
                graph,
                frontier: frontier.iter().copied().collect(),
                spoilt,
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
        let mut captures = lock(&self.graph_state.captures);
        let (graph, mark) = captures.working(stream)?.ok_or(CaptureError::State)?;
        self.graphs().check_members(graph, nodes.iter().copied())?;
        mark.frontier.retain(|_| !alone);
        mark.frontier.extend(nodes);
        Ok(())
    }

    /// If a stream is being captured, adds a node for it and says so.
    pub fn capture(
        &self,
        stream: StreamId,
        work: impl FnOnce() -> Result<Work, Error>,
    ) -> Result<bool, Error> {
        let Some(mut captures) = self.captures() else { return Ok(false) };
        if let Some(capture) = self.blocked_by_capture(&captures, stream) {
            return Err(captures.spoil(capture, CaptureError::Implicit));
        }
        let Some((_, mark)) = captures.working(stream)? else { return Ok(false) };
        let capture = mark.capture;
        // Making the work may need other streams, and so this lock.
        drop(captures);
        let work = work();
        let mut captures = lock(&self.graph_state.captures);
        let work = work.map_err(|error| match error {
            Error::Capture(why) => captures.spoil(capture, why),
            other => other,
        })?;
        let (graph, mark) = captures.working(stream)?.ok_or(CaptureError::State)?;
        let before: Vec<_> = mark.frontier.iter().copied().collect();
        mark.frontier = [self.graphs().add(graph, &before, Body::Work(work))?].into();
        Ok(true)
    }

    /// Fails, and spoils the capture, if a stream is being captured.
    pub(crate) fn refuse_capture(&self, stream: StreamId) -> Result<(), Error> {
        self.capture(stream, || Err(CaptureError::Unsupported.into())).map(drop)
    }

    /// The same, for all the streams of a GPU.
    pub fn refuse_captures_on(&self, gpu: GpuId) -> Result<(), Error> {
        let Some(mut captures) = self.captures() else { return Ok(()) };
        let marks = captures.streams.iter().filter(|(stream, _)| stream.gpu() == gpu);
        let all: Vec<_> = marks.map(|(_, mark)| mark.capture).collect();
        let mut outcome = Ok(());
        for capture in all {
            outcome = Err(captures.spoil(capture, CaptureError::Unsupported));
        }
        outcome
    }

    /// Gives a note to the node that was just captured from a stream, if one was.
    pub fn note_captured(
        &self,
        stream: StreamId,
        note: impl FnOnce() -> Note,
    ) -> Result<(), Error> {
        let Some(&node) = self.capture_info(stream)?.as_ref().and_then(|info| info.frontier.last())
        else {
            return Ok(());
        };
        let mut graphs = self.graphs();
        if let Body::Work(work) = graphs.node(node)?.body.clone() {
            graphs.replace(node, Body::Work(work.with_note(note())))?;
        }
        Ok(())
    }

    /// If a stream is being captured, moves an event to its place there and says so.
    pub(crate) fn capture_record(&self, event: EventId, stream: StreamId) -> Result<bool, Error> {
        let Some(mut captures) = self.captures() else { return Ok(false) };
        self.check_event(event)?;
        let Some(mark) = captures.working(stream)?.map(|(_, mark)| mark.clone()) else {
            captures.events.remove(&event);
            drop(captures);
            return self.refuse_capture(stream).map(|()| false);
        };
        captures.events.insert(event, mark);
        Ok(true)
    }

    /// If a stream or an event belongs to a capture, does the wait there and says so.
    pub(crate) fn capture_wait(&self, stream: StreamId, event: EventId) -> Result<bool, Error> {
        let Some(mut captures) = self.captures() else { return Ok(false) };
        let recorded = self.link.state()?.order.event(event)?.point;
        let awaited = captures.events.get(&event).cloned();
        match (captures.working(stream)?.map(|(_, mark)| mark), awaited) {
            (None, None) => return Ok(false),
            (None, Some(awaited)) if stream == stream.null() => {
                return Err(captures.spoil(awaited.capture, CaptureError::Implicit));
            }
            (None, Some(awaited)) => drop(captures.streams.insert(stream, awaited)),
            (Some(mark), Some(awaited)) if mark.capture == awaited.capture => {
                mark.frontier.extend(awaited.frontier)
            }
            (Some(&mut Mark { capture, .. }), Some(_)) => {
                return Err(captures.spoil(capture, CaptureError::Merge));
            }
            // Any other event is waited for now, which also holds later launches in this stream.
            (Some(&mut Mark { capture, .. }), None) => {
                if recorded.is_some_and(|point| captures.streams.contains_key(&point.stream)) {
                    return Err(captures.spoil(capture, CaptureError::Isolation));
                }
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Fails, and spoils the capture, if an event belongs to one.
    pub(crate) fn refuse_captured_event(&self, event: EventId) -> Result<(), Error> {
        let Some(mut captures) = self.captures() else { return Ok(()) };
        match captures.events.get(&event) {
            Some(&Mark { capture, .. }) => Err(captures.spoil(capture, CaptureError::Event)),
            None => Ok(()),
        }
    }

    /// A stream that is destroyed leaves its capture, and ends one that began in it.
    pub(crate) fn leave_capture(&self, stream: StreamId) {
        let Some(mut captures) = self.captures() else { return };
        match captures.streams.get(&stream) {
            Some(&Mark { capture, .. }) if captures.all[&capture].origin == stream => {
                captures.spoil(capture, CaptureError::Spoilt);
                let _ = self.finish_capture(captures, capture);
            }
            _ => drop(captures.streams.remove(&stream)),
        }
    }

    fn finish_capture(
        &self,
        mut captures: MutexGuard<'_, Captures>,
        id: u64,
    ) -> Result<GraphId, Error> {
        let Capture { graph, owns_graph, origin, spoilt, .. } =
            captures.all.remove(&id).ok_or(CaptureError::State)?;
        let marks: HashMap<_, _> =
            captures.streams.extract_if(|_, mark| mark.capture == id).collect();
        captures.events.retain(|_, mark| mark.capture != id);
        self.graph_state.capturing.fetch_sub(1, Ordering::Release);
        drop(captures);
        let mut graphs = self.graphs();
        let dangles = |node| {
            !marks[&origin].frontier.contains(node)
                && graphs.node(*node).is_ok_and(|it| it.after.is_empty())
        };
        let why = match marks.values().flat_map(|mark| &mark.frontier).any(dangles) {
            _ if spoilt => CaptureError::Spoilt,
            true => CaptureError::Unjoined,
            false => return Ok(graph),
        };
        let work = owns_graph.then(|| graphs.destroy(graph));
        drop((graphs, work));
        Err(why.into())
    }

    fn captures(&self) -> Option<MutexGuard<'_, Captures>> {
        (self.graph_state.capturing.load(Ordering::Acquire) > 0)
            .then(|| lock(&self.graph_state.captures))
    }

    /// If this is a null stream, the capture of a blocking stream on its GPU.
    fn blocked_by_capture(&self, captures: &Captures, null: StreamId) -> Option<u64> {
        let state = self.link.state().ok()?;
        let blocks = |stream: StreamId| {
            stream.null() == null && state.order.kind(stream) == Ok(StreamKind::Blocking)
        };
        captures.streams.iter().find(|(stream, _)| blocks(**stream)).map(|(_, mark)| mark.capture)
    }
}

fn this_thread() -> libc::pthread_t {
    // SAFETY: this only reads the thread's own ID.
    unsafe { libc::pthread_self() }
}
