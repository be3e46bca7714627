//! Holds the protocol to its fixture, and the server to its version.

use std::process::Command;
use std::time::{Duration, Instant};

use aws_lc_rs::digest::{SHA256, digest};
use evenbeat_core::codec::{self, Outbox};
use evenbeat_core::device::{Direction, GpuId, Key};
use evenbeat_core::failure::Failure;
use evenbeat_core::flow::{EndSignal, Feedback, Sender};
use evenbeat_core::keys::FlowSecrets;
use evenbeat_core::length::Length;
use evenbeat_core::link::STEP_TIME;
use evenbeat_core::params::{Connection, SessionParams};
use evenbeat_core::record::Header;
use evenbeat_core::schedule::Schedule;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::channel::{EXPORTER_LABEL, exporter_context};
use super::messages::{Answer, RefusalText};
use super::*;
use crate::cipher::HostCipher;
use crate::identity::SecretKey;
use crate::net::dial;
use crate::probe::Offer;
use crate::server::{Config, GpuSummary, Server};
use crate::tls;

const FIXTURE: &str = include_str!("../../../tests/fixtures/protocol-3.txt");

fn params() -> SessionParams {
    let schedule = Schedule::from_toml(include_str!("../../../tests/fixtures/schedule-1.toml"));
    let length = Length::Fixed(Duration::from_secs(90));
    let grace = Duration::from_secs(45);
    SessionParams {
        schedule: schedule.unwrap(),
        length,
        gpus: 2,
        grace,
        ..SessionParams::default()
    }
}

/// A message as it goes into TLS. It must also read back as it was.
fn framed<T: Serialize + DeserializeOwned>(message: T) -> String {
    let mut outbox = Outbox::default();
    let bytes = codec::encode(&message);
    assert_eq!(codec::encode(&codec::decode::<T>(&bytes).unwrap()), bytes);
    outbox.push(&message);
    outbox.take(usize::MAX, |bytes| hex::encode(bytes))
}

/// The hash of a flow's records: content, cover, and the content again after a resumption.
fn records(connection: Connection, direction: Direction) -> String {
    let flow = params().flow(connection, direction);
    let secrets =
        |key| FlowSecrets::derive::<HostCipher>(&Key([key; 32]), 1, flow.connection, direction);
    let mut sender = Sender::<HostCipher>::new(flow, &secrets(1)).unwrap();
    let mut stream = vec![];
    let gpu_counter = (flow.reaches_gpu() && direction == Direction::Down).then_some(9);
    let content = Header { used: 32, offset: 64, gpu_counter, ..Header::default() };
    for (index, header) in [content, Header::default(), Header::default()].into_iter().enumerate() {
        if index == 2 {
            sender.resume(&secrets(2), 0, Duration::from_millis(975)).unwrap();
        }
        sender.on_feedback(Feedback { received: 5, receipt: 0 });
        sender.poll(Duration::ZERO);
        let room = &mut vec![7; flow.record_bytes()];
        stream.extend(sender.finish(Duration::ZERO, header, EndSignal::default(), room));
    }
    hex::encode(digest(&SHA256, &stream))
}

#[test]
fn this_version_is_as_its_fixture_says() {
    let id = SessionId(*b"0123456789abcdef");
    let attempt = Attempt::FIRST.next();
    let connection = (GpuId(3), Connection::Data(0));
    let counts = vec![FixedU64::from(1), FixedU64::from(300)];
    let answer = |answer| framed(Answer::Ok(answer));
    let rows = [
        ("version", framed(VERSION)),
        ("refusal", framed(Answer::<()>::Err(RefusalText("no".into())))),
        ("open", framed(Hello::Open(params(), GpuId(2)))),
        ("session", framed(Answer::Ok(id))),
        ("join", framed(Hello::Join(id, attempt, connection))),
        ("start", framed(Start)),
        ("resume", framed(Hello::Resume(id, attempt))),
        ("waiting", answer(ResumeAnswer::Waiting(counts.clone()))),
        ("over", answer(ResumeAnswer::Over(Err(Failure::Link("cut".into()))))),
        ("restart", framed(ResumeStart::new(counts, Some(Duration::from_secs(90))))),
        ("probe", framed(Hello::Probe)),
        ("offer", framed(Answer::Ok(Offer { gpus: GpuSummary::unopened(1, true), floods: true }))),
        ("exporter-label", hex::encode(EXPORTER_LABEL)),
        ("exporter-context", hex::encode(exporter_context(&params(), id, connection))),
        ("commands-up", records(Connection::Commands, Direction::Up)),
        ("commands-down", records(Connection::Commands, Direction::Down)),
        ("data-up", records(Connection::Data(0), Direction::Up)),
        ("data-down", records(Connection::Data(0), Direction::Down)),
    ];
    let made: String = rows.iter().map(|(name, hex)| format!("{name} {hex}\n")).collect();
    assert!(made == FIXTURE, "this needs a new version, with this fixture:\n{made}");
}

#[test]
fn a_client_of_another_version_is_told_which_end_to_upgrade() {
    let key = SecretKey::generate();
    let client = SecretKey::generate();
    let public = key.public();
    let worker = Box::new(|_| Command::new("false"));
    let gpus = GpuSummary::unopened(1, true);
    let config = Config { key, clients: vec![client.public()], modes: vec![], gpus, worker };
    let server = Server::bind("127.0.0.1:0", config).unwrap();
    let address = server.address().unwrap();
    std::thread::spawn(move || server.run());
    for (version, older) in [(VERSION - 1, "client"), (VERSION + 1, "server")] {
        let socket = dial([address]).unwrap();
        let deadline = Instant::now() + STEP_TIME;
        let mut channel =
            TlsChannel::establish(socket, tls::client(&client, public), deadline).unwrap();
        channel.send(&version).and_then(|()| channel.send(&"a greeting of any form")).unwrap();
        let refusal = channel.answer::<()>(STEP_TIME).unwrap_err().to_string();
        let words = format!("protocol {version}, and the server {VERSION}; upgrade the {older}");
        assert!(refusal.ends_with(&words), "{refusal}");
    }
}
