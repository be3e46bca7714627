//! A server's health check and metrics.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Stdio;
use std::thread;

use rustix::process::Signal;

use crate::harness::{Running, Server, built, outcome};

fn start() -> (Server, String) {
    let mut server = Server::start(&["--metrics", "0", "--arena", "1GiB"]);
    let address = server.process.await_message("/metrics are at http://");
    assert!(address.starts_with("127.0.0.1:"));
    (server, address)
}

fn send(address: &str, request: &[u8]) -> String {
    let mut socket = TcpStream::connect(address).unwrap();
    socket.write_all(request).unwrap();
    let mut answer = String::new();
    socket.read_to_string(&mut answer).unwrap();
    answer
}

fn get(address: &str, path: &str) -> String {
    send(address, format!("GET {path} HTTP/1.1\r\nHost: server\r\n\r\n").as_bytes())
}

#[test]
fn an_idle_program_and_one_that_works_and_faults_give_equal_metrics() {
    let measure = |script: &str| {
        let (server, address) = start();
        let flags = ["--duration", "6s", "--rate", "5M", "--", "sh", "-c", script];
        outcome(server.run(&server.address, &flags).arg(built("examples/behave"))).expect(0, "");
        let has_ended = |text: &String| text.contains("evenbeat_sessions 0\n");
        std::iter::repeat_with(|| get(&address, "/metrics")).find(has_ended).unwrap()
    };
    let [idle, busy] = thread::scope(|scope| {
        let scripts = ["true", r#"! "$0" fault && "$0" once"#];
        scripts.map(|script| scope.spawn(move || measure(script))).map(|it| it.join().unwrap())
    });
    assert_eq!(idle, busy);
    assert!(idle.contains("evenbeat_sessions_finished_total{outcome=\"ended\"} 1\n"), "{idle}");
    assert!(idle.contains("evenbeat_sent_bytes_total 37"), "{idle}");
}

#[test]
fn the_figures_follow_the_server_and_no_request_upsets_it() {
    let (mut server, address) = start();
    let _silent = TcpStream::connect(&address).unwrap();
    assert!(get(&address, "/health").starts_with("HTTP/1.1 200 OK\r\n"));
    assert!(get(&address, "/").starts_with("HTTP/1.1 404 "));
    assert!(send(&address, b"HEAD /metrics?a=1 HTTP/1.0\r\n\r\n").ends_with("close\r\n\r\n"));
    assert!(send(&address, b"POST /metrics HTTP/1.1\r\n\r\n").starts_with("HTTP/1.1 405 "));
    assert!(send(&address, b"\x16\x03\x01").starts_with("HTTP/1.1 400 "));
    assert!(send(&address, &[b'A'; 8 << 10]).starts_with("HTTP/1.1 400 "));

    let run = |flags| {
        let mut command = server.run(&server.address, flags);
        Running::start(command.args(["--rate=1M", "--", "cat"]).stdin(Stdio::piped()))
    };
    outcome(&mut server.run(&server.address, &["--gpus=2", "true"])).expect(125, "--gpus 1");
    let mut running = run(&["--wait"]);
    running.await_message("sends 1 Mb/s");
    let mut waiting = run(&["--wait"]);
    waiting.await_message("at place 1");
    let text = get(&address, "/metrics");
    for line in
        ["sessions 1", "gpus_in_session 1", "queue_length 1", "refusals_total{reason=\"terms\"} 1"]
    {
        assert!(text.contains(&format!("\nevenbeat_{line}\n")), "{text}");
    }
    server.process.signal(Signal::TERM);
    server.process.await_message("draining");
    assert!(get(&address, "/health").starts_with("HTTP/1.1 503 "));
}
