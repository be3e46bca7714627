//! What a worker needs on a bus without padding, where the program has every compute unit.

use evenbeat_core::device::{Builtin, Direction, Dma, Fence, Launch, Queue, Region, Vendor};

use crate::harness::{Harness, PROGRAM, SPARE_BUFFER, SPARE_FENCE, assert_same};

const OTHER: Queue = Queue::Program(1);

fn open_direct(harness: &mut Harness<'_>) {
    harness.setup.reserved_units = Some(0);
    harness.setup.is_direct = true;
}

pub fn dma_takes_rows_at_an_offset(harness: &mut Harness<'_>) {
    open_direct(harness);
    let buffer = SPARE_BUFFER;
    let room = harness.setup.host_buffers[1] as u64;
    let base = harness.allocate(room);
    let mut gpu = harness.write_random(base, room);
    for direction in [Direction::Up, Direction::Down].repeat(4) {
        let [at, width, height, gap] = [(); 4].map(|()| 1 + harness.below(40));
        let row = Region::linear(base.offset(at), width);
        let region = Region { height, row_pitch: width + gap, ..row };
        let dma = Dma { direction, buffer, offset: harness.below(100) as usize, region };
        let mut host = harness.bytes(room);
        harness.device().host_buffer(buffer).copy_from_slice(&host);
        harness.device().dma(PROGRAM, dma).unwrap();
        harness.finish(PROGRAM);
        let rows = host[dma.host_bytes()].chunks_mut(width as usize);
        for (on_host, run) in rows.zip(region.runs(0, region.bytes())) {
            let on_gpu = &mut gpu[(run.addr.0 - base.0) as usize..][..on_host.len()];
            match direction {
                Direction::Up => on_gpu.copy_from_slice(on_host),
                Direction::Down => on_host.copy_from_slice(on_gpu),
            }
        }
        assert_same(harness.device().host_buffer(buffer), &host, dma);
        harness.expect(base, &gpu, dma);
    }
}

pub fn a_wait_holds_a_queue_until_the_fence_as_it_was(harness: &mut Harness<'_>) {
    open_direct(harness);
    let probe = harness.probe();
    let [gate, later_gate] = [harness.allocate(8), harness.allocate(8)];
    let [from, to] = [(); 2].map(|()| Region::linear(harness.allocate(4), 4));
    harness.launch(PROGRAM, &probe.launch("probe_wait", &[gate.0]));
    harness.submit(PROGRAM, &Builtin::Fill { to: from, pattern: *b"then" });
    harness.device().signal(PROGRAM, SPARE_FENCE).unwrap();
    harness.device().wait(OTHER, SPARE_FENCE).unwrap();
    harness.submit(OTHER, &Builtin::Copy { from, to });
    harness.device().signal(OTHER, Fence(2)).unwrap();
    harness.launch(PROGRAM, &probe.launch("probe_wait", &[later_gate.0]));
    harness.device().signal(PROGRAM, SPARE_FENCE).unwrap();
    harness.expect(to.addr, &[0; 4], "work behind a wait");
    assert_eq!(harness.device().reached(Fence(2)), Ok(false), "a fence behind a wait");
    harness.write(gate, &[1]);
    harness.finish(OTHER);
    harness.expect(to.addr, b"then", "work after a wait");
    harness.write(later_gate, &[1]);
    harness.finish(PROGRAM);
}

pub fn timed_fences_give_the_time_between_them(harness: &mut Harness<'_>) {
    open_direct(harness);
    harness.setup.timed_fences = 4;
    let [first, second, third] = [1, 2, 3].map(Fence);
    for (fence, queue) in [(first, PROGRAM), (second, OTHER), (third, PROGRAM)] {
        harness.submit(queue, &Builtin::NoOp);
        harness.device().signal(queue, fence).unwrap();
        harness.poll(fence, |harness| harness.device().reached(fence)).unwrap();
    }
    let [early, late, whole, back] =
        [(first, second), (second, third), (first, third), (third, first)]
            .map(|(from, to)| harness.device().elapsed(from, to).unwrap());
    let adds_up = (early + late - whole).abs() <= 2 + whole / 100_000;
    assert!(early > 0 && late > 0 && adds_up && back == -whole, "{early}, {late}, {whole}, {back}");
}

pub fn copies_and_fills_write_the_same_bytes(harness: &mut Harness<'_>) {
    open_direct(harness);
    let base = harness.allocate(512);
    let mut gpu = harness.write_random(base, 512);
    for (at, len, pattern) in
        [(1, 7, [5; 4]), (16, 24, *b"word"), (49, 30, *b"skew"), (90, 0, [1; 4])]
    {
        let from = Region::linear(base.offset(at as u64), len as u64);
        harness.submit(PROGRAM, &Builtin::Fill { to: from, pattern });
        let to = Region { addr: from.addr.offset(259), ..from };
        harness.run(PROGRAM, &Builtin::Copy { from, to });
        gpu[at..][..len].copy_from_slice(&pattern.repeat(len)[..len]);
        gpu.copy_within(at..at + len, at + 259);
        harness.expect(base, &gpu, from);
    }
}

/// The kernel has more blocks than the GPU holds, so no other finds room until it ends.
pub fn copies_and_fences_get_past_a_kernel_that_fills_the_gpu(harness: &mut Harness<'_>) {
    open_direct(harness);
    let probe = harness.probe();
    let info = harness.device().info().clone();
    let blocks = 2 * info.compute_units * info.unit_threads / 512;
    // Of the real GPUs only NVIDIA's have time slices.
    let has_time_slices = info.vendor == Vendor::Nvidia || info.name.starts_with("evenbeat");
    for is_opened_by_kernel in [false, has_time_slices] {
        let gate = harness.tag();
        let wait = probe.launch("probe_wait", &[gate.word.0]);
        harness.launch(PROGRAM, &Launch { grid: [blocks, 1, 1], block: [512, 1, 1], ..wait });
        harness.device().signal(PROGRAM, SPARE_FENCE).unwrap();
        let addr = harness.allocate(1 << 16);
        for _ in 0..8 {
            let bytes = harness.write_random(addr, 1 << 16);
            harness.expect(addr, &bytes, "a copy beside the kernel");
        }
        assert_eq!(harness.device().reached(SPARE_FENCE), Ok(false), "the kernel's fence");
        match is_opened_by_kernel {
            true => harness.run(Queue::TIME_SLICED, &Builtin::Progress { tag: gate, stamp: None }),
            false => harness.write(gate.word, &[1]),
        }
        harness.finish(PROGRAM);
    }
}
