//! Strangers on a client's own address cannot keep it out, or stop it resuming.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::time::Duration;

use rustix::process::Resource;

use crate::harness::{Running, Server, Steady, limited, outcome};
use crate::network::Network;

/// The start of a record of TLS.
const DRIP: &[u8] = &[22, 3, 1, 16, 0, 1];

/// A client's first message, which a stranger can repeat to be answered.
fn client_hello(server: &Server) -> Vec<u8> {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let _client = Running::start(&mut server.run(&address, &["--", "true"]));
    let mut socket = listener.accept().unwrap().0;
    let mut hello = vec![0; 5];
    socket.read_exact(&mut hello).unwrap();
    hello.resize(5 + usize::from(u16::from_be_bytes([hello[3], hello[4]])), 0);
    socket.read_exact(&mut hello[5..]).unwrap();
    hello
}

fn crowd(address: &str, count: usize, words: &[u8]) -> Vec<TcpStream> {
    let connect = |_| {
        let mut socket = TcpStream::connect(address).unwrap();
        // It may have been displaced already.
        let _ = socket.write_all(words);
        socket
    };
    (0..count).map(connect).collect()
}

fn threads(server: &Server) -> usize {
    std::fs::read_dir(format!("/proc/{}/task", server.process.pid())).unwrap().count()
}

#[test]
fn a_crowd_of_any_kind_takes_no_thread_and_keeps_no_client_out() {
    let server = Server::start(&[]);
    let hello = client_hello(&server);
    let before = threads(&server);
    let kinds = [&[][..], DRIP, b"GET / HTTP/1.1\r\n\r\n", &hello];
    let mut crowds = kinds.map(|words| crowd(&server.address, 100, words));
    // The last of them has been answered.
    crowds[3][99].read_exact(&mut [0]).unwrap();
    assert_eq!(threads(&server), before);
    outcome(&mut server.run(&server.address, &["--", "true"])).expect(0, "");
}

#[test]
fn with_few_descriptors_strangers_make_room_and_the_log_says_so_briefly() {
    let mut server =
        Server::start_with(&[], |command| limited(command, Resource::Nofile, 64, Some(64)));
    let hello = client_hello(&server);
    let network = Network::to(&server.address);
    let kinds = [&[][..], DRIP, &hello];
    let _before = kinds.map(|words| crowd(&server.address, 70, words));
    server.process.await_message("closed to make room: 17 connections have proved no key");
    let mut program = Steady::start(&server, &network.address, &[]);
    for words in kinds {
        let _meanwhile = crowd(&server.address, 70, words);
        network.cut();
        program.run.await_message("has resumed after");
    }
    program.finish();
    let mut named = 1;
    while !server.process.await_message(" WARN ").contains("more connections were closed") {
        named += 1;
    }
    // Ten strangers, three cuts, and perhaps a want of cores.
    assert!(named <= 14, "{named}");
}

#[test]
fn a_client_that_is_displaced_all_the_same_tries_again() {
    let server = Server::start(&[]);
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut run = server.run(&listener.local_addr().unwrap().to_string(), &["--", "true"]);
    let address = server.address.clone();
    // The session's connection is closed twice, and then passed on.
    let displacer = std::thread::spawn(move || {
        for client in listener.incoming().flatten().skip(2).take(1) {
            let server = TcpStream::connect(&address).unwrap();
            for ends in [[&client, &server], [&server, &client]] {
                let [mut from, mut to] = ends.map(|socket| socket.try_clone().unwrap());
                std::thread::spawn(move || {
                    io::copy(&mut from, &mut to).and_then(|_| to.shutdown(Shutdown::Write))
                });
            }
        }
    });
    outcome(&mut run).expect(0, "");
    displacer.join().unwrap();
}

#[test]
fn a_relay_makes_room_too_and_keeps_its_sessions() {
    let server = Server::start(&["--gpus", "2"]);
    let (mut relay, address) = server.relay(&[]);
    let program = Steady::start(&server, &address, &["--grace", "0s"]);
    let _crowd = crowd(&address, evenbeat_runtime::relay::CONNECTIONS + 20, &[]);
    relay.await_message("closed to make room");
    outcome(&mut server.run(&address, &["--", "true"])).expect(0, "");
    program.finish();
}

#[test]
fn a_stranger_who_dawdles_or_rambles_is_shut_out() {
    let mut server = Server::start(&[]);
    let _rambler = crowd(&server.address, 1, &[22, 3, 1, 32, 0]);
    server.process.await_message("it is too long");
    let mut stranger = crowd(&server.address, 1, DRIP).remove(0);
    stranger.set_read_timeout(Some(Duration::from_millis(500))).unwrap();
    // A byte at a time, for up to a minute.
    let is_open = |_: &u8| stranger.write_all(&[0]).is_ok() && stranger.read(&mut [0]).is_err();
    assert!((0..120).take_while(is_open).count() < 120);
    server.process.await_message("it took too long");
}
