//! What an operator does to a server, and what the server leaves behind.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use rustix::process::Signal;

use crate::harness::{Running, Server, Steady, built, children, evenbeat, keygen, outcome};

/// The same server again, at the same address.
fn restart(server: &mut Server) {
    let mut command = evenbeat(&["serve", "--backend", "sim", "--listen", &server.address]);
    command.args(["--allow", &server.client, "--key"]).arg(server.folder.path().join("server"));
    server.process = Running::start(&mut command);
    assert_eq!(server.process.await_message("listening on"), server.address);
}

#[test]
fn keys_are_read_from_a_file_and_again_on_a_hangup() {
    let folder = tempfile::tempdir().unwrap();
    let list = folder.path().join("allowed");
    let newcomer = folder.path().join("newcomer");
    let public = keygen(&newcomer);
    fs::write(&list, "# nobody yet\r\n").unwrap();
    let mut server = Server::start(&["--allow-file", list.to_str().unwrap()]);
    let mut run = evenbeat(&["run", "--server", &server.address, "--server-key", &server.public]);
    run.arg("--key").arg(&newcomer).args(["--duration", "100ms", "--", "true"]);
    outcome(&mut run).expect(125, "the server does not allow");
    for (text, logged, status) in [
        (format!("\u{feff}  {public} a newcomer\r\n"), "are now 2 in number", 0),
        ("\nnot a key\n".into(), "allowed: line 2: expected", 0),
        (String::new(), "are now 1 in number", 125),
    ] {
        fs::write(&list, text).unwrap();
        server.process.signal(Signal::HUP);
        server.process.await_message(logged);
        outcome(&mut run).expect(status, "");
    }

    let mut serve = evenbeat(&["serve", "--listen", "127.0.0.1:0", "--key"]);
    outcome(serve.arg(&newcomer)).expect(2, "--allow-file");
    fs::set_permissions(&list, Permissions::from_mode(0o666)).unwrap();
    outcome(serve.arg("--allow-file").arg(&list)).expect(1, "chmod o-w");
    fs::set_permissions(&newcomer, Permissions::from_mode(0o644)).unwrap();
    outcome(&mut serve).expect(1, "chmod 600");
}

#[test]
fn sigterm_drains_and_a_restart_rebinds_at_once() {
    let mut server = Server::start(&["--gpus", "2"]);
    let network = crate::network::Network::to(&server.address);
    let mut program = Steady::start(&server, &network.address, &[]);
    server.process.signal(Signal::TERM);
    server.process.await_message("draining, with sessions on 1 of the GPUs");
    outcome(&mut server.run(&server.address, &["--", "true"])).expect(125, "it is shutting down");
    network.cut();
    program.run.await_message("has resumed after");
    program.finish();
    assert!(server.process.child.wait().unwrap().success());

    restart(&mut server);
    let mut program = Steady::start(&server, &server.address, &[]);
    server.process.signal(Signal::TERM);
    server.process.await_message("draining");
    server.process.signal(Signal::INT);
    program.fails_with("link lost: the server was stopped");
    assert!(server.process.child.wait().unwrap().success());
}

#[test]
fn a_server_that_crashed_and_came_back_says_so() {
    let mut server = Server::start(&[]);
    let mut program = Steady::start(&server, &server.address, &["--grace", "10m"]);
    server.process.child.kill().unwrap();
    server.process.child.wait().unwrap();
    restart(&mut server);
    program.fails_with("it has no such session, so it may have been restarted");
}

#[test]
fn a_dead_worker_ends_its_own_session_and_no_other() {
    let server = Server::start(&["--gpus", "2"]);
    let mut victim = Steady::start(&server, &server.address, &[]);
    let worker = children(server.process.pid())[0];
    let bystander = Steady::start(&server, &server.address, &[]);
    let read = |name| fs::read_to_string(format!("/proc/{}/{name}", worker.as_raw_nonzero()));
    let limits = read("limits").unwrap();
    let core = limits.lines().find_map(|line| line.strip_prefix("Max core file size"));
    assert_eq!(core.unwrap().split_whitespace().collect::<Vec<_>>(), ["0", "0", "bytes"]);
    rustix::process::kill_process(worker, Signal::ABORT).unwrap();
    // The status would go on with "(core dumped)".
    assert_eq!(victim.fails_with("the GPU's worker died:"), "signal: 6 (SIGABRT)");
    bystander.finish();
}

#[test]
fn the_log_is_the_same_whatever_the_program_does() {
    let mut server = Server::start_with(&[], |command| command.env("EVENBEAT_LOG", "trace"));
    let mut log = |behaviour: &str| {
        let mut run = server.run(&server.address, &["--duration", "1s", "--"]);
        outcome(run.arg(built("examples/behave")).arg(behaviour));
        // All but the time, and what other sessions on this machine can cause.
        let lines = std::iter::repeat_with(|| server.process.await_message("Z "));
        lines.filter(|line| !line.contains("no cores of its own")).take(2).collect::<Vec<_>>()
    };
    let idle = log("nothing");
    assert!(idle[1].ends_with("the session has ended"), "{idle:?}");
    assert!(["flood", "fault", "killed"].map(log).iter().all(|log| *log == idle));
}

#[test]
fn the_unit_file_starts_a_server() {
    let unit = include_str!("../../dist/evenbeat.service");
    let line = unit.lines().find_map(|line| line.strip_prefix("ExecStart=")).unwrap();
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("allowed"), keygen(&folder.path().join("server.key"))).unwrap();
    let line = line.replace("/etc/evenbeat/", "").replace(":7441", ":0");
    let mut command = evenbeat(&line.split(' ').skip(1).collect::<Vec<_>>());
    let mut server = Running::start(command.current_dir(&folder));
    assert!(server.await_message("listening on").starts_with("127.0.0.1:"));
    server.signal(Signal::TERM);
    assert!(server.child.wait().unwrap().success());
}
