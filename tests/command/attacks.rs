//! A relay that tampers, wrong keys, and ends that die: each gives a named error.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::Stdio;

use crate::harness::{Running, Server, built, evenbeat, keygen, outcome};

const RECORDS: [usize; 2] = [8192 + 64, 65_536 + 64];
/// Past the handshake and the opening phase, on either connection.
const AFTER_RECORDS: usize = 100;

#[derive(Clone, Copy, PartialEq)]
enum Attack {
    Flip,
    Replay,
}

/// Relays one session, and strikes one direction of one connection once.
fn tampering_relay(server: &str, connection: usize, upward: bool, attack: Attack) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let server = server.to_owned();
    let address = listener.local_addr().unwrap().to_string();
    std::thread::spawn(move || {
        for (index, client) in listener.incoming().take(2).map(Result::unwrap).enumerate() {
            let server = TcpStream::connect(&server).unwrap();
            for (up, from, to) in [(true, &client, &server), (false, &server, &client)] {
                let from = from.try_clone().unwrap();
                let to = to.try_clone().unwrap();
                let attack = (index == connection && up == upward).then_some(attack);
                std::thread::spawn(move || {
                    let _ = pass(&from, &to, RECORDS[index], attack);
                    to.shutdown(Shutdown::Write)
                });
            }
        }
    });
    address
}

fn pass(
    mut from: &TcpStream,
    mut to: &TcpStream,
    record_len: usize,
    attack: Option<Attack>,
) -> io::Result<u64> {
    if let Some(attack) = attack {
        // TLS's records come first. A header of ours is random, and so all but never looks like theirs.
        let mut record = vec![0; record_len];
        while from
            .read_exact(&mut record[..5])
            .map(|()| matches!(record[..3], [20..=23, 3, 1 | 3]))?
        {
            to.write_all(&record[..5])?;
            io::copy(&mut from.take(u16::from_be_bytes([record[3], record[4]]).into()), &mut to)?;
        }
        from.read_exact(&mut record[5..])?;
        for _ in 0..AFTER_RECORDS {
            to.write_all(&record)?;
            from.read_exact(&mut record)?;
        }
        match attack {
            Attack::Flip => record[record_len / 2] ^= 1,
            Attack::Replay => record.extend_from_within(..),
        }
        to.write_all(&record)?;
    }
    io::copy(&mut from, &mut to)
}

#[test]
fn a_flipped_bit_and_a_replayed_record_are_named_on_every_flow() {
    let server = Server::start(&[]);
    for (connection, lane) in ["command", "data"].into_iter().enumerate() {
        for (upward, end) in [(true, "server"), (false, "client")] {
            for (attack, struck) in
                [(Attack::Flip, AFTER_RECORDS), (Attack::Replay, AFTER_RECORDS + 1)]
            {
                let relay = tampering_relay(&server.address, connection, upward, attack);
                let named =
                    format!("integrity failure: {lane} record {struck} to the {end} was altered");
                // The program panics, with another status, if it is ever given wrong data.
                let run =
                    outcome(server.run(&relay, &["--"]).arg(built("examples/behave")).arg("flood"))
                        .expect(1, &named);
                assert!(run.stdout.starts_with(&named), "{run:#?}");
            }
        }
    }
    let relay = tampering_relay(&server.address, 1, true, Attack::Flip);
    outcome(&mut server.run(&relay, &["--duration", "9s", "--", "true"]))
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
