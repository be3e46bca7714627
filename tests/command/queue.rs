//! Waiting for a server that is busy.

use std::fs;
use std::process::Stdio;

use rustix::process::Signal;

use crate::harness::{Running, Server, evenbeat, keygen, outcome};
use crate::lasting::User;

/// A program that says when it has begun, and runs until its input ends.
fn start(server: &Server, flags: &[&str]) -> Running {
    let mut command = server.run(&server.address, flags);
    command.args(["--rate=1M", "--", "sh", "-c", "echo begun >&2; cat"]);
    Running::start(command.stdin(Stdio::piped()))
}

fn waiting(server: &Server, place: usize) -> Running {
    let mut run = start(server, &["--wait"]);
    run.await_message(&format!("at place {place} in its queue"));
    run
}

#[test]
fn clients_get_the_gpu_in_order_and_one_that_leaves_frees_its_place() {
    let server = Server::start(&["--queue", "3"]);
    let mut running = start(&server, &["--wait=1s"]);
    running.await_message("begun");
    let [mut first, leaving, mut last] = [1, 2, 3].map(|place| waiting(&server, place));
    let refused = |flags: &[&str]| outcome(server.run(&server.address, flags).args(["--", "true"]));
    refused(&["--wait"]).expect(125, "all 3 places in its queue are taken");
    refused(&["--wait", "--gpus=2"]).expect(125, "it was started with `--gpus 1`");
    let stranger = server.folder.path().join("stranger");
    keygen(&stranger);
    let mut run = evenbeat(&["run", "--server", &server.address, "--server-key", &server.public]);
    outcome(run.arg("--key").arg(stranger).args(["--wait", "--", "true"]))
        .expect(125, "does not allow");

    leaving.signal(Signal::INT);
    last.await_message("at place 2");
    refused(&["--wait", "1s"]).expect(125, "still busy after 1s, with this client at place 3");
    running.child.stdin.take();
    first.await_message("begun");
    last.await_message("at place 1");
    first.child.stdin.take();
    last.await_message("begun");
    assert!(running.child.wait().unwrap().success() && first.child.wait().unwrap().success());
}

#[test]
fn a_wait_ends_when_its_key_is_removed_it_is_taken_down_or_the_server_drains() {
    let folder = tempfile::tempdir().unwrap();
    let (list, key) = (folder.path().join("allowed"), folder.path().join("key"));
    fs::write(&list, keygen(&key)).unwrap();
    let server = Server::start(&["--allow-file", list.to_str().unwrap()]);
    let mut running = start(&server, &[]);
    running.await_message("begun");
    let mut drained = waiting(&server, 1);

    let mut run = evenbeat(&["run", "--server", &server.address, "--server-key", &server.public]);
    let mut removed = Running::start(run.arg("--key").arg(key).args(["--wait", "--", "true"]));
    removed.await_message("at place 2");
    let user = User::new();
    let mut up = Running::start(&mut user.up_on(&server, &server.address, &["--wait"]));
    up.await_message("at place 3");
    fs::write(&list, "").unwrap();
    server.process.signal(Signal::HUP);
    removed.await_message("it no longer allows this key");

    user.says(&["run", "--session", "work", "true"]).expect(125, "it is still starting");
    user.says(&["down", "work"]).expect(0, "");
    up.await_message("given up before it began");
    assert_eq!(up.child.wait().unwrap().code(), Some(125));
    server.process.signal(Signal::TERM);
    drained.await_message("it is shutting down");
}

#[test]
fn clients_that_name_two_servers_of_one_key_in_opposite_orders_both_get_them() {
    let one = Server::start(&[]);
    let mut other = evenbeat(&["serve", "--backend=sim", "--listen=127.0.0.1:0"]);
    other.args(["--allow", &one.client, "--key"]).arg(one.folder.path().join("server"));
    let mut twin = Running::start(&mut other);
    let other = twin.await_message("listening on");
    let mut running = start(&one, &[]);
    running.await_message("begun");
    let mut runs = [[&one.address, &other], [&other, &one.address]].map(|servers| {
        let mut command = evenbeat(&["run", "--wait", "--rate=2M", "--key"]);
        command.arg(one.folder.path().join("client"));
        for server in servers {
            command.args(["--server", server, "--server-key", &one.public]);
        }
        let mut run = Running::start(command.arg("true"));
        run.await_message("is busy; waiting at place");
        run
    });
    running.child.stdin.take();
    for run in &mut runs {
        run.await_message("no process attached");
        assert!(run.child.wait().unwrap().success());
    }
}
