//! Streams of one GPU that wait for each other, under virtual time.

use std::time::Duration;

use evenbeat_core::device::{Builtin, Device, GpuId, Queue, Region};
use evenbeat_core::length::Length;
use evenbeat_core::limits::QUEUE_DEPTH;
use evenbeat_core::program::{GpuOp, Op, Point, Question, Request, StreamId};
use evenbeat_core::terms::Mode;
use evenbeat_sim_session::world::{MODES, World, ms, terms};
use rand_xoshiro::Xoshiro256PlusPlus;
use rand_xoshiro::rand_core::{RngCore, SeedableRng};

const TICK: Duration = ms(1);

/// Its batches and records are large, so that only waits take time.
fn roomy(mode: Mode) -> World {
    let mut terms = terms(mode, 1, Length::Ladder);
    (terms.schedule.commands.record, terms.schedule.launches) = (16 << 10, 64);
    let mut world = World::new(terms);
    world.watch();
    world.load_probe();
    world.run_to(ms(30));
    world
}

/// A fill, and an event behind it.
fn work(world: &mut World, stream: StreamId, to: Region, byte: u8) -> Point {
    world.enqueue(stream, Op::Gpu(GpuOp::Fill { to, pattern: [byte; 4] }));
    world.enqueue(stream, Op::Stamp)
}

fn settles(world: &mut World, point: Point) -> bool {
    world.run_to(world.now + TICK * 100);
    world.process.order.is_settled(point)
}

/// The ticks that each of many rounds on two streams takes.
fn ticks_each(round: impl Fn(&mut World, [StreamId; 2], Region, u8)) -> f64 {
    let mut world = roomy(Mode::Encrypted);
    let streams = [(); 2].map(|()| world.stream());
    let word = world.allocate(4);
    let start = world.now;
    (1..=100).for_each(|number| round(&mut world, streams, word, number));
    assert_eq!(world.read(streams[0], word), [100; 4]);
    (world.now - start).div_duration_f64(TICK) / 100.0
}

#[test]
fn streams_that_take_turns_lose_no_tick() {
    let ticks = ticks_each(|world, [main, side], word, number| {
        let turn = work(world, main, word, 0);
        world.enqueue(side, Op::Wait(turn));
        let turn = work(world, side, word, number);
        world.enqueue(main, Op::Wait(turn));
    });
    assert!(ticks < 0.25, "{ticks}");
}

#[test]
fn a_fork_and_its_join_lose_one_tick_together() {
    let ticks = ticks_each(|world, [main, side], word, number| {
        let fork = work(world, main, word, 0);
        world.enqueue(side, Op::Wait(fork));
        let join = work(world, side, word, number);
        world.launch(main, "probe_count", 1, &[]);
        world.enqueue(main, Op::Wait(join));
    });
    assert!(ticks < 1.1, "{ticks}");
}

/// Has two streams take turns behind an endless kernel, and checks something before ending that.
fn with_turns_held_up(
    rounds: usize,
    turn: impl Fn(&mut World, StreamId, Region),
    check: impl FnOnce(&mut World),
) {
    let mut world = roomy(Mode::Encrypted);
    let [main, side, helper] = [(); 3].map(|()| world.stream());
    let word = world.allocate(4);
    let gate = world.block(main);
    for (stream, next) in [(main, side), (side, main)].repeat(rounds) {
        turn(&mut world, stream, word);
        world.enqueue(next, Op::Wait(world.process.order.end(stream)));
    }
    world.run_to(world.now + TICK * 30);
    check(&mut world);
    world.upload(helper, gate, &[1; 8]);
    world.settle_all();
}

#[test]
fn streams_that_take_turns_behind_a_long_kernel_share_one_queues_depth() {
    let fills = |world: &mut World, stream, to| {
        let fill = Op::Gpu(GpuOp::Fill { to, pattern: [1; 4] });
        (0..QUEUE_DEPTH / 3).for_each(|_| _ = world.enqueue(stream, fill.clone()));
    };
    with_turns_held_up(4, fills, |world| {
        assert!(world.sites[0].bus.monitor.as_ref().unwrap().full_queues > 0);
    });
}

#[test]
fn events_behind_a_long_kernel_leave_other_streams_their_stamps() {
    let stamp = |world: &mut World, stream, _| _ = world.enqueue(stream, Op::Stamp);
    with_turns_held_up(100, stamp, |world| {
        let other = world.stream();
        let word = world.allocate(4);
        let event = work(world, other, word, 1);
        assert!(settles(world, event));
    });
}

#[test]
fn a_load_lets_both_branches_of_an_earlier_fork_run() {
    let mut world = roomy(Mode::Encrypted);
    let [main, spinner, opener] = [(); 3].map(|()| world.stream());
    let gate = world.allocate(8);
    let long = world.block(main);
    let fork = world.enqueue(main, Op::Stamp);
    for stream in [spinner, opener] {
        world.enqueue(stream, Op::Wait(fork));
    }
    world.launch(spinner, "probe_wait", 1, &[gate.addr.0]);
    work(&mut world, opener, gate, 1);
    let join = world.enqueue(spinner, Op::Stamp);
    let end = world.enqueue(main, Op::Wait(join));
    world.run_to(world.now + TICK * 10);
    world.request(Request::Code(GpuId(0), b"not code".as_slice().into()));
    world.request(Request::Load(Question(0), GpuId(0)));
    world.run_to(world.now + TICK * 30);
    // The long kernel ends as if by itself, since the load would hold back a command to end it.
    let release = Builtin::Fill { to: long, pattern: [1; 4] };
    world.sites[0].bus.gpu.builtin(Queue::Program(11), &release).unwrap();
    assert!(settles(&mut world, end));
}

#[test]
fn a_wait_ends_before_the_kernel_that_follows_it() {
    let mut world = roomy(Mode::Encrypted);
    let [main, side] = [(); 2].map(|()| world.stream());
    let gate = world.allocate(8);
    let fork = work(&mut world, main, gate, 0);
    let wait = world.enqueue(side, Op::Wait(fork));
    world.launch(side, "probe_wait", 1, &[gate.addr.0]);
    world.enqueue(main, Op::Wait(world.process.order.end(side)));
    assert!(settles(&mut world, wait));
}

/// Runs a random web of waits with an endless kernel somewhere in it.
fn exactly_what_follows_the_kernel_is_held(seed: u64) {
    let mut rng = Xoshiro256PlusPlus::seed_from_u64(seed);
    let mut below = |bound: usize| rng.next_u64() as usize % bound;
    let mut world = roomy(MODES[below(MODES.len())]);
    let streams: Vec<_> = (0..2 + below(3)).map(|_| world.stream()).collect();
    let [gate, word] = [8, 4].map(|len| world.allocate(len));
    // Whether each stream's end follows the kernel, and each event.
    let mut is_held = vec![false; streams.len()];
    let mut events = Vec::<(Point, bool)>::new();
    let endless = below(24);
    for step in 0..32 {
        let own = below(streams.len());
        if !events.is_empty() && below(4) > 0 {
            let (event, follows) = events[events.len() - 1 - below(events.len().min(2))];
            world.enqueue(streams[own], Op::Wait(event));
            is_held[own] |= follows;
        }
        if step == endless {
            world.launch(streams[own], "probe_wait", 1, &[gate.addr.0]);
            is_held[own] = true;
        }
        events.push((work(&mut world, streams[own], word, 1), is_held[own]));
        if below(8) == 0 {
            world.run_to(world.now + TICK);
        }
    }
    world.run_to(world.now + TICK * 40);
    for (event, follows) in events {
        assert_eq!(world.process.order.is_settled(event), !follows, "seed {seed}: {event:?}");
    }
    let helper = world.stream();
    world.upload(helper, gate, &[1; 8]);
    world.settle_all();
}

#[test]
fn an_endless_kernel_holds_all_that_follows_it_and_nothing_else() {
    let seeds = std::env::var("EVENBEAT_TEST_SEEDS").map_or(60, |count| count.parse().unwrap());
    (0..seeds).for_each(exactly_what_follows_the_kernel_is_held);
}
