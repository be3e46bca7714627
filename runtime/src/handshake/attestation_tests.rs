//! What binds evidence to a handshake, and later connections to that.

use std::time::Instant;

use evenbeat_attest::Check;
use evenbeat_attest::simulated::{self, Cpu};
use evenbeat_core::device::GpuId;
use evenbeat_core::link::STEP_TIME;
use evenbeat_core::params::SessionParams;
use evenbeat_core::store::{Salt, StoreKeys};

use super::*;
use crate::client::{Remote, Session};
use crate::identity::SecretKey;
use crate::net::dial;
use crate::server::GpuSummary;
use crate::tls;

/// Both ends of a new connection.
fn connection(key: &SecretKey, client: &SecretKey) -> [TlsChannel; 2] {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let socket = dial([listener.local_addr().unwrap()]).unwrap();
    let tls = tls::server(key, [client.public()].into()).unwrap();
    let mut theirs = TlsChannel::new(listener.accept().unwrap().0, tls.into()).unwrap();
    let keys = ClientKeys { key: client.clone(), server: key.public() };
    let ours = std::thread::scope(|scope| {
        scope.spawn(|| theirs.receive::<u32>(Instant::now() + STEP_TIME).unwrap());
        keys.greet(socket, &Hello::OpenAttested, STEP_TIME).unwrap()
    });
    [ours, theirs]
}

#[test]
fn the_servers_key_alone_gives_no_path_of_an_attested_session() {
    let keys = [(); 2].map(|()| SecretKey::generate());
    let id = SessionId([1; 16]);
    let attest = |end: &TlsChannel| {
        end.export_attestation(id, (&SessionParams::default(), GpuId(0), None)).unwrap()
    };
    let [ours, theirs] = connection(&keys[0], &keys[1]).map(|end| attest(&end).1);
    let [client, server] = connection(&keys[0], &keys[1]);
    let path = |end: &TlsChannel, bond| {
        end.export_path(&SessionParams::default(), (id, bond), 0).unwrap().1.0.0
    };
    let guess = attest(&server).1;
    assert_eq!(path(&client, Some(&ours)), path(&server, Some(&theirs)));
    assert_ne!(path(&client, Some(&ours)), path(&server, None));
    assert_ne!(path(&client, Some(&ours)), path(&server, Some(&guess)));
}

#[test]
fn a_challenge_is_for_one_connection_and_its_terms() {
    let keys = [(); 2].map(|()| SecretKey::generate());
    let [client, server] = connection(&keys[0], &keys[1]);
    let [other, _] = connection(&keys[0], &keys[1]);
    let challenge = |end: &TlsChannel, id, terms| {
        end.export_attestation(SessionId([id; 16]), terms).unwrap().0.0
    };
    let agreed = SessionParams::default();
    let terms = (&agreed, GpuId(0), None);
    let ours = challenge(&client, 1, terms);
    assert_eq!(ours, challenge(&server, 1, terms));
    let changed = SessionParams { leak_bits: 17, ..SessionParams::default() };
    let name = "gpt".parse().unwrap();
    for wrong in [
        challenge(&other, 1, terms),
        challenge(&server, 2, terms),
        challenge(&server, 1, (&changed, GpuId(0), None)),
        challenge(&server, 1, (&agreed, GpuId(2), None)),
        challenge(&server, 1, (&agreed, GpuId(0), Some(&name))),
        server.export_inspection().unwrap().0,
    ] {
        assert_ne!(ours, wrong);
    }
}

#[test]
fn a_server_with_bad_evidence_is_sent_nothing_more() {
    let [key, client] = [(); 2].map(|()| SecretKey::generate());
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let remote = Remote::find(&listener.local_addr().unwrap().to_string(), key.public()).unwrap();
    let policy = include_str!("../../../tests/fixtures/policy-1.toml").parse().ok();
    let tls = tls::server(&key, [client.public()].into()).unwrap();
    let server = std::thread::spawn(move || {
        let mut channel = TlsChannel::new(listener.accept()?.0, tls.into())?;
        let deadline = Instant::now() + 6 * STEP_TIME;
        channel.receive::<u32>(deadline)?;
        channel.receive::<Hello>(deadline)?;
        channel.accept(&Offer { gpus: GpuSummary::unopened(1, true), cpus: 2, is_free: true })?;
        channel.receive::<Terms>(deadline)?;
        channel.receive::<Keep>(deadline)?;
        channel.accept(&SessionId([1; 16]))?;
        let stale = simulated::evidence(Cpu::Snp, &evenbeat_attest::Challenge([0; 32]), 1);
        channel.accept(&stale.encode())?;
        // A client that went on would answer these with the store's keys.
        channel.accept(&vec![crate::agreement::Party::new().share])?;
        channel.accept(&vec![Salt([3; 32])])?;
        channel.receive::<Vec<StoreKeys>>(deadline).map(drop)
    });
    let servers = [remote.with_policy(policy)];
    let (_, error) =
        Session::connect_all(&servers, &client, SessionParams::default()).err().unwrap();
    assert!(matches!(&error, HandshakeError::Evidence(why) if why.check == Check::Binding));
    assert!(matches!(server.join().unwrap(), Err(HandshakeError::Closed | HandshakeError::Io(_))));
}
