//! Runs a scenario, and holds it to the promises.

use std::collections::BTreeSet;
use std::time::Duration;

use evenbeat_backend_sim::SimConfig;
use evenbeat_core::device::{Builtin, Device, Queue, Region};
use evenbeat_core::failure::Failure;
use evenbeat_core::length::{self, Length};
use evenbeat_core::link::LinkError;
use evenbeat_core::params::Mode;
use evenbeat_core::program::{Notice, Question, Request};
use evenbeat_core::rate::Rate;
use evenbeat_core::wire::{Route, Transport};
use evenbeat_sim_session::link::SimLink;
use evenbeat_sim_session::network::Network;
use evenbeat_sim_session::node::SimNode;
use evenbeat_sim_session::process::NOWHERE;
use evenbeat_sim_session::sim::SimSession;
use evenbeat_sim_session::wire::{Attack, Wire};

use crate::reference::Reference;
use crate::scenario::{Action, Fault, Kind, Program, Scenario, Trouble};

/// A session with longer ticks than this runs to its step of the ladder. Others are cut short.
const LONG_TICK: Duration = Duration::from_millis(10);

/// The quarantined pages of a process that has gone may still be on their way back to the arena when
/// every queue is empty. They get this long.
const RETURN_TICKS: u32 = 1000;

/// The errors that leave the session usable.
const WORKER_ERRORS: [&str; 4] = ["worker died", "GPU fault", "launch", "lost"];

pub struct Session {
    pub sim: SimSession,
    /// The faults that took effect while the program ran.
    pub met: BTreeSet<&'static str>,
    /// The errors that those faults and any later ones may cause.
    excused: BTreeSet<&'static str>,
    /// The latest is first.
    pending: Vec<Fault>,
    /// Attacks that wait for a packet.
    armed: Vec<Fault>,
    may_use_tcp: bool,
    start: Duration,
    resumes: Option<Duration>,
}

impl Session {
    pub fn new(Scenario { setting, faults, .. }: &Scenario) -> Self {
        let mut params = setting.params.clone();
        let tick = setting.tick();
        let mut config = SimConfig { seed: setting.gpu_seed, ..SimConfig::default() };
        let mut met = BTreeSet::new();
        let mut excused = BTreeSet::new();
        let mut pending = faults.clone();
        for fault in
            pending.extract_if(.., |fault| matches!(fault.kind, Kind::SlowGpu | Kind::Expiry))
        {
            met.insert(fault.kind.name());
            excused.extend(fault.kind.errors());
            match fault.kind {
                // Each item of a queue then takes from 3% to 33% of a tick.
                Kind::SlowGpu => config.slowdown = fault.lasts * (tick.as_micros() / 100) as u32,
                _ => {
                    params.length = Length::Fixed((tick * 2 * fault.at).max(*length::FIXED.start()))
                }
            }
        }
        // Half the sessions whose connection may be closed have no grace period, and so lose their link.
        let is_cut = |fault: &Fault| matches!(fault.kind, Kind::Relay(Attack::Cut(_)));
        let has_outage = faults.iter().any(|fault| matches!(fault.kind, Kind::Outage));
        if !has_outage && faults.iter().any(|fault| is_cut(fault) && fault.lasts % 2 == 0) {
            params.grace = Duration::ZERO;
        }
        pending.sort_by_key(|fault| std::cmp::Reverse(fault.at));
        let [first, later] = setting.transports();
        let route = Route::unlimited(&params, first);
        let mut sim = SimSession::with_route(params, setting.servers, &config, route);
        sim.watch();
        for (wire, seed) in sim.wires_mut().zip(0..) {
            wire.network = Network::seeded(setting.network_seed.wrapping_add(seed));
        }
        sim.links.iter_mut().for_each(|link| link.route.transport = later);
        for fault in pending.extract_if(.., |fault| fault.kind.is_planned()) {
            let time = tick * fault.at..tick * (fault.at + fault.lasts);
            match fault.kind {
                Kind::Network(trouble) => {
                    let wire = wire_of(&mut sim.links, fault);
                    let rate = wire.path.ceiling(first);
                    trouble.apply(&mut wire.network, fault.lasts, tick, rate);
                    met.extend((first != Transport::Tcp).then(|| fault.kind.name()));
                }
                Kind::PlannedStall => wire_of(&mut sim.links, fault).network.stall = time,
                _ => sim.links[usize::from(fault.gpu) % setting.servers].planned_cuts.push(time),
            }
        }
        if tick > LONG_TICK {
            sim.poll_every(tick / 2);
        }
        let may_use_tcp = [first, later].contains(&Transport::Tcp);
        Self {
            sim,
            met,
            excused,
            pending,
            armed: Vec::new(),
            may_use_tcp,
            start: Duration::ZERO,
            resumes: None,
        }
    }

    /// Runs a program. Its outcome is the right result, or an error that a fault explains.
    pub fn run(&mut self, program: &Program) -> Result<(), Failure> {
        let program = Program { has_kernels: self.loads(program), ..program.clone() };
        let mut reference = Reference::new(&mut self.sim, &program);
        self.start = self.sim.now;
        let outcome = self.take_steps(&mut reference, &program);
        reference.check(&self.sim);
        if let Err(failure) = &outcome {
            assert!(self.excused.contains(name(failure)), "no fault explains this: {failure}");
        }
        for &fault in &self.armed {
            if wire_of(&mut self.sim.links, fault).attack.is_none() {
                self.met.insert(fault.kind.name());
            }
        }
        outcome
    }

    /// After a failure of a worker, runs the program again in a new process. Any faults that are yet to
    /// come strike that, or the restart. Says whether it came out right.
    pub fn run_again(&mut self, program: &Program) -> bool {
        let is_usable = self.sim.client.failure().is_none() && self.sim.process.failure.is_some();
        if !is_usable {
            return false;
        }
        self.sim.nodes.iter_mut().for_each(|node| node.bus.refuses_launches = false);
        self.excused.retain(|error| !WORKER_ERRORS.contains(error));
        self.sim.kill_process();
        self.sim.next_process();
        // A load could not be waited for beside tampering.
        self.run(&Program { has_kernels: false, ..program.clone() }).is_ok()
    }

    /// After a program that met no harm, waits until every queue is empty and all memory is free.
    pub fn drain(&mut self) {
        if !self.excused.is_empty() {
            return;
        }
        let is_empty = |sim: &SimSession, node: &SimNode| {
            let queues = node.rings.to_worker.iter().chain(node.rings.from_worker.iter());
            // A padded mode keeps one record of cover in a port.
            queues.map(|queue| queue.len()).max() <= Some(sim.params.mode.pads_bus().into())
                && !sim.params.connections().any(|to| sim.client.has_content(node.gpu, to))
                && !node.bus.monitor.as_ref().unwrap().has_unread()
                && (sim.params.mode.pads_bus() || node.is_idle())
        };
        self.sim.process.stopped = false;
        assert!(self.sim.run_until(|sim| sim.nodes.iter().all(|node| is_empty(sim, node))));
        for gpu in 0..self.sim.nodes.len() {
            let SimNode { gpu, ref bus, .. } = self.sim.nodes[gpu];
            let all = Notice::FreeBytes(Question(0), bus.info().arena.len);
            let deadline = self.sim.now + self.tick() * RETURN_TICKS;
            loop {
                self.sim.process.answer = None;
                let free = self.sim.ask(Request::FreeBytes(Question(0), gpu));
                if free == all {
                    break;
                }
                assert!(self.sim.now < deadline, "memory was not given back: {free:?}");
                let next = self.sim.now + self.tick();
                assert!(self.sim.run_until(|sim| sim.now >= next));
            }
        }
        assert_eq!(self.sim.client.failure(), None);
    }

    /// Ends the session.
    pub fn end(&mut self) {
        let params = self.sim.params.clone();
        let is_cut = params.mode.pads_wire() && params.schedule.commands.interval <= LONG_TICK;
        for link in self.sim.links.iter_mut().filter(|_| is_cut) {
            link.client.state.break_off(LinkError::CutShort);
        }
        self.sim.finish();
        if let Some(failure) = self.sim.client.failure().filter(|_| !is_cut) {
            assert!(self.excused.contains(name(failure)), "no fault explains this: {failure}");
        }
        for node in &self.sim.nodes {
            if params.mode.pads_bus() && node.worker_stall.is_empty() {
                node.bus.monitor.as_ref().unwrap().check_batches(&params);
            }
        }
    }

    /// A session that may expire could do so during the load.
    fn loads(&mut self, program: &Program) -> bool {
        let loads = program.has_kernels && self.sim.params.length == Length::Ladder;
        if loads {
            self.sim.load_probe();
        }
        loads
    }

    fn take_steps(&mut self, reference: &mut Reference, program: &Program) -> Result<(), Failure> {
        for &step in &program.steps {
            let point = reference.enqueue(&mut self.sim, step);
            match step.action {
                Action::Synchronize => self.wait(|sim| sim.process.order.is_settled(point))?,
                Action::Pause(ticks) => {
                    let end = self.sim.now + self.tick() * ticks;
                    self.wait(|sim| sim.now >= end)?;
                }
                _ => continue,
            }
            reference.check(&self.sim);
        }
        reference.conclude(&mut self.sim);
        self.wait(|sim| sim.process.order.whole_frontier().is_empty())
    }

    /// Lets time pass and faults strike. The simulated session panics if this hangs.
    fn wait(&mut self, is_over: impl Fn(&SimSession) -> bool) -> Result<(), Failure> {
        loop {
            let strikes = self.pending.last().map(|fault| self.start + self.tick() * fault.at);
            let next = strikes.into_iter().chain(self.resumes).min().unwrap_or(Duration::MAX);
            let stops = |sim: &SimSession| sim.now >= next || sim.process.failure.is_some();
            if !self.sim.run_until(|sim| stops(sim) || is_over(sim)) {
                // The session has ended, and its client tells the program so.
                self.sim.client.fail(Failure::Ended);
                self.sim.process.stopped = false;
                self.sim.process.serve(&mut self.sim.client);
            }
            if is_over(&self.sim) {
                return Ok(());
            } else if let Some(failure) = &self.sim.process.failure {
                return Err(failure.clone());
            } else if self.resumes.take_if(|time| *time == next).is_some() {
                self.sim.process.stopped = false;
            } else if let Some(fault) = self.pending.pop() {
                self.strike(fault);
            }
        }
    }

    fn strike(&mut self, fault: Fault) {
        let now = self.sim.now;
        let mode = self.sim.params.mode;
        let end = now + self.tick() * fault.lasts;
        let gpu = usize::from(fault.gpu) % self.sim.nodes.len();
        let other = Fault { wire: fault.wire ^ 1, gpu: fault.lasts as u8, ..fault };
        let foreign =
            wire_of(&mut self.sim.links, other).log.last().map(|(_, packet)| packet.clone());
        let errors = self.errors_of(fault.kind);
        let SimSession { nodes, links, .. } = &mut self.sim;
        let node = &mut nodes[gpu];
        let wire = wire_of(links, fault);
        match (fault.kind, foreign) {
            (Kind::StalledGpu, _) => node.gpu_stall = now..end,
            (Kind::StalledWorker, _) => node.worker_stall = now..end,
            (Kind::StalledWire, _) => wire.network.stall = now..end.max(wire.network.stall.end),
            (Kind::StoppedProgram, _) => {
                (self.sim.process.stopped, self.resumes) = (true, Some(end))
            }
            (Kind::Outage, _) => self.sim.cut(gpu / usize::from(self.sim.params.gpus), now..end),
            (Kind::Relay(attack), _) if wire.attack.is_none() => {
                wire.attack = Some((now, attack));
                self.excused.extend(errors);
                return self.armed.push(fault);
            }
            (Kind::Splice, Some(packet)) => wire.slip_in(now, packet),
            (Kind::Bus, _) if mode == Mode::Encrypted => node.bus.corrupts = true,
            (Kind::DeadWorker, _) => node.worker = None,
            (Kind::GpuFault, _) => {
                let fill = Builtin::Fill { to: Region::linear(NOWHERE, 1), pattern: [0; 4] };
                let _ = node.bus.gpu.builtin(Queue::Program(0), &fill);
            }
            (Kind::RefusedLaunch, _) => node.bus.refuses_launches = true,
            _ => return,
        }
        self.met.insert(fault.kind.name());
        self.excused.extend(errors);
    }

    /// The errors that a fault may cause in this session.
    fn errors_of(&self, kind: Kind) -> &'static [&'static str] {
        match kind {
            Kind::Relay(Attack::Cut(_)) if !self.sim.params.grace.is_zero() => &[],
            Kind::Relay(Attack::Flip(_) | Attack::Shorten) | Kind::Splice if !self.may_use_tcp => {
                &[]
            }
            // A last packet that is held back on TCP looks like a cut.
            Kind::Relay(Attack::Drop | Attack::Swap)
                if self.may_use_tcp && self.sim.params.grace.is_zero() =>
            {
                &["link"]
            }
            _ => kind.errors(),
        }
    }

    fn tick(&self) -> Duration {
        self.sim.params.schedule.commands.interval
    }
}

/// The wire that a fault strikes.
fn wire_of(links: &mut [SimLink], fault: Fault) -> &mut Wire {
    let link = &mut links[usize::from(fault.gpu) % links.len()];
    link.wires_mut().nth(usize::from(fault.wire) % 2).unwrap()
}

impl Trouble {
    /// `degree` is from 1 to 11.
    fn apply(self, network: &mut Network, degree: u32, tick: Duration, ceiling: Rate) {
        let percent = |each: u32| f64::from(each * degree) / 100.0;
        match self {
            Self::Loss => network.loss = percent(2),
            Self::Duplication => network.duplication = percent(5),
            Self::Reordering => network.jitter = tick * degree / 4,
            Self::Damage => network.damage = percent(1),
            Self::Narrow => {
                network.capacity = Some(Rate(ceiling.0 * 3 / u64::from(3 + degree)).bounded());
            }
        }
    }
}

impl Kind {
    /// Whether it is the network's doing, at times that no program can move.
    pub fn is_planned(self) -> bool {
        matches!(self, Self::PlannedOutage | Self::PlannedStall | Self::Network(_))
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::SlowGpu => "a slow GPU",
            Self::StalledGpu => "a stalled GPU",
            Self::StalledWorker => "a stalled worker",
            Self::StalledWire | Self::PlannedStall => "a stalled connection",
            Self::Network(Trouble::Loss) => "loss",
            Self::Network(Trouble::Duplication) => "duplicates",
            Self::Network(Trouble::Reordering) => "reordering",
            Self::Network(Trouble::Damage) => "damage",
            Self::Network(Trouble::Narrow) => "a narrow link",
            Self::StoppedProgram => "a stopped program",
            Self::Outage | Self::PlannedOutage => "a link that was cut and resumed",
            Self::Relay(Attack::Flip(_)) => "an altered packet",
            Self::Relay(Attack::Replay) => "a repeated packet",
            Self::Relay(Attack::Drop) => "a dropped packet",
            Self::Relay(Attack::Swap) => "swapped packets",
            Self::Relay(Attack::Shorten) => "a shortened packet",
            Self::Relay(Attack::Cut(_)) => "a cut connection",
            Self::Splice => "a packet of another wire",
            Self::Bus => "an altered DMA",
            Self::DeadWorker => "a dead worker",
            Self::GpuFault => "a GPU fault",
            Self::RefusedLaunch => "a driver that refuses launches",
            Self::Expiry => "a fixed length",
        }
    }

    /// The errors that it may cause. A delay causes none.
    fn errors(self) -> &'static [&'static str] {
        match self {
            Self::Relay(Attack::Cut(_)) => &["link"],
            // Only on TCP. A stream that ends a packet short looks like a cut.
            Self::Relay(Attack::Flip(_) | Attack::Shorten) | Self::Splice => &["integrity", "link"],
            Self::Bus => &["integrity"],
            Self::DeadWorker => &["worker died", "lost"],
            Self::GpuFault => &["GPU fault", "lost"],
            Self::RefusedLaunch => &["launch", "lost"],
            Self::Expiry => &["ended"],
            _ => &[],
        }
    }
}

pub fn name(failure: &Failure) -> &'static str {
    match failure {
        Failure::Fault(..) => "GPU fault",
        Failure::Launch(_) => "launch",
        Failure::WorkerDied(_) => "worker died",
        Failure::Integrity(_) => "integrity",
        Failure::Protocol(_) => "protocol",
        Failure::Link(_) => "link",
        Failure::Ended | Failure::Withdrawn(_) => "ended",
        Failure::Lost(_) | Failure::Zeros => "lost",
        Failure::Collective(_) => "collective",
        Failure::NoRoom => "no room",
        Failure::NoQueue => "no queue",
        Failure::TextOfSeveral => "text of several",
        Failure::Forked(_)
        | Failure::Access(_)
        | Failure::HostMemory(_)
        | Failure::MissingKernel(_)
        | Failure::EventAbandoned => "misuse",
    }
}
