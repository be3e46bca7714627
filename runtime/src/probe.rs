//! Measures the link between a client and a server, with no session and no GPU.
//!
//! After some round trips inside TLS, both ends flood the connection at once, as a schedule does.
//! The flood is random bytes. Each of the server's blocks starts with the bytes that it has
//! received; nothing authenticates that count, so a result is advice and no more.

use std::io::Write;
use std::net::{Shutdown, TcpStream};
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use evenbeat_core::link::STEP_TIME;
use serde::{Deserialize, Serialize};

use crate::client::Remote;
use crate::handshake::{ClientKeys, HandshakeError, HandshakeFault, Hello, TlsChannel};
use crate::identity::SecretKey;
use crate::net::{dial, read_by};
use crate::server::GpuSummary;

const PINGS: usize = 4;
/// The part of the flood that fills buffers and lets TCP find its rate, and the part that counts.
const WARM_UP: Duration = Duration::from_secs(1);
const MEASURED: Duration = Duration::from_secs(2);
/// The server floods for no longer than this, whatever its client does.
const LONGEST_FLOOD: Duration = Duration::from_secs(20);
/// Larger than the window of a tunnel's compression.
const BLOCK_BYTES: usize = 48 << 10;

/// What a client has found out about a server.
#[derive(Clone, Debug)]
pub struct Findings {
    /// The GPUs that it offers.
    pub gpus: Vec<GpuSummary>,
    /// The shortest of a few, on an idle link.
    pub round_trip: Duration,
    /// Bytes a second up and down at once, on one connection. `None` if the server is busy.
    pub rates: Option<[f64; 2]>,
}

/// The server's answer. It floods only if it has no session, whose link that would starve.
#[derive(Serialize, Deserialize)]
pub(crate) struct Offer {
    pub(crate) gpus: Vec<GpuSummary>,
    pub(crate) floods: bool,
}

/// Takes about three seconds.
pub fn measure(server: &Remote, key: &SecretKey) -> Result<Findings, HandshakeError> {
    let keys = ClientKeys { key: key.clone(), server: server.key };
    let socket = dial(server.addresses.iter().copied())?;
    let mut channel = keys.greet(socket, &Hello::Probe, STEP_TIME)?;
    let Offer { gpus, floods } = channel.answer(STEP_TIME)?;
    let mut round_trip = Duration::MAX;
    for _ in 0..PINGS {
        let sent = Instant::now();
        channel.send(&()).and_then(|()| channel.receive::<()>(sent + STEP_TIME))?;
        round_trip = round_trip.min(sent.elapsed());
    }
    let socket = channel.into_socket();
    let rates = floods.then(|| flooding(&socket, &AtomicU64::new(0), || time_flood(&socket)));
    Ok(Findings { gpus, round_trip, rates: rates.transpose()?.transpose()? })
}

pub(crate) fn answer(
    mut channel: TlsChannel,
    gpus: Vec<GpuSummary>,
    floods: bool,
) -> Result<(), HandshakeError> {
    channel.accept(&Offer { gpus, floods })?;
    for _ in 0..PINGS {
        channel.receive::<()>(Instant::now() + STEP_TIME).and_then(|()| channel.send(&()))?;
    }
    let socket = channel.into_socket();
    let received = AtomicU64::new(0);
    if floods {
        flooding(&socket, &received, || {
            let mut block = vec![0; BLOCK_BYTES];
            let deadline = Instant::now() + LONGEST_FLOOD;
            while read_by(&socket, &mut block, deadline).is_ok() {
                received.fetch_add(BLOCK_BYTES as u64, Ordering::Relaxed);
            }
        })?;
    }
    Ok(())
}

/// Sends blocks that start with a count, for as long as `read` runs.
fn flooding<T>(
    mut socket: &TcpStream,
    count: &AtomicU64,
    read: impl FnOnce() -> T,
) -> std::io::Result<T> {
    thread::scope(|scope| {
        thread::Builder::new().name("flood".into()).spawn_scoped(scope, move || {
            let mut block = crate::random::<BLOCK_BYTES>();
            while socket.write_all(&block).is_ok() {
                block[..8].copy_from_slice(&count.load(Ordering::Relaxed).to_le_bytes());
            }
        })?;
        let outcome = read();
        let _ = socket.shutdown(Shutdown::Both);
        Ok(outcome)
    })
}

fn time_flood(socket: &TcpStream) -> Result<[f64; 2], HandshakeError> {
    let mut block = vec![0; BLOCK_BYTES];
    let deadline = Instant::now() + LONGEST_FLOOD;
    let mut read_for = |time: Duration| {
        let start = Instant::now();
        let mut bytes = 0;
        while bytes < 2 * BLOCK_BYTES || start.elapsed() < time {
            read_by(socket, &mut block, deadline).map_err(HandshakeFault::NoThroughput)?;
            bytes += BLOCK_BYTES;
        }
        let theirs = u64::from_le_bytes(*block.first_chunk().expect("a block holds a count"));
        Ok::<_, HandshakeError>((theirs, bytes, start.elapsed().as_secs_f64()))
    };
    let (before, ..) = read_for(WARM_UP)?;
    let (after, down, seconds) = read_for(MEASURED)?;
    Ok([after.saturating_sub(before) as f64 / seconds, down as f64 / seconds])
}
