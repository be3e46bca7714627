//! A flow that falls silent cuts its link, and one that falls far behind breaks it.

use std::time::Duration;

use evenbeat_core::link::{CutReason, LinkError};
use evenbeat_core::params::Mode;
use evenbeat_sim_session::link::{LinkEnd, Path};
use evenbeat_sim_session::sim::{SimSession, ms};
use evenbeat_sim_session::wire::Attack;

use crate::{commands, every, lost, secs, slow_session};

const SILENCE: CutReason = CutReason::Silence(secs(5));
const TOO_SLOW: &str = "10 s behind its schedule";

/// Runs on, and asserts that neither end has lost the link.
#[track_caller]
fn survives_to(sim: &mut SimSession, time: Duration) {
    sim.run_to(time);
    let link = &sim.links[0];
    assert_eq!((&link.client.outcome, &link.server.outcome), (&None, &None));
}

/// Makes the delay of commands grow from a time on, in steps that are too short to be silence.
fn fall_behind(sim: &mut SimSession, from: Duration, lag: Duration) {
    for step in 1..=3 {
        sim.run_to(from + secs(step.into()));
        commands(sim).delay = lag / 3 * step;
    }
    commands(sim).delay = lag;
}

#[test]
fn a_receiver_bears_5_s_of_silence_beyond_its_period_and_then_the_link_resumes() {
    // The last record before the stall arrives at 1 s.
    for (stall_ends, cuts) in [(ms(6100), vec![]), (ms(6101), vec![(ms(6100), SILENCE)])] {
        let mut sim = slow_session(|_| {});
        commands(&mut sim).stall = ms(1050)..stall_ends;
        survives_to(&mut sim, secs(20));
        assert_eq!(sim.links[0].server.cuts, cuts);
        assert_eq!(sim.links[0].attempts.len(), cuts.len());
    }
}

#[test]
fn a_write_may_block_for_5_s() {
    for (blocks, cuts) in [(ms(5000), vec![]), (ms(5001), vec![(ms(6000), SILENCE)])] {
        let mut sim = slow_session(|_| {});
        sim.run_to(ms(950));
        commands(&mut sim).sending.write_time = blocks;
        sim.run_to(ms(1050));
        commands(&mut sim).sending.write_time = Duration::ZERO;
        // The server would notice the silence first.
        commands(&mut sim).receiving.suspended = ms(1050)..ms(6000);
        survives_to(&mut sim, secs(20));
        assert_eq!(sim.links[0].client.cuts, cuts);
    }
}

#[test]
fn a_sender_that_wakes_from_a_long_suspension_resumes_and_is_not_too_slow() {
    let mut sim = slow_session(|_| {});
    commands(&mut sim).sending.suspended = ms(1050)..secs(13);
    commands(&mut sim).receiving.suspended = ms(1050)..secs(14);
    survives_to(&mut sim, secs(30));
    assert_eq!(sim.links[0].client.cuts, [(secs(13), SILENCE)]);
}

#[test]
fn a_receiver_that_wakes_to_old_records_resumes_and_is_not_too_slow() {
    let mut sim = slow_session(|_| {});
    commands(&mut sim).receiving.suspended = ms(1050)..secs(13);
    survives_to(&mut sim, secs(30));
    assert_eq!(sim.links[0].server.cuts, [(secs(13), SILENCE)]);
}

#[test]
fn a_sender_that_falls_10_s_behind_breaks_the_link() {
    let mut sim = slow_session(|_| {});
    // Each record loses a second. The tenth, which was due at 0.9 s, is written by 11 s.
    commands(&mut sim).sending.write_time = ms(1100);
    sim.run_until(|sim| sim.links[0].client.state.broken().is_some());
    assert_eq!(sim.now.as_millis(), 11_000);
    sim.finish();
    lost(&sim.links[0].client, TOO_SLOW);
    assert_eq!(sim.links[0].attempts, []);
}

#[test]
fn a_receiver_bears_10_s_of_lag_and_a_thousandth_for_drift() {
    // The first record with the whole lag is due 3 s after it starts to grow.
    for (from, borne) in [(secs(7), ms(10_010)), (secs(197), ms(10_200))] {
        let mut sim = slow_session(|_| {});
        fall_behind(&mut sim, from, borne);
        survives_to(&mut sim, from + secs(30));
        assert_eq!(sim.links[0].attempts, []);

        let mut sim = slow_session(|_| {});
        fall_behind(&mut sim, from, borne + ms(1));
        sim.run_to(from + secs(30));
        lost(&sim.links[0].server, TOO_SLOW);
        lost(&sim.links[0].client, TOO_SLOW);
    }
}

#[test]
fn a_flow_without_padding_has_no_schedule_to_fall_behind() {
    let mut sim = slow_session(|params| params.mode = Mode::Baseline);
    sim.poll_every(ms(100));
    survives_to(&mut sim, secs(19));
}

#[test]
fn a_broken_link_waits_a_second_for_the_other_ends_last_records() {
    let mut sim = slow_session(|_| {});
    sim.run_to(ms(1050));
    sim.sever(0, Path::Open);
    sim.links[0].client.state.break_off(LinkError::CutShort);
    sim.run_until(|sim| sim.links[0].client.outcome.is_some());
    // Its own last records leave at 1.1 s.
    assert_eq!(lost(&sim.links[0].client, "cut the session short"), ms(2100));
}

#[test]
fn a_sound_link_waits_20_s_for_the_other_ends_last_records() {
    let mut sim = slow_session(|params| params.mode = Mode::Baseline);
    sim.poll_every(ms(100));
    // The server never learns of the end, and its heartbeats go on.
    commands(&mut sim).receiving.suspended = ms(0)..secs(60);
    sim.run_to(ms(1010));
    sim.end_program();
    sim.run_to(secs(15));
    sim.run_until(|sim| sim.links[0].client.outcome.is_some());
    let last_sent = commands(&mut sim).log.last().unwrap().0;
    assert_eq!(sim.links[0].client.outcome, Some((last_sent + secs(20), Ok(()))));
}

#[test]
fn a_broken_link_gives_its_reason_on_the_connections_that_it_has_left() {
    let mut sim = slow_session(|_| {});
    sim.run_to(ms(1050));
    // Reports are sent a moment after the data up, which closes its connection.
    sim.nodes[0].up[1].attack = Some((ms(1050), Attack::Cut(500)));
    sim.links[0].server.state.break_off(LinkError::ServerStopped);
    sim.finish();
    lost(&sim.links[0].client, "the server was stopped");
    assert_eq!(sim.links[0].attempts, []);
}

#[test]
fn when_one_servers_link_breaks_the_others_end_at_their_next_ticks() {
    let mut sim = SimSession::with_servers(every(ms(100), Mode::Encrypted), 2, &Default::default());
    sim.run_to(ms(1050));
    sim.links[1].server.state.break_off(LinkError::ServerStopped);
    sim.run_to(secs(5));
    let ends = |end: &LinkEnd| lost(end, "lost another server");
    assert!(ends(&sim.links[0].client).max(ends(&sim.links[0].server)) < ms(1300));
    assert!(sim.process.failure.unwrap().to_string().contains("the server was stopped"));
}
