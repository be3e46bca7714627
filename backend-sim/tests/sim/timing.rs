//! Simulated time: when work takes effect, and what it waits for.

use std::time::Duration;

use aes_gcm::aead::Aead;
use aes_gcm::{Aes256Gcm, KeyInit};
use evenbeat_backend_sim::SimConfig;
use evenbeat_core::device::{
    Builtin, Device, Fence, KEY_CELL_BYTES, Key, ModuleId, Queue, Region, Tag, TagAt,
};
use evenbeat_core::limits::QUEUE_DEPTH;

use crate::compiler::BEHAVIOUR;
use crate::harness::{Harness, PIPELINE, PROGRAM};

#[test]
fn a_large_fill_takes_effect_over_many_calls() {
    let mut harness = Harness::new(&SimConfig::default(), None);
    let to = Region::linear(harness.alloc(1 << 30), 1 << 30);
    harness.gpu.builtin(PROGRAM, &Builtin::Fill { to, pattern: [1, 2, 3, 4] }).unwrap();
    harness.gpu.signal(PROGRAM, Fence(0)).unwrap();
    assert!(harness.gpu.advance(Duration::ZERO) > Some(Duration::ZERO));
    harness.now = Duration::from_millis(1);
    assert!(harness.gpu.advance(harness.now).unwrap() < harness.now);
    assert!(!harness.gpu.reached(Fence(0)).unwrap());
    assert_eq!(harness.download(to.addr, 5), [1, 2, 3, 4, 1]);
    assert_eq!(harness.download(to.addr.offset(1 << 29), 4), [0; 4]);
}

#[test]
fn only_an_overfull_queue_blocks() {
    let mut harness = Harness::new(&SimConfig::default(), None);
    for _ in 0..=QUEUE_DEPTH {
        harness.gpu.builtin(PROGRAM, &Builtin::NoOp).unwrap();
    }
    assert_eq!(harness.gpu.blocked(), Duration::ZERO);
    harness.gpu.builtin(PROGRAM, &Builtin::NoOp).unwrap();
    assert!(harness.gpu.blocked() > Duration::ZERO);
}

#[test]
fn a_record_of_many_chunks_seals_in_microseconds() {
    let mut harness = Harness::new(&SimConfig::default(), None);
    let key = [7; 32];
    let nonce = [9; 12];
    let len = 100_003;
    let plain: Vec<u8> = (0..len).map(|i| (i % 251) as u8).collect();
    let cell = harness.alloc(KEY_CELL_BYTES);
    let from = harness.upload(&plain);
    let to = harness.alloc(200_000);
    let scratch = harness.alloc(4096);
    let after = TagAt { word: scratch, tag: Tag(0) };
    let seal = Builtin::Seal { cell, nonce, scratch, after, from, used: len, len, to };
    harness.gpu.builtin(PIPELINE, &Builtin::InstallKey { cell, key: Key(key) }).unwrap();
    harness.gpu.builtin(PIPELINE, &seal).unwrap();
    assert!((10..100).contains(&harness.finish(PIPELINE).unwrap().as_micros()));
    let expected = Aes256Gcm::new(&key.into()).encrypt(&nonce.into(), &plain[..]).unwrap();
    assert!(harness.download(to, expected.len()) == expected);
}

#[test]
fn kernels_take_time_by_what_they_execute() {
    let mut harness = Harness::with_code(&SimConfig::default(), None, &BEHAVIOUR);
    let out = harness.alloc(4096).0;
    let [short, long] =
        [10_000, 30_000].map(|steps| harness.kernel("compute", 2, 64, &[out, steps]));
    let alone = harness.run(&short).unwrap();
    assert!((2.9..3.1).contains(&harness.run(&long).unwrap().div_duration_f64(alone)));
    harness.gpu.launch(Queue::Program(1), &long).unwrap();
    assert!((1.5..2.5).contains(&harness.run(&short).unwrap().div_duration_f64(alone)));
}

#[test]
fn a_kernel_reads_the_simulated_clock() {
    let mut harness = Harness::with_code(&SimConfig::default(), None, &BEHAVIOUR);
    let five_ms = 5 * u64::from(harness.gpu.info().timer_khz);
    let took = harness.run(&harness.kernel("wait", 1, 64, &[0, five_ms])).unwrap();
    assert!((5000..5020).contains(&took.as_micros()), "{took:?}");
}

/// How long the pipeline takes to fill a MiB while the program keeps every compute unit busy.
fn pipeline_beside(kernel: Option<&str>, reserved_units: u32) -> Duration {
    let mut harness = Harness::with_code(&SimConfig::default(), Some(reserved_units), &BEHAVIOUR);
    let to = Region::linear(harness.alloc(1 << 20), 1 << 20);
    if let Some(name) = kernel {
        harness.gpu.launch(PROGRAM, &harness.kernel(name, 64, 1024, &[to.addr.0, 500])).unwrap();
    }
    harness.gpu.advance(harness.now);
    harness.now += Duration::from_millis(1);
    harness.finish(PIPELINE).unwrap();
    while harness.gpu.advance(harness.now).is_some_and(|next| next <= harness.now) {}
    harness.gpu.builtin(PIPELINE, &Builtin::Fill { to, pattern: [0; 4] }).unwrap();
    harness.finish(PIPELINE).unwrap()
}

#[test]
fn reserved_units_shield_the_pipeline_from_all_but_memory_traffic() {
    let idle = pipeline_beside(None, 2);
    let slowed = |kernel, reserved| pipeline_beside(Some(kernel), reserved).div_duration_f64(idle);
    for (kernel, reserved, expected) in
        [("compute", 2, 0.9..1.1), ("stream", 2, 1.5..3.0), ("compute", 0, 20.0..1e6)]
    {
        let ratio = slowed(kernel, reserved);
        assert!(
            expected.contains(&ratio),
            "{ratio} times beside {kernel}, with {reserved} reserved"
        );
    }
}

#[test]
fn the_pipeline_keeps_up_when_the_clock_outruns_an_endless_kernel() {
    let mut harness = Harness::with_code(&SimConfig::default(), None, &BEHAVIOUR);
    let out = harness.alloc(4096).0;
    harness.gpu.launch(PROGRAM, &harness.kernel("compute", 1000, 256, &[out, u64::MAX])).unwrap();
    for _ in 0..100 {
        harness.gpu.builtin(PIPELINE, &Builtin::NoOp).unwrap();
        harness.gpu.signal(PIPELINE, Fence(0)).unwrap();
        for _ in 0..4 {
            harness.now += Duration::from_millis(1);
            harness.gpu.advance(harness.now);
        }
        assert!(harness.gpu.reached(Fence(0)).unwrap());
    }
}

#[test]
fn a_load_waits_for_submitted_work() {
    let mut harness = Harness::with_code(&SimConfig::default(), None, &BEHAVIOUR);
    let five_ms = 5 * u64::from(harness.gpu.info().timer_khz);
    harness.gpu.launch(PROGRAM, &harness.kernel("wait", 1, 64, &[0, five_ms])).unwrap();
    harness.gpu.load(ModuleId(1), &BEHAVIOUR).unwrap();
    harness.gpu.builtin(PIPELINE, &Builtin::NoOp).unwrap();
    assert_eq!(harness.finish(PIPELINE).unwrap().as_millis(), 5);
}

#[test]
fn the_seed_alone_decides_how_blocks_and_queues_interleave() {
    let race = |seed| {
        let mut harness =
            Harness::with_code(&SimConfig { seed, ..SimConfig::default() }, None, &BEHAVIOUR);
        let out = harness.alloc(4096);
        for queue in 0..3 {
            let launch = harness.kernel("race", 30, 64, &[out.0, 30 * u64::from(queue)]);
            harness.gpu.launch(Queue::Program(queue), &launch).unwrap();
        }
        harness.gpu.drain().unwrap();
        let order: Vec<u8> =
            harness.download(out.offset(4), 4 * 90).into_iter().step_by(4).collect();
        (order, harness.gpu.blocked())
    };
    let (order, _) = race(1);
    assert_eq!(race(1), race(1));
    assert_ne!(order, race(2).0);
    assert!(!order.iter().map(|block| block / 30).is_sorted());
    assert!(!order.iter().filter(|&&block| block < 30).is_sorted());
}
