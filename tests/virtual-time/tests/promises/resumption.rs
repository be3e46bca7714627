//! A cut link resumes with nothing lost or repeated, and shows nothing by doing so. Every simulated session
//! also fails on a nonce that is used twice.

use std::collections::HashSet;
use std::time::Duration;

use evenbeat_core::device::{Direction, Key};
use evenbeat_core::failure::Failure;
use evenbeat_core::flow::{EndSignal, Feedback, Sender};
use evenbeat_core::keys::FlowSecrets;
use evenbeat_core::length::Length;
use evenbeat_core::params::{Connection, Mode};
use evenbeat_core::record::Header;
use evenbeat_runtime::HostCipher;
use evenbeat_sim_session::sim::{MODES, SimSession, ms, params};
use evenbeat_sim_session::wire::Attack;

/// From a resumption to the first ticks that it uses.
const RESUME_DELAY: Duration = ms(25);

/// The second cut comes while what the first lost is still being sent again.
fn cut_three_times(sim: &mut SimSession) {
    for (from, to) in [(30, 35), (62, 70), (100, 101)] {
        sim.cut(0, ms(from)..ms(to));
    }
}

#[test]
fn a_flood_comes_through_cuts_whole_in_every_mode() {
    for (mode, connections) in MODES.into_iter().flat_map(|mode| [(mode, 1), (mode, 3)]) {
        let mut sim = SimSession::new(params(mode, connections, Length::Ladder));
        sim.load_probe();
        let expected = sim.flood(300);
        cut_three_times(&mut sim);
        let early = sim.check(&expected);
        assert!(sim.run_until(|sim| sim.process.order.whole_frontier().is_empty()));
        assert!(sim.check(&expected) > early, "{mode}: the flood was over before the cuts");
        assert_eq!(sim.process.failure, None, "{mode}");
    }
}

#[test]
fn what_is_sent_on_resuming_does_not_depend_on_the_program() {
    let session = |program: fn(&mut SimSession)| {
        let mut sim = SimSession::new(params(Mode::Encrypted, 2, Length::Fixed(ms(200))));
        program(&mut sim);
        cut_three_times(&mut sim);
        sim.finish();
        sim
    };
    let idle = session(|_| {});
    let flood = session(|sim| {
        sim.load_probe();
        sim.flood(200);
    });
    assert!(idle.wire_trace() == flood.wire_trace() && idle.bus_trace() == flood.bus_trace());
    assert!(idle.wire_trace() == session(|sim| sim.nodes[0].worker = None).wire_trace());
    // Nor can content be recognised as it goes by again.
    let records = flood.nodes[0].wires().flat_map(|wire| &wire.log);
    let mut blocks = HashSet::new();
    assert!(records.flat_map(|(_, record)| record.chunks(16)).all(|block| blocks.insert(block)));
}

#[test]
fn tampering_just_after_a_resumption_closes_the_link() {
    let attacks = [Attack::Flip(0), Attack::Flip(20), Attack::Flip(600), Attack::Flip(1000)];
    for attack in attacks.into_iter().chain([Attack::Replay, Attack::Drop, Attack::Swap]) {
        for flow in 0..4 {
            let mut sim = SimSession::new(params(Mode::Encrypted, 1, Length::Fixed(ms(3000))));
            sim.load_probe();
            let expected = sim.flood(150);
            sim.cut(0, ms(40)..ms(60));
            sim.nodes[0].wires_mut().nth(flow).unwrap().attack = Some((ms(61), attack));
            sim.finish();
            let failure = &sim.process.failure;
            assert!(matches!(failure, Some(Failure::Integrity(_))), "{flow}, {attack:?}");
            assert!(
                sim.check(&expected) > 0 && sim.now < ms(70) + RESUME_DELAY,
                "{flow}, {attack:?}"
            );
        }
    }
}

#[test]
fn a_record_that_was_lost_in_a_cut_is_no_good_afterwards() {
    for flow in 0..4 {
        let mut sim = SimSession::new(params(Mode::Encrypted, 1, Length::Fixed(ms(3000))));
        sim.cut(0, ms(0)..ms(10));
        sim.run_until(|sim| sim.now > ms(10) + RESUME_DELAY);
        let now = sim.now;
        let wire = sim.nodes[0].wires_mut().nth(flow).unwrap();
        // It has the counter that the receiver now expects.
        let index = wire.log.iter().filter(|(time, _)| *time >= ms(10)).count();
        wire.slip_in(now, wire.log[index].1.clone());
        sim.finish();
        assert!(matches!(sim.process.failure, Some(Failure::Integrity(_))), "flow {flow}");
    }
}

#[test]
fn a_cut_across_the_notice_of_the_end_does_not_move_it() {
    for (resumed, ends) in [(900, 1000), (1100, 1125)] {
        let mut sim = SimSession::new(params(Mode::Encrypted, 1, Length::Ladder));
        sim.cut(0, ms(700)..ms(resumed));
        sim.finish();
        for flow in sim.wire_trace() {
            assert!((ms(ends)..ms(ends + 2)).contains(&flow.last().unwrap().0), "{resumed}");
        }
    }
}

#[test]
fn a_sender_holds_only_so_much_and_refuses_to_go_back_further() {
    let flow =
        params(Mode::Encrypted, 1, Length::Ladder).flow(Connection::Commands, Direction::Down);
    let secrets = |key| {
        FlowSecrets::derive::<HostCipher>(&Key([key; 32]), 0, flow.connection, flow.direction)
    };
    let mut sender = Sender::<HostCipher>::new(flow, &secrets(1)).unwrap();
    let mut fill = |receipt| {
        sender.on_feedback(Feedback { received: 0, receipt });
        let header = Header { used: 16, ..Header::default() };
        let room = &mut [0; 2048];
        let mut send = || {
            sender.takes_content()
                && !sender.finish(ms(0), header, EndSignal::default(), room).is_empty()
        };
        (0..1000).take_while(|_| send()).count()
    };
    assert_eq!([0, 0, 5].map(&mut fill), [32, 0, 5]);
    for (received, is_held) in [(4, false), (38, false), (u64::MAX, false), (5, true)] {
        assert_eq!(sender.resume(&secrets(2), received, ms(0)).is_ok(), is_held, "{received}");
    }
    assert!(!sender.takes_content());
}
