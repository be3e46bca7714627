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
use evenbeat_sim_session::node::SimNode;
use evenbeat_sim_session::process::NOWHERE;
use evenbeat_sim_session::sim::SimSession;
use evenbeat_sim_session::wire::Attack;

use crate::reference::Reference;
use crate::scenario::{Action, Fault, Kind, Program, Scenario};

/// A session with longer ticks than this runs to its step of the ladder. Others are cut short.
const LONG_TICK: Duration = Duration::from_millis(10);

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
    /// Attacks that wait for a record, with their GPU and wire.
    armed: Vec<(Fault, usize, usize)>,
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
        let mut sim = SimSession::with_servers(params, setting.servers, &config);
        sim.watch();
        for fault in pending.extract_if(.., |fault| matches!(fault.kind, Kind::PlannedOutage)) {
            let link = &mut sim.links[usize::from(fault.gpu) % setting.servers];
            link.planned_cuts.push(tick * fault.at..tick * (fault.at + fault.lasts));
        }
        if tick > LONG_TICK {
            sim.poll_every(tick / 2);
        }
        Self { sim, met, excused, pending, armed: Vec::new(), start: Duration::ZERO, resumes: None }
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
        for &(fault, gpu, wire) in &self.armed {
            if self.sim.nodes[gpu].wires().nth(wire).unwrap().attack.is_none() {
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
            queues.map(|queue| queue.len()).max() <= Some(sim.params.mode.is_padded().into())
                && !sim.params.connections().any(|to| sim.client.has_content(node.gpu, to))
                && !node.bus.monitor.as_ref().unwrap().has_unread()
                && (sim.params.mode.is_padded() || node.is_idle())
        };
        self.sim.process.stopped = false;
        assert!(self.sim.run_until(|sim| sim.nodes.iter().all(|node| is_empty(sim, node))));
        for gpu in 0..self.sim.nodes.len() {
            let SimNode { gpu, ref bus, .. } = self.sim.nodes[gpu];
            let all = Notice::FreeBytes(Question(0), bus.info().arena.len);
            self.sim.process.answer = None;
            assert_eq!(self.sim.ask(Request::FreeBytes(Question(0), gpu)), all);
        }
        assert_eq!(self.sim.client.failure(), None);
    }

    /// Ends the session. By then, all tampering has been noticed.
    pub fn end(&mut self) {
        let params = self.sim.params.clone();
        let is_cut = params.mode.is_padded() && params.schedule.commands.interval <= LONG_TICK;
        for link in self.sim.links.iter_mut().filter(|_| is_cut) {
            link.client.state.break_off(LinkError::CutShort);
        }
        self.sim.finish();
        if let Some(failure) = self.sim.client.failure().filter(|_| !is_cut) {
            assert!(self.excused.contains(name(failure)), "no fault explains this: {failure}");
        }
        for node in &self.sim.nodes {
            assert!(node.wires().all(|wire| wire.has_noticed_all()), "tampering went unnoticed");
            if params.mode.is_padded() && node.worker_stall.is_empty() {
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
        let node = &mut self.sim.nodes[gpu];
        let wires = node.wires().count();
        let index = usize::from(fault.wire) % wires;
        let other = node.wires().nth((index + 1 + fault.lasts as usize % (wires - 1)) % wires);
        let foreign = other.unwrap().log.last().map(|(_, record)| record.clone());
        let wire = node.up.iter_mut().chain(&mut node.down).nth(index).unwrap();
        match (fault.kind, foreign) {
            (Kind::StalledGpu, _) => node.gpu_stall = now..end,
            (Kind::StalledWorker, _) => node.worker_stall = now..end,
            (Kind::StalledWire, _) => wire.stall = now..end.max(wire.stall.end),
            (Kind::StoppedProgram, _) => {
                (self.sim.process.stopped, self.resumes) = (true, Some(end))
            }
            (Kind::Outage, _) => self.sim.cut(gpu / usize::from(self.sim.params.gpus), now..end),
            (Kind::Relay(attack), _) if wire.attack.is_none() => {
                wire.attack = Some((now, attack));
                self.excused.extend(fault.kind.errors());
                return self.armed.push((fault, gpu, index));
            }
            (Kind::Splice, Some(record)) => wire.slip_in(now, record),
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
        self.excused.extend(fault.kind.errors());
    }

    fn tick(&self) -> Duration {
        self.sim.params.schedule.commands.interval
    }
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::SlowGpu => "a slow GPU",
            Self::StalledGpu => "a stalled GPU",
            Self::StalledWorker => "a stalled worker",
            Self::StalledWire => "a stalled connection",
            Self::StoppedProgram => "a stopped program",
            Self::Outage | Self::PlannedOutage => "a link that was cut and resumed",
            Self::Relay(Attack::Flip(_)) => "an altered record",
            Self::Relay(Attack::Replay) => "a repeated record",
            Self::Relay(Attack::Drop) => "a dropped record",
            Self::Relay(Attack::Swap) => "swapped records",
            Self::Relay(Attack::Shorten) => "a shortened record",
            Self::Relay(Attack::Cut(_)) => "a cut connection",
            Self::Splice => "a record of another flow",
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
            // A flow that ends a record short looks like a cut.
            Self::Relay(_) | Self::Splice => &["integrity", "link"],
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
        Failure::Ended => "ended",
        Failure::Lost(_) => "lost",
        Failure::Forked(_) | Failure::HostMemory(_) | Failure::MissingKernel(_) => "misuse",
    }
}
