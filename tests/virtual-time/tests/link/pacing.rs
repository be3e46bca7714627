//! In a padded mode every packet leaves on its tick, whatever it holds and however busy the machine is.

use std::collections::BTreeSet;
use std::time::Duration;

use evenbeat_core::device::Key;
use evenbeat_core::params::{Mode, SessionParams};
use evenbeat_core::program::Op;
use evenbeat_core::rate::{Rate, Rates};
use evenbeat_core::wire::{PathSecret, Transport};
use evenbeat_sim_session::sim::{SimSession, ms};
use evenbeat_sim_session::threads::SendThread;

use crate::{every, sent_from, up, us};

/// The stage budget of a lane of 1 KiB records: 200 us, and a nanosecond for every four bytes.
const STAGE: Duration = Duration::from_nanos(200_256);
/// The lead of a tick with one datagram: 200 us, and a nanosecond for every byte.
const LEAD: Duration = Duration::from_nanos(201_250);
/// The same on a short tick, which has 20 us.
const SHORT_LEAD: Duration = Duration::from_nanos(21_250);
const NANO: Duration = Duration::from_nanos(1);

const UP: usize = 0;
const DOWN: usize = 1;

/// How long after its tick a wire's latest packet left, if its sending thread is slow in some way.
fn late_by(interval: Duration, wire: usize, slow: impl FnOnce(&mut SendThread)) -> Duration {
    let mut sim = SimSession::new(every(interval, Mode::Encrypted));
    slow(&mut sim.wires_mut().nth(wire).unwrap().sending);
    sim.run_to(interval * 10);
    let wire = sim.wires().nth(wire).unwrap();
    let ticks = wire.path.ticks;
    let sent = wire.log.last().unwrap().0;
    sent - ticks.tick(ticks.index_from(sent + NANO) - 1)
}

#[test]
fn every_tick_has_the_packets_that_the_rate_has_paid_for() {
    // A tick of 1 ms has 3,125 bytes. Over TCP, the headers of three segments and an acknowledgement
    // take 344 of those.
    for (transport, bytes, on_wire) in [
        (Transport::Datagrams, 1202, 1250),
        (Transport::SmallDatagrams, 548, 596),
        (Transport::Tcp, 2781, 3125),
    ] {
        let rates = Some(Rates::both(Rate::megabits(25)));
        let params = SessionParams { rates, ..every(ms(1), Mode::Encrypted) };
        let mut sim = SimSession::over(transport, params);
        sim.load_probe();
        sim.flood(50);
        sim.run_to(ms(100));
        // Ticks down come a lead after the worker has had three stage budgets.
        let firsts = [us(0), 3 * STAGE + us(200) + Duration::from_nanos(3125)];
        for (trace, first) in sim.wire_trace().into_iter().zip(firsts) {
            let paid = |ticks: u64| (ticks * 3125 / on_wire) as usize;
            let tick = |index| vec![(first + ms(index), bytes); paid(index + 1) - paid(index)];
            assert_eq!(trace, (0..100).flat_map(tick).collect::<Vec<_>>(), "{transport:?}");
        }
    }
}

#[test]
fn dither_moves_packets_within_100_us_by_its_secret_and_not_by_the_program() {
    let trace = |secret: Option<u8>, launches| {
        let mut sim = SimSession::new(every(ms(1), Mode::Encrypted));
        if let Some(secret) = secret.map(|byte| PathSecret(Box::new(Key([byte; 32])))) {
            sim.wires_mut().for_each(|wire| wire.sending.sender.dither(&secret));
        }
        sim.load_probe();
        sim.flood(launches);
        sim.run_to(us(100_900));
        sim.wire_trace()
    };
    let dithered = trace(Some(1), 0);
    assert!(dithered == trace(Some(1), 50) && dithered != trace(Some(2), 0));
    for (moved, plain) in dithered.iter().zip(trace(None, 0)) {
        let delays = moved.iter().zip(&plain).map(|(moved, plain)| moved.0 - plain.0);
        let delays: BTreeSet<_> = delays.collect();
        assert!(delays.len() > 90 && delays.iter().all(|&it| it <= us(100)), "{delays:?}");
    }
}

#[test]
fn a_sender_that_was_held_up_catches_up_and_leaves_no_tick_out() {
    let mut sim = SimSession::new(every(ms(1), Mode::Encrypted));
    up(&mut sim).sending.suspended = us(10_100)..us(13_100);
    sim.run_to(us(15_500));
    let expected = [10_000, 13_100, 13_100, 13_100, 14_000, 15_000].map(us);
    assert_eq!(sent_from(up(&mut sim), ms(10)), expected);
}

#[test]
fn a_sender_catches_up_with_a_second_at_most() {
    // The tick at 11 ms is in hand, so the first that can be left out is at 12 ms.
    for (wakes, burst) in [(ms(1012), 1002), (ms(1012) + NANO, 1)] {
        let mut sim = SimSession::new(every(ms(1), Mode::Encrypted));
        up(&mut sim).sending.suspended = us(10_100)..wakes;
        sim.run_to(us(1_013_500));
        assert_eq!(sent_from(up(&mut sim), ms(11)), [vec![wakes; burst], vec![ms(1013)]].concat());
    }
}

#[test]
fn a_tick_has_its_whole_lead_to_be_sealed_in_and_no_more() {
    for (interval, lead) in [(ms(1), LEAD), (us(200), SHORT_LEAD)] {
        for wire in [UP, DOWN] {
            let late = |time| late_by(interval, wire, |thread| thread.seal_time = time);
            assert_eq!([late(lead), late(lead + us(1))], [us(0), us(1)], "{interval:?}, {wire}");
        }
    }
}

#[test]
fn the_final_spin_hides_a_late_waking() {
    // It is 100 us. A thread that wakes within it to seal does not sleep again.
    let late = |time| late_by(ms(1), UP, |thread| thread.oversleep = time);
    assert_eq!([us(100), us(100) + NANO, us(102)].map(late), [us(0), NANO, us(0)]);
    assert_eq!([LEAD, LEAD + us(1)].map(late), [us(0), us(1)]);
}

#[test]
fn a_sender_with_a_short_lead_wakes_early_and_does_not_sleep_again() {
    let late = |time| late_by(us(200), UP, |thread| thread.oversleep = time);
    assert_eq!([late(us(20)), late(us(60)), late(us(61))], [us(0), us(0), us(1)]);
}

#[test]
fn a_locked_source_costs_a_packets_content_and_never_its_time() {
    // The packet that is due at 30 ms waits for content until 100 us into its lead.
    let cutoff = ms(30) - LEAD + us(100);
    let run = |unlocked| {
        let mut sim = SimSession::new(every(ms(1), Mode::Encrypted));
        let stream = sim.stream();
        up(&mut sim).sending.source_locked = ms(25)..unlocked;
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
fn a_path_that_resumes_leaves_out_its_missed_ticks_and_those_of_the_next_25_ms() {
    let mut sim = SimSession::new(every(ms(1), Mode::Encrypted));
    sim.cut(0, ms(10)..us(20_500));
    sim.run_to(us(47_500));
    assert_eq!(sent_from(up(&mut sim), ms(19)), [19, 20, 46, 47].map(ms));
}
