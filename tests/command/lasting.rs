//! Sessions that outlive their commands.

use std::fs;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, Stdio};
use std::sync::OnceLock;
use std::thread;
use std::time::{Duration, Instant};

use evenbeat_core::length::step_from;
use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use tempfile::TempDir;

use crate::harness::{Outcome, Running, Server, backend, built, evenbeat, outcome};
use crate::shape::traced;

const SECOND: Duration = Duration::from_secs(1);

/// A user with a folder of sessions. Dropping it ends them.
pub struct User(TempDir);

impl User {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = evenbeat(args);
        command.envs(["XDG_STATE_HOME", "XDG_RUNTIME_DIR"].map(|name| (name, self.0.path())));
        command
    }

    pub fn says(&self, args: &[&str]) -> Outcome {
        outcome(&mut self.command(args))
    }

    /// `up` with a server of its own.
    fn up(&self, name: &str, flags: &[&str]) -> Command {
        let mut command = self.command(&["up", name, "--rate=10M", "--backend", &backend()]);
        command.args(flags);
        command
    }

    pub fn up_on(&self, server: &Server, address: &str, flags: &[&str]) -> Command {
        let mut command = self.command(&["up", "work", "--server", address]);
        command.args(["--server-key", &server.public, "--key"]);
        command.arg(server.folder.path().join("client")).args(flags);
        command
    }

    /// A shell's script in the session `work`, with the tests' program as `$0`.
    fn run(&self, script: &str) -> Command {
        let mut command = self.command(&["run", "--session", "work", "--", "sh", "-c", script]);
        command.arg(built("examples/behave"));
        command
    }

    /// A command that has done one round of its work, and goes on until its input ends.
    fn steady(&self) -> Running {
        let mut run = Running::start(self.run(r#"exec "$0" steady"#).stdin(Stdio::piped()));
        run.await_message("round ");
        run
    }

    fn daemon(&self) -> Pid {
        let status = self.says(&["status", "work"]).expect(0, "").stdout;
        let pid = status.lines().find_map(|line| line.strip_prefix("process")).unwrap();
        Pid::from_raw(pid.trim().parse().unwrap()).unwrap()
    }
}

impl Drop for User {
    fn drop(&mut self) {
        for row in self.says(&["status"]).stdout.lines().skip(1) {
            self.says(&["down", "--now", row.split(' ').next().unwrap()]);
        }
    }
}

#[test]
fn three_commands_of_which_one_is_killed_and_one_faults_give_the_trace_of_an_idle_session() {
    // Both are taken down just after one step of the ladder, once the commands have ended.
    let step = OnceLock::new();
    let watch = |is_used: bool| {
        let server = Server::start(&["--arena", "1GiB"]);
        let trace = server.folder.path().join("trace.csv");
        let (_relay, address) = server.relay(&["--trace", trace.to_str().unwrap()]);
        let user = User::new();
        outcome(&mut user.up_on(&server, &address, &["--rate", "10M"]))
            .expect(0, "for at most 8 h, in which it sends up to 72.0 GB");
        let began = Instant::now();
        if is_used {
            let run = |how| outcome(&mut user.run(&format!(r#"exec "$0" {how}"#)));
            let [killed, faulted, last] = ["killed", "fault", "once"].map(run);
            step.get_or_init(|| step_from((began.elapsed() + 2 * SECOND).max(7 * SECOND)));
            assert_eq!(killed.status.signal(), Some(9));
            faulted.expect(1, "evenbeat: error: GPU fault");
            assert!(!last.expect(0, "").stderr.contains("fault"));
        }
        thread::sleep(step.wait().saturating_sub(began.elapsed()));
        let said = user.says(&["down", "work"]).expect(0, "`work` has ended").stderr;
        assert_eq!(said.contains("restart"), is_used, "{said}");
        traced(&trace)
    };
    let watch = &watch;
    let [idle, used] = thread::scope(|scope| {
        [false, true]
            .map(|is_used| scope.spawn(move || watch(is_used)))
            .map(|it| it.join().unwrap())
    });
    assert!(idle == used, "{:?}", [&idle, &used].map(|it| it.each_ref().map(Vec::len)));
    assert!(idle.iter().all(|sizes| sizes.len() > 1000));
}

#[test]
fn commands_run_side_by_side_and_each_has_its_own_errors_and_exit_status() {
    let user = User::new();
    outcome(&mut user.up("work", &[])).expect(0, "for at most 8 h");
    let mut busy = [user.steady(), user.steady()];
    let status = user.says(&["status", "work"]).expect(0, "").stdout;
    assert!(
        status.contains("2 running") && status.matches("examples/behave").count() >= 2,
        "{status}"
    );
    let inside = outcome(&mut user.run(&format!("{} status", built("evenbeat").display())));
    assert!(inside.expect(0, "").stdout.starts_with("GPU "));
    for run in &mut busy {
        run.child.stdin.take();
        assert!(run.child.wait().unwrap().success());
    }

    let mut idle = user.run(r#"echo begun >&2; read -r line; exec "$0" once"#);
    let mut idle = Running::start(idle.stdin(Stdio::piped()));
    idle.await_message("begun");
    outcome(&mut user.run(r#"exec "$0" ignores"#)).expect(125, "in spite of that error");
    outcome(&mut user.run(r#""$0" fault; true"#)).expect(0, "in a child process: GPU fault");
    outcome(&mut user.run("exit 7")).expect(7, "no process attached");
    user.says(&["run", "--session", "work", "no-such-program"]).expect(127, "cannot run");
    idle.child.stdin.take();
    assert!(idle.child.wait().unwrap().success());
    assert!(!idle.messages.iter().any(|line| line.contains("fault")));

    // What a command leaves running loses the GPU with it, also if `run` is killed.
    let mut orphaned = user.steady();
    orphaned.signal(Signal::KILL);
    orphaned.await_message("the `evenbeat run` that started it has ended");
    let mut last = user.steady();
    user.says(&["down", "work"]).expect(0, "1 command was still running");
    last.await_message("the session `work` was taken down");
    assert_eq!(last.child.wait().unwrap().code(), Some(1));
    outcome(&mut user.run("true")).expect(125, "the last was taken down");
    let left = fs::read_dir(&user.0).unwrap().map(|it| it.unwrap().file_name());
    assert_eq!(Vec::from_iter(left), ["evenbeat"]);
}

#[test]
fn a_command_is_advised_on_its_own_traffic_alone() {
    let user = User::new();
    outcome(&mut user.up("work", &[])).expect(0, "");
    outcome(&mut user.run(r#"exec "$0" upload 2000000"#)).expect(0, "time went on sending up");
    let next = outcome(&mut user.run(r#"sleep 1; exec "$0" upload 1"#)).expect(0, "");
    assert!(!next.stderr.contains("sending up"), "{next:?}");
}

#[test]
fn one_command_too_many_is_refused_and_down_still_gets_through() {
    let user = User::new();
    outcome(&mut user.up("work", &[])).expect(0, "");
    // So many of `evenbeat run` itself would each unpack its libraries.
    let script = r#"
import json, socket, sys
def join(version):
    to = socket.socket(socket.AF_UNIX)
    to.connect("\0" + json.load(open(sys.argv[1]))["address"])
    to.sendall(json.dumps({"Run": {"version": version, "command": "a"}}).encode() + b"\n")
    lines = to.makefile()
    return lines, lines.readline() + lines.readline()
assert "take it down, and up again" in join("0")[1]
running = [join(sys.argv[2]) for _ in range(256)]
print("begun:", sum("ready " in answer for _, answer in running), file=sys.stderr)
sys.stdin.read()"#;
    let version = format!("{} ({})", env!("CARGO_PKG_VERSION"), evenbeat_core::program::VERSION);
    let mut python = Command::new("python3");
    python.args(["-c", script]).arg(user.0.path().join("evenbeat/sessions/work.session"));
    let mut commands = Running::start(python.arg(version).stdin(Stdio::piped()));
    assert_eq!(commands.await_message("begun:"), "256");
    outcome(&mut user.run("true")).expect(125, "at most 256 commands at once");
    user.says(&["down", "--now", "work"]).expect(0, "256 commands were still running");
}

#[test]
fn one_up_of_several_gets_the_name_and_a_crash_frees_it() {
    let user = User::new();
    let racing =
        [(); 4].map(|()| user.up("work", &[]).stderr(Stdio::null()).process_group(0).spawn());
    let mut codes = racing.map(|up| {
        let mut up = up.unwrap();
        let code = up.wait().unwrap().code().unwrap();
        // As a shell does to its jobs when its terminal goes.
        let _ = kill_process_group(Pid::from_child(&up), Signal::HUP);
        code
    });
    codes.sort_unstable();
    assert_eq!(codes, [0, 125, 125, 125]);
    kill_process(user.daemon(), Signal::HUP).unwrap();
    outcome(&mut user.up("work", &[])).expect(125, "is already up");

    let mut run = user.run(r#""$0" once && echo done >&2; read -r line; true"#);
    let mut run = Running::start(run.stdin(Stdio::piped()));
    run.await_message("done");
    kill_process(user.daemon(), Signal::KILL).unwrap();
    run.child.stdin.take();
    run.await_message("the session's process died");
    assert_eq!(run.child.wait().unwrap().code(), Some(125));
    user.says(&["down", "work"]).expect(1, "its process was killed");
    user.says(&["status"]).expect(1, "there is no session");
    outcome(&mut user.up("work", &[])).expect(0, "is up");
    assert!(user.says(&["status"]).stdout.contains("\nwork "));
    user.says(&["down", "--now", "work"]).expect(0, "beside the time of that cut");
}

#[test]
fn at_its_longest_length_programs_get_a_named_error() {
    let user = User::new();
    outcome(&mut user.up("work", &["--max-duration", "4s"])).expect(0, "for at most 4 s");
    let script = r#""$0" flood; "$0" once; true"#;
    let run = outcome(&mut user.run(script)).expect(125, "the session reached its length");
    assert_eq!(run.stderr.matches("kind: Ended").count(), 2, "{run:?}");
    while user.says(&["status"]).status.success() {}
    outcome(&mut user.run("true")).expect(125, "the last reached its longest length, 4 s");
}

#[test]
fn a_lost_link_reaches_every_command_and_ends_the_session() {
    let mut server = Server::start(&[]);
    let user = User::new();
    let flags = ["--grace", "2s", "--rate", "10M"];
    outcome(&mut user.up_on(&server, &server.address, &flags)).expect(0, "");
    let mut runs = [user.steady(), user.steady()];
    server.process.child.kill().unwrap();
    for run in &mut runs {
        run.await_message("the link");
        run.await_message("evenbeat: error: link lost");
    }
    while user.says(&["status"]).status.success() {}
    outcome(&mut user.run("true")).expect(125, "the last failed: link lost");
    outcome(&mut user.up_on(&server, &server.address, &flags)).expect(125, "refused");
    user.says(&["status", "work"]).expect(1, "the last did not start");
}

#[test]
fn odd_names_and_flags_that_cannot_apply_are_refused() {
    let user = User::new();
    for name in ["", "a/b", "..", ".a", "a b", "$(x)", "é", "a\n", &"a".repeat(65)] {
        for args in [&["up", name][..], &["down", name], &["status", name]] {
            user.says(args).expect(2, "a session's name has 1 to 64 letters");
        }
    }
    for flag in ["--rate=1G", "--server=lab", "--mode=wire", "--duration=1s", "--backend=sim"] {
        let name = flag.split('=').next().unwrap();
        user.says(&["run", "--session", "a", flag, "true"]).expect(2, &format!("with '{name}"));
    }
    user.says(&["up", "a", "--trace", "file"]).expect(2, "run --session");
    user.says(&["up", "a", "--max-duration", "400d"]).expect(125, "to 365 days");
    user.says(&["run", "--session", "b", "true"]).expect(125, "no session named `b`");
}

#[test]
fn a_command_keeps_off_the_clocks_cores_as_a_program_of_run_does() {
    let user = User::new();
    outcome(&mut user.up("work", &[])).expect(0, "");
    let cpus = |status: &str| {
        let line = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"));
        line.unwrap().to_owned()
    };
    let all = cpus(&fs::read_to_string("/proc/self/status").unwrap());
    let left = cpus(&outcome(&mut user.run("cat /proc/self/status")).expect(0, "").stdout);
    assert!(left != all || thread::available_parallelism().unwrap().get() == 1, "{left}");
}
