//! One GPU's share of a session: its wires, its worker and its bus.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use evenbeat_backend_sim::{SimConfig, SimGpu};
use evenbeat_core::client::{Client, Load};
use evenbeat_core::device::{Device, Direction, GpuId, Key, Setup};
use evenbeat_core::ending::Ending;
use evenbeat_core::failure::Failure;
use evenbeat_core::keys::{Cipher, FlowSecrets, GpuSecrets};
use evenbeat_core::record::Header;
use evenbeat_core::terms::{Connection, Flow, Hop, Terms};
use evenbeat_core::worker::{self, Port, Worker, joins_port, port_connections, port_records};

use crate::bus::Bus;
use crate::monitor;
use crate::nonces::Watched;
use crate::wire::Wire;

const DELAY: Duration = Duration::from_micros(170);
/// One secret for all connections, so that only the labels keep their keys apart.
const SECRET: Key = Key([7; 32]);

pub struct Site {
    pub gpu: GpuId,
    pub up: Vec<Wire>,
    pub down: Vec<Wire>,
    pub bus: Bus,
    pub worker: Option<Worker<Watched>>,
    pub port: Queues,
    /// The GPU does nothing in this time.
    pub gpu_stall: Range<Duration>,
    /// Nor does the worker in this one.
    pub worker_stall: Range<Duration>,
    /// In a mode without padding, the least time from one step of the worker to the next.
    pub(crate) nap: Duration,
    pub(crate) worker_due: Option<Duration>,
    pub(crate) gpu_due: Option<Duration>,
    death_reported: bool,
    resumptions: u8,
}

/// The records between the worker and the wire's process, and then those of its hops.
pub struct Queues {
    /// The flows down.
    flows: Vec<Flow>,
    pub to_worker: Vec<VecDeque<Vec<u8>>>,
    pub from_worker: Vec<VecDeque<Vec<u8>>>,
}

/// What each end of one server's link knows of when the session ends.
pub struct Endings {
    pub client: Ending,
    pub server: Ending,
    /// When the link resumes, if it is cut.
    pub(crate) resumes: Option<Duration>,
}

impl Site {
    pub(crate) fn new(terms: &Terms, gpu: GpuId, config: &SimConfig) -> Self {
        let (mut up, mut down, mut secrets) = (Vec::new(), Vec::new(), Vec::new());
        for connection in terms.connections() {
            let [to_gpu, from_gpu] = [(Direction::Up, &mut up), (Direction::Down, &mut down)].map(
                |(direction, wires)| {
                    let secrets =
                        FlowSecrets::derive::<Watched>(&SECRET, gpu.0, connection, direction);
                    wires.push(Wire::new(terms.flow(connection, direction), &secrets, DELAY));
                    secrets.gpu
                },
            );
            secrets.push(GpuSecrets { up: to_gpu, down: from_gpu });
        }
        for hop in terms.hops() {
            let [up, down] = [behind(terms, gpu, hop), gpu]
                .map(|from| Box::new(Watched::derive(&SECRET, &[from.0, hop.0])));
            secrets.push(GpuSecrets { up, down });
        }
        let mut setup = Setup { gpu, arena_bytes: Some(64 << 20), ..worker::setup(terms) };
        setup.fences += monitor::FENCES;
        let mut bus = Bus::new(SimGpu::open(config, &setup).unwrap());
        let flows: Vec<_> = port_connections(terms)
            .map(|connection| terms.flow(connection, Direction::Down))
            .collect();
        let empty = vec![VecDeque::new(); flows.len()];
        Self {
            worker: Some(Worker::new(terms, &secrets, &mut bus).unwrap()),
            port: Queues { flows, to_worker: empty.clone(), from_worker: empty },
            gpu_stall: Range::default(),
            worker_stall: Range::default(),
            nap: Duration::ZERO,
            worker_due: Some(Duration::ZERO),
            gpu_due: None,
            death_reported: false,
            resumptions: 0,
            gpu,
            up,
            down,
            bus,
        }
    }

    pub fn wires(&self) -> impl Iterator<Item = &Wire> {
        self.up.iter().chain(&self.down)
    }

    pub fn wires_mut(&mut self) -> impl Iterator<Item = &mut Wire> {
        self.up.iter_mut().chain(&mut self.down)
    }

    /// Whether the worker waits for a command, as it does in a mode without padding.
    pub fn is_idle(&self) -> bool {
        self.worker_due.is_none()
    }

    pub(crate) fn resume(&mut self, now: Duration) {
        self.resumptions += 1;
        let (secret, gpu) = (Watched::derive(&SECRET, &[self.resumptions]), self.gpu.0);
        for wire in self.wires_mut() {
            let Flow { connection, direction, .. } = wire.flow;
            wire.resume(&FlowSecrets::derive::<Watched>(&secret, gpu, connection, direction), now);
        }
    }

    pub(crate) fn receive(&mut self, now: Duration, client: &mut Client, endings: &mut Endings) {
        for (index, wire) in self.up.iter_mut().enumerate() {
            while let Some(outcome) = wire.receive(now) {
                let queue = &mut self.port.to_worker[index];
                match outcome {
                    Ok((arrival, record)) => {
                        endings.server.hear(&arrival);
                        if self.worker.is_some()
                            && joins_port(&wire.flow, &arrival.header, !queue.is_empty())
                        {
                            queue.push_back(record);
                            assert!(
                                queue.len() < port_records(&wire.flow),
                                "the worker's port overflows"
                            );
                            self.worker_due = self.worker_due.or((index == 0).then_some(now));
                        }
                    }
                    Err(failure) => endings.server.break_off(failure),
                }
            }
        }
        for wire in &mut self.down {
            while let Some(outcome) = wire.receive(now) {
                match outcome {
                    Ok((arrival, record)) => {
                        endings.client.hear(&arrival);
                        let content = arrival.header.content(&record).to_vec().into();
                        match arrival.failure {
                            Some(failure) => client.fail(failure),
                            None => client.receive(
                                self.gpu,
                                wire.flow.connection,
                                &arrival.header,
                                content,
                            ),
                        }
                    }
                    Err(failure) => {
                        client.fail(failure.clone());
                        endings.client.break_off(failure);
                    }
                }
                client.advance();
            }
        }
    }

    pub(crate) fn work(&mut self, now: Duration) {
        self.bus.now = now;
        let Some(worker) = &mut self.worker else {
            return (self.worker_due, self.gpu_due) = (None, None);
        };
        let catch_up = |gpu: &mut SimGpu| loop {
            if self.gpu_stall.contains(&now) {
                return Some(self.gpu_stall.end);
            }
            match gpu.advance(now) {
                Some(due) if due <= now => {}
                due => return due,
            }
        };
        self.gpu_due = catch_up(&mut self.bus.gpu);
        if self.worker_stall.contains(&now) {
            self.worker_due = self.worker_due.map(|due| due.max(self.worker_stall.end));
        }
        while self.worker_due.is_some_and(|due| due <= now) {
            match worker.step(now, &mut self.bus, &mut self.port) {
                Ok(due) => {
                    self.worker_due = due
                        .map(|due| if self.nap.is_zero() { due } else { due.max(now + self.nap) })
                }
                Err(_) => return self.worker = None,
            }
            self.gpu_due = catch_up(&mut self.bus.gpu);
        }
    }

    pub(crate) fn send(&mut self, now: Duration, client: &mut Client, endings: &mut Endings) {
        for (up, down) in self.up.iter_mut().zip(&mut self.down) {
            up.sender.hear(down.receiver.received(), down.receiver.receipt());
            down.sender.hear(up.receiver.received(), up.receiver.receipt());
        }
        for wire in &mut self.up {
            let connection = wire.flow.connection;
            wire.send(now, &mut endings.client, |record| {
                let mut load = Load::default();
                client.load(self.gpu, connection, &mut load);
                load.write(record)
            });
        }
        for (wire, queue) in self.down.iter_mut().zip(&mut self.port.from_worker) {
            let Flow { connection, capacity, .. } = wire.flow;
            wire.send(now, &mut endings.server, |record| match queue.pop_front() {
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

/// The GPU from which a hop leads to this one.
pub(crate) fn behind(terms: &Terms, gpu: GpuId, hop: Hop) -> GpuId {
    let first = gpu.0 / terms.gpus * terms.gpus;
    GpuId(first + (gpu.0 - first + terms.gpus - hop.0) % terms.gpus)
}

impl Port for Queues {
    fn peek(&mut self, connection: Connection) -> Option<&[u8]> {
        self.to_worker[connection.index()].front().map(Vec::as_slice)
    }

    fn pop(&mut self, connection: Connection) {
        self.to_worker[connection.index()].pop_front();
    }

    fn has_backlog(&mut self, connection: Connection) -> bool {
        !self.from_worker[connection.index()].is_empty()
    }

    fn push(&mut self, connection: Connection, write: &mut dyn FnMut(&mut [u8])) -> bool {
        let (flow, queue) =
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
