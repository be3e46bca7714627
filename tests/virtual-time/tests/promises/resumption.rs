//! A cut link resumes with nothing lost or repeated, and shows nothing by doing so. Every world
//! also fails on a nonce that is used twice.

use std::collections::HashSet;

use evenbeat_core::device::{Direction, Key};
use evenbeat_core::ending::Verdict;
use evenbeat_core::failure::Failure;
use evenbeat_core::flow::Sender;
use evenbeat_core::keys::FlowSecrets;
use evenbeat_core::length::Length;
use evenbeat_core::record::Header;
use evenbeat_core::terms::{Connection, Mode};
use evenbeat_runtime::HostCipher;
use evenbeat_sim_session::wire::Attack;
use evenbeat_sim_session::world::{MODES, World, ms, terms};

/// The second cut comes while what the first lost is still being sent again.
fn cut_three_times(world: &mut World) {
    for (from, to) in [(40, 70), (72, 80), (130, 131)] {
        world.cut(0, ms(from)..ms(to));
    }
}

#[test]
fn a_flood_comes_through_cuts_whole_in_every_mode() {
    for (mode, connections) in MODES.into_iter().flat_map(|mode| [(mode, 1), (mode, 3)]) {
        let mut world = World::new(terms(mode, connections, Length::Ladder));
        world.load_probe();
        let expected = world.flood(150);
        cut_three_times(&mut world);
        let early = world.check(&expected);
        assert!(world.run_until(|world| world.process.order.whole_frontier().is_empty()));
        assert!(world.check(&expected) > early, "{mode}: the flood was over before the cuts");
        assert_eq!(world.process.failure, None, "{mode}");
    }
}

#[test]
fn what_is_sent_on_resuming_does_not_depend_on_the_program() {
    let session = |program: fn(&mut World)| {
        let mut world = World::new(terms(Mode::Encrypted, 2, Length::Fixed(ms(200))));
        program(&mut world);
        cut_three_times(&mut world);
        world.finish();
        world
    };
    let idle = session(|_| {});
    let flood = session(|world| {
        world.load_probe();
        world.flood(200);
    });
    assert!(idle.wire_trace() == flood.wire_trace() && idle.bus_trace() == flood.bus_trace());
    assert!(idle.wire_trace() == session(|world| world.sites[0].worker = None).wire_trace());
    // Nor can content be recognised as it goes by again.
    let records = flood.sites[0].wires().flat_map(|wire| &wire.log);
    let mut blocks = HashSet::new();
    assert!(records.flat_map(|(_, record)| record.chunks(16)).all(|block| blocks.insert(block)));
}

#[test]
fn tampering_just_after_a_resumption_closes_the_link() {
    let attacks = [Attack::Flip(0), Attack::Flip(20), Attack::Flip(600), Attack::Flip(1000)];
    for attack in attacks.into_iter().chain([Attack::Replay, Attack::Drop, Attack::Swap]) {
        for flow in 0..4 {
            let mut world = World::new(terms(Mode::Encrypted, 1, Length::Fixed(ms(3000))));
            world.load_probe();
            let expected = world.flood(150);
            world.cut(0, ms(40)..ms(60));
            world.sites[0].wires_mut().nth(flow).unwrap().attack = Some((ms(60), attack));
            world.finish();
            let failure = &world.process.failure;
            assert!(matches!(failure, Some(Failure::Integrity(_))), "{flow}, {attack:?}");
            assert!(world.check(&expected) > 0 && world.now < ms(70), "{flow}, {attack:?}");
        }
    }
}

#[test]
fn a_record_that_was_lost_in_a_cut_is_no_good_afterwards() {
    for flow in 0..4 {
        let mut world = World::new(terms(Mode::Encrypted, 1, Length::Fixed(ms(3000))));
        world.cut(0, ms(0)..ms(10));
        world.run_to(ms(10));
        world.run_until(|world| world.now > ms(10));
        let now = world.now;
        let wire = world.sites[0].wires_mut().nth(flow).unwrap();
        // It has the counter that the receiver now expects.
        let index = wire.log.iter().filter(|(time, _)| *time >= ms(10)).count();
        wire.slip_in(now, wire.log[index].1.clone());
        world.finish();
        assert!(matches!(world.process.failure, Some(Failure::Integrity(_))), "flow {flow}");
    }
}

#[test]
fn a_cut_across_the_notice_of_the_end_does_not_move_it() {
    for (resumed, ends) in [(900, 1000), (1100, 1100)] {
        let mut world = World::new(terms(Mode::Encrypted, 1, Length::Ladder));
        world.cut(0, ms(700)..ms(resumed));
        world.finish();
        for flow in world.wire_trace() {
            assert!((ms(ends)..ms(ends + 2)).contains(&flow.last().unwrap().0), "{resumed}");
        }
    }
}

#[test]
fn a_sender_holds_only_so_much_and_refuses_to_go_back_further() {
    let flow =
        terms(Mode::Encrypted, 1, Length::Ladder).flow(Connection::COMMANDS, Direction::Down);
    let secrets = |key| {
        FlowSecrets::derive::<HostCipher>(&Key([key; 32]), 0, flow.connection, flow.direction)
    };
    let mut sender = Sender::<HostCipher>::new(flow, &secrets(1)).unwrap();
    let mut fill = |receipt| {
        sender.hear(0, receipt);
        let header = Header { used: 16, ..Header::default() };
        let room = &mut [0; 2048];
        let mut send = || {
            sender.takes_content()
                && !sender.finish(ms(0), header, Verdict::default(), room).is_empty()
        };
        (0..1000).take_while(|_| send()).count()
    };
    assert_eq!([0, 0, 5].map(&mut fill), [32, 0, 5]);
    for (received, is_held) in [(4, false), (38, false), (u64::MAX, false), (5, true)] {
        assert_eq!(sender.resume(&secrets(2), received, ms(0)).is_ok(), is_held, "{received}");
    }
    assert!(sender.is_repeating());
}
