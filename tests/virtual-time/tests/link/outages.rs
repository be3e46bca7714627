//! While a link is cut, the client redials and the server waits, each for the grace period.

use std::time::Duration;

use evenbeat_core::device::Direction;
use evenbeat_core::failure::Failure;
use evenbeat_core::length::Length;
use evenbeat_core::link::{AttemptStage, CutReason, LinkError};
use evenbeat_sim_session::link::Dial;
use evenbeat_sim_session::sim::{SimSession, ms};

use crate::{down, lost, secs, sent_from, slow_session};

/// When the tests cut the link.
const CUT: Duration = secs(1);
const UNREACHABLE: Dial = Dial::Hangs(AttemptStage::Connect);

/// A session whose connections have just closed.
fn cut_session(grace: Duration, dial: Dial) -> SimSession {
    let mut sim = slow_session(|params| params.grace = grace);
    sim.run_to(CUT);
    sim.reset(0, dial);
    sim
}

/// In milliseconds from the cut.
fn attempts(sim: &SimSession) -> Vec<u128> {
    sim.links[0].attempts.iter().map(|&time| (time - CUT).as_millis()).collect()
}

fn run_out(sim: &mut SimSession) {
    sim.run_until(|_| false);
}

#[test]
fn both_ends_give_up_when_the_grace_period_is_over() {
    let mut sim = cut_session(secs(13), UNREACHABLE);
    run_out(&mut sim);
    let words =
        "a connection closed before the session's last packet, and it did not resume within 13s";
    assert_eq!(lost(&sim.links[0].server, words), CUT + secs(13));
    assert_eq!(lost(&sim.links[0].client, words), CUT + secs(13));
    assert!(
        sim.process.failure.unwrap().to_string().ends_with("(at the last attempt, it timed out)")
    );
}

#[test]
fn a_link_resumes_up_to_the_end_of_its_grace_period() {
    let mut sim = cut_session(secs(10), UNREACHABLE);
    sim.run_to(CUT + ms(9600));
    sim.links[0].dial = Dial::Open;
    sim.run_to(secs(60));
    assert_eq!(attempts(&sim), [0, 3250, 6500, 9750]);
    assert_eq!((&sim.links[0].server.outcome, &sim.process.failure), (&None, &None));
}

#[test]
fn with_no_grace_period_a_cut_link_is_lost_at_once() {
    let mut sim = cut_session(Duration::ZERO, Dial::Open);
    run_out(&mut sim);
    let failure = Failure::from(LinkError::Cut(CutReason::Closed));
    for end in [&sim.links[0].client, &sim.links[0].server] {
        assert_eq!(end.outcome, Some((CUT, Err(failure.clone()))));
    }
}

#[test]
fn each_stage_of_an_attempt_has_its_timeout_within_the_grace_period() {
    // The last attempt gets what is left of the grace period, but no less than the least for its stage.
    for (stage, grace, starts, gives_up) in [
        (AttemptStage::Connect, 6600, [0, 3250, 6500], 7000),
        (AttemptStage::Connect, 8000, [0, 3250, 6500], 8250),
        (AttemptStage::Greet, 20_600, [0, 10_250, 20_500], 21_000),
        (AttemptStage::Answer, 40_600, [0, 20_250, 40_500], 43_750),
    ] {
        let mut sim = cut_session(ms(grace), Dial::Hangs(stage));
        run_out(&mut sim);
        assert_eq!(attempts(&sim), starts, "{stage:?}");
        assert_eq!(lost(&sim.links[0].client, "did not resume"), CUT + ms(gives_up), "{stage:?}");
    }
}

#[test]
fn where_nothing_listens_the_client_waits_a_sixth_of_the_grace_period() {
    let mut sim = cut_session(secs(30), Dial::NothingListens);
    run_out(&mut sim);
    assert_eq!(attempts(&sim), (0..=21).map(|count| count * 250).collect::<Vec<_>>());
    assert_eq!(lost(&sim.links[0].client, "nothing listens"), CUT + ms(5250));
}

#[test]
fn that_wait_starts_again_after_an_attempt_that_fails_in_another_way() {
    let mut sim = cut_session(secs(30), Dial::NothingListens);
    sim.run_to(CUT + ms(3900));
    sim.links[0].dial = UNREACHABLE;
    sim.run_to(CUT + ms(4100));
    sim.links[0].dial = Dial::NothingListens;
    run_out(&mut sim);
    assert_eq!(lost(&sim.links[0].client, "nothing listens"), CUT + ms(7250 + 5250));
}

#[test]
fn a_server_that_refuses_is_not_asked_again() {
    let mut sim = cut_session(secs(30), Dial::Rejects);
    run_out(&mut sim);
    assert_eq!(lost(&sim.links[0].client, "the server will not resume it"), CUT);
}

#[test]
fn a_link_that_resumes_but_carries_nothing_gets_no_new_grace_period() {
    let mut sim = cut_session(secs(12), Dial::LosesPackets(Direction::Down));
    sim.run_to(secs(100));
    // Each new set of connections is given up at the first packet after 5 s.
    let ended = lost(&sim.links[0].client, "did not resume within 12s");
    let times: Vec<_> = sim.links[0].attempts.iter().copied().chain([ended]).collect();
    assert_eq!((times.len(), times[0]), (4, CUT));
    assert!(times.windows(2).all(|pair| (secs(5)..ms(5160)).contains(&(pair[1] - pair[0]))));
}

#[test]
fn a_link_that_has_carried_packets_again_gets_a_new_grace_period() {
    let mut sim = cut_session(secs(13), Dial::Open);
    sim.run_to(secs(10));
    sim.reset(0, UNREACHABLE);
    run_out(&mut sim);
    assert_eq!(lost(&sim.links[0].server, "did not resume"), secs(23));
}

#[test]
fn a_redial_makes_the_server_give_up_connections_that_it_thought_sound() {
    let mut sim = cut_session(secs(30), Dial::Open);
    sim.run_to(secs(2));
    sim.sever(0, Dial::Open);
    // It is a sender that notices silence, so only the client does.
    down(&mut sim).sending.suspended = secs(2)..secs(8);
    sim.run_to(secs(20));
    assert_eq!(sim.links[0].server.cuts[1].1, CutReason::Redialled);
    assert_eq!((sim.links[0].attempts.len(), &sim.process.failure), (2, &None));
}

#[test]
fn a_waiting_server_notices_within_100_ms_that_it_is_stopped() {
    let mut sim = cut_session(secs(30), UNREACHABLE);
    // The client's attempt times out at this moment.
    sim.run_to(CUT + ms(3250));
    sim.links[0].server.state.break_off(LinkError::ServerStopped);
    run_out(&mut sim);
    assert_eq!(lost(&sim.links[0].server, "the server was stopped"), CUT + ms(3300));
}

#[test]
fn a_client_that_cuts_its_session_short_stops_redialling() {
    let mut sim = cut_session(secs(30), UNREACHABLE);
    sim.run_to(CUT + secs(1));
    sim.links[0].client.state.break_off(LinkError::CutShort);
    run_out(&mut sim);
    assert_eq!(lost(&sim.links[0].client, "cut the session short"), CUT + ms(3250));
}

#[test]
fn a_server_waits_no_longer_than_its_session_lasts_and_the_client_learns_that_it_ended() {
    let mut sim = slow_session(|params| params.length = Length::Fixed(secs(3)));
    sim.run_to(CUT);
    sim.reset(0, UNREACHABLE);
    sim.run_to(secs(4));
    sim.links[0].dial = Dial::Open;
    run_out(&mut sim);
    assert_eq!(sim.links[0].server.outcome, Some((secs(3), Ok(()))));
    assert_eq!(sim.links[0].client.outcome, Some((CUT + ms(3250), Ok(()))));
    assert_eq!(sent_from(&sim.links[0].up[0], CUT + ms(1)), []);
}
