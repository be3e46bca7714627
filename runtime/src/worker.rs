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
use std::time::Duration;

use evenbeat_core::codec;
use evenbeat_core::device::{Device, DeviceError, DeviceInfo, GpuId, Setup};
use evenbeat_core::keys::GpuSecrets;
use evenbeat_core::limits::MESSAGE_BYTES;
use evenbeat_core::monitor::Sampler;
use evenbeat_core::params::SessionParams;
use evenbeat_core::store::Summary;
use evenbeat_core::worker::{self, Pause, Worker};
use evenbeat_ipc::{Consumer, Producer, receive_files, wait_for_close};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

pub(crate) use self::keep::KeepOrders;
use self::keep::{Keeper, Unopened};
use self::rings::SharedRings;
pub(crate) use self::rings::populate;
use self::sensors::SensorThread;
use crate::cipher::HostCipher;
use crate::clock::{Clock, sharpen_sleeps};
use crate::spawn;
use crate::store::SharedWorkspace;

/// The time that a worker has for clearing its GPU once the session is over.
pub(crate) const EXIT_TIME: Duration = Duration::from_secs(15);

/// The server's first message. The workspace and the rings follow, and then the clock.
#[derive(Serialize, Deserialize)]
pub(crate) struct Orders {
    pub(crate) params: SessionParams,
    pub(crate) gpu: GpuId,
    /// The size of the arena of an earlier worker on this GPU, if there was one.
    pub(crate) arena_bytes: Option<u64>,
    pub(crate) secrets: Vec<GpuSecrets>,
    pub(crate) keep: Option<KeepOrders>,
}

/// A worker's GPU, and the store of uploads that it has opened.
pub(crate) type Opened = (DeviceInfo, Option<Summary>);

/// Serves one session for the server that started this process, which is on standard input.
pub fn run(open: impl FnOnce(Setup) -> Result<Box<dyn Device>, DeviceError>) -> io::Result<()> {
    run_with_stores(|setup, _| open(setup))
}

/// The same, for a process that confines itself. `open` is called before any thread starts. It is given
/// the folder of this client's stores if the worker will use one, and the worker opens no other path.
pub fn run_with_stores(
    open: impl FnOnce(Setup, Option<&Path>) -> Result<Box<dyn Device>, DeviceError>,
) -> io::Result<()> {
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let Orders { params, gpu, arena_bytes, secrets, keep } = read_message(&socket)?;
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
    let mut device = match open(setup, keep.as_ref().and_then(Unopened::stores)) {
        Ok(device) => device,
        Err(error) => return answer(&socket, Err(error)),
    };
    let keeper = keep.and_then(|keep| keep.open(&workspace, &mut *device));
    let sampler = Sampler::new(device.sensors());
    let closer = ends[0].0.closer();
    // The copy threads and the worker hold lent buffers, so they must be gone before the device
    // closes.
    std::thread::scope(|scope| {
        let mut rings = SharedRings::new(scope, &params, ends)?;
        let worker = Worker::new(&params, &secrets, &mut *device, &mut rings);
        drop(secrets);
        let worker = match worker {
            Ok(worker) => worker.sharing(workspace.clone()),
            Err(error) => return answer(&socket, Err(error)),
        };
        answer(&socket, Ok((device.info().clone(), keeper.as_ref().map(Keeper::summary))))?;
        let clock = read_message(&socket)?;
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
