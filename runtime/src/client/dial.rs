//! The client's side of the handshake, with each of a session's servers.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::thread;
use std::time::Instant;

use evenbeat_core::device::{DeviceInfo, GpuId};
use evenbeat_core::failure::printable;
use evenbeat_core::limits::GPUS;
use evenbeat_core::terms::Terms;

use crate::handshake::{
    Channel, HandshakeError, Hello, OPEN_TIME, STEP_TIME, Start, VERSION, Wire, lines,
};
use crate::identity::{PublicKey, SecretKey};
use crate::net::dial;
use crate::tls;

/// A server that a client knows of.
#[derive(Clone, Debug)]
pub struct Remote {
    /// What errors call it.
    pub(super) name: String,
    /// The first of these that answers is used.
    pub(super) addresses: Vec<SocketAddr>,
    /// Its key.
    pub(super) key: PublicKey,
}

impl Remote {
    /// Looks up a host and port.
    pub fn find(name: &str, key: PublicKey) -> io::Result<Self> {
        Ok(Self { name: printable(name), addresses: name.to_socket_addrs()?.collect(), key })
    }
}

/// Why a session could not start, with the index of the server at fault, if one is.
pub type ConnectError = (Option<usize>, HandshakeError);

/// A server that has opened its GPUs, and waits for the start.
struct Ready {
    channel: Channel,
    wires: Vec<Wire>,
    gpus: Vec<DeviceInfo>,
}

/// Starts a session on all servers at once. Gives all their GPUs, and each one's connections.
pub(super) fn connect(
    servers: &[Remote],
    key: &SecretKey,
    terms: &Terms,
) -> Result<(Vec<DeviceInfo>, Vec<Vec<Wire>>), ConnectError> {
    let wrong = |why| (None, HandshakeError::Terms(why));
    terms.check().map_err(wrong)?;
    if !(1..=GPUS.into()).contains(&(servers.len() * usize::from(terms.gpus))) {
        return Err(wrong(format!("a session has from 1 to {GPUS} GPUs")));
    }
    let outcomes: Vec<_> = thread::scope(|scope| {
        let start = |(index, server)| {
            let first = GpuId(index as u8 * terms.gpus);
            thread::Builder::new().spawn_scoped(scope, move || prepare(server, first, key, terms))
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
            return Err(wrong(format!(
                "GPUs {earlier} and {later} have memory at the same addresses, since a driver cannot choose them"
            )));
        }
    }
    for (index, server) in ready.iter_mut().enumerate() {
        server.channel.send(&Start).map_err(blame(index))?;
    }
    Ok((gpus, ready.into_iter().map(|server| server.wires).collect()))
}

fn prepare(
    server: &Remote,
    first: GpuId,
    key: &SecretKey,
    terms: &Terms,
) -> Result<Ready, HandshakeError> {
    let greet = |socket, hello: &Hello| {
        let deadline = Instant::now() + STEP_TIME;
        let mut channel = Channel::establish(socket, tls::client(key, server.key), deadline)?;
        channel.send(&VERSION).and_then(|()| channel.send(hello)).map(|()| channel)
    };
    let socket = dial(server.addresses.iter().copied())?;
    // A name can stand for several servers, and all connections must reach this one.
    let address = socket.peer_addr()?;
    let mut channel = greet(socket, &Hello::Open(terms.clone(), first))?;
    let id = channel.answer(2 * STEP_TIME)?;
    let mut wires = Vec::new();
    for line in lines(terms, first) {
        wires.push(if wires.is_empty() {
            channel.wire(terms, id, line)?
        } else {
            let mut joining = greet(dial([address])?, &Hello::Join(id, line))?;
            joining.answer::<()>(STEP_TIME)?;
            joining.wire(terms, id, line)?
        });
    }
    let mut gpus: Vec<DeviceInfo> = channel.answer(OPEN_TIME + STEP_TIME)?;
    if gpus.len() != terms.gpus.into() {
        return Err(HandshakeError::Broken("the server opened another number of GPUs".into()));
    }
    for gpu in &mut gpus {
        (gpu.name, gpu.arch) = (printable(&gpu.name), printable(&gpu.arch));
    }
    Ok(Ready { channel, wires, gpus })
}
