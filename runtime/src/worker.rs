//! The worker's process: it owns the GPU, and reaches the server's process through rings.
//!
//! It gives the core's [`Worker`] a real clock, a device, the rings and the copy threads. All that
//! decides when the driver is called is in the core.

mod copy_thread;
mod keep;
mod rings;
mod sensors;

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use evenbeat_attest::GpuEvidence;
use evenbeat_core::codec;
use evenbeat_core::device::{Device, DeviceError, DeviceInfo, GpuId, Setup};
use evenbeat_core::keys::{GpuSecrets, bind};
use evenbeat_core::limits::MESSAGE_BYTES;
use evenbeat_core::monitor::Sampler;
use evenbeat_core::params::SessionParams;
use evenbeat_core::store::Summary;
use evenbeat_core::worker::{self, CallTimes, Pause, Worker};
use evenbeat_ipc::{Consumer, Producer, receive_files, wait_for_close};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

pub(crate) use self::keep::KeepOrders;
use self::keep::{Keeper, Unopened};
use self::rings::SharedRings;
pub(crate) use self::rings::populate;
use self::sensors::SensorThread;
use crate::agreement::{Party, Share};
use crate::cipher::HostCipher;
use crate::clock::{Clock, sharpen_sleeps};
use crate::store::SharedWorkspace;
use crate::{random, spawn};

/// The time that a worker has for clearing its GPU once the session is over.
pub(crate) const EXIT_TIME: Duration = Duration::from_secs(15);

/// The server's answer to the worker's public key. The workspace and the rings follow, and then the clock.
#[derive(Serialize, Deserialize)]
pub(crate) struct Orders {
    pub(crate) params: SessionParams,
    pub(crate) gpu: GpuId,
    /// The size of the arena of an earlier worker on this GPU, if there was one.
    pub(crate) arena_bytes: Option<u64>,
    /// Each with the public keys of the other ends, up and down.
    pub(crate) secrets: Vec<(GpuSecrets, [Share; 2])>,
    pub(crate) client: Share,
    pub(crate) keep: Option<KeepOrders>,
    /// What the client was shown of the GPU, if it asked.
    pub(crate) attested: Option<GpuEvidence>,
}

/// A worker's GPU, the store of uploads that it has opened, and its driver's times if copies block.
pub(crate) type Opened = (DeviceInfo, Option<Summary>, Option<CallTimes>);

/// Serves one session for the server that started this process, which is on standard input.
pub fn run(open: impl FnOnce(Setup) -> Result<Box<dyn Device>, DeviceError>) -> io::Result<()> {
    run_with(
        |setup, _| open(setup),
        |_| Err(DeviceError::Unavailable("it gives no evidence".into())),
    )
}

/// The same, for a process that confines itself and may be attested.
///
/// `open` is called before any thread starts. It is given the folder of this client's stores if the worker
/// will use one, and the worker opens no other path. `evidence` has the open GPU sign a nonce.
pub fn run_with(
    open: impl FnOnce(Setup, Option<&Path>) -> Result<Box<dyn Device>, DeviceError>,
    evidence: impl FnOnce([u8; 32]) -> Result<GpuEvidence, DeviceError>,
) -> io::Result<()> {
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let party = Party::new();
    write_message(&socket, &party.share)?;
    let Orders { params, gpu, arena_bytes, secrets, client, keep, attested } =
        read_message(&socket)?;
    let bound = |(GpuSecrets { up, down }, [source, destination]): (GpuSecrets, [Share; 2])| {
        let up = bind::<HostCipher>(&up, &party.agree(source));
        GpuSecrets { up, down: bind::<HostCipher>(&down, &party.agree(destination)) }
    };
    let secrets: Vec<_> = secrets.into_iter().map(bound).collect();
    let agreed = party.agree(client);
    drop(party);
    let workspace = SharedWorkspace::from_files(receive_pair(&socket)?).get();
    let mut setup = Setup { gpu, arena_bytes, ..worker::setup(&params) };
    let keep = keep.map(|orders| Unopened::new(orders, &socket, &mut setup)).transpose()?;
    let mut ends = Vec::new();
    for connection in params.ring_connections() {
        let [up, down] = receive_pair(&socket)?;
        let up = Consumer::open(up)?;
        let down = Producer::open(down)?;
        populate(&params, connection, [up.closer(), down.closer()]);
        ends.push((up, down));
    }
    let opened = open(setup, keep.as_ref().and_then(Unopened::stores)).and_then(|mut device| {
        attested.map_or(Ok(()), |attested| confirm(&attested, evidence))?;
        let start = Instant::now();
        let times = CallTimes::measure(&params, &mut *device, &|| start.elapsed())?;
        Ok((device, times))
    });
    let (mut device, times) = match opened {
        Ok(opened) => opened,
        Err(error) => return answer(&socket, Err(error)),
    };
    let keeper = keep.and_then(|keep| keep.open(&agreed, &workspace, &mut *device));
    drop(agreed);
    let sampler = Sampler::new(device.sensors());
    let closer = ends[0].0.closer();
    // The copy threads and the worker hold lent buffers, so they must be gone before the device
    // closes.
    std::thread::scope(|scope| {
        let mut rings = SharedRings::new(scope, &params, ends)?;
        let worker = Worker::new(&params, &secrets, &mut *device, &mut rings);
        drop(secrets);
        let mut worker = match worker {
            Ok(worker) => worker.sharing(workspace.clone()),
            Err(error) => return answer(&socket, Err(error)),
        };
        answer(&socket, Ok((device.info().clone(), keeper.as_ref().map(Keeper::summary), times)))?;
        let (clock, slowest) = read_message(&socket)?;
        worker.keep_to(&params, slowest);
        spawn("watch", move || {
            wait_for_close(&socket);
            closer.close();
            // The server kills a worker that is stuck in its driver, but not if it was killed
            // itself.
            std::thread::sleep(EXIT_TIME);
            std::process::exit(1);
        })?;
        drive(worker, clock, &mut *device, &mut rings, SensorThread::start(scope, sampler, clock)?);
        if let Some(keeper) = keeper.filter(|_| rings.closed) {
            keeper.finish(&workspace, &mut *device);
        }
        Ok(())
    })
}

/// Another process gathered the evidence, and the host may have changed the GPU since. No key reaches one
/// that fails this.
fn confirm(
    attested: &GpuEvidence,
    evidence: impl FnOnce([u8; 32]) -> Result<GpuEvidence, DeviceError>,
) -> Result<(), DeviceError> {
    let nonce = random();
    let fresh = evidence(nonce).map_err(|why| why.to_string());
    let outcome = fresh.and_then(|it| it.confirm(&nonce, attested).map_err(|why| why.to_string()));
    outcome.map_err(|why| {
        DeviceError::Unavailable(format!("its GPU is not the one that was attested: {why}"))
    })
}

fn receive_pair(socket: &UnixStream) -> io::Result<[OwnedFd; 2]> {
    receive_files(socket)?.try_into().map_err(|_| io::ErrorKind::UnexpectedEof.into())
}

/// Tells the server which GPU the worker has, or why it has none.
fn answer(socket: &UnixStream, outcome: Result<Opened, DeviceError>) -> io::Result<()> {
    write_message(socket, &outcome)
}

/// Polls the worker and waits as it says, until the session ends or the GPU faults.
fn drive(
    mut worker: Worker<HostCipher>,
    clock: Clock,
    device: &mut dyn Device,
    rings: &mut SharedRings,
    sensors: SensorThread,
) {
    sharpen_sleeps();
    let spin_until = |time| clock.spin_before(time, Duration::ZERO);
    while !rings.closed {
        if let Some(readings) = sensors.take() {
            worker.post(readings);
        }
        if worker.poll(clock.now(), &spin_until, device, rings).is_err() {
            break;
        }
        loop {
            let now = clock.now();
            match worker.pause(now, device.advance(now)) {
                Pause::Spin => {}
                Pause::Sleep(until) => clock.sleep_before(until, Duration::ZERO),
                Pause::Poll(at) => break clock.sleep_before(at, Duration::ZERO),
                Pause::AwaitCommand { until, then_poll } => {
                    let came = rings.await_command(clock.instant_before(until, Duration::ZERO));
                    if came || then_poll {
                        break;
                    }
                }
            }
            if worker.due().is_some_and(|due| clock.now() >= due) {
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
