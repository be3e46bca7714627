//! The client's side of the handshake, with each of a session's servers.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::thread;
use std::time::Duration;

use evenbeat_core::device::{DeviceInfo, Direction, GpuId};
use evenbeat_core::failure::printable;
use evenbeat_core::limits::GPUS;
use evenbeat_core::link::STEP_TIME;
use evenbeat_core::params::{ParamsError, SessionParams};

use super::buffers::SessionBuffers;
use crate::clock::Clock;
use crate::cores::Reservation;
use crate::handshake::{
    Attempt, ClientKeys, ConnectionId, HandshakeError, HandshakeFault, Hello, KeyedSocket,
    OPEN_TIME, SessionId, Start, TlsChannel, connection_ids,
};
use crate::identity::{PublicKey, SecretKey};
use crate::link::ConnectionEnd;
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
}

impl Remote {
    /// Looks up a host and port.
    pub fn find(name: &str, key: PublicKey) -> io::Result<Self> {
        Ok(Self { name: printable(name), addresses: name.to_socket_addrs()?.collect(), key })
    }
}

/// Why a session could not start, with the index of the server at fault, if one is.
pub type ConnectError = (Option<usize>, HandshakeError);

/// All that it takes to make more connections for a session.
pub(super) struct Dialler {
    pub(super) keys: ClientKeys,
    /// A name can stand for several servers, and all connections must reach this one.
    pub(super) address: SocketAddr,
    pub(super) session: SessionId,
}

impl Dialler {
    /// Makes the connections of one attempt, of which `channel` is the first.
    pub(super) fn join(
        &self,
        channel: &TlsChannel,
        params: &SessionParams,
        attempt: Attempt,
        ids: impl Iterator<Item = ConnectionId>,
    ) -> Result<Vec<KeyedSocket>, HandshakeError> {
        let connect = |(index, id)| {
            if index == 0 {
                return channel.export(params, self.session, id);
            }
            let hello = Hello::Join(self.session, attempt, id);
            retry(|| {
                let mut joining = self.keys.greet(dial([self.address])?, &hello, STEP_TIME)?;
                joining.answer::<()>(STEP_TIME)?;
                joining.export(params, self.session, id)
            })
        };
        ids.enumerate().map(connect).collect()
    }
}

/// The connections to one server.
pub(super) type ServerConnections = (Dialler, Vec<ConnectionEnd>);

/// A server that has opened its GPUs, and waits for the start.
struct Ready {
    channel: TlsChannel,
    connected: ServerConnections,
    gpus: Vec<DeviceInfo>,
}

/// A session that all its servers have been told to start.
pub(super) struct Started {
    pub(super) clock: Clock,
    pub(super) cores: Reservation,
    pub(super) gpus: Vec<DeviceInfo>,
    pub(super) connected: Vec<ServerConnections>,
    pub(super) buffers: SessionBuffers,
}

/// Starts a session on all servers at once.
pub(super) fn connect(
    servers: &[Remote],
    key: &SecretKey,
    params: &SessionParams,
) -> Result<Started, ConnectError> {
    let wrong = |why| (None, HandshakeError::SessionParams(why));
    params.check().map_err(wrong)?;
    if !(1..=GPUS.into()).contains(&(servers.len() * usize::from(params.gpus))) {
        return Err(wrong(ParamsError::GpuCount));
    }
    // First, so that a server on this machine keeps its workers off these cores.
    let cores = Reservation::take(params, Direction::Up, servers.len() * usize::from(params.gpus));
    let outcomes: Vec<_> = thread::scope(|scope| {
        let start = |(index, server)| {
            let first = GpuId(index as u8 * params.gpus);
            thread::Builder::new().spawn_scoped(scope, move || prepare(server, first, key, params))
        };
        let threads: Vec<_> = servers.iter().enumerate().map(start).collect();
        threads
            .into_iter()
            .map(|thread| thread?.join().expect("a handshake does not panic"))
            .collect()
    });
    let blame = |index| move |error| (Some(index), error);
    let ready = outcomes.into_iter().enumerate().map(|(index, ready)| ready.map_err(blame(index)));
    let mut ready = ready.collect::<Result<Vec<_>, _>>()?;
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
    let buffers = SessionBuffers::new(params, gpus.len()).map_err(|error| (None, error.into()))?;
    for (index, server) in ready.iter_mut().enumerate() {
        server.channel.send(&Start).map_err(blame(index))?;
    }
    let clock = Clock::starting();
    let connected = ready.into_iter().map(|server| server.connected).collect();
    Ok(Started { clock, cores, gpus, connected, buffers })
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

/// Takes one server as far as the last step of the handshake. `first` is the number of its first GPU.
fn prepare(
    server: &Remote,
    first: GpuId,
    key: &SecretKey,
    params: &SessionParams,
) -> Result<Ready, HandshakeError> {
    let keys = ClientKeys { key: key.clone(), server: server.key };
    let (address, mut channel, id) = retry(|| {
        let socket = dial(server.addresses.iter().copied())?;
        let address = socket.peer_addr()?;
        let mut channel = keys.greet(socket, &Hello::Open(params.clone(), first), STEP_TIME)?;
        channel.answer(2 * STEP_TIME).map(|id| (address, channel, id))
    })?;
    let dialler = Dialler { keys, address, session: id };
    let sockets = dialler.join(&channel, params, Attempt::FIRST, connection_ids(params, first))?;
    let mut gpus: Vec<DeviceInfo> = channel.answer(OPEN_TIME + STEP_TIME)?;
    if gpus.len() != params.gpus.into() {
        return Err(HandshakeFault::GpuCount.into());
    }
    for gpu in &mut gpus {
        gpu.name = printable(&gpu.name);
        gpu.arch = printable(&gpu.arch);
    }
    let connections =
        sockets.into_iter().map(|socket| ConnectionEnd::new(params, Direction::Up, socket));
    Ok(Ready { channel, connected: (dialler, connections.collect::<Result<_, _>>()?), gpus })
}
