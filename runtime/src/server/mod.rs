//! The server's wire process: it owns the sockets and the clock, and never loads a driver.

mod child;
mod crew;
mod door;
mod ends;
mod lobby;
mod roster;
mod session;

use std::io;
use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, SyncSender};
use std::time::Instant;

use evenbeat_core::device::GpuId;
use evenbeat_core::limits::GPUS;
use evenbeat_core::params::{Mode, SessionParams};
use evenbeat_ipc::ulimit::blame;
use parking_lot::Mutex;
use rustls::ServerConnection;
use tracing::warn;

use self::door::{Knock, Porter};
use self::lobby::{Host, Lobby};
use self::roster::{Found, Phase, Roster};
use crate::handshake::{Channel, HandshakeError, Hello, Standing, VERSION};
use crate::identity::{PublicKey, SecretKey};
use crate::{probe, spawn, tls};

/// Connections that may have proved a key and be waiting for an answer. Each has a thread.
const GREETINGS: usize = 256;

/// What a server offers, and to whom.
pub struct Config {
    /// The server's own key.
    pub key: SecretKey,
    /// The clients that it admits, until [`Monitor::admit`] names others.
    pub clients: Vec<PublicKey>,
    /// The modes that it accepts.
    pub modes: Vec<Mode>,
    /// Its GPUs. Each serves one session at a time.
    pub gpus: u32,
    /// The command for a process that calls [`worker::run`](crate::worker::run) on a GPU.
    pub worker: Box<dyn Fn(u32) -> Command + Send + Sync>,
}

/// A server that is listening.
pub struct Server {
    lobby: Lobby,
    shared: Arc<Shared>,
}

/// Lets another thread steer a server, and wait for its sessions.
#[derive(Clone)]
pub struct Monitor(Arc<Shared>);

struct Shared {
    config: Config,
    clients: Mutex<Arc<[PublicKey]>>,
    greetings: AtomicUsize,
    roster: Roster,
    /// Held while a client measures the link.
    probing: Mutex<()>,
}

impl Server {
    /// Starts to listen.
    pub fn bind(address: impl ToSocketAddrs, config: Config) -> io::Result<Self> {
        let shared = Shared {
            clients: Mutex::new(config.clients[..].into()),
            greetings: AtomicUsize::new(0),
            roster: Roster::new(config.gpus),
            probing: Mutex::new(()),
            config,
        };
        Ok(Self { lobby: Lobby::new(TcpListener::bind(address)?)?, shared: Arc::new(shared) })
    }

    /// Where it listens.
    pub fn address(&self) -> io::Result<SocketAddr> {
        self.lobby.address()
    }

    /// A way to steer it.
    pub fn monitor(&self) -> Monitor {
        Monitor(Arc::clone(&self.shared))
    }

    /// Serves for good.
    pub fn run(self) -> ! {
        self.lobby.run(&self.shared)
    }
}

impl Host for Arc<Shared> {
    fn tls(&self) -> Result<ServerConnection, rustls::Error> {
        tls::server(&self.config.key, Arc::clone(&self.clients.lock()))
    }

    fn admit(&self, peer: SocketAddr, deadline: Instant) -> Result<SyncSender<Channel>, String> {
        let place = Greeting::admit(self)
            .ok_or_else(|| format!("{GREETINGS} connections of its clients await an answer"))?;
        let (hand, handed) = mpsc::sync_channel(1);
        let started = spawn("connection", move || {
            if let Ok(Err(error)) = handed.recv().map(|channel| serve(place, channel, deadline)) {
                warn!("{peer}: {error}");
            }
        });
        started.map_err(|error| blame(format_args!("it cannot start a thread: {error}")))?;
        Ok(hand)
    }
}

impl Monitor {
    /// Admits these clients and no others on new connections.
    pub fn admit(&self, clients: &[PublicKey]) {
        *self.0.clients.lock() = clients.into();
    }

    /// Refuses new sessions from now on. Those that are running go on, and may still resume.
    /// Returns the number of GPUs that have one.
    pub fn drain(&self) -> usize {
        self.0.roster.enter(Phase::Draining);
        self.0.roster.busy()
    }

    /// Also breaks those off, and tells their clients why.
    pub fn stop(&self) {
        self.0.roster.enter(Phase::Stopping);
    }

    /// Returns when no GPU has a session, and every worker has cleared its GPU and gone.
    pub fn wait_until_idle(&self) {
        self.0.roster.wait_until_idle();
    }
}

fn serve(place: Greeting, mut channel: Channel, deadline: Instant) -> Result<(), HandshakeError> {
    let shared = Arc::clone(&place.0);
    let version: u32 = channel.receive(deadline)?;
    if version != VERSION {
        let older = if version < VERSION { "client" } else { "server" };
        return Err(channel.refuse(format!(
            "the client speaks protocol {version}, and the server {VERSION}; upgrade the {older}"
        )));
    }
    let (id, attempt, line) = match channel.receive(deadline)? {
        Hello::Open(params, first) => {
            let porter = Porter::new(channel.peer());
            let lease = check(&shared.config, &params, first)
                .and_then(|()| shared.roster.lease(params.gpus.into(), &porter.door))
                .map_err(|reason| channel.refuse(reason))?;
            drop(place);
            return session::run(&shared.config, &lease, porter, channel, &params, first);
        }
        Hello::Probe => {
            // A flood would starve the links of running sessions.
            let turn = shared.probing.try_lock().filter(|_| shared.roster.busy() == 0);
            return probe::answer(channel, shared.config.gpus, turn.is_some());
        }
        Hello::Join(id, attempt, line) => (id, attempt, Some(line)),
        Hello::Resume(id, attempt) => (id, attempt, None),
    };
    match shared.roster.find(id, channel.peer()) {
        Some(Found::Running(door)) => door.knock(Knock { attempt, line, channel }),
        Some(Found::Over(outcome)) if line.is_none() => {
            channel.send(&Ok::<_, String>(Standing::Over(outcome)))
        }
        _ => Err(channel.refuse("it has no such session, so it may have been restarted".into())),
    }
}

/// Says why a server can never take a session.
fn check(config: &Config, params: &SessionParams, first: GpuId) -> Result<(), String> {
    params.check().map_err(|error| error.to_string())?;
    let mode = params.mode;
    let wanted = params.gpus;
    let offered = config.gpus;
    if !config.modes.contains(&mode) {
        Err(format!("it does not accept `{mode}` mode unless started with `--allow-mode {mode}`"))
    } else if first.index() + usize::from(wanted) > GPUS.into() {
        Err(format!("a session has at most {GPUS} GPUs"))
    } else if u32::from(wanted) > offered {
        Err(format!("the session needs {wanted} GPUs, and it was started with `--gpus {offered}`"))
    } else {
        Ok(())
    }
}

/// One of the [`GREETINGS`].
struct Greeting(Arc<Shared>);

impl Greeting {
    fn admit(shared: &Arc<Shared>) -> Option<Self> {
        let place = Self(Arc::clone(shared));
        (shared.greetings.fetch_add(1, Ordering::Relaxed) < GREETINGS).then_some(place)
    }
}

impl Drop for Greeting {
    fn drop(&mut self) {
        self.0.greetings.fetch_sub(1, Ordering::Relaxed);
    }
}
