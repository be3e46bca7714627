//! Both ends of a session on one clock that jumps from event to event.

use std::collections::VecDeque;
use std::time::Duration;

use bytes::Bytes;
use evenbeat_backend_sim::{SimConfig, SimGpu};
use evenbeat_core::client::Client;
use evenbeat_core::device::{Device, Direction, Key, Setup};
use evenbeat_core::ending::Ending;
use evenbeat_core::failure::Failure;
use evenbeat_core::keys::{FlowSecrets, GpuSecrets};
use evenbeat_core::length::Length;
use evenbeat_core::record::Header;
use evenbeat_core::schedule::{Lane, Schedule};
use evenbeat_core::terms::{Connection, Flow, Mode, Terms};
use evenbeat_core::worker::{self, Port, Worker, joins_port, port_records};

use crate::bus::{Bus, Call};
use crate::nonces::{self, Watched};
use crate::process::Process;
use crate::wire::Wire;

pub const MODES: [Mode; 4] = [Mode::Baseline, Mode::Batched, Mode::Managed, Mode::Encrypted];
pub const RECORD: u64 = 2048;
pub const LAUNCHES: u32 = 8;
const DELAY: Duration = Duration::from_micros(170);
/// How often the senders of a mode without padding are offered a turn, besides after each event.
const IDLE: Duration = Duration::from_micros(500);
/// A wait that lasts this long is a hang.
const PATIENCE: Duration = Duration::from_secs(20);

pub const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// Small records, short windows and brief epochs, so that every ring wraps and every key rotates.
pub fn terms(mode: Mode, connections: u8, length: Length) -> Terms {
    let lane =
        |micros, record, window| Lane { interval: Duration::from_micros(micros), record, window };
    let schedule = Schedule {
        commands: lane(1000, 1024, 16),
        up: lane(700, RECORD as u32, 6),
        down: lane(900, RECORD as u32, 6),
        launches: LAUNCHES,
        connections,
        opening: ms(20),
    };
    Terms { mode, schedule, length, epoch_bytes: 40 * RECORD }
}

pub struct World {
    pub now: Duration,
    pub terms: Terms,
    pub client: Client,
    pub process: Process,
    pub client_ending: Ending,
    pub server_ending: Ending,
    pub up: Vec<Wire>,
    pub down: Vec<Wire>,
    pub bus: Bus,
    pub worker: Option<Worker<Watched>>,
    pub port: Queues,
    worker_due: Option<Duration>,
    gpu_due: Option<Duration>,
    death_reported: bool,
}

/// The records between the wire's process and the worker.
pub struct Queues {
    flows: Vec<(Flow, Flow)>,
    pub to_worker: Vec<VecDeque<Vec<u8>>>,
    pub from_worker: Vec<VecDeque<Vec<u8>>>,
}

impl World {
    pub fn new(terms: Terms) -> Self {
        Self::with_gpu(terms, &SimConfig::default())
    }

    pub fn with_gpu(terms: Terms, config: &SimConfig) -> Self {
        terms.check().unwrap();
        nonces::forget();
        let (mut up, mut down, mut secrets) = (Vec::new(), Vec::new(), Vec::new());
        for connection in terms.connections() {
            let [to_gpu, from_gpu] = [(Direction::Up, &mut up), (Direction::Down, &mut down)].map(
                |(direction, wires)| {
                    // One secret for all connections, so that only the labels keep their keys apart.
                    let secrets =
                        FlowSecrets::derive::<Watched>(&Key([7; 32]), 0, connection, direction);
                    wires.push(Wire::new(terms.flow(connection, direction), &secrets, DELAY));
                    secrets.gpu
                },
            );
            secrets.push(GpuSecrets { up: to_gpu, down: from_gpu });
        }
        let setup = Setup { arena_bytes: Some(64 << 20), ..worker::setup(&terms) };
        let mut bus = Bus::new(SimGpu::open(config, &setup).unwrap());
        let worker = Worker::new(&terms, &secrets, &mut bus).unwrap();
        let mut client = Client::new(&terms, bus.info().clone());
        let flows = up.iter().zip(&down).map(|(up, down)| (up.flow, down.flow)).collect();
        let empty = vec![VecDeque::new(); up.len()];
        Self {
            now: Duration::ZERO,
            process: Process::attach(&mut client),
            client,
            client_ending: Ending::new(&terms),
            server_ending: Ending::new(&terms),
            port: Queues { flows, to_worker: empty.clone(), from_worker: empty },
            worker: Some(worker),
            worker_due: Some(Duration::ZERO),
            gpu_due: None,
            death_reported: false,
            terms,
            up,
            down,
            bus,
        }
    }

    /// Runs until the condition holds, or the session has ended. Says whether it holds.
    pub fn run_until(&mut self, condition: impl Fn(&Self) -> bool) -> bool {
        let deadline = self.now + PATIENCE;
        loop {
            self.process.serve(&mut self.client);
            if condition(self) || !self.step() {
                return condition(self);
            }
            assert!(self.now < deadline, "the session hangs");
        }
    }

    pub fn run_to(&mut self, time: Duration) {
        self.run_until(|world| world.now >= time);
    }

    /// Ends the program, and runs the session to its end.
    pub fn finish(&mut self) {
        self.client_ending.program_ended(self.now);
        self.run_until(|_| false);
    }

    /// The time and size of every record, flow by flow.
    pub fn wire_trace(&self) -> Vec<Vec<(Duration, usize)>> {
        let sizes =
            |wire: &Wire| wire.log.iter().map(|(time, record)| (*time, record.len())).collect();
        self.up.iter().chain(&self.down).map(sizes).collect()
    }

    /// Every call on the device once the opening phase is over.
    pub fn bus_trace(&self) -> Vec<(Duration, Call)> {
        self.bus
            .calls
            .iter()
            .copied()
            .filter(|(time, _)| *time >= self.terms.schedule.opening)
            .collect()
    }

    /// Does all that is due, and moves the clock on. Says whether anything is left to happen.
    fn step(&mut self) -> bool {
        self.receive();
        self.work();
        self.send();
        let padded = self.terms.mode.is_padded();
        let wires = || self.up.iter().chain(&self.down);
        let sends = wires().filter_map(|wire| wire.sender.due(self.now));
        let sends = sends.map(|due| if padded || due > self.now { due } else { self.now + IDLE });
        let Some(on_wire) = sends.chain(wires().filter_map(Wire::next_arrival)).min() else {
            return false;
        };
        self.now = [self.worker_due, self.gpu_due]
            .into_iter()
            .flatten()
            .fold(on_wire, Duration::min)
            .max(self.now);
        true
    }

    fn receive(&mut self) {
        for (index, wire) in self.up.iter_mut().enumerate() {
            while let Some(outcome) = wire.receive(self.now) {
                let queue = &mut self.port.to_worker[index];
                match outcome {
                    Ok((arrival, record)) => {
                        self.server_ending.hear(&arrival);
                        if self.worker.is_some()
                            && joins_port(&wire.flow, &arrival.header, !queue.is_empty())
                        {
                            queue.push_back(record);
                            assert!(
                                queue.len() < port_records(&wire.flow),
                                "the worker's port overflows"
                            );
                            self.worker_due = self.worker_due.or((index == 0).then_some(self.now));
                        }
                    }
                    Err(failure) => self.server_ending.break_off(failure),
                }
            }
        }
        for wire in &mut self.down {
            while let Some(outcome) = wire.receive(self.now) {
                match outcome {
                    Ok((arrival, record)) => {
                        self.client_ending.hear(&arrival);
                        let content = Bytes::copy_from_slice(arrival.header.content(&record));
                        match arrival.failure {
                            Some(failure) => self.client.fail(failure),
                            None => {
                                self.client.receive(wire.flow.connection, &arrival.header, content)
                            }
                        }
                    }
                    Err(failure) => {
                        self.client.fail(failure.clone());
                        self.client_ending.break_off(failure);
                    }
                }
                self.client.advance();
            }
        }
        self.process.serve(&mut self.client);
    }

    fn work(&mut self) {
        self.bus.now = self.now;
        let Some(worker) = &mut self.worker else {
            return (self.worker_due, self.gpu_due) = (None, None);
        };
        let catch_up = |gpu: &mut SimGpu| loop {
            match gpu.advance(self.now) {
                Some(due) if due <= self.now => {}
                due => return due,
            }
        };
        self.gpu_due = catch_up(&mut self.bus.gpu);
        while self.worker_due.is_some_and(|due| due <= self.now) {
            match worker.step(self.now, &mut self.bus, &mut self.port) {
                Ok(due) => self.worker_due = due,
                Err(_) => return self.worker = None,
            }
            self.gpu_due = catch_up(&mut self.bus.gpu);
        }
    }

    fn send(&mut self) {
        for wire in &mut self.up {
            let connection = wire.flow.connection;
            wire.send(self.now, &mut self.client_ending, |record| {
                self.client.load(connection).write(record)
            });
        }
        for (wire, queue) in self.down.iter_mut().zip(&mut self.port.from_worker) {
            let Flow { connection, capacity, .. } = wire.flow;
            wire.send(self.now, &mut self.server_ending, |record| match queue.pop_front() {
                Some(queued) => {
                    record.copy_from_slice(&queued);
                    Header::read(record, capacity).unwrap()
                }
                None if connection == Connection::COMMANDS
                    && self.worker.is_none()
                    && !self.death_reported =>
                {
                    self.death_reported = true;
                    Header::for_failure(&Failure::WorkerDied("it aborted".into()), record)
                }
                None => Header::default(),
            });
        }
    }
}

impl Port for Queues {
    fn peek(&mut self, connection: Connection) -> Option<&[u8]> {
        self.to_worker[connection.index()].front().map(Vec::as_slice)
    }

    fn pop(&mut self, connection: Connection) {
        self.to_worker[connection.index()].pop_front();
    }

    fn has_backlog(&self, connection: Connection) -> bool {
        !self.from_worker[connection.index()].is_empty()
    }

    fn push(&mut self, connection: Connection, write: &mut dyn FnMut(&mut [u8])) -> bool {
        let ((_, flow), queue) =
            (&self.flows[connection.index()], &mut self.from_worker[connection.index()]);
        let has_room = queue.len() < port_records(flow);
        if has_room {
            let mut record = vec![0x5a; flow.record_bytes()];
            write(&mut record);
            queue.push_back(record);
        }
        has_room
    }
}
