//! A cut link resumes with nothing lost or repeated, and shows nothing by doing so. Every simulated session
//! also fails on a nonce that is used twice.

use std::time::Duration;

use evenbeat_core::failure::Failure;
use evenbeat_core::length::Length;
use evenbeat_core::params::Mode;
use evenbeat_core::rate::Rate;
use evenbeat_core::wire::Transport;
use evenbeat_sim_session::bare::{self, BareLink};
use evenbeat_sim_session::sim::{SimSession, ms, params};
use evenbeat_sim_session::wire::Attack;

use crate::modes_and_transports;

const TRANSPORTS: [Transport; 3] =
    [Transport::Datagrams, Transport::SmallDatagrams, Transport::Tcp];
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
    let stays = modes_and_transports().map(|(mode, transport)| (mode, transport, transport));
    let changes = (0..3).map(|at| (Mode::Encrypted, TRANSPORTS[at], TRANSPORTS[(at + 1) % 3]));
    for (mode, first, later) in stays.chain(changes) {
        for connections in [1, 3] {
            let mut sim = SimSession::over(first, params(mode, connections, Length::Ladder));
            sim.links[0].route.transport = later;
            sim.load_probe();
            let expected = sim.flood(if mode.pads_wire() { 40 } else { 300 });
            cut_three_times(&mut sim);
            let early = sim.check(&expected);
            assert!(sim.run_until(|sim| sim.process.order.whole_frontier().is_empty()));
            assert!(sim.check(&expected) > early, "{mode}: the flood was over before the cuts");
            assert_eq!((sim.links[0].up[0].transport(), sim.process.failure), (later, None));
        }
    }
}

#[test]
fn what_is_sent_on_resuming_does_not_depend_on_the_program() {
    for transport in TRANSPORTS {
        let session = |program: fn(&mut SimSession)| {
            let mut sim = SimSession::new(params(Mode::Encrypted, 2, Length::Fixed(ms(200))));
            sim.links[0].route.transport = transport;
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
    }
}

#[test]
fn tampering_just_after_a_resumption_closes_the_link() {
    for (wire, place) in (0..2).flat_map(|wire| [0, 2, 600, 1000].map(|place| (wire, place))) {
        let params = params(Mode::Encrypted, 1, Length::Fixed(ms(3000)));
        let mut sim = SimSession::over(Transport::Tcp, params);
        sim.load_probe();
        let expected = sim.flood(150);
        sim.cut(0, ms(40)..ms(60));
        sim.wires_mut().nth(wire).unwrap().attack = Some((ms(61), Attack::Flip(place)));
        sim.finish();
        assert!(matches!(sim.process.failure, Some(Failure::Integrity(_))), "{wire}, {place}");
        assert!(sim.check(&expected) > 0 && sim.now < ms(70) + RESUME_DELAY, "{wire}, {place}");
    }
}

#[test]
fn a_packet_that_was_lost_in_a_cut_is_no_good_afterwards() {
    for (transport, index) in TRANSPORTS.into_iter().flat_map(|it| [(it, 0), (it, 1)]) {
        let mut sim = SimSession::over(transport, params(Mode::Encrypted, 1, Length::Ladder));
        sim.cut(0, ms(0)..ms(10));
        let now = ms(12) + RESUME_DELAY;
        sim.run_to(now);
        let wire = sim.wires_mut().nth(index).unwrap();
        // It has the number that the receiver now expects.
        let next = wire.log.iter().filter(|(time, _)| *time >= ms(10)).count();
        wire.slip_in(now, wire.log[next].1.clone());
        sim.run_to(now + ms(10));
        let damaged = sim.wires().nth(index).unwrap().receiving.receiver.damaged();
        let is_broken = matches!(sim.process.failure, Some(Failure::Integrity(_)));
        let expected = if transport == Transport::Tcp { (0, true) } else { (1, false) };
        assert_eq!((damaged, is_broken), expected, "{transport:?}, wire {index}");
    }
}

#[test]
fn a_cut_across_the_notice_of_the_end_does_not_move_it() {
    for (resumed, ends) in [(900, 1000), (1100, 1125)] {
        let mut sim = SimSession::new(params(Mode::Encrypted, 1, Length::Ladder));
        sim.cut(0, ms(700)..ms(resumed));
        sim.finish();
        for wire in sim.wire_trace() {
            assert!((ms(ends)..ms(ends + 2)).contains(&wire.last().unwrap().0), "{resumed}");
        }
    }
}

#[test]
fn a_sender_holds_a_second_of_its_rate_and_no_more() {
    const WINDOW: u64 = 2_000_000;
    let mut bare = BareLink::over(Transport::Datagrams, &bare::params(Rate::megabits(16)));
    bare.link.up[0].receiving.sink_full = ms(0)..ms(3000);
    bare.traffic.wanted = [2 * WINDOW, 0];
    bare.run_to(ms(3000));
    // It takes whole records, and their headers count.
    assert!(bare.traffic.sent[0].abs_diff(WINDOW) < 20_000, "{:?}", bare.traffic.sent);
    bare.run_to(ms(5000));
    assert!(bare.traffic.is_done());
}
