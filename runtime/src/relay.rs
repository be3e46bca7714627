//! Forwards connections to a server. It holds no key, so it sees just what the wire observer does.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use evenbeat_core::device::Direction;
use tracing::warn;

use crate::clock::sharpen_sleeps;
use crate::net::{accept_for_good, dial};
use crate::spawn;

/// Connections that a relay carries at once. More are closed unanswered.
pub const CONNECTIONS: usize = 256;
/// The longest delay. The handshake allows for it.
pub const LONGEST_DELAY: Duration = Duration::from_secs(2);

const CHUNK_BYTES: usize = 128 << 10;
/// Chunks that one direction of a connection can hold back, so at most 128 MiB.
const DELAYED_CHUNKS: usize = 1024;
/// A connection that is silent for this long in one direction is closed.
const SILENCE: Duration = Duration::from_secs(300);

/// Bytes that reached the relay together.
#[derive(Clone, Copy, Debug)]
pub struct Sighting {
    /// When, since the relay began to run.
    pub time: Duration,
    /// Their connection, counted in order of arrival.
    pub connection: u64,
    /// Their direction.
    pub direction: Direction,
    /// How many.
    pub bytes: usize,
}

/// A relay that is listening.
pub struct Relay {
    listener: TcpListener,
    to: Vec<SocketAddr>,
    delay: Duration,
}

struct Shared {
    to: Vec<SocketAddr>,
    delay: Duration,
    start: Instant,
    observe: Box<dyn Fn(Sighting) + Send + Sync>,
}

impl Relay {
    /// Starts to listen. `delay` is added in each direction.
    pub fn bind(
        address: impl ToSocketAddrs,
        to: Vec<SocketAddr>,
        delay: Duration,
    ) -> io::Result<Self> {
        Ok(Self { listener: TcpListener::bind(address)?, to, delay })
    }

    /// Where it listens.
    pub fn address(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }

    /// Relays for good. `observe` is told of all bytes before they are passed on.
    pub fn run(self, observe: impl Fn(Sighting) + Send + Sync + 'static) -> ! {
        let Self { listener, to, delay } = self;
        let shared =
            Arc::new(Shared { to, delay, start: Instant::now(), observe: Box::new(observe) });
        let mut connection = 0;
        accept_for_good(&listener, |client, _| {
            // Each connection's thread holds one reference.
            if Arc::strong_count(&shared) > CONNECTIONS {
                return Ok(());
            }
            let (shared, number) = (Arc::clone(&shared), connection);
            connection += 1;
            spawn("relay", move || {
                if let Err(error) = shared.carry(number, &client) {
                    warn!("connection {number}: {error}");
                }
            })
        })
    }
}

impl Shared {
    fn carry(&self, connection: u64, client: &TcpStream) -> io::Result<()> {
        let server = dial(self.to.iter().copied())?;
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
                thread().spawn_scoped(scope, move || pass_on((&due, &emptied), from, to))?;
                thread().spawn_scoped(scope, move || {
                    self.take_in(connection, direction, from, (&empty, &delayed))
                })?;
            }
            Ok(())
        })
    }

    fn take_in(
        &self,
        connection: u64,
        direction: Direction,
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
            (self.observe)(Sighting { time: now - self.start, connection, direction, bytes });
            let mut chunk = empty.try_recv().unwrap_or_default();
            buffer[..bytes].clone_into(&mut chunk);
            if delayed.send((now + self.delay, chunk)).is_err() {
                return;
            }
        }
    }
}

type Chunk = (Instant, Vec<u8>);

fn pass_on(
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
