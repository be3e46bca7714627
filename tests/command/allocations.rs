//! The steady path allocates nothing.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::OnceLock;

use rustix::process::Pid;
use tempfile::TempDir;

use crate::harness::{Running, Server, backend, built, children};

/// Each has 100 launches, four records each way and three waits.
const ROUNDS: u64 = 20;

static COUNTER: OnceLock<PathBuf> = OnceLock::new();

#[test]
fn rounds_of_copies_and_launches_allocate_nothing_at_either_end() {
    let folder = TempDir::new().unwrap();
    COUNTER.set(build_counter(folder.path())).unwrap();
    let server = Server::start_with(&["--arena=64MiB"], counted);
    let mut command = server.run(&server.address, &[]);
    command.arg(built("examples/behave")).arg("steady").env("XDG_RUNTIME_DIR", folder.path());
    let mut run = Running::start(counted(&mut command).stdin(Stdio::piped()));
    run.await_message("round ");

    let is_daemon = |pid: &Pid| {
        std::fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap().contains("\0daemon\0")
    };
    let mut ends =
        vec![children(run.pid()).into_iter().find(is_daemon).unwrap(), server.process.pid()];
    // The simulator allocates in the worker's thread.
    ends.extend(children(server.process.pid()).into_iter().filter(|_| backend() != "sim"));
    let counts = || ends.iter().map(|&pid| allocations(pid)).collect::<Vec<_>>();
    let mut seen = vec![counts()];
    assert!(!seen[0].contains(&0), "the counter missed the start: {seen:?}");
    // A queue grows whenever it is fuller than ever before.
    let is_steady = (0..10).any(|_| {
        (0..ROUNDS).for_each(|_| drop(run.await_message("round ")));
        seen.push(counts());
        seen[seen.len() - 2] == seen[seen.len() - 1]
    });
    run.child.stdin.take();
    assert!(run.child.wait().unwrap().success());
    assert!(is_steady, "allocations by the client, the server and the worker: {seen:?}");
}

fn build_counter(folder: &Path) -> PathBuf {
    let library = folder.join("counter");
    let mut command = Command::new("cc");
    command.args(["-shared", "-fPIC", "-xc", "-", "-o"]).arg(&library).stdin(Stdio::piped());
    let mut cc = command.spawn().unwrap();
    cc.stdin.take().unwrap().write_all(include_bytes!("../support/count_allocations.c")).unwrap();
    assert!(cc.wait().unwrap().success());
    library
}

fn counted(command: &mut Command) -> &mut Command {
    let counter = COUNTER.get().unwrap();
    command.env("LD_PRELOAD", counter).env("EVENBEAT_SANDBOX_PATHS", counter.parent().unwrap())
}

fn allocations(pid: Pid) -> u64 {
    let file = COUNTER.get().unwrap().with_extension(pid.to_string());
    u64::from_ne_bytes(std::fs::read(file).unwrap().try_into().unwrap())
}
