//! The timeline of `evenbeat run --trace`.
//!
//! A process only writes down the requests that it sends and the notices that it gets, so tracing asks
//! nothing of the client or the GPU. An operation is shown from when it was enqueued, or the one before
//! it ended, until the process heard that it had settled. Those that settle together share that time.

mod file;
mod names;

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};

use evenbeat_core::device::GpuId;
use evenbeat_core::program::{Point, Question, Request, StreamId};

pub use self::file::TRACE_VARIABLE;
use self::file::{TraceFile, Track, now};
use self::names::{Label, Names};
use crate::channel::Loaded;
use crate::os::lock;

/// It does nothing unless the process is traced.
pub(crate) struct Trace(Option<Mutex<Recorder>>);

/// What a thread waits for.
#[derive(Clone, Copy)]
pub(crate) enum Cause<'a> {
    Points(&'a [Point]),
    Other(&'static str),
}

/// A wait, which is written down when this is dropped.
pub(crate) struct Wait<'a> {
    recorder: &'a Mutex<Recorder>,
    began: u64,
    label: Label,
}

struct Recorder {
    file: TraceFile,
    names: Names,
    streams: HashMap<StreamId, Stream>,
    /// The GPU of each load that has no answer yet.
    loads: HashMap<Question, GpuId>,
}

#[derive(Default)]
struct Stream {
    /// The unsettled operations, each with when it was enqueued. Those that take no time have no label.
    unsettled: VecDeque<(u64, Option<Label>)>,
    settled: u64,
    /// The latest that was shown, and its end.
    latest: Option<(u64, Label)>,
    is_destroyed: bool,
}

impl Trace {
    pub(crate) fn from_environment() -> Self {
        Self(TraceFile::from_environment().map(|file| {
            let (names, streams, loads) = Default::default();
            Mutex::new(Recorder { file, names, streams, loads })
        }))
    }

    /// Call before a request is sent.
    pub(crate) fn sending(&self, request: &Request) {
        self.record(|recorder| match request {
            Request::Enqueue(stream, op) => {
                let label = recorder.names.of(stream.gpu(), op);
                recorder.enqueue(*stream, label);
            }
            Request::CopyToPeer { from, to } => {
                for stream in [from.0, to.0] {
                    recorder.enqueue(stream, Some(Label::copy("copy between GPUs", from.1)));
                }
            }
            Request::DestroyStream(id) => {
                recorder.streams.entry(*id).or_default().is_destroyed = true;
                recorder.forget_if_done(*id);
            }
            Request::Load(question, gpu) => _ = recorder.loads.insert(*question, *gpu),
            _ => {}
        });
    }

    pub(crate) fn loaded(&self, question: Question, module: Option<&Arc<Loaded>>) {
        self.record(|recorder| {
            if let Some((gpu, module)) = recorder.loads.remove(&question).zip(module) {
                recorder.names.add(gpu, module.clone());
            }
        });
    }

    /// Call before any thread is woken, since that may end the process.
    pub(crate) fn settled(&self, point: Point) {
        self.record(|recorder| recorder.settle(point));
    }

    pub(crate) fn wait(&self, cause: Cause<'_>) -> Option<Wait<'_>> {
        let recorder = self.0.as_ref()?;
        let label = match cause {
            Cause::Points(points) => lock(recorder).awaited(points),
            Cause::Other(what) => Label::plain("wait", &format!("wait for {what}")),
        };
        Some(Wait { recorder, began: now(), label })
    }

    pub(crate) fn mark(&self, name: &str) {
        self.record(|Recorder { file, .. }| {
            let now = now();
            file.add(Track::Thread, now..now, &Label::plain("mark", name));
            file.flush();
        });
    }

    fn record(&self, change: impl FnOnce(&mut Recorder)) {
        if let Some(recorder) = &self.0 {
            change(&mut lock(recorder));
        }
    }
}

impl Drop for Wait<'_> {
    fn drop(&mut self) {
        let span = self.began..now();
        let file = &mut lock(self.recorder).file;
        file.add(Track::Thread, span, &self.label);
        file.flush();
    }
}

impl Recorder {
    fn enqueue(&mut self, stream: StreamId, label: Option<Label>) {
        self.streams.entry(stream).or_default().unsettled.push_back((now(), label));
    }

    fn settle(&mut self, Point { stream: id, count }: Point) {
        let Some(stream) = self.streams.get_mut(&id) else { return };
        let now = now();
        let ended = (count.saturating_sub(stream.settled) as usize).min(stream.unsettled.len());
        stream.settled += ended as u64;
        let mut left = stream.unsettled.range(..ended).filter(|it| it.1.is_some()).count() as u64;
        for (enqueued, label) in stream.unsettled.drain(..ended) {
            let Some(label) = label else { continue };
            let start = stream.latest.as_ref().map_or(enqueued, |(end, _)| enqueued.max(*end));
            let end = start + now.saturating_sub(start) / left;
            left -= 1;
            self.file.add(Track::Stream(id), start..end, &label);
            stream.latest = Some((end, label));
        }
        self.file.flush();
        self.forget_if_done(id);
    }

    fn forget_if_done(&mut self, id: StreamId) {
        if self.streams.get(&id).is_some_and(|it| it.is_destroyed && it.unsettled.is_empty()) {
            self.streams.remove(&id);
            self.file.forget(id);
        }
    }

    /// Names the last operation that a wait covers, and one of the program's own if it can.
    fn awaited(&self, points: &[Point]) -> Label {
        let last = |point: &Point| {
            let stream = self.streams.get(&point.stream)?;
            let covered =
                stream.unsettled.iter().take(point.count.saturating_sub(stream.settled) as usize);
            let mut shown =
                covered.rev().filter_map(|(time, label)| Some((*time, label.as_ref()?)));
            let own = shown.clone().find(|(_, label)| label.is_programs());
            let just_ended = stream.latest.as_ref().map(|(_, label)| (0, label));
            own.or_else(|| shown.next())
                .or(just_ended)
                .map(|(time, label)| (time, label, point.stream))
        };
        match points
            .iter()
            .filter_map(last)
            .max_by_key(|(time, label, _)| (label.is_programs(), *time))
        {
            Some((_, label, stream)) => label.awaited_in(stream),
            None => Label::plain("wait", "wait for an event"),
        }
    }
}
