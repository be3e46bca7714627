//! Simulated time: when work takes effect, and what it waits for.

use std::time::Duration;

use aes_gcm::aead::Aead;
use aes_gcm::{Aes256Gcm, KeyInit};
use evenbeat_backend_sim::SimConfig;
use evenbeat_core::device::{Builtin, Device, Fence, KEY_CELL_BYTES, Key, Region, Tag, TagAt};
use evenbeat_core::limits::QUEUE_DEPTH;

use crate::bench::{Bench, PROGRAM, PUMP};

#[test]
fn a_large_fill_takes_effect_over_many_calls() {
    let mut bench = Bench::new(&SimConfig::default(), None);
    let to = Region::linear(bench.alloc(1 << 30), 1 << 30);
    bench.gpu.builtin(PROGRAM, &Builtin::Fill { to, pattern: [1, 2, 3, 4] }).unwrap();
    bench.gpu.signal(PROGRAM, Fence(0)).unwrap();
    assert!(bench.gpu.advance(Duration::ZERO) > Some(Duration::ZERO));
    bench.now = Duration::from_millis(1);
    assert!(bench.gpu.advance(bench.now).unwrap() < bench.now);
    assert!(!bench.gpu.reached(Fence(0)).unwrap());
    assert_eq!(bench.download(to.addr, 5), [1, 2, 3, 4, 1]);
    assert_eq!(bench.download(to.addr.offset(1 << 29), 4), [0; 4]);
}

#[test]
fn only_an_overfull_queue_blocks() {
    let mut bench = Bench::new(&SimConfig::default(), None);
    for _ in 0..=QUEUE_DEPTH {
        bench.gpu.builtin(PROGRAM, &Builtin::NoOp).unwrap();
    }
    assert_eq!(bench.gpu.blocked(), Duration::ZERO);
    bench.gpu.builtin(PROGRAM, &Builtin::NoOp).unwrap();
    assert!(bench.gpu.blocked() > Duration::ZERO);
}

#[test]
fn a_record_of_many_chunks_seals_in_microseconds() {
    let mut bench = Bench::new(&SimConfig::default(), None);
    let (key, nonce, len) = ([7; 32], [9; 12], 100_003);
    let plain: Vec<u8> = (0..len).map(|i| (i % 251) as u8).collect();
    let (cell, from) = (bench.alloc(KEY_CELL_BYTES), bench.upload(&plain));
    let (to, scratch) = (bench.alloc(200_000), bench.alloc(4096));
    let after = TagAt { word: scratch, tag: Tag(0) };
    let seal = Builtin::Seal { cell, nonce, scratch, after, from, used: len, len, to };
    bench.gpu.builtin(PUMP, &Builtin::InstallKey { cell, key: Key(key) }).unwrap();
    bench.gpu.builtin(PUMP, &seal).unwrap();
    assert!((10..100).contains(&bench.finish(PUMP).as_micros()));
    let expected = Aes256Gcm::new(&key.into()).encrypt(&nonce.into(), &plain[..]).unwrap();
    assert!(bench.download(to, expected.len()) == expected);
}
