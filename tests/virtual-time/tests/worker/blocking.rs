//! The schedule on a driver whose copies block, as in NVIDIA's confidential mode.

use std::time::Duration;

use evenbeat_backend_sim::SimConfig;
use evenbeat_core::device::Direction;
use evenbeat_core::length::Length;
use evenbeat_core::params::{Mode, SessionParams};
use evenbeat_core::rate::{Rate, Rates};
use evenbeat_core::schedule::{Schedule, Tempo};
use evenbeat_core::worker::{CallTimes, setup};
use evenbeat_sim_session::bus::Call;
use evenbeat_sim_session::cpu::Costs;
use evenbeat_sim_session::sim::{SimSession, ms};

use crate::{assert_same, lane, schedule, us};

const END: Duration = ms(150);

fn params(schedule: Schedule, gpus: u8) -> SessionParams {
    let schedule = Schedule { opening: ms(40), ..schedule };
    SessionParams { schedule, gpus, length: Length::Fixed(END), ..Default::default() }
}

fn default_schedule() -> Schedule {
    Schedule::derive(Rates::both(Rate::megabits(100)), Tempo::Quick)
}

fn blocking(slowdown: u32) -> SimConfig {
    SimConfig { blocking_copies: true, slowdown, ..SimConfig::default() }
}

fn finished(mut sim: SimSession, program: fn(&mut SimSession)) -> SimSession {
    let costs =
        Costs { launch: us(6), no_op: us(2), poll: us(4), plan: us(20), ..Costs::default() };
    sim.nodes.iter().for_each(|node| node.cpu.costs.set(costs));
    program(&mut sim);
    sim.finish();
    sim
}

fn flooding(sim: &mut SimSession) {
    sim.load_probe();
    let expected = sim.flood(100);
    sim.run_to(END - ms(5));
    assert!(sim.check(&expected) > 20_000 && sim.process.failure.is_none(), "the flood did little");
}

fn stuck(sim: &mut SimSession) {
    sim.load_probe();
    let stream = sim.stream();
    sim.block(stream);
    let region = sim.allocate(50_000);
    sim.upload(stream, region, &[7; 50_000]);
}

/// The times of the first GPU's copies up.
fn copies_up(sim: &SimSession) -> Vec<Duration> {
    let is_up = |&(_, call): &_| matches!(call, Call::Dma(Direction::Up, _));
    sim.bus_trace().into_iter().filter(is_up).map(|(time, _)| time).collect()
}

#[test]
fn any_two_programs_give_identical_traces_though_copies_block() {
    let uneven = Schedule {
        up: lane(70, 4096),
        connections: 3,
        ..schedule(lane(100, 1024), lane(90, 8192), 8)
    };
    let threaded = schedule(lane(250, 1024), lane(2000, 256 << 10), 8);
    for (name, params, slowdown) in [
        ("default", params(default_schedule(), 1), 1),
        ("slow", params(default_schedule(), 1), 3),
        ("two GPUs", params(default_schedule(), 2), 1),
        ("managed", SessionParams { mode: Mode::Managed, ..params(default_schedule(), 1) }, 1),
        ("uneven", params(uneven, 1), 1),
        ("threaded", params(threaded, 1), 1),
    ] {
        let run =
            |program| finished(SimSession::with_gpu(params.clone(), &blocking(slowdown)), program);
        let idle = run(|_| {});
        // A kernel that spins takes long to simulate.
        for busy in [run(flooding)].into_iter().chain((name == "default").then(|| run(stuck))) {
            assert_same(&busy.bus_trace(), &idle.bus_trace(), name);
            assert!(busy.wire_trace() == idle.wire_trace(), "{name}");
        }
    }
}

#[test]
fn with_the_usual_slots_the_same_copies_give_the_program_away() {
    let traces = [|_: &mut SimSession| {}, flooding].map(|program| {
        let params = params(default_schedule(), 1);
        let mut sim = SimSession::with_gpu(params.clone(), &blocking(1));
        sim.nodes[0].keep_to(&params, None);
        finished(sim, program).bus_trace()
    });
    assert!(traces[0] != traces[1]);
}

#[test]
fn the_tick_follows_the_measured_driver_and_none_is_left_out() {
    let params = params(default_schedule(), 1);
    let ticks = [1, 4].map(|slowdown| {
        let sim = finished(SimSession::with_gpu(params.clone(), &blocking(slowdown)), |_| {});
        let tick = sim.nodes[0].call_times.unwrap().stretch(&params).schedule.up.interval;
        let copies = copies_up(&sim);
        let span = copies[copies.len() - 1] - copies[0];
        assert!(span > ms(100) && span.abs_diff(tick * (copies.len() as u32 - 1)) < tick / 2);
        tick
    });
    assert!(us(200) < ticks[0] && ticks[0] < ticks[1], "{ticks:?}");
    assert_eq!(SimSession::new(params).nodes[0].call_times, None);
}

#[test]
fn a_driver_that_is_too_slow_for_any_tick_is_refused() {
    let params = params(default_schedule(), 1);
    let mut gpu = evenbeat_backend_sim::SimGpu::open(&blocking(1), &setup(&params)).unwrap();
    let clock = std::cell::Cell::new(Duration::ZERO);
    let now = || clock.replace(clock.get() + ms(100));
    let refusal = CallTimes::measure(&params, &mut gpu, &now).unwrap_err();
    assert!(refusal.to_string().contains("would need a tick of"), "{refusal}");
}
