//! Loads and copies beside running kernels, and modules that come and go.

use std::time::Duration;

use bytes::Bytes;
use evenbeat_core::client::{News, Wait};
use evenbeat_core::device::{GpuId, Region};
use evenbeat_core::length::Length;
use evenbeat_core::limits::{MODULES, QUEUES};
use evenbeat_core::program::{Notice, Op, Question, Request};
use evenbeat_core::terms::Mode;
use evenbeat_sim_session::bus::Call;
use evenbeat_sim_session::process::PROBE;
use evenbeat_sim_session::world::{MODES, World, ms, terms};

use crate::{news, work};

const GPU: GpuId = GpuId(0);

fn ready(mode: Mode) -> World {
    let mut world = World::new(terms(mode, 1, Length::Ladder));
    world.poll_every(ms(1));
    world.load_probe();
    world
}

fn start_load(world: &mut World) {
    world.request(Request::Code(GPU, Bytes::from_static(PROBE)));
    world.request(Request::Load(Question(0), GPU));
}

fn await_load(world: &mut World) {
    world.run_until(|world| world.process.answer.is_some());
    assert!(matches!(world.process.answer.take(), Some(Notice::Loaded(_, Ok(_)))));
}

#[test]
fn a_waiting_load_lets_through_the_copy_or_the_kernel_that_a_running_kernel_needs() {
    for (mode, by_kernel) in MODES.into_iter().flat_map(|mode| [(mode, false), (mode, true)]) {
        let mut world = ready(mode);
        let [polling, helper] = [(); 2].map(|()| world.stream());
        let gate = world.block(polling);
        world.run_to(ms(40));
        start_load(&mut world);
        world.run_to(ms(70));
        assert_eq!((world.read(helper, gate), &world.process.answer), (vec![0; 8], &None));
        match by_kernel {
            true => world.launch(helper, "probe_places", 1, &[1, gate.addr.0, 0, 0]),
            false => world.upload(helper, gate, &[1; 8]),
        };
        await_load(&mut world);
        assert_eq!(news(&mut world), []);
    }
}

#[test]
fn a_process_whose_load_waits_long_behind_anothers_kernel_is_told_once_and_then_works() {
    let mut world = ready(Mode::Encrypted);
    let [polling, helper] = [(); 2].map(|()| world.stream());
    let gate = world.block(polling);
    world.run_to(ms(40));
    let first = world.next_process();
    start_load(&mut world);
    world.run_to(Duration::from_secs(5));
    assert_eq!(news(&mut world), [News::Waiting(Wait::Kernels)]);
    let second = std::mem::replace(&mut world.process, first);
    world.upload(helper, gate, &[1; 8]);
    world.settle_all();
    world.process = second;
    await_load(&mut world);
    work(&mut world);
}

#[test]
fn copies_get_past_more_polling_kernels_than_there_are_queues() {
    for mode in MODES {
        let mut world = ready(mode);
        let helper = world.stream();
        let word = world.allocate(8);
        // It is in flight as the kernels take every queue, its own too.
        world.upload(helper, word, &[1; 8]);
        let streams: Vec<_> = (0..3 * QUEUES).map(|_| world.stream()).collect();
        let gates: Vec<_> = streams.iter().map(|&stream| world.block(stream)).collect();
        for gate in gates.into_iter().rev() {
            world.upload(helper, gate, &[1; 8]);
            assert_eq!(world.read(helper, gate), [1; 8]);
        }
        world.settle_all();
    }
}

#[test]
fn a_polling_kernel_does_not_hide_the_end_of_the_work_before_it_in_a_shared_queue() {
    let mut world = ready(Mode::Encrypted);
    let streams: Vec<_> = (0..2 * QUEUES).map(|_| world.stream()).collect();
    let (short, polling) = streams.split_at(QUEUES - 1);
    let ends: Vec<_> = short.iter().map(|&it| world.launch(it, "probe_count", 1, &[])).collect();
    polling.iter().for_each(|&stream| _ = world.block(stream));
    ends.into_iter().for_each(|end| world.settle(end));
}

#[test]
fn a_flood_does_not_starve_a_load() {
    let mut world = ready(Mode::Encrypted);
    let expected = world.flood(300);
    world.run_to(ms(40));
    start_load(&mut world);
    await_load(&mut world);
    assert!(world.check(&expected) < 30 * 15_003);
    world.settle_all();
    assert_eq!(world.check(&expected), 300 * 15_003);
}

#[test]
fn modules_that_are_given_up_do_not_use_up_the_session_and_each_load_starts_afresh() {
    let mut terms = terms(Mode::Baseline, 1, Length::Ladder);
    terms.schedule.commands.record = 16 << 10;
    let mut world = World::new(terms);
    let mut stream = world.stream();
    for round in 0..2 * MODULES + 100 {
        let (module, info) = world.load(PROBE).unwrap();
        if round % 1000 < 2 {
            let counter = info.globals.iter().find(|it| it.name == "probe_counter").unwrap().extent;
            let counter = Region::linear(counter.addr, 4);
            assert_eq!(world.read(stream, counter), 41_u32.to_le_bytes());
            world.upload(stream, counter, &[9; 4]);
        }
        // First one process unloads each, and then each goes with its process.
        if round < MODULES + 50 {
            world.request(Request::Unload(GPU, module));
        } else {
            world.settle_all();
            world.kill_process();
            world.next_process();
            stream = world.stream();
        }
        world.sites[0].wires_mut().for_each(|wire| wire.log.clear());
    }
}

#[test]
fn a_module_stays_until_the_work_before_its_unload_is_done() {
    let mut world = World::new(terms(Mode::Encrypted, 1, Length::Ladder));
    let (module, info) = world.load(PROBE).unwrap();
    let counter = info.globals.iter().find(|it| it.name == "probe_counter").unwrap().extent;
    let stream = world.stream();
    world.process.slow_calls.insert(stream);
    world.enqueue(stream, Op::Call);
    let (transfer, point) = world.download(stream, Region::linear(counter.addr, 4));
    world.request(Request::Unload(GPU, module));
    let unloads =
        |world: &World| world.sites[0].bus.calls.iter().filter(|it| it.1 == Call::Unload).count();
    world.load_probe();
    assert_eq!(unloads(&world), 0);
    world.request(Request::Returned(stream));
    world.settle(point);
    assert_eq!(world.process.stored[&transfer], 41_u32.to_le_bytes());
    world.load_probe();
    assert_eq!(unloads(&world), 1);
}
