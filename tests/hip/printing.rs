//! A kernel's `printf` and `assert`, on a padded bus and on an unpadded one.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::LazyLock;

use super::{HIPCC, Ran, build, in_session_with};

static PRINTING: LazyLock<PathBuf> = LazyLock::new(|| build(HIPCC, "printing.hip", "printing"));

fn in_both_modes(arguments: &[&str]) -> [Ran; 2] {
    ["encrypted", "wire"]
        .map(|mode| Ran::of(in_session_with(&["--mode", mode], &*PRINTING).args(arguments)))
}

#[test]
fn every_conversion_prints_as_on_the_host() {
    let wanted = "plain, 100%\n\
        -5 5 4000000000 ff 0XFF 10 q|\n\
        -3 -1099511627776 -1125899906842624 18446744073709551615 8000000000000000\n\
        1 1.500000 2 1.23e+04 1e-05    3.142|2.5     |\n   \
        42|42   |00042|+42| 42|    42|\n\
        word|     right|left      |abc||7\n\
        12345678 9 a string that is longer than what one packet of a lane holds\n\
        0x1234 (nil)\n\
        status 0\n";
    for ran in in_both_modes(&["formats"]) {
        assert_eq!(ran.succeeded().out, wanted);
    }
}

#[test]
fn text_is_out_by_the_time_that_a_wait_returns() {
    for ran in in_both_modes(&["order"]) {
        let out = ran.succeeded().out;
        let lines: Vec<_> = out.lines().filter(|line| !line.starts_with("thread")).collect();
        let rounds =
            (0..40).flat_map(|round| ["kernel", "host"].map(|who| format!("{who} {round}")));
        assert_eq!(lines, rounds.chain(["status 0".into()]).collect::<Vec<_>>());
        assert!(out.rfind("thread") < out.find("kernel 20"));
    }
}

#[test]
fn a_flood_that_outgrows_the_console_loses_no_line_and_keeps_each_threads_order() {
    const LINES: usize = 50_000;
    for ran in in_both_modes(&["flood", &LINES.to_string()]) {
        let out = ran.succeeded().out;
        let mut next = BTreeMap::new();
        for line in out.strip_suffix("status 0\n").unwrap().lines() {
            let thread: usize = line.split(' ').nth(1).unwrap().parse().unwrap();
            let number = next.entry(thread).or_insert(thread);
            let how =
                if thread.is_multiple_of(3) { "at a somewhat greater length" } else { "briefly" };
            assert_eq!(line, format!("thread {thread} says {number}, {how}"));
            *number += 384;
        }
        assert_eq!(out.lines().count(), LINES + 1);
    }
}

#[test]
fn text_gets_out_ahead_of_a_fault() {
    for ran in in_both_modes(&["assertion"]) {
        assert_eq!(ran.out, "before it\nstatus 710\n", "{ran:#?}");
        assert!(
            ran.err.contains("printing.hip:41") && ran.err.contains("ticket < 100"),
            "{ran:#?}"
        );
    }
    for ran in in_both_modes(&["stray", "1000"]) {
        assert!(ran.out.ends_with("number 999\nlast words\nstatus 700\n"), "{ran:#?}");
        assert_eq!(ran.out.lines().count(), 1002);
    }
}

/// The other process has a kernel that can print on the GPU all the while.
#[test]
fn each_process_gets_its_own_text_and_a_call_returns_its_length() {
    let command = format!("{} counts paused", PRINTING.display());
    for ran in in_both_modes(&["beside", &command]) {
        assert_eq!(ran.succeeded().out, include_str!("beside.txt"));
    }
}

#[test]
fn a_full_pipe_holds_up_no_other_process() {
    let mut both = in_session_with(&["--rate", "1G"], "sh");
    let ran = Ran::of(both.args(["-c", r#""$0" download | "$0" reader"#]).arg(&*PRINTING));
    assert_eq!(ran.succeeded().out.lines().count(), 4002);
}
