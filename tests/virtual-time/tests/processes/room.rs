//! Copies and events beside grids that fill the GPU.

use std::time::Duration;

use evenbeat_backend_sim::SimConfig;
use evenbeat_core::client::{Diagnostic, WaitReason};
use evenbeat_core::device::{Device, GpuId, Region};
use evenbeat_core::failure::Failure;
use evenbeat_core::limits::ROOM_WAIT;
use evenbeat_core::program::{GpuOp, Op, Request, StreamId};
use evenbeat_sim_session::cpu::Costs;
use evenbeat_sim_session::sim::{SimSession, ms};

use crate::{diagnostics, for_minutes, for_minutes_on, with_slow_gpu, work};

const GPU: GpuId = GpuId(0);
/// More than it takes to notice a stream that stands still, and to tell the user.
const NOTICED: Duration = Duration::from_secs(25);

#[test]
fn a_copy_that_has_no_room_is_named_once_and_goes_on_when_it_has() {
    let mut sim = for_minutes();
    let [copies, helper] = [(); 2].map(|()| sim.stream());
    let gate = sim.allocate(8);
    fill(&mut sim, 256, gate);
    sim.run_to(sim.now + NOTICED);
    assert_eq!(diagnostics(&mut sim), [], "nothing waits for the grid but its own stream");
    let bytes = vec![7; (64 << 10) + 1];
    let large = sim.allocate(bytes.len() as u64);
    sim.upload(copies, large, &bytes);
    sim.run_to(sim.now + 2 * NOTICED);
    assert_eq!(diagnostics(&mut sim), [Diagnostic::Waiting(WaitReason::Room)]);
    sim.upload(helper, gate, &[1; 8]);
    assert!(sim.read(copies, large) == bytes);
}

#[test]
fn a_wait_that_never_gets_room_fails_by_name_and_the_next_process_works() {
    let mut sim = for_minutes();
    let [other, helper] = [(); 2].map(|()| sim.stream());
    let [first_gate, gate] = [(); 2].map(|()| sim.allocate(8));
    sim.launch(other, "probe_wait", 1024, &[first_gate.addr.0]);
    sim.run_to(sim.now + ms(2000));
    fill(&mut sim, 256, gate);
    sim.run_to(sim.now + ms(4000));
    // That kernel ends, and a block of the grid takes its place.
    sim.upload(helper, first_gate, &[1; 8]);
    let start = sim.now;
    sim.run_to(start + ROOM_WAIT - ms(4000));
    assert_eq!(sim.process.failure, None);
    sim.run_to(start + ROOM_WAIT + NOTICED);
    assert_eq!(sim.process.failure, Some(Failure::NoRoom));
    sim.kill_process();
    sim.next_process();
    work(&mut sim);
}

#[test]
fn long_kernels_that_leave_room_are_left_alone() {
    let mut sim = for_minutes();
    let [other, helper] = [(); 2].map(|()| sim.stream());
    let first_gate = sim.block(other);
    let gate = sim.allocate(8);
    let blocks = sim.nodes[0].bus.info().compute_units + 1;
    fill(&mut sim, blocks, gate);
    sim.run_to(sim.now + ROOM_WAIT + 2 * NOTICED);
    assert_eq!((diagnostics(&mut sim), &sim.process.failure), (vec![], &None));
    [first_gate, gate].into_iter().for_each(|gate| _ = sim.upload(helper, gate, &[1; 8]));
    sim.settle_all();
}

#[test]
fn with_no_reserved_unit_a_grid_that_may_be_waiting_to_print_fails_by_name() {
    for prints in [false, true] {
        let mut sim = for_minutes_on(SimConfig { compute_units: 2, ..SimConfig::default() });
        assert_eq!(sim.nodes[0].bus.info().reserved_units, 0);
        if prints {
            sim.load(crate::speaker::code("room")).unwrap();
        }
        let gate = sim.allocate(8);
        fill(&mut sim, 256, gate);
        sim.run_to(sim.now + ms(2000));
        // The worker's queue fills behind the grid, and its next call does not return.
        sim.nodes[0].cpu.costs.set(Costs { poll: 2 * ROOM_WAIT, ..Costs::default() });
        sim.run_to(sim.now + ROOM_WAIT + NOTICED);
        assert_eq!(sim.process.failure, prints.then_some(Failure::NoRoom));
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
