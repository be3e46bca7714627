//! Holds the protocol to its fixture, and the server to its version.

use std::process::Command;
use std::time::{Duration, Instant};

use aws_lc_rs::digest::{SHA256, digest};
use evenbeat_core::codec::{self, Outbox};
use evenbeat_core::device::{Direction, GpuId, Key};
use evenbeat_core::failure::Failure;
use evenbeat_core::keys::FlowSecrets;
use evenbeat_core::length::Length;
use evenbeat_core::link::{LinkState, STEP_TIME};
use evenbeat_core::params::{Connection, Mode, SessionParams};
use evenbeat_core::rate::{Governor, Rate, Rates};
use evenbeat_core::record::{BodyCipher, Header};
use evenbeat_core::schedule::Schedule;
use evenbeat_core::store::{Salt, State, StoreSecret, Summary};
use evenbeat_core::wire::{
    AddressChecker, Feedback, PacketKeys, Path, PathSecret, Route, Sender, Source, Survey,
    Transport, Verdict,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::channel::{EXPORTER_LABEL, Purpose};
use super::messages::{Answer, Estimate, Place, Proof, RefusalText, RouteStep};
use super::*;
use crate::cipher::HostCipher;
use crate::identity::SecretKey;
use crate::net::dial;
use crate::server::{Config, GpuSummary, Server};
use crate::store::Which;
use crate::tls;

const FIXTURE: &str = include_str!("../../../tests/fixtures/protocol-7.txt");

fn params() -> SessionParams {
    let schedule = Schedule::from_toml(include_str!("../../../tests/fixtures/schedule-1.toml"));
    let length = Length::Fixed(Duration::from_secs(90));
    let grace = Duration::from_secs(45);
    SessionParams {
        schedule: schedule.unwrap(),
        length,
        gpus: 2,
        grace,
        rates: Some(Rates::both(Rate::megabits(30))),
        leak_bits: 16,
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

fn secret() -> PathSecret {
    PathSecret(Box::new(Key([1; 32])))
}

/// One record of 32 bytes on each channel.
struct OneEach(Vec<bool>);

impl Source for OneEach {
    fn begin(&mut self, channel: usize) -> Header {
        let used = if std::mem::take(&mut self.0[channel]) { 32 } else { 0 };
        Header {
            used,
            offset: 64,
            gpu_counter: (channel > 1).then_some(9),
            sealed: 48,
            ..Header::default()
        }
    }

    fn read(&mut self, _: usize, _: usize, into: &mut [u8]) {
        into.fill(7);
    }

    fn end(&mut self, _: usize) {}
}

/// The hash of a path's first ticks: content, and then a spare copy or padding.
fn packets(transport: Transport, direction: Direction) -> String {
    let params = params();
    let path = Path::new(&params, 1, 0, direction);
    let mut source = OneEach(vec![true; path.channels.len()]);
    let route = Route::unlimited(&params, transport);
    let mut sender = Sender::<HostCipher>::new(path, &route, &secret()).unwrap();
    let mut link = LinkState::new(&params, direction);
    let mut governor = Governor::new(0, params.length);
    let mut sent = Vec::new();
    for _ in 0..3 {
        sender.poll(Duration::ZERO, link.horizon()).unwrap();
        sender.consult(Duration::ZERO, &mut Feedback::default(), &mut link, &mut governor);
        sender.seal(&mut source);
        sent.extend([sender.burst().datagrams, sender.burst().framed].concat());
    }
    hex::encode(digest(&SHA256, &sent))
}

fn body() -> String {
    let flow = params().flow(Connection::Data(1), Direction::Up);
    let secrets =
        FlowSecrets::derive::<HostCipher>(&Key([1; 32]), 3, flow.connection, flow.direction);
    let mut record = [7; 64];
    let header = Header { used: 16, offset: 64, ..Header::default() };
    BodyCipher::<HostCipher>::new(flow, &secrets).seal(header, &mut record);
    hex::encode(record)
}

fn challenge() -> String {
    let mut knock = [0; 48];
    PacketKeys::<HostCipher>::for_survey(&secret(), Direction::Up).seal(&mut knock);
    let mut checker = AddressChecker::<HostCipher>::new(&secret(), Key([2; 32]));
    let Some(Verdict::Challenge(challenge)) = checker.on_datagram(&knock, b"here", Duration::ZERO)
    else {
        panic!("a knock is challenged")
    };
    hex::encode(challenge)
}

#[test]
fn this_version_is_as_its_fixture_says() {
    let id = SessionId(*b"0123456789abcdef");
    let attempt = Attempt::FIRST.next();
    let answer = |answer| framed(Answer::Ok(answer));
    let rate = Rate::megabits(15);
    let train = Survey::new(Transport::Datagrams, rate).train();
    let route = Route { transport: Transport::Tcp, paths: 2, measured: [Some(rate), None] };
    let offer = Offer { gpus: GpuSummary::unopened(1, true), cpus: 16, is_free: true };
    let store_secret = StoreSecret::new::<HostCipher>(&Key([1; 32]), &[2; 32]);
    let store_keys = store_secret.keys::<HostCipher>("code", Salt([3; 32]), &Key([4; 32]));
    let summary = Summary { state: State::Whole, slots: 64, bytes: 1 << 20, room: 1 << 30 };
    let rows = [
        ("version", framed(VERSION)),
        ("refusal", framed(Answer::<()>::Err(RefusalText("no".into())))),
        ("open", framed(Hello::Open)),
        ("offer", framed(Answer::Ok(offer))),
        ("terms", framed(Terms(params(), GpuId(2)))),
        ("keep", framed(Keep("gpt".parse().ok()))),
        ("salts", framed(Answer::Ok(vec![Salt([3; 32])]))),
        ("store-keys", framed(vec![store_keys])),
        ("summaries", framed(Answer::Ok(vec![summary]))),
        ("stores", framed(Hello::Stores(Some(Which::Code)))),
        ("session", framed(Answer::Ok(id))),
        ("begin", framed(RouteStep::Begin)),
        ("ask", framed(RouteStep::AskForProof)),
        ("proof", framed(Answer::Ok(Proof::Given))),
        ("trains", framed(RouteStep::Trains(Transport::Datagrams, [train; 2]))),
        ("estimate", framed(Answer::Ok(Estimate::from(Some(rate))))),
        ("choose", framed(RouteStep::Choose(route))),
        ("join", framed(Hello::Join(id, attempt, 1))),
        ("start", framed(Start)),
        ("resume", framed(Hello::Resume(id, attempt))),
        ("waiting", answer(ResumeAnswer::Waiting)),
        ("over", answer(ResumeAnswer::Over(Err(Failure::Link("cut".into()))))),
        ("probe", framed(Hello::Probe)),
        ("open-attested", framed(Hello::OpenAttested)),
        ("evidence", framed(Hello::Evidence)),
        ("stores-attested", framed(Hello::StoresAttested)),
        ("wait", framed(Hello::Wait(Mode::Encrypted, 2))),
        ("place", framed(Answer::Ok(Place::from(300)))),
        ("rank", framed(Hello::Rank)),
        ("exporter-label", hex::encode(EXPORTER_LABEL)),
        ("exporter-session", hex::encode(Purpose::Session(&params(), id, GpuId(2)).context())),
        ("exporter-path", hex::encode(Purpose::Path(&params(), id, 1).context())),
        ("challenge", challenge()),
        ("body", body()),
        ("datagrams-up", packets(Transport::Datagrams, Direction::Up)),
        ("datagrams-down", packets(Transport::SmallDatagrams, Direction::Down)),
        ("tcp-up", packets(Transport::Tcp, Direction::Up)),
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
