//! A session ends at its step of the ladder, whatever becomes of the notice.

use std::time::Duration;

use evenbeat_core::length::Length;
use evenbeat_core::link::AttemptStage;
use evenbeat_core::params::{Mode, SessionParams};
use evenbeat_core::wire::Transport;
use evenbeat_sim_session::link::Dial;
use evenbeat_sim_session::sim::{SimSession, ms};
use evenbeat_sim_session::wire::{Attack, Wire};

use crate::{down, every, secs, sent_from, up, us};

/// When the client first says whether the session ends at the first step, and that step.
const NOTICE: Duration = ms(800);
const STEP: Duration = ms(1000);
/// Later than either end waits.
const FOREVER: Duration = secs(15);

type Loss = fn(&mut Wire);

fn session(transport: Transport) -> SimSession {
    let params = SessionParams { grace: secs(1), ..every(ms(1), Mode::Encrypted) };
    let mut sim = SimSession::over(transport, params);
    sim.links[0].dial = Dial::Hangs(AttemptStage::Connect);
    sim.follows_servers = true;
    sim
}

#[test]
fn the_end_is_announced_200_ms_before_its_step_and_both_ways_stop_there() {
    // The packet that is due at 800 ms is sealed between these times.
    for (ended, step) in [(us(799_700), STEP), (us(799_900), ms(1250))] {
        let mut sim = session(Transport::Datagrams);
        sim.run_to(ended);
        sim.finish();
        for wire in sim.wire_trace() {
            assert!((step..step + ms(1)).contains(&wire.last().unwrap().0), "{ended:?}");
        }
        assert!(matches!(sim.links[0].server.outcome, Some((_, Ok(())))));
    }
}

#[test]
fn a_longest_length_ends_both_ways_between_two_steps_unless_a_step_comes_first() {
    let run = |ended: Option<Duration>| {
        let length = Length::LadderUpTo(ms(1400));
        let mut sim = SimSession::new(SessionParams { length, ..every(ms(1), Mode::Encrypted) });
        sim.run_to(ended.unwrap_or(secs(3)));
        sim.finish();
        assert!(matches!(sim.links[0].server.outcome, Some((_, Ok(())))));
        sim.wire_trace()
    };
    for (ended, end) in [(Some(ms(900)), ms(1250)), (Some(ms(1100)), ms(1400)), (None, ms(1400))] {
        for wire in run(ended) {
            assert!((end..end + ms(1)).contains(&wire.last().unwrap().0), "{ended:?}");
        }
    }
    assert!(run(Some(ms(1100))) == run(None));
}

#[test]
fn the_links_to_several_servers_end_together_though_one_has_sealed_its_packet() {
    let params = every(ms(1), Mode::Encrypted);
    let mut sim = SimSession::with_servers(params, 2, &Default::default());
    // The packet at 800 ms is the last that could announce an end at 1 s. One link seals it late.
    sim.links[1].up[0].sending.suspended = us(799_100)..us(799_950);
    sim.run_to(us(799_900));
    sim.finish();
    for wire in sim.wire_trace() {
        assert!((ms(1250)..ms(1251)).contains(&wire.last().unwrap().0));
    }
}

#[test]
fn losing_the_notice_of_the_end_does_not_move_the_end() {
    // Each with the copies of its last packet that the server then sends.
    let losses: [(Transport, Loss, usize); 8] = [
        (Transport::Datagrams, |wire| wire.attack = Some((NOTICE, Attack::Drop)), 2),
        (Transport::Datagrams, |wire| wire.network.blackout = NOTICE..ms(990), 2),
        (Transport::Datagrams, |wire| wire.network.blackout = ms(900)..FOREVER, 2),
        // Only the copy of the last packet comes, over TCP.
        (Transport::Datagrams, |wire| wire.network.blackout = NOTICE..FOREVER, 2),
        // Not even that does.
        (Transport::Datagrams, |wire| wire.network.stall = NOTICE..FOREVER, 0),
        (Transport::Datagrams, |wire| wire.network.stall = ms(801)..FOREVER, 2),
        (Transport::Tcp, |wire| wire.attack = Some((NOTICE, Attack::Drop)), 1),
        (Transport::Tcp, |wire| wire.network.stall = NOTICE..FOREVER, 0),
    ];
    for (case, (transport, lose, copies)) in losses.into_iter().enumerate() {
        let mut sim = session(transport);
        lose(up(&mut sim));
        sim.finish();
        assert_eq!(sent_from(up(&mut sim), ms(999)).last(), Some(&STEP), "case {case}");
        assert_eq!(sent_from(down(&mut sim), ms(999)).len(), 1 + copies, "case {case}");
        assert_eq!(sent_from(down(&mut sim), STEP + ms(2)), [], "case {case}");
        let server = sim.links[0].server.outcome.as_ref().unwrap();
        assert_eq!(server.1.is_ok(), copies > 0, "case {case}: {server:?}");
    }
}

#[test]
fn a_server_stops_at_the_step_that_its_client_last_named_whether_or_not_the_program_ends() {
    for transport in [Transport::Datagrams, Transport::Tcp] {
        let sent_down = |held_from, ends_at| {
            let mut sim = session(transport);
            up(&mut sim).network.stall = held_from..FOREVER;
            sim.run_to(ends_at);
            sim.finish();
            down(&mut sim).trace()
        };
        for (held_from, ends_at, step) in [(NOTICE, ms(0), STEP), (ms(1050), ms(900), ms(1250))] {
            let trace = sent_down(held_from, ends_at);
            assert!((step - ms(1)..step).contains(&trace.last().unwrap().0), "{transport:?}");
            assert!(trace == sent_down(held_from, secs(3)), "{transport:?}");
        }
    }
}
