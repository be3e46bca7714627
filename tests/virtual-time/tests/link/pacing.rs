//! In a padded mode every record leaves on its tick, whatever it holds and however busy the machine is.

use std::time::Duration;

use evenbeat_core::length::Length;
use evenbeat_core::params::Mode;
use evenbeat_core::program::Op;
use evenbeat_sim_session::sim::{SimSession, ms, params};
use evenbeat_sim_session::threads::SendThread;
use evenbeat_sim_session::wire::Wire;

use crate::{commands, every, sent_from, us};

/// The stage budget of a lane of 1 KiB records: 200 us, and a nanosecond for every four bytes.
const STAGE: Duration = Duration::from_nanos(200_256);
/// The lead of a low-latency lane of commands: 14 us, and a nanosecond for every two bytes.
const SHORT_LEAD: Duration = Duration::from_nanos(14_512);
const NANO: Duration = Duration::from_nanos(1);

const COMMANDS_UP: usize = 0;
const DATA_UP: usize = 1;
const REPORTS_DOWN: usize = 2;
const DATA_DOWN: usize = 3;

/// How long after the tick before it a wire's latest record left.
fn lateness(wire: &Wire) -> Duration {
    let ticks = wire.flow.sends();
    let sent = wire.log.last().unwrap().0;
    sent - ticks.tick(ticks.index_from(sent + NANO) - 1)
}

/// How late a flow's records leave if its sending thread is slow in some way.
fn late_by(interval: Duration, flow: usize, slow: impl FnOnce(&mut SendThread)) -> Duration {
    let mut sim = SimSession::new(every(interval, Mode::Encrypted));
    slow(&mut sim.nodes[0].wires_mut().nth(flow).unwrap().sending);
    sim.run_to(interval * 10);
    lateness(sim.nodes[0].wires().nth(flow).unwrap())
}

#[test]
fn every_tick_has_one_record_and_data_connections_take_turns() {
    for mode in [Mode::Managed, Mode::Encrypted] {
        let mut sim = SimSession::new(params(mode, 2, Length::Ladder));
        sim.load_probe();
        sim.flood(50);
        sim.run_to(ms(100));
        // Records down leave four stage budgets into their period.
        let data_stage = Duration::from_nanos(200_512);
        let first_and_period = [
            (us(0), us(1000)),
            (us(0), us(1400)),
            (us(700), us(1400)),
            (4 * STAGE, us(1000)),
            (4 * data_stage, us(1800)),
            (4 * data_stage + us(900), us(1800)),
        ];
        for (wire, (first, period)) in sim.nodes[0].wires().zip(first_and_period) {
            let ticks = (0..).map(|index| first + period * index);
            let expected: Vec<_> = ticks.take_while(|&tick| tick < sim.now).collect();
            assert_eq!(sent_from(wire, us(0)), expected, "{:?}", wire.flow);
        }
    }
}

#[test]
fn a_sender_that_was_held_up_catches_up_and_leaves_no_tick_out() {
    let mut sim = SimSession::new(every(ms(1), Mode::Encrypted));
    commands(&mut sim).sending.suspended = us(10_100)..us(13_100);
    sim.run_to(us(15_500));
    let expected = [10_000, 13_100, 13_100, 13_100, 14_000, 15_000].map(us);
    assert_eq!(sent_from(commands(&mut sim), ms(10)), expected);
}

#[test]
fn a_record_has_its_whole_lead_to_be_sealed_in_and_no_more() {
    let short_stage = Duration::from_nanos(28_256);
    for (interval, flow, lead) in [
        (ms(1), COMMANDS_UP, 3 * STAGE),
        (ms(1), DATA_UP, 3 * STAGE),
        (ms(1), REPORTS_DOWN, STAGE),
        (ms(1), DATA_DOWN, STAGE),
        (us(200), COMMANDS_UP, SHORT_LEAD),
        (us(200), DATA_UP, 3 * short_stage),
        (us(200), REPORTS_DOWN, Duration::from_nanos(14_256)),
    ] {
        let late = |time| late_by(interval, flow, |thread| thread.seal_time = time);
        assert_eq!([late(lead), late(lead + us(1))], [us(0), us(1)], "{interval:?}, flow {flow}");
    }
}

#[test]
fn the_final_spin_hides_a_late_waking() {
    // It is 100 us, or half of a stage budget that is a quarter of the interval.
    for (interval, spin) in [(ms(1), us(100)), (us(400), us(50))] {
        let late = |time| late_by(interval, COMMANDS_UP, |thread| thread.oversleep = time);
        assert_eq!([late(spin), late(spin + us(1))], [us(0), us(1)], "{interval:?}");
    }
}

#[test]
fn a_sender_with_a_short_lead_wakes_early_and_does_not_sleep_again() {
    let late = |time| late_by(us(200), COMMANDS_UP, |thread| thread.oversleep = time);
    assert_eq!([late(us(20)), late(us(60)), late(us(61))], [us(0), us(0), us(1)]);
}

#[test]
fn a_locked_source_costs_a_records_content_and_never_its_time() {
    // The record that is due at 30 ms waits for content until half a stage budget into its lead.
    let cutoff = ms(30) - 3 * STAGE + STAGE / 2;
    let run = |unlocked| {
        let mut sim = SimSession::new(every(ms(1), Mode::Encrypted));
        let stream = sim.stream();
        commands(&mut sim).sending.source_locked = ms(25)..unlocked;
        sim.run_to(ms(26));
        let point = sim.enqueue(stream, Op::Stamp);
        sim.run_until(|sim| sim.process.order.is_settled(point));
        let settled = sim.now;
        sim.run_to(ms(50));
        (settled, sim.wire_trace())
    };
    let (early, trace) = run(ms(29) + us(100));
    for (unlocked, delay) in [(cutoff, ms(0)), (cutoff + NANO, ms(1)), (ms(35), ms(6))] {
        assert!(run(unlocked) == (early + delay, trace.clone()), "{unlocked:?}");
    }
}

#[test]
fn a_flow_that_resumes_leaves_out_its_missed_ticks_and_those_of_the_next_25_ms() {
    let mut sim = SimSession::new(every(ms(1), Mode::Encrypted));
    sim.cut(0, ms(10)..us(20_500));
    sim.run_to(us(47_500));
    assert_eq!(sent_from(commands(&mut sim), ms(19)), [19, 20, 46, 47].map(ms));
}

#[test]
fn the_records_that_are_wrapped_after_a_cut_have_three_times_the_lead() {
    let late = |seal_time, records| {
        let mut sim = SimSession::new(every(ms(2), Mode::Encrypted));
        sim.cut(0, ms(10)..ms(20));
        sim.nodes[0].down[1].sending.seal_time = seal_time;
        sim.run_until(|sim| sent_from(&sim.nodes[0].down[1], ms(30)).len() == records);
        lateness(&sim.nodes[0].down[1])
    };
    // The window is six records.
    assert_eq!([late(3 * STAGE, 6), late(3 * STAGE + us(1), 6)], [us(0), us(1)]);
    assert_eq!(late(3 * STAGE, 7), 2 * STAGE);
}

#[test]
fn the_end_is_announced_200_ms_before_its_step_and_all_flows_stop_there() {
    for (ended, step) in [(ms(799), ms(1000)), (ms(800), ms(1250))] {
        let mut sim = SimSession::new(every(ms(1), Mode::Encrypted));
        // By this time, the record of the next tick has been sealed.
        sim.run_until(|sim| sim.now > ended - us(500));
        sim.finish();
        for flow in sim.wire_trace() {
            assert!((step..step + ms(1)).contains(&flow.last().unwrap().0), "{ended:?}");
        }
        assert!(matches!(sim.links[0].server.outcome, Some((_, Ok(())))));
    }
}

#[test]
fn the_links_to_several_servers_end_together_though_one_has_sealed_its_record() {
    let params = every(ms(1), Mode::Encrypted);
    let mut sim = SimSession::with_servers(params, 2, &Default::default());
    // The record at 800 ms is the last that could announce an end at 1 s. One link seals it late.
    sim.nodes[1].up[0].sending.suspended = us(799_100)..us(799_950);
    sim.run_until(|sim| sim.now > us(799_500));
    sim.finish();
    for flow in sim.wire_trace() {
        assert!((ms(1250)..ms(1251)).contains(&flow.last().unwrap().0));
    }
}
