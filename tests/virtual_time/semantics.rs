//! A program gets the results and the order that a local GPU gives.

use std::time::Duration;

use evenbeat_backend_sim::SimConfig;
use evenbeat_core::device::{DeviceAddr, GpuId, Region};
use evenbeat_core::length::Length;
use evenbeat_core::limits::QUEUES;
use evenbeat_core::program::{GpuOp, Notice, Op, Point, Question, Request};
use evenbeat_core::schedule::Lane;
use evenbeat_core::terms::{Connection, Mode};
use evenbeat_world::bus::Call;
use evenbeat_world::process::{Process, noise};
use evenbeat_world::world::{MODES, RECORD, World, ms, terms};
use rand_xoshiro::Xoshiro256PlusPlus;
use rand_xoshiro::rand_core::{RngCore, SeedableRng};

const BUFFER: u64 = 4 * RECORD;

fn ready(mode: Mode) -> World {
    let mut world = World::new(terms(mode, 2, Length::Ladder));
    world.load_probe();
    world
}

/// Buffers on the CPU, on which operations take effect one by one.
struct Reference {
    base: DeviceAddr,
    bytes: Vec<u8>,
}

impl Reference {
    fn places(&self, region: Region) -> impl Iterator<Item = usize> + use<> {
        let start = region.addr.0 - self.base.0;
        let rows = (0..region.depth).flat_map(move |z| {
            (0..region.height).map(move |y| z * region.layer_pitch + y * region.row_pitch)
        });
        rows.flat_map(move |row| (0..region.width).map(move |x| (start + row + x) as usize))
    }

    fn read(&self, region: Region) -> Vec<u8> {
        self.places(region).map(|at| self.bytes[at]).collect()
    }

    fn write(&mut self, region: Region, bytes: &[u8]) {
        self.places(region).zip(bytes).for_each(|(at, &byte)| self.bytes[at] = byte);
    }
}

fn random_program(mode: Mode, seed: u64) {
    let mut rng = Xoshiro256PlusPlus::seed_from_u64(seed);
    let mut below = move |bound: u64| rng.next_u64() % bound;
    let config = SimConfig { seed, slowdown: 1 + below(3).pow(4) as u32, ..SimConfig::default() };
    let mut terms = terms(mode, 1 + below(8) as u8, Length::Ladder);
    let schedule = &mut terms.schedule;
    for lane in [&mut schedule.commands, &mut schedule.up, &mut schedule.down] {
        let (interval, record) =
            (Duration::from_micros(100 + below(1500)), 1024 + 16 * below(200) as u32);
        *lane = Lane { interval, record, window: 1 + below(4).pow(2) as u32 };
    }
    (schedule.launches, schedule.opening) = (4 + below(20) as u32, ms(below(3) * 10));
    let mut world = World::with_gpu(terms, &config);
    world.load_probe();
    let streams: Vec<_> = (0..1 + below(2 * QUEUES as u64)).map(|_| world.stream()).collect();
    let buffers = 2 + below(30);
    let base = world.allocate(buffers * BUFFER).addr;
    let mut reference = Reference { base, bytes: vec![0; (buffers * BUFFER) as usize] };
    let (mut last_use, mut expected) = (vec![None::<Point>; buffers as usize], Vec::new());

    for _ in 0..150 {
        let stream = streams[below(streams.len() as u64) as usize];
        let first = below(buffers);
        let pair = [first, (first + 1 + below(buffers - 1)) % buffers];
        let (width, height, depth) = match below(3) {
            0 => (1 + below(BUFFER - 64), 1, 1),
            1 => (1 + below(40), 1, 1),
            _ => (1 + below(100), 1 + below(12), 1 + below(4)),
        };
        let [one, other] = pair.map(|buffer| {
            let (addr, row_pitch) = (base.offset(buffer * BUFFER + below(64)), width + below(30));
            Region {
                addr,
                width,
                height,
                depth,
                row_pitch,
                layer_pitch: row_pitch * height + below(99),
            }
        });
        let kind = below(8);
        let used = &pair[..if kind == 0 { 2 } else { 1 }];
        for point in used.iter().filter_map(|&buffer| last_use[buffer as usize]) {
            world.enqueue(stream, Op::Wait(point));
        }
        let point = match kind {
            0 => {
                reference.write(other, &reference.read(one));
                world.enqueue(stream, Op::Gpu(GpuOp::Copy { from: one, to: other }))
            }
            1 => {
                let pattern = (below(1 << 32) as u32).to_le_bytes();
                reference.write(
                    one,
                    &(0..one.bytes())
                        .map(|at| pattern[(at % width % 4) as usize])
                        .collect::<Vec<_>>(),
                );
                world.enqueue(stream, Op::Gpu(GpuOp::Fill { to: one, pattern }))
            }
            2 => {
                let (threads, salt, out) =
                    (1 + below(256), below(1 << 32), base.offset(first * BUFFER));
                let words: Vec<_> =
                    (0..threads).flat_map(|place| ((salt << 32) + place).to_le_bytes()).collect();
                reference.write(Region::linear(out, 8 * threads), &words);
                world.launch(stream, "probe_places", threads as u32, &[0, out.0, 0, salt])
            }
            3 | 4 => {
                let bytes = noise(below(1 << 32), one.bytes());
                reference.write(one, &bytes);
                world.upload(stream, one, &bytes)
            }
            5 | 6 => {
                let (transfer, point) = world.download(stream, one);
                expected.push((transfer, reference.read(one)));
                point
            }
            _ => world.enqueue(stream, if below(2) == 0 { Op::Stamp } else { Op::Call }),
        };
        used.iter().for_each(|&buffer| last_use[buffer as usize] = Some(point));
        if below(40) == 0 {
            let wires =
                if below(2) == 0 { &mut world.sites[0].up } else { &mut world.sites[0].down };
            let connection = below(wires.len() as u64) as usize;
            wires[connection].stall =
                world.now..world.now.max(wires[connection].stall.end) + ms(below(30));
        }
        if below(20) == 0 {
            world.run_to(world.now + ms(below(8)));
        }
    }
    world.settle_all();
    assert_eq!(world.check(&expected), expected.iter().map(|(_, bytes)| bytes.len()).sum());
    assert!(world.read(streams[0], Region::linear(base, buffers * BUFFER)) == reference.bytes);
}

/// Each also has a random schedule, stalls on the network, and perhaps a slow GPU.
#[test]
fn random_programs_on_many_streams_match_a_sequential_reference() {
    let seeds = std::env::var("EVENBEAT_TEST_SEEDS").map_or(60, |count| count.parse().unwrap());
    for (seed, mode) in (0..seeds).zip(MODES.into_iter().cycle()) {
        println!("seed {seed}, {mode}");
        random_program(mode, seed);
    }
}

#[test]
fn a_copy_of_hundreds_of_records_wraps_the_rings_and_survives() {
    for mode in MODES {
        let mut world = ready(mode);
        let (stream, region) = (world.stream(), world.allocate(600 * RECORD + 5));
        let bytes = noise(1, region.width);
        world.upload(stream, region, &bytes);
        assert!(world.read(stream, region) == bytes, "{mode}");
    }
}

#[test]
fn small_copies_share_records() {
    let mut world = ready(Mode::Encrypted);
    let (stream, region) = (world.stream(), world.allocate(4));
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
        let (blocked, helper, region) =
            (world.stream(), world.stream(), world.allocate(100 * RECORD));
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
    let ([greedy, helper], word) = ([(); 2].map(|()| world.stream()), world.allocate(8));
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
        let (stream, other, word) = (world.stream(), world.stream(), world.allocate(8));
        world.launch(stream, "probe_places", 1, &[9, word.addr.0, 0, 0]);
        let (transfer, downloaded) = world.download(stream, word);
        world.launch(stream, "probe_count", 1, &[]);
        let (id, event) =
            (world.process.id.unwrap(), world.process.order.create_event(false).unwrap());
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
    let ([held, follower, free], word) = ([(); 3].map(|()| world.stream()), world.allocate(8));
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
    let (stream, other) = (world.stream(), world.stream());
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
    let (stream, region) = (world.stream(), world.allocate(300 * RECORD));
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
