//! The client's side of the handshake, with each of a session's servers.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Duration;

use evenbeat_attest::Policy;
use evenbeat_core::device::{DeviceInfo, Direction, GpuId, Key};
use evenbeat_core::failure::printable;
use evenbeat_core::limits::GPUS;
use evenbeat_core::link::STEP_TIME;
use evenbeat_core::params::{ParamsError, SessionParams};
use evenbeat_core::rate::Rates;
use evenbeat_core::store::KeepName;
use serde::de::DeserializeOwned;

use super::buffers::SessionBuffers;
use super::paths::PathParts;
use super::queue::{Turn, await_turns};
use super::request::{Machines, SessionRequest};
use super::stores::{Opened, Unlocked};
use crate::agreement::{Party, Share, WorkerKeys};
use crate::attestation;
use crate::clock::Clock;
use crate::cores::{Reservation, usable_cpus};
use crate::handshake::route::{self, Goal, Routed};
use crate::handshake::{
    Attempt, Bond, ClientKeys, HandshakeError, HandshakeFault, Hello, Keep, OPEN_TIME, Offer,
    SessionId, Start, Terms, TlsChannel,
};
use crate::identity::{PublicKey, SecretKey};
use crate::link::{Connected, PathEnd};
use crate::net::dial;

/// An overloaded server may close a new connection to make room, so each is tried this many times.
const TRIES: usize = 8;
const PAUSE: Duration = Duration::from_millis(20);

/// A server that a client knows of.
#[derive(Clone, Debug)]
pub struct Remote {
    /// What errors call it.
    pub(super) name: String,
    /// The first of these that answers is used.
    pub(crate) addresses: Vec<SocketAddr>,
    /// Its key.
    pub(crate) key: PublicKey,
    /// What it must prove before it is given any key.
    pub(crate) policy: Option<Policy>,
    pub(super) launch: Option<Launch>,
}

/// What a client knows of a server that a command has started for it alone.
#[derive(Clone, Debug)]
pub struct Launch {
    /// Both ends' keys are new, so the stores are this key's instead.
    pub store_key: SecretKey,
    /// How the command has ended, once it has.
    pub ended: Arc<OnceLock<String>>,
}

impl Remote {
    /// Looks up a host and port.
    pub fn find(name: &str, key: PublicKey) -> io::Result<Self> {
        Ok(Self { name: printable(name), ..Self::at(name, key)? })
    }

    /// For a server whose name no error need give.
    pub fn at(address: impl ToSocketAddrs, key: PublicKey) -> io::Result<Self> {
        let addresses = address.to_socket_addrs()?.collect();
        Ok(Self { name: String::new(), addresses, key, policy: None, launch: None })
    }

    /// One that a command has started.
    pub fn launched(name: &str, address: SocketAddr, key: PublicKey, launch: Launch) -> Self {
        let launch = Some(launch);
        Self { name: printable(name), addresses: vec![address], key, policy: None, launch }
    }

    /// With a policy, no session starts unless the server's evidence meets it.
    #[must_use]
    pub fn with_policy(self, policy: Option<Policy>) -> Self {
        Self { policy, ..self }
    }
}

/// Why a session could not start, with the index of the server at fault, if one is.
pub type ConnectError = (Option<usize>, HandshakeError);

/// All that it takes to make more connections for a session.
pub(super) struct Dialler {
    pub(super) keys: ClientKeys,
    /// A name can stand for several servers, and this is the one that has the session.
    pub(super) address: SocketAddr,
    /// The name's other addresses. They may lead to it too, and be all that a new network can reach.
    pub(super) others: Vec<SocketAddr>,
    pub(super) session: SessionId,
    /// If the server was attested.
    bond: Option<Bond>,
    /// How the command that started the server has ended, if there is one and it has.
    pub(super) command_ended: Arc<OnceLock<String>>,
}

impl Dialler {
    /// Finds a route and makes its connections, of which `channel` is the first. A session that resumes
    /// keeps its number of `paths`.
    pub(super) fn connect(
        &self,
        channel: &mut TlsChannel,
        params: &SessionParams,
        attempt: Attempt,
        paths: Option<u8>,
    ) -> Result<Connected, HandshakeError> {
        let session = (self.session, self.bond.as_ref());
        let first = channel.export_path(params, session, 0)?;
        let (Routed { route, datagrams }, _) =
            route::find(channel, &first.1, Goal::of(params, paths))?;
        let address = channel.socket().peer_addr()?;
        let join = |path| {
            let hello = Hello::Join(self.session, attempt, path);
            retry(|| {
                let mut joining = self.keys.greet(dial([address])?, &hello, STEP_TIME)?;
                joining.answer::<()>(STEP_TIME)?;
                joining.export_path(params, session, path)
            })
        };
        let paths = [Ok(first)].into_iter().chain((1..route.paths).map(join));
        Ok(Connected { route, datagrams, paths: paths.collect::<Result<_, _>>()? })
    }
}

/// A server that has said what it offers.
struct Greeted {
    keys: ClientKeys,
    address: SocketAddr,
    channel: TlsChannel,
    offer: Offer,
}

/// A server that has opened its GPUs, and waits for the start.
struct Ready {
    channel: TlsChannel,
    dialler: Dialler,
    secret: Box<Key>,
    workers: Vec<Arc<WorkerKeys>>,
    paths: Vec<PathEnd>,
    gpus: Vec<DeviceInfo>,
    stores: Vec<Opened>,
}

/// The paths to one server.
pub(super) struct ServerPaths {
    pub(super) dialler: Dialler,
    pub(super) ends: Vec<PathEnd>,
    pub(super) parts: Vec<PathParts>,
}

/// A session that all its servers have been told to start.
pub(super) struct Started {
    pub(super) params: SessionParams,
    /// The ceiling that was asked for, for each server.
    pub(super) asked: Rates,
    pub(super) clock: Clock,
    pub(super) cores: Reservation,
    pub(super) gpus: Vec<DeviceInfo>,
    pub(super) stores: Vec<Opened>,
    pub(super) servers: Vec<ServerPaths>,
    pub(super) buffers: SessionBuffers,
}

/// Starts a session on all servers at once.
pub(super) fn connect(
    servers: &[Remote],
    key: &SecretKey,
    request: &SessionRequest,
) -> Result<Started, ConnectError> {
    let wrong = |why| (None, HandshakeError::SessionParams(why));
    request.params.check().map_err(wrong)?;
    if !(1..=GPUS.into()).contains(&(servers.len() * usize::from(request.params.gpus))) {
        return Err(wrong(ParamsError::GpuCount));
    }
    let turns = await_turns(servers, key, request)?;
    let greeted = with_each(turns, |index, turn| greet(&servers[index], key, turn))?;
    let offers = || greeted.iter().map(|server| &server.offer);
    let machines = Machines {
        client_cpus: usable_cpus(),
        server_cpus: offers().map(|offer| offer.cpus.into()).min().unwrap_or_default(),
        servers: servers.len(),
        is_simulated: offers().flat_map(|offer| &offer.gpus).any(|gpu| gpu.is_simulated),
    };
    let params = request.settle(&machines);
    let first_gpu = |server: usize| GpuId(server as u8 * params.gpus);
    // First, so that a server on this machine keeps its workers off these cores.
    let cores = Reservation::take(&params, Direction::Up, servers.len());
    let mut ready = with_each(greeted, |index, server| {
        prepare(server, &servers[index], first_gpu(index), &params, request.keep.as_ref())
    })?;
    let stores = ready.iter_mut().flat_map(|server| server.stores.drain(..)).collect();
    let gpus: Vec<_> = ready.iter().flat_map(|server| server.gpus.clone()).collect();
    for (later, gpu) in gpus.iter().enumerate() {
        if let Some(earlier) =
            gpus[..later].iter().position(|other| other.arena.overlaps(gpu.arena))
        {
            return Err((None, HandshakeError::OverlappingArenas(earlier, later)));
        }
    }
    if let Some(why) = cores.shortfall() {
        tracing::warn!("the clock has no cores of its own, so the program's load can show: {why}");
    }
    let no_memory = |error: io::Error| (None, error.into());
    let buffers = SessionBuffers::new(&params, gpus.len()).map_err(no_memory)?;
    let parts_of = |(index, server): (usize, &Ready)| {
        let keys = (first_gpu(index), &*server.secret, &server.workers[..]);
        server.paths.iter().map(|end| PathParts::new(&params, end.path(), keys, &buffers)).collect()
    };
    let parts: io::Result<Vec<_>> = ready.iter().enumerate().map(parts_of).collect();
    let parts = parts.map_err(no_memory)?;
    for (index, server) in ready.iter_mut().enumerate() {
        server.channel.send(&Start).map_err(|error| (Some(index), error))?;
    }
    let clock = Clock::starting();
    let paths = |(server, parts): (Ready, _)| ServerPaths {
        dialler: server.dialler,
        ends: server.paths,
        parts,
    };
    let servers = ready.into_iter().zip(parts).map(paths).collect();
    Ok(Started {
        asked: request.ceiling(&machines),
        params,
        clock,
        cores,
        gpus,
        stores,
        servers,
        buffers,
    })
}

/// Takes a step with every server at once.
fn with_each<T: Send, U: Send>(
    servers: impl IntoIterator<Item = T>,
    step: impl Fn(usize, T) -> Result<U, HandshakeError> + Sync,
) -> Result<Vec<U>, ConnectError> {
    let step = &step;
    thread::scope(|scope| {
        let start = |(index, server)| {
            thread::Builder::new().spawn_scoped(scope, move || step(index, server))
        };
        let threads: Vec<_> = servers.into_iter().enumerate().map(start).collect();
        let join = |(index, thread): (_, io::Result<thread::ScopedJoinHandle<'_, _>>)| {
            let thread = thread.map_err(|error| (Some(index), error.into()))?;
            let outcome: Result<_, _> = thread.join().expect("a handshake does not panic");
            outcome.map_err(|error| (Some(index), error))
        };
        threads.into_iter().enumerate().map(join).collect()
    })
}

/// Makes a connection again if it is closed unanswered.
fn retry<T>(connect: impl Fn() -> Result<T, HandshakeError>) -> Result<T, HandshakeError> {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, NotConnected};
    for _ in 1..TRIES {
        match connect() {
            Err(HandshakeError::Closed) => {}
            Err(HandshakeError::Io(error))
                if matches!(error.kind(), BrokenPipe | ConnectionReset | NotConnected) => {}
            outcome => return outcome,
        }
        thread::sleep(PAUSE);
    }
    connect()
}

/// Makes a connection to a server. Gives the address that answered, and the answer to `hello`.
pub(super) fn connect_with<T: DeserializeOwned>(
    server: &Remote,
    key: &SecretKey,
    hello: &Hello,
) -> Result<(SocketAddr, TlsChannel, T), HandshakeError> {
    retry(|| {
        let keys = ClientKeys { key: key.clone(), server: server.key };
        let socket = dial(server.addresses.iter().copied())?;
        let address = socket.peer_addr()?;
        let mut channel = keys.greet(socket, hello, STEP_TIME)?;
        channel.answer(STEP_TIME).map(|answer| (address, channel, answer))
    })
}

fn greet(server: &Remote, key: &SecretKey, turn: Option<Turn>) -> Result<Greeted, HandshakeError> {
    let hello = if server.policy.is_some() { Hello::OpenAttested } else { Hello::Open };
    let (address, channel, offer) = match turn {
        Some(Turn { address, mut channel }) => {
            let offer = channel.send(&hello).and_then(|()| channel.answer(STEP_TIME))?;
            (address, channel, offer)
        }
        None => connect_with(server, key, &hello)?,
    };
    Ok(Greeted {
        keys: ClientKeys { key: key.clone(), server: server.key },
        address,
        channel,
        offer,
    })
}

/// Takes one server as far as the last step of the handshake. `first` is the number of its first GPU.
fn prepare(
    Greeted { keys, address, mut channel, .. }: Greeted,
    remote: &Remote,
    first: GpuId,
    params: &SessionParams,
    keep: Option<&KeepName>,
) -> Result<Ready, HandshakeError> {
    channel.send(&Terms(params.clone(), first))?;
    channel.send(&Keep(keep.cloned()))?;
    let session = channel.answer(2 * STEP_TIME)?;
    let attest = |policy| {
        let (challenge, bond) = channel.export_attestation(session, (params, first, keep))?;
        attestation::demand(&mut channel, &challenge, policy, params.gpus)
            .map(|claims| (bond, claims))
    };
    let (bond, claims) = remote.policy.as_ref().map(attest).transpose()?.unzip();
    let secret = channel.export_session(params, session, first)?;
    let store_secret = match &remote.launch {
        Some(Launch { store_key, .. }) => store_key.store_secret(store_key.public()),
        None => keys.key.store_secret(keys.server),
    };
    let shares: Vec<Share> = channel.answer(OPEN_TIME + STEP_TIME)?;
    if shares.len() != usize::from(params.gpus) {
        return Err(HandshakeFault::GpuCount.into());
    }
    let party = Arc::new(Party::new());
    let workers: Vec<_> = shares.into_iter().map(|share| WorkerKeys::new(&party, share)).collect();
    let stores = Unlocked::agree(&mut channel, store_secret, claims.as_ref(), (keep, &workers))?;
    channel.send(&party.share)?;
    let mut gpus: Vec<DeviceInfo> = channel.answer(OPEN_TIME + STEP_TIME)?;
    if gpus.len() != usize::from(params.gpus) {
        return Err(HandshakeFault::GpuCount.into());
    }
    for gpu in &mut gpus {
        gpu.name = printable(&gpu.name);
        gpu.arch = printable(&gpu.arch);
    }
    if let Some(tick) = channel.answer::<Option<Duration>>(STEP_TIME)? {
        let asked = params.schedule.commands.interval;
        tracing::info!("the GPU's copies block, so its tick is {tick:?} and not {asked:?}");
    }
    let stores = stores.finish(&mut channel, first)?;
    let others = remote.addresses.iter().copied().filter(|&other| other != address).collect();
    let command_ended = remote.launch.as_ref().map(|it| Arc::clone(&it.ended)).unwrap_or_default();
    let dialler = Dialler { keys, address, others, session, bond, command_ended };
    let connected = dialler.connect(&mut channel, params, Attempt::FIRST, None)?;
    let paths = PathEnd::all(params, Direction::Up, connected)?;
    channel.answer::<()>(STEP_TIME)?;
    Ok(Ready { channel, dialler, secret, workers, paths, gpus, stores })
}
