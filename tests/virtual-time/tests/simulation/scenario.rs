//! Random sessions: their parameters, their programs, and what goes wrong in them.

use std::time::Duration;

use evenbeat_core::length::Length;
use evenbeat_core::limits::STRANDS;
use evenbeat_core::params::{Mode, SessionParams};
use evenbeat_core::rate::Rate;
use evenbeat_core::schedule::{Lane, Schedule};
use evenbeat_core::wire::Transport;
use evenbeat_sim_session::wire::Attack;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

/// The size of each of a program's buffers: a few records.
pub const BUFFER: u64 = 2560;

/// A path touches a second of its rate at the start, which would be most of a short session's cost.
const FASTEST: Rate = Rate::megabits(24);

/// How much a scenario may hold.
#[derive(Clone, Copy)]
pub struct Scale {
    pub steps: usize,
    /// On each GPU.
    pub streams: usize,
    pub buffers: usize,
    pub connections: u8,
    /// The longest run of fills.
    pub burst: u32,
    /// One session in this many has several GPUs, and one in this many has kernels.
    pub rarity: u32,
}

#[derive(Clone, Debug)]
pub struct Scenario {
    pub setting: Setting,
    pub program: Program,
    pub faults: Vec<Fault>,
}

#[derive(Clone, Debug)]
pub struct Setting {
    pub params: SessionParams,
    pub servers: usize,
    /// How packets travel in a padded mode: at first, and after a cut.
    pub transports: [Transport; 2],
    /// Decides how the simulator interleaves its work.
    pub gpu_seed: u64,
    /// Decides which packets its network harms.
    pub network_seed: u64,
}

#[derive(Clone, Debug)]
pub struct Program {
    pub streams: usize,
    pub buffers: usize,
    /// Without them it loads no module, and fills instead.
    pub has_kernels: bool,
    pub steps: Vec<Step>,
}

/// Its numbers are taken modulo whatever they choose from.
#[derive(Clone, Copy, Debug)]
pub struct Step {
    pub action: Action,
    pub stream: u8,
    pub buffer: u8,
    /// Width, height and depth.
    pub shape: [u64; 3],
    /// Decides its data, its offsets and pitches, and the second buffer of a copy.
    pub salt: u32,
}

#[derive(Clone, Copy, Debug)]
pub enum Action {
    Upload,
    Download,
    /// Within a GPU, or from one to another.
    Copy,
    Fill,
    Kernel,
    Burst(u32),
    /// A cached graph with this many strands is replayed, changed, and replayed again.
    CachedGraph(usize),
    Stamp,
    Call,
    /// Of a module that the GPU will refuse, for which the worker must still drain its queues.
    Load,
    Synchronize,
    /// For this many ticks.
    Pause(u32),
}

/// Its times are in ticks of the command lane.
#[derive(Clone, Copy, Debug)]
pub struct Fault {
    pub kind: Kind,
    pub at: u32,
    pub lasts: u32,
    pub gpu: u8,
    pub wire: u8,
}

#[derive(Clone, Copy, Debug)]
pub enum Kind {
    /// From the start, and by more the longer it `lasts`.
    SlowGpu,
    StalledGpu,
    StalledWorker,
    StalledWire,
    StoppedProgram,
    /// A server's link loses all that it carries, and then resumes.
    Outage,
    /// The same and a stalled wire, at times that count from the session's start and not from the program's.
    PlannedOutage,
    PlannedStall,
    /// From the start, and the worse the longer it `lasts`.
    Network(Trouble),
    /// The relay tampers with a packet, or cuts the connection.
    Relay(Attack),
    /// It sends a packet of another wire.
    Splice,
    /// Data is altered on the bus, in `encrypted` mode.
    Bus,
    DeadWorker,
    GpuFault,
    RefusedLaunch,
    /// The session has a fixed length that may be too short.
    Expiry,
}

/// What a network does to many packets.
#[derive(Clone, Copy, Debug)]
pub enum Trouble {
    Loss,
    Duplication,
    Reordering,
    Damage,
    Narrow,
}

impl Setting {
    /// Those that its mode can take.
    pub fn transports(&self) -> [Transport; 2] {
        if self.params.mode.pads_wire() { self.transports } else { [Transport::Tcp; 2] }
    }

    pub fn tick(&self) -> Duration {
        self.params.schedule.commands.interval
    }
}

/// Most ticks are long, so that a session reaches its step of the ladder in few of them. Keys rotate
/// every 16 records, and every 1,024 packets.
pub fn setting(scale: Scale, modes: &'static [Mode]) -> impl Strategy<Value = Setting> {
    let tick = prop_oneof![7 => 15_000..40_000_u64, 1 => 100..1000_u64];
    let lane = (5..20_u64, 64..128_u32, select(&[1, 2, 4, 9]));
    let gpus = prop_oneof![
        3 * scale.rarity - 3 => Just((1, 1)),
        3 => select(&[(1, 2), (2, 1), (1, 2), (2, 1), (1, 3), (2, 2)]),
    ];
    let counts = (4..10_u32, 1..=scale.connections, 0..4_u32);
    use Transport::*;
    let transports = select(&[
        [Datagrams, Datagrams],
        [Datagrams, Datagrams],
        [Datagrams, SmallDatagrams],
        [Datagrams, Tcp],
        [SmallDatagrams, Datagrams],
        [Tcp, Datagrams],
        [Tcp, Tcp],
    ]);
    (
        (select(modes), transports),
        tick,
        [lane.clone(), lane.clone(), lane.clone(), lane],
        counts,
        gpus,
        any::<u64>(),
    )
        .prop_map(|((mode, transports), tick, lanes, counts, (servers, gpus), gpu_seed)| {
            let (launches, connections, opening) = counts;
            let [commands, up, down, peers] = lanes.map(|(tenths, quads, window)| {
                let interval = Duration::from_micros(tick * tenths / 10);
                Lane { interval, record: 16 * quads, window }
            });
            let commands = Lane { interval: Duration::from_micros(tick), ..commands };
            // One in three is in step, and half of those with data up too.
            let in_step = |lane: Lane, every| match gpu_seed % every {
                0 => Lane { window: lane.window, ..commands },
                _ => lane,
            };
            let up = in_step(up, 6);
            let down = in_step(down, 3);
            let opening = commands.interval * opening;
            let schedule = Schedule { commands, up, down, peers, launches, connections, opening };
            let mut params = SessionParams {
                mode,
                schedule,
                length: Length::Ladder,
                epoch_bytes: 0,
                gpus,
                ..SessionParams::default()
            };
            params.rates = Some(params.ceiling().map(|rate| rate.min(FASTEST)));
            Setting { params, servers, transports, gpu_seed, network_seed: gpu_seed }
        })
}

pub fn program(scale: Scale) -> impl Strategy<Value = Program> {
    let action = prop_oneof![
        6 => Just(Action::Upload),
        6 => Just(Action::Download),
        4 => Just(Action::Copy),
        6 => select(&[Action::Fill, Action::Kernel, Action::Kernel]),
        4 => select(&[Action::Stamp, Action::Call, Action::Load, Action::Synchronize]),
        1 => (1..=scale.burst).prop_map(Action::Burst),
        1 => (1..=STRANDS).prop_map(Action::CachedGraph),
        1 => (1..4_u32).prop_map(Action::Pause),
    ];
    let shape = prop_oneof![
        (1..40_u64).prop_map(|width| [width, 1, 1]),
        (1..BUFFER - 64).prop_map(|width| [width, 1, 1]),
        [1..70_u64, 1..8, 1..4],
    ];
    let step = (action, any::<(u8, u8, u32)>(), shape).prop_map(
        |(action, (stream, buffer, salt), shape)| Step { action, stream, buffer, shape, salt },
    );
    let has_kernels = proptest::bool::weighted(1.0 / f64::from(scale.rarity));
    (1..=scale.streams, 2..=scale.buffers, has_kernels, vec(step, 1..=scale.steps)).prop_map(
        |(streams, buffers, has_kernels, steps)| Program { streams, buffers, has_kernels, steps },
    )
}

/// Faults that only make something late.
pub fn delays() -> impl Strategy<Value = Vec<Fault>> {
    use Kind::*;
    let kinds = &[SlowGpu, StalledGpu, StalledWorker, StalledWire, StoppedProgram, Outage, Outage];
    use Trouble::*;
    let troubles = select(&[Loss, Loss, Duplication, Reordering, Damage, Narrow]).prop_map(Network);
    (vec(fault(select(kinds)), 0..4), vec(fault(troubles), 0..4)).prop_map(|(a, b)| [a, b].concat())
}

/// Half of all sessions have none of these. Some of the relay's are repaired, and excuse no error.
pub fn harm() -> impl Strategy<Value = Vec<Fault>> {
    use Kind::*;
    let kind = || {
        fault(prop_oneof![
            2 => (0..=1000_usize).prop_map(|place| Relay(Attack::Flip(place))),
            2 => (0..=1000_usize).prop_map(|place| Relay(Attack::Cut(place))),
            4 => select(&[Attack::Replay, Attack::Drop, Attack::Swap, Attack::Shorten]).prop_map(Relay),
            7 => select(&[Splice, Bus, Bus, DeadWorker, GpuFault, RefusedLaunch, Expiry]),
        ])
    };
    prop_oneof![5 => Just(Vec::new()), 4 => vec(kind(), 1), 1 => vec(kind(), 2..4)]
}

/// With delays and harm, or with delays alone.
pub fn scenario(
    scale: Scale,
    modes: &'static [Mode],
    harm: impl Strategy<Value = Vec<Fault>>,
) -> impl Strategy<Value = Scenario> {
    (setting(scale, modes), program(scale), delays(), harm).prop_map(
        |(setting, mut program, delays, harm)| {
            program.has_kernels |=
                harm.iter().any(|fault| matches!(fault.kind, Kind::RefusedLaunch));
            Scenario { setting, program, faults: [delays, harm].concat() }
        },
    )
}

fn fault(kind: impl Strategy<Value = Kind>) -> impl Strategy<Value = Fault> {
    (kind, 0..24_u32, 1..12_u32, any::<(u8, u8)>())
        .prop_map(|(kind, at, lasts, (gpu, wire))| Fault { kind, at, lasts, gpu, wire })
}
