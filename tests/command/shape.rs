//! On real sockets, the bytes of a session follow from its parameters alone.

use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;

use rustix::process::{Pid, Signal, kill_process_group};

use crate::harness::{Outcome, Running, Server, built, evenbeat, outcome};

/// Runs a program through a relay, and returns the bytes up and down in the relay's trace.
pub fn watched(server: &Server, args: &[&str], behaviour: &str) -> (Outcome, [u64; 2]) {
    let trace = server.folder.path().join("trace.csv");
    let (_relay, address) = server.relay(&["--trace", trace.to_str().unwrap()]);
    let mut command = server.run(&address, args);
    match behaviour {
        "idle" => command.args(["--", "true"]),
        _ => command.arg("--").arg(built("examples/behave")).arg(behaviour),
    };
    let outcome = outcome(&mut command);
    let bytes = traced(&trace).map(|sizes| sizes.iter().sum());
    println!("{behaviour}: {bytes:?} bytes; {}", outcome.stdout.trim());
    (outcome, bytes)
}

/// The sizes up and down in a relay's trace. Where the session has datagrams, only those from its start
/// count, since a handshake may repeat a train.
pub fn traced(trace: &Path) -> [Vec<u64>; 2] {
    let trace = std::fs::read_to_string(trace).unwrap();
    let rows = trace.strip_prefix("microseconds,connection,direction,bytes\n").unwrap().lines();
    let mut rows: Vec<(u64, bool, &str, u64)> = rows
        .map(|row| {
            let [time, connection, way, bytes] = row.split(',').collect::<Vec<_>>()[..] else {
                panic!("{row}")
            };
            (time.parse().unwrap(), connection != "0", way, bytes.parse().unwrap())
        })
        .collect();
    if rows.iter().any(|row| row.1) {
        // The last message of the handshake is the last short one up the TCP connection.
        let is_start = |row: &&(u64, bool, &str, u64)| !row.1 && row.2 == "up" && row.3 < 100;
        let start = rows.iter().rfind(is_start).unwrap().0;
        rows.retain(|row| row.1 && row.0 >= start);
    }
    ["up", "down"].map(|way| rows.iter().filter(|row| row.2 == way).map(|row| row.3).collect())
}

#[test]
fn byte_counts_are_equal_when_a_program_idles_floods_faults_or_is_killed() {
    let server = Server::start(&["--arena", "1GiB"]);
    let [idle, flood, fault, killed] = ["idle", "flood", "fault", "killed"]
        .map(|behaviour| watched(&server, &["--duration", "3s"], behaviour));
    assert_eq!([flood.1, fault.1, killed.1], [idle.1; 3]);
    // Each datagram is 10,000 bits on the wire, and the last tick has one.
    let datagrams = idle.1.map(|bytes| bytes / 1202);
    assert!(datagrams.iter().all(|count| (29_990..=30_001).contains(count)), "{datagrams:?}");

    idle.0.expect(0, "padding goes on for");
    assert!(flood.0.expect(1, "reached its length").stdout.contains("reached its length"));
    assert!(fault.0.expect(1, "GPU").stdout.contains("GPU"));
    assert_eq!(killed.0.status.signal(), Some(9));
}

#[test]
fn the_schedule_goes_on_while_the_programs_job_is_stopped() {
    let mut server = Server::start(&[]);
    let mut command =
        server.run(&server.address, &["--duration", "2s", "--", "sh", "-c", "kill -STOP 0"]);
    let mut run = Running::start(command.process_group(0));
    assert_eq!(server.process.await_message("GPU 0: the session"), "has ended");
    kill_process_group(Pid::from_child(&run.child), Signal::CONT).unwrap();
    assert!(run.child.wait().unwrap().success());
}

#[test]
fn without_padding_they_differ_and_a_server_must_be_told_to_allow_that() {
    let server = Server::start(&["--allow-mode", "baseline,managed"]);
    let [idle, once] =
        ["idle", "once"].map(|behaviour| watched(&server, &["--mode", "baseline"], behaviour));
    assert!(idle.1[0] + 200_000 < once.1[0] && idle.1[1] + 200_000 < once.1[1]);
    once.0.expect(0, "warning: in `baseline` mode sizes and times show");
    watched(&server, &["--mode", "managed"], "once").0.expect(0, "the server's CPU sees the data");
    watched(&server, &["--mode", "batched"], "once").0.expect(125, "--allow-mode batched");
}

#[test]
fn the_demo_shows_both() {
    let shown = outcome(&mut evenbeat(&["demo"])).expect(0, "").stdout;
    let (baseline, encrypted) = shown.split_once("\nencrypted").unwrap();
    assert!(
        baseline.contains("saw is different") && encrypted.contains("saw is the same"),
        "{shown}"
    );
}
