//! Random whole sessions with faults, each made from one seed.

mod properties;
mod reference;
mod scenario;
mod session;

use std::collections::BTreeMap;
use std::ops::Range;
use std::panic::catch_unwind;
use std::sync::Mutex;
use std::thread;

use evenbeat_sim_session::nonces;
use evenbeat_sim_session::process::noise;
use evenbeat_sim_session::sim::MODES;
use proptest::strategy::{Strategy, ValueTree};
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};

use self::scenario::{Action, Scale, Scenario};
use self::session::Session;

const SMALL: Scale =
    Scale { steps: 16, streams: 4, buffers: 3, connections: 2, burst: 12, rarity: 8 };
const SEEDS: Range<u64> = 0..2000;
const MOST_FAILURES: usize = 5;
/// Modes, transports, faults, outcomes and the rest: each row of the tally.
const ROWS: usize = MODES.len() + 3 + 23 + 7 + 9;

fn scenario(strategy: &impl Strategy<Value = Scenario>, seed: u64) -> Scenario {
    let rng = TestRng::from_seed(RngAlgorithm::XorShift, &noise(seed, 16));
    let config = Config { failure_persistence: None, ..Config::default() };
    strategy.new_tree(&mut TestRunner::new_with_rng(config, rng)).unwrap().current()
}

/// Returns the rows of the tally that the session counts in, and the session itself.
fn simulate(scenario: &Scenario) -> (Vec<(&'static str, String)>, Session) {
    let mut session = Session::new(scenario);
    let outcome = session.run(&scenario.program);
    let recovered = session.run_again(&scenario.program);
    session.drain();
    session.end();
    let nodes = &session.sim.nodes;
    let [transport, _] = scenario.setting.transports();
    let traits = [
        ("several GPUs", nodes.len() > 1),
        (
            "a cached graph",
            scenario.program.steps.iter().any(|step| matches!(step.action, Action::CachedGraph(_))),
        ),
        ("the right result after a restart", recovered),
        ("kernels", scenario.program.has_kernels),
        ("a slot reused", nodes.iter().any(|node| node.bus.monitor.as_ref().unwrap().reuses > 0)),
        ("a key of records rotated", nonces::census().0 == 16),
        ("a key of packets rotated", nonces::packet_census().0 == 1024),
        ("a change of transport", session.sim.wires().any(|wire| wire.transport() != transport)),
        (
            "a fence found late",
            nodes.iter().any(|node| node.bus.unreached > 0)
                && scenario.setting.params.mode.pads_bus(),
        ),
    ];
    let outcome = outcome
        .map_or_else(|failure| format!("error: {}", session::name(&failure)), |()| "right".into());
    let mut rows = vec![("mode", scenario.setting.params.mode.to_string()), ("outcome", outcome)];
    rows.push(("transport", format!("{transport:?}")));
    rows.extend(session.met.iter().map(|&fault| ("met", fault.into())));
    rows.extend(traits.into_iter().filter(|(_, has)| *has).map(|(name, _)| ("had", name.into())));
    (rows, session)
}

/// `EVENBEAT_TEST_SEEDS` gives other seeds: a range, as `0..1000000`, or one, which is then shown.
#[test]
fn every_session_ends_in_the_right_result_or_an_error() {
    let seeds = std::env::var("EVENBEAT_TEST_SEEDS").map_or(SEEDS, |text| {
        let number = |text: &str| text.parse::<u64>().expect("a seed, or a range such as 0..1000");
        text.split_once("..")
            .map_or_else(|| number(&text)..number(&text) + 1, |(from, to)| number(from)..number(to))
    });
    let left = Mutex::new(seeds.clone());
    let found = Mutex::new((BTreeMap::<_, u64>::new(), Vec::new()));
    let search = || {
        let strategy = scenario::scenario(SMALL, &MODES, scenario::harm());
        for seed in std::iter::from_fn(|| left.lock().unwrap().next()) {
            let scenario = scenario(&strategy, seed);
            if seeds.end - seeds.start == 1 {
                println!("{scenario:#?}");
            }
            let outcome = catch_unwind(|| simulate(&scenario).0);
            let (tally, failed) = &mut *found.lock().unwrap();
            match outcome {
                Ok(rows) => rows.into_iter().for_each(|row| *tally.entry(row).or_default() += 1),
                Err(_) => failed.push(seed),
            }
            if failed.len() >= MOST_FAILURES {
                return;
            }
        }
    };
    let cores = thread::available_parallelism().map_or(1, usize::from);
    thread::scope(|scope| (0..cores).for_each(|_| _ = scope.spawn(search)));
    let (tally, failed) = found.into_inner().unwrap();
    assert!(failed.len() < MOST_FAILURES, "seeds {failed:?} failed, and the search stopped there");
    tally.iter().for_each(|((group, name), count)| println!("{count:>9} {group}: {name}"));
    assert!(failed.is_empty(), "seeds {failed:?} failed");
    println!("{:>9} passed: {seeds:?}", seeds.end - seeds.start);
    // Work that is lost with another process's worker is too rare here to count on.
    let rows = tally.keys().filter(|(_, name)| name != "error: lost").count();
    assert!(seeds != SEEDS || rows == ROWS, "some fault or outcome never came about");
}

#[test]
fn a_seed_replays_to_the_byte() {
    let strategy = scenario::scenario(SMALL, &MODES, scenario::harm());
    let history = |seed| {
        let (rows, Session { sim, .. }) = simulate(&scenario(&strategy, seed));
        let packets: Vec<_> = sim.wires().map(|wire| wire.log.clone()).collect();
        (rows, packets, sim.bus_trace())
    };
    for seed in 0..50 {
        assert!(
            history(seed) == history(seed) && history(seed) != history(seed + 1),
            "seed {seed}"
        );
    }
}
