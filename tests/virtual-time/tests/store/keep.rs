//! Large uploads cross the wire once, and behave as any others.

use evenbeat_backend_sim::SimConfig;
use evenbeat_core::client::{Diagnostic, RunId, WaitReason};
use evenbeat_core::device::{Device, Extent, GpuId, Region};
use evenbeat_core::length::Length;
use evenbeat_core::limits::ROOM_WAIT;
use evenbeat_core::params::{Mode, SessionParams};
use evenbeat_core::program::{GpuOp, HOST_ADDRESSES, Mapping, Notice, Op, Question, Request};
use evenbeat_core::schedule::Schedule;
use evenbeat_core::store::{Area, Place};
use evenbeat_sim_session::process::noise;
use evenbeat_sim_session::sim::{SimSession, ms};
use evenbeat_sim_session::store::SimStores;
use rand_xoshiro::Xoshiro256PlusPlus;
use rand_xoshiro::rand_core::{RngCore, SeedableRng};

use crate::{MIB, TENSOR, encrypted, place, quick, sent};

const GPU: GpuId = GpuId(0);

/// Stores that have the tensor with seed 1.
fn warm() -> SimStores {
    let mut stores = SimStores::new(Some("model"));
    stores.run(encrypted(), |sim| place(sim, 1, TENSOR));
    stores
}

fn free_bytes(sim: &mut SimSession) -> u64 {
    match sim.ask(Request::FreeBytes(Question(0), GPU)) {
        Notice::FreeBytes(_, bytes) => bytes,
        other => panic!("{other:?}"),
    }
}

#[test]
fn in_every_mode_only_new_pieces_and_small_uploads_are_sent() {
    let mut stores = warm();
    for (mode, seed) in Mode::ALL.into_iter().zip(2..) {
        let program = |sim: &mut SimSession| {
            [(1, TENSOR), (seed, 40_000), (seed, 40_000), (1, 1000)]
                .into_iter()
                .for_each(|(seed, len)| place(sim, seed, len));
        };
        assert_eq!(sent(&stores.run(quick(mode), program)).1, 41_000, "{mode}");
        assert_eq!(sent(&stores.run(quick(mode), program)).1, 1000, "{mode}");
    }
    // Its first two pieces are those of the stored tensor.
    let longer = stores.run(encrypted(), |sim| place(sim, 1, TENSOR + 5));
    assert_eq!(sent(&longer).1, 1006);
    stores.keep = "other".parse().ok();
    assert_eq!(sent(&stores.run(encrypted(), |sim| place(sim, 1, TENSOR))).1, TENSOR);
}

/// Streams overwrite their own buffers with old and new pieces, and copy from each other's after events.
#[test]
fn random_programs_keep_the_order_of_their_streams() {
    const LEN: u64 = (256 << 10) + 40_000;
    let mut stores = SimStores::new(Some("model"));
    for (seed, mode) in (0..10).zip(Mode::ALL.into_iter().cycle()) {
        let mut rng = Xoshiro256PlusPlus::seed_from_u64(seed);
        let params = SessionParams { length: Length::Ladder, ..quick(mode) };
        let (mut sim, opened) = stores.open(params);
        let lanes: Vec<_> = (0..3).map(|_| (sim.stream(), sim.allocate(LEN))).collect();
        let mut contents = vec![vec![0; LEN as usize]; 3];
        let mut expected = Vec::new();
        for _ in 0..24 {
            let [here, there, kind, content] =
                [3, 3, 5, seed + 3].map(|n| (rng.next_u64() % n) as usize);
            let (stream, region) = lanes[here];
            match kind {
                0..=2 => {
                    let len = [LEN, 50_000, 100][kind];
                    let bytes = noise(content as u64, len);
                    sim.upload(stream, Region::linear(region.addr, len), &bytes);
                    contents[here][..bytes.len()].copy_from_slice(&bytes);
                }
                3 if here != there => {
                    let (other, from) = lanes[there];
                    sim.enqueue(stream, Op::Wait(sim.process.order.end(other)));
                    let copied = sim.enqueue(stream, Op::Gpu(GpuOp::Copy { from, to: region }));
                    sim.enqueue(other, Op::Wait(copied));
                    contents[here] = contents[there].clone();
                }
                _ => expected.push((sim.download(stream, region).0, contents[here].clone())),
            }
        }
        for (&(stream, region), bytes) in lanes.iter().zip(contents) {
            expected.push((sim.download(stream, region).0, bytes));
        }
        sim.settle_all();
        let is_right = |(transfer, bytes): &(_, Vec<u8>)| sim.process.stored[transfer] == *bytes;
        assert!(expected.iter().all(is_right), "seed {seed}");
        assert!(stores.save(&mut sim, opened).is_empty());
    }
}

#[test]
fn the_program_can_have_the_whole_arena_even_while_a_copy_still_needs_a_piece() {
    let mut stores = warm();
    let sim = stores.run(encrypted(), |sim| {
        sim.load_probe();
        assert_eq!(free_bytes(sim), sim.nodes[0].bus.info().arena.len);
        let [stream, helper] = [(); 2].map(|()| sim.stream());
        let gate = sim.block(stream);
        let region = sim.allocate(TENSOR);
        sim.upload(stream, region, &noise(1, TENSOR));
        sim.run_to(sim.now + ms(10));
        let rest = free_bytes(sim);
        let Notice::Allocated(_, None) = sim.ask(Request::Allocate(Question(0), GPU, rest + 1))
        else {
            panic!("it got more than is free")
        };
        sim.request(Request::Allocate(Question(0), GPU, rest));
        sim.run_to(sim.now + ms(10));
        assert_eq!(sim.process.answer, None);
        sim.upload(helper, gate, &[1; 8]);
        sim.run_until(|sim| sim.process.answer.is_some());
        let Some(Notice::Allocated(_, Some(addr))) = sim.process.answer.take() else { panic!() };
        let top = Region::linear(addr.offset(rest - 2 * MIB), 2 * MIB);
        sim.enqueue(helper, Op::Gpu(GpuOp::Fill { to: top, pattern: [9; 4] }));
        assert!(sim.read(stream, region) == noise(1, TENSOR));
        sim.upload(helper, region, &noise(1, TENSOR));
        assert!(sim.read(helper, region) == noise(1, TENSOR));
    });
    assert_eq!(sent(&sim).1, 8 + TENSOR);
    assert_eq!(sent(&stores.run(encrypted(), |sim| place(sim, 1, TENSOR))).1, 0);
}

#[test]
fn an_allocation_that_waits_behind_a_polling_kernel_holds_up_no_upload_and_is_refused_in_the_end() {
    let mut params = SessionParams { length: Length::Ladder, ..encrypted() };
    let Schedule { commands, up, down, .. } = &mut params.schedule;
    [commands, up, down].into_iter().for_each(|lane| lane.interval = ms(400));
    let gpu = SimConfig { slowdown: 5000, ..SimConfig::default() };
    let (mut sim, _) = SimStores { gpu, ..warm() }.open(params);
    sim.poll_every(ms(400));
    sim.load_probe();
    let [stream, helper] = [(); 2].map(|()| sim.stream());
    let [region, other] = [(); 2].map(|()| sim.allocate(TENSOR));
    let gate = sim.block(stream);
    sim.upload(stream, region, &noise(1, TENSOR));
    sim.run_to(sim.now + ms(4000));
    let rest = free_bytes(&mut sim);
    let start = sim.now;
    sim.request(Request::Allocate(Question(0), GPU, rest));
    sim.upload(helper, other, &noise(2, TENSOR));
    assert!(sim.read(helper, other) == noise(2, TENSOR));
    sim.run_to(start + ROOM_WAIT - ms(1000));
    assert_eq!(sim.client.diagnostic(RunId::FIRST), Some(Diagnostic::Waiting(WaitReason::Kept)));
    assert_eq!(sim.process.answer, None);
    sim.run_to(start + ROOM_WAIT + ms(2000));
    assert_eq!(sim.process.answer.take(), Some(Notice::Allocated(Question(0), None)));
    sim.upload(helper, gate, &[1; 8]);
    assert!(sim.read(stream, region) == noise(1, TENSOR));
}

#[test]
fn the_user_is_told_once_that_no_more_can_be_kept() {
    let mut stores = SimStores { limit: 3 * MIB / 2, ..SimStores::new(Some("model")) };
    let mut sim = stores.run(encrypted(), |sim| {
        place(sim, 1, MIB);
        assert_eq!(sim.client.diagnostic(RunId::FIRST), None);
        place(sim, 2, MIB);
    });
    let told = [(); 2].map(|()| sim.client.diagnostic(RunId::FIRST));
    assert_eq!(told, [Some(Diagnostic::NoRoomToKeep), None]);
}

#[test]
fn under_pressure_the_newest_pieces_go_and_the_rest_are_stored() {
    let mut stores = SimStores::new(Some("model"));
    let first = stores.run(encrypted(), |sim| {
        [1, 2].into_iter().for_each(|seed| place(sim, seed, MIB));
        // The margin and one block are left.
        let len = free_bytes(sim) - 2 * MIB;
        let all = sim.allocate(len);
        let stream = sim.stream();
        let top = Region::linear(all.addr.offset(len - MIB), MIB);
        sim.enqueue(stream, Op::Gpu(GpuOp::Fill { to: top, pattern: [9; 4] }));
    });
    assert_eq!(first.client.store_growth().bytes, MIB);
    let next =
        stores.run(encrypted(), |sim| [1, 2].into_iter().for_each(|seed| place(sim, seed, MIB)));
    assert_eq!(sent(&next).1, MIB);
}

#[test]
fn host_memory_gets_its_pages_from_kept_uploads_too() {
    let mut stores = SimStores::new(Some("model"));
    stores.run(encrypted(), |sim| {
        let page = sim.nodes[0].bus.info().page_bytes;
        let all = free_bytes(sim);
        place(sim, 1, TENSOR);
        let len = all - TENSOR.next_multiple_of(256) - 2 * MIB;
        sim.allocate(len);
        let extent = Extent { addr: HOST_ADDRESSES.addr, len: page };
        let answer = sim.ask(Request::Map(Question(0), GPU, extent));
        assert_eq!(answer, Notice::Mapped(Question(0), Mapping::Done));
    });
}

#[test]
fn a_piece_that_a_kernel_has_overwritten_is_not_stored() {
    let mut stores = SimStores::new(Some("model"));
    stores.run(encrypted(), |sim| {
        place(sim, 1, TENSOR);
        let area = Area::of(sim.nodes[0].bus.info().arena);
        let second = area.address(Place { at: 256 << 10, len: 256 << 10 }).unwrap();
        let stream = sim.stream();
        sim.enqueue(
            stream,
            Op::Gpu(GpuOp::Fill { to: Region::linear(second, 4), pattern: [9; 4] }),
        );
    });
    assert_eq!(sent(&stores.run(encrypted(), |sim| place(sim, 1, TENSOR))).1, 256 << 10);
}

#[test]
fn a_process_or_a_worker_may_die_in_an_upload_and_a_session_may_end_in_one() {
    type Harm = fn(&mut SimSession);
    let harms: [Harm; 3] = [SimSession::kill_process, |sim| sim.nodes[0].worker = None, |_| {}];
    for (index, harm) in harms.into_iter().enumerate() {
        let mut stores = warm();
        stores.run(encrypted(), |sim| {
            let whole = free_bytes(sim);
            sim.run_to(ms(30));
            let stream = sim.stream();
            let region = sim.allocate(12 * MIB);
            sim.upload(stream, region, &noise(2, 12 * MIB));
            sim.run_to(sim.now + ms(10));
            harm(sim);
            if index < 2 {
                sim.run_to(sim.now + ms(5));
                sim.next_process();
                place(sim, 1, 256 << 10);
                assert!(free_bytes(sim) > whole - 13 * MIB);
            }
        });
        let next = stores
            .run(encrypted(), |sim| [1, 2].into_iter().for_each(|seed| place(sim, seed, MIB)));
        assert!(sent(&next).1 <= 2 * MIB - 2 * (256 << 10), "{index}");
    }
}
