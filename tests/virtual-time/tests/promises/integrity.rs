//! Tampering is repaired or gives an error, never a wrong result, and teaches the attacker nothing.

use evenbeat_core::device::{Direction, Key, MAC_BYTES};
use evenbeat_core::failure::Failure;
use evenbeat_core::length::Length;
use evenbeat_core::params::{Connection, Mode};
use evenbeat_core::rate::Rate;
use evenbeat_core::record::Header;
use evenbeat_core::wire::{Path, PathSecret, Receiver, Route, Sink, Transport};
use evenbeat_runtime::HostCipher;
use evenbeat_sim_session::bare::{self, BareLink};
use evenbeat_sim_session::sim::{SimSession, ms, params};
use evenbeat_sim_session::wire::{Attack, Wire};

use crate::modes_and_transports;

/// The length or the number, the number, the contents and the MAC, and then whole packets.
const ATTACKS: [Attack; 8] = [
    Attack::Flip(0),
    Attack::Flip(3),
    Attack::Flip(600),
    Attack::Flip(1000),
    Attack::Shorten,
    Attack::Replay,
    Attack::Drop,
    Attack::Swap,
];

/// Each attack on each wire.
fn attacks() -> impl Iterator<Item = (usize, Attack)> {
    (0..2).flat_map(|wire| ATTACKS.map(|attack| (wire, attack)))
}

fn alters(attack: Attack) -> bool {
    matches!(attack, Attack::Flip(_) | Attack::Shorten)
}

fn attacked(mode: Mode, transport: Transport, (wire, attack): (usize, Attack)) -> SimSession {
    let mut sim = SimSession::over(transport, params(mode, 1, Length::Ladder));
    sim.wires_mut().nth(wire).unwrap().attack = Some((ms(40), attack));
    sim.load_probe();
    sim
}

#[test]
fn every_attack_is_repaired_or_named_and_delivers_nothing_wrong() {
    for (mode, transport) in modes_and_transports() {
        for (wire, attack) in attacks() {
            let case = format!("{mode}, {transport:?}, wire {wire}, {attack:?}");
            let mut sim = attacked(mode, transport, (wire, attack));
            let expected = sim.flood(if mode.pads_wire() { 10 } else { 100 });
            sim.run_until(|sim| {
                sim.process.failure.is_some() || sim.process.order.whole_frontier().is_empty()
            });
            let right = sim.check(&expected);
            let failure = &sim.process.failure;
            let struck = sim.wires().nth(wire).unwrap();
            assert!(struck.attack.is_none(), "{case}: the flood was over too soon");
            if alters(attack) && transport == Transport::Tcp {
                assert!(matches!(failure, Some(Failure::Integrity(_))), "{case}: {failure:?}");
                assert!(right > 0 && sim.now < ms(1100), "{case}");
            } else {
                let all = expected.iter().map(|(_, bytes)| bytes.len()).sum();
                assert_eq!((failure, right), (&None, all), "{case}");
                assert_eq!(
                    struck.receiving.receiver.damaged(),
                    u64::from(alters(attack)),
                    "{case}"
                );
                assert_eq!(sim.links[0].attempts, [], "{case}");
            }
        }
    }
}

#[test]
fn the_link_closes_alike_whatever_the_packet_held_and_whether_the_gpu_lives() {
    for transport in [Transport::Tcp, Transport::Datagrams] {
        for (wire, attack) in attacks() {
            let case = format!("{transport:?}, wire {wire}, {attack:?}");
            let trace = |program: fn(&mut SimSession)| {
                let mut sim = attacked(Mode::Encrypted, transport, (wire, attack));
                program(&mut sim);
                sim.run_to(ms(100));
                sim.wire_trace()
            };
            let idle = trace(|_| {});
            let closes = alters(attack) && transport == Transport::Tcp;
            assert_eq!(idle[0].last().unwrap().0 < ms(50), closes, "{case}");
            assert!(idle == trace(|sim| drop(sim.flood(100))), "{case}");
            assert!(idle == trace(|sim| sim.nodes[0].worker = None), "{case}");
        }
    }
}

#[test]
fn the_gpu_itself_rejects_data_that_was_altered_on_the_bus() {
    let mut sim = SimSession::new(params(Mode::Encrypted, 1, Length::Fixed(ms(200))));
    sim.load_probe();
    let expected = sim.flood(50);
    sim.run_to(ms(60));
    sim.nodes[0].bus.corrupts = true;
    sim.finish();
    assert!(
        matches!(&sim.process.failure, Some(Failure::Integrity(text)) if text.contains("its GPU"))
    );
    assert!(sim.check(&expected) > 0 && sim.now >= ms(200));
    // The worker learns of the session's end from this port, so it must still be reading it.
    assert!(sim.nodes[0].rings.to_worker[Connection::Commands].is_empty());
}

#[test]
fn a_packet_opens_only_under_its_own_keys_and_its_padding_is_zeros() {
    struct Discard;

    impl Sink for Discard {
        fn begin(&mut self, _: usize, _: &Header) -> bool {
            true
        }

        fn write(&mut self, _: usize, _: usize, _: &[u8]) {}

        fn end(&mut self, _: usize, _: &Header) {}
    }

    let params = bare::params(Rate::megabits(10));
    let route = Route::unlimited(&params, Transport::Datagrams);
    let path = |direction| Path::new(&params, 1, 0, direction);
    let mut bare = BareLink::with_route(&params, route);
    bare.link.up[0] = Wire::new(path(Direction::Up), &route, Key([1; 32]));
    bare.traffic.wanted = [16, 0];
    bare.run_to(ms(1));
    let open = |key, direction| {
        let secret = PathSecret(Box::new(Key([key; 32])));
        let mut receiver = Receiver::<HostCipher>::new(path(direction), &route, &secret).unwrap();
        let mut packet = bare.link.up[0].log[0].1.clone();
        receiver.on_datagram(&mut packet, &mut Discard).unwrap().map(|_| packet)
    };
    assert_eq!([open(2, Direction::Up), open(1, Direction::Down)], [None, None]);
    // The number, the packet's header, the record's, a frame's, and the content.
    let used = 8 + 39 + 30 + 5 + 16;
    let opened = open(1, Direction::Up).unwrap();
    assert!(opened[used - 16..used] != [0; 16]);
    assert!(opened[used..opened.len() - MAC_BYTES].iter().all(|&byte| byte == 0));
}
