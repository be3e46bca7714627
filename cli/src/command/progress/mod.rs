//! The line that a terminal shows while the program waits on a long transfer.
//!
//! The daemon reads the client's counts and words the line, `episode` decides when there is one, and
//! `run` has `terminal` draw it.

mod episode;
mod terminal;

use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use evenbeat_core::client::Transfers;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use self::episode::Watcher;
pub use self::terminal::Terminal;

/// Starts a line from the daemon that holds the words to show, or none if the line is to go.
const PROGRESS: &str = "progress ";
const SAMPLE_INTERVAL: Duration = Duration::from_millis(90);

/// The daemon's part.
pub struct Reporter {
    start: Instant,
    sampled: Duration,
    watcher: Watcher,
    is_shown: bool,
}

impl Reporter {
    pub fn new() -> Self {
        let (sampled, watcher, is_shown) = Default::default();
        Self { start: Instant::now(), sampled, watcher, is_shown }
    }

    /// Tells `run` what to show, unless it has just done so. `read` gives nothing once work has ended.
    pub fn poll(&mut self, mut run: &UnixStream, read: impl FnOnce() -> Option<Transfers>) {
        let now = self.start.elapsed();
        if now - self.sampled < SAMPLE_INTERVAL {
            return;
        }
        self.sampled = now;
        let words = read().and_then(|transfers| self.watcher.watch(now, transfers));
        if (words.is_some() || self.is_shown) && has_room(run) {
            self.is_shown = words.is_some();
            let line = format!("{PROGRESS}{}\n", words.unwrap_or_default());
            let _ = run.write_all(line.as_bytes());
        }
    }
}

/// A `run` that is stopped reads nothing, and a full socket would block any thread that logs. A Unix
/// socket is said to be writable only while it is mostly empty.
fn has_room(socket: impl AsFd) -> bool {
    let mut socket = [PollFd::new(&socket, PollFlags::OUT)];
    poll(&mut socket, Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn progress_that_nobody_reads_leaves_room_for_messages() {
        let (mut socket, _unread) = UnixStream::pair().unwrap();
        socket.set_nonblocking(true).unwrap();
        let mut lines = 0;
        while has_room(&socket) {
            socket.write_all(&[0; 80]).unwrap();
            lines += 1;
        }
        assert!(lines > 0);
        (0..lines).for_each(|_| socket.write_all(&[0; 80]).unwrap());
    }
}
