//! A relay that tampers, wrong keys, and ends that die: each gives the right result or a named error.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::Stdio;

use crate::harness::{Running, Server, built, evenbeat, keygen, outcome};

/// Past the handshake and the opening phase.
const AFTER_PACKETS: usize = 400;

#[derive(Clone, Copy, PartialEq)]
enum Attack {
    Flip,
    Replay,
}

/// Relays one session over TCP, and strikes one direction once.
fn tampering_relay(server: &str, upward: bool, attack: Attack) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let server = server.to_owned();
    let address = listener.local_addr().unwrap().to_string();
    std::thread::spawn(move || {
        let (client, _) = listener.accept().unwrap();
        let server = TcpStream::connect(&server).unwrap();
        for (up, from, to) in [(true, &client, &server), (false, &server, &client)] {
            let from = from.try_clone().unwrap();
            let to = to.try_clone().unwrap();
            to.set_nodelay(true).unwrap();
            std::thread::spawn(move || {
                let _ = pass(&from, &to, (up == upward).then_some(attack));
                to.shutdown(Shutdown::Write)
            });
        }
    });
    address
}

fn pass(mut from: &TcpStream, mut to: &TcpStream, attack: Option<Attack>) -> io::Result<u64> {
    if let Some(attack) = attack {
        // The handshake's messages and trains come first. The session's packets are the first thing that
        // repeats one length, in front of as many bytes.
        let mut seen = Vec::new();
        let len = loop {
            let mut bytes = [0; 4096];
            let read = Some(from.read(&mut bytes)?)
                .filter(|&read| read > 0)
                .ok_or(io::ErrorKind::UnexpectedEof)?;
            to.write_all(&bytes[..read])?;
            seen.extend(&bytes[..read]);
            if let Some(len) = ends_in_packets(&seen) {
                break len;
            }
        };
        let mut packet = vec![0; len];
        for _ in 0..AFTER_PACKETS {
            from.read_exact(&mut packet).and_then(|()| to.write_all(&packet))?;
        }
        from.read_exact(&mut packet)?;
        match attack {
            Attack::Flip => packet[len / 2] ^= 1,
            Attack::Replay => packet.extend_from_within(..),
        }
        to.write_all(&packet)?;
    }
    io::copy(&mut from, &mut to)
}

/// The size of the last two packets with their lengths, if the bytes end in two of one size.
fn ends_in_packets(bytes: &[u8]) -> Option<usize> {
    let starts_at = |back: usize, len: usize| {
        bytes[bytes.len() - back..].starts_with(&(len as u32 - 4).to_le_bytes())
    };
    (1000..16_000.min(bytes.len() / 2)).find(|&len| starts_at(len, len) && starts_at(2 * len, len))
}

#[test]
fn over_tcp_a_flipped_bit_is_named_and_a_replayed_packet_does_no_harm() {
    let server = Server::start(&[]);
    for (upward, end) in [(true, "server"), (false, "client")] {
        let flood = |attack, seconds| {
            let relay = tampering_relay(&server.address, upward, attack);
            // The program panics, with another status, if it is ever given wrong data.
            let mut run = server.run(&relay, &["--duration", seconds, "--"]);
            outcome(run.arg(built("examples/behave")).arg("flood"))
        };
        let named = format!("integrity failure: a packet to the {end} was altered");
        let run = flood(Attack::Flip, "50s").expect(1, &named);
        assert!(run.stdout.starts_with(&named), "{run:#?}");
        flood(Attack::Replay, "2s").expect(1, "reached its length");
    }
    let relay = tampering_relay(&server.address, true, Attack::Flip);
    outcome(&mut server.run(&relay, &["--duration", "50s", "--", "true"]))
        .expect(125, "integrity failure");
}

#[test]
fn a_wrong_key_at_either_end_is_named_and_the_program_never_starts() {
    let mut server = Server::start(&[]);
    let stranger = server.folder.path().join("stranger");
    let client = server.folder.path().join("client");
    let strangers = keygen(&stranger);
    let run = |key, server_key: &str| {
        let mut command =
            evenbeat(&["run", "--server", &server.address, "--server-key", server_key]);
        outcome(command.arg("--key").arg(key).args(["--", "echo", "started"]))
    };
    let refused = run(&stranger, &server.public)
        .expect(125, &format!("wrong key: the server does not allow {strangers}"));
    let deceived = run(&client, &strangers)
        .expect(125, "wrong key: the server's key is not the one in --server-key");
    assert_eq!([refused.stdout, deceived.stdout], ["", ""]);
    assert_eq!(run(&client, &server.public).expect(0, "").stdout, "started\n");
    server.process.await_message("wrong key");
}

#[test]
fn a_busy_server_says_so_and_a_killed_end_is_noticed() {
    let mut server = Server::start(&[]);
    let flood = |server: &mut Server| {
        let mut command = server.run(&server.address, &["--"]);
        let client = Running::start(
            command.arg(built("examples/behave")).arg("flood").stdout(Stdio::piped()),
        );
        server.process.await_message("a session has begun");
        client
    };
    let mut client = flood(&mut server);
    outcome(&mut server.run(&server.address, &["--", "true"])).expect(125, "it is busy");
    // With `run` gone, the program's next call fails, and the server frees its GPU.
    client.child.kill().unwrap();
    assert!(
        io::read_to_string(client.child.stdout.take().unwrap()).unwrap().starts_with("link lost")
    );

    let mut client = flood(&mut server);
    server.process.child.kill().unwrap();
    client.await_message("error: link lost: nothing listens at");
    assert_eq!(client.child.wait().unwrap().code(), Some(1));
}
