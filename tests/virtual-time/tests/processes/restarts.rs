//! New workers after a fault, a death or an orphan's kernel. Every test here also fails if any key and
//! nonce are used twice.

use std::time::Duration;

use evenbeat_backend_sim::SimConfig;
use evenbeat_core::client::{News, Wait};
use evenbeat_core::device::{Device, Extent, GpuId, Region};
use evenbeat_core::failure::Failure;
use evenbeat_core::length::Length;
use evenbeat_core::program::{HOST_ADDRESSES, Mapping, Notice, Question, Request, StreamId};
use evenbeat_core::restart::Generation;
use evenbeat_core::terms::{EPOCH_BYTES, Mode, Terms};
use evenbeat_sim_session::nonces;
use evenbeat_sim_session::process::NOWHERE;
use evenbeat_sim_session::world::{MODES, World, ms, terms};

use crate::{news, work};

/// Ways for a busy process to leave its last GPU unusable.
const HARMS: [fn(&mut World); 4] = [fault, kill_worker, refuse_launch, leave_a_kernel];

fn fault(world: &mut World) {
    let stream = world.stream_on(GpuId(world.sites.len() as u8 - 1));
    world.launch(stream, "probe_places", 1, &[0, NOWHERE.0, 0, 0]);
    await_failure(world);
}

fn kill_worker(world: &mut World) {
    world.sites.last_mut().unwrap().worker = None;
    await_failure(world);
}

fn refuse_launch(world: &mut World) {
    world.sites[0].bus.refuses_launches = true;
    await_failure(world);
    world.sites[0].bus.refuses_launches = false;
}

fn leave_a_kernel(world: &mut World) {
    let stream = world.stream_on(GpuId(world.sites.len() as u8 - 1));
    world.block(stream);
    world.run_to(world.now + ms(30));
    world.kill_process();
}

fn await_failure(world: &mut World) -> Failure {
    world.run_until(|world| world.process.failure.is_some());
    world.process.failure.clone().unwrap()
}

/// A process floods and comes to harm, and the next is attached.
fn come_to(harm: fn(&mut World), world: &mut World) {
    world.load_probe();
    world.flood(40);
    world.run_to(world.now + ms(25));
    harm(world);
    world.next_process();
}

/// Another process faults while the present one is idle.
fn see_a_fault(world: &mut World) {
    let idle = world.next_process();
    world.load_probe();
    fault(world);
    world.process = idle;
}

fn new(mode: Mode) -> World {
    World::new(terms(mode, 2, Length::Ladder))
}

fn generations(world: &World) -> Vec<Generation> {
    world.sites.iter().map(|site| site.generation).collect()
}

#[test]
fn each_next_process_works_and_the_wire_shows_none_of_it() {
    for (mode, gpus, servers) in MODES.into_iter().flat_map(|it| [(it, 1, 1), (it, 2, 2)]) {
        let length = if mode.is_padded() { Length::Fixed(ms(2500)) } else { Length::Ladder };
        let terms = Terms { gpus, ..terms(mode, 2, length) };
        let start = || World::with_servers(terms.clone(), servers, &SimConfig::default());
        let mut world = start();
        world.poll_every(ms(1));
        for harm in HARMS {
            come_to(harm, &mut world);
            work(&mut world);
        }
        assert_eq!(generations(&world), vec![Generation(4); world.sites.len()], "{mode}");
        if mode.is_padded() {
            world.finish();
            let mut idle = start();
            idle.finish();
            assert!(world.wire_trace() == idle.wire_trace(), "{mode}, {gpus}");
        }
    }
}

#[test]
fn each_worker_has_keys_of_its_own_and_a_clear_arena() {
    let mut world =
        World::new(Terms { epoch_bytes: EPOCH_BYTES, gpus: 2, ..new(Mode::Encrypted).terms });
    work(&mut world);
    let (_, mut keys) = nonces::census();
    for _ in 0..20 {
        come_to(fault, &mut world);
        let stream = world.stream();
        let used = world.allocate(20_000);
        assert_eq!(world.read(stream, used), [0; 20_000]);
        work(&mut world);
        // On each GPU: the status block's, and on two connections and a hop the seal's and the
        // filler's. The client has one for each of those connections.
        let (_, now) = nonces::census();
        assert_eq!(now - std::mem::replace(&mut keys, now), 2 * (1 + 2 * 3 + 2));
    }
}

#[test]
fn a_restart_comes_through_a_cut_at_any_moment() {
    for (mode, after) in MODES.into_iter().flat_map(|mode| (0..50).map(move |it| (mode, it))) {
        let terms = terms(mode, 2, Length::Fixed(ms(600)));
        let cut = ms(40) + ms(after) / 2..ms(60) + ms(after) / 2 + ms(after % 7);
        let mut world = World::new(terms.clone());
        world.load_probe();
        world.flood(60);
        world.run_to(ms(42));
        // Data up is lost in every case, and is repeated after the client has moved on.
        world.sites[0].up[1].stall = ms(42)..cut.start.max(ms(42)) + ms(1);
        world.sites[0].worker = None;
        world.run_to(cut.start.min(ms(45)));
        let first = world.next_process();
        let stream = world.stream();
        let word = world.allocate(8);
        let heard = world.client.news().is_some();
        heard.then(|| world.upload(stream, word, &[7; 8]));
        world.cut(0, cut.clone());
        if !heard {
            let second = std::mem::replace(&mut world.process, first);
            await_failure(&mut world);
            world.process = second;
            world.upload(stream, word, &[7; 8]);
        }
        assert_eq!(world.read(stream, word), [7; 8], "{mode}, {after}");
        work(&mut world);
        if mode.is_padded() && cut.start >= ms(45) {
            world.finish();
            let mut idle = World::new(terms);
            idle.cut(0, cut);
            idle.finish();
            assert!(world.wire_trace() == idle.wire_trace(), "{mode}, {after}");
        }
    }
}

#[test]
fn no_worker_starts_until_a_process_needs_one() {
    let mut world = new(Mode::Encrypted);
    come_to(fault, &mut world);
    world.allocate(8);
    world.run_to(ms(300));
    assert_eq!(generations(&world), [Generation(0)]);
    assert!(matches!(news(&mut world)[..], [News::OtherFailed(Failure::Fault(..))]));
    assert_eq!(world.client.verdict(), None);
}

#[test]
fn a_process_fails_with_the_cause_when_it_would_use_memory_that_it_lost() {
    let mut world = new(Mode::Encrypted);
    world.client.follow(world.process.id.unwrap());
    let (stream, word) = lose_a_word(&mut world);
    world.run_to(world.now + ms(50));
    assert_eq!((&world.process.failure, world.client.verdict()), (&None, None));
    world.download(stream, word);
    let failure = await_failure(&mut world);
    assert!(matches!(&failure, Failure::Lost(why) if why.contains("probe_places")), "{failure}");
    assert_eq!(world.client.verdict(), Some(&failure));
}

#[test]
fn a_process_that_has_lost_nothing_or_has_freed_it_goes_on() {
    let mut world = new(Mode::Encrypted);
    let (stream, word) = lose_a_word(&mut world);
    world.request(Request::Free(word.addr));
    world.load_probe();
    let unused = world.allocate(8);
    see_a_fault(&mut world);
    see_a_fault(&mut world);
    world.launch(stream, "probe_places", 1, &[9, unused.addr.0, 0, 0]);
    assert_eq!(world.read(stream, unused), 9_u64.to_le_bytes());
    // Now its module's variable may have changed.
    world.request(Request::Free(unused.addr));
    see_a_fault(&mut world);
    world.launch(stream, "probe_count", 1, &[]);
    assert!(matches!(await_failure(&mut world), Failure::Lost(_)));
}

/// The present process has a word with data, and then another faults.
fn lose_a_word(world: &mut World) -> (StreamId, Region) {
    let stream = world.stream();
    let word = world.allocate(8);
    world.upload(stream, word, &[7; 8]);
    world.settle_all();
    see_a_fault(world);
    (stream, word)
}

#[test]
fn a_process_goes_on_beside_what_it_lost_until_it_uses_that_in_any_way() {
    let uses: [fn(&mut World, StreamId, Region); 3] = [
        |world, stream, lost| _ = world.upload(stream, lost, &[1; 8]),
        |world, stream, lost| _ = world.launch(stream, "probe_wait", 1, &[lost.addr.0]),
        // Its first thread writes to a word of the arena that is sound, and its last to this one.
        |world, stream, lost| {
            _ = world.launch(stream, "probe_places", 64, &[1, lost.addr.0 - 8 * 63, 0, 0])
        },
    ];
    for (misuse, restarts) in uses.into_iter().zip([2, 2, 3]) {
        let mut world = new(Mode::Encrypted);
        let page = world.sites[0].bus.info().page_bytes;
        let before = world.allocate(page);
        let stream = world.stream();
        let lost = world.allocate(8);
        world.request(Request::Free(before.addr));
        world.upload(stream, lost, &[7; 8]);
        world.settle_all();
        see_a_fault(&mut world);
        see_a_fault(&mut world);
        work(&mut world);
        misuse(&mut world, stream, lost);
        let failure = await_failure(&mut world);
        assert!(matches!(&failure, Failure::Lost(why) if why.contains("at 0x10")), "{failure}");
        world.next_process();
        work(&mut world);
        assert_eq!(generations(&world), [Generation(restarts)]);
    }
}

#[test]
fn the_arena_is_whole_again_once_what_was_lost_is_freed_or_its_process_has_gone() {
    for frees in [false, true] {
        let mut world = new(Mode::Encrypted);
        let free_bytes = |world: &mut World| world.ask(Request::FreeBytes(Question(0), GpuId(0)));
        let all = free_bytes(&mut world);
        let (_, lost) = lose_a_word(&mut world);
        world.load_probe();
        assert_ne!(free_bytes(&mut world), all);
        if frees {
            world.request(Request::Free(lost.addr));
        } else {
            world.kill_process();
            world.next_process();
        }
        world.run_to(world.now + ms(100));
        assert_eq!(free_bytes(&mut world), all);
        work(&mut world);
    }
}

#[test]
fn a_process_that_lost_much_fails_at_its_next_work_of_any_kind() {
    let mut world = new(Mode::Encrypted);
    world.allocate(40 << 20);
    let (stream, _) = lose_a_word(&mut world);
    let new = world.allocate(8);
    world.upload(stream, new, &[1; 8]);
    assert!(matches!(await_failure(&mut world), Failure::Lost(_)));
}

#[test]
fn a_mapping_of_host_memory_is_answered_after_a_fault() {
    let mut world = new(Mode::Encrypted);
    come_to(fault, &mut world);
    let extent = Extent { addr: HOST_ADDRESSES.addr, len: 8 };
    let answer = world.ask(Request::Map(Question(0), GpuId(0), extent));
    assert_eq!(answer, Notice::Mapped(Question(0), Mapping::Done));
}

#[test]
fn an_orphans_kernel_that_ends_in_time_costs_nobody_anything() {
    let mut world = new(Mode::Encrypted);
    world.load_probe();
    let stream = world.stream();
    (0..500).for_each(|_| _ = world.launch(stream, "probe_count", 1, &[]));
    world.kill_process();
    world.next_process();
    work(&mut world);
    assert_eq!(generations(&world), [Generation(0)]);
}

#[test]
fn an_orphans_kernel_is_stopped_later_if_that_costs_a_process_its_memory() {
    let mut world = new(Mode::Encrypted);
    let stream = world.stream();
    let word = world.allocate(8);
    world.upload(stream, word, &[7; 8]);
    world.settle_all();
    let holder = world.next_process();
    come_to(leave_a_kernel, &mut world);
    let next = std::mem::replace(&mut world.process, holder);
    world.run_to(Duration::from_secs(3));
    assert_eq!(world.read(stream, word), [7; 8]);
    let holder = std::mem::replace(&mut world.process, next);
    work(&mut world);
    assert!(world.now > Duration::from_secs(10));
    assert_eq!(news(&mut world), [News::Waiting(Wait::Orphan)]);
    world.process = holder;
    world.download(stream, word);
    assert!(await_failure(&mut world).to_string().contains("left a kernel running"));
}

#[test]
fn a_worker_that_cannot_start_fails_those_who_wait_and_the_next_process_tries_again() {
    let mut world = new(Mode::Encrypted);
    let refusal = Failure::WorkerDied("there is no memory".into());
    world.sites[0].refuses_restarts = Some(refusal.clone());
    come_to(fault, &mut world);
    let stream = world.stream();
    let word = world.allocate(8);
    world.download(stream, word);
    assert_eq!(await_failure(&mut world), refusal);
    world.sites[0].refuses_restarts = None;
    world.next_process();
    work(&mut world);
    assert_eq!(generations(&world), [Generation(2)]);
}

#[test]
fn tampering_on_the_bus_still_ends_the_whole_session() {
    let mut world = new(Mode::Encrypted);
    come_to(
        |world| {
            world.sites[0].bus.corrupts = true;
            await_failure(world);
        },
        &mut world,
    );
    assert!(matches!(world.process.failure, Some(Failure::Integrity(_))));
}
