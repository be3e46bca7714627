//! A stream beside other traffic.

use crate::model::{Link, Stream, run};
use crate::seed;

/// Both flows have been running since before this.
const MEASURED: std::ops::Range<f64> = 20.0..80.0;

fn assert_shares(capacity: f64) {
    let mut unfair = Vec::new();
    for round_trip in [0.01, 0.04, 0.1] {
        for buffer in [0.005, round_trip, 4.0 * round_trip] {
            for cubic_first in [false, true] {
                // The handshake's trains share a busy link in proportion to the rates.
                let busy = Stream::measuring(capacity * 100.0 / (capacity + 100.0));
                let (stream, cubic_start) = match cubic_first {
                    true => (Stream { start: 10.0, ..busy }, 0.0),
                    false => (Stream::measuring(capacity), 10.0),
                };
                let link = Link::new(capacity, round_trip, buffer);
                let history = run(seed(), MEASURED.end, &[stream], |now| Link {
                    has_cubic: now >= cubic_start,
                    ..link
                });
                let cubic = history.mean(MEASURED, |it| it.cubic) / capacity;
                let ours = history.mean(MEASURED, |it| it.delivered[0]) / capacity;
                let case = format!(
                    "{capacity} Mb/s, {round_trip} s, buffer {buffer} s, CUBIC first {cubic_first}: {cubic:.2} and ours {ours:.2}"
                );
                println!("{case}");
                if cubic < 1.0 / 3.0 || ours < 0.2 {
                    unfair.push(case);
                }
            }
        }
    }
    assert!(unfair.is_empty(), "{unfair:#?}");
}

#[test]
fn cubic_keeps_a_third_of_15_megabits() {
    assert_shares(15.0);
}

#[test]
fn cubic_keeps_a_third_of_50_megabits() {
    assert_shares(50.0);
}

#[test]
fn cubic_keeps_a_third_of_110_megabits() {
    assert_shares(110.0);
}

#[test]
fn cubic_keeps_a_third_of_200_megabits() {
    assert_shares(200.0);
}

#[test]
fn cubic_keeps_a_third_of_a_link_that_stalls_all_the_time() {
    for (capacity, buffer) in [(15.0, 0.04), (50.0, 0.04), (110.0, 0.02), (110.0, 0.1)] {
        let link = Link { has_cubic: true, ..Link::new(capacity * 1.25, 0.04, buffer) };
        let history = run(seed(), MEASURED.end, &[Stream::measuring(capacity)], |now| Link {
            relay_stalls: now % 0.025 < 0.005,
            ..link
        });
        let cubic = history.mean(MEASURED, |it| it.cubic) / capacity;
        assert!(cubic > 1.0 / 3.0, "{cubic:.2} of {link:?}");
    }
}

#[test]
fn the_rate_returns_when_cubic_has_gone() {
    let link = Link::new(110.0, 0.04, 0.04);
    let history = run(seed(), 80.0, &[Stream::DEFAULT], |now| Link {
        has_cubic: (5.0..30.0).contains(&now),
        ..link
    });
    assert!(history.mean(20.0..30.0, |it| it.rate) < 50.0);
    assert_eq!(history.mean(70.0..80.0, |it| it.rate), 100.0);
}

#[test]
fn two_streams_share() {
    for capacity in [15.0, 120.0] {
        for buffer in [0.005, 0.05, 0.5] {
            let first = Stream::measuring(capacity);
            let second =
                Stream { start: 10.0, ..Stream::measuring(capacity * 100.0 / (capacity + 100.0)) };
            let history =
                run(seed(), 120.0, &[first, second], |_| Link::new(capacity, 0.04, buffer));
            let shares =
                [0, 1].map(|flow| history.mean(20.0..120.0, |it| it.delivered[flow]) / capacity);
            let case = format!("{shares:.2?} of {capacity} Mb/s with a buffer of {buffer} s");
            println!("{case}");
            assert!(shares[0].min(shares[1]) > 0.12 && shares[0] + shares[1] > 0.6, "{case}");
        }
    }
}

#[test]
fn a_distant_cubic_that_starts_later_has_a_third_within_its_first_minute() {
    for capacity in [15.0, 50.0, 110.0] {
        for (round_trip, buffer) in [(0.1, 0.005), (0.1, 0.02), (0.15, 0.05)] {
            let link = Link { cubic_bursts: 0.002, ..Link::new(capacity, round_trip, buffer) };
            let history = run(seed(), 61.0, &[Stream::measuring(capacity)], |now| Link {
                has_cubic: now >= 1.0,
                ..link
            });
            let cubic = history.mean(1.0..61.0, |it| it.cubic) / capacity;
            println!("{cubic:.2} of {capacity} Mb/s, {round_trip} s, buffer {buffer} s");
            assert!(cubic > 1.0 / 3.0);
        }
    }
}
