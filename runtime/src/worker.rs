//! The worker's process: it owns the GPU, and reaches the wire's process through rings.

mod pace;

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use evenbeat_core::codec;
use evenbeat_core::device::{Device, DeviceError, Direction, GpuId, Setup};
use evenbeat_core::keys::GpuSecrets;
use evenbeat_core::limits::MESSAGE_BYTES;
use evenbeat_core::terms::{Connection, Terms};
use evenbeat_core::worker::{self, Port, Worker};
use evenbeat_ipc::{Consumer, Producer, receive_files, wait_for_close};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use self::pace::{Pace, Paced};
use crate::cipher::HostCipher;
use crate::clock::{Clock, sharpen_sleeps};
use crate::spawn;

/// The time that a worker has for clearing its GPU once the session is over.
pub(crate) const EXIT_TIME: Duration = Duration::from_secs(15);
/// A sleep overshoots by about this much, so the end of each wait is a spin.
const SPIN: Duration = Duration::from_micros(20);
/// A task starts this long before its first call, so that what it prepares does not delay that.
const LEAD: Duration = Duration::from_micros(8);
/// The longest that the worker goes without looking for the session's end.
const NAP: Duration = Duration::from_millis(50);
/// The same in a padded mode. After a long sleep a driver's calls take ten times as long, and
/// overrun their slots.
const PADDED_NAP: Duration = Duration::from_micros(120);

/// The wire process's first message. The rings follow, and then the clock.
#[derive(Serialize, Deserialize)]
pub(crate) struct Orders {
    pub(crate) terms: Terms,
    pub(crate) gpu: GpuId,
    pub(crate) secrets: Vec<GpuSecrets>,
}

/// Serves one session for the server that started this process, which is on standard input.
pub fn run(open: impl FnOnce(Setup) -> Result<Box<dyn Device>, DeviceError>) -> io::Result<()> {
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let Orders { terms, gpu, secrets } = read_message(&socket)?;
    let mut rings = Rings { pairs: Vec::new(), record_bytes: Vec::new(), closed: false };
    for connection in worker::port_connections(&terms) {
        let [up, down] = <[OwnedFd; 2]>::try_from(receive_files(&socket)?)
            .map_err(|_| io::ErrorKind::UnexpectedEof)?;
        rings.pairs.push((Consumer::open(up)?, Producer::open(down)?));
        rings.record_bytes.push(terms.flow(connection, Direction::Down).record_bytes());
    }
    let opened = open(Setup { gpu, ..worker::setup(&terms) }).and_then(|mut device| {
        let worker = Worker::new(&terms, &secrets, &mut *device)?;
        Ok((device, worker))
    });
    drop(secrets);
    write_message(
        &socket,
        &opened.as_ref().map(|(device, _)| device.info()).map_err(ToString::to_string),
    )?;
    let Ok((mut device, worker)) = opened else { return Ok(()) };
    let clock = read_message(&socket)?;
    let closer = rings.pairs[0].0.closer();
    spawn("watch", move || {
        wait_for_close(&socket);
        closer.close();
        // The server kills a worker that is stuck in its driver, but not if it was killed itself.
        std::thread::sleep(EXIT_TIME);
        std::process::exit(1);
    })?;
    pump(&terms, clock, worker, &mut *device, &mut rings);
    Ok(())
}

fn pump(
    terms: &Terms,
    clock: Clock,
    mut worker: Worker<HostCipher>,
    device: &mut dyn Device,
    rings: &mut Rings,
) {
    sharpen_sleeps();
    let (mut pace, mut next) = (terms.mode.is_padded().then(|| Pace::new(terms)), None);
    let (lead, nap) = if pace.is_some() { (LEAD, PADDED_NAP) } else { (Duration::ZERO, NAP) };
    while !rings.closed {
        let stepped = match pace.as_mut().zip(next) {
            Some((pace, due)) => {
                pace.begin(due);
                worker.step(clock.now().max(due), &mut Paced { device, pace, clock }, rings)
            }
            None => worker.step(clock.now(), device, rings),
        };
        let Ok(stepped) = stepped else { return };
        next = stepped;
        let due = next.map(|due| due.saturating_sub(lead));
        // A simulated GPU runs here, between the worker's steps.
        loop {
            let now = clock.now();
            let wake = [due, device.advance(now), Some(now + nap)]
                .into_iter()
                .flatten()
                .min()
                .unwrap_or(now);
            if due.is_none() {
                let commands =
                    rings.pairs[0].0.peek(Some(clock.instant_before(wake, Duration::ZERO)));
                // Another worker may be waiting for room in a ring, so this one looks now and then.
                if !matches!(commands, Ok(None)) || wake == now + nap {
                    break;
                }
            } else if wake > now + SPIN {
                clock.sleep_before(wake, SPIN);
            }
            if due.is_some_and(|due| clock.now() >= due) {
                break;
            }
        }
    }
}

struct Rings {
    pairs: Vec<(Consumer, Producer)>,
    /// The largest record down, for each connection.
    record_bytes: Vec<usize>,
    /// The wire's process has closed the ring of commands.
    closed: bool,
}

impl Port for Rings {
    fn peek(&mut self, connection: Connection) -> Option<&[u8]> {
        let peeked = self.pairs[connection.index()].0.peek(Some(Instant::now()));
        self.closed |= peeked.is_err() && connection == Connection::COMMANDS;
        peeked.ok().flatten().map(|record| &*record)
    }

    fn pop(&mut self, connection: Connection) {
        self.pairs[connection.index()].0.pop();
    }

    fn has_backlog(&self, connection: Connection) -> bool {
        self.pairs[connection.index()].1.backlog() > 0
    }

    fn push(&mut self, connection: Connection, write: &mut dyn FnMut(&mut [u8])) -> bool {
        let (ring, len) =
            (&mut self.pairs[connection.index()].1, self.record_bytes[connection.index()]);
        match ring.reserve(len, Some(Instant::now())) {
            Ok(Some(room)) => write(room),
            Ok(None) => return false,
            // The flow has sent its last record, so this one is not wanted.
            Err(_) => return true,
        }
        ring.commit(len);
        true
    }
}

pub(crate) fn write_message(mut socket: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    let bytes = Zeroizing::new(codec::encode(message));
    socket.write_all(&(bytes.len() as u32).to_le_bytes())?;
    socket.write_all(&bytes)
}

/// Reads no further than the message, since files may follow it.
pub(crate) fn read_message<T: DeserializeOwned>(mut socket: &UnixStream) -> io::Result<T> {
    let mut len = [0; 4];
    socket.read_exact(&mut len)?;
    let mut bytes = Zeroizing::new(vec![0; (u32::from_le_bytes(len) as usize).min(MESSAGE_BYTES)]);
    socket.read_exact(&mut bytes)?;
    codec::decode(&bytes).map_err(io::Error::other)
}
