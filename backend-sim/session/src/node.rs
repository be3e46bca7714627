//! One GPU's share of a session: the ends of its channels, its worker and its bus.

use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use evenbeat_backend_sim::{SimConfig, SimGpu};
use evenbeat_core::client::{Client, RecordContent};
use evenbeat_core::device::{Device, Direction, GpuId, Key, Setup};
use evenbeat_core::failure::Failure;
use evenbeat_core::keys::{Cipher, FlowSecrets, GpuSecrets, RestartSecrets};
use evenbeat_core::monitor::Readings;
use evenbeat_core::params::{Connection, Flow, PeerChannel, SessionParams};
use evenbeat_core::record::{BodyCipher, Header};
use evenbeat_core::restart::Generation;
use evenbeat_core::store::{Staging, Workspace};
use evenbeat_core::worker::{self, CallTimes, Worker, ring_records};

use crate::bus::Bus;
use crate::cpu::Cpu;
use crate::monitor::{self, Monitor};
use crate::nonces::Watched;
use crate::rings::SimRings;

/// One secret for all connections, so that only the labels keep their keys apart.
const SECRET: Key = Key([7; 32]);

pub struct SimNode {
    pub gpu: GpuId,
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
    /// The client's, up and down, for each connection.
    ciphers: Vec<[BodyCipher<Watched>; 2]>,
    config: SimConfig,
    pub workspace: Workspace,
    /// For a store of uploads, if the first worker may have one.
    pub(crate) staging: Option<Staging>,
    /// What its workers keep to, if its copies block.
    pub call_times: Option<CallTimes>,
}

impl SimNode {
    pub(crate) fn new(
        params: &SessionParams,
        gpu: GpuId,
        config: &SimConfig,
        (workspace, keeps): (Workspace, bool),
    ) -> Self {
        let mut ciphers = Vec::new();
        let mut secrets = Vec::new();
        let mut restart_secrets = Vec::new();
        for connection in params.connections() {
            let ways = [Direction::Up, Direction::Down];
            let both =
                ways.map(|way| FlowSecrets::derive::<Watched>(&SECRET, gpu.0, connection, way));
            ciphers.push(
                ways.map(|way| BodyCipher::new(params.flow(connection, way), &both[way as usize])),
            );
            let [to_gpu, from_gpu] = both;
            secrets.push(GpuSecrets { up: to_gpu.gpu, down: from_gpu.gpu });
            restart_secrets.push([to_gpu.restarts, from_gpu.restarts]);
        }
        secrets.extend(peer_channel_secrets(params, gpu, Generation::default()));
        let cpu = Rc::<Cpu>::default();
        let mut setup = worker::setup(params);
        let staging = keeps.then(|| Staging::add_to(&mut setup));
        let mut bus = Bus::new(Rc::clone(&cpu), open(&setup, gpu, config), &setup);
        let mut rings = SimRings::new(params, Rc::clone(&cpu));
        let call_times = CallTimes::measure(params, &mut bus, &|| cpu.now()).unwrap();
        let worker = Worker::new(params, &secrets, &mut bus, &mut rings).unwrap();
        Self {
            worker: Some(worker.sharing(workspace.clone())),
            workspace,
            staging,
            call_times,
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
            ciphers,
            gpu,
            bus,
        }
    }

    /// Gives a worker that has not been polled the slots for blocking copies, or the usual ones.
    pub fn keep_to(&mut self, params: &SessionParams, times: Option<CallTimes>) {
        self.call_times = times;
        self.worker.iter_mut().for_each(|worker| worker.keep_to(params, times));
    }

    /// Whether the worker waits for a command, as it does in a mode without padding.
    pub fn is_idle(&self) -> bool {
        self.worker_due.is_none()
    }

    /// Gives the worker new readings, as its thread for sensors would.
    pub fn post(&mut self, now: Duration, readings: Readings) {
        self.worker.iter_mut().for_each(|worker| worker.post(readings));
        self.worker_due = self.worker_due.or(Some(now));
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
        let setup = worker::setup(params);
        self.bus.replace_gpu(open(&setup, self.gpu, &self.config), &setup);
        let was_watched = self.bus.monitor.take().is_some();
        let worker = Worker::new(params, &secrets, &mut self.bus, &mut self.rings).unwrap();
        self.worker = Some(worker.sharing(self.workspace.clone()));
        self.keep_to(params, self.call_times);
        self.bus.monitor = was_watched.then(|| Monitor::new(params));
        self.bus.monitor.iter_mut().for_each(|monitor| monitor.restarted = Some(now));
        self.worker.take_if(|_| self.refuses_restarts.is_some());
        self.death = self.refuses_restarts.clone().or(Some(aborted()));
        self.worker_due = Some(now);
        self.generation = generation;
        self.is_dismissed = false;
    }

    pub(crate) fn has_content(&self, flow: &Flow, client: &Client) -> bool {
        match flow.direction {
            Direction::Up => client.has_content(self.gpu, flow.connection),
            Direction::Down => {
                !self.rings.from_worker[flow.connection].is_empty()
                    || self.has_died(flow) && self.death.is_some()
            }
        }
    }

    /// Makes the client's next record up.
    pub(crate) fn take_up(
        &mut self,
        flow: &Flow,
        client: &mut Client,
        record: &mut [u8],
    ) -> Header {
        let mut content = RecordContent::default();
        client.take_content(self.gpu, flow.connection, &mut content);
        let header = content.write(record);
        self.ciphers[flow.connection.wire_index()][0].seal(header, record)
    }

    /// Takes the server's next record down. The GPU's cover goes no further.
    pub(crate) fn take_down(&mut self, flow: &Flow, record: &mut [u8]) -> Header {
        let has_died = self.has_died(flow);
        let mut header = Header::default();
        while header.is_cover()
            && let Some(queued) = self.rings.from_worker[flow.connection].pop_front()
        {
            record.copy_from_slice(&queued);
            header = Header::read(record, flow.capacity).unwrap();
        }
        if let Some(death) = self.death.take_if(|_| has_died && header.is_cover()) {
            header = Header::for_failure(&death, record);
        }
        Header { generation: self.generation, ..header }
    }

    /// The server takes a record up.
    pub(crate) fn put_up(&mut self, flow: &Flow, header: &Header, record: Vec<u8>, now: Duration) {
        let is_commands = flow.connection == Connection::Commands;
        self.is_dismissed |= header.generation > self.generation && is_commands;
        if self.worker.is_some() && header.generation == self.generation && !header.is_cover() {
            let queue = &mut self.rings.to_worker[flow.connection];
            queue.push_back(record);
            assert!(queue.len() < ring_records(flow), "the worker's ring overflows");
            self.worker_due = self.worker_due.or(is_commands.then_some(now));
        }
    }

    /// The client takes a record down.
    pub(crate) fn put_down(
        &mut self,
        flow: &Flow,
        header: &Header,
        mut record: Vec<u8>,
        client: &mut Client,
    ) {
        if let Err(failure) =
            self.ciphers[flow.connection.wire_index()][1].open(header, &mut record)
        {
            return client.fail(failure);
        }
        let content = header.content(&record);
        match header.failure_in(content) {
            Some(failure) => client.worker_failed(header.generation, failure),
            None => client.receive(self.gpu, flow.connection, header, content.to_vec().into()),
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

    fn has_died(&self, flow: &Flow) -> bool {
        flow.connection == Connection::Commands && self.worker.is_none()
    }
}

fn aborted() -> Failure {
    Failure::WorkerDied("it aborted".into())
}

fn open(setup: &Setup, gpu: GpuId, config: &SimConfig) -> SimGpu {
    let mut setup = Setup { gpu, arena_bytes: Some(64 << 20), ..setup.clone() };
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
