//! The worker's process: it owns the GPU, and reaches the wire's process through rings.

#[expect(unsafe_code, reason = "it lends pinned memory to another thread")]
mod ferry;
mod pace;
mod rings;

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use evenbeat_core::codec;
use evenbeat_core::device::{Device, DeviceError, GpuId, HostBuffer, Setup};
use evenbeat_core::keys::GpuSecrets;
use evenbeat_core::limits::MESSAGE_BYTES;
use evenbeat_core::params::SessionParams;
use evenbeat_core::worker::{self, Worker};
use evenbeat_ipc::{Consumer, Producer, receive_files, wait_for_close};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use self::pace::{Pace, Paced};
use self::rings::Rings;
pub(crate) use self::rings::populate;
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
    pub(crate) params: SessionParams,
    pub(crate) gpu: GpuId,
    /// That of an earlier worker, if there was one.
    pub(crate) arena_bytes: Option<u64>,
    pub(crate) secrets: Vec<GpuSecrets>,
}

/// Serves one session for the server that started this process, which is on standard input.
pub fn run(open: impl FnOnce(Setup) -> Result<Box<dyn Device>, DeviceError>) -> io::Result<()> {
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let Orders { params, gpu, arena_bytes, secrets } = read_message(&socket)?;
    let mut pairs = Vec::new();
    for connection in params.port_connections() {
        let [up, down] = <[OwnedFd; 2]>::try_from(receive_files(&socket)?)
            .map_err(|_| io::ErrorKind::UnexpectedEof)?;
        let up = Consumer::open(up)?;
        let down = Producer::open(down)?;
        populate(&params, connection, [up.closer(), down.closer()]);
        pairs.push((up, down));
    }
    let mut setup = Setup { gpu, arena_bytes, ..worker::setup(&params) };
    let for_ferries = HostBuffer(setup.host_buffers.len() as u32);
    setup.host_buffers.extend(rings::host_buffers(&params));
    let opened = open(setup).and_then(|mut device| {
        let worker = Worker::new(&params, &secrets, &mut *device)?;
        Ok((device, worker))
    });
    drop(secrets);
    write_message(
        &socket,
        &opened.as_ref().map(|(device, _)| device.info()).map_err(ToString::to_string),
    )?;
    let Ok((mut device, worker)) = opened else { return Ok(()) };
    let clock = read_message(&socket)?;
    let closer = pairs[0].0.closer();
    spawn("watch", move || {
        wait_for_close(&socket);
        closer.close();
        // The server kills a worker that is stuck in its driver, but not if it was killed itself.
        std::thread::sleep(EXIT_TIME);
        std::process::exit(1);
    })?;
    std::thread::scope(|scope| {
        let mut rings = Rings::new(scope, &params, pairs, &mut *device, for_ferries)?;
        pipeline(&params, clock, worker, &mut *device, &mut rings);
        Ok(())
    })
}

fn pipeline(
    params: &SessionParams,
    clock: Clock,
    mut worker: Worker<HostCipher>,
    device: &mut dyn Device,
    rings: &mut Rings,
) {
    sharpen_sleeps();
    let mut pace = params.mode.is_padded().then(|| Pace::new(params));
    let mut next = None;
    let mut chore = None;
    let (lead, nap) = if pace.is_some() { (LEAD, PADDED_NAP) } else { (Duration::ZERO, NAP) };
    while !rings.closed {
        let stepped = match pace.as_mut().zip(next) {
            Some((pace, due)) => {
                pace.begin(due);
                let now = clock.now().max(due);
                let stepped = worker.step(now, &mut Paced { device, pace, clock }, rings);
                stepped.map(|mut next| {
                    if now >= params.schedule.opening {
                        let chosen = worker.choose(pace.end(chore));
                        (next, chore) = (Some(chosen.0), chosen.1);
                    }
                    next
                })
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
                let came = rings.await_command(clock.instant_before(wake, Duration::ZERO));
                // Another worker may be waiting for room in a ring, so this one looks now and then.
                if came || wake == now + nap {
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
