//! A session under virtual time, on the simulator.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use evenbeat_backend_sim::SimConfig;
use evenbeat_core::device::{DeviceAddr, DeviceInfo, Launch, ModuleId, ModuleInfo, Region};
use evenbeat_core::program::{GpuOp, Op, Point, StreamId};
use evenbeat_core::terms::Terms;
use evenbeat_sim_session::bus::Call;
use evenbeat_sim_session::world::World;

use crate::trace::{Channel, Sighting};
use crate::trials::Rig;
use crate::victims::{Gpu, Victim};
use crate::{Dice, Error};

/// The world's own logs hold every byte, so they are emptied this often.
const STRETCH: Duration = Duration::from_millis(50);

/// A program in such a session.
pub struct Simulated {
    session: Session,
    program: Box<Program>,
}

type Program = dyn Fn(&mut Session, usize, &mut Dice) -> Result<(), Error>;

/// A world of one GPU, and what has been seen of it.
pub struct Session {
    world: World,
    stream: StreamId,
    module: Option<(ModuleId, ModuleInfo)>,
    seen: Vec<Sighting>,
    /// Blocks in each launch.
    pub blocks: u32,
}

/// What the world counts, and does not log with its calls: polls that came too soon, and the time
/// for which calls have blocked.
#[derive(Clone, Copy)]
struct Delays {
    now: Duration,
    unreached: u64,
    blocked: Duration,
}

impl Simulated {
    /// Starts a session with a victim in it.
    pub fn start(victim: &Victim, terms: &Terms, config: &SimConfig) -> Result<Self, Error> {
        Self::of_victim(victim, World::with_gpu(terms.clone(), config))
    }

    /// The same, in a world that a test has prepared.
    pub fn of_victim(victim: &Victim, world: World) -> Result<Self, Error> {
        let mut session = Session::new(world)?;
        let victim = victim.install(&mut session)?;
        Ok(Self::new(session, move |session, input, dice| victim.run(session, input, dice)))
    }

    /// Runs any program, which is given each trial's input.
    pub fn new(
        session: Session,
        program: impl Fn(&mut Session, usize, &mut Dice) -> Result<(), Error> + 'static,
    ) -> Self {
        Self { session, program: Box::new(program) }
    }

    /// The GPU's name.
    pub fn gpu_name(&self) -> &str {
        &self.session.info().name
    }
}

impl Rig for Simulated {
    fn now(&self) -> Duration {
        self.session.world.now
    }

    fn idle_until(&mut self, time: Duration) -> Result<(), Error> {
        let time = time.max(self.now());
        self.session.run_until(|world| world.now >= time)?;
        // The clock has jumped to the next event, which has yet to happen.
        self.session.world.now = time;
        Ok(())
    }

    fn run(&mut self, input: usize, _: Option<Duration>, dice: &mut Dice) -> Result<(), Error> {
        (self.program)(&mut self.session, input, dice)
    }

    fn finish(self: Box<Self>) -> Result<Vec<Sighting>, Error> {
        Ok(self.session.seen)
    }
}

impl Session {
    /// Lets the opening phase pass.
    pub fn new(mut world: World) -> Result<Self, Error> {
        let stream = world.stream();
        let opening = world.terms.schedule.opening;
        let mut session = Self { world, stream, module: None, seen: Vec::new(), blocks: 1 };
        session.run_until(|world| world.now >= opening).map(|()| session)
    }

    fn settle(&mut self, point: Point) -> Result<(), Error> {
        self.run_until(|world| world.process.order.is_settled(point))
    }

    fn run_until(&mut self, is_done: impl Fn(&World) -> bool) -> Result<(), Error> {
        loop {
            let pause = self.world.now + STRETCH;
            let delays = RefCell::new(Vec::new());
            let before = Cell::new(Delays::of(&self.world));
            let is_alive = self.world.run_until(|world| {
                let after = Delays::of(world);
                delays.borrow_mut().extend(before.replace(after).until(after));
                world.now >= pause || is_done(world)
            });
            self.seen.extend(delays.into_inner());
            self.collect();
            match self.world.process.failure.clone() {
                Some(failure) => return Err(failure.into()),
                None if !is_alive => return Err("the session has ended".into()),
                None if is_done(&self.world) => return Ok(()),
                None => {}
            }
        }
    }

    fn collect(&mut self) {
        let site = &mut self.world.sites[0];
        let mut note = |time: Duration, channel, bytes: usize| {
            let time = time.as_nanos() as u64;
            let bytes = bytes as u32;
            self.seen.push(Sighting { time, channel, bytes, took: 0 });
        };
        for wire in site.wires_mut() {
            let channel = Channel::Wire(wire.flow.connection.0, wire.flow.direction);
            for (time, record) in wire.log.drain(..) {
                note(time, channel, record.len());
            }
        }
        for (time, call) in site.bus.calls.drain(..) {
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
        site.bus.uploaded.clear();
    }
}

impl Delays {
    fn of(world: &World) -> Self {
        let bus = &world.sites[0].bus;
        Self { now: world.now, unreached: bus.unreached, blocked: bus.gpu.blocked() }
    }

    /// Those of the one step between the two.
    fn until(self, after: Self) -> impl Iterator<Item = Sighting> {
        let time = self.now.as_nanos() as u64;
        let blocked = after.blocked - self.blocked;
        let sighting = move |channel, took| Sighting { time, channel, bytes: 0, took };
        let wait =
            (!blocked.is_zero()).then(|| sighting(Channel::Drain, blocked.as_nanos() as u32));
        (self.unreached..after.unreached)
            .map(move |_| sighting(Channel::Poll(false), 0))
            .chain(wait)
    }
}

impl Gpu for Session {
    fn info(&self) -> &DeviceInfo {
        evenbeat_core::device::Device::info(&self.world.sites[0].bus)
    }

    fn load(&mut self, image: &'static [u8]) -> Result<(), Error> {
        self.module = Some(self.world.load(image)?);
        Ok(())
    }

    fn allocate(&mut self, bytes: usize) -> Result<DeviceAddr, Error> {
        Ok(self.world.allocate(bytes as u64).addr)
    }

    fn write(&mut self, to: DeviceAddr, bytes: &[u8]) -> Result<(), Error> {
        self.world.upload(self.stream, Region::linear(to, bytes.len() as u64), bytes);
        Ok(())
    }

    fn launch(&mut self, kernel: &str, threads: u32, args: &[u64]) -> Result<(), Error> {
        let (module, info) = self.module.as_ref().ok_or("no code is loaded")?;
        let kernel = info.kernels.iter().position(|info| info.name == kernel);
        let kernel = kernel.ok_or("there is no such kernel")? as u32;
        let args = bytemuck::cast_slice(args).to_vec().into();
        let launch = Launch::plain(*module, kernel, [self.blocks, 1, 1], [threads, 1, 1], args);
        self.world.enqueue(self.stream, Op::Gpu(GpuOp::Launch(launch)));
        Ok(())
    }

    fn read(&mut self, from: DeviceAddr, bytes: &mut [u8]) -> Result<(), Error> {
        let from = Region::linear(from, bytes.len() as u64);
        let (transfer, point) = self.world.download(self.stream, from);
        self.settle(point)?;
        bytes.copy_from_slice(&self.world.process.stored.remove(&transfer).unwrap_or_default());
        Ok(())
    }
}
