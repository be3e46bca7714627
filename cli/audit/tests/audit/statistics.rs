//! False alarms and power, on traces whose truth is known.

use std::time::Duration;

use evenbeat_audit::SeededRng;
use evenbeat_audit::attack::{Finding, attack};
use evenbeat_audit::trace::{Batch, Channel, Observation, Observer, Trial};
use evenbeat_audit::trials::fit_window;
use evenbeat_core::device::Direction;
use evenbeat_core::params::{Mode, SessionParams};
use evenbeat_core::schedule::Schedule;
use rand::{Rng, SeedableRng};

use crate::synthetic::{Habits, WINDOW, session};

fn finding(seed: u64, inputs: usize, rounds: usize, habits: Habits) -> Finding {
    attack(&[&session(seed, inputs, rounds, habits).0], Observer::Wire, WINDOW).unwrap()
}

#[test]
fn false_alarms_are_as_rare_as_stated_under_drift_memory_stalls_and_overruns() {
    let audits = std::env::var("EVENBEAT_TEST_SEEDS").map_or(300, |seeds| seeds.parse().unwrap());
    let findings = (0..audits).map(|seed| {
        let inputs = 2 + seed as usize % 2;
        let takes = WINDOW * (seed % 3) as u32;
        (inputs, finding(seed, inputs, 24, Habits { takes, ..Habits::default() }))
    });
    let findings: Vec<_> = findings.collect();
    let share = |holds: &dyn Fn(&Finding, f64) -> bool| {
        let holding = findings.iter().filter(|(inputs, found)| holds(found, 1.0 / *inputs as f64));
        holding.count() as f64 / audits as f64
    };
    let margin = |rate: f64| 3.0 * (rate * (1.0 - rate) / audits as f64).sqrt();
    // One observer has half of the 1%.
    let alarms = share(&|found, _| found.leak);
    let misses = share(&|found, chance| !(found.interval[0]..found.interval[1]).contains(&chance));
    // Rare events say little in a short test, so the same p-values are also checked at 20%.
    let features = share(&|found, _| found.features_p <= 0.8);
    let classifier = share(&|found, _| found.classifier_p <= 0.8);
    println!("of {audits} audits, {alarms} raised an alarm and {misses} missed chance");
    assert!(alarms <= 0.005 + margin(0.005), "{alarms}");
    assert!(misses <= 0.01, "{misses}");
    assert!((features - 0.2).abs() <= margin(0.2), "{features}");
    assert!((0.05..=0.2 + margin(0.2)).contains(&classifier), "{classifier}");
}

#[test]
fn the_smallest_detectable_shift_is_found_and_a_tenth_of_it_is_not() {
    let stated = |rounds| finding(0, 2, rounds, Habits::default()).smallest_shift().unwrap();
    let shift = stated(100);
    let found = |delay| {
        let habits = Habits { delay, ..Habits::default() };
        (1..=20).filter(|&seed| finding(seed, 2, 100, habits).leak).count()
    };
    let whole = found(shift);
    let tenth = found(shift / 10.0);
    assert!(whole >= 16 && tenth <= 4, "{shift} ns: {whole} and {tenth} of 20");
    let ratio = shift / stated(1600);
    assert!((3.0..6.0).contains(&ratio), "16 times the trials gained {ratio}");
}

#[test]
fn a_leak_is_named_and_measured() {
    let grown = finding(1, 2, 20, Habits { growth: 16, ..Habits::default() });
    assert!(grown.leak && grown.accuracy == 1.0 && grown.interval[0] > 0.5, "{grown:?}");
    assert!(grown.differences[0].feature.contains("size") && grown.differences[0].inputs == [1, 0]);

    let delayed = finding(2, 3, 200, Habits { delay: 20e3, ..Habits::default() });
    let best = &delayed.differences[0];
    assert!(delayed.leak && best.inputs[0] == 2 && (18e3..22e3).contains(&best.median), "{best:?}");
}

#[test]
fn a_brief_delay_is_found_among_many_datagrams_beside_an_idle_connection() {
    let window = Duration::from_millis(500);
    let mut rng = SeededRng::seed_from_u64(0);
    let mut trial = |delay| {
        let mut observations = Vec::new();
        for tick in 0..5000 {
            for direction in [Direction::Up, Direction::Down] {
                let late = if direction == Direction::Up && tick < 40 { delay } else { 0 };
                let time = tick * 100_000 + late + rng.random_range(0..10_000);
                let channel = Channel::Datagrams(direction);
                observations.push(Observation { time, channel, bytes: 1232, took: 0 });
            }
        }
        if rng.random_ratio(1, 10) {
            let channel = Channel::Ack(0, Direction::Up);
            observations.push(Observation { time: 7, channel, bytes: 0, took: 0 });
        }
        Trial { overran: false, observations }
    };
    for delay in [0, 20_000] {
        let rounds = (0..50).map(|_| vec![trial(0), trial(delay)]).collect();
        let found =
            attack(&[&Batch { mode: Mode::Encrypted, rounds }], Observer::Wire, window).unwrap();
        assert_eq!(found.leak, delay > 0, "{found:?}");
        assert!(
            !found.leak || found.differences[0].feature.starts_with("datagrams up"),
            "{found:?}"
        );
        let channels: Vec<_> = found.sensitivity.iter().map(|it| &it.channel).collect();
        assert_eq!(channels, ["datagrams up", "datagrams down"]);
    }
}

#[test]
fn overruns_are_marked_and_a_failure_keeps_the_rounds_before_it() {
    let (slow, _) = session(3, 2, 20, Habits { takes: WINDOW * 3 / 2, ..Habits::default() });
    assert!(slow.rounds.iter().all(|round| !round[0].overran && round[1].overran));
    assert!(slow.trials().all(|trial| trial.observations.len() == 6));

    let fails_at = Some(WINDOW * 22);
    let (cut_short, went_well) = session(3, 2, 20, Habits { fails_at, ..Habits::default() });
    assert_eq!((cut_short.rounds.len(), went_well), (9, false));
    assert!(attack(&[&cut_short], Observer::Wire, WINDOW).is_err());
}

#[test]
fn windows_hold_whole_periods_of_every_flow() {
    let fitted = |schedule, millis| {
        let params = SessionParams { schedule, ..SessionParams::default() };
        fit_window(&params, Duration::from_millis(millis)).as_millis()
    };
    let preset = |name| Schedule::preset(name).unwrap();
    assert_eq!([0, 12, 13].map(|millis| fitted(preset("wan"), millis)), [12, 12, 24]);
    assert_eq!(fitted(preset("lan"), 1), 22);
    assert_eq!(fitted(preset("wait"), 1), 10, "a page moves once in this time");
    let mut odd = preset("wan");
    odd.up.interval = Duration::from_nanos(6_000_001);
    assert_eq!(fitted(odd, 13), 16);
}
