//! `--leak-bits`.

use std::collections::HashSet;
use std::time::Duration;

use evenbeat_core::length::Length;
use evenbeat_core::rate::{Governor, LOW_RATE, MOST_LEAK_BITS, Rate};

use crate::{Random, seed};

const FULL: Rate = Rate::megabits(100);
const SECOND: Duration = Duration::from_secs(1);
const HOUR: Length = Length::Fixed(Duration::from_secs(3600));

/// Whether each second is low, for a program that fills the rate in the seconds that it is busy.
fn lows(governor: &mut Governor, seconds: u32, mut is_busy: impl FnMut(u32) -> bool) -> Vec<bool> {
    let content = LOW_RATE.bytes_in(SECOND);
    (0..seconds).map(|at| governor.poll(SECOND * at, content * u64::from(is_busy(at)))).collect()
}

/// The seconds at which the rate changes.
fn changes(lows: &[bool]) -> Vec<usize> {
    (1..lows.len()).filter(|&at| lows[at] != lows[at - 1]).collect()
}

#[test]
fn the_bound_is_the_stated_sum() {
    let mut governor = Governor::new(11, Length::Ladder);
    assert_eq!(governor.spent().bits, 0.0);
    governor.poll(SECOND * 3600, 0);
    let spent = governor.spent();
    assert_eq!((spent.moments, spent.allowed, spent.changes), (60, 2, 0));
    assert_eq!(spent.bits, f64::log2(1.0 + 60.0 + 1770.0));

    let mut governor = Governor::new(16, Length::Ladder);
    governor.poll(SECOND * 86_400, 0);
    let spent = governor.spent();
    assert_eq!((spent.moments, spent.allowed), (73, 3));
    assert_eq!(spent.bits, f64::log2(1.0 + 73.0 + 2628.0 + 62_196.0));
}

#[test]
fn no_plan_exceeds_its_bits() {
    let fixed =
        [0.1, 1.5, 30.0, 3600.0, 3700.0, 3e7].map(Duration::from_secs_f64).map(Length::Fixed);
    for length in fixed.into_iter().chain([Length::Ladder]) {
        for bits in 0..=MOST_LEAK_BITS + 1 {
            let mut governor = Governor::new(bits, length);
            assert!(!governor.poll(Duration::MAX, 0), "it ends low with changes left");
            let spent = governor.spent();
            assert!(
                spent.bits == spent.planned_bits && spent.bits <= bits.min(MOST_LEAK_BITS).into()
            );
        }
    }
}

#[test]
fn no_bits_are_never_low() {
    assert!(!lows(&mut Governor::new(0, Length::Ladder), 7200, |_| false).contains(&true));
}

#[test]
fn programs_give_no_more_traces_than_the_bits_allow() {
    let mut random = Random(seed());
    for bits in [1, 3, 6, 11] {
        let mut traces = HashSet::new();
        let fresh = Governor::new(bits, Length::Fixed(SECOND * 60));
        for _ in 0..4 << bits {
            let mut governor = fresh.clone();
            let turns = [(); 5].map(|()| random.next() % 2400);
            let trace: Vec<bool> = (0..1200)
                .map(|tick| {
                    let is_busy = turns.iter().filter(|&&turn| turn <= tick).count() % 2 == 1;
                    let content = u64::from(is_busy) * (random.next() % 20_000);
                    governor.poll(Duration::from_millis(50 * tick), content)
                })
                .collect();
            traces.insert(changes(&trace));
        }
        let bound = fresh.spent().planned_bits.exp2().round() as usize;
        let count = traces.len();
        assert!(
            bound / 4 < count && count <= bound && bound <= 1 << bits,
            "{count} of {bits} bits"
        );
    }
}

#[test]
fn a_burst_in_an_hour_costs_a_fifth_of_the_bytes_and_under_two_minutes() {
    let tick = Duration::from_millis(250);
    for length in [Length::Ladder, HOUR] {
        for start in (0..3180).step_by(13).map(|start| SECOND * start) {
            let mut governor = Governor::new(16, length);
            let mut work = FULL.bytes_in(SECOND * 300);
            let mut content = 0;
            let mut sent = 0;
            let mut ended = Duration::MAX;
            for due in (0..4 * 3600).map(|index| tick * index) {
                let rate = if governor.poll(due, content) { LOW_RATE } else { FULL };
                sent += rate.bytes_in(tick);
                content = if due < start { 0 } else { rate.bytes_in(tick).min(work) };
                work -= content;
                if work == 0 {
                    ended = ended.min(due);
                }
            }
            assert!(sent < FULL.bytes_in(SECOND * 3600) / 5, "from {start:?}");
            assert!(ended < start + SECOND * (300 + 120), "from {start:?}");
            assert!(governor.spent().changes <= 2, "from {start:?}");
        }
    }
}

#[test]
fn starting_up_and_a_short_pause_cost_no_change() {
    let mut governor = Governor::new(16, HOUR);
    let is_busy = |at| at < 40 || (130..245).contains(&at) || (295..400).contains(&at);
    assert_eq!(changes(&lows(&mut governor, 900, is_busy)), [60, 180, 480]);
}

#[test]
fn a_program_that_is_bound_by_waits_gets_the_full_rate() {
    for (milliseconds, low) in [(30, false), (100, true)] {
        let mut governor = Governor::new(16, HOUR);
        for tick in (0..130_000).step_by(10) {
            governor.poll(Duration::from_millis(tick), 50 * u64::from(tick % milliseconds == 0));
        }
        assert_eq!(governor.poll(SECOND * 130, 0), low);
    }
}

#[test]
fn the_rate_stays_when_the_changes_are_spent() {
    let is_busy = |at| at % 600 >= 300;
    let mut even = Governor::new(11, HOUR);
    assert_eq!(changes(&lows(&mut even, 4000, is_busy)), [60, 360, 660]);
    assert!(even.spent().low_for_good);
    let mut odd = Governor::new(16, HOUR);
    assert_eq!(changes(&lows(&mut odd, 4000, is_busy)), [60, 360, 660, 960]);
    assert!(!odd.spent().low_for_good);
}

#[test]
fn a_sender_that_calls_late_gets_the_same_answers() {
    let mut governor = Governor::new(16, HOUR);
    let first = lows(&mut governor, 1000, |at| (200..500).contains(&at));
    assert_eq!(lows(&mut governor, 1000, |_| true), first);
}
