//! What `run` and the daemon say to each other, and how the daemon admits the program's processes.
//!
//! The daemon writes lines, which `run` shows unless they begin with one of the words here or are
//! [progress](super::progress). `run` writes [`RunMessage`]s.

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::time::Duration;

use evenbeat_core::device::DeviceInfo;
use evenbeat_ipc::{Listener, ulimit};
use evenbeat_runtime::client::{Run, Session};
use rustix::net::sockopt::socket_peercred;
use serde::{Deserialize, Serialize};

use super::local::visible_devices;

/// Starts the line that says that the program may start. [`Begun`] follows, in JSON.
pub const READY: &str = "ready ";
/// Starts a lasting session's last line to a command. Whether that has succeeded follows.
pub const VERDICT: &str = "verdict ";

/// The pause after a process could not be admitted.
const PAUSE: Duration = Duration::from_millis(100);

/// What `run` needs to start its program.
#[derive(Clone, Serialize, Deserialize)]
pub struct Begun {
    /// Where its processes attach.
    pub address: String,
    pub gpus: Vec<DeviceInfo>,
    /// The variables by which a server of the session's own has chosen its cards.
    pub applied: Vec<(String, OsString)>,
}

/// One byte from `run`. Closing the socket counts as `CutShort`.
#[derive(Clone, Copy, PartialEq)]
pub enum RunMessage {
    /// The program's process ID follows, in four bytes.
    ProgramStarted = 1,
    ProgramSucceeded = 2,
    ProgramFailed = 3,
    CutShort = 4,
    /// The folder of the drop-in libraries follows, after its length in two bytes.
    Libraries = 5,
}

/// What `run` has said of its program.
#[derive(Default)]
pub struct Program {
    id: OnceLock<u32>,
    pub libraries: OnceLock<PathBuf>,
}

impl Begun {
    /// The servers may have applied this process's choice of GPUs.
    pub fn new(address: String, session: &Session, servers_choose: bool) -> Self {
        let applied = if servers_choose { visible_devices() } else { Vec::new() };
        Self { address, gpus: session.gpus(), applied }
    }

    pub fn send(&self, mut socket: &UnixStream) -> io::Result<()> {
        socket.write_all(format!("{READY}{}\n", serde_json::to_string(self)?).as_bytes())
    }
}

impl Program {
    /// Reads until `run` says whether the program has succeeded. `None` stands for `CutShort`.
    pub fn await_end(&self, socket: &UnixStream) -> Option<bool> {
        let end = self.read_until_end(socket);
        // No process has this ID, and those that wait to be admitted need one.
        let _ = self.id.set(0);
        end
    }

    /// Admits processes until the listener is closed. The program's own keeps its ID through `exec`,
    /// and no child has it.
    pub fn admit_all(&self, listener: &Listener, run: &Run, user: &UnixStream) {
        let admit = |socket: UnixStream| {
            let peer = socket_peercred(&socket)?.pid.as_raw_nonzero().get().cast_unsigned();
            run.admit(socket, peer == *self.id.wait())
        };
        loop {
            match listener.accept().map(admit) {
                Err(error) if error.kind() == io::ErrorKind::InvalidInput => return,
                Err(error) | Ok(Err(error)) => {
                    let why = ulimit::blame(error);
                    tell!(user, "warning: a process could not join the session: {why}");
                    std::thread::sleep(PAUSE);
                }
                Ok(Ok(())) => {}
            }
        }
    }

    fn read_until_end(&self, mut socket: &UnixStream) -> Option<bool> {
        loop {
            let [message] = read(socket)?;
            let is = |kind: RunMessage| message == kind as u8;
            if is(RunMessage::ProgramStarted) {
                self.id.set(u32::from_le_bytes(read(socket)?)).ok()?;
            } else if is(RunMessage::Libraries) {
                let mut path = vec![0; u16::from_le_bytes(read(socket)?).into()];
                socket.read_exact(&mut path).ok()?;
                self.libraries.set(OsString::from_vec(path).into()).ok()?;
            } else {
                let succeeded = is(RunMessage::ProgramSucceeded);
                return (succeeded || is(RunMessage::ProgramFailed)).then_some(succeeded);
            }
        }
    }
}

fn read<const N: usize>(mut socket: &UnixStream) -> Option<[u8; N]> {
    let mut bytes = [0; N];
    socket.read_exact(&mut bytes).ok().map(|()| bytes)
}
