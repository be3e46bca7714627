//! Loads and copies beside running kernels, and modules that come and go.

use std::time::Duration;

use bytes::Bytes;
use evenbeat_backend_sim::SimConfig;
use evenbeat_core::client::{Diagnostic, WaitReason};
use evenbeat_core::device::{Device, GpuId, Region};
use evenbeat_core::length::Length;
use evenbeat_core::limits::{MODULES, QUEUES};
use evenbeat_core::params::Mode;
use evenbeat_core::program::{GpuOp, Notice, Op, Question, Request, StreamId};
use evenbeat_core::schedule::Schedule;
use evenbeat_sim_session::bus::Call;
use evenbeat_sim_session::process::PROBE;
use evenbeat_sim_session::sim::{MODES, RECORD, SimSession, ms, params};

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
fn a_copy_is_named_once_if_a_kernel_leaves_it_no_room_and_not_if_it_is_only_long() {
    for fills_gpu in [false, true] {
        // Few ticks and a slow GPU, since polling kernels are costly to simulate.
        let mut params = params(Mode::Encrypted, 1, Length::Ladder);
        let Schedule { commands, up, down, .. } = &mut params.schedule;
        [commands, up, down].into_iter().for_each(|lane| lane.interval = ms(100));
        let mut sim =
            SimSession::with_gpu(params, &SimConfig { slowdown: 100, ..SimConfig::default() });
        sim.poll_every(ms(100));
        sim.load_probe();
        let start = sim.now;
        let copies = sim.stream();
        let gate = sim.allocate(8);
        fill(&mut sim, if fills_gpu { 1024 } else { 1 }, gate);
        let bytes = vec![7; 130 * RECORD as usize];
        let large = sim.allocate(bytes.len() as u64);
        let copy = sim.upload(copies, large, &bytes);
        sim.run_to(start + Duration::from_secs(12));
        assert!(!sim.process.order.is_settled(copy));
        let expected = fills_gpu.then_some(Diagnostic::Waiting(WaitReason::Room));
        assert_eq!(diagnostics(&mut sim), Vec::from_iter(expected));
        let helper = sim.stream();
        sim.upload(helper, gate, &[1; 8]);
        assert!(sim.read(copies, large) == bytes);
    }
}

/// Starts a kernel that polls a word with so many blocks of the largest size.
fn fill(sim: &mut SimSession, blocks: u32, gate: Region) {
    let stream = sim.stream();
    let GpuOp::Launch(mut launch) = sim.kernel(GPU, "probe_wait", 1024, &[gate.addr.0]) else {
        unreachable!()
    };
    launch.grid[0] = blocks;
    sim.enqueue(stream, Op::Gpu(GpuOp::Launch(launch)));
}

/// Copies and times in a stream that has had a kernel, which then opens a gate.
fn copy_and_open(sim: &mut SimSession, stream: StreamId, gate: Region) {
    let bytes = vec![7; (64 << 10) + 1];
    let large = sim.allocate(bytes.len() as u64);
    let stamp = sim.enqueue(stream, Op::Stamp);
    sim.settle(stamp);
    sim.upload(stream, large, &bytes);
    assert!(sim.read(stream, large) == bytes);
    sim.upload(stream, gate, &[1; 8]);
    sim.settle_all();
}

/// Polling kernels are costly to simulate.
fn with_slow_gpu() -> SimSession {
    let config = SimConfig { slowdown: 10, ..SimConfig::default() };
    let mut sim = SimSession::with_gpu(params(Mode::Encrypted, 1, Length::Ladder), &config);
    sim.load_probe();
    sim
}

#[test]
fn a_grid_that_is_sized_to_fill_the_gpu_holds_up_no_copy_and_no_wait() {
    let mut sim = with_slow_gpu();
    let other = sim.stream();
    let gate = sim.allocate(8);
    let first_gate = sim.block(other);
    sim.run_to(sim.now + ms(5));
    // Its last block takes the place of the other stream's kernel, unless there is room for it.
    let info = sim.nodes[0].bus.info();
    let blocks = info.compute_units * info.unit_threads / 1024;
    fill(&mut sim, blocks, gate);
    sim.run_to(sim.now + ms(10));
    let helper = sim.stream();
    sim.upload(helper, first_gate, &[1; 8]);
    sim.settle(sim.process.order.end(other));
    copy_and_open(&mut sim, other, gate);
}

#[test]
fn a_larger_grid_that_can_poll_the_host_holds_up_no_copy_in_an_idle_stream() {
    let mut sim = with_slow_gpu();
    sim.request(Request::SharesHostMemory);
    let gate = sim.allocate(8);
    let other = sim.stream();
    sim.launch(other, "probe_count", 1, &[]);
    sim.settle_all();
    fill(&mut sim, 1024, gate);
    sim.run_to(sim.now + ms(10));
    copy_and_open(&mut sim, other, gate);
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
