//! Loads and copies beside running kernels, and modules that come and go.

use std::time::Duration;

use bytes::Bytes;
use evenbeat_core::client::{Diagnostic, WaitReason};
use evenbeat_core::device::{GpuId, Region};
use evenbeat_core::length::Length;
use evenbeat_core::limits::{MODULES, QUEUES};
use evenbeat_core::params::Mode;
use evenbeat_core::program::{Notice, Op, Question, Request};
use evenbeat_sim_session::bus::Call;
use evenbeat_sim_session::process::PROBE;
use evenbeat_sim_session::sim::{MODES, SimSession, ms, params};

use crate::{diagnostics, work};

const GPU: GpuId = GpuId(0);

fn ready(mode: Mode) -> SimSession {
    let mut sim = SimSession::new(params(mode, 1, Length::Ladder));
    sim.poll_every(ms(1));
    sim.load_probe();
    sim
}

fn start_load(sim: &mut SimSession) {
    sim.request(Request::Code(GPU, Bytes::from_static(PROBE)));
    sim.request(Request::Load(Question(0), GPU));
}

fn await_load(sim: &mut SimSession) {
    sim.run_until(|sim| sim.process.answer.is_some());
    assert!(matches!(sim.process.answer.take(), Some(Notice::Loaded(_, Ok(_)))));
}

#[test]
fn a_waiting_load_lets_through_the_copy_or_the_kernel_that_a_running_kernel_needs() {
    for (mode, by_kernel) in MODES.into_iter().flat_map(|mode| [(mode, false), (mode, true)]) {
        let mut sim = ready(mode);
        let [polling, helper] = [(); 2].map(|()| sim.stream());
        let gate = sim.block(polling);
        sim.run_to(ms(40));
        start_load(&mut sim);
        sim.run_to(ms(70));
        assert_eq!((sim.read(helper, gate), &sim.process.answer), (vec![0; 8], &None));
        match by_kernel {
            true => sim.launch(helper, "probe_places", 1, &[1, gate.addr.0, 0, 0]),
            false => sim.upload(helper, gate, &[1; 8]),
        };
        await_load(&mut sim);
        assert_eq!(diagnostics(&mut sim), []);
    }
}

#[test]
fn a_process_whose_load_waits_long_behind_anothers_kernel_is_told_once_and_then_works() {
    let mut sim = ready(Mode::Encrypted);
    let [polling, helper] = [(); 2].map(|()| sim.stream());
    let gate = sim.block(polling);
    sim.run_to(ms(40));
    let first = sim.next_process();
    start_load(&mut sim);
    sim.run_to(Duration::from_secs(5));
    assert_eq!(diagnostics(&mut sim), [Diagnostic::Waiting(WaitReason::Kernels)]);
    let second = std::mem::replace(&mut sim.process, first);
    sim.upload(helper, gate, &[1; 8]);
    sim.settle_all();
    sim.process = second;
    await_load(&mut sim);
    work(&mut sim);
}

#[test]
fn copies_get_past_more_polling_kernels_than_there_are_queues() {
    for mode in MODES {
        let mut sim = ready(mode);
        let helper = sim.stream();
        let word = sim.allocate(8);
        // It is in flight as the kernels take every queue, its own too.
        sim.upload(helper, word, &[1; 8]);
        let streams: Vec<_> = (0..3 * QUEUES).map(|_| sim.stream()).collect();
        let gates: Vec<_> = streams.iter().map(|&stream| sim.block(stream)).collect();
        for gate in gates.into_iter().rev() {
            sim.upload(helper, gate, &[1; 8]);
            assert_eq!(sim.read(helper, gate), [1; 8]);
        }
        sim.settle_all();
    }
}

#[test]
fn a_polling_kernel_does_not_hide_the_end_of_the_work_before_it_in_a_shared_queue() {
    let mut sim = ready(Mode::Encrypted);
    let streams: Vec<_> = (0..2 * QUEUES).map(|_| sim.stream()).collect();
    let (short, polling) = streams.split_at(QUEUES - 1);
    let ends: Vec<_> = short.iter().map(|&it| sim.launch(it, "probe_count", 1, &[])).collect();
    polling.iter().for_each(|&stream| _ = sim.block(stream));
    ends.into_iter().for_each(|end| sim.settle(end));
}

#[test]
fn a_flood_does_not_starve_a_load() {
    let mut sim = ready(Mode::Encrypted);
    let expected = sim.flood(300);
    sim.run_to(ms(40));
    start_load(&mut sim);
    await_load(&mut sim);
    assert!(sim.check(&expected) < 30 * 15_003);
    sim.settle_all();
    assert_eq!(sim.check(&expected), 300 * 15_003);
}

#[test]
fn modules_that_are_given_up_do_not_use_up_the_session_and_each_load_starts_afresh() {
    let mut params = params(Mode::Baseline, 1, Length::Ladder);
    params.schedule.commands.record = 16 << 10;
    let mut sim = SimSession::new(params);
    let mut stream = sim.stream();
    for round in 0..2 * MODULES + 100 {
        let (module, info) = sim.load(PROBE).unwrap();
        if round % 1000 < 2 {
            let counter = info.globals.iter().find(|it| it.name == "probe_counter").unwrap().extent;
            let counter = Region::linear(counter.addr, 4);
            assert_eq!(sim.read(stream, counter), 41_u32.to_le_bytes());
            sim.upload(stream, counter, &[9; 4]);
        }
        // First one process unloads each, and then each goes with its process.
        if round < MODULES + 50 {
            sim.request(Request::Unload(GPU, module));
        } else {
            sim.settle_all();
            sim.kill_process();
            sim.next_process();
            stream = sim.stream();
        }
        sim.links[0].wires_mut().for_each(|wire| wire.log.clear());
    }
}

#[test]
fn a_module_stays_until_the_work_before_its_unload_is_done() {
    let mut sim = SimSession::new(params(Mode::Encrypted, 1, Length::Ladder));
    let (module, info) = sim.load(PROBE).unwrap();
    let counter = info.globals.iter().find(|it| it.name == "probe_counter").unwrap().extent;
    let stream = sim.stream();
    sim.process.slow_calls.insert(stream);
    sim.enqueue(stream, Op::Call);
    let (transfer, point) = sim.download(stream, Region::linear(counter.addr, 4));
    sim.request(Request::Unload(GPU, module));
    let unloads =
        |sim: &SimSession| sim.nodes[0].bus.calls.iter().filter(|it| it.1 == Call::Unload).count();
    sim.load_probe();
    assert_eq!(unloads(&sim), 0);
    sim.request(Request::Returned(stream));
    sim.settle(point);
    assert_eq!(sim.process.stored[&transfer], 41_u32.to_le_bytes());
    sim.load_probe();
    assert_eq!(unloads(&sim), 1);
}
