//! Without padding a packet leaves only when there is something to say.

use std::time::Duration;

use evenbeat_core::params::{Mode, SessionParams};
use evenbeat_core::program::Op;
use evenbeat_core::rate::Rate;
use evenbeat_core::wire::Transport;
use evenbeat_sim_session::bare::{self, BareLink};
use evenbeat_sim_session::sim::{SimSession, ms};

use crate::{every, secs, sent_from, slow_session_over, up, us};

const CEILING: Rate = Rate::megabits(100);

/// Gives the client a command.
fn command_at(sim: &mut SimSession, time: Duration) {
    sim.run_to(time);
    let stream = sim.stream();
    sim.enqueue(stream, Op::Stamp);
}

/// The milliseconds in which the client has sent.
fn sent_up(sim: &mut SimSession) -> Vec<u128> {
    sent_from(up(sim), us(0)).iter().map(Duration::as_millis).collect()
}

fn bare_link() -> BareLink {
    let params = SessionParams { mode: Mode::Baseline, ..bare::params(CEILING) };
    BareLink::over(Transport::Tcp, &params)
}

#[test]
fn baseline_sends_a_command_at_once() {
    let mut sim = SimSession::new(every(ms(10), Mode::Baseline));
    command_at(&mut sim, ms(33));
    sim.run_to(ms(60));
    assert_eq!(sent_from(up(&mut sim), us(0)), [ms(33)]);
}

#[test]
fn batched_sends_commands_on_the_next_tick_and_one_record_to_a_tick() {
    let mut sim = SimSession::new(every(ms(10), Mode::Batched));
    command_at(&mut sim, ms(73));
    // Too many for one record.
    let stream = sim.stream();
    (0..200).for_each(|_| _ = sim.enqueue(stream, Op::Stamp));
    sim.run_to(ms(95));
    assert_eq!(sent_up(&mut sim), [80, 90]);
}

#[test]
fn an_idle_path_sends_a_heartbeat_each_second_and_so_keeps_its_link() {
    let mut sim = slow_session_over(Transport::Tcp, |params| params.mode = Mode::Baseline);
    sim.poll_every(ms(100));
    sim.run_to(secs(12) + ms(500));
    for wire in sim.wires() {
        assert_eq!(sent_from(wire, us(0)), (1..=12).map(secs).collect::<Vec<_>>());
    }
    assert!(sim.links[0].client.cuts.is_empty() && sim.links[0].client.outcome.is_none());
}

#[test]
fn an_idle_sender_notices_the_end_at_once() {
    let mut sim = SimSession::new(every(ms(10), Mode::Baseline));
    sim.run_to(ms(103));
    sim.finish();
    assert_eq!(sent_up(&mut sim), [103]);
}

#[test]
fn lost_content_is_sent_again_without_waiting_for_new() {
    let mut sim = SimSession::new(every(ms(10), Mode::Baseline));
    sim.cut(0, ms(30)..ms(50));
    command_at(&mut sim, ms(33));
    sim.run_to(ms(60));
    assert_eq!(sent_up(&mut sim), [33, 50]);
}

#[test]
fn an_acknowledgement_is_owed_for_8_kib() {
    for (bytes, acknowledgements) in [(7 << 10, 0), (8 << 10, 1)] {
        let mut bare = bare_link();
        bare.traffic.wanted = [0, bytes];
        bare.run_to(ms(900));
        assert!(bare.traffic.is_done());
        assert_eq!(bare.link.up[0].log.len(), acknowledgements);
    }
}

#[test]
fn a_link_that_carries_very_little_is_not_taken_for_a_cut() {
    let mut bare = bare_link();
    bare.link.down[0].network.capacity = Some(Rate(200_000));
    bare.traffic.wanted = [0, 600_000];
    bare.run_to(ms(40_000));
    assert!(
        bare.traffic.is_done()
            && bare.link.client.cuts.is_empty()
            && bare.link.server.cuts.is_empty()
    );
}

#[test]
fn rare_acknowledgements_and_a_queue_are_not_taken_for_loss_or_a_slow_link() {
    let mut bare = bare_link();
    bare.link.down[0].network.capacity = Some(Rate::megabits(20));
    for step in 0..1000 {
        bare.traffic.wanted[1] += if step < 400 { 100 } else { 14_000 };
        bare.run_to(ms(5 * step));
    }
    let status = bare.link.down[0].sending.sender.status();
    assert!(status.round_trip.is_some());
    assert_eq!((status.lost, status.link_rate), (0, CEILING));
}
