//! One GPU's share of a session: its wires, its worker and its bus.

use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use evenbeat_backend_sim::{SimConfig, SimGpu};
use evenbeat_core::client::{Client, RecordContent};
use evenbeat_core::device::{Device, Direction, GpuId, Key, Setup};
use evenbeat_core::failure::Failure;
use evenbeat_core::keys::{Cipher, FlowSecrets, GpuSecrets, RestartSecrets};
use evenbeat_core::params::{Connection, Flow, PeerChannel, SessionParams};
use evenbeat_core::record::Header;
use evenbeat_core::restart::Generation;
use evenbeat_core::worker::{self, Worker, enters_ring, ring_records};

use crate::bus::Bus;
use crate::cpu::Cpu;
use crate::link::SimLink;
use crate::monitor::{self, Monitor};
use crate::nonces::Watched;
use crate::rings::SimRings;
use crate::wire::Wire;

const DELAY: Duration = Duration::from_micros(170);
/// How long a server takes to replace its workers.
const RESTART_TIME: Duration = Duration::from_millis(15);
/// One secret for all connections, so that only the labels keep their keys apart.
const SECRET: Key = Key([7; 32]);

pub struct SimNode {
    pub gpu: GpuId,
    pub up: Vec<Wire>,
    pub down: Vec<Wire>,
    pub bus: Bus,
    pub worker: Option<Worker<Watched>>,
    pub rings: SimRings,
    pub cpu: Rc<Cpu>,
    /// The GPU does nothing in this time.
    pub gpu_stall: Range<Duration>,
    /// Nor does the worker in this one.
    pub worker_stall: Range<Duration>,
    /// In a mode without padding, the least time from one step of the worker to the next.
    pub(crate) nap: Duration,
    pub(crate) worker_due: Option<Duration>,
    pub(crate) gpu_due: Option<Duration>,
    /// How a new worker fails to start, if it does.
    pub refuses_restarts: Option<Failure>,
    /// That of the worker, and whether the client has named a later one.
    pub generation: Generation,
    is_dismissed: bool,
    /// What the server says once it finds the worker dead.
    death: Option<Failure>,
    restart_secrets: Vec<[RestartSecrets; 2]>,
    config: SimConfig,
}

impl SimNode {
    pub(crate) fn new(params: &SessionParams, gpu: GpuId, config: &SimConfig) -> Self {
        let mut up = Vec::new();
        let mut down = Vec::new();
        let mut secrets = Vec::new();
        let mut restart_secrets = Vec::new();
        for connection in params.connections() {
            let [to_gpu, from_gpu] = [(Direction::Up, &mut up), (Direction::Down, &mut down)].map(
                |(direction, wires)| {
                    let secrets =
                        FlowSecrets::derive::<Watched>(&SECRET, gpu.0, connection, direction);
                    wires.push(Wire::new(params.flow(connection, direction), &secrets, DELAY));
                    secrets
                },
            );
            secrets.push(GpuSecrets { up: to_gpu.gpu, down: from_gpu.gpu });
            restart_secrets.push([to_gpu.restarts, from_gpu.restarts]);
        }
        secrets.extend(peer_channel_secrets(params, gpu, Generation::default()));
        let cpu = Rc::<Cpu>::default();
        let mut bus = Bus::new(Rc::clone(&cpu), open(params, gpu, config), &worker::setup(params));
        let mut rings = SimRings::new(params, Rc::clone(&cpu));
        Self {
            worker: Some(Worker::new(params, &secrets, &mut bus, &mut rings).unwrap()),
            rings,
            cpu,
            gpu_stall: Range::default(),
            worker_stall: Range::default(),
            nap: Duration::ZERO,
            worker_due: Some(Duration::ZERO),
            gpu_due: None,
            refuses_restarts: None,
            generation: Generation::default(),
            is_dismissed: false,
            death: Some(aborted()),
            restart_secrets,
            config: config.clone(),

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

    /// Replaces the worker, its GPU's context and its rings.
    pub(crate) fn restart(
        &mut self,
        params: &SessionParams,
        generation: Generation,
        now: Duration,
    ) {
        let next = |both: &mut [RestartSecrets; 2]| {
            let [up, down] = both.each_mut().map(|it| it.advance::<Watched>(generation).unwrap());
            GpuSecrets { up, down }
        };
        let peer_channels = peer_channel_secrets(params, self.gpu, generation);
        let secrets: Vec<_> =
            self.restart_secrets.iter_mut().map(next).chain(peer_channels).collect();
        self.rings = SimRings::new(params, Rc::clone(&self.cpu));
        self.cpu.wait_until(now);
        self.bus.replace_gpu(open(params, self.gpu, &self.config), &worker::setup(params));
        let was_watched = self.bus.monitor.take().is_some();
        self.worker = Some(Worker::new(params, &secrets, &mut self.bus, &mut self.rings).unwrap());
        self.bus.monitor = was_watched.then(|| Monitor::new(params));
        self.bus.monitor.iter_mut().for_each(|monitor| monitor.restarted = Some(now));
        self.worker.take_if(|_| self.refuses_restarts.is_some());
        self.death = self.refuses_restarts.clone().or(Some(aborted()));
        self.worker_due = Some(now);
        self.generation = generation;
        self.is_dismissed = false;
    }

    pub(crate) fn receive(
        &mut self,
        params: &SessionParams,
        now: Duration,
        client: &mut Client,
        link: &mut SimLink,
    ) {
        let first_flow = usize::from(self.gpu.0 % params.gpus) * self.up.len();
        for (index, wire) in self.up.iter_mut().enumerate() {
            while let Some(outcome) = wire.receive(now) {
                let queue = &mut self.rings.to_worker[wire.flow.connection];
                match outcome {
                    Ok((arrival, record)) => {
                        link.server.state.on_record(&arrival);
                        let generation = arrival.header.generation;
                        self.is_dismissed |= generation > self.generation && index == 0;
                        if arrival.header.is_cover()
                            && let Some(next) =
                                link.barrier.on_named(first_flow + index, generation)
                        {
                            link.restarts = Some((now + RESTART_TIME, next));
                        }
                        if self.worker.is_some()
                            && generation == self.generation
                            && enters_ring(&wire.flow, &arrival.header, !queue.is_empty())
                        {
                            queue.push_back(record);
                            assert!(
                                queue.len() < ring_records(&wire.flow),
                                "the worker's ring overflows"
                            );
                            self.worker_due = self.worker_due.or((index == 0).then_some(now));
                        }
                    }
                    Err(fault) => link.server.on_fault(fault),
                }
            }
        }
        for wire in &mut self.down {
            while let Some(outcome) = wire.receive(now) {
                match outcome {
                    Ok((arrival, record)) => {
                        link.client.state.on_record(&arrival);
                        let content = arrival.header.content(&record).to_vec().into();
                        match arrival.failure {
                            Some(failure) if arrival.header.last => {
                                link.client.breaks.push(failure)
                            }
                            Some(failure) => {
                                client.worker_failed(arrival.header.generation, failure)
                            }
                            None => client.receive(
                                self.gpu,
                                wire.flow.connection,
                                &arrival.header,
                                content,
                            ),
                        }
                    }
                    Err(fault) => link.client.on_fault(fault),
                }
                client.advance();
                client.poll(now);
            }
        }
    }

    /// Lets the copy threads, the GPU and the worker do all that is due.
    pub(crate) fn work(&mut self, now: Duration) {
        self.worker.take_if(|_| self.is_dismissed);
        self.rings.run_copy_threads(now);
        let Some(worker) = &mut self.worker else {
            self.worker_due = None;
            self.gpu_due = None;
            return;
        };
        let cpu = &*self.cpu;
        let catch_up = |gpu: &mut SimGpu| loop {
            if self.gpu_stall.contains(&cpu.now()) {
                return Some(self.gpu_stall.end);
            }
            match gpu.advance(cpu.now()) {
                Some(due) if due <= cpu.now() => {}
                due => return due,
            }
        };
        cpu.wait_until(now);
        self.gpu_due = catch_up(&mut self.bus.gpu);
        if self.worker_stall.contains(&now) {
            self.worker_due = self.worker_due.map(|due| due.max(self.worker_stall.end));
        }
        while self.worker_due.is_some_and(|due| due <= now) {
            cpu.wake(now);
            let spin_until = |time| cpu.wait_until(time);
            if worker.poll(now, &spin_until, &mut self.bus, &mut self.rings).is_err() {
                self.worker = None;
                return;
            }
            let due = cpu.next_poll(worker.due(), |now| worker.pause(now, None));
            self.worker_due = due.map(|due| due.max(now + self.nap));
            self.gpu_due = catch_up(&mut self.bus.gpu);
        }
    }

    pub(crate) fn send(&mut self, now: Duration, client: &mut Client, link: &mut SimLink) {
        for (up, down) in self.up.iter_mut().zip(&mut self.down) {
            let Flow { connection, capacity, .. } = down.flow;
            while let Some(outcome) = up.send(
                now,
                &mut link.client.state,
                down.feedback(),
                client.has_content(self.gpu, connection),
                |record| {
                    let mut load = RecordContent::default();
                    client.take_content(self.gpu, connection, &mut load);
                    load.write(record)
                },
            ) {
                outcome.unwrap_or_else(|fault| link.client.on_fault(fault));
            }
            let queue = &mut self.rings.from_worker[connection];
            let is_dead = connection == Connection::Commands && self.worker.is_none();
            while let Some(outcome) = down.send(
                now,
                &mut link.server.state,
                up.feedback(),
                !queue.is_empty() || is_dead && self.death.is_some(),
                |record| {
                    let header = match queue.pop_front() {
                        Some(queued) => {
                            record.copy_from_slice(&queued);
                            Header::read(record, capacity).unwrap()
                        }
                        None => match self.death.take_if(|_| is_dead) {
                            Some(death) => Header::for_failure(&death, record),
                            None => Header::default(),
                        },
                    };
                    Header { generation: self.generation, ..header }
                },
            ) {
                outcome.unwrap_or_else(|fault| link.server.on_fault(fault));
            }
        }
    }
}

fn aborted() -> Failure {
    Failure::WorkerDied("it aborted".into())
}

fn open(params: &SessionParams, gpu: GpuId, config: &SimConfig) -> SimGpu {
    let mut setup = Setup { gpu, arena_bytes: Some(64 << 20), ..worker::setup(params) };
    setup.fences += monitor::FENCES;
    SimGpu::open(config, &setup).unwrap()
}

/// A server draws these at random for each generation.
fn peer_channel_secrets(
    params: &SessionParams,
    gpu: GpuId,
    generation: Generation,
) -> impl Iterator<Item = GpuSecrets> {
    let [low, high] = generation.0.to_le_bytes();
    params.peer_channels().map(move |peer_channel| {
        let [up, down] = [behind(params, gpu, peer_channel), gpu]
            .map(|from| Box::new(Watched::derive(&SECRET, &[from.0, peer_channel.0, low, high])));
        GpuSecrets { up, down }
    })
}

/// The GPU from which a peer channel leads to this one.
pub(crate) fn behind(params: &SessionParams, gpu: GpuId, peer_channel: PeerChannel) -> GpuId {
    let first = gpu.0 / params.gpus * params.gpus;
    GpuId(first + (gpu.0 - first + params.gpus - peer_channel.0) % params.gpus)
}
