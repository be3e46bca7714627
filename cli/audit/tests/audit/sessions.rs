//! The attack on whole sessions under virtual time: it beats `baseline`, fails against `encrypted`,
//! and succeeds again when any one defence is taken away.

use std::process::Command;
use std::time::Duration;

use evenbeat_audit::SeededRng;
use evenbeat_audit::attack::{Finding, attack};
use evenbeat_audit::simulated::{Session, Simulated};
use evenbeat_audit::trace::{Batch, Channel, Observation, Observer};
use evenbeat_audit::trials::{Plan, record, time_inputs};
use evenbeat_audit::victims::{Gpu, Victim};
use evenbeat_backend_sim::SimConfig;
use evenbeat_core::device::{Builtin, Direction};
use evenbeat_core::params::{Mode, SessionParams};
use evenbeat_core::rate::{Rate, Rates};
use evenbeat_core::schedule::Schedule;
use evenbeat_sim_session::sim::SimSession;
use rand::SeedableRng;

const TICK: Duration = Duration::from_micros(500);
const WINDOW: Duration = Duration::from_millis(20);
const UP: Channel = Channel::Wire(0, Direction::Up);

fn params(mode: Mode) -> SessionParams {
    let mut schedule =
        Schedule { launches: 64, opening: WINDOW, ..Schedule::preset("wan").unwrap() };
    for lane in [&mut schedule.commands, &mut schedule.up, &mut schedule.down] {
        (lane.interval, lane.record) = (TICK, 8 << 10);
    }
    // A window then holds a whole number of datagrams, so that every trial can be alike to the nanosecond.
    let rates = Some(Rates::both(Rate::megabits(250)));
    SessionParams { mode, schedule, rates, ..SessionParams::default() }
}

fn trials(mut testbed: Simulated, mode: Mode) -> Batch {
    let rng = &mut SeededRng::seed_from_u64(1);
    time_inputs(&mut testbed, 2, rng).unwrap();
    let plan = Plan { params: &params(mode), inputs: 2, window: WINDOW, rounds: 30 };
    let (batch, outcome) = record(Box::new(testbed), &plan, rng, || true);
    outcome.unwrap();
    batch
}

fn findings(batch: &Batch) -> [Finding; 2] {
    Observer::ALL.map(|observer| attack(&[batch], observer, WINDOW).unwrap())
}

#[test]
fn each_victim_gives_its_secret_away_in_baseline_and_not_in_encrypted() {
    for (victim, mode) in Victim::ALL[..3]
        .iter()
        .flat_map(|victim| [(victim, Mode::Baseline), (victim, Mode::Encrypted)])
    {
        let testbed = Simulated::start(victim, &params(mode), &SimConfig::default()).unwrap();
        let batch = trials(testbed, mode);
        assert!(batch.trials().all(|trial| !trial.overran && !trial.observations.is_empty()));
        for found in findings(&batch) {
            let as_expected = match mode {
                Mode::Baseline => found.leak && found.accuracy >= 0.9,
                _ => !found.leak && found.features == 0,
            };
            assert!(as_expected, "{} in {mode}: {found:?}", victim.name);
        }
    }
}

#[test]
fn padding_alone_or_cover_alone_does_not_pass() {
    // What a `batched` client sends is gathered into a packet a tick, with or without each defence.
    let testbed = Simulated::start(&Victim::ALL[1], &params(Mode::Batched), &SimConfig::default());
    let bare = trials(testbed.unwrap(), Mode::Batched);
    let tick = TICK.as_nanos() as u64;

    let leaks_with = |padding: bool, cover: bool| {
        let mut batch = bare.clone();
        for trial in batch.rounds.iter_mut().flatten() {
            let packet = |index: u64| {
                let sent = trial.observations.iter().filter(|seen| seen.channel == UP);
                let in_tick = sent.filter(|seen| seen.time / tick == index);
                let content: u32 = in_tick.map(|seen| seen.bytes).sum();
                let bytes = if padding { 16 << 10 } else { 64 + content };
                let time = index * tick;
                (cover || content > 0).then_some(Observation { time, channel: UP, bytes, took: 0 })
            };
            trial.observations = (0..WINDOW.as_nanos() as u64 / tick).filter_map(packet).collect();
        }
        attack(&[&batch], UP.observer(), WINDOW).unwrap().leak
    };
    assert!(leaks_with(false, true), "without padding");
    assert!(leaks_with(true, false), "without cover");
    assert!(!leaks_with(true, true));
}

#[test]
fn without_no_ops_the_bus_shows_the_launches() {
    let mut sim = SimSession::new(params(Mode::Encrypted));
    sim.nodes[0].bus.flaw = Some(|kernel| (!matches!(kernel, Builtin::NoOp)).then_some(kernel));
    let batch = trials(Simulated::of_victim(&Victim::ALL[1], sim).unwrap(), Mode::Encrypted);
    assert_eq!(findings(&batch).map(|found| found.leak), [false, true]);
}

#[test]
fn without_reserved_units_the_bus_shows_how_long_a_kernel_runs() {
    // The simulator reserves an eighth of its units, so the program has seven either way.
    for (compute_units, reserved) in [(8, 1), (7, 0)] {
        let config = SimConfig { compute_units, ..SimConfig::default() };
        let mut session =
            Session::new(SimSession::with_gpu(params(Mode::Encrypted), &config)).unwrap();
        assert_eq!(session.info().reserved_units, reserved);
        session.load(include_bytes!("../../src/victims/built/kernels.gfx90a.hsaco")).unwrap();
        session.blocks = 28;
        let [zeros, out] = [1 << 20, 4096].map(|bytes| session.allocate(bytes).unwrap());
        let testbed = Simulated::new(session, move |gpu, input, _| {
            let inputs = [1, 80][input];
            gpu.launch("sparse_layer", 1024, &[zeros.0, inputs, zeros.0, out.0, 1024, 0])?;
            gpu.read(out, &mut [0; 4])
        });
        let leaks = findings(&trials(testbed, Mode::Encrypted)).map(|found| found.leak);
        assert_eq!(leaks, [false, reserved == 0]);
    }
}

#[test]
fn the_victims_code_matches_its_source() {
    let mut check = Command::new("../../kernels/build.sh");
    let output = check.args(["--check", "src/victims/kernels.hip", "src/victims/built"]).output();
    let output = output.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}
