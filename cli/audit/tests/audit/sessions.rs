//! The attack on whole sessions under virtual time: it beats `baseline`, fails against `encrypted`,
//! and succeeds again when any one defence is taken away.

use std::collections::BTreeSet;
use std::process::Command;
use std::time::Duration;

use evenbeat_audit::SeededRng;
use evenbeat_audit::attack::{Finding, attack};
use evenbeat_audit::simulated::{Session, Simulated};
use evenbeat_audit::trace::{Batch, Channel, Observation, Observer};
use evenbeat_audit::trials::{Plan, record, time_inputs};
use evenbeat_audit::victims::{Gpu, Victim};
use evenbeat_backend_sim::SimConfig;
use evenbeat_core::device::{Builtin, Direction, Key};
use evenbeat_core::keys::FlowSecrets;
use evenbeat_core::params::{Connection, Mode, SessionParams};
use evenbeat_core::schedule::Schedule;
use evenbeat_sim_session::nonces::Watched;
use evenbeat_sim_session::sim::SimSession;
use evenbeat_sim_session::wire::Wire;
use rand::SeedableRng;

const TICK: Duration = Duration::from_micros(500);
const WINDOW: Duration = Duration::from_millis(20);
const COMMANDS_UP: Channel = Channel::Wire(0, Direction::Up);

fn params(mode: Mode) -> SessionParams {
    let mut schedule = Schedule { launches: 64, opening: WINDOW, ..Schedule::default() };
    for lane in [&mut schedule.commands, &mut schedule.up, &mut schedule.down] {
        (lane.interval, lane.record) = (TICK, 8 << 10);
    }
    SessionParams { mode, schedule, ..SessionParams::default() }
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
    // One flow of an `encrypted` session keeps its ticks, and loses its padding and its cover.
    let mut sim = SimSession::new(params(Mode::Encrypted));
    let flow = params(Mode::Batched).flow(Connection::Commands, Direction::Up);
    let secrets = FlowSecrets::derive::<Watched>(&Key([1; 32]), 0, flow.connection, flow.direction);
    sim.nodes[0].up[0] = Wire::new(flow, &secrets, TICK / 3);
    // The simulated session's own parameters say only whether a sender may let its tick pass.
    sim.params.mode = Mode::Batched;
    let bare = trials(Simulated::of_victim(&Victim::ALL[1], sim).unwrap(), Mode::Encrypted);

    let leaks_with = |padding: bool, cover: bool| {
        let mut batch = bare.clone();
        for trial in batch.rounds.iter_mut().flatten() {
            let tick = TICK.as_nanos() as u64;
            let sent = trial.observations.iter().filter(|seen| seen.channel == COMMANDS_UP);
            let times: BTreeSet<_> = sent.map(|seen| seen.time).collect();
            let ticks =
                (times.first().unwrap() % tick..WINDOW.as_nanos() as u64).step_by(tick as usize);
            let idle = ticks.filter(|time| cover && !times.contains(time));
            let empty = |time| Observation { time, channel: COMMANDS_UP, bytes: 64, took: 0 };
            trial.observations.extend(idle.map(empty));
            trial.observations.sort_by_key(|seen| seen.time);
            for seen in
                trial.observations.iter_mut().filter(|seen| padding && seen.channel == COMMANDS_UP)
            {
                seen.bytes = flow.record_bytes() as u32;
            }
        }
        findings(&batch).map(|found| found.leak)
    };
    assert_eq!(leaks_with(false, true), [true, false], "without padding");
    assert_eq!(leaks_with(true, false), [true, false], "without cover");
    assert_eq!(leaks_with(true, true), [false, false]);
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
