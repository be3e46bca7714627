//! One worker's process, as the server's main process sees it.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{self, Command, Stdio};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use evenbeat_core::device::{DeviceError, Direction};
use evenbeat_core::failure::{Failure, STALLED_STATUS};
use evenbeat_core::params::Flow;
use evenbeat_core::worker::{CallTimes, ring_records};
use evenbeat_ipc::{Consumer, Producer, ring, send_files, wait_for_close};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;

use super::error::WorkerError;
use crate::agreement::Share;
use crate::clock::Clock;
use crate::handshake::OPEN_TIME;
use crate::spawn;
use crate::store::SharedWorkspace;
use crate::worker::{EXIT_TIME, Opened, Orders, populate, read_message, write_message};

/// A worker. Dropping this ends it, and returns once it has gone.
pub(super) struct WorkerProcess {
    socket: UnixStream,
    /// For telling it to write its store of uploads, if it has one.
    keeper: Option<UnixStream>,
    exit: Arc<ExitWatch>,
}

/// Shared with the thread that waits for the worker's end.
pub(super) struct ExitWatch {
    process: Mutex<process::Child>,
    /// How it ended.
    status: OnceLock<String>,
}

/// What the client is told once a worker's rings have closed.
#[derive(Clone)]
pub(super) enum DeathNotice {
    /// It ran, and has ended or is about to.
    Exited(Arc<ExitWatch>),
    /// It never started.
    NotStarted(Failure),
}

impl DeathNotice {
    pub(super) fn failure(self) -> Failure {
        match self {
            Self::Exited(worker) => {
                Failure::WorkerDied(worker.status.get().map_or("it exited", String::as_str).into())
            }
            Self::NotStarted(failure) => failure,
        }
    }
}

/// For each connection, the rings to and from the worker.
pub(super) type Rings = Vec<(Producer, Consumer)>;

impl WorkerProcess {
    /// Starts a worker for each command, and waits for their public keys. None has opened its GPU yet.
    pub(super) fn start_all(
        commands: impl Iterator<Item = Command>,
    ) -> Result<Vec<(Self, Share)>, WorkerError> {
        let workers = commands.map(Self::spawn).collect::<io::Result<Vec<_>>>()?;
        workers.into_iter().map(|worker| worker.hear().map(|share| (worker, share))).collect()
    }

    /// Gives it its orders, and the rings of its connections to the client.
    pub(super) fn instruct(
        &mut self,
        orders: &Orders,
        workspace: &SharedWorkspace,
    ) -> io::Result<Rings> {
        let mut rings = Vec::new();
        write_message(&self.socket, orders)?;
        send_files(&self.socket, &workspace.files())?;
        if orders.keep.is_some() {
            let (ours, theirs) = UnixStream::pair()?;
            send_files(&self.socket, &[theirs.as_fd()])?;
            ours.set_read_timeout(Some(EXIT_TIME))?;
            self.keeper = Some(ours);
        }
        for connection in orders.params.connections() {
            let up = ring_for(&orders.params.flow(connection, Direction::Up))?;
            let down = ring_for(&orders.params.flow(connection, Direction::Down))?;
            self.give(&up, &down)?;
            let up = Producer::open(up)?;
            let down = Consumer::open(down)?;
            populate(&orders.params, connection, [up.closer(), down.closer()]);
            rings.push((up, down));
        }
        Ok(rings)
    }

    /// Gives it the rings of its next connection.
    pub(super) fn give(&self, up: &OwnedFd, down: &OwnedFd) -> io::Result<()> {
        send_files(&self.socket, &[up.as_fd(), down.as_fd()])
    }

    /// Waits for it to open its GPU. From then on its death closes its rings.
    pub(super) fn await_gpu(&self, rings: &Rings) -> Result<Opened, WorkerError> {
        let opened: Result<Opened, DeviceError> = self.hear()?;
        let gpu = opened.map_err(WorkerError::CannotOpen)?;
        self.watch(rings).map(|()| gpu).map_err(WorkerError::Spawn)
    }

    /// If this fails the worker is dead, which the session learns in the usual way.
    pub(super) fn start_clock(&self, clock: Clock, times: Option<CallTimes>) {
        let _ = write_message(&self.socket, &(clock, times));
    }

    pub(super) fn death(&self) -> DeathNotice {
        DeathNotice::Exited(Arc::clone(&self.exit))
    }

    /// Tells it that its session is over, so that it writes its store once its rings have closed.
    pub(super) fn start_saving(&self) {
        let _ = self.keeper.as_ref().map(|mut keeper| keeper.write_all(&[1]));
    }

    /// Waits for that, for as long as it shows signs of life. Returns the words of any error.
    pub(super) fn await_saving(&self) -> Option<String> {
        let mut said = Vec::new();
        let _ = self.keeper.as_ref()?.read_to_end(&mut said);
        said.retain(|&byte| byte != 0);
        (!said.is_empty()).then(|| String::from_utf8_lossy(&said).into())
    }

    /// Tells it to clear its GPU and exit.
    pub(super) fn stop(&self) {
        let _ = self.keeper.as_ref().map(|keeper| keeper.shutdown(Shutdown::Write));
        let _ = self.socket.shutdown(Shutdown::Write);
    }

    fn hear<T: DeserializeOwned>(&self) -> Result<T, WorkerError> {
        read_message(&self.socket).map_err(|error| match error.kind() {
            io::ErrorKind::WouldBlock => WorkerError::OpenTimedOut,
            _ => WorkerError::Died(self.exit.reap().into()),
        })
    }

    fn spawn(mut command: Command) -> io::Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        socket.set_read_timeout(Some(OPEN_TIME))?;
        // A driver may print a kernel's text or its faults, and those are the program's secrets.
        command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::null());
        // In a group of its own, it does not get the terminal's Ctrl-C.
        let process = Mutex::new(command.process_group(0).spawn()?);
        Ok(Self {
            socket,
            keeper: None,
            exit: Arc::new(ExitWatch { process, status: OnceLock::new() }),
        })
    }

    fn watch(&self, rings: &Rings) -> io::Result<()> {
        let closers: Vec<_> =
            rings.iter().flat_map(|(up, down)| [up.closer(), down.closer()]).collect();
        let socket = self.socket.try_clone()?;
        let exit = Arc::clone(&self.exit);
        socket.set_read_timeout(None)?;
        spawn("watch", move || {
            wait_for_close(&socket);
            exit.reap();
            closers.iter().for_each(|closer| closer.close());
        })
    }
}

pub(super) fn ring_for(flow: &Flow) -> io::Result<OwnedFd> {
    ring(ring_records(flow), flow.record_bytes())
}

impl Drop for WorkerProcess {
    fn drop(&mut self) {
        self.stop();
        self.exit.reap();
    }
}

impl ExitWatch {
    /// Waits for a worker that is on its way out, and kills it if it is stuck.
    fn reap(&self) -> &str {
        const PAUSE: Duration = Duration::from_millis(5);
        self.status.get_or_init(|| {
            let mut process = self.process.lock();
            for _ in 0..EXIT_TIME.as_millis() / PAUSE.as_millis() {
                if !matches!(process.try_wait(), Ok(None)) {
                    break;
                }
                std::thread::sleep(PAUSE);
            }
            let _ = process.kill();
            match process.wait() {
                Ok(status) if status.code() == Some(STALLED_STATUS) => {
                    "the GPU stopped taking work, as it can after a fault in a kernel".into()
                }
                Ok(status) => status.to_string(),
                Err(error) => error.to_string(),
            }
        })
    }
}
