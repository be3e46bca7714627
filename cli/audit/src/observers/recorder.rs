//! Takes an observer's observations to a file, at the same small cost whatever they are.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, SyncSender};
use std::thread::JoinHandle;
use std::time::Duration;

use crate::trace::{Channel, Observation};
use rustix::time::{ClockId, clock_gettime};

/// Observations that may wait to be written. With one more, the recording is void.
const WAITING: usize = 1 << 18;
/// The writer wakes by itself, so that noting an observation never takes a system call.
const WRITE_EVERY: Duration = Duration::from_millis(20);

/// The clock that all of this machine's processes share.
pub fn now() -> Duration {
    clock_gettime(ClockId::Monotonic).try_into().unwrap_or_default()
}

/// A file of observations, and the thread that writes it. Dropping it completes the file.
pub struct Recorder {
    handle: RecorderHandle,
    writer: Option<JoinHandle<io::Result<()>>>,
}

/// Adds to a [`Recorder`], from any thread.
#[derive(Clone)]
pub struct RecorderHandle {
    /// `None` is the end, and is the file's last entry too.
    observations: SyncSender<Option<Observation>>,
    overflowed: Arc<AtomicBool>,
}

impl Recorder {
    /// Starts a new file.
    pub fn create(path: &Path) -> io::Result<Self> {
        let mut file = BufWriter::new(File::create_new(path)?);
        let (observations, waiting) = mpsc::sync_channel(WAITING);
        let handle = RecorderHandle { observations, overflowed: Arc::default() };
        let overflowed = Arc::clone(&handle.overflowed);
        let write = move || loop {
            std::thread::sleep(WRITE_EVERY);
            for entry in waiting.try_iter() {
                if overflowed.load(Ordering::SeqCst) {
                    return Ok(());
                }
                postcard::to_io(&entry, &mut file).map_err(io::Error::other)?;
                if entry.is_none() {
                    return file.flush();
                }
            }
        };
        let writer = std::thread::Builder::new().name("recorder".into()).spawn(write)?;
        Ok(Self { handle, writer: Some(writer) })
    }

    /// The way to add to it.
    pub fn handle(&self) -> &RecorderHandle {
        &self.handle
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        let _ = self.handle.observations.send(None);
        let _ = self.writer.take().map(JoinHandle::join);
    }
}

impl RecorderHandle {
    /// Adds an observation. It never blocks.
    pub fn note(&self, time: Duration, channel: Channel, bytes: usize, took: Duration) {
        let time = time.as_nanos() as u64;
        let bytes = bytes as u32;
        let took = took.as_nanos().try_into().unwrap_or(u32::MAX);
        if self.observations.try_send(Some(Observation { time, channel, bytes, took })).is_err() {
            self.invalidate();
        }
    }

    /// Makes the recording void, since an observation was lost.
    pub fn invalidate(&self) {
        self.overflowed.store(true, Ordering::SeqCst);
    }
}

/// Why a recording cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum RecordingError {
    /// The file could not be read.
    #[error(transparent)]
    Unreadable(#[from] io::Error),
    /// It lacks the entry that marks its end.
    #[error("its process died, or could not write it in time or for want of space")]
    Incomplete,
    /// It ends within an entry.
    #[error("it breaks off")]
    Truncated,
}

/// Reads a recording. It fails unless the file holds every observation.
pub fn read(path: &Path) -> Result<Vec<Observation>, RecordingError> {
    let bytes = fs::read(path)?;
    let mut observations = Vec::new();
    let mut rest = &bytes[..];
    while !rest.is_empty() {
        let entry;
        (entry, rest) = postcard::take_from_bytes(rest).map_err(|_| RecordingError::Truncated)?;
        let Some(observation) = entry else { return Ok(observations) };
        observations.push(observation);
    }
    Err(RecordingError::Incomplete)
}
