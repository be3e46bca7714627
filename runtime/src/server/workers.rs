//! A session's workers, one for each GPU: starting them, joining each to the others, and replacing
//! them all when the client asks.

use std::io;
use std::process::Command;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use evenbeat_attest::GpuEvidence;
use evenbeat_core::device::{DeviceInfo, Direction, GpuId, Key};
use evenbeat_core::failure::Failure;
use evenbeat_core::keys::{FlowSecrets, GpuSecrets, RestartSecrets};
use evenbeat_core::params::{Connection, PeerChannel, SessionParams};
use evenbeat_core::restart::{Generation, GenerationBarrier};
use evenbeat_core::store::Summary;
use evenbeat_core::worker::CallTimes;
use evenbeat_ipc::{Consumer, Producer};

use super::ends::{Channels, GenerationRing, Notices, RingEvent, ServerSink, ServerSource};
use super::error::WorkerError;
use super::process::{DeathNotice, Rings, WorkerProcess, ring_for};
use crate::agreement::Share;
use crate::cipher::HostCipher;
use crate::clock::Clock;
use crate::link::PathEnd;
use crate::random;
use crate::store::SharedWorkspace;
use crate::worker::{KeepOrders, Orders};

/// Dropping it ends its workers, and returns once they have gone.
pub(super) struct WorkerSet<'a> {
    /// Gives the command for the worker of this server's first GPU, its second, and so on.
    command: &'a (dyn Fn(usize) -> Command + Sync),
    params: &'a SessionParams,
    first: GpuId,
    provisions: Provisions<'a>,
    processes: Vec<WorkerProcess>,
    /// Their public keys.
    shares: Vec<Share>,
    /// What the client is told. Later workers must have the same.
    pub(super) gpus: Vec<DeviceInfo>,
    /// What each has found in its store.
    pub(super) kept: Vec<Option<Summary>>,
    /// What the first workers measured, if their copies block. Later ones keep the same tick.
    call_times: Option<CallTimes>,
    /// For each connection, the secrets of later workers, up and down.
    restart_secrets: Vec<[RestartSecrets; 2]>,
}

/// What the handshake has gathered for the workers.
pub(super) struct Provisions<'a> {
    pub(super) client: Share,
    pub(super) workspace: &'a SharedWorkspace,
    /// The store that each of the first workers is to open. Its keys may be used only once.
    pub(super) to_keep: Vec<Option<KeepOrders>>,
    /// What the client was shown of each GPU, if it asked.
    pub(super) attested: Vec<GpuEvidence>,
}

/// How the set hears from the ends of the connections, and gives each its new ring.
pub(super) struct RingExchange {
    events: Receiver<RingEvent>,
    new_rings: Vec<(ToSink, ToSource)>,
}

type PathEnds = (Channels<ServerSource>, Channels<ServerSink>);
type ToSink = Sender<GenerationRing<Producer>>;
type ToSource = Sender<(GenerationRing<Consumer>, Notices)>;
type Started = Vec<(WorkerProcess, Share)>;

impl<'a> WorkerSet<'a> {
    /// Returns once all have opened their GPUs, with the rings of each connection in turn.
    pub(super) fn start(
        (command, started): (&'a (dyn Fn(usize) -> Command + Sync), Started),
        params: &'a SessionParams,
        first: GpuId,
        secret: Box<Key>,
        provisions: Provisions<'a>,
    ) -> Result<(Self, Rings), WorkerError> {
        let mut secrets = Vec::new();
        let mut restart_secrets = Vec::new();
        for gpu in first.0..first.0 + params.gpus {
            for connection in params.connections() {
                let derive = |way| FlowSecrets::derive::<HostCipher>(&secret, gpu, connection, way);
                let [up, down] = [Direction::Up, Direction::Down].map(derive);
                secrets.push(GpuSecrets { up: up.gpu, down: down.gpu });
                restart_secrets.push([up.restarts, down.restarts]);
            }
        }
        let mut workers = Self {
            command,
            params,
            first,
            provisions,
            processes: Vec::new(),
            shares: Vec::new(),
            gpus: Vec::new(),
            kept: Vec::new(),
            call_times: None,
            restart_secrets,
        };
        let (gpus, rings) = workers.open(started, secrets)?;
        workers.gpus = gpus;
        Ok((workers, rings))
    }

    /// Their tick, if they need a longer one than the schedule's.
    pub(super) fn longer_tick(&self) -> Option<Duration> {
        let tick = self.call_times?.stretch(self.params).schedule.commands.interval;
        (tick > self.params.schedule.commands.interval).then_some(tick)
    }

    /// Starts the workers' schedules, and makes the ends of each path.
    pub(super) fn begin(
        &self,
        clock: Clock,
        rings: Rings,
        paths: &[PathEnd],
    ) -> (Vec<PathEnds>, RingExchange) {
        self.processes.iter().for_each(|worker| worker.start_clock(clock, self.call_times));
        let (report, events) = channel();
        let mut exchange = RingExchange { events, new_rings: Vec::new() };
        let mut ends = Vec::new();
        let connections = self.processes.iter().flat_map(|worker| {
            self.params.connections().map(move |connection| (worker, connection))
        });
        for (index, ((worker, connection), (up, down))) in connections.zip(rings).enumerate() {
            let flow = |direction| self.params.flow(connection, direction);
            let (to_sink, for_sink) = channel();
            let (to_source, for_source) = channel();
            exchange.new_rings.push((to_sink, to_source));
            ends.push(Some((
                ServerSource::new(
                    flow(Direction::Down),
                    down,
                    worker.death(),
                    for_source,
                    report.clone(),
                ),
                ServerSink::new(flow(Direction::Up), index, up, for_sink, report.clone()),
            )));
        }
        let per_gpu = self.params.connections().count();
        let of_path = |end: &PathEnd| {
            let (sources, sinks) = (end.path().channels.iter())
                .filter_map(|(gpu, flow)| {
                    ends[usize::from(*gpu) * per_gpu + flow.connection.wire_index()].take()
                })
                .unzip();
            (Channels(sources), Channels(sinks))
        };
        (paths.iter().map(of_path).collect(), exchange)
    }

    /// Replaces the workers whenever the client asks, until the ends of the connections are dropped. It logs
    /// no restart, since that depends on the program. It then has the workers write their stores.
    pub(super) fn supervise(
        mut self,
        clock: Clock,
        RingExchange { events, new_rings }: RingExchange,
    ) {
        let mut barrier = GenerationBarrier::new(new_rings.len());
        for event in events {
            let (index, generation) = match event {
                RingEvent::Named(index, generation) => (index, generation),
                RingEvent::Spent(ring) => {
                    drop(ring);
                    continue;
                }
            };
            let Some(generation) = barrier.on_named(index, generation) else { continue };
            let (rings, refusal) = match self.replace(generation, clock) {
                Ok(rings) => (rings, None),
                Err(why) => {
                    self.stop();
                    let why = format!("the server could not start another: {why}");
                    (Vec::new(), Some(DeathNotice::NotStarted(Failure::WorkerDied(why))))
                }
            };
            // The client sends content once every source has its ring, so the sinks go first.
            let (mut ups, mut downs): (Vec<_>, Vec<_>) = rings.into_iter().rev().unzip();
            for (sink, _) in &new_rings {
                let _ = sink.send(GenerationRing { generation, ring: ups.pop() });
            }
            for (index, (_, source)) in new_rings.iter().enumerate() {
                let worker = index / self.params.connections().count();
                let death = refusal.clone().unwrap_or_else(|| self.processes[worker].death());
                let notices = (self.shares.get(worker).copied(), death);
                let _ = source.send((GenerationRing { generation, ring: downs.pop() }, notices));
            }
        }
        drop(new_rings);
        self.processes.iter().for_each(WorkerProcess::start_saving);
        for error in self.processes.iter().filter_map(WorkerProcess::await_saving) {
            tracing::warn!("this session's uploads were not stored: {error}");
        }
    }

    fn replace(&mut self, generation: Generation, clock: Clock) -> Result<Rings, WorkerError> {
        self.stop();
        let next = |[up, down]: &mut [RestartSecrets; 2]| {
            let up = up.advance::<HostCipher>(generation)?;
            Some(GpuSecrets { up, down: down.advance::<HostCipher>(generation)? })
        };
        let secrets = self.restart_secrets.iter_mut().map(next).collect::<Option<_>>();
        let secrets = secrets.ok_or(WorkerError::KeysUsed)?;
        let started = WorkerProcess::start_all((0..self.params.gpus.into()).map(self.command))?;
        let (gpus, rings) = self.open(started, secrets)?;
        if gpus != self.gpus {
            return Err(WorkerError::GpuChanged);
        }
        self.processes.iter().for_each(|worker| worker.start_clock(clock, self.call_times));
        Ok(rings)
    }

    /// Returns once the workers have gone. They clear their GPUs side by side.
    fn stop(&mut self) {
        self.processes.iter().for_each(WorkerProcess::stop);
        self.processes.clear();
        self.shares.clear();
    }

    /// Gives new workers the secrets of each connection, and waits for them to open their GPUs.
    fn open(
        &mut self,
        started: Started,
        secrets: Vec<GpuSecrets>,
    ) -> Result<(Vec<DeviceInfo>, Rings), WorkerError> {
        let processes;
        (processes, self.shares) = started.into_iter().unzip();
        let workers = self.instruct_all(processes, secrets).map_err(WorkerError::Spawn)?;
        let (gpus, times);
        (gpus, self.kept, times) = workers
            .iter()
            .map(|(worker, rings)| worker.await_gpu(rings))
            .collect::<Result<(Vec<_>, Vec<_>, Vec<_>), _>>()?;
        self.call_times =
            self.call_times.or(times.into_iter().flatten().reduce(CallTimes::slowest));
        let (processes, rings): (_, Vec<_>) = workers.into_iter().unzip();
        self.processes = processes;
        Ok((gpus, rings.into_iter().flatten().collect()))
    }

    fn instruct_all(
        &mut self,
        processes: Vec<WorkerProcess>,
        secrets: Vec<GpuSecrets>,
    ) -> io::Result<Vec<(WorkerProcess, Rings)>> {
        let params = self.params;
        let count = usize::from(params.gpus);
        let behind = |gpu: usize, peer_channel: PeerChannel| {
            (gpu + count - usize::from(peer_channel.0)) % count
        };
        // For each GPU, the secret of each peer channel that starts there.
        let draw = |_| params.peer_channels().map(|_| Box::new(Key(random()))).collect();
        let peer_channel_secrets: Vec<Vec<_>> = (0..count).map(draw).collect();
        let mut workers = Vec::new();
        let Provisions { client, workspace, to_keep, attested } = &mut self.provisions;
        let of_each = processes.into_iter().zip(secrets.chunks(secrets.len() / count));
        for (gpu, (mut worker, of_connections)) in of_each.enumerate() {
            let of_peer_channel = |peer_channel: PeerChannel| {
                let from = |gpu: usize| peer_channel_secrets[gpu][peer_channel.index()].clone();
                let source = behind(gpu, peer_channel);
                let destination = (gpu + usize::from(peer_channel.0)) % count;
                let partners = [source, destination].map(|it| self.shares[it]);
                (GpuSecrets { up: from(source), down: from(gpu) }, partners)
            };
            let orders = Orders {
                params: params.clone(),
                gpu: GpuId(self.first.0 + gpu as u8),
                arena_bytes: self.gpus.get(gpu).map(|info| info.arena.len),
                secrets: of_connections
                    .iter()
                    .map(|secrets| (secrets.clone(), [*client; 2]))
                    .chain(params.peer_channels().map(of_peer_channel))
                    .collect(),
                client: *client,
                keep: to_keep.get_mut(gpu).and_then(Option::take),
                attested: attested.get(gpu).cloned(),
            };
            let rings = worker.instruct(&orders, workspace)?;
            workers.push((worker, rings));
        }
        // Each ring between GPUs is one worker's way down, and another's way up.
        for connection in params.peer_connections() {
            let (Connection::PeerData(peer_channel) | Connection::PeerProgress(peer_channel)) =
                connection
            else {
                continue;
            };
            let flow = params.flow(connection, Direction::Down);
            let rings = workers.iter().map(|_| ring_for(&flow)).collect::<io::Result<Vec<_>>>()?;
            for (gpu, (worker, _)) in workers.iter().enumerate() {
                worker.give(&rings[behind(gpu, peer_channel)], &rings[gpu])?;
            }
        }
        Ok(workers)
    }
}

impl Drop for WorkerSet<'_> {
    fn drop(&mut self) {
        self.stop();
    }
}
