//! The server's wire process: it owns the sockets and the clock, and never loads a driver.

mod child;
mod crew;
mod door;
mod ends;
mod roster;
mod session;

use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use evenbeat_core::device::GpuId;
use evenbeat_core::limits::GPUS;
use evenbeat_core::terms::{Mode, Terms};
use parking_lot::Mutex;
use tracing::warn;

use self::door::{Knock, Porter};
use self::roster::{Found, Phase, Roster};
use crate::handshake::{Channel, HandshakeError, Hello, STEP_TIME, Standing, VERSION};
use crate::identity::{PublicKey, SecretKey};
use crate::net::accept_for_good;
use crate::{probe, spawn, tls};

/// Connections that may be in their handshake at once. More are closed unanswered.
pub const GREETINGS: usize = 64;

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
    listener: TcpListener,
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
        Ok(Self { listener: TcpListener::bind(address)?, shared: Arc::new(shared) })
    }

    /// Where it listens.
    pub fn address(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }

    /// A way to steer it.
    pub fn monitor(&self) -> Monitor {
        Monitor(Arc::clone(&self.shared))
    }

    /// Serves for good.
    pub fn run(self) -> ! {
        accept_for_good(&self.listener, |socket, peer| {
            let Some(place) = Greeting::admit(&self.shared) else { return Ok(()) };
            spawn("connection", move || {
                if let Err(error) = serve(place, socket) {
                    warn!("{peer}: {error}");
                }
            })
        })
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

fn serve(place: Greeting, socket: TcpStream) -> Result<(), HandshakeError> {
    let (shared, deadline) = (Arc::clone(&place.0), Instant::now() + STEP_TIME);
    let clients = Arc::clone(&shared.clients.lock());
    let mut channel =
        Channel::establish(socket, tls::server(&shared.config.key, clients), deadline)?;
    let version: u32 = channel.receive(deadline)?;
    if version != VERSION {
        let older = if version < VERSION { "client" } else { "server" };
        return Err(channel.refuse(format!(
            "the client speaks protocol {version}, and the server {VERSION}; upgrade the {older}"
        )));
    }
    let (id, attempt, line) = match channel.receive(deadline)? {
        Hello::Open(terms, first) => {
            let porter = Porter::new(channel.peer());
            let lease = check(&shared.config, &terms, first)
                .and_then(|()| shared.roster.lease(terms.gpus.into(), &porter.door))
                .map_err(|reason| channel.refuse(reason))?;
            drop(place);
            return session::run(&shared.config, &lease, porter, channel, &terms, first);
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
fn check(config: &Config, terms: &Terms, first: GpuId) -> Result<(), String> {
    terms.check()?;
    let (mode, wanted, offered) = (terms.mode, terms.gpus, config.gpus);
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
