//! The trace's file, in the JSON of Chrome's trace events.
//!
//! `evenbeat run` opens and closes the array, and every process appends whole events to it.

use std::collections::HashMap;
use std::fmt::Write as _;
use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::path::PathBuf;

use evenbeat_core::program::StreamId;

use super::names::{Label, escaped, stream_name};
use crate::os::{say, thread};

/// Holds the file's absolute path, in a process that is traced.
pub const TRACE_VARIABLE: &str = "EVENBEAT_TRACE";

/// Nothing is added to a file that is this large.
const MOST_BYTES: u64 = 1 << 30;
/// A stream is shown as a thread, with a number above any that Linux gives.
const FIRST_STREAM: u32 = 1 << 23;

#[derive(Clone, Copy)]
pub(super) enum Track {
    /// The caller.
    Thread,
    Stream(StreamId),
}

pub(super) struct TraceFile {
    /// It is `None` once writing has failed.
    path: Option<PathBuf>,
    pid: u32,
    unwritten: String,
    streams: HashMap<StreamId, u32>,
    next_stream: u32,
}

impl TraceFile {
    pub(super) fn from_environment() -> Option<Self> {
        let mut file = Self {
            path: Some(std::env::var_os(TRACE_VARIABLE)?.into()),
            pid: std::process::id(),
            unwritten: String::new(),
            streams: HashMap::new(),
            next_stream: FIRST_STREAM,
        };
        let name = std::fs::read_to_string("/proc/self/comm").unwrap_or_default();
        file.name("process_name", file.pid, &escaped(&name));
        Some(file)
    }

    /// The span is in nanoseconds, as [`now`] gives them.
    pub(super) fn add(&mut self, track: Track, span: Range<u64>, label: &Label) {
        let tid = match track {
            Track::Thread => thread::id() as u32,
            Track::Stream(stream) => self.number(stream),
        };
        let [start, length] =
            [span.start, span.end - span.start].map(|ns| format!("{}.{:03}", ns / 1000, ns % 1000));
        let (pid, Label { category, name, details }) = (self.pid, label);
        let _ = write!(
            self.unwritten,
            r#",{{"ph":"X","pid":{pid},"tid":{tid},"ts":{start},"dur":{length},"cat":"{category}","name":"{name}","args":{{{details}}}}}"#
        );
        self.unwritten.push('\n');
    }

    pub(super) fn forget(&mut self, stream: StreamId) {
        self.streams.remove(&stream);
    }

    /// It keeps no descriptor, which the program might close or pass on.
    pub(super) fn flush(&mut self) {
        let append = |path| {
            let mut file = File::options().append(true).open(path)?;
            if file.metadata()?.len() >= MOST_BYTES {
                return Err(io::Error::other(format!("it has reached {} GiB", MOST_BYTES >> 30)));
            }
            file.write_all(self.unwritten.as_bytes())
        };
        if let Some(Err(error)) =
            self.path.as_ref().filter(|_| !self.unwritten.is_empty()).map(append)
        {
            say(&format!("warning: the trace ends early: {error}"));
            self.path = None;
        }
        self.unwritten.clear();
    }

    fn number(&mut self, stream: StreamId) -> u32 {
        if let Some(&number) = self.streams.get(&stream) {
            return number;
        }
        let number = self.next_stream;
        self.next_stream = number.saturating_add(1);
        self.streams.insert(stream, number);
        self.name("thread_name", number, &stream_name(stream));
        number
    }

    fn name(&mut self, kind: &str, tid: u32, name: &str) {
        let pid = self.pid;
        let _ = writeln!(
            self.unwritten,
            r#",{{"ph":"M","pid":{pid},"tid":{tid},"name":"{kind}","args":{{"name":"{name}"}}}}"#
        );
    }
}

/// Nanoseconds on a clock that all processes share.
pub(super) fn now() -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a local.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}
