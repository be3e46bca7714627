//! Both ends of a session on one clock that jumps from event to event.

use std::ops::Range;
use std::time::Duration;

use evenbeat_backend_sim::SimConfig;
use evenbeat_core::client::Client;
use evenbeat_core::device::{Device, GpuId};
use evenbeat_core::length::Length;
use evenbeat_core::link::{AttemptStage, FirstBreak, program_ended};
use evenbeat_core::params::{Connection, Mode, SessionParams};
use evenbeat_core::rate::Governor;
use evenbeat_core::schedule::{Lane, Schedule};
use evenbeat_core::store::Workspace;
use evenbeat_core::wire::{Route, Transport};
use evenbeat_core::worker::CallTimes;

use crate::bus::Call;
use crate::link::{Dial, SimLink};
use crate::monitor::Monitor;
use crate::node::{SimNode, behind};
use crate::nonces;
use crate::process::Process;
use crate::server::{Ends, Supervisor};
use crate::wire::Wire;

pub const MODES: [Mode; 5] = Mode::ALL;
pub const RECORD: u64 = 2048;
pub const LAUNCHES: u32 = 8;

/// How often a sender that waits for content looks for some, besides after each event.
const IDLE: Duration = Duration::from_micros(500);
/// A wait is a hang once the process has been told nothing for this long, and for this many ticks.
const HANG_TIME: Duration = Duration::from_secs(20);
const HANG_TICKS: u32 = 5000;

pub const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// Small records, short windows and brief epochs, so that every ring wraps and every key rotates.
pub fn params(mode: Mode, connections: u8, length: Length) -> SessionParams {
    let lane =
        |micros, record, window| Lane { interval: Duration::from_micros(micros), record, window };
    let schedule = Schedule {
        commands: lane(1000, 1024, 16),
        up: lane(700, RECORD as u32, 6),
        down: lane(900, RECORD as u32, 6),
        peers: lane(800, RECORD as u32, 6),
        launches: LAUNCHES,
        connections,
        opening: ms(20),
    };
    SessionParams { mode, schedule, length, epoch_bytes: 40 * RECORD, ..SessionParams::default() }
}

/// A client with one process, and its servers.
pub struct SimSession {
    pub now: Duration,
    pub params: SessionParams,
    pub client: Client,
    pub process: Process,
    /// One for each server.
    pub links: Vec<SimLink>,
    /// One for each GPU.
    pub nodes: Vec<SimNode>,
    /// Whether time goes on while a server waits for a client that is done. Otherwise the session is over.
    pub follows_servers: bool,
    pub governor: Governor,
    supervisors: Vec<Supervisor>,
    first_break: FirstBreak,
    idle: Duration,
    /// The clock stops then, though nothing may be due.
    alarm: Duration,
}

impl SimSession {
    pub fn new(params: SessionParams) -> Self {
        Self::with_gpu(params, &SimConfig::default())
    }

    pub fn with_gpu(params: SessionParams, config: &SimConfig) -> Self {
        Self::with_servers(params, 1, config)
    }

    /// With one server, whose packets travel in this way.
    pub fn over(transport: Transport, params: SessionParams) -> Self {
        let route = Route::unlimited(&params, transport);
        Self::with_route(params, 1, &SimConfig::default(), route)
    }

    /// Each server has the parameters' number of GPUs, and each GPU a seed of its own. Packets travel as
    /// they would on a clear network.
    pub fn with_servers(params: SessionParams, servers: usize, config: &SimConfig) -> Self {
        let is_slow = params.ceiling() == params.ceiling().map(|it| Transport::Datagrams.limit(it));
        let transport =
            if params.mode.pads_wire() && is_slow { Transport::Datagrams } else { Transport::Tcp };
        let route = Route::unlimited(&params, transport);
        Self::with_route(params, servers, config, route)
    }

    /// The same, as if every handshake had found this route.
    pub fn with_route(
        params: SessionParams,
        servers: usize,
        config: &SimConfig,
        route: Route,
    ) -> Self {
        Self::build(params, (servers, false), config, route)
    }

    /// With one server, whose GPUs can open [stores](crate::store) of uploads.
    pub(crate) fn with_staging(params: SessionParams, config: &SimConfig) -> Self {
        let route = Route::unlimited(&params, Transport::Tcp);
        Self::build(params, (1, true), config, route)
    }

    fn build(
        params: SessionParams,
        (servers, keeps): (usize, bool),
        config: &SimConfig,
        route: Route,
    ) -> Self {
        params.check().unwrap();
        nonces::forget();
        let workspaces: Vec<_> = (0..servers).map(|_| Workspace::default()).collect();
        let node = |gpu: GpuId| {
            let seed = config.seed.wrapping_add(gpu.0.into());
            let workspace = workspaces[usize::from(gpu.0 / params.gpus)].for_worker();
            SimNode::new(&params, gpu, &SimConfig { seed, ..config.clone() }, (workspace, keeps))
        };
        let mut nodes: Vec<_> = GpuId::all(servers * usize::from(params.gpus)).map(node).collect();
        for nodes in nodes.chunks_mut(params.gpus.into()) {
            let times = nodes.iter().filter_map(|node| node.call_times).reduce(CallTimes::slowest);
            nodes.iter_mut().for_each(|node| node.keep_to(&params, times));
        }
        let mut client =
            Client::new(&params, nodes.iter().map(|node| node.bus.info().clone()).collect());
        Self {
            now: Duration::ZERO,
            process: Process::attach(&mut client),
            links: (0..servers).map(|server| SimLink::new(&params, route, server as u8)).collect(),
            supervisors: (0..servers).map(|_| Supervisor::new(&params)).collect(),
            governor: Governor::new(params.leak_bits, params.length),
            client,
            params,
            nodes,
            follows_servers: false,
            first_break: FirstBreak::default(),
            idle: IDLE,
            alarm: Duration::ZERO,
        }
    }

    /// Puts a monitor on every bus. Call before any time has passed.
    pub fn watch(&mut self) {
        for node in &mut self.nodes {
            node.bus.monitor = Some(Monitor::new(&self.params));
        }
    }

    /// Makes a mode without padding poll less often, so that long waits cost little.
    pub fn poll_every(&mut self, time: Duration) {
        if !self.params.mode.pads_wire() {
            self.idle = time;
            self.nodes.iter_mut().for_each(|node| node.nap = time);
        }
    }

    /// Runs until the condition holds, or the session has ended. Says whether it holds.
    pub fn run_until(&mut self, condition: impl Fn(&Self) -> bool) -> bool {
        let longest = HANG_TIME.max(self.params.schedule.commands.interval * HANG_TICKS);
        let mut heard = self.process.heard;
        let mut deadline = self.now + longest;
        loop {
            self.process.serve(&mut self.client);
            if condition(self) || !self.step() {
                return condition(self);
            }
            if std::mem::replace(&mut heard, self.process.heard) < heard {
                deadline = self.now + longest;
            }
            assert!(self.now < deadline, "the session hangs");
        }
    }

    pub fn run_to(&mut self, time: Duration) {
        self.alarm = time;
        self.run_until(|sim| sim.now >= time);
    }

    /// Tells the client that its session is not needed any more.
    pub fn end_program(&mut self) {
        let mut links: Vec<_> = self.links.iter_mut().map(|link| &mut link.client.state).collect();
        program_ended(&mut links, self.now);
    }

    /// Ends the program, and runs the session to its end.
    pub fn finish(&mut self) {
        self.end_program();
        self.run_until(|_| false);
    }

    /// Runs to the start of a time in which a server's link carries nothing, and no new connection gets
    /// through. Neither end is told until that time is over, when both find their connections closed.
    pub fn cut(&mut self, server: usize, time: Range<Duration>) {
        self.run_to(time.start);
        self.links[server].planned_cuts.push(time);
    }

    /// From now on a server's present connections carry nothing, and neither end is told. New ones fare
    /// as `dial` says.
    pub fn sever(&mut self, server: usize, dial: Dial) {
        self.links[server].wires_mut().for_each(Wire::sever);
        self.links[server].dial = dial;
    }

    /// The same, but both ends find at once that their connections have closed.
    pub fn reset(&mut self, server: usize, dial: Dial) {
        self.links[server].wires_mut().for_each(Wire::reset);
        self.links[server].dial = dial;
    }

    /// Server by server, those up and then those down.
    pub fn wires(&self) -> impl Iterator<Item = &Wire> {
        self.links.iter().flat_map(SimLink::wires)
    }

    pub fn wires_mut(&mut self) -> impl Iterator<Item = &mut Wire> {
        self.links.iter_mut().flat_map(SimLink::wires_mut)
    }

    /// The time and size of every packet, wire by wire.
    pub fn wire_trace(&self) -> Vec<Vec<(Duration, usize)>> {
        self.wires().map(Wire::trace).collect()
    }

    /// Every call once the opening phase is over, GPU by GPU.
    pub fn bus_trace(&self) -> Vec<(Duration, Call)> {
        self.nodes
            .iter()
            .flat_map(|node| &node.bus.calls)
            .copied()
            .filter(|(time, _)| *time >= self.params.schedule.opening)
            .collect()
    }

    /// Does all that is due, and moves the clock on. Says whether anything is left to happen.
    fn step(&mut self) -> bool {
        for server in 0..self.links.len() {
            self.cut_or_heal(server);
            self.restart(server);
        }
        let now = self.now;
        self.with_links(|link, ends, _| link.receive(now, ends));
        self.advance_links();
        self.process.serve(&mut self.client);
        (0..self.nodes.len()).for_each(|gpu| self.work(GpuId(gpu as u8)));
        self.with_links(|link, ends, governor| link.send(now, ends, governor));
        self.advance_links();

        let idle = self.idle;
        let followed = self.follows_servers;
        let mut next = None;
        self.with_links(|link, ends, _| {
            next = next.into_iter().chain(link.next_event(now, idle, followed, ends)).min();
        });
        let Some(on_wire) = next else {
            self.process.serve(&mut self.client);
            return false;
        };
        let padded = self.params.mode.pads_wire();
        self.now = self
            .nodes
            .iter()
            // A GPU catches up whenever its worker looks, and a padded worker looks on every tick. So the
            // GPU's own events stop the clock only without padding, and not if polls were made rare.
            .flat_map(|node| {
                [node.worker_due, node.gpu_due.filter(|_| !padded && node.nap.is_zero())]
            })
            .chain([Some(self.alarm).filter(|&alarm| alarm > now)])
            .flatten()
            .fold(on_wire, Duration::min)
            .max(self.now);
        true
    }

    /// Does something with each link, and the ends of its channels.
    fn with_links(&mut self, mut act: impl FnMut(&mut SimLink, &mut Ends<'_>, &mut Governor)) {
        let servers = self.nodes.chunks_mut(self.params.gpus.into()).zip(&mut self.supervisors);
        for (link, (nodes, supervisor)) in self.links.iter_mut().zip(servers) {
            let ends = &mut Ends { now: self.now, client: &mut self.client, nodes, supervisor };
            act(link, ends, &mut self.governor);
        }
    }

    /// Starts or ends a planned cut of a server's link, if that is due.
    fn cut_or_heal(&mut self, server: usize) {
        let now = self.now;
        let started = self.links[server].planned_cuts.extract_if(.., |cut| cut.start <= now);
        if let Some(end) = started.map(|cut| cut.end).max() {
            self.sever(server, Dial::Hangs(AttemptStage::Connect));
            self.links[server].heals = Some(end);
        }
        if self.links[server].heals.take_if(|time| *time <= now).is_some() {
            self.reset(server, Dial::Open);
        }
    }

    /// Lets each link close or resume, and tells the client of any that has broken.
    fn advance_links(&mut self) {
        for server in 0..self.links.len() {
            self.links[server].advance(self.now);
            for failure in std::mem::take(&mut self.links[server].client.breaks) {
                let links = self.links.iter_mut().map(|link| &mut link.client.state);
                if self.first_break.on_break(server, links) {
                    self.client.fail(failure);
                }
            }
        }
    }

    /// Replaces a server's workers if that is due.
    fn restart(&mut self, server: usize) {
        let now = self.now;
        if let Some((_, generation)) =
            self.supervisors[server].restarts.take_if(|(time, _)| *time <= now)
        {
            let params = self.params.clone();
            self.nodes_of(server)
                .iter_mut()
                .for_each(|node| node.restart(&params, generation, now));
        }
    }

    fn nodes_of(&mut self, server: usize) -> &mut [SimNode] {
        let gpus = usize::from(self.params.gpus);
        &mut self.nodes[server * gpus..][..gpus]
    }

    /// Lets a worker work. The ring of a peer channel is one queue, which the worker at its far end borrows.
    fn work(&mut self, gpu: GpuId) {
        let params = &self.params;
        let here = gpu.index();
        let swap_rings = |nodes: &mut [SimNode]| {
            for peer_channel in params.peer_channels() {
                let [node, source] = nodes
                    .get_disjoint_mut([here, behind(params, gpu, peer_channel).index()])
                    .unwrap();
                for at in
                    [Connection::PeerData(peer_channel), Connection::PeerProgress(peer_channel)]
                {
                    std::mem::swap(
                        &mut node.rings.to_worker[at],
                        &mut source.rings.from_worker[at],
                    );
                    // As a real worker does after a nap.
                    let has_mail = !node.rings.to_worker[at].is_empty();
                    node.worker_due = node.worker_due.or(has_mail.then_some(self.now + self.idle));
                }
            }
        };
        swap_rings(&mut self.nodes);
        self.nodes[here].work(self.now);
        swap_rings(&mut self.nodes);
    }
}
