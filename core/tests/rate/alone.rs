//! A stream with the link to itself.

use std::time::Duration;

use evenbeat_core::rate::{Controller, LOW_RATE, Rate, Sample};

use crate::model::{History, Link, Overflow, Stream, run};
use crate::{Random, seed};

/// From one acknowledgement a tick, to one from a direction that is at the least rate.
const ACK_GAPS: [f64; 3] = [0.0, 0.01, 0.156];

fn wide(round_trip: f64) -> Link {
    Link::new(1000.0, round_trip, 0.05)
}

fn alone(time: f64, link: impl FnMut(f64) -> Link) -> History {
    run(seed(), time, &[Stream::DEFAULT], link)
}

#[track_caller]
fn assert_holds(ceiling: f64, time: f64, mut link: impl FnMut(f64) -> Link) {
    let history = run(seed(), time, &[Stream { ceiling, ..Stream::DEFAULT }], &mut link);
    let left = history.time_until(0.0, |rate| rate < ceiling);
    assert!(left > time, "it left the ceiling after {left} s of {:?}", link(left));
}

#[test]
fn random_loss_and_jitter_leave_it_at_the_ceiling() {
    for (round_trip, loss) in
        [(0.05, 0.0), (0.05, 0.0002), (0.05, 0.01), (0.15, 0.03), (0.05, 0.05)]
    {
        for (jitter, reorders) in [(0.0, false), (0.01, false), (0.01, true)] {
            for ack_gap in ACK_GAPS {
                assert_holds(100.0, 15.0, |_| Link {
                    loss,
                    jitter,
                    reorders,
                    ack_gap,
                    ..wide(round_trip)
                });
            }
        }
    }
}

#[test]
fn so_do_hours_of_drift() {
    for (drift, loss, jitter) in [(200e-6, 0.03, 0.0), (-200e-6, 0.05, 0.01)] {
        assert_holds(2.0, 7200.0, |_| Link { drift, loss, jitter, ..wide(0.05) });
    }
}

#[test]
fn so_do_changes_of_route() {
    for step in [0.004, 0.028, 0.2] {
        for (loss, jitter) in [(0.0, 0.0), (0.01, 0.0), (0.03, 0.01)] {
            for ack_gap in ACK_GAPS {
                assert_holds(100.0, 15.0, |now| {
                    let there = 0.025 + if (4.0..11.0).contains(&now) { step } else { 0.0 };
                    Link { there, loss, jitter, ack_gap, ..wide(0.05) }
                });
            }
        }
    }
}

#[test]
fn so_does_a_queue_on_the_way_back() {
    assert_holds(100.0, 20.0, |now| Link {
        back: 0.025 + now % 5.0 / 5.0,
        loss: 0.01,
        ..wide(0.05)
    });
}

#[test]
fn so_do_the_stalls_of_an_overloaded_machine() {
    // A relay with room for 10 ms of packets, one with room for all, and one that carries TCP.
    for (buffer, overflow) in
        [(125e3, Overflow::Drops), (8e6, Overflow::Drops), (2e6, Overflow::Blocks)]
    {
        let mut random = Random(seed());
        let mut stalls = [0.0..0.0, 0.0..0.0];
        assert_holds(100.0, 100.0, |now| {
            for stall in stalls.iter_mut().filter(|stall| now >= stall.end) {
                let start = now + 0.4 * random.unit();
                *stall = start..start + 0.3 * random.unit().powi(3);
            }
            let [relay_stalls, sender_stalls] = stalls.each_ref().map(|stall| stall.contains(&now));
            Link { buffer, overflow, relay_stalls, sender_stalls, ..Link::new(500.0, 0.0001, 0.0) }
        });
    }
}

#[test]
fn it_settles_just_under_a_narrow_link() {
    let drops = [0.005, 0.05, 2.0].map(|buffer| (buffer, Overflow::Drops));
    for (buffer, overflow) in
        drops.into_iter().chain([(0.1, Overflow::Polices), (1.0, Overflow::Blocks)])
    {
        for (measured, loss) in [(100.0, 0.0), (15.0, 0.0), (15.0, 0.01), (1.0, 0.0)] {
            for ack_gap in ACK_GAPS {
                let link = Link { overflow, loss, ack_gap, ..Link::new(15.0, 0.04, buffer) };
                let history = run(seed(), 45.0, &[Stream::measuring(measured)], |_| link);
                let rate = history.mean(20.0..45.0, |it| it.rate);
                let queue = history.mean(20.0..45.0, |it| it.queue);
                let case = format!("{rate} Mb/s, {queue} s of queue, from {measured} on {link:?}");
                assert!((12.4..15.5).contains(&rate) && queue < 0.025, "{case}");
            }
        }
    }
}

#[test]
fn a_slight_overload_does_not_fill_a_deep_buffer() {
    for capacity in [99.8, 99.0, 96.0] {
        let history = alone(60.0, |_| Link::new(capacity, 0.04, 2.0));
        let queue = history.0.iter().map(|it| it.queue).fold(0.0, f64::max);
        let rate = history.mean(0.0..60.0, |it| it.rate);
        assert!(queue < 0.1 && rate > 80.0, "{rate} Mb/s and {queue} s of queue on {capacity}");
    }
}

#[test]
fn a_link_that_was_taken_to_carry_the_ceiling_is_not_left_to_drop() {
    for capacity in [85.0, 93.0, 97.0] {
        for buffer in [0.005, 0.01, 0.02, 0.1] {
            let history = alone(15.0, |_| Link::new(capacity, 0.04, buffer));
            let rate = history.mean(5.0..15.0, |it| it.rate);
            assert!((70.0..capacity).contains(&rate), "{rate} Mb/s on {capacity} with {buffer} s");
        }
    }
}

#[test]
fn it_follows_a_fall_to_a_tenth_and_back() {
    for (round_trip, loss) in [(0.002, 0.0), (0.05, 0.01), (0.15, 0.0)] {
        for buffer in [0.005, 0.05, 2.0] {
            for end in [23.0, 24.5, 26.0] {
                let link = Link { loss, ..Link::new(110.0, round_trip, buffer) };
                let history = alone(40.0, |now| Link {
                    capacity: if (3.0..end).contains(&now) { 11.0 } else { 110.0 },
                    ..link
                });
                let down = history.time_until(3.0, |rate| rate <= 11.0);
                let used = history.mean(3.0..end, |it| it.delivered[0]);
                let up = history.time_until(end, |rate| rate == 100.0);
                let case = format!("down in {down} s, to {used} Mb/s, up in {up} s, on {link:?}");
                assert!(down <= 1.0 && used > 8.5 && up <= 10.0, "{case}");
                assert_eq!(history.mean(37.0..40.0, |it| it.rate), 100.0, "{case}");
            }
        }
    }
}

#[test]
fn it_climbs_quickly_from_a_measure_that_was_too_low() {
    let history =
        run(seed(), 10.0, &[Stream::measuring(2.0)], |_| Link { loss: 0.01, ..wide(0.05) });
    assert_eq!(history.mean(7.0..10.0, |it| it.rate), 100.0);
}

#[test]
fn it_backs_off_in_a_silence_and_returns() {
    let history =
        alone(30.0, |now| Link { loss: f64::from((2.0..17.0).contains(&now)), ..wide(0.05) });
    assert!(history.time_until(2.0, |rate| rate <= 50.0) < 2.5);
    assert_eq!(history.mean(15.0..17.0, |it| (it.rate * 1e6).round()), Rate::LEAST.0 as f64);
    assert_eq!(history.mean(22.0..30.0, |it| it.rate), 100.0);
}

#[test]
fn a_cap_teaches_it_nothing_of_higher_rates() {
    for (capacity, allowed) in [(15.0, 12.0..15.0), (1000.0, 100.0..101.0)] {
        let history = run(seed(), 70.0, &[Stream::measuring(capacity)], |now| Link {
            cap: (10.0..60.0).contains(&now).then_some(LOW_RATE),
            ..Link::new(capacity, 0.05, 0.1)
        });
        assert!((history.mean(11.0..60.0, |it| it.delivered[0]) - 1.0).abs() < 0.01);
        assert!(history.during(12.0..60.0).iter().all(|it| allowed.contains(&it.rate)));
        assert!(history.mean(60.0..70.0, |it| it.delivered[0]) > 0.99 * allowed.start);
    }
}

#[test]
fn no_sample_takes_it_off_the_ladder() {
    let mut random = Random(seed());
    let ceiling = Rate::megabits(100);
    for _ in 0..300 {
        let mut controller =
            Controller::new(ceiling, Some(Rate(random.next() >> 36)), Duration::ZERO);
        let odds = 2 + random.next() % 200;
        for index in 0..1000 {
            let mut or_wild = |honest: u64| match random.next() % odds {
                0 => {
                    [0, u64::MAX, random.next() >> (random.next() % 64)][random.next() as usize % 3]
                }
                _ => honest,
            };
            let now = Duration::from_millis(50 * index);
            let sample = Sample {
                number: or_wild(100 * index).min(100 * index + 99),
                sent: now,
                sent_bytes: or_wild(125_000 * index),
                arrived: Duration::from_millis(or_wild(50 * index))
                    .saturating_mul(or_wild(1) as u32),
                received: or_wild(100 * index),
                round_trip: Duration::from_secs(or_wild(0)),
            };
            controller.on_sample(sample, now);
            assert!((Rate::LEAST..=ceiling).contains(&controller.poll(now, None)));
        }
    }
}
