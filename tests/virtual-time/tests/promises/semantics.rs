//! A program gets the results and the order that a local GPU gives.

use evenbeat_core::device::GpuId;
use evenbeat_core::length::Length;
use evenbeat_core::program::{GpuOp, Notice, Op, Question, Request};
use evenbeat_core::terms::{Connection, Mode};
use evenbeat_sim_session::bus::Call;
use evenbeat_sim_session::process::{Process, noise};
use evenbeat_sim_session::world::{MODES, RECORD, World, ms, terms};

fn ready(mode: Mode) -> World {
    let mut world = World::new(terms(mode, 2, Length::Ladder));
    world.load_probe();
    world
}

#[test]
fn a_copy_of_hundreds_of_records_wraps_the_rings_and_survives() {
    for mode in MODES {
        let mut world = ready(mode);
        let stream = world.stream();
        let region = world.allocate(600 * RECORD + 5);
        let bytes = noise(1, region.width);
        world.upload(stream, region, &bytes);
        assert!(world.read(stream, region) == bytes, "{mode}");
    }
}

#[test]
fn in_step_a_kernel_and_a_read_take_no_longer_than_a_kernel_and_a_wait() {
    for mode in [Mode::Managed, Mode::Encrypted] {
        let mut terms = terms(mode, 3, Length::Ladder);
        terms.schedule.down.interval = terms.schedule.commands.interval;
        let mut world = World::new(terms);
        world.watch();
        let stream = world.stream();
        let to = world.allocate(4);
        world.run_to(ms(30));
        // Enough reads to fill a slot, and to go on in one that holds old ones.
        let [waits, reads] = [false, true].map(|reads| {
            let before = world.now;
            for pattern in (0..300_u32).map(u32::to_le_bytes) {
                let point = world.enqueue(stream, Op::Gpu(GpuOp::Fill { to, pattern }));
                match reads {
                    true => assert_eq!(world.read(stream, to), pattern),
                    false => world.settle(point),
                }
            }
            world.now - before
        });
        assert!(reads < waits + ms(3), "{mode}: {reads:?} against {waits:?}");
    }
}

#[test]
fn in_step_a_read_behind_a_long_kernel_gets_what_that_leaves() {
    let mut terms = terms(Mode::Encrypted, 2, Length::Ladder);
    terms.schedule.down.interval = terms.schedule.commands.interval;
    let mut world = World::new(terms);
    world.load_probe();
    let blocked = world.stream();
    let helper = world.stream();
    let to = world.allocate(RECORD / 3);
    for round in 1..=40 {
        let (before, _) = world.download(blocked, to);
        let gate = world.block(blocked);
        world.enqueue(blocked, Op::Gpu(GpuOp::Fill { to, pattern: [round; 4] }));
        let (after, point) = world.download(blocked, to);
        world.run_to(world.now + ms(3) + ms(1) * u32::from(round) / 8);
        world.upload(helper, gate, &[1; 8]);
        world.settle(point);
        for (transfer, byte) in [(before, round - 1), (after, round)] {
            assert_eq!(world.process.stored[&transfer], [byte; RECORD as usize / 3]);
        }
    }
}

#[test]
fn small_copies_share_records() {
    let mut world = ready(Mode::Encrypted);
    let stream = world.stream();
    let region = world.allocate(4);
    world.run_to(ms(20));
    let before = world.now;
    for round in 0..200_u32 {
        world.upload(stream, region, &round.to_le_bytes());
        world.download(stream, region);
    }
    world.settle_all();
    // A record each way for each copy would take 180 ms.
    assert!(world.now - before < ms(100), "{:?}", world.now - before);
    assert!(
        world
            .process
            .stored
            .values()
            .zip(0_u32..)
            .all(|(got, round)| got[..] == round.to_le_bytes())
    );
}

#[test]
fn a_blocked_stream_cannot_starve_the_one_that_it_waits_for() {
    for mode in MODES {
        let mut world = ready(mode);
        let blocked = world.stream();
        let helper = world.stream();
        let region = world.allocate(100 * RECORD);
        let gate = world.block(blocked);
        // Behind the kernel, enough to take every shared slot both ways.
        let (before, _) = world.download(blocked, region);
        world.upload(blocked, region, &noise(2, region.width));
        world.run_to(ms(150));
        assert_eq!(world.read(helper, gate), [0; 8]);
        assert!(!world.process.stored.contains_key(&before));
        world.upload(helper, gate, &[1; 8]);
        assert!(world.read(blocked, region) == noise(2, region.width), "{mode}");
        assert!(world.process.stored[&before] == vec![0; region.width as usize]);
    }
}

#[test]
fn a_stream_that_has_taken_all_command_credit_leaves_the_others_theirs() {
    let mut terms = terms(Mode::Encrypted, 1, Length::Ladder);
    (terms.schedule.commands.record, terms.schedule.launches) = (64 << 10, 128);
    let mut world = World::new(terms);
    let [greedy, helper] = [(); 2].map(|()| world.stream());
    let word = world.allocate(8);
    world.load_probe();
    let gate = world.block(greedy);
    // The shared credit is for fewer than 32,768 commands.
    let fill = |count: u32| Op::Gpu(GpuOp::Fill { to: word, pattern: count.to_le_bytes() });
    (1..=35_000).for_each(|count| _ = world.enqueue(greedy, fill(count)));
    world.run_to(ms(100));
    assert!(!world.client.has_content(GpuId(0), Connection::COMMANDS));
    world.upload(helper, gate, &[1; 8]);
    assert_eq!(world.read(greedy, word), 35_000_u32.to_le_bytes().repeat(2));
}

#[test]
fn what_precedes_a_long_kernel_does_not_wait_for_it() {
    for mode in MODES {
        let mut world = ready(mode);
        let stream = world.stream();
        let other = world.stream();
        let word = world.allocate(8);
        world.launch(stream, "probe_places", 1, &[9, word.addr.0, 0, 0]);
        let (transfer, downloaded) = world.download(stream, word);
        world.launch(stream, "probe_count", 1, &[]);
        let id = world.process.id.unwrap();
        let event = world.process.order.create_event(false).unwrap();
        world
            .process
            .order
            .record(event, stream, &mut |request| world.client.request(id, request))
            .unwrap();
        let gate = world.block(stream);
        world.settle(downloaded);
        assert_eq!(world.process.stored[&transfer], 9_u64.to_le_bytes());
        world.enqueue(other, Op::Wait(world.process.order.event(event).unwrap().point.unwrap()));
        world.upload(other, gate, &[1; 8]);
        world.settle_all();
    }
}

#[test]
fn a_host_function_holds_its_stream_and_those_that_wait_for_it_but_no_other() {
    let mut world = ready(Mode::Encrypted);
    let [held, follower, free] = [(); 3].map(|()| world.stream());
    let word = world.allocate(8);
    world.process.slow_calls.insert(held);
    let call = world.enqueue(held, Op::Call);
    world.enqueue(follower, Op::Wait(call));
    let write = world.upload(follower, word, &[5; 8]);
    world.run_to(ms(60));
    assert_eq!((world.read(free, word), &world.process.called[..]), (vec![0; 8], &[call][..]));
    world.request(Request::Returned(held));
    world.settle(write);
    assert_eq!(world.read(free, word), [5; 8]);
}

#[test]
fn stamps_follow_the_gpus_clock() {
    let mut world = ready(Mode::Encrypted);
    let stream = world.stream();
    let other = world.stream();
    world.run_to(ms(30));
    (0..300).for_each(|_| _ = world.enqueue(stream, Op::Stamp));
    world.settle_all();
    let start = world.enqueue(stream, Op::Stamp);
    let gate = world.block(stream);
    let stop = world.enqueue(stream, Op::Stamp);
    world.run_to(world.now + ms(50));
    world.upload(other, gate, &[1; 8]);
    world.settle(stop);
    let stamps = &world.process.stamps;
    assert!(stamps.len() == 302 && stamps.values().is_sorted_by(|a, b| a < b));
    let elapsed = (stamps[&stop] - stamps[&start])
        / u64::from(evenbeat_core::device::Device::info(&world.sites[0].bus).timer_khz);
    assert!((49..58).contains(&elapsed), "{elapsed} ms");
}

#[test]
fn a_late_module_loads_once_work_has_drained_and_a_bad_one_spoils_nothing() {
    let mut world = ready(Mode::Encrypted);
    let expected = world.flood(20);
    world.run_to(ms(40));
    let blocked = world.sites[0].bus.gpu.blocked();
    assert!(world.load(b"not a code object").is_err());
    world.load_probe();
    assert!(
        world.sites[0].bus.gpu.blocked() - blocked < ms(5),
        "{:?}",
        world.sites[0].bus.gpu.blocked() - blocked
    );
    assert_eq!(
        world.bus_trace().iter().filter(|(_, call)| matches!(call, Call::Load(_))).count(),
        2
    );
    world.settle_all();
    assert_eq!(world.check(&expected), 20 * 15_003);
}

#[test]
fn a_killed_process_gives_its_memory_back_and_leaves_the_session_usable() {
    let mut world = ready(Mode::Encrypted);
    let all_free = world.ask(Request::FreeBytes(Question(0), GpuId(0)));
    let stream = world.stream();
    let region = world.allocate(300 * RECORD);
    world.process.stopped = true;
    world.upload(stream, region, &noise(3, region.width));
    world.download(stream, region);
    world.run_to(ms(50));
    world.kill_process();
    world.process = Process::attach(&mut world.client);
    assert!(
        matches!((world.ask(Request::FreeBytes(Question(0), GpuId(0))), &all_free), (Notice::FreeBytes(_, now), Notice::FreeBytes(_, all)) if now < *all)
    );
    world.load_probe();
    let expected = world.flood(2);
    world.settle_all();
    assert_eq!(world.check(&expected), 2 * 15_003);
    world.kill_process();
    world.run_to(ms(1500));
    world.process = Process::attach(&mut world.client);
    assert_eq!(world.ask(Request::FreeBytes(Question(0), GpuId(0))), all_free);
}
