//! Memory, DMA, fences and the order of work.

use evenbeat_core::device::{
    Builtin, DeviceAddr, Direction, Dma, Extent, Fence, Queue, Region, Tag, TagAt,
};
use evenbeat_core::limits::QUEUE_DEPTH;

use crate::rig::{
    PIPELINE, PROGRAM, Rig, SPARE_BUFFER, SPARE_FENCE, TRANSFERS, assert_same, queues,
};

pub fn info_matches_the_setup(rig: &mut Rig<'_>) {
    let mut totals = Vec::new();
    for asked in [None, Some(0), Some(1)] {
        rig.close();
        rig.setup.reserved_units = asked;
        let info = rig.device().info().clone();
        assert_eq!(info.reserved_units == 0, asked == Some(0), "units reserved for {asked:?}");
        assert!(info.compute_units > 0 && info.timer_khz > 0, "{info:?}");
        assert!(matches!(info.wave_size, 32 | 64) && info.max_block_threads >= 512, "{info:?}");
        assert!(!info.name.is_empty() && !info.arch.is_empty(), "{info:?}");
        assert_eq!((Some(info.arena.len), info.arena.addr.0 % 4096), (rig.setup.arena_bytes, 0));
        let private = Extent { addr: rig.device().private_memory(), len: rig.setup.private_bytes };
        let ends = |extent: Extent| extent.addr.offset(extent.len);
        assert_eq!(private.addr.0 % 256, 0);
        assert!(ends(private) <= info.arena.addr || ends(info.arena) <= private.addr);
        assert_eq!(rig.device().host_buffer(SPARE_BUFFER).len(), rig.setup.host_buffers[1]);
        let tag = rig.tag();
        rig.submit(PIPELINE, &Builtin::Progress { tag, stamp: None });
        rig.await_tag(tag);
        totals.push(info.compute_units + info.reserved_units);
    }
    assert_eq!(totals, [totals[0]; 3], "the GPU's compute units");
}

pub fn memory_starts_as_zeros(rig: &mut Rig<'_>) {
    for round in ["a first device", "the device after it"] {
        let private = Extent { addr: rig.device().private_memory(), len: rig.setup.private_bytes };
        for Extent { addr, len } in [private, rig.device().info().arena] {
            rig.expect(addr, &vec![0; len as usize], round);
            rig.run(PROGRAM, &Builtin::Fill { to: Region::linear(addr, len), pattern: [0xa5; 4] });
        }
        rig.close();
    }
}

pub fn dma_moves_exactly_its_bytes(rig: &mut Rig<'_>) {
    let buffer = SPARE_BUFFER;
    let room = rig.setup.host_buffers[1];
    let base = rig.allocate(room as u64 + 32);
    let mut gpu = rig.scribble(base, room as u64 + 32);
    for (case, queue) in queues().enumerate() {
        let len = [0, 1, room].get(case).copied().unwrap_or(rig.length(room as u64) as usize);
        for direction in [Direction::Up, Direction::Down] {
            let at = rig.below(32) as usize;
            let mut host = rig.bytes(room as u64);
            let dma = Dma { direction, buffer, addr: base.offset(at as u64), len };
            rig.device().host_buffer(buffer).copy_from_slice(&host);
            rig.device().dma(queue, dma).unwrap();
            rig.finish(queue);
            match direction {
                Direction::Up => gpu[at..][..len].copy_from_slice(&host[..len]),
                Direction::Down => host[..len].copy_from_slice(&gpu[at..][..len]),
            }
            assert_same(rig.device().host_buffer(buffer), &host, dma);
            rig.expect(base, &gpu, dma);
        }
    }
}

pub fn a_queue_runs_in_order(rig: &mut Rig<'_>) {
    const LEN: u64 = 4096;
    for queue in [PROGRAM, PIPELINE] {
        // Each step needs the one before: up, along a chain of copies, and down.
        let chain: Vec<DeviceAddr> = (0..8).map(|_| rig.allocate(LEN)).collect();
        let bytes = rig.bytes(LEN);
        let dma = |direction, addr| Dma { direction, buffer: SPARE_BUFFER, addr, len: bytes.len() };
        rig.device().host_buffer(SPARE_BUFFER)[..bytes.len()].copy_from_slice(&bytes);
        rig.device().dma(queue, dma(Direction::Up, chain[0])).unwrap();
        for pair in chain.windows(2) {
            let [from, to] = [pair[0], pair[1]].map(|addr| Region::linear(addr, LEN));
            rig.submit(queue, &Builtin::Copy { from, to });
            rig.submit(queue, &Builtin::Fill { to: from, pattern: [0xff; 4] });
        }
        rig.submit(queue, &Builtin::Fill { to: Region::linear(chain[7], 4), pattern: *b"last" });
        rig.device().dma(queue, dma(Direction::Down, chain[7])).unwrap();
        rig.device().signal(queue, SPARE_FENCE).unwrap();
        rig.device().drain().unwrap();
        assert_eq!(rig.device().reached(SPARE_FENCE), Ok(true), "a fence after draining");
        let found = &rig.device().host_buffer(SPARE_BUFFER)[..bytes.len()];
        assert_same(found, &[b"last", &bytes[4..]].concat(), queue);
    }
}

pub fn progress_stamps_rise(rig: &mut Rig<'_>) {
    let mut tag = rig.tag();
    let stamp = rig.allocate(8);
    let mut stamps = Vec::new();
    for queue in queues() {
        tag.tag.0 += 1;
        rig.submit(queue, &Builtin::Progress { tag, stamp: Some(stamp) });
        rig.await_tag(tag);
        stamps.push(rig.read_word(stamp));
    }
    assert!(stamps[0] > 0 && stamps.is_sorted() && stamps.first() < stamps.last(), "{stamps:?}");
}

/// Holds up one queue after another, each with work behind a kernel that waits. Queues that
/// shared anything, such as a hardware channel, would stop together.
pub fn no_queue_waits_for_another(rig: &mut Rig<'_>) {
    let probe = rig.probe();
    let gate = rig.tag();
    let addr = rig.allocate(4096);
    assert_eq!(rig.device().reached(SPARE_FENCE), Ok(true), "a fence never signalled");
    let mut fences = Vec::new();
    for (queue, fence) in queues().zip((2..).map(Fence)) {
        rig.submit(queue, &Builtin::NoOp);
        for direction in [Direction::Up, Direction::Down] {
            let dma = Dma { direction, buffer: SPARE_BUFFER, addr, len: 4096 };
            rig.device().dma(queue, dma).unwrap();
        }
        rig.finish(queue);
        if queue != TRANSFERS {
            rig.launch(queue, &probe.launch("probe_wait", &[gate.word.0]));
            rig.submit(queue, &Builtin::NoOp);
            rig.device().signal(queue, fence).unwrap();
            fences.push(fence);
        }
    }
    for &fence in &fences {
        assert_eq!(rig.device().reached(fence), Ok(false), "{fence:?} behind a running kernel");
    }
    rig.submit(TRANSFERS, &Builtin::Progress { tag: gate, stamp: None });
    for fence in fences {
        rig.poll(fence, |rig| rig.device().reached(fence)).unwrap();
    }
}

/// If a submission blocked, nothing would ever open the gate.
pub fn a_full_queue_does_not_block(rig: &mut Rig<'_>) {
    let probe = rig.probe();
    let gate = rig.tag();
    let word = rig.allocate(8);
    let queue = Queue::Program(3);
    rig.launch(queue, &probe.launch("probe_wait", &[gate.word.0]));
    for count in 1..QUEUE_DEPTH {
        rig.submit(queue, &Builtin::Progress { tag: TagAt { word, tag: Tag(count) }, stamp: None });
    }
    assert_eq!(rig.read_word(word), 0, "work behind a running kernel");
    rig.submit(PIPELINE, &Builtin::Progress { tag: gate, stamp: None });
    rig.await_tag(TagAt { word, tag: Tag(QUEUE_DEPTH - 1) });
}
