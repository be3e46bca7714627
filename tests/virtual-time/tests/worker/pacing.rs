//! The time slots for calls, and the choice of the next task.

use std::time::Duration;

use evenbeat_core::device::Direction;
use evenbeat_core::params::Connection;
use evenbeat_core::schedule::Schedule;
use evenbeat_sim_session::bus::Call;
use evenbeat_sim_session::cpu::Costs;
use evenbeat_sim_session::sim::{SimSession, ms};

use crate::{assert_same, calls, lane, schedule, session, us};

/// The slowest machine that roomy slots allow for. Cover costs less than work.
fn slow_machine() -> Costs {
    Costs {
        launch: us(6),
        no_op: us(2),
        dma: us(4),
        poll: us(4),
        signal: us(2),
        plan: us(20),
        report: us(10),
        handover: us(3),
        copy_kib: Duration::from_nanos(256),
        copy_thread: us(30),
        oversleep: us(20),
        prepare: us(8),
        cold: us(2),
        after_long_sleep: us(50),
        request_move: us(5),
        ..Costs::default()
    }
}

/// The same for tight slots.
fn fast_machine() -> Costs {
    Costs {
        launch: us(5),
        dma: Duration::from_nanos(2800),
        poll: us(3),
        signal: Duration::from_nanos(500),
        plan: us(8),
        report: Duration::from_nanos(3500),
        ..slow_machine()
    }
}

/// The calls of a session that is kept busy from well before they start.
fn flooded(schedule: &Schedule, costs: Costs) -> Vec<(Duration, Call)> {
    let mut sim = session(schedule, costs);
    sim.load_probe();
    let expected = sim.flood(150);
    let calls = calls(&mut sim, ms(25)..ms(65));
    assert!(sim.check(&expected) > 50_000, "the flood did little");
    calls
}

#[test]
fn the_time_that_work_takes_moves_no_call() {
    // Intervals with few common factors make tasks meet in every order.
    let roomy = Schedule { up: lane(700, 4096), ..schedule(lane(1000, 1024), lane(900, 4096), 8) };
    let threaded =
        Schedule { up: lane(700, 128 << 10), down: lane(900, 128 << 10), ..roomy.clone() };
    let tight = Schedule { opening: ms(2), ..Schedule::preset("wait").unwrap() };
    for (name, schedule, costs) in [
        ("roomy", roomy, slow_machine()),
        ("threaded", threaded, slow_machine()),
        ("tight", tight, fast_machine()),
    ] {
        let idle = calls(&mut session(&schedule, Costs::default()), ms(25)..ms(65));
        assert_same(&flooded(&schedule, costs), &idle, name);
        let too_slow = Costs { launch: costs.launch + us(1), ..costs };
        assert!(flooded(&schedule, too_slow) != idle, "{name}: an overrun must show");
    }
}

/// When the first period of commands after a time starts.
fn period_start(sim: &SimSession, after: Duration) -> Duration {
    let ticks = sim.params.flow(Connection::Commands, Direction::Down).ticks(0);
    ticks.tick(ticks.index_from(after))
}

/// Checks the calls of one period against a list of their kinds and their times in microseconds.
#[track_caller]
fn assert_period(schedule: &Schedule, expected: &str) {
    let mut sim = session(schedule, Costs::default());
    let start = period_start(&sim, ms(5));
    let describe = |(time, call): (Duration, Call)| {
        let kind = match call {
            Call::Dma(direction, _) => format!("{direction:?}"),
            other => format!("{other:?}"),
        };
        format!("{}@{}", kind.to_lowercase(), (time - start).as_nanos() as f64 / 1000.0)
    };
    let period = calls(&mut sim, start..start + schedule.commands.interval);
    let found: Vec<_> = period.into_iter().map(describe).collect();
    assert_eq!(found.join(" "), expected.split_whitespace().collect::<Vec<_>>().join(" "));
}

/// A stage is 200 us, and copying a record takes 4. The first call after each pause is cold.
#[test]
fn a_schedule_with_time_to_spare_has_roomy_slots() {
    assert_period(
        &schedule(lane(800, 8000), lane(800, 4000), 4),
        "submit@0 signal@8  submit@10 signal@16
         poll@200 down@206 signal@210  poll@212 down@216 signal@220
         poll@400  poll@416  poll@424 up@432 signal@436
         poll@600 submit@606 signal@612
         submit@614 submit@620 submit@626 submit@632",
    );
}

/// A stage is 30 us, so the batch has to wait for the slot in which it is planned.
#[test]
fn a_short_schedule_has_roomy_slots_while_they_fit() {
    assert_period(
        &schedule(lane(180, 8000), lane(180, 8000), 4),
        "submit@0 signal@8  submit@10 signal@16  poll@18 up@27 signal@31
         poll@37 down@41 signal@45  poll@47 down@51 signal@55  poll@57 submit@61 signal@67
         poll@69  poll@83
         submit@112 submit@118 submit@124 submit@130",
    );
}

/// A stage is 30 us, copying a record takes 5, and making filler 4. The record up is opened just
/// after the two seals.
#[test]
fn a_full_schedule_has_tight_slots() {
    assert_period(
        &schedule(lane(128, 8000), lane(128, 8000), 8),
        "submit@3 signal@8  submit@8.5 signal@13.5  poll@14 up@22 signal@24.8  submit@29.3
         poll@34.3 down@37.3 signal@40.1  poll@40.6 down@43.6 signal@46.4
         poll@46.9 submit@49.9 signal@54.9
         poll@60  poll@66.5
         submit@90 submit@96 submit@102 submit@108 submit@114 submit@120 submit@126",
    );
}

/// The slots of a period would take twice as long as the period. So no call waits for more than
/// half a period, and the batch gives way for no longer than that.
#[test]
fn an_overfull_schedule_makes_all_its_calls_in_each_period() {
    assert_period(
        &schedule(lane(48, 8000), lane(48, 4000), 8),
        "up@5.5 signal@8.3  submit@8.3 submit@8.3  submit@8.3 signal@8.3
         poll@8.3 submit@9 signal@14  submit@14  poll@14 down@16 signal@18.8
         submit@19.3 signal@24.3  submit@24.3 submit@24.3  poll@26  poll@32.5 down@35.5 signal@38.3
         submit@38.3 submit@38.3 submit@38.3  poll@39.5  poll@46.5",
    );
}

#[test]
fn a_long_batch_gives_way_to_the_pipelines() {
    let dmas = |launches| {
        let schedule = schedule(lane(800, 8000), lane(800, 4000), launches);
        let calls = calls(&mut session(&schedule, Costs::default()), ms(4)..ms(8));
        let dmas = calls.into_iter().filter(|(_, call)| matches!(call, Call::Dma(..)));
        dmas.map(|(time, _)| time).collect::<Vec<_>>()
    };
    // The long one lasts from 600 us to 280 us into the next period.
    let short = dmas(4);
    let long = dmas(80);
    assert_eq!((short.len(), long.len()), (15, 15));
    for (short, long) in short.into_iter().zip(long) {
        assert!(long <= short + us(6), "a DMA waited for over one submission: {short:?}, {long:?}");
    }
}

#[test]
fn a_call_waits_at_most_100_us_or_half_a_stage() {
    // The submissions of these batches are due faster than their slots pass.
    for (commands, launches, longest) in
        [(lane(240, 8000), 200, 100), (lane(2000, 160_000), 500, 120)]
    {
        let data = lane(1_000_000, commands.record);
        let mut sim = session(&schedule(commands, data, launches), Costs::default());
        let start = period_start(&sim, sim.params.schedule.opening);
        let stage = sim.params.flow(Connection::Commands, Direction::Down).stage_budget();
        let spacing = (commands.interval - stage) / launches;
        let first = start + stage * 3;
        let calls = calls(&mut sim, first..start + commands.interval);
        let batch = calls.iter().filter(|(_, call)| *call == Call::Submit);
        let delays = batch.zip(0..).map(|((time, _), index)| *time - (first + spacing * index));
        assert_eq!(delays.max(), Some(us(longest)));
    }
}

#[test]
fn a_stalled_worker_leaves_out_the_periods_that_it_missed() {
    let schedule = schedule(lane(800, 8000), lane(800, 4000), 4);
    let mut steady = session(&schedule, Costs::default());
    let period = calls(&mut steady, us(4800)..us(5600)).len();
    let later = calls(&mut steady, ms(26)..ms(40));
    let mut stalled = session(&schedule, Costs::default());
    stalled.nodes[0].worker_stall = ms(8)..ms(24);
    let catching_up = calls(&mut stalled, ms(24)..us(24_800)).len();
    assert!((period..=4 * period).contains(&catching_up), "{catching_up} calls, {period} a period");
    assert_same(&calls(&mut stalled, ms(26)..ms(40)), &later, "afterwards");
}
