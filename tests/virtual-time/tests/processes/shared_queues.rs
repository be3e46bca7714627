//! Kernels that poll for work which shares their queue.

use std::time::Duration;

use evenbeat_core::cached_graph::{Draft, parts};
use evenbeat_core::client::{Diagnostic, WaitReason};
use evenbeat_core::device::GpuId;
use evenbeat_core::failure::Failure;
use evenbeat_core::graph::Spread;
use evenbeat_core::limits::{QUEUE_WAIT, QUEUES, STRANDS};
use evenbeat_core::program::{GpuOp, Notice, Op, Point, Question, Request};
use evenbeat_sim_session::sim::SimSession;

use crate::{diagnostics, for_minutes, work};

const GPU: GpuId = GpuId(0);
const NOTICED: Duration = Duration::from_secs(15);
/// One is for copies.
const FOR_KERNELS: usize = QUEUES - 1;

#[test]
fn a_stream_too_many_fails_by_name_and_the_next_process_works() {
    for streams in [FOR_KERNELS, FOR_KERNELS + 1] {
        let mut sim = for_minutes();
        block(&mut sim, streams);
        expect(&mut sim, streams > FOR_KERNELS);
    }
}

#[test]
fn so_does_one_behind_a_wait() {
    let mut sim = for_minutes();
    let polling = sim.stream();
    sim.block(polling);
    for _ in 0..FOR_KERNELS {
        let stream = sim.stream();
        sim.enqueue(stream, Op::Wait(sim.process.order.end(polling)));
        sim.launch(stream, "probe_count", 1, &[]);
    }
    expect(&mut sim, true);
}

#[test]
fn so_does_one_behind_a_kernel_that_hides_the_end_of_a_fill() {
    let mut sim = for_minutes();
    let (stream, word) = (sim.stream(), sim.allocate(8));
    let first = sim.launch(stream, "probe_count", 1, &[]);
    sim.enqueue(stream, Op::Stamp);
    sim.enqueue(stream, Op::Gpu(GpuOp::Fill { to: word, pattern: [0; 4] }));
    sim.launch(stream, "probe_wait", 1, &[word.addr.0]);
    sim.settle(first);
    block(&mut sim, FOR_KERNELS);
    expect(&mut sim, true);
}

#[test]
fn streams_whose_kernels_keep_ending_are_left_alone() {
    let mut sim = for_minutes();
    let helper = sim.stream();
    let gates = [(); 3].map(|()| sim.allocate(8));
    for gate in gates.iter().flat_map(|gate| [gate; FOR_KERNELS]) {
        let stream = sim.stream();
        sim.launch(stream, "probe_wait", 1, &[gate.addr.0]);
    }
    for gate in gates {
        sim.run_to(sim.now + QUEUE_WAIT * 2 / 3);
        sim.upload(helper, gate, &[1; 8]);
    }
    sim.settle_all();
    assert_eq!(sim.process.failure, None);
}

#[test]
fn a_branch_too_many_fails_by_name_and_the_next_process_works() {
    for (busy, branches, is_held) in
        [(0, STRANDS, false), (0, STRANDS + 1, true), (FOR_KERNELS - 1, 2, true)]
    {
        let mut sim = for_minutes();
        block(&mut sim, busy);
        let (stream, gate) = (sim.stream(), sim.allocate(8));
        sim.launch(stream, "probe_count", 1, &[]);
        let poll = sim.kernel(GPU, "probe_wait", 1, &[gate.addr.0]);
        let spread = Spread::new(std::iter::repeat_n(&[][..], branches));
        let draft = Draft::new(&spread, std::iter::repeat_n(Some((poll, true)), branches));
        let Notice::Reserved(_, Some(cached_graph)) =
            sim.ask(Request::Reserve(Question(0), GPU, draft.shape))
        else {
            panic!("there is room")
        };
        parts(draft.steps).for_each(|part| _ = sim.enqueue(stream, Op::Write(cached_graph, part)));
        sim.enqueue(stream, Op::Gpu(GpuOp::Replay { cached_graph, lent: Default::default() }));
        expect(&mut sim, is_held);
    }
}

#[test]
fn so_does_a_node_that_its_process_has_put_another_branch_behind() {
    for (is_call, is_held) in [(false, false), (false, true), (true, true)] {
        let mut sim = for_minutes();
        let stream = sim.stream();
        sim.launch(stream, "probe_count", 1, &[]);
        let first = sim.enqueue(stream, Op::Stamp);
        sim.process.slow_calls.insert(stream);
        match is_call {
            true => _ = sim.enqueue(stream, Op::Call),
            false => _ = sim.block(stream),
        }
        let start = Point { count: if is_held { first.count } else { 0 }, stream };
        sim.request(Request::HoldsBranches(start, start.count + 1));
        expect(&mut sim, is_held);
    }
}

#[test]
fn so_does_a_dependent_launch_but_not_its_own_length() {
    for is_held in [false, true] {
        let mut sim = for_minutes();
        let (stream, gate) = (sim.stream(), sim.allocate(8));
        let first = sim.launch(stream, "probe_count", 1, &[]);
        if !is_held {
            sim.request(Request::HoldsDependants(first));
            sim.settle(first);
        }
        let polling = sim.launch(stream, "probe_wait", 1, &[gate.addr.0]);
        if is_held {
            sim.request(Request::HoldsDependants(polling));
        }
        sim.launch(stream, "probe_count", 1, &[]);
        expect(&mut sim, is_held);
    }
}

fn block(sim: &mut SimSession, streams: usize) {
    for _ in 0..streams {
        let stream = sim.stream();
        sim.block(stream);
    }
}

/// Endless kernels are left alone unless they hold other work up.
fn expect(sim: &mut SimSession, is_held: bool) {
    sim.run_to(sim.now + QUEUE_WAIT - NOTICED);
    let told = Vec::from_iter(is_held.then_some(Diagnostic::Waiting(WaitReason::Queue)));
    assert_eq!((diagnostics(sim), &sim.process.failure), (told, &None));
    sim.run_to(sim.now + 2 * NOTICED);
    assert_eq!(sim.process.failure, is_held.then_some(Failure::NoQueue));
    sim.kill_process();
    sim.next_process();
    work(sim);
}
