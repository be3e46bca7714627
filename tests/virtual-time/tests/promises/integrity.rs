//! Tampering gives an error, never a wrong result, and teaches the attacker nothing.

use evenbeat_core::device::{Direction, Key};
use evenbeat_core::failure::Failure;
use evenbeat_core::flow::{EndSignal, Receiver, Sender};
use evenbeat_core::keys::FlowSecrets;
use evenbeat_core::length::Length;
use evenbeat_core::params::{Connection, Mode};
use evenbeat_core::record::{HEAD_BYTES, Header};
use evenbeat_runtime::HostCipher;
use evenbeat_sim_session::sim::{MODES, SimSession, ms, params};
use evenbeat_sim_session::wire::Attack;

/// The header, the body and the body's MAC, and then whole records.
const ATTACKS: [Attack; 6] = [
    Attack::Flip(0),
    Attack::Flip(600),
    Attack::Flip(1000),
    Attack::Replay,
    Attack::Drop,
    Attack::Swap,
];

fn attacked(
    mode: Mode,
    flow: usize,
    attack: Attack,
    program: impl FnOnce(&mut SimSession),
) -> SimSession {
    let mut sim = SimSession::new(params(mode, 1, Length::Fixed(ms(3000))));
    sim.nodes[0].wires_mut().nth(flow).unwrap().attack = Some((ms(40), attack));
    sim.load_probe();
    program(&mut sim);
    sim.finish();
    sim
}

#[test]
fn every_attack_on_every_flow_is_named_and_delivers_nothing_wrong() {
    for mode in MODES {
        for (flow, attack) in (0..4).flat_map(|flow| ATTACKS.map(|attack| (flow, attack))) {
            let mut expected = Vec::new();
            let sim = attacked(mode, flow, attack, |sim| expected = sim.flood(150));
            let failure = &sim.process.failure;
            assert!(
                matches!(failure, Some(Failure::Integrity(_))),
                "{mode}, flow {flow}, {attack:?}: {failure:?}"
            );
            assert!(
                sim.check(&expected) > 0 && sim.now < ms(1100),
                "{mode}, flow {flow}, {attack:?}"
            );
        }
    }
}

#[test]
fn the_link_closes_alike_whatever_the_record_held_and_whether_the_gpu_lives() {
    for (flow, attack) in (0..4).flat_map(|flow| ATTACKS.map(|attack| (flow, attack))) {
        let trace = |program: fn(&mut SimSession)| {
            attacked(Mode::Encrypted, flow, attack, program).wire_trace()
        };
        let idle = trace(|_| {});
        assert!(idle[0].len() < 50, "flow {flow}, {attack:?}");
        assert!(idle == trace(|sim| drop(sim.flood(100))), "flow {flow}, {attack:?}");
        assert!(idle == trace(|sim| sim.nodes[0].worker = None), "flow {flow}, {attack:?}");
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
fn a_record_opens_only_under_its_own_keys_and_its_padding_is_zeros() {
    let flow = params(Mode::Managed, 1, Length::Ladder).flow(Connection::Data(0), Direction::Up);
    let secrets = |key, gpu, connection, direction| {
        FlowSecrets::derive::<HostCipher>(
            &Key([key; 32]),
            gpu,
            Connection::Data(connection),
            direction,
        )
    };
    let ours = secrets(1, 0, 0, Direction::Up);
    let mut room = vec![0xa5; flow.record_bytes()];
    let header = Header { used: 16, ..Header::default() };
    let record = Sender::<HostCipher>::new(flow, &ours)
        .unwrap()
        .finish(ms(0), header, EndSignal::default(), &mut room)
        .to_vec();
    for other in [
        secrets(2, 0, 0, Direction::Up),
        secrets(1, 1, 0, Direction::Up),
        secrets(1, 0, 1, Direction::Up),
        secrets(1, 0, 0, Direction::Down),
    ] {
        let outcome = Receiver::<HostCipher>::new(flow, &other).open(&mut record.clone());
        assert!(matches!(outcome, Err(Failure::Integrity(_))));
    }
    let mut opened = record;
    assert_eq!(Receiver::<HostCipher>::new(flow, &ours).open(&mut opened).unwrap().header, header);
    assert_eq!(
        opened[HEAD_BYTES..][..flow.capacity],
        [vec![0xa5; 16], vec![0; flow.capacity - 16]].concat()
    );
}
