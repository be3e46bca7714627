//! Carries TCP connections. Each direction of each has a thread that reads and one that writes.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Weak, mpsc};
use std::time::{Duration, Instant};

use evenbeat_core::device::Direction;
use evenbeat_core::link::STEP_TIME;
use tracing::warn;

use super::{Observation, Route};
use crate::clock::sharpen_sleeps;
use crate::net::accept_forever;
use crate::overload::{RateLimitedLog, to_close};
use crate::spawn;

/// Connections that a relay carries at once. Past that, those that the server has not admitted make
/// room.
pub const CONNECTIONS: usize = 256;

/// More than a server sends to an unauthenticated peer.
const HANDSHAKE_BYTES: u64 = 4 << 10;
const CHUNK_BYTES: usize = 128 << 10;
/// Chunks that one direction of a connection can hold back, so at most 128 MiB.
const DELAYED_CHUNKS: usize = 1024;
/// A connection that is silent for this long in one direction is closed.
const SILENCE: Duration = Duration::from_secs(300);

struct Forwarder(Arc<Route>);

/// One connection.
struct Relayed {
    client: TcpStream,
    peer: SocketAddr,
    since: Instant,
    /// The bytes that the server has sent.
    answered: AtomicU64,
    /// The server has closed it.
    is_over: AtomicBool,
}

/// Takes connections, and never returns.
pub(super) fn carry(listener: &TcpListener, route: Arc<Route>) -> ! {
    let forwarder = Arc::new(Forwarder(route));
    let mut relayed = Vec::<Weak<Relayed>>::new();
    let mut log = RateLimitedLog::default();
    accept_forever(listener, |client, peer| {
        let mut open: Vec<_> = relayed.iter().filter_map(Weak::upgrade).collect();
        // Each connection's thread holds one reference, until a while after it is displaced.
        let has_room = Arc::strong_count(&forwarder) <= 2 * CONNECTIONS
            && (open.len() < CONNECTIONS || make_room(&mut open, &mut log));
        if !has_room {
            log.add(peer, format_args!("closed: {CONNECTIONS} connections are carried"));
            return Ok(());
        }
        let since = Instant::now();
        let new =
            Arc::new(Relayed { client, peer, since, answered: 0.into(), is_over: false.into() });
        relayed = open.iter().chain([&new]).map(Arc::downgrade).collect();
        let forwarder = Arc::clone(&forwarder);
        let number = forwarder.0.take_number();
        spawn("relay", move || {
            if let Err(error) = forwarder.relay(number, &new) {
                warn!("connection {number}: {error}");
            }
        })
    })
}

/// Closes a connection that may be an unauthenticated peer's, if there is one.
fn make_room(open: &mut Vec<Arc<Relayed>>, log: &mut RateLimitedLog) -> bool {
    let suspects: Vec<_> = (0..open.len()).filter(|&place| !open[place].is_admitted()).collect();
    let kind = |&place: &usize| (open[place].peer.ip(), open[place].answered.load(Relaxed) > 0);
    let kinds: Vec<_> = suspects.iter().map(kind).collect();
    let Some(suspect) = to_close(kinds.into_iter()).next() else { return false };
    let closed = open.remove(suspects[suspect]);
    let _ = closed.client.shutdown(Shutdown::Both);
    log.add(closed.peer, "closed to make room: the server has not admitted it");
    true
}

impl Relayed {
    /// A relay can check no key. But a server says little to an unauthenticated peer, and soon closes on it.
    fn is_admitted(&self) -> bool {
        let answered = self.answered.load(Relaxed);
        let has_lasted = answered > 0 && self.since.elapsed() > 2 * STEP_TIME;
        !self.is_over.load(Relaxed) && (has_lasted || answered > HANDSHAKE_BYTES)
    }
}

impl Forwarder {
    fn relay(&self, connection: u64, relayed: &Relayed) -> io::Result<()> {
        let client = &relayed.client;
        let server = self.0.dial()?;
        for socket in [client, &server] {
            socket.set_nodelay(true)?;
            socket.set_read_timeout(Some(SILENCE))?;
            socket.set_write_timeout(Some(SILENCE))?;
        }
        std::thread::scope(|scope| {
            for (direction, from, to) in
                [(Direction::Up, client, &server), (Direction::Down, &server, client)]
            {
                let (delayed, due) = mpsc::sync_channel(DELAYED_CHUNKS);
                // Buffers go round, since fresh memory would bound the speed.
                let (emptied, empty) = mpsc::sync_channel(DELAYED_CHUNKS);
                let thread = std::thread::Builder::new;
                thread().spawn_scoped(scope, move || write_chunks((&due, &emptied), from, to))?;
                thread().spawn_scoped(scope, move || {
                    let is_down = direction == Direction::Down;
                    let see = |time, bytes| {
                        (self.0.observe)(Observation {
                            time: time - self.0.start,
                            connection,
                            direction,
                            bytes,
                            datagram_bytes: None,
                        });
                        relayed.answered.fetch_add(if is_down { bytes as u64 } else { 0 }, Relaxed);
                    };
                    self.read_chunks(see, from, (&empty, &delayed));
                    relayed.is_over.fetch_or(is_down, Relaxed);
                })?;
            }
            Ok(())
        })
    }

    fn read_chunks(
        &self,
        see: impl Fn(Instant, usize),
        mut from: &TcpStream,
        (empty, delayed): (&mpsc::Receiver<Vec<u8>>, &mpsc::SyncSender<Chunk>),
    ) {
        let mut buffer = vec![0; CHUNK_BYTES];
        loop {
            let bytes = match from.read(&mut buffer) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Ok(0) | Err(_) => return,
                Ok(bytes) => bytes,
            };
            let now = Instant::now();
            see(now, bytes);
            let mut chunk = empty.try_recv().unwrap_or_default();
            buffer[..bytes].clone_into(&mut chunk);
            if delayed.send((now + self.0.delay, chunk)).is_err() {
                return;
            }
        }
    }
}

/// Bytes, with the time at which they are to be passed on.
type Chunk = (Instant, Vec<u8>);

fn write_chunks(
    (chunks, emptied): (&mpsc::Receiver<Chunk>, &mpsc::SyncSender<Vec<u8>>),
    from: &TcpStream,
    mut to: &TcpStream,
) {
    sharpen_sleeps();
    for (due, bytes) in chunks {
        std::thread::sleep(due.saturating_duration_since(Instant::now()));
        if to.write_all(&bytes).is_err() {
            let _ = from.shutdown(Shutdown::Read);
            break;
        }
        let _ = emptied.try_send(bytes);
    }
    let _ = to.shutdown(Shutdown::Write);
}
