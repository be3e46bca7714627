//! A session's workers, one for each GPU: starting them, joining each to the others, and replacing
//! them all when the client asks.

use std::io;
use std::process::Command;
use std::sync::mpsc::{Receiver, Sender, channel};

use evenbeat_core::device::{DeviceInfo, Direction, GpuId, Key};
use evenbeat_core::failure::Failure;
use evenbeat_core::keys::{GpuSecrets, RestartSecrets};
use evenbeat_core::params::{Connection, PeerChannel, SessionParams};
use evenbeat_core::restart::{Generation, GenerationBarrier};
use evenbeat_ipc::{Consumer, Producer};

use super::child::{Child, Death, Rings, cannot_start, ring_for};
use super::ends::{Event, ServerSink, ServerSource, Shift};
use crate::cipher::HostCipher;
use crate::clock::Clock;
use crate::handshake::Wire;
use crate::random;
use crate::worker::Orders;

/// Dropping it ends its workers, and returns once they have gone.
pub(super) struct Crew<'a> {
    /// Gives the command for the worker of this server's first GPU, its second, and so on.
    command: &'a (dyn Fn(usize) -> Command + Sync),
    params: &'a SessionParams,
    first: GpuId,
    children: Vec<Child>,
    /// What the client is told. Later workers must have the same.
    pub(super) gpus: Vec<DeviceInfo>,
    /// For each wire, the secrets of later workers, up and down.
    successions: Vec<[RestartSecrets; 2]>,
}

/// How a crew hears from the ends of the wires, and gives each its new ring.
pub(super) struct Handover {
    events: Receiver<Event>,
    shifts: Vec<(ToSink, ToSource)>,
}

type ToSink = Sender<Shift<Producer>>;
type ToSource = Sender<(Shift<Consumer>, Death)>;

impl<'a> Crew<'a> {
    /// Returns once all have opened their GPUs, with the rings of each wire in turn.
    pub(super) fn start(
        command: &'a (dyn Fn(usize) -> Command + Sync),
        params: &'a SessionParams,
        wires: &[Wire],
    ) -> Result<(Self, Rings), String> {
        let later = |wire: &Wire| [wire.up.restarts.clone(), wire.down.restarts.clone()];
        let mut crew = Self {
            command,
            params,
            first: wires[0].gpu,
            children: Vec::new(),
            gpus: Vec::new(),
            successions: wires.iter().map(later).collect(),
        };
        let secrets =
            |wire: &Wire| GpuSecrets { up: wire.up.gpu.clone(), down: wire.down.gpu.clone() };
        let rings;
        (crew.gpus, rings) = crew.open(wires.iter().map(secrets).collect())?;
        Ok((crew, rings))
    }

    /// Starts the workers' schedules, and makes the ends of each wire.
    pub(super) fn begin(
        &self,
        clock: Clock,
        rings: Rings,
    ) -> (Vec<(ServerSource, ServerSink)>, Handover) {
        self.children.iter().for_each(|child| child.start_clock(clock));
        let (report, events) = channel();
        let mut handover = Handover { events, shifts: Vec::new() };
        let mut ends = Vec::new();
        let connections = self
            .children
            .iter()
            .flat_map(|child| self.params.connections().map(move |connection| (child, connection)));
        for (wire, ((child, connection), (up, down))) in connections.zip(rings).enumerate() {
            let flow = |direction| self.params.flow(connection, direction);
            let (to_sink, for_sink) = channel();
            let (to_source, for_source) = channel();
            handover.shifts.push((to_sink, to_source));
            ends.push((
                ServerSource::new(
                    flow(Direction::Down),
                    down,
                    child.death(),
                    for_source,
                    report.clone(),
                ),
                ServerSink::new(flow(Direction::Up), wire, up, for_sink, report.clone()),
            ));
        }
        (ends, handover)
    }

    /// Replaces the workers whenever the client asks, until the ends of the wires are dropped. It logs
    /// nothing, since a restart depends on the program.
    pub(super) fn tend(mut self, clock: Clock, Handover { events, shifts }: Handover) {
        let mut roll = GenerationBarrier::new(shifts.len());
        for event in events {
            let (wire, generation) = match event {
                Event::Named(wire, generation) => (wire, generation),
                Event::Spent(ring) => {
                    drop(ring);
                    continue;
                }
            };
            let Some(generation) = roll.hear(wire, generation) else { continue };
            let (rings, refusal) = match self.replace(generation, clock) {
                Ok(rings) => (rings, None),
                Err(why) => {
                    self.dismiss();
                    let why = format!("the server could not start another: {why}");
                    (Vec::new(), Some(Death::Refused(Failure::WorkerDied(why))))
                }
            };
            // The client sends content once every source has its ring, so the sinks go first.
            let (mut ups, mut downs): (Vec<_>, Vec<_>) = rings.into_iter().rev().unzip();
            for (sink, _) in &shifts {
                let _ = sink.send(Shift { generation, ring: ups.pop() });
            }
            for (wire, (_, source)) in shifts.iter().enumerate() {
                let child = wire / self.params.connections().count();
                let death = refusal.clone().unwrap_or_else(|| self.children[child].death());
                let _ = source.send((Shift { generation, ring: downs.pop() }, death));
            }
        }
    }

    fn replace(&mut self, generation: Generation, clock: Clock) -> Result<Rings, String> {
        self.dismiss();
        let next = |[up, down]: &mut [RestartSecrets; 2]| {
            let up = up.advance::<HostCipher>(generation)?;
            Some(GpuSecrets { up, down: down.advance::<HostCipher>(generation)? })
        };
        let secrets = self.successions.iter_mut().map(next).collect::<Option<_>>();
        let (gpus, rings) = self.open(secrets.ok_or("its keys have been used")?)?;
        if gpus != self.gpus {
            return Err("its GPU has another arena or other properties than before".into());
        }
        self.children.iter().for_each(|child| child.start_clock(clock));
        Ok(rings)
    }

    /// Returns once the workers have gone. They clear their GPUs side by side.
    fn dismiss(&mut self) {
        self.children.iter().for_each(Child::dismiss);
        self.children.clear();
    }

    /// Starts the workers with the secrets of each wire, and waits for them to open their GPUs.
    fn open(&mut self, secrets: Vec<GpuSecrets>) -> Result<(Vec<DeviceInfo>, Rings), String> {
        let crew = self.hire(secrets).map_err(cannot_start)?;
        let gpus =
            crew.iter().map(|(child, rings)| child.await_gpu(rings)).collect::<Result<_, _>>()?;
        let rings: Vec<_>;
        (self.children, rings) = crew.into_iter().unzip();
        Ok((gpus, rings.into_iter().flatten().collect()))
    }

    fn hire(&self, secrets: Vec<GpuSecrets>) -> io::Result<Vec<(Child, Rings)>> {
        let params = self.params;
        let count = usize::from(params.gpus);
        let behind = |gpu: usize, peer_channel: PeerChannel| {
            (gpu + count - usize::from(peer_channel.0)) % count
        };
        // For each GPU, the secret of each peer channel that starts there.
        let draw = |_| params.peer_channels().map(|_| Box::new(Key(random()))).collect();
        let peer_channel_secrets: Vec<Vec<_>> = (0..count).map(draw).collect();
        let mut crew = Vec::new();
        for (gpu, of_wires) in secrets.chunks(secrets.len() / count).enumerate() {
            let of_peer_channel = |peer_channel: PeerChannel| {
                let [up, down] = [behind(gpu, peer_channel), gpu]
                    .map(|from| peer_channel_secrets[from][peer_channel.index()].clone());
                GpuSecrets { up, down }
            };
            let orders = Orders {
                params: params.clone(),
                gpu: GpuId(self.first.0 + gpu as u8),
                arena_bytes: self.gpus.get(gpu).map(|info| info.arena.len),
                secrets: of_wires
                    .iter()
                    .cloned()
                    .chain(params.peer_channels().map(of_peer_channel))
                    .collect(),
            };
            crew.push(Child::start((self.command)(gpu), &orders)?);
        }
        for (kind, peer_channel) in [Connection::PeerData, Connection::PeerProgress]
            .into_iter()
            .flat_map(|kind| params.peer_channels().map(move |peer_channel| (kind, peer_channel)))
        {
            let flow = params.flow(kind(peer_channel), Direction::Down);
            let rings = crew.iter().map(|_| ring_for(&flow)).collect::<io::Result<Vec<_>>>()?;
            for (gpu, (child, _)) in crew.iter().enumerate() {
                child.give(&rings[behind(gpu, peer_channel)], &rings[gpu])?;
            }
        }
        Ok(crew)
    }
}

impl Drop for Crew<'_> {
    fn drop(&mut self) {
        self.dismiss();
    }
}
