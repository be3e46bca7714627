//! Forwards connections and datagrams to a server. It holds no key, so it sees just what the wire
//! observer does.
//!
//! | file | job |
//! | --- | --- |
//! | `connections` | carries TCP, with threads for each connection |
//! | `datagrams` | carries UDP, with one thread for each direction |
//! | `flows` | gives each client address a socket towards the server, and decides which to close |
//! | `delay_line` | holds datagrams back, within a limit |
//! | `socket` | sends and receives datagrams in batches |

mod connections;
mod datagrams;
mod delay_line;
mod flows;
mod socket;
#[cfg(test)]
mod tests;

use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

use evenbeat_core::device::Direction;
use tracing::warn;

pub use self::connections::CONNECTIONS;
pub use self::flows::FLOWS;
use self::socket::Socket;
use crate::net::dial;

/// The longest delay. The handshake allows for it.
pub const LONGEST_DELAY: Duration = Duration::from_secs(2);

/// The ports that are tried, when any will do, for one that is free for both TCP and UDP.
const PORT_ATTEMPTS: usize = 64;

/// Bytes that reached the relay together: a read from a connection, or datagrams of one client's.
#[derive(Clone, Copy, Debug)]
pub struct Observation {
    /// When, since the relay began to run. For datagrams, it is when the kernel took them.
    pub time: Duration,
    /// Their connection or client address. Both are counted together, in order of arrival.
    pub connection: u64,
    /// Their direction.
    pub direction: Direction,
    /// How many.
    pub bytes: usize,
    /// If they are datagrams, the size of each. The last may be smaller.
    pub datagram_bytes: Option<usize>,
}

impl Observation {
    /// The size of the read, or of each datagram.
    pub fn sizes(&self) -> impl Iterator<Item = usize> + use<> {
        let bytes = self.bytes;
        let each = self.datagram_bytes.unwrap_or(bytes).max(1);
        (0..bytes.max(1)).step_by(each).map(move |start| each.min(bytes - start))
    }
}

/// A relay that is listening.
pub struct Relay {
    listener: TcpListener,
    datagrams: Option<Socket>,
    to: Vec<SocketAddr>,
    delay: Duration,
}

/// What all of a running relay's threads share.
struct Route {
    to: Vec<SocketAddr>,
    /// Which of those the latest connection reached.
    reached: AtomicUsize,
    delay: Duration,
    start: Instant,
    next_number: AtomicU64,
    observe: Box<dyn Fn(Observation) + Send + Sync>,
}

impl Relay {
    /// Starts to listen for TCP, and for UDP on the same port if it can. `delay` is added in each
    /// direction.
    pub fn bind(
        address: impl ToSocketAddrs,
        to: Vec<SocketAddr>,
        delay: Duration,
    ) -> io::Result<Self> {
        let addresses: Vec<_> = address.to_socket_addrs()?.collect();
        let takes_any_port = addresses.iter().all(|address| address.port() == 0);
        let mut attempts = 1..if takes_any_port { PORT_ATTEMPTS } else { 1 };
        loop {
            let relay = Self::bind_tcp_only(&addresses[..], to.clone(), delay)?;
            match Socket::bind(relay.address()?) {
                Ok(socket) => return Ok(Self { datagrams: Some(socket), ..relay }),
                Err(error)
                    if error.kind() == io::ErrorKind::AddrInUse && attempts.next().is_some() => {}
                Err(error) => {
                    warn!("carrying TCP alone, since it cannot listen for UDP: {error}");
                    return Ok(relay);
                }
            }
        }
    }

    /// The same, for a relay that carries no datagrams, as a tunnel does.
    pub fn bind_tcp_only(
        address: impl ToSocketAddrs,
        to: Vec<SocketAddr>,
        delay: Duration,
    ) -> io::Result<Self> {
        Ok(Self { listener: TcpListener::bind(address)?, datagrams: None, to, delay })
    }

    /// Where it listens.
    pub fn address(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }

    /// Relays, and never returns. `observe` is told of all bytes before they are passed on, so the
    /// time that it takes holds them up.
    pub fn run(self, observe: impl Fn(Observation) + Send + Sync + 'static) -> ! {
        let Self { listener, datagrams, to, delay } = self;
        let route = Arc::new(Route {
            to,
            reached: 0.into(),
            delay,
            start: Instant::now(),
            next_number: 0.into(),
            observe: Box::new(observe),
        });
        if let Some(Err(error)) = datagrams.map(|socket| datagrams::start(socket, &route)) {
            warn!("carrying TCP alone, since it cannot start on UDP: {error}");
        }
        connections::carry(&listener, route)
    }
}

impl Route {
    fn dial(&self) -> io::Result<TcpStream> {
        let mut failure = io::Error::other("the name has no address");
        for (index, &address) in self.to.iter().enumerate() {
            match dial([address]) {
                Ok(server) => {
                    self.reached.store(index, Relaxed);
                    return Ok(server);
                }
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    /// Where datagrams go. A server may listen on only one of its name's addresses, and a session
    /// begins with a connection, which finds out which.
    fn server(&self) -> Option<SocketAddr> {
        self.to.get(self.reached.load(Relaxed)).copied()
    }

    fn take_number(&self) -> u64 {
        self.next_number.fetch_add(1, Relaxed)
    }
}
