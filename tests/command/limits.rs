//! Past a stated limit comes a quick, clear refusal, even with little memory.

use std::process::Command;

use crate::harness::{NO_STORE, Outcome, built, outcome};

/// `evenbeat run` and its own server, with each process's memory and the whole run's time capped.
fn capped(mebibytes: u32, args: &[&str]) -> Outcome {
    let mut command = Command::new("sh");
    let script = format!(r#"ulimit -d {} && exec timeout -s KILL 120 "$@""#, mebibytes << 10);
    command.args(["-c", &script, "sh"]).arg(built("evenbeat")).args(["run", "--backend", "sim"]);
    command.envs([NO_STORE]);
    let arena = (!args.contains(&"--arena")).then_some("--arena=16MiB");
    outcome(command.args(arena).args(args))
}

fn exceed(limit: &str, mebibytes: u32, words: &str) {
    let run = capped(mebibytes, &[built("examples/exceed").to_str().unwrap(), limit]).expect(0, "");
    assert!(run.stdout.contains(words), "{limit}: {run:#?}");
}

#[test]
fn params_past_a_limit_are_refused() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let path = file.path().to_str().unwrap();
    let wan = include_str!("../fixtures/schedule-1.toml");
    for (from, to, words) in [
        ("\"32 KiB\"", "\"17 MiB\"", "line 13: `up.record` must be from 1 KiB to 16 MiB"),
        ("\"5ms\"", "\"19us\"", "line 12: `up.interval` must be from 20us"),
        ("window = 40", "window = 4097", "line 14: `up.window` must be from 1 to 4096"),
        ("launches = 16", "launches = 513", "line 9: `commands.launches` must be from 4 to 512"),
        ("connections = 2", "connections = 9", "line 2: `connections` must be from 1 to 8"),
        ("\"64 KiB\"", "\"16 MiB\"\nwindow = 65", "`peers.window` must hold at most 1 GiB"),
        // Within the limits, but not within the cap.
        ("\"32 KiB\"", "\"16 MiB\"", "memory"),
        ("version", &format!("#{}\nversion", "-".repeat(64 << 10)), "at most 64 KiB"),
    ] {
        std::fs::write(path, wan.replace(from, to)).unwrap();
        capped(256, &["--schedule", path, "true"]).expect(125, words);
    }
    capped(256, &["--schedule", "/dev/zero", "true"]).expect(125, "at most 64 KiB");
    capped(256, &["--arena", "100TB", "true"]).expect(125, "cannot have 100000000000000 bytes");
    capped(256, &["--grace", "601s", "true"]).expect(125, "at most 10 minutes");
    capped(256, &["--duration", "366days", "true"]).expect(125, "to 365 days");
    capped(256, &["--gpus", "65", "true"]).expect(2, "1..=64");
}

#[test]
fn a_program_past_a_limit_is_refused_and_its_session_goes_on() {
    for (limit, mebibytes, words) in [
        ("arena", 256, "memory"),
        ("module", 1024, "larger than 256 MiB"),
        ("expanded", 256, "larger than 256 MiB"),
        ("understated", 256, "it is cut short"),
        ("streams", 256, "16384 streams"),
        ("events", 1024, "1048576 events"),
    ] {
        exceed(limit, mebibytes, words);
    }
}

#[test]
#[ignore = "it takes over 3 GB of memory"]
fn so_is_a_graph_past_its_limit() {
    exceed("nodes", 4096, "4194304 graphs and nodes");
}
