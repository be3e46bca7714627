//! A session under virtual time, on the simulator.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use evenbeat_backend_sim::SimConfig;
use evenbeat_core::device::{DeviceAddr, DeviceInfo, Launch, ModuleId, ModuleInfo, Region};
use evenbeat_core::params::SessionParams;
use evenbeat_core::program::{GpuOp, Op, Point, StreamId};
use evenbeat_sim_session::bus::Call;
use evenbeat_sim_session::sim::SimSession;

use crate::trace::{Channel, Observation};
use crate::trials::Testbed;
use crate::victims::{Gpu, Victim};
use crate::{Error, SeededRng};

/// The simulated session's own logs hold every byte, so they are emptied this often.
const STRETCH: Duration = Duration::from_millis(50);

/// A program in such a session.
pub struct Simulated {
    session: Session,
    program: Box<Program>,
}

type Program = dyn Fn(&mut Session, usize, &mut SeededRng) -> Result<(), Error>;

/// A simulated session of one GPU, and what has been seen of it.
pub struct Session {
    sim: SimSession,
    stream: StreamId,
    module: Option<(ModuleId, ModuleInfo)>,
    seen: Vec<Observation>,
    /// Blocks in each launch.
    pub blocks: u32,
}

/// What the simulated session counts, and does not log with its calls: polls that came too soon, and the time
/// for which calls have blocked.
#[derive(Clone, Copy)]
struct Delays {
    now: Duration,
    unreached: u64,
    blocked: Duration,
}

impl Simulated {
    /// Starts a session with a victim in it.
    pub fn start(
        victim: &Victim,
        params: &SessionParams,
        config: &SimConfig,
    ) -> Result<Self, Error> {
        Self::of_victim(victim, SimSession::with_gpu(params.clone(), config))
    }

    /// The same, in a simulated session that a test has prepared.
    pub fn of_victim(victim: &Victim, sim: SimSession) -> Result<Self, Error> {
        let mut session = Session::new(sim)?;
        let victim = victim.install(&mut session)?;
        Ok(Self::new(session, move |session, input, rng| victim.run(session, input, rng)))
    }

    /// Runs any program, which is given each trial's input.
    pub fn new(
        session: Session,
        program: impl Fn(&mut Session, usize, &mut SeededRng) -> Result<(), Error> + 'static,
    ) -> Self {
        Self { session, program: Box::new(program) }
    }

    /// The GPU's name.
    pub fn gpu_name(&self) -> &str {
        &self.session.info().name
    }
}

impl Testbed for Simulated {
    fn now(&self) -> Duration {
        self.session.sim.now
    }

    fn idle_until(&mut self, time: Duration) -> Result<(), Error> {
        let time = time.max(self.now());
        self.session.run_until(|sim| sim.now >= time)?;
        // The clock has jumped to the next event, which has yet to happen.
        self.session.sim.now = time;
        Ok(())
    }

    fn run(&mut self, input: usize, _: Option<Duration>, rng: &mut SeededRng) -> Result<(), Error> {
        (self.program)(&mut self.session, input, rng)
    }

    fn finish(self: Box<Self>) -> Result<Vec<Observation>, Error> {
        Ok(self.session.seen)
    }
}

impl Session {
    /// Lets the opening phase pass.
    pub fn new(mut sim: SimSession) -> Result<Self, Error> {
        let stream = sim.stream();
        let opening = sim.params.schedule.opening;
        let mut session = Self { sim, stream, module: None, seen: Vec::new(), blocks: 1 };
        session.run_until(|sim| sim.now >= opening).map(|()| session)
    }

    fn settle(&mut self, point: Point) -> Result<(), Error> {
        self.run_until(|sim| sim.process.order.is_settled(point))
    }

    fn run_until(&mut self, is_done: impl Fn(&SimSession) -> bool) -> Result<(), Error> {
        loop {
            let pause = self.sim.now + STRETCH;
            let delays = RefCell::new(Vec::new());
            let before = Cell::new(Delays::of(&self.sim));
            let is_alive = self.sim.run_until(|sim| {
                let after = Delays::of(sim);
                delays.borrow_mut().extend(before.replace(after).until(after));
                sim.now >= pause || is_done(sim)
            });
            self.seen.extend(delays.into_inner());
            self.collect();
            match self.sim.process.failure.clone() {
                Some(failure) => return Err(failure.into()),
                None if !is_alive => return Err("the session has ended".into()),
                None if is_done(&self.sim) => return Ok(()),
                None => {}
            }
        }
    }

    fn collect(&mut self) {
        let node = &mut self.sim.nodes[0];
        let mut note = |time: Duration, channel, bytes: usize| {
            let time = time.as_nanos() as u64;
            let bytes = bytes as u32;
            self.seen.push(Observation { time, channel, bytes, took: 0 });
        };
        for wire in self.sim.links[0].wires_mut() {
            let channel = Channel::Wire(wire.path.index, wire.path.direction);
            for (time, packet) in wire.log.drain(..) {
                note(time, channel, packet.len());
            }
        }
        for (time, call) in node.bus.calls.drain(..) {
            let (channel, bytes) = match call {
                Call::Load(bytes) => (Channel::Load, bytes),
                Call::Unload => (Channel::Load, 0),
                Call::Submit => (Channel::Submit, 0),
                Call::Dma(direction, bytes) => (Channel::Dma(direction), bytes),
                Call::Signal => (Channel::Signal, 0),
                // One that came too soon is seen on the other channel as well.
                Call::Poll => (Channel::Poll(true), 0),
                Call::Move => (Channel::Move, 0),
                Call::Drain => (Channel::Drain, 0),
            };
            note(time, channel, bytes);
        }
        node.bus.uploaded.clear();
    }
}

impl Delays {
    fn of(sim: &SimSession) -> Self {
        let bus = &sim.nodes[0].bus;
        Self { now: sim.now, unreached: bus.unreached, blocked: bus.gpu.blocked() }
    }

    /// Those of the one step between the two.
    fn until(self, after: Self) -> impl Iterator<Item = Observation> {
        let time = self.now.as_nanos() as u64;
        let blocked = after.blocked - self.blocked;
        let observation = move |channel, took| Observation { time, channel, bytes: 0, took };
        let wait =
            (!blocked.is_zero()).then(|| observation(Channel::Drain, blocked.as_nanos() as u32));
        (self.unreached..after.unreached)
            .map(move |_| observation(Channel::Poll(false), 0))
            .chain(wait)
    }
}

impl Gpu for Session {
    fn info(&self) -> &DeviceInfo {
        evenbeat_core::device::Device::info(&self.sim.nodes[0].bus)
    }

    fn load(&mut self, image: &'static [u8]) -> Result<(), Error> {
        self.module = Some(self.sim.load(image)?);
        Ok(())
    }

    fn allocate(&mut self, bytes: usize) -> Result<DeviceAddr, Error> {
        Ok(self.sim.allocate(bytes as u64).addr)
    }

    fn write(&mut self, to: DeviceAddr, bytes: &[u8]) -> Result<(), Error> {
        self.sim.upload(self.stream, Region::linear(to, bytes.len() as u64), bytes);
        Ok(())
    }

    fn launch(&mut self, kernel: &str, threads: u32, args: &[u64]) -> Result<(), Error> {
        let (module, info) = self.module.as_ref().ok_or("no code is loaded")?;
        let kernel = info.kernels.iter().position(|info| info.name == kernel);
        let kernel = kernel.ok_or("there is no such kernel")? as u32;
        let args = bytemuck::cast_slice(args).to_vec().into();
        let launch = Launch::plain(*module, kernel, [self.blocks, 1, 1], [threads, 1, 1], args);
        self.sim.enqueue(self.stream, Op::Gpu(GpuOp::Launch(launch)));
        Ok(())
    }

    fn read(&mut self, from: DeviceAddr, bytes: &mut [u8]) -> Result<(), Error> {
        let from = Region::linear(from, bytes.len() as u64);
        let (transfer, point) = self.sim.download(self.stream, from);
        self.settle(point)?;
        bytes.copy_from_slice(&self.sim.process.stored.remove(&transfer).unwrap_or_default());
        Ok(())
    }
}
