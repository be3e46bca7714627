//! Each promise as a property of larger random programs, and for each a broken worker that fails it.

use std::panic::{AssertUnwindSafe, catch_unwind};

use evenbeat_core::device::{Builtin, Device, DeviceAddr, Key, Queue, Region, Tag, TagAt};
use evenbeat_core::length::Length;
use evenbeat_core::limits::{QUEUE_DEPTH, QUEUES};
use evenbeat_core::params::Mode;
use evenbeat_sim_session::bus::Call;
use evenbeat_sim_session::monitor::Monitor;
use evenbeat_sim_session::nonces;
use evenbeat_sim_session::sim::{MODES, SimSession, ms, params};
use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::scenario::{self, Action, Fault, Kind, Scale, Scenario, Step};
use crate::session::Session;

const LARGE: Scale =
    Scale { steps: 60, streams: 2 * QUEUES, buffers: 24, connections: 8, burst: 60, rarity: 2 };
const PADDED: [Mode; 2] = [Mode::Managed, Mode::Encrypted];

/// Stands between a worker and its bus, and may change or drop each of our kernels.
type Flaw = fn(Builtin) -> Option<Builtin>;

/// Tries a property, and returns the sum of what it counted. `PROPTEST_CASES` and
/// `PROPTEST_RNG_SEED` choose other cases.
fn holds<S: Strategy>(cases: S, property: impl Fn(S::Value) -> u64) -> u64 {
    let mut config =
        Config { failure_persistence: None, max_shrink_iters: 500, ..Config::default() };
    if std::env::var_os("PROPTEST_CASES").is_none() {
        config.cases = 24;
    }
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(1);
    }
    let seed = config.rng_seed;
    let sum = std::cell::Cell::new(0);
    let outcome = TestRunner::new(config).run(&cases, |case| {
        sum.update(|sum| sum + property(case));
        Ok(())
    });
    outcome.unwrap_or_else(|error| panic!("seed {seed}: {error}"));
    sum.get()
}

fn delayed(modes: &'static [Mode]) -> impl Strategy<Value = Scenario> {
    scenario::scenario(LARGE, modes, Just(Vec::new()))
}

/// Runs a scenario under the monitor, and demands the right result.
fn run(scenario: &Scenario, flaw: Option<Flaw>) -> Session {
    let mut session = Session::new(scenario);
    session.sim.nodes.iter_mut().for_each(|node| node.bus.flaw = flaw);
    assert_eq!(session.run(&scenario.program), Ok(()));
    session
}

fn count(session: &Session, counted: impl Fn(&Monitor) -> u64) -> u64 {
    session.sim.nodes.iter().flat_map(|node| &node.bus.monitor).map(counted).sum()
}

/// Demands that a check fail with these words on one of the first few scenarios.
fn fails<S: Strategy>(cases: S, words: &str, check: impl Fn(S::Value)) {
    let mut runner = TestRunner::deterministic();
    let mut failures = (0..10).filter_map(|_| {
        let case = cases.new_tree(&mut runner).unwrap().current();
        let panic = catch_unwind(AssertUnwindSafe(|| check(case))).err()?;
        panic
            .downcast_ref::<&str>()
            .map(|&text| text.into())
            .or(panic.downcast_ref::<String>().cloned())
    });
    assert!(failures.any(|text| text.contains(words)), "nothing failed with {words:?}");
}

fn flaw_fails(words: &str, flaw: Flaw) {
    fails(delayed(&[Mode::Encrypted]), words, |scenario| run(&scenario, Some(flaw)).end());
}

#[test]
fn random_programs_on_many_streams_match_a_sequential_reference() {
    holds(delayed(&[Mode::Baseline]), |mut scenario| {
        for mode in MODES {
            scenario.setting.params.mode = mode;
            run(&scenario, None);
        }
        0
    });
    flaw_fails("a wrong result", |kernel| match kernel {
        Builtin::Fill { to, pattern: [a, b, c, d] } => {
            Some(Builtin::Fill { to, pattern: [b, a, c, d] })
        }
        other => Some(other),
    });
}

/// The second program also has delays of its own, and another GPU's luck. What the network does shows, so
/// both have the same one.
fn assert_alike((first, second): (Scenario, Scenario), flaw: Option<Flaw>) {
    let planned = |&fault: &Fault| match fault.kind {
        Kind::Outage => Some(Fault { kind: Kind::PlannedOutage, ..fault }),
        Kind::StalledWire => Some(Fault { kind: Kind::PlannedStall, ..fault }),
        kind => kind.is_planned().then_some(fault),
    };
    let pads_bus = first.setting.params.mode.pads_bus();
    let network: Vec<_> = first.faults.iter().filter_map(planned).collect();
    let [first, second] =
        [first.clone(), Scenario { setting: first.setting, ..second }].map(|mut scenario| {
            // A worker that is kept from running does show on the bus, whatever the program is.
            let shows = |fault: &Fault| pads_bus && matches!(fault.kind, Kind::StalledWorker);
            scenario.faults.retain(|fault| !shows(fault) && planned(fault).is_none());
            scenario.faults.extend(&network);
            scenario.setting.gpu_seed ^= scenario.program.steps.len() as u64;
            run(&scenario, flaw).sim
        });
    let end = first.now.max(second.now) + first.params.schedule.commands.interval;
    let [first, second] = [first, second].map(|mut sim| {
        // The two sessions have the same keys.
        nonces::forget();
        sim.run_to(end);
        let mut wires = sim.wire_trace();
        let mut calls = sim.bus_trace();
        wires.iter_mut().for_each(|wire| wire.retain(|&(time, _)| time < end));
        // The threat model lists a late module's load as a leak.
        calls.retain(|&(time, call)| time < end && !matches!(call, Call::Load(_)));
        (wires, calls)
    });
    assert!(first.0 == second.0, "the wires differ");
    assert!(!pads_bus || first.1 == second.1, "the buses differ");
}

#[test]
fn any_two_programs_give_identical_traces_under_one_schedule() {
    let pairs = |modes| (delayed(modes), delayed(modes));
    holds(pairs(&PADDED), |pair| {
        assert_alike(pair, None);
        0
    });
    holds(pairs(&[Mode::Wire]), |pair| {
        assert_alike(pair, None);
        0
    });
    fails(pairs(&[Mode::Batched]), "the wires differ", |pair| assert_alike(pair, None));
    fails(pairs(&PADDED), "the buses differ", |pair| assert_alike(pair, Some(without_no_ops)));
}

fn without_no_ops(kernel: Builtin) -> Option<Builtin> {
    Some(kernel).filter(|kernel| !matches!(kernel, Builtin::NoOp))
}

#[test]
fn no_tag_repeats_and_no_slot_is_overwritten_unread() {
    let reuses = holds(delayed(&PADDED), |case| count(&run(&case, None), |monitor| monitor.reuses));
    assert!(reuses > 500, "slots were reused only {reuses} times");
    flaw_fails("a tag was repeated", |mut kernel| {
        if let Builtin::CopyOut { tag, .. } = &mut kernel {
            tag.tag = Tag(tag.tag.0 | 1);
        }
        Some(kernel)
    });
    flaw_fails("a slot was overwritten unread", |mut kernel| {
        if let Builtin::CopyOut { to, .. } = &mut kernel {
            *to = DeviceAddr(to.0 & !0xff);
        }
        Some(kernel)
    });
}

#[test]
fn a_slot_whose_reader_has_yet_to_run_counts_as_unread() {
    fails(delayed(&[Mode::Encrypted]), "a slot was overwritten unread", |scenario| {
        let mut sim = Session::new(&scenario).sim;
        let bus = &mut sim.nodes[0].bus;
        let slot = bus.info().arena.addr;
        let at = |tag| TagAt { word: DeviceAddr(8), tag: Tag(tag) };
        let region = Region::linear(slot.offset(64), 16);
        let write = |tag| Builtin::CopyOut {
            from: region,
            start: 0,
            len: 16,
            to: slot,
            tag: at(tag),
            scratch: slot,
        };
        bus.builtin(Queue::Pipeline(0), &write(1)).unwrap();
        bus.builtin(
            Queue::Program(0),
            &Builtin::CopyIn { tag: at(1), from: slot, to: region, start: 0, len: 16 },
        )
        .unwrap();
        bus.builtin(Queue::Pipeline(0), &write(2)).unwrap();
    });
}

#[test]
fn every_batch_has_the_fixed_size() {
    let batches = holds(delayed(&PADDED), |mut scenario| {
        scenario.faults.retain(|fault| !matches!(fault.kind, Kind::StalledWorker));
        let session = run(&scenario, None);
        count(&session, |monitor| monitor.check_batches(&session.sim.params))
    });
    assert!(batches > 1000, "there were only {batches} batches");
    flaw_fails("has the wrong size", without_no_ops);
}

#[test]
fn no_nonce_is_used_twice_under_any_key_as_keys_rotate() {
    let keys = holds(delayed(&[Mode::Encrypted]), |scenario| {
        run(&scenario, None).end();
        let (most, keys) = nonces::census();
        assert_eq!(most, 16, "an epoch is 16 records");
        assert!(nonces::packet_census().0 <= 1024, "an epoch is 1,024 packets");
        keys as u64
    });
    assert!(keys > 1000, "there were only {keys} keys");
    flaw_fails("a nonce was used twice", |mut kernel| {
        if let Builtin::Seal { nonce, .. } = &mut kernel {
            nonce[11] &= !1;
        }
        Some(kernel)
    });
    // Every cell gets the same key at its first rotation.
    flaw_fails("a nonce was used twice", |mut kernel| {
        if let Builtin::InstallKey { key, .. } = &mut kernel {
            *key = Key([0; 32]);
        }
        Some(kernel)
    });
}

/// A flood meets a GPU that stands still, and fills its queues.
#[test]
fn bounded_queues_always_drain() {
    let full = holds(delayed(&MODES), |mut scenario| {
        let burst = Action::Burst(QUEUE_DEPTH as u32 + 100);
        let steps = &mut scenario.program.steps;
        steps.insert(0, Step { action: burst, ..steps[0] });
        let schedule = &mut scenario.setting.params.schedule;
        (schedule.launches, schedule.commands.record) = (schedule.launches * 10, 32 << 10);
        scenario.faults.push(Fault { kind: Kind::StalledGpu, at: 0, lasts: 20, gpu: 0, wire: 0 });
        let mut session = run(&scenario, None);
        session.drain();
        count(&session, |monitor| monitor.full_queues)
    });
    assert!(full > 0, "no queue filled up");
    flaw_fails("hangs", |kernel| {
        Some(kernel).filter(|kernel| !matches!(kernel, Builtin::Progress { .. }))
    });
    fails(Just(()), "a queue is too deep", |()| {
        let mut sim = SimSession::new(params(Mode::Encrypted, 1, Length::Fixed(ms(100))));
        sim.watch();
        (0..=QUEUE_DEPTH)
            .for_each(|_| sim.nodes[0].bus.builtin(Queue::Program(0), &Builtin::NoOp).unwrap());
    });
}
