//! New workers after a fault, a death or an orphan's kernel. Every test here also fails if any key and
//! nonce are used twice.

use std::time::Duration;

use evenbeat_backend_sim::SimConfig;
use evenbeat_core::client::{Diagnostic, RunId, WaitReason};
use evenbeat_core::device::{Device, Extent, GpuId, Region};
use evenbeat_core::failure::Failure;
use evenbeat_core::length::Length;
use evenbeat_core::params::{EPOCH_BYTES, Mode, SessionParams};
use evenbeat_core::program::{HOST_ADDRESSES, Mapping, Notice, Question, Request, StreamId};
use evenbeat_core::restart::Generation;
use evenbeat_sim_session::nonces;
use evenbeat_sim_session::process::NOWHERE;
use evenbeat_sim_session::sim::{MODES, SimSession, ms, params};

use crate::{diagnostics, work};

/// Ways for a busy process to leave its last GPU unusable.
const HARMS: [fn(&mut SimSession); 4] = [fault, kill_worker, refuse_launch, leave_a_kernel];

fn fault(sim: &mut SimSession) {
    let stream = sim.stream_on(GpuId(sim.nodes.len() as u8 - 1));
    sim.launch(stream, "probe_places", 1, &[0, NOWHERE.0, 0, 0]);
    await_failure(sim);
}

fn kill_worker(sim: &mut SimSession) {
    sim.nodes.last_mut().unwrap().worker = None;
    await_failure(sim);
}

fn refuse_launch(sim: &mut SimSession) {
    sim.nodes[0].bus.refuses_launches = true;
    await_failure(sim);
    sim.nodes[0].bus.refuses_launches = false;
}

fn leave_a_kernel(sim: &mut SimSession) {
    let stream = sim.stream_on(GpuId(sim.nodes.len() as u8 - 1));
    sim.block(stream);
    sim.run_to(sim.now + ms(30));
    sim.kill_process();
}

fn await_failure(sim: &mut SimSession) -> Failure {
    sim.run_until(|sim| sim.process.failure.is_some());
    sim.process.failure.clone().unwrap()
}

/// A process floods and comes to harm, and the next is attached.
fn come_to(harm: fn(&mut SimSession), sim: &mut SimSession) {
    sim.load_probe();
    sim.flood(40);
    sim.run_to(sim.now + ms(25));
    harm(sim);
    sim.next_process();
}

/// Another process faults while the present one is idle.
fn see_a_fault(sim: &mut SimSession) {
    let idle = sim.next_process();
    sim.load_probe();
    fault(sim);
    sim.process = idle;
}

fn new(mode: Mode) -> SimSession {
    SimSession::new(params(mode, 2, Length::Ladder))
}

fn generations(sim: &SimSession) -> Vec<Generation> {
    sim.nodes.iter().map(|node| node.generation).collect()
}

#[test]
fn each_next_process_works_and_the_wire_shows_none_of_it() {
    for (mode, gpus, servers) in MODES.into_iter().flat_map(|it| [(it, 1, 1), (it, 2, 2)]) {
        let length = if mode.pads_wire() { Length::Fixed(ms(2500)) } else { Length::Ladder };
        let params = SessionParams { gpus, ..params(mode, 2, length) };
        let start = || SimSession::with_servers(params.clone(), servers, &SimConfig::default());
        let mut sim = start();
        sim.poll_every(ms(1));
        for harm in HARMS {
            come_to(harm, &mut sim);
            work(&mut sim);
        }
        assert_eq!(generations(&sim), vec![Generation(4); sim.nodes.len()], "{mode}");
        if mode.pads_wire() {
            sim.finish();
            let mut idle = start();
            idle.finish();
            assert!(sim.wire_trace() == idle.wire_trace(), "{mode}, {gpus}");
        }
    }
}

#[test]
fn each_worker_has_keys_of_its_own_and_a_clear_arena() {
    let mut sim = SimSession::new(SessionParams {
        epoch_bytes: EPOCH_BYTES,
        gpus: 2,
        ..new(Mode::Encrypted).params
    });
    work(&mut sim);
    let (_, mut keys) = nonces::census();
    for _ in 0..20 {
        come_to(fault, &mut sim);
        let stream = sim.stream();
        let used = sim.allocate(20_000);
        assert_eq!(sim.read(stream, used), [0; 20_000]);
        work(&mut sim);
        // On each GPU: the status block's, and on two connections and a peer channel the seal's and the
        // filler's. The client uses one on each connection to the GPU that has the work.
        let (_, now) = nonces::census();
        assert_eq!(now - std::mem::replace(&mut keys, now), 2 * (1 + 2 * 3) + 2);
    }
}

#[test]
fn a_restart_comes_through_a_cut_at_any_moment() {
    for (mode, after) in MODES.into_iter().flat_map(|mode| (0..50).map(move |it| (mode, it))) {
        let params = params(mode, 2, Length::Fixed(ms(600)));
        let cut = ms(40) + ms(after) / 2..ms(60) + ms(after) / 2 + ms(after % 7);
        let mut sim = SimSession::new(params.clone());
        sim.load_probe();
        sim.flood(if mode.pads_wire() { 60 } else { 300 });
        sim.run_to(ms(42));
        assert!(!sim.process.order.whole_frontier().is_empty(), "the flood is over in {mode}");
        // Data up is lost in every case, and is repeated after the client has moved on.
        sim.links[0].up[0].network.stall = ms(42)..cut.start.max(ms(42)) + ms(1);
        sim.nodes[0].worker = None;
        sim.run_to(cut.start.min(ms(45)));
        let first = sim.next_process();
        let stream = sim.stream();
        let word = sim.allocate(8);
        let heard = sim.client.diagnostic(RunId::FIRST).is_some();
        heard.then(|| sim.upload(stream, word, &[7; 8]));
        sim.cut(0, cut.clone());
        if !heard {
            let second = std::mem::replace(&mut sim.process, first);
            await_failure(&mut sim);
            sim.process = second;
            sim.upload(stream, word, &[7; 8]);
        }
        assert_eq!(sim.read(stream, word), [7; 8], "{mode}, {after}");
        work(&mut sim);
        if mode.pads_wire() && cut.start >= ms(45) {
            sim.finish();
            let mut idle = SimSession::new(params);
            idle.cut(0, cut);
            idle.finish();
            assert!(sim.wire_trace() == idle.wire_trace(), "{mode}, {after}");
        }
    }
}

#[test]
fn no_worker_starts_until_a_process_needs_one() {
    let mut sim = new(Mode::Encrypted);
    come_to(fault, &mut sim);
    sim.allocate(8);
    sim.run_to(ms(300));
    assert_eq!(generations(&sim), [Generation(0)]);
    assert!(matches!(diagnostics(&mut sim)[..], [Diagnostic::OtherFailed(Failure::Fault(..))]));
    assert_eq!(sim.client.program_error(RunId::FIRST), None);
}

#[test]
fn a_process_fails_with_the_cause_when_it_would_use_memory_that_it_lost() {
    let mut sim = new(Mode::Encrypted);
    sim.client.follow(sim.process.id.unwrap());
    let (stream, word) = lose_a_word(&mut sim);
    sim.run_to(sim.now + ms(50));
    assert_eq!((&sim.process.failure, sim.client.program_error(RunId::FIRST)), (&None, None));
    sim.download(stream, word);
    let failure = await_failure(&mut sim);
    assert!(matches!(&failure, Failure::Lost(why) if why.contains("probe_places")), "{failure}");
    assert_eq!(sim.client.program_error(RunId::FIRST), Some(&failure));
}

#[test]
fn a_process_that_has_lost_nothing_or_has_freed_it_goes_on() {
    let mut sim = new(Mode::Encrypted);
    let (stream, word) = lose_a_word(&mut sim);
    sim.request(Request::Free(word.addr));
    sim.load_probe();
    let unused = sim.allocate(8);
    see_a_fault(&mut sim);
    see_a_fault(&mut sim);
    sim.launch(stream, "probe_places", 1, &[9, unused.addr.0, 0, 0]);
    assert_eq!(sim.read(stream, unused), 9_u64.to_le_bytes());
    // Now its module's variable may have changed.
    sim.request(Request::Free(unused.addr));
    see_a_fault(&mut sim);
    sim.launch(stream, "probe_count", 1, &[]);
    assert!(matches!(await_failure(&mut sim), Failure::Lost(_)));
}

/// The present process has a word with data, and then another faults.
fn lose_a_word(sim: &mut SimSession) -> (StreamId, Region) {
    let stream = sim.stream();
    let word = sim.allocate(8);
    sim.upload(stream, word, &[7; 8]);
    sim.settle_all();
    see_a_fault(sim);
    (stream, word)
}

#[test]
fn a_process_goes_on_beside_what_it_lost_until_it_uses_that_in_any_way() {
    let uses: [fn(&mut SimSession, StreamId, Region); 3] = [
        |sim, stream, lost| _ = sim.upload(stream, lost, &[1; 8]),
        |sim, stream, lost| _ = sim.launch(stream, "probe_wait", 1, &[lost.addr.0]),
        // Its first thread writes to a word of the arena that is sound, and its last to this one.
        |sim, stream, lost| {
            _ = sim.launch(stream, "probe_places", 64, &[1, lost.addr.0 - 8 * 63, 0, 0])
        },
    ];
    for (misuse, restarts) in uses.into_iter().zip([2, 2, 3]) {
        let mut sim = new(Mode::Encrypted);
        let page = sim.nodes[0].bus.info().page_bytes;
        let before = sim.allocate(page);
        let stream = sim.stream();
        let lost = sim.allocate(8);
        sim.request(Request::Free(before.addr));
        sim.upload(stream, lost, &[7; 8]);
        sim.settle_all();
        see_a_fault(&mut sim);
        see_a_fault(&mut sim);
        work(&mut sim);
        misuse(&mut sim, stream, lost);
        let failure = await_failure(&mut sim);
        assert!(matches!(&failure, Failure::Lost(why) if why.contains("at 0x10")), "{failure}");
        sim.next_process();
        work(&mut sim);
        assert_eq!(generations(&sim), [Generation(restarts)]);
    }
}

#[test]
fn the_arena_is_whole_again_once_what_was_lost_is_freed_or_its_process_has_gone() {
    for frees in [false, true] {
        let mut sim = new(Mode::Encrypted);
        let free_bytes = |sim: &mut SimSession| sim.ask(Request::FreeBytes(Question(0), GpuId(0)));
        let all = free_bytes(&mut sim);
        let (_, lost) = lose_a_word(&mut sim);
        sim.load_probe();
        assert_ne!(free_bytes(&mut sim), all);
        if frees {
            sim.request(Request::Free(lost.addr));
        } else {
            sim.kill_process();
            sim.next_process();
        }
        sim.run_to(sim.now + ms(100));
        assert_eq!(free_bytes(&mut sim), all);
        work(&mut sim);
    }
}

#[test]
fn a_process_that_lost_much_fails_at_its_next_work_of_any_kind() {
    let mut sim = new(Mode::Encrypted);
    sim.allocate(40 << 20);
    let (stream, _) = lose_a_word(&mut sim);
    let new = sim.allocate(8);
    sim.upload(stream, new, &[1; 8]);
    assert!(matches!(await_failure(&mut sim), Failure::Lost(_)));
}

#[test]
fn a_mapping_of_host_memory_is_answered_after_a_fault() {
    let mut sim = new(Mode::Encrypted);
    come_to(fault, &mut sim);
    let extent = Extent { addr: HOST_ADDRESSES.addr, len: 8 };
    let answer = sim.ask(Request::Map(Question(0), GpuId(0), extent));
    assert_eq!(answer, Notice::Mapped(Question(0), Mapping::Done));
}

#[test]
fn an_orphans_kernel_that_ends_in_time_costs_nobody_anything() {
    let mut sim = new(Mode::Encrypted);
    sim.load_probe();
    let stream = sim.stream();
    (0..500).for_each(|_| _ = sim.launch(stream, "probe_count", 1, &[]));
    sim.kill_process();
    sim.next_process();
    work(&mut sim);
    assert_eq!(generations(&sim), [Generation(0)]);
}

#[test]
fn an_orphans_kernel_is_stopped_later_if_that_costs_a_process_its_memory() {
    let mut sim = new(Mode::Encrypted);
    let stream = sim.stream();
    let word = sim.allocate(8);
    sim.upload(stream, word, &[7; 8]);
    sim.settle_all();
    let holder = sim.next_process();
    come_to(leave_a_kernel, &mut sim);
    let next = std::mem::replace(&mut sim.process, holder);
    sim.run_to(Duration::from_secs(3));
    assert_eq!(sim.read(stream, word), [7; 8]);
    let holder = std::mem::replace(&mut sim.process, next);
    work(&mut sim);
    assert!(sim.now > Duration::from_secs(10));
    assert_eq!(diagnostics(&mut sim), [Diagnostic::Waiting(WaitReason::Orphan)]);
    sim.process = holder;
    sim.download(stream, word);
    assert!(await_failure(&mut sim).to_string().contains("left a kernel running"));
}

#[test]
fn a_worker_that_cannot_start_fails_those_who_wait_and_the_next_process_tries_again() {
    let mut sim = new(Mode::Encrypted);
    let refusal = Failure::WorkerDied("there is no memory".into());
    sim.nodes[0].refuses_restarts = Some(refusal.clone());
    come_to(fault, &mut sim);
    let stream = sim.stream();
    let word = sim.allocate(8);
    sim.download(stream, word);
    assert_eq!(await_failure(&mut sim), refusal);
    sim.nodes[0].refuses_restarts = None;
    sim.next_process();
    work(&mut sim);
    assert_eq!(generations(&sim), [Generation(2)]);
}

#[test]
fn tampering_on_the_bus_still_ends_the_whole_session() {
    let mut sim = new(Mode::Encrypted);
    come_to(
        |sim| {
            sim.nodes[0].bus.corrupts = true;
            await_failure(sim);
        },
        &mut sim,
    );
    assert!(matches!(sim.process.failure, Some(Failure::Integrity(_))));
}
