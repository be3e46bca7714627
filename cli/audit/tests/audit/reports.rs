//! The verdict, and users' text in each form of the report.

use evenbeat_audit::report::Report;
use evenbeat_audit::store::{Clock, Setup};
use evenbeat_audit::trace::{Batch, Channel};
use evenbeat_core::params::Mode::{Baseline, Encrypted, Managed};

use crate::synthetic::{Habits, batch, setup};

fn leaky() -> Habits {
    Habits { growth: 16, ..Habits::default() }
}

#[test]
fn only_the_judged_mode_decides() {
    let batches = [batch(Encrypted, 1, Habits::default()), batch(Baseline, 2, leaky())];
    let judge = |mode| Report::new(&setup(), &batches, mode);
    assert!(!judge(Encrypted).unwrap().leak);
    let text = judge(Baseline).unwrap().to_string();
    assert!(text.contains("Leak in `baseline` mode, on the wire and the bus."), "{text}");
    assert!(judge(Managed).is_err_and(|error| error.to_string().contains("has 0 trials")));
}

#[test]
fn a_control_that_shows_nothing_is_pointed_out() {
    let batches = [Baseline, Encrypted].map(|mode| batch(mode, 1, Habits::default()));
    let notes = Report::new(&setup(), &batches, Encrypted).unwrap().notes;
    assert!(notes[0].contains("look alike even in `baseline`"), "{notes:?}");
}

#[test]
fn the_bus_of_a_simulator_on_real_clocks_does_not_count() {
    let mut bus_only: Batch = batch(Encrypted, 1, leaky());
    for trial in bus_only.rounds.iter_mut().flatten() {
        trial.observations.retain(|seen| seen.channel == Channel::Submit);
    }
    for (clock, leak) in [(Clock::Real, true), (Clock::RealWithSimulator, false)] {
        let batches = std::slice::from_ref(&bus_only);
        let report = Report::new(&Setup { clock, ..setup() }, batches, Encrypted).unwrap();
        assert_eq!((report.leak, report.to_string().contains("leak, not counted")), (leak, !leak));
    }
}

#[test]
fn hostile_text_stays_text() {
    const HOSTILE: &str = "\"><script>alert('`1`')</script>&amp;\x1b[2J\nLeak";
    let text = || String::from(HOSTILE);
    let inputs = vec![text(), text()];
    let program = text();
    let gpu = text();
    let schedule = text();
    let hostile = Setup { inputs, program, gpu, schedule, cores: text(), ..setup() };
    let report = Report::new(&hostile, &[batch(Baseline, 1, leaky())], Baseline).unwrap();

    let page = report.to_html();
    assert!(!page.contains("<script") && !page.contains("\"><script") && !page.contains("src="));
    assert!(page.contains("&quot;&gt;&lt;script&gt;alert('`1`')&lt;/script&gt;&amp;amp;"));
    let lines = report.to_string();
    assert!(!lines.contains('\x1b') && lines.matches("\nLeak").count() == 1, "{lines}");
    let json: serde_json::Value = serde_json::from_str(&report.to_json()).unwrap();
    assert_eq!(json["setup"]["inputs"][1], HOSTILE);
    assert_eq!((&json["leak"], &json["modes"][0]["trials"]), (&true.into(), &80.into()));
}
