//! The server's wire process: it owns the sockets and the clock, and never loads a driver.

mod child;
mod crew;
mod ends;
mod session;

use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use evenbeat_core::device::GpuId;
use evenbeat_core::limits::GPUS;
use evenbeat_core::terms::{Mode, Terms};
use parking_lot::{Condvar, Mutex};
use tracing::warn;

use crate::handshake::{Channel, HandshakeError, Hello, Line, STEP_TIME, SessionId, VERSION};
use crate::identity::{PublicKey, SecretKey};
use crate::net::accept_for_good;
use crate::{spawn, tls};

/// Connections that may be in their handshake at once. More are closed unanswered.
pub const GREETINGS: usize = 64;
/// How long a client waits for a GPU, so that it can follow a session that is just closing.
const BUSY_TIME: Duration = Duration::from_secs(3);

/// What a server offers, and to whom.
pub struct Config {
    /// The server's own key.
    pub key: SecretKey,
    /// The clients that it admits.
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

/// Lets another thread wait for a server's sessions.
pub struct Monitor(Arc<Shared>);

struct Shared {
    config: Config,
    greetings: AtomicUsize,
    /// The session on each GPU.
    gpus: Mutex<Vec<Option<Tenant>>>,
    freed: Condvar,
}

#[derive(Clone)]
struct Tenant {
    id: SessionId,
    client: Option<PublicKey>,
    /// Takes the session's other connections.
    joins: mpsc::SyncSender<(Line, Channel)>,
}

impl Server {
    /// Starts to listen.
    pub fn bind(address: impl ToSocketAddrs, config: Config) -> io::Result<Self> {
        let gpus = Mutex::new((0..config.gpus).map(|_| None).collect());
        let shared = Shared { config, greetings: AtomicUsize::new(0), gpus, freed: Condvar::new() };
        Ok(Self { listener: TcpListener::bind(address)?, shared: Arc::new(shared) })
    }

    /// Where it listens.
    pub fn address(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }

    /// A way to wait for its sessions.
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
    /// Returns when no GPU has a session, and every worker has cleared its GPU and gone.
    pub fn wait_until_idle(&self) {
        self.0.freed.wait_while(&mut self.0.gpus.lock(), |gpus| gpus.iter().any(Option::is_some));
    }
}

fn serve(place: Greeting, socket: TcpStream) -> Result<(), HandshakeError> {
    let (shared, deadline) = (Arc::clone(&place.0), Instant::now() + STEP_TIME);
    let mut channel = Channel::establish(
        socket,
        tls::server(&shared.config.key, &shared.config.clients),
        deadline,
    )?;
    let version: u32 = channel.receive(deadline)?;
    if version != VERSION {
        return Err(channel
            .refuse(format!("the client speaks protocol {version}, and the server {VERSION}")));
    }
    match channel.receive(deadline)? {
        Hello::Open(terms, first) => {
            let (lease, joins) = shared
                .lease(&terms, first, channel.peer())
                .map_err(|reason| channel.refuse(reason))?;
            drop(place);
            session::run(&lease, channel, &terms, first, joins)
        }
        Hello::Join(id, line) => {
            let is_meant = |tenant: &&Tenant| tenant.id == id && tenant.client == channel.peer();
            let joins = shared
                .gpus
                .lock()
                .iter()
                .flatten()
                .find(is_meant)
                .map(|tenant| tenant.joins.clone());
            let joins = joins.ok_or_else(|| channel.refuse("there is no such session".into()))?;
            joins
                .try_send((line, channel))
                .map_err(|_| HandshakeError::Broken("a connection too many".into()))
        }
    }
}

impl Shared {
    /// Takes the GPUs for a new session, or says why not.
    fn lease(
        &self,
        terms: &Terms,
        first: GpuId,
        client: Option<PublicKey>,
    ) -> Result<(Lease<'_>, session::Joins), String> {
        terms.check()?;
        if !self.config.modes.contains(&terms.mode) {
            let mode = terms.mode;
            return Err(format!(
                "it does not accept `{mode}` mode unless started with `--allow-mode {mode}`"
            ));
        }
        let (wanted, offered) = (usize::from(terms.gpus), self.config.gpus);
        if first.index() + wanted > GPUS.into() {
            return Err(format!("a session has at most {GPUS} GPUs"));
        }
        if wanted > offered as usize {
            return Err(format!(
                "the session needs {wanted} GPUs, and it was started with `--gpus {offered}`"
            ));
        }
        let free = |gpus: &[Option<Tenant>]| -> Vec<_> {
            (0..gpus.len()).filter(|&gpu| gpus[gpu].is_none()).take(wanted).collect()
        };
        let mut gpus = self.gpus.lock();
        self.freed.wait_while_for(&mut gpus, |gpus| free(gpus).len() < wanted, BUSY_TIME);
        let taken = free(&gpus);
        if taken.len() < wanted {
            return Err("it is busy: each GPU serves one session at a time".into());
        }
        let (id, (joins, joined)) =
            (SessionId(crate::random()), mpsc::sync_channel(terms.connections().count()));
        let tenant = Tenant { id, client, joins };
        taken.iter().for_each(|&gpu| gpus[gpu] = Some(tenant.clone()));
        Ok((Lease { shared: self, gpus: taken, id }, joined))
    }
}

/// GPUs, held for a session.
struct Lease<'a> {
    shared: &'a Shared,
    gpus: Vec<usize>,
    id: SessionId,
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        let mut gpus = self.shared.gpus.lock();
        self.gpus.iter().for_each(|&gpu| gpus[gpu] = None);
        self.shared.freed.notify_all();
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
