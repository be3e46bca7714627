//! Servers that `--ssh` and `--via` start. `tests/clusters` tries them with Slurm and Kubernetes.

mod host;
mod ssh;
mod via;

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::Pid;

use crate::harness::{Running, built, children, evenbeat};

/// Many tests share the cores, and few of these need more.
const SLOW: &str = "--rate=10M";

/// The command, for a user whose home is in a folder.
fn user_in(folder: &Path, args: &[&str]) -> Command {
    let mut command = evenbeat(args);
    for name in
        ["EVENBEAT_STORE", "EVENBEAT_CONFIG", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_STATE_HOME"]
    {
        command.env_remove(name);
    }
    command.env("HOME", folder.join("user")).env("XDG_RUNTIME_DIR", folder);
    command
}

/// Has a `run` check copies and launches until its input closes. Returns after the first round.
fn steady(run: &mut Command) -> Running {
    run.args([SLOW, "--"]).arg(built("examples/behave")).arg("steady");
    let mut running = Running::start(run.stdin(Stdio::piped()).stdout(Stdio::null()));
    running.await_message("round ");
    running
}

/// The paths of all the files within a folder, from there, in order.
fn files(folder: &Path) -> Vec<String> {
    let within = |entry: fs::DirEntry| {
        let name = entry.file_name().into_string().unwrap();
        match entry.file_type().unwrap().is_dir() {
            true => files(&entry.path()).iter().map(|it| format!("{name}/{it}")).collect(),
            false => vec![name],
        }
    };
    let mut all: Vec<_> =
        fs::read_dir(folder).into_iter().flatten().flatten().flat_map(within).collect();
    all.sort();
    all
}

fn descendants(parent: Pid) -> Vec<Pid> {
    children(parent).into_iter().flat_map(|it| [it].into_iter().chain(descendants(it))).collect()
}

/// Empty once it has ended.
fn command_line(process: Pid) -> String {
    let bytes = fs::read(format!("/proc/{process}/cmdline")).unwrap_or_default();
    String::from_utf8_lossy(&bytes).replace('\0', " ")
}

#[track_caller]
fn one_with(processes: &[Pid], words: &str) -> Pid {
    *processes.iter().find(|&&it| command_line(it).contains(words)).expect(words)
}

#[track_caller]
fn await_end_of(processes: &[Pid]) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while let Some(left) = processes.iter().map(|&it| command_line(it)).find(|it| !it.is_empty()) {
        assert!(Instant::now() < deadline, "this is still running: {left}");
        std::thread::sleep(Duration::from_millis(20));
    }
}
