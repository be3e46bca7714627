//! Takes over a lasting daemon's standard error, which its workers and any `ssh` share. Each line goes
//! to the session's log, and to the commands that are listening.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;
use evenbeat_core::failure::printable;
use rustix::net::{SendFlags, send};

/// A log starts again at this size.
const LOG_BYTES: u64 = 1 << 20;
/// A longer line is split.
const LINE_BYTES: u64 = 4096;
/// Ends a line that only shows how far the pipe has been read.
const MARK: &[u8] = b"\0\n";
const FLUSH_TIME: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Log(Arc<(Mutex<State>, Condvar)>);

/// Dropping it stops the lines.
pub struct Listening(Log, u64);

struct State {
    file: File,
    began: Instant,
    listeners: BTreeMap<u64, UnixStream>,
    next_listener: u64,
    marks_sent: u64,
    marks_read: u64,
}

impl Log {
    /// From here on, standard output and error lead to it. `first` listens from the start.
    pub fn start(file: File, first: &UnixStream) -> Result<(Self, Listening)> {
        let (listeners, next_listener, marks_sent, marks_read) = Default::default();
        let began = Instant::now();
        let state = State { file, began, listeners, next_listener, marks_sent, marks_read };
        let log = Self(Arc::new((Mutex::new(state), Condvar::new())));
        let listening = log.listen(first)?;
        let (from, to) = io::pipe()?;
        let reading = log.clone();
        crate::command::spawn(move || reading.pass_on(BufReader::new(from)))?;
        rustix::stdio::dup2_stdout(&to)?;
        rustix::stdio::dup2_stderr(&to)?;
        Ok((log, listening))
    }

    pub fn listen(&self, socket: &UnixStream) -> io::Result<Listening> {
        let socket = socket.try_clone()?;
        let mut state = self.lock();
        state.next_listener += 1;
        let number = state.next_listener;
        state.listeners.insert(number, socket);
        Ok(Listening(self.clone(), number))
    }

    /// Writes a line to the file alone.
    pub fn note(&self, words: &str) {
        self.lock().write(words);
    }

    /// Returns once all that has been written so far has been passed on.
    pub fn flush(&self) {
        let mut state = self.lock();
        state.marks_sent += 1;
        let mark = state.marks_sent;
        drop(state);
        if io::stderr().write_all(MARK).is_ok() {
            let is_behind = |state: &mut State| state.marks_read < mark;
            drop(self.0.1.wait_timeout_while(self.lock(), FLUSH_TIME, is_behind));
        }
    }

    fn pass_on(&self, mut pipe: impl BufRead) {
        let mut line = Vec::new();
        while pipe.by_ref().take(LINE_BYTES).read_until(b'\n', &mut line).is_ok_and(|len| len > 0) {
            let mut state = self.lock();
            let words = printable(&String::from_utf8_lossy(&line));
            let words = words.trim_end();
            if !words.is_empty() {
                state.write(words.strip_prefix("evenbeat: ").unwrap_or(words));
                let line = format!("{words}\n");
                for listener in state.listeners.values() {
                    // A command that is stopped reads nothing, and must not hold up the others.
                    let _ = send(listener, line.as_bytes(), SendFlags::DONTWAIT);
                }
            }
            state.marks_read += u64::from(line.ends_with(MARK));
            self.0.1.notify_all();
            line.clear();
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn write(&mut self, words: &str) {
        if self.file.metadata().is_ok_and(|file| file.len() >= LOG_BYTES) {
            let _ = self.file.set_len(0);
        }
        let seconds = self.began.elapsed().as_secs_f64();
        let _ = self.file.write_all(format!("{seconds:9.1} s  {words}\n").as_bytes());
    }
}

impl Drop for Listening {
    fn drop(&mut self) {
        self.0.lock().listeners.remove(&self.1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_log_starts_again() {
        let log = tempfile::NamedTempFile::new().unwrap();
        let file = File::options().append(true).open(&log).unwrap();
        file.set_len(LOG_BYTES - 1).unwrap();
        let (listeners, next_listener, marks_sent, marks_read) = Default::default();
        let began = Instant::now();
        let mut state = State { file, began, listeners, next_listener, marks_sent, marks_read };
        state.write("the last that fits");
        assert!(state.file.metadata().unwrap().len() > LOG_BYTES);
        state.write("the first again");
        let text = std::fs::read_to_string(&log).unwrap();
        assert_eq!(text.split_once(" s  ").unwrap().1, "the first again\n");
    }
}
