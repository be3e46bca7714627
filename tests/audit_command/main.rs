//! `evenbeat audit`, as a user meets it. On real clocks these tests rely on sizes, never on times.

#[allow(dead_code)]
#[path = "../command/harness.rs"]
mod harness;

use std::fs;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use rustix::thread::{CapabilitySet, remove_capability_from_bounding_set};
use serde_json::Value;

use crate::harness::{Outcome, Running, evenbeat, outcome};

fn command(folder: &Path, flags: &str, program: &[&str]) -> Command {
    let mut command = evenbeat(&["audit", "--backend", "sim"]);
    command.current_dir(folder).args(flags.split_whitespace());
    command.args(program.first().map(|_| "--")).args(program);
    command
}

fn audit(folder: &Path, flags: &str, program: &[&str]) -> Outcome {
    outcome(&mut command(folder, flags, program))
}

fn json(text: &str) -> Value {
    serde_json::from_str(text).expect(text)
}

#[test]
fn the_exit_status_follows_the_judged_mode_and_trials_accumulate() {
    let folder = tempfile::tempdir().unwrap();
    let audit = |flags: &str| audit(folder.path(), &format!("--keep kept {flags}"), &[]);
    audit("--victim bfs --trials 20").expect(2, "has 10 trials of each input");
    let shown = audit("--victim bfs --trials 30 --html page --json found").expect(0, "").stdout;
    assert!(shown.contains("No leak found in `encrypted` mode."), "{shown}");
    let read = |name| fs::read_to_string(folder.path().join(name)).unwrap();
    assert_eq!(read("page").matches("<svg").count(), 8);
    let baseline = &json(&read("found"))["modes"][0];
    assert!(baseline["trials"] == 50 && baseline["findings"][1]["accuracy"] == 1.0, "{baseline}");

    audit("--victim tokens").expect(2, "its trials had the program \"bfs\"");
    audit("--victim bfs --schedule paper").expect(2, "its trials had the schedule");
    audit("--victim bfs --rate 50M").expect(2, "at most 100 Mb/s up and 100 Mb/s down");
    audit("--trials 0 --html ./kept").expect(2, "a report would overwrite");
    let again = json(&audit("--trials 0 --mode baseline --json -").expect(1, "").stdout);
    assert!(again["leak"] == true && again["modes"][0] == *baseline);
}

#[test]
fn an_unmodified_hip_program_is_caught_in_baseline() {
    let folder = tempfile::tempdir().unwrap();
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/audit_command/upload.hip");
    let mut hipcc = Command::new("hipcc");
    hipcc.args(["--offload-arch=gfx90a", source, "-o", "upload"]).current_dir(&folder);
    outcome(&mut hipcc).expect(0, "");
    let flags = "--mode baseline --trials 80 --input 1000 --input 9000 --json -";
    let done = audit(folder.path(), flags, &["./upload", "{}"]).expect(1, "");
    assert!(!done.stderr.contains("uploading"), "{done:?}");
    for finding in json(&done.stdout)["modes"][0]["findings"].as_array().unwrap() {
        let differences = finding["differences"].as_array().unwrap();
        assert!(finding["leak"] == true && differences[0]["p"] == 0.001, "{finding}");
    }
}

#[test]
fn a_program_that_fails_is_an_error_and_the_trials_before_it_are_kept() {
    let folder = tempfile::tempdir().unwrap();
    let script =
        r#"echo >>runs; [ $(wc -l <runs) -le 13 ] || { printf 'no\033 %s' "$1" >&2; exit 1; }"#;
    let flags = "--input ;x --input $y --window 24ms --keep kept";
    let failed = audit(folder.path(), flags, &["sh", "-c", script, "sh", "<{}>"]);
    let failed = failed.expect(2, "stopped with 8 trials in \"kept\"");
    let words = ["| no  <;x>", "| no  <$y>"];
    assert!(words.iter().any(|words| failed.stderr.contains(words)), "{failed:?}");
}

#[test]
fn runs_that_outlast_their_window_are_counted() {
    let folder = tempfile::tempdir().unwrap();
    let flags = "--mode baseline --input 0.02 --input 0.03 --window 12ms --trials 40 --json -";
    let done = audit(folder.path(), flags, &["sleep", "{}"]);
    assert_eq!(json(&done.stdout)["modes"][0]["overruns"], 40);
}

#[test]
fn the_report_says_how_the_wire_was_watched() {
    let folder = tempfile::tempdir().unwrap();
    let flags = "--victim cores --trials 40 --no-control --json -";
    for drops_privilege in [false, true] {
        let mut command = command(folder.path(), flags, &[]);
        if drops_privilege {
            // Only root can, and only root need.
            let drop = || remove_capability_from_bounding_set(CapabilitySet::NET_RAW).or(Ok(()));
            // SAFETY: it makes one system call, and allocates nothing.
            unsafe { command.pre_exec(drop) };
        }
        let done = outcome(&mut command);
        let relayed = done.stderr.contains("watching the wire with a relay");
        assert!(relayed || !drops_privilege, "{done:?}");
        let found = json(&done.stdout);
        let words = if relayed { "those of a relay's reads" } else { "the kernel's" };
        assert!(found["notes"].to_string().contains(words), "{found}");
        let channels = found["modes"][0]["findings"][0]["sensitivity"].to_string();
        // Beside datagrams the connection is idle, and so has nothing to acknowledge.
        if !channels.contains("datagrams up") {
            assert!(channels.contains("data up on connection"), "{channels}");
            assert_eq!(channels.contains("acknowledgements"), !relayed, "{channels}");
        }
    }
}

#[test]
fn a_run_that_hangs_is_killed() {
    let folder = tempfile::tempdir().unwrap();
    let script = "echo {} >>runs; [ $(wc -l <runs) -le 2 ] || sleep 100";
    let flags = "--mode baseline --input a --input b --window 12ms";
    audit(folder.path(), flags, &["sh", "-c", script]).expect(2, "it ran for too long");
}

#[test]
fn an_interrupt_keeps_the_trials_so_far() {
    let folder = tempfile::tempdir().unwrap();
    let flags = "--input a --input b --window 24ms --keep kept";
    let script = "echo {} >>runs";
    let mut running = Running::start(&mut command(folder.path(), flags, &["sh", "-c", script]));
    while fs::read(folder.path().join("runs")).unwrap_or_default().len() < 2 * 10 {
        assert!(running.child.try_wait().unwrap().is_none());
        std::thread::sleep(Duration::from_millis(10));
    }
    kill_process(Pid::from_child(&running.child), Signal::INT).unwrap();
    assert!(running.await_message("stopped with").ends_with("the audit was interrupted"));
    assert_eq!(running.child.wait().unwrap().code(), Some(2));
}

#[test]
fn mistakes_are_named_before_any_trial() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("notes"), "mine").unwrap();
    let mistakes: [(_, &[_], _); 8] = [
        ("--input a", &["true", "{}"], "give --input from 2 to 16 times"),
        ("--input a --input b", &["true"], "put {} in the program's arguments"),
        ("--input a --input b", &["./missing", "{}"], "cannot run \"./missing\""),
        ("--input notes --input b --json notes", &["true", "{}"], "would overwrite \"notes\""),
        ("--trials 39", &[], "needs --trials 40 or more"),
        ("--keep notes", &[], "it is not a file of trials"),
        ("--html no/such/page", &[], "cannot write"),
        ("--window 11m", &[], "--window is at most"),
    ];
    for (flags, program, words) in mistakes {
        audit(folder.path(), flags, program).expect(2, words);
    }
    assert_eq!(fs::read_to_string(folder.path().join("notes")).unwrap(), "mine");
}
