//! A session outlives its workers and its modules, and only its client knows.

use std::process::Stdio;

use rustix::process::Signal;

use crate::harness::{
    Running, Server, built, children, gpus, light_schedule, outcome, run_locally,
};
use crate::network::Network;
use crate::shape::watched;

#[test]
fn restarts_change_neither_the_byte_counts_nor_the_servers_log() {
    let mut server = Server::start_with(&gpus(2).each_ref().map(String::as_str), |command| {
        command.env("EVENBEAT_LOG", "trace")
    });
    let schedule = light_schedule();
    let args =
        ["--gpus", "2", "--duration", "20s", "--schedule", schedule.path().to_str().unwrap()];
    let [idle, restarts] = ["idle", "restarts"].map(|behaviour| {
        let (run, bytes) = watched(&server, &args, behaviour);
        run.expect(0, "");
        let mut log = Vec::new();
        while !log.last().is_some_and(|line: &String| line.ends_with("the session has ended")) {
            log.push(server.process.await_message("Z "));
        }
        (bytes, log)
    });
    assert_eq!(idle, restarts);
}

#[test]
fn the_next_process_gets_a_gpu_after_a_worker_is_killed_and_the_link_is_cut() {
    let server = Server::start(&["--arena", "1GiB"]);
    let network = Network::to(&server.address);
    let script =
        r#"for turn in 1 2 3; do "$0" once || exit; echo done >&2; read -r line; done; true"#;
    let mut command = server.run(&network.address, &["--", "sh", "-c", script]);
    let mut run = Running::start(command.arg(built("examples/behave")).stdin(Stdio::piped()));
    for cuts in [false, true] {
        run.await_message("done");
        let [worker] = children(server.process.pid())[..] else { panic!("not one worker") };
        rustix::process::kill_process(worker, Signal::KILL).unwrap();
        run.await_message("the GPU's worker died");
        if cuts {
            network.cut();
        }
        std::io::Write::write_all(run.child.stdin.as_mut().unwrap(), b"\n").unwrap();
    }
    run.await_message("done");
    assert!(run.child.wait().unwrap().success());
}

#[test]
fn a_lost_link_turns_an_exit_of_0_into_125() {
    let mut server = Server::start(&[]);
    let script = r#""$0" once; echo done >&2; read -r line; true"#;
    let mut command = server.run(&server.address, &["--grace", "0s", "--", "sh", "-c", script]);
    let mut run = Running::start(command.arg(built("examples/behave")).stdin(Stdio::piped()));
    run.await_message("done");
    server.process.child.kill().unwrap();
    run.await_message("error: link lost");
    assert_eq!(run.child.wait().unwrap().code(), Some(125));
}

#[test]
fn a_module_is_loaded_more_often_than_a_gpu_has_room_for_and_starts_afresh_each_time() {
    let mut command = run_locally(&["--mode", "baseline", "--"]);
    outcome(command.arg(built("examples/behave")).args(["reloads", "17000"])).expect(0, "");
}
