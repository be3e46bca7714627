//! Runs a session's connections, at either end: one thread sends on each, and one receives.
//!
//! A sender looks only at the clock. Whatever its source has not finished in time goes in a later
//! record.

use std::io::{self, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use evenbeat_core::device::Direction;
use evenbeat_core::ending::Ending;
use evenbeat_core::failure::Failure;
use evenbeat_core::flow::{Arrival, Receiver, Sender};
use evenbeat_core::record::{HEAD_BYTES, Header};
use evenbeat_core::terms::Terms;
use parking_lot::Mutex;

use crate::cipher::HostCipher;
use crate::clock::{Clock, sharpen_sleeps};
use crate::handshake::Wire;
use crate::net::read_by;

/// A link that is silent, or behind its schedule, for this long is lost.
const PATIENCE: Duration = Duration::from_secs(10);
/// The two ends' clocks may differ by one part in this many.
const DRIFT: u32 = 1000;
/// A core wakes sooner when its neighbours are busy, which would show the program's load. So the end
/// of the wait for a tick is a spin.
const SPIN: Duration = Duration::from_micros(100);
/// How long a broken link stays open for the other end's last records.
const LINGER: Duration = Duration::from_secs(1);
/// How often an idle sender of a mode without padding looks for the session's end.
const IDLE: Duration = Duration::from_millis(20);

/// Where a flow's records come from.
pub(crate) trait Source: Send {
    /// In a mode without padding, returns once there is content, or at the deadline.
    fn wait(&mut self, deadline: Instant);

    /// The next record, not yet sealed. If none can be had by the deadline, it is cover.
    fn next(&mut self, deadline: Instant) -> (Header, &mut [u8]);

    /// That record has been sent.
    fn sent(&mut self) {}
}

/// Where a flow's records go. It never waits for the program or the GPU.
pub(crate) trait Sink: Send {
    /// Room for the flow's largest record.
    fn room(&mut self) -> &mut [u8];

    /// The front of that room holds a verified record.
    fn accept(&mut self, arrival: Arrival, len: usize) -> Result<(), Failure>;
}

/// One end of the connections between a client and one server.
pub(crate) struct Link {
    pub(crate) clock: Clock,
    pub(crate) ending: Mutex<Ending>,
}

impl Link {
    pub(crate) fn new(terms: &Terms, clock: Clock) -> Self {
        Self { clock, ending: Mutex::new(Ending::new(terms)) }
    }

    /// Runs until the session ends. `on_break` hears at once of any failure that closes the link.
    pub(crate) fn run(
        &self,
        terms: &Terms,
        sends: Direction,
        ends: Vec<(Wire, impl Source, impl Sink)>,
        on_break: impl Fn(&Failure) + Sync,
    ) -> Result<(), Failure> {
        let on_break = &on_break;
        let break_off = &|failure: Failure| {
            self.ending.lock().break_off(failure.clone());
            on_break(&failure);
        };
        let (mut sockets, mut parts) = (Vec::new(), Vec::new());
        for (Wire { connection, socket, up, down, .. }, source, sink) in ends {
            let (up, down) = (
                (terms.flow(connection, Direction::Up), up),
                (terms.flow(connection, Direction::Down), down),
            );
            let (ours, theirs) = if sends == Direction::Up { (up, down) } else { (down, up) };
            socket.set_write_timeout(Some(PATIENCE)).map_err(lost)?;
            parts.push((
                Sender::new(ours.0, &ours.1),
                source,
                Receiver::new(theirs.0, &theirs.1),
                sink,
            ));
            sockets.push(socket);
        }
        thread::scope(|scope| {
            // Each channel closes when the threads that hold it have ended.
            let ((sending, senders), (receiving, receivers)) =
                (mpsc::channel::<()>(), mpsc::channel::<()>());
            for (socket, (sender, source, receiver, sink)) in sockets.iter().zip(&mut parts) {
                let (sending, receiving) = (sending.clone(), receiving.clone());
                let send = move || {
                    self.send(socket, sender, source).unwrap_or_else(break_off);
                    let _ = socket.shutdown(Shutdown::Write);
                    drop(sending);
                };
                let receive = move || {
                    if let Err(failure) = self.receive(socket, receiver, sink, on_break) {
                        break_off(failure);
                        let _ = io::copy(&mut { socket }, &mut io::sink());
                    }
                    drop(receiving);
                };
                let named = |name: &str| thread::Builder::new().name(name.into());
                let started = named("send")
                    .spawn_scoped(scope, send)
                    .and(named("receive").spawn_scoped(scope, receive));
                started.map(drop).map_err(lost).unwrap_or_else(break_off);
            }
            drop((sending, receiving));
            let _ = senders.recv();
            let limit = if self.ending.lock().broken().is_some() { LINGER } else { 2 * PATIENCE };
            let _ = receivers.recv_timeout(limit);
            for socket in &sockets {
                let _ = socket.shutdown(Shutdown::Both);
            }
        });
        self.ending.lock().broken().cloned().map_or(Ok(()), Err)
    }

    fn send(
        &self,
        mut socket: &TcpStream,
        sender: &mut Sender<HostCipher>,
        source: &mut impl Source,
    ) -> Result<(), Failure> {
        sharpen_sleeps();
        let flow = *sender.flow();
        // The server has the last stride to finish a record. The client also copies it and hashes
        // it twice.
        let lead = flow.stride() * if flow.direction == Direction::Up { 3 } else { 1 };
        while sender.due(self.clock.now()).is_some() {
            sender.prepare();
            if !flow.mode.is_padded() {
                source.wait(Instant::now() + IDLE);
            }
            let Some(due) = sender.due(self.clock.now()) else { break };
            self.clock.sleep_before(due, lead);
            let (header, record) =
                source.next(self.clock.instant_before(due, lead - flow.stride() / 2));
            let verdict = self.ending.lock().decide(&flow, due);
            let record = sender.finish(due, header, verdict, record);
            self.clock.wait_until(due, SPIN.min(flow.stride() / 2));
            socket.write_all(record).map_err(lost)?;
            source.sent();
            if self.clock.now() > due + PATIENCE {
                return Err(too_slow());
            }
        }
        Ok(())
    }

    fn receive(
        &self,
        socket: &TcpStream,
        receiver: &mut Receiver<HostCipher>,
        sink: &mut impl Sink,
        on_break: &impl Fn(&Failure),
    ) -> Result<(), Failure> {
        let flow = *receiver.flow();
        loop {
            let (room, deadline) = (sink.room(), Instant::now() + PATIENCE + flow.sends().period);
            let head = room.first_chunk_mut::<HEAD_BYTES>().expect("a record has a head");
            read_by(socket, head, deadline).map_err(lost)?;
            let len = receiver.record_len(head)?;
            read_by(socket, &mut room[HEAD_BYTES..len], deadline).map_err(lost)?;
            let arrival = receiver.open(&mut room[..len])?;
            // Or a relay could hold the GPU long after its client had gone, by doling out old records.
            if flow.mode.is_padded()
                && self.clock.now() > arrival.due + arrival.due / DRIFT + PATIENCE
            {
                return Err(too_slow());
            }
            let last = arrival.header.last.then(|| arrival.failure.clone());
            self.ending.lock().hear(&arrival);
            sink.accept(arrival, len)?;
            if let Some(failure) = last {
                failure.iter().for_each(on_break);
                return Ok(());
            }
        }
    }
}

fn lost(error: io::Error) -> Failure {
    Failure::Link(match error.kind() {
        io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut => {
            format!("no record has got through for {} s", PATIENCE.as_secs())
        }
        io::ErrorKind::UnexpectedEof => {
            "a connection closed before the session's last record".into()
        }
        _ => error.to_string(),
    })
}

fn too_slow() -> Failure {
    let behind = PATIENCE.as_secs();
    Failure::Link(format!("it is {behind} s behind its schedule: the network or a CPU is too slow"))
}
