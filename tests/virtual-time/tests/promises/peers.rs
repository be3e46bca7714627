//! A peer that holds the keys and breaks the rules gets an error, and causes no panic.

use evenbeat_core::device::{GpuId, Region};
use evenbeat_core::failure::Failure;
use evenbeat_core::length::Length;
use evenbeat_core::limits::PROCESSES;
use evenbeat_core::params::{Connection, Mode};
use evenbeat_core::program::{GpuOp, Op, Point, Request, StreamId};
use evenbeat_core::record::{HEAD_BYTES, Header};
use evenbeat_sim_session::process::{NOWHERE, Process, noise};
use evenbeat_sim_session::sim::{SimSession, ms, params};
use rand_xoshiro::Xoshiro256PlusPlus;
use rand_xoshiro::rand_core::{RngCore, SeedableRng};

/// Changes a few bytes of the records that wait in a port, headers too, as a sender with keys could.
#[test]
fn garbled_records_end_in_an_error_or_go_unnoticed() {
    let mut refused = 0;
    for seed in 0..300 {
        println!("seed {seed}");
        let mut rng = Xoshiro256PlusPlus::seed_from_u64(seed);
        let mut sim = SimSession::new(params(Mode::Managed, 1, Length::Fixed(ms(100))));
        sim.load_probe();
        sim.flood(30);
        sim.run_to(ms(25 + seed % 20));
        let to_worker = seed % 2 == 0;
        let connection = [Connection::Commands, Connection::Data(0)][(seed / 2 % 2) as usize];
        let queue = |sim: &SimSession| {
            if to_worker {
                sim.nodes[0].rings.to_worker[connection].len()
            } else {
                sim.nodes[0].rings.from_worker[connection].len()
            }
        };
        assert!(sim.run_until(|sim| queue(sim) > 0));
        let queues = if to_worker {
            &mut sim.nodes[0].rings.to_worker
        } else {
            &mut sim.nodes[0].rings.from_worker
        };
        let record = &mut queues[connection][0];
        for _ in 0..=seed % 3 {
            // A header's queue, size and offset, or the first messages of a body.
            let (at, bits) = if connection != Connection::Commands {
                ([1, 4, 8, 9, 15][rng.next_u32() as usize % 5], 0x0f)
            } else {
                (HEAD_BYTES + rng.next_u32() as usize % 60, 0xff)
            };
            record[at] ^= rng.next_u32() as u8 & bits;
        }
        if Header::read(record, 2048).is_ok() {
            sim.finish();
            refused += u32::from(matches!(sim.process.failure, Some(Failure::Protocol(_))));
        }
    }
    assert!(refused > 80, "{refused}");
}

#[test]
fn data_down_that_nobody_asked_for_is_refused() {
    let mut sim = SimSession::new(params(Mode::Encrypted, 1, Length::Ladder));
    sim.client.receive(
        GpuId(0),
        Connection::Data(0),
        &Header { used: 16, ..Header::default() },
        noise(0, 16).into(),
    );
    assert!(matches!(sim.client.failure(), Some(Failure::Protocol(_))));
}

#[test]
fn a_process_that_breaks_the_rules_fails_alone() {
    let mut sim = SimSession::new(params(Mode::Encrypted, 1, Length::Ladder));
    let stream = StreamId(1);
    let word = sim.allocate(8);
    let fill = |to| Request::Enqueue(stream, Op::Gpu(GpuOp::Fill { to, pattern: [1; 4] }));
    for request in [
        fill(Region::linear(NOWHERE, 8)),
        fill(Region::linear(word.addr, 0)),
        fill(Region { height: u64::MAX, ..word }),
        Request::Enqueue(
            stream,
            Op::Gpu(GpuOp::Copy { from: word, to: Region::linear(word.addr, 4) }),
        ),
        Request::Free(word.addr),
        Request::Piece(GpuId(0), b"unasked"[..].into()),
        Request::Returned(stream),
        Request::Enqueue(stream, Op::Wait(Point { stream, count: 9 })),
    ] {
        let mut rogue = Process::attach(&mut sim.client);
        sim.client.request(rogue.id.unwrap(), Request::Enqueue(stream, Op::Stamp));
        sim.client.request(rogue.id.unwrap(), request.clone());
        rogue.serve(&mut sim.client);
        assert!(matches!(rogue.failure, Some(Failure::Protocol(_))), "{request:?}");
        sim.client.detach(rogue.id.unwrap());
    }
    let stream = sim.stream();
    assert_eq!(sim.read(stream, word), [0; 8]);
    assert_eq!(std::iter::from_fn(|| sim.client.attach()).count(), PROCESSES - 1);
}
