//! A program gets the results and the order that a local GPU gives.

use evenbeat_core::device::GpuId;
use evenbeat_core::length::Length;
use evenbeat_core::params::{Connection, Mode};
use evenbeat_core::program::{GpuOp, Notice, Op, Question, Request};
use evenbeat_sim_session::bus::Call;
use evenbeat_sim_session::process::{Process, noise};
use evenbeat_sim_session::sim::{MODES, RECORD, SimSession, ms, params};

fn ready(mode: Mode) -> SimSession {
    let mut sim = SimSession::new(params(mode, 2, Length::Ladder));
    sim.load_probe();
    sim
}

#[test]
fn a_copy_of_hundreds_of_records_wraps_the_rings_and_survives() {
    for mode in MODES {
        let mut sim = ready(mode);
        let stream = sim.stream();
        let region = sim.allocate(600 * RECORD + 5);
        let bytes = noise(1, region.width);
        sim.upload(stream, region, &bytes);
        assert!(sim.read(stream, region) == bytes, "{mode}");
    }
}

#[test]
fn in_step_a_kernel_and_a_read_take_no_longer_than_a_kernel_and_a_wait() {
    for mode in [Mode::Managed, Mode::Encrypted] {
        let mut params = params(mode, 3, Length::Ladder);
        params.schedule.down.interval = params.schedule.commands.interval;
        let mut sim = SimSession::new(params);
        sim.watch();
        let stream = sim.stream();
        let to = sim.allocate(4);
        sim.run_to(ms(30));
        // Enough reads to fill a slot, and to go on in one that holds old ones.
        let [waits, reads] = [false, true].map(|reads| {
            let before = sim.now;
            for pattern in (0..300_u32).map(u32::to_le_bytes) {
                let point = sim.enqueue(stream, Op::Gpu(GpuOp::Fill { to, pattern }));
                match reads {
                    true => assert_eq!(sim.read(stream, to), pattern),
                    false => sim.settle(point),
                }
            }
            sim.now - before
        });
        assert!(reads < waits + ms(3), "{mode}: {reads:?} against {waits:?}");
    }
}

#[test]
fn in_step_a_read_behind_a_long_kernel_gets_what_that_leaves() {
    let mut params = params(Mode::Encrypted, 2, Length::Ladder);
    params.schedule.down.interval = params.schedule.commands.interval;
    let mut sim = SimSession::new(params);
    sim.load_probe();
    let blocked = sim.stream();
    let helper = sim.stream();
    let to = sim.allocate(RECORD / 3);
    for round in 1..=40 {
        let (before, _) = sim.download(blocked, to);
        let gate = sim.block(blocked);
        sim.enqueue(blocked, Op::Gpu(GpuOp::Fill { to, pattern: [round; 4] }));
        let (after, point) = sim.download(blocked, to);
        sim.run_to(sim.now + ms(3) + ms(1) * u32::from(round) / 8);
        sim.upload(helper, gate, &[1; 8]);
        sim.settle(point);
        for (transfer, byte) in [(before, round - 1), (after, round)] {
            assert_eq!(sim.process.stored[&transfer], [byte; RECORD as usize / 3]);
        }
    }
}

#[test]
fn small_copies_share_records() {
    let mut sim = ready(Mode::Encrypted);
    let stream = sim.stream();
    let region = sim.allocate(4);
    sim.run_to(ms(20));
    let before = sim.now;
    for round in 0..200_u32 {
        sim.upload(stream, region, &round.to_le_bytes());
        sim.download(stream, region);
    }
    sim.settle_all();
    // A record each way for each copy would take 180 ms.
    assert!(sim.now - before < ms(100), "{:?}", sim.now - before);
    assert!(
        sim.process.stored.values().zip(0_u32..).all(|(got, round)| got[..] == round.to_le_bytes())
    );
}

#[test]
fn a_blocked_stream_cannot_starve_the_one_that_it_waits_for() {
    for mode in MODES {
        let mut sim = ready(mode);
        let blocked = sim.stream();
        let helper = sim.stream();
        let region = sim.allocate(100 * RECORD);
        let gate = sim.block(blocked);
        // Behind the kernel, enough to take every shared slot both ways.
        let (before, _) = sim.download(blocked, region);
        sim.upload(blocked, region, &noise(2, region.width));
        sim.run_to(ms(150));
        assert_eq!(sim.read(helper, gate), [0; 8]);
        assert!(!sim.process.stored.contains_key(&before));
        sim.upload(helper, gate, &[1; 8]);
        assert!(sim.read(blocked, region) == noise(2, region.width), "{mode}");
        assert!(sim.process.stored[&before] == vec![0; region.width as usize]);
    }
}

#[test]
fn a_stream_that_has_taken_all_command_credit_leaves_the_others_theirs() {
    let mut params = params(Mode::Encrypted, 1, Length::Ladder);
    (params.schedule.commands.record, params.schedule.launches) = (64 << 10, 128);
    let mut sim = SimSession::new(params);
    let [greedy, helper] = [(); 2].map(|()| sim.stream());
    let word = sim.allocate(8);
    sim.load_probe();
    let gate = sim.block(greedy);
    // The shared credit is for fewer than 32,768 commands.
    let fill = |count: u32| Op::Gpu(GpuOp::Fill { to: word, pattern: count.to_le_bytes() });
    (1..=35_000).for_each(|count| _ = sim.enqueue(greedy, fill(count)));
    sim.run_to(ms(100));
    assert!(!sim.client.has_content(GpuId(0), Connection::Commands));
    sim.upload(helper, gate, &[1; 8]);
    assert_eq!(sim.read(greedy, word), 35_000_u32.to_le_bytes().repeat(2));
}

#[test]
fn what_precedes_a_long_kernel_does_not_wait_for_it() {
    for mode in MODES {
        let mut sim = ready(mode);
        let stream = sim.stream();
        let other = sim.stream();
        let word = sim.allocate(8);
        sim.launch(stream, "probe_places", 1, &[9, word.addr.0, 0, 0]);
        let (transfer, downloaded) = sim.download(stream, word);
        sim.launch(stream, "probe_count", 1, &[]);
        let id = sim.process.id.unwrap();
        let event = sim.process.order.create_event(false).unwrap();
        sim.process
            .order
            .record(event, stream, &mut |request| sim.client.request(id, request))
            .unwrap();
        let gate = sim.block(stream);
        sim.settle(downloaded);
        assert_eq!(sim.process.stored[&transfer], 9_u64.to_le_bytes());
        sim.enqueue(other, Op::Wait(sim.process.order.event(event).unwrap().point.unwrap()));
        sim.upload(other, gate, &[1; 8]);
        sim.settle_all();
    }
}

#[test]
fn a_host_function_holds_its_stream_and_those_that_wait_for_it_but_no_other() {
    let mut sim = ready(Mode::Encrypted);
    let [held, follower, free] = [(); 3].map(|()| sim.stream());
    let word = sim.allocate(8);
    sim.process.slow_calls.insert(held);
    let call = sim.enqueue(held, Op::Call);
    sim.enqueue(follower, Op::Wait(call));
    let write = sim.upload(follower, word, &[5; 8]);
    sim.run_to(ms(60));
    assert_eq!((sim.read(free, word), &sim.process.called[..]), (vec![0; 8], &[call][..]));
    sim.request(Request::Returned(held));
    sim.settle(write);
    assert_eq!(sim.read(free, word), [5; 8]);
}

#[test]
fn stamps_follow_the_gpus_clock() {
    let mut sim = ready(Mode::Encrypted);
    let stream = sim.stream();
    let other = sim.stream();
    sim.run_to(ms(30));
    (0..300).for_each(|_| _ = sim.enqueue(stream, Op::Stamp));
    sim.settle_all();
    let start = sim.enqueue(stream, Op::Stamp);
    let gate = sim.block(stream);
    let stop = sim.enqueue(stream, Op::Stamp);
    sim.run_to(sim.now + ms(50));
    sim.upload(other, gate, &[1; 8]);
    sim.settle(stop);
    let stamps = &sim.process.stamps;
    assert!(stamps.len() == 302 && stamps.values().is_sorted_by(|a, b| a < b));
    let elapsed = (stamps[&stop] - stamps[&start])
        / u64::from(evenbeat_core::device::Device::info(&sim.nodes[0].bus).timer_khz);
    assert!((49..58).contains(&elapsed), "{elapsed} ms");
}

#[test]
fn a_late_module_loads_once_work_has_drained_and_a_bad_one_spoils_nothing() {
    let mut sim = ready(Mode::Encrypted);
    let expected = sim.flood(20);
    sim.run_to(ms(40));
    let blocked = sim.nodes[0].bus.gpu.blocked();
    assert!(sim.load(b"not a code object").is_err());
    sim.load_probe();
    assert!(
        sim.nodes[0].bus.gpu.blocked() - blocked < ms(5),
        "{:?}",
        sim.nodes[0].bus.gpu.blocked() - blocked
    );
    assert_eq!(sim.bus_trace().iter().filter(|(_, call)| matches!(call, Call::Load(_))).count(), 2);
    sim.settle_all();
    assert_eq!(sim.check(&expected), 20 * 15_003);
}

#[test]
fn a_killed_process_gives_its_memory_back_and_leaves_the_session_usable() {
    let mut sim = ready(Mode::Encrypted);
    let all_free = sim.ask(Request::FreeBytes(Question(0), GpuId(0)));
    let stream = sim.stream();
    let region = sim.allocate(300 * RECORD);
    sim.process.stopped = true;
    sim.upload(stream, region, &noise(3, region.width));
    sim.download(stream, region);
    sim.run_to(ms(50));
    sim.kill_process();
    sim.process = Process::attach(&mut sim.client);
    assert!(
        matches!((sim.ask(Request::FreeBytes(Question(0), GpuId(0))), &all_free), (Notice::FreeBytes(_, now), Notice::FreeBytes(_, all)) if now < *all)
    );
    sim.load_probe();
    let expected = sim.flood(2);
    sim.settle_all();
    assert_eq!(sim.check(&expected), 2 * 15_003);
    sim.kill_process();
    sim.run_to(ms(1500));
    sim.process = Process::attach(&mut sim.client);
    assert_eq!(sim.ask(Request::FreeBytes(Question(0), GpuId(0))), all_free);
}
