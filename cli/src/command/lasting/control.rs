//! How a command reaches a lasting session's daemon.
//!
//! It sends one [`Request`] as a line of JSON, which the daemon acknowledges with one byte. It then answers in
//! [lines](crate::command::run_messages).

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use evenbeat_core::failure::printable;
use serde::{Deserialize, Serialize};

use super::entry::{Name, Place};
use super::report::Report;

/// How long either end waits for a line that the other has ready.
const PROMPT: Duration = Duration::from_secs(10);
const REQUEST_BYTES: u64 = 4096;
/// As much of a command line as `status` shows.
const SHOWN_CHARS: usize = 100;

/// `Status` and `Down` must keep their form, so that an upgrade leaves no session beyond reach.
#[derive(Serialize, Deserialize)]
pub enum Request {
    Run { version: String, command: String },
    Status,
    Down { now: bool },
}

impl Request {
    pub fn run(program: &[std::ffi::OsString]) -> Self {
        let words = Vec::from_iter(program.iter().map(|word| word.to_string_lossy())).join(" ");
        Self::Run {
            version: version(),
            command: printable(&words).chars().take(SHOWN_CHARS).collect(),
        }
    }

    /// Gives the socket on which the answer comes.
    pub fn send(&self, name: &Name) -> Result<UnixStream> {
        self.send_to(name, &Place::of(name)?)
    }

    pub(super) fn send_to(&self, name: &Name, place: &Place) -> Result<UnixStream> {
        let Place { address, pid, machine } = place;
        let mut socket = match evenbeat_ipc::connect(address) {
            Ok(socket) => socket,
            Err(error) => {
                // It may have ended just now.
                Place::of(name)?;
                bail!(
                    "the session `{name}` is held by process {pid} on {}, which cannot be reached from \
                     here, as from another machine or container: {error}",
                    printable(machine)
                );
            }
        };
        let line = serde_json::to_string(self)? + "\n";
        socket.set_read_timeout(Some(PROMPT))?;
        if socket.write_all(line.as_bytes()).and_then(|()| socket.read_exact(&mut [0])).is_err() {
            Place::of(name)?;
            bail!(
                "the session `{name}` does not answer; its process is {pid}, which may be stopped"
            );
        }
        socket.set_read_timeout(None)?;
        Ok(socket)
    }

    /// The command sends nothing more until it has been answered, so nothing is read too far.
    /// It fails for one that has given up waiting.
    pub(super) fn receive(mut socket: &UnixStream) -> Result<Self> {
        let mut line = String::new();
        socket.set_read_timeout(Some(PROMPT))?;
        BufReader::new(socket.take(REQUEST_BYTES)).read_line(&mut line)?;
        socket.set_read_timeout(None)?;
        socket.write_all(b"\n")?;
        serde_json::from_str(&line).context("it was started by another version of evenbeat")
    }
}

pub fn report(name: &Name) -> Result<Report> {
    report_from(name, &Place::of(name)?)
}

pub(super) fn report_from(name: &Name, place: &Place) -> Result<Report> {
    let socket = Request::Status.send_to(name, place)?;
    socket.set_read_timeout(Some(PROMPT))?;
    let report = serde_json::from_reader(BufReader::new(socket));
    report.with_context(|| format!("the session `{name}` (process {}) does not answer", place.pid))
}

/// `run` brings the program's libraries, which must be of the daemon's version.
pub(super) fn version() -> String {
    format!("{} ({})", env!("CARGO_PKG_VERSION"), evenbeat_core::program::VERSION)
}
