//! The server as its user sees it, and what it does with each authenticated connection.

use std::io;
use std::net::{SocketAddr, TcpListener, ToSocketAddrs};

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, SyncSender};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use evenbeat_core::device::GpuId;
use evenbeat_core::link::STEP_TIME;
use evenbeat_core::params::SessionParams;
use parking_lot::Mutex;
use rustls::ServerConnection;
use tracing::warn;

use super::acceptor::{Acceptor, Admission};
use super::config::Config;
use super::error::{Refusal, ServeError};
use super::figures::Figures;
use super::handoff::{Handoff, Incoming};
use super::leases::{Found, GpuLeases, Phase};
use super::{queue, session};
use crate::attestation::{self, Attester};
use crate::cores::usable_cpus;
use crate::datagram::Port;
use crate::handshake::{
    HandshakeError, Hello, Keep, Offer, ResumeAnswer, Terms, TlsChannel, VERSION,
};
use crate::identity::PublicKey;
use crate::store::{Root, remote};
use crate::{probe, spawn, tls};

/// Connections that may have proved a key and be waiting for an answer. Each has a thread.
const GREETINGS: usize = 256;

/// A port that the system chooses for TCP may be taken for UDP, so this many are tried.
const PORT_TRIES: usize = 16;

/// A server that is listening.
pub struct Server {
    acceptor: Acceptor,
    state: Arc<ServerState>,
}

/// Lets another thread steer a server, and wait for its sessions.
#[derive(Clone)]
pub struct Monitor(Arc<ServerState>);

struct ServerState {
    config: Config,
    store: OnceLock<Root>,
    attester: OnceLock<Box<Attester>>,
    clients: Mutex<Arc<[PublicKey]>>,
    greetings: AtomicUsize,
    leases: GpuLeases,
    /// `None` if the UDP port could not be had.
    port: Option<Arc<Port>>,
    /// Held while a client measures the link, or asks for evidence alone.
    probing: Mutex<()>,
    /// See [`Hello::Rank`].
    rank: [u8; 16],
}

impl Server {
    /// Starts to listen.
    pub fn bind(address: impl ToSocketAddrs, config: Config) -> io::Result<Self> {
        let (listener, port) = listen(&address.to_socket_addrs()?.collect::<Vec<_>>())?;
        let state = ServerState {
            port,
            store: OnceLock::new(),
            attester: OnceLock::new(),
            clients: Mutex::new(config.clients[..].into()),
            greetings: AtomicUsize::new(0),
            leases: GpuLeases::new(config.gpus.len() as u32),
            probing: Mutex::new(()),
            rank: crate::random(),
            config,
        };
        Ok(Self { acceptor: Acceptor::new(listener)?, state: Arc::new(state) })
    }

    /// Has it keep its clients' code and uploads between sessions. Otherwise it writes no file.
    #[must_use]
    pub fn with_store(self, root: Option<Root>) -> Self {
        let _ = root.map(|root| self.state.store.set(root));
        self
    }

    /// Has it give evidence to clients that ask. Otherwise it has none.
    #[must_use]
    pub fn with_attester(self, attester: Box<Attester>) -> Self {
        let _ = self.state.attester.set(attester);
        self
    }

    /// Lets so many clients wait for GPUs, in place of [`DEFAULT_QUEUE`](super::DEFAULT_QUEUE).
    #[must_use]
    pub fn with_queue(self, places: u16) -> Self {
        self.state.leases.set_queue(places);
        self
    }

    /// Where it listens.
    pub fn address(&self) -> io::Result<SocketAddr> {
        self.acceptor.address()
    }

    /// A way to steer it.
    pub fn monitor(&self) -> Monitor {
        Monitor(Arc::clone(&self.state))
    }

    /// Serves, and never returns.
    pub fn run(self) -> ! {
        self.acceptor.run(&self.state)
    }
}

impl Admission for Arc<ServerState> {
    fn tls(&self) -> Result<ServerConnection, rustls::Error> {
        tls::server(&self.config.key, Arc::clone(&self.clients.lock()))
    }

    fn admit(
        &self,
        peer: SocketAddr,
        deadline: Instant,
    ) -> Result<SyncSender<TlsChannel>, Refusal> {
        let count = |refusal: &Refusal| self.leases.tally.count(|figures| refusal.count(figures));
        let slot = GreetingSlot::admit(self).ok_or(Refusal::TooManyGreetings(GREETINGS));
        let slot = slot.inspect_err(count)?;
        let (sender, receiver) = mpsc::sync_channel(1);
        let state = Arc::clone(self);
        let started = spawn("connection", move || {
            if let Ok(Err(error)) = receiver.recv().map(|channel| serve(slot, channel, deadline)) {
                if let ServeError::Refused(refusal) = &error {
                    state.leases.tally.count(|figures| refusal.count(figures));
                }
                warn!("{peer}: {error}");
            }
        });
        started.map_err(Refusal::NoThread).inspect_err(count)?;
        Ok(sender)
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
        self.0.leases.enter(Phase::Draining);
        self.0.leases.busy()
    }

    /// Also breaks those off, and tells their clients why.
    pub fn stop(&self) {
        self.0.leases.enter(Phase::Stopping);
    }

    /// Whether a session is running, or has ended and still holds its GPUs.
    pub fn is_busy(&self) -> bool {
        self.0.leases.busy() > 0
    }

    /// Whether a session waits for its client to resume.
    pub fn has_cut_link(&self) -> bool {
        self.0.leases.has_cut_link()
    }

    /// What it has counted.
    pub fn figures(&self) -> Figures {
        self.0.leases.figures()
    }

    /// Returns when no GPU has a session, and every worker has cleared its GPU and gone.
    pub fn wait_until_idle(&self) {
        self.0.leases.wait_until_idle();
    }
}

impl ServerState {
    fn offer(&self, is_free: bool) -> Offer {
        let cpus = usable_cpus().try_into().unwrap_or(u16::MAX);
        Offer { gpus: self.config.gpus.clone(), cpus, is_free }
    }
}

/// Listens for TCP, and for UDP on the same port number if that can be had.
fn listen(addresses: &[SocketAddr]) -> io::Result<(TcpListener, Option<Arc<Port>>)> {
    let mut tries =
        if addresses.iter().all(|address| address.port() == 0) { PORT_TRIES } else { 1 };
    loop {
        let listener = TcpListener::bind(addresses)?;
        tries -= 1;
        match Port::bind(listener.local_addr()?).map(Arc::new) {
            Ok(port) => {
                let running = Arc::clone(&port);
                spawn("udp", move || running.run())?;
                return Ok((listener, Some(port)));
            }
            Err(error) if tries == 0 => {
                warn!("cannot listen for UDP, so all sessions will go over TCP: {error}");
                return Ok((listener, None));
            }
            Err(_) => {}
        }
    }
}

/// Reads what a client wants, and does it. For a new session, this returns at its end.
fn serve(slot: GreetingSlot, mut channel: TlsChannel, deadline: Instant) -> Result<(), ServeError> {
    let state = Arc::clone(&slot.0);
    let version: u32 = channel.receive(deadline)?;
    if version != VERSION {
        return Err(Refusal::Version(version).send(&mut channel));
    }
    let attester = state.attester.get().map(Box::as_ref);
    let mut slot = Some(slot);
    let mut handoff = Handoff::new(channel.peer(), state.port.clone());
    let (hello, held) = match channel.receive(deadline)? {
        Hello::Wait(mode, gpus) => {
            // Nobody is to wait for a session that it would then refuse.
            let params = SessionParams { mode, gpus, ..SessionParams::default() };
            state.config.check(&params, GpuId(0)).map_err(|refusal| refusal.send(&mut channel))?;
            let session = &handoff.session;
            let is_allowed = || session.client.is_some_and(|it| state.clients.lock().contains(&it));
            let wish = (session, gpus.into());
            let (hello, held) =
                queue::wait(&mut channel, &state.leases, wish, || slot = None, is_allowed)?;
            (hello, Some(held))
        }
        hello => (hello, None),
    };
    let (id, attempt, joins_as) = match hello {
        Hello::Wait(..) => unreachable!("the queue answers those"),
        hello @ (Hello::Open | Hello::OpenAttested) => {
            channel.accept(&state.offer(state.leases.busy() == 0))?;
            // The client first hears from its other servers too.
            let Terms(params, first) = channel.receive(Instant::now() + 3 * STEP_TIME)?;
            let Keep(keep) = channel.receive(Instant::now() + STEP_TIME)?;
            let gpus = usize::from(params.gpus);
            let held = held.filter(|held| held.gpus.len() == gpus);
            let lease = state
                .config
                .check(&params, first)
                .and_then(|()| held.map_or_else(|| state.leases.lease(gpus, &handoff.session), Ok))
                .map_err(|refusal| refusal.send(&mut channel))?;
            drop(slot);
            let terms = (&params, first, keep.as_ref());
            channel.accept(&handoff.session.id)?;
            if matches!(hello, Hello::OpenAttested) {
                let (challenge, bond) = channel.export_attestation(handoff.session.id, terms)?;
                let gathered = attestation::gather(attester, &challenge, &lease.gpus);
                handoff.attested = attestation::answer(&mut channel, gathered)?.gpus;
                handoff.bond = Some(bond);
            }
            return session::run(
                (&state.config, state.store.get()),
                &lease,
                handoff,
                channel,
                terms,
            );
        }
        Hello::Probe => {
            // Its trains would disturb the links of running sessions.
            let turn = state.probing.try_lock().filter(|_| state.leases.busy() == 0);
            return Ok(probe::answer(
                channel,
                &state.offer(turn.is_some()),
                state.port.as_deref(),
            )?);
        }
        Hello::Evidence => {
            // Its calls on the driver would disturb running sessions.
            let turn = state.probing.try_lock().filter(|_| state.leases.busy() == 0);
            let turn = turn.ok_or_else(|| Refusal::Busy.send(&mut channel))?;
            let challenge = channel.export_inspection()?;
            let gpus: Vec<_> = (0..state.config.gpus.len()).collect();
            let gathered = attestation::gather(attester, &challenge, &gpus);
            // The client may measure the link as soon as it has the answer.
            drop(turn);
            return Ok(attestation::answer(&mut channel, gathered).map(drop)?);
        }
        Hello::Rank => return Ok(channel.accept(&state.rank)?),
        Hello::Stores(clear) => return Ok(remote::answer(channel, state.store.get(), clear)?),
        Hello::StoresAttested => {
            return Ok(remote::answer_attested(channel, state.store.get(), attester)?);
        }
        Hello::Join(id, attempt, path) => (id, attempt, Some(path)),
        Hello::Resume(id, attempt) => (id, attempt, None),
    };
    match state.leases.find(id, channel.peer()) {
        Some(Found::Running(session)) => {
            let incoming = Incoming { attempt, joins_as, channel };
            Ok(session.hand_over(incoming).map_err(HandshakeError::from)?)
        }
        Some(Found::Over(outcome)) if joins_as.is_none() => {
            Ok(channel.accept(&ResumeAnswer::Over(outcome))?)
        }
        _ => Err(Refusal::NoSuchSession.send(&mut channel)),
    }
}

/// One of the [`GREETINGS`].
struct GreetingSlot(Arc<ServerState>);

impl GreetingSlot {
    fn admit(state: &Arc<ServerState>) -> Option<Self> {
        let slot = Self(Arc::clone(state));
        (state.greetings.fetch_add(1, Ordering::Relaxed) < GREETINGS).then_some(slot)
    }
}

impl Drop for GreetingSlot {
    fn drop(&mut self) {
        self.0.greetings.fetch_sub(1, Ordering::Relaxed);
    }
}
