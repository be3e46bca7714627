//! A path that falls silent cuts its link. One that is only slow does not.

use std::time::Duration;

use evenbeat_core::length::Length;
use evenbeat_core::link::{CutReason, LinkError};
use evenbeat_core::params::Mode;
use evenbeat_core::wire::Transport;
use evenbeat_sim_session::link::{Dial, LinkEnd};
use evenbeat_sim_session::sim::{SimSession, ms};

use crate::{down, every, lost, secs, slow_session, slow_session_over, up};

const SILENCE: CutReason = CutReason::Silence(secs(5));

/// Runs on, and asserts that neither end has lost the link.
#[track_caller]
fn survives_to(sim: &mut SimSession, time: Duration) {
    sim.run_to(time);
    let link = &sim.links[0];
    assert_eq!((&link.client.outcome, &link.server.outcome), (&None, &None));
}

#[test]
fn a_sender_bears_5_s_with_nothing_acknowledged_and_then_the_link_resumes() {
    // The last packet before the blackout arrives at 999 ms.
    for (ends, cuts) in [(ms(5600), vec![]), (ms(6000), vec![(5999, SILENCE)])] {
        let mut sim = slow_session(|_| {});
        up(&mut sim).network.blackout = ms(1050)..ends;
        survives_to(&mut sim, secs(20));
        let server = sim.links[0].server.cuts.iter();
        let in_millis: Vec<_> = server.map(|(time, why)| (time.as_millis(), why.clone())).collect();
        assert_eq!((sim.links[0].attempts.len(), in_millis), (cuts.len(), cuts));
    }
}

#[test]
fn a_write_may_block_for_5_s() {
    for (blocks, cuts) in [(ms(4900), vec![]), (secs(60), vec![(ms(5999), SILENCE)])] {
        let mut sim = slow_session_over(Transport::Tcp, |_| {});
        sim.run_to(ms(950));
        up(&mut sim).sending.write_time = blocks;
        sim.run_to(ms(1050));
        up(&mut sim).sending.write_time = Duration::ZERO;
        // The server would notice the silence first.
        down(&mut sim).sending.suspended = ms(5800)..ms(6000);
        survives_to(&mut sim, secs(20));
        assert_eq!(sim.links[0].client.cuts, cuts);
    }
}

#[test]
fn a_sender_that_wakes_from_a_long_suspension_resumes() {
    let mut sim = slow_session(|_| {});
    up(&mut sim).sending.suspended = ms(1050)..secs(13);
    down(&mut sim).sending.suspended = ms(1050)..secs(14);
    survives_to(&mut sim, secs(30));
    assert_eq!(sim.links[0].client.cuts, [(secs(13), SILENCE)]);
}

#[test]
fn a_link_outlasts_a_long_suspension_of_a_receiver() {
    let mut sim = slow_session(|_| {});
    up(&mut sim).receiving.suspended = ms(1050)..secs(13);
    survives_to(&mut sim, secs(60));
    let attempts: Vec<_> = sim.links[0].attempts.iter().map(Duration::as_secs).collect();
    assert_eq!((attempts, &sim.links[0].server.cuts[0].1), (vec![5, 11], &SILENCE));
}

#[test]
fn a_sender_that_cannot_keep_its_rate_slows_the_job_and_never_ends_it() {
    let mut sim = slow_session_over(Transport::Tcp, |_| {});
    // Each packet loses a second.
    up(&mut sim).sending.write_time = ms(1100);
    let stream = sim.stream();
    let region = sim.allocate(40_000);
    sim.upload(stream, region, &[7; 40_000]);
    assert!(sim.read(stream, region) == [7; 40_000] && sim.now > secs(35));
    assert_eq!(sim.links[0].attempts, []);
}

#[test]
fn packets_may_be_held_up_for_30_s() {
    for (steps, is_cut) in [(9, false), (11, true)] {
        let mut sim = slow_session(|params| params.length = Length::Fixed(secs(100)));
        // Each step is too short to be silence.
        for step in 1..=steps {
            sim.run_to(secs(step));
            up(&mut sim).network.delay = secs(3 * step);
        }
        sim.run_until(|sim| sim.now >= secs(90) || !sim.links[0].attempts.is_empty());
        let link = &sim.links[0];
        let mut cuts = link.client.cuts.iter().chain(&link.server.cuts);
        assert_eq!(cuts.any(|(_, why)| *why == CutReason::Delay(secs(30))), is_cut);
        assert_eq!(link.attempts.len(), usize::from(is_cut));
    }
}

#[test]
fn a_broken_link_waits_a_second_for_the_other_ends_last_packet() {
    let mut sim = slow_session(|_| {});
    sim.run_to(ms(1050));
    sim.sever(0, Dial::Open);
    sim.links[0].client.state.break_off(LinkError::CutShort);
    sim.run_until(|sim| sim.links[0].client.outcome.is_some());
    // Its own leaves at 1099 ms.
    assert_eq!(lost(&sim.links[0].client, "cut the session short"), ms(2099));
}

#[test]
fn a_sound_link_waits_5_s_for_the_other_ends_last_packet_and_then_asks() {
    let mut sim = slow_session(|_| {});
    down(&mut sim).network.stall = ms(1050)..secs(60);
    sim.finish();
    // Its own has left at 1099 ms, and the server has ended by then.
    assert_eq!(sim.links[0].client.cuts, [(ms(6099), CutReason::Closed)]);
    assert_eq!(sim.links[0].client.outcome, Some((ms(6099), Ok(()))));
}

#[test]
fn a_broken_link_gives_its_reason_though_every_datagram_is_lost() {
    let mut sim = slow_session(|_| {});
    sim.run_to(ms(1050));
    down(&mut sim).network.loss = 1.0;
    sim.links[0].server.state.break_off(LinkError::ServerStopped);
    sim.finish();
    lost(&sim.links[0].client, "the server was stopped");
    assert_eq!(sim.links[0].attempts, []);
}

#[test]
fn when_one_servers_link_breaks_the_others_end_at_their_next_packets() {
    let mut sim = SimSession::with_servers(every(ms(100), Mode::Encrypted), 2, &Default::default());
    sim.run_to(ms(1050));
    sim.links[1].server.state.break_off(LinkError::ServerStopped);
    sim.run_to(secs(5));
    let ends = |end: &LinkEnd| lost(end, "lost another server");
    assert!(ends(&sim.links[0].client).max(ends(&sim.links[0].server)) < ms(1300));
    assert!(sim.process.failure.unwrap().to_string().contains("the server was stopped"));
}
