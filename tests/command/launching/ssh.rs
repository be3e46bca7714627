//! `--ssh`, against a real `sshd`.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, Stdio};
use std::time::Duration;

use evenbeat_attest::simulated;
use rustix::net::{AddressFamily, SocketType, bind, getsockname, socket};
use rustix::process::{Signal, ioctl_tiocsctty, kill_process, setsid};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};

use super::host::Host;
use super::{SLOW, await_end_of, descendants, files, one_with, steady};
use crate::graph::HIP_EXAMPLE;
use crate::harness::{Running, backend, built, outcome};

#[test]
fn a_hip_program_runs_on_a_host_with_no_evenbeat_whether_its_port_is_open_or_closed() {
    let host = Host::start();
    let run = |name| {
        let mut run = host.with_ssh(&["run", "--backend=sim", SLOW], name);
        let ran = outcome(run.arg(&*HIP_EXAMPLE).args(["--grid", "300"])).expect(0, "Be nice");
        assert_eq!(ran.stdout.matches("matches the CPU").count(), 3, "{ran:#?}");
        assert!(!ran.stdout.contains("Welcome") && !ran.stderr.contains("Welcome"), "{ran:#?}");
        await_end_of(&host.processes());
        ran
    };
    run("open").expect(0, "copying evenbeat").expect(0, "over UDP");
    let second = run("closed").expect(0, "over TCP").expect(0, "going through `ssh`");
    assert!(!second.stderr.contains("copying"), "{second:#?}");

    let left = files(&host.path("home"));
    let rest = Vec::from_iter(left.iter().filter(|it| !it.starts_with(".cache/evenbeat/store/")));
    assert!(
        matches!(rest[..], [it] if it.starts_with(".cache/evenbeat/bin/evenbeat-")),
        "{left:?}"
    );
    let folder = host.path("home/.cache/evenbeat/bin").metadata().unwrap();
    assert_eq!(folder.permissions().mode() & 0o777, 0o700);
    assert!(files(&host.path("tmp")).is_empty() && !host.path("master").exists());
    assert_eq!(files(&host.path("user")), [".local/state/evenbeat/store.key"]);
}

#[test]
fn a_named_host_keeps_its_stores_from_run_to_run_and_serves_the_other_commands() {
    let host = Host::start().install();
    let entry = format!("ssh = 'open'\nssh-command = '{}'\ndirect = 'off'", host.ssh());
    let config =
        format!("[servers.box]\n{entry}\nbackend = '{}'\nkeep = 'a'\nrate = '10M'", backend());
    fs::write(host.path("config.toml"), config).unwrap();
    let named = |args: &[&str], rest: &[&str]| {
        let mut command = host.evenbeat(args);
        command.env("EVENBEAT_CONFIG", host.path("config.toml")).args(["--server", "box"]);
        outcome(command.args(rest)).expect(0, "")
    };
    let behave = built("examples/behave");
    let run = || named(&["run"], &[behave.to_str().unwrap(), "once"]).stderr;
    assert!(run().contains("the store was cold"));
    let said = run();
    assert!(!said.contains("store") && !said.contains("UDP does not"), "{said}");
    let listed = named(&["store", "list"], &[]).stdout;
    assert!(listed.starts_with("box\n  code ") && listed.contains("--keep a, GPU 0"), "{listed}");
    assert!(named(&["store", "clear"], &[]).stdout.ends_with("2.0 MiB removed\n"));
    let report = named(&["doctor"], &[]).stdout;
    assert!(report.contains("ok       it reaches box through `ssh`"), "{report}");
    assert_eq!(files(&host.path("home")), [""; 0]);
}

#[test]
fn a_wrong_host_and_a_refused_login_are_named() {
    let host = Host::start();
    // It is ours, and nothing listens on it.
    let reserved = socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
    bind(&reserved, &"127.0.0.2:0".parse::<std::net::SocketAddr>().unwrap()).unwrap();
    let closed = std::net::SocketAddr::try_from(getsockname(&reserved).unwrap()).unwrap();
    for (name, words) in
        [(&*format!("ssh://{closed}"), "Connection refused"), ("refused", "Permission denied")]
    {
        let ran = outcome(host.run(name).args(["echo", "started"])).expect(125, words);
        let error = format!("error: {name}: `ssh` exited with status 255, and started no shell");
        assert!(ran.expect(125, &error).stdout.is_empty());
    }
    outcome(&mut host.evenbeat(&["run", "--ssh=-V", "true"])).expect(2, "cannot start with `-`");
    await_end_of(&host.processes());
    assert_eq!(files(&host.path("home")), [""; 0]);
}

#[test]
fn a_killed_client_leaves_nothing_running() {
    let host = Host::start().install();
    for (name, is_daemon) in [("open", false), ("open", true), ("closed", true)] {
        // The server must not wait for it to resume.
        let mut run = steady(host.run(name).arg("--grace=10m"));
        let processes = [descendants(run.pid()), host.processes()].concat();
        one_with(&processes, "evenbeat worker");
        if is_daemon {
            kill_process(one_with(&processes, "evenbeat daemon"), Signal::KILL).unwrap();
            run.await_message("error: the session's process died");
        } else {
            run.signal(Signal::KILL);
        }
        await_end_of(&processes);
    }
}

#[test]
fn a_session_that_dialled_outlasts_ssh_and_one_that_did_not_says_why_it_ended() {
    let host = Host::start().install();
    for (name, status) in [("open", 0), ("closed", 1)] {
        let mut run = steady(&mut host.run(name));
        let processes = host.processes();
        kill_process(one_with(&descendants(run.pid()), "Compression=no"), Signal::KILL).unwrap();
        run.await_message("`ssh` was ended by signal 9 before the session's end");
        if status == 0 {
            run.child.stdin.take();
        } else {
            run.await_message("the server has ended with its command: `ssh` was ended by signal 9");
        }
        assert_eq!(run.child.wait().unwrap().code(), Some(status));
        await_end_of(&processes);
    }
}

#[test]
fn ssh_carries_the_same_bytes_and_closes_at_the_padded_end_whatever_the_program_does() {
    let host = Host::start().install();
    // The least rate is one that no measurement can lower.
    let run = || {
        let mut run =
            host.evenbeat(&["run", "--ssh=closed", "--direct=off", "--backend", &backend()]);
        run.args(["--ssh-command", &format!("{} -v", host.ssh()), "--rate=64k", "--duration=3s"]);
        run
    };
    let said = outcome(run().arg("true")).expect(0, "compression: none").stderr;
    assert!(!said.contains("zlib"), "{said}");
    let idle = host.forwarded.recv().unwrap();
    assert!(idle.lasted > Duration::from_secs(3), "{idle:?}");

    // This program fills the wire, and is still running when the connection has closed.
    let mut run = run();
    run.args(["sh", "-c", "\"$0\" flood; cat"]).arg(built("examples/behave"));
    let mut run = Running::start(run.stdin(Stdio::piped()).stdout(Stdio::null()));
    let busy = host.forwarded.recv_timeout(Duration::from_secs(60)).unwrap();
    assert!(busy.lasted > Duration::from_secs(3) && run.child.try_wait().unwrap().is_none());
    for (idle_bytes, busy_bytes) in idle.bytes.into_iter().zip(busy.bytes) {
        // What `ssh` reads together, it frames together.
        assert!(idle_bytes.abs_diff(busy_bytes) < idle_bytes / 20, "{idle:?} {busy:?}");
    }
    run.child.stdin.take();
    run.child.wait().unwrap();
}

#[test]
fn ssh_asks_on_the_terminal_and_then_gets_none_of_its_keys() {
    let host = Host::start().install();
    let mut run = host.evenbeat(&["run", "--ssh=unknown", "--ssh-command", &host.ssh(), SLOW]);
    run.args(["--direct=off", "--backend", &backend(), "--", "sh", "-c"]);
    run.arg("read -r line; echo got $line; exec \"$0\" steady").arg(built("examples/behave"));
    let (mut child, mut terminal) = on_terminal(run);
    let mut shown = String::new();
    for (words, keys) in
        [("fingerprint])? ", "yes\n"), ("GB an hour", "this\n"), ("round 1", "\x03")]
    {
        while !shown.contains(words) {
            let mut room = [0; 256];
            let len = terminal.read(&mut room).unwrap_or_else(|_| panic!("{shown}"));
            shown += &String::from_utf8_lossy(&room[..len]);
        }
        terminal.write_all(keys.as_bytes()).unwrap();
    }
    // It ends in an error, once nobody has the terminal open.
    let _ = terminal.read_to_string(&mut shown);
    assert_eq!(child.wait().unwrap().signal(), Some(libc::SIGINT), "{shown}");
    assert!(shown.contains("got this") && shown.contains("padding goes on"), "{shown}");
    assert!(!shown.contains("error") && !shown.contains("`ssh`"), "{shown}");
}

#[test]
fn a_lasting_session_asks_on_its_terminal_and_outlives_that() {
    let host = Host::start();
    let mut up =
        host.evenbeat(&["up", "work", "--ssh=unknown", "--ssh-command", &host.ssh(), SLOW]);
    up.args(["--direct=off", "--max-duration=2m", "--backend", &backend()]);
    let (mut child, mut terminal) = on_terminal(up);
    let mut shown = Vec::new();
    while !shown.ends_with(b"fingerprint])? ") {
        shown.push(0);
        terminal.read_exact(shown.last_chunk_mut::<1>().unwrap()).unwrap();
    }
    terminal.write_all(b"yes\n").unwrap();
    // It ends in an error, once nobody has the terminal open.
    let _ = terminal.read_to_end(&mut shown);
    assert!(child.wait().unwrap().success(), "{}", String::from_utf8_lossy(&shown));
    drop(terminal);
    let mut run = host.evenbeat(&["run", "--session", "work"]);
    outcome(run.arg(built("examples/behave")).arg("once")).expect(0, "");
    outcome(&mut host.evenbeat(&["down", "work"])).expect(0, "has ended");
    await_end_of(&host.processes());
}

#[test]
fn with_a_policy_only_the_evenbeat_that_is_installed_there_runs() {
    let host = Host::start();
    let digits = hex::encode(simulated::MEASUREMENT);
    let policy = format!("version = 1\ntest-root = true\n[snp]\nmeasurements = ['{digits}']\n");
    fs::write(host.path("policy.toml"), policy).unwrap();
    let run = |host: &Host, args: &[&str]| {
        let mut run = host.with_ssh(&["run", "--backend=sim", "--store=off", SLOW], "open");
        outcome(run.arg("--attest").arg(host.path("policy.toml")).args(args).arg("true"))
    };
    run(&host, &["--sim-confidential=snp"]).expect(125, "with --attest none is copied");
    fs::create_dir_all(host.path("home/.local/bin")).unwrap();
    symlink(built("evenbeat"), host.path("home/.local/bin/evenbeat")).unwrap();
    run(&host, &["--sim-confidential=snp"]).expect(125, "with --attest none is copied");
    fs::remove_dir_all(host.path("home/.local")).unwrap();
    let host = host.install();
    run(&host, &[]).expect(125, "offers no evidence");
    run(&host, &["--sim-confidential=snp"]).expect(0, "attested only under the test root");
    assert_eq!(files(&host.path("home")), [""; 0]);
}

/// Starts a command as a terminal's foreground job, and gives the terminal's other end.
fn on_terminal(mut command: Command) -> (std::process::Child, File) {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = openpt(flags).unwrap();
    unlockpt(&master).unwrap();
    let terminal = ioctl_tiocgptpeer(&master, flags).unwrap();
    let stream = || terminal.try_clone().unwrap();
    command.stdin(stream()).stdout(stream()).stderr(stream()).env_remove("SSH_ASKPASS_REQUIRE");
    // SAFETY: it makes only system calls, and allocates nothing.
    unsafe {
        command.pre_exec(move || {
            // A shell's background job ignores it, and so would the program.
            libc::signal(libc::SIGINT, libc::SIG_DFL);
            Ok(setsid().and_then(|_| ioctl_tiocsctty(&terminal))?)
        })
    };
    (command.spawn().unwrap(), master.into())
}
