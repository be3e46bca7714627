//! Each rule of pacing and each timeout of a link, seen from outside: what leaves when, and how the
//! session ends. The times are spelled out here, so that a change to a rule fails a test.

mod ending;
mod outages;
mod pacing;
mod unpadded;
mod watchdogs;

use std::time::Duration;

use evenbeat_core::failure::Failure;
use evenbeat_core::length::Length;
use evenbeat_core::params::{Mode, SessionParams};
use evenbeat_core::rate::{Rate, Rates};
use evenbeat_core::schedule::{Lane, Schedule};
use evenbeat_core::wire::Transport;
use evenbeat_sim_session::link::LinkEnd;
use evenbeat_sim_session::sim::{SimSession, ms, params};
use evenbeat_sim_session::wire::Wire;

const fn us(count: u64) -> Duration {
    Duration::from_micros(count)
}

const fn secs(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// Parameters in which every lane has one interval, and records of 1 KiB. The rate is one datagram each
/// way in that time.
fn every(interval: Duration, mode: Mode) -> SessionParams {
    let lane = Lane { interval, record: 1024, window: 6 };
    let params = params(mode, 1, Length::Ladder);
    let schedule = Schedule { commands: lane, up: lane, down: lane, ..params.schedule.clone() };
    let rates = Some(Rates::both(Rate::of(1250, interval)));
    SessionParams { schedule, rates, ..params }
}

/// A session in which a minute costs little. Its packets leave up at 99 ms, 199 ms and so on, and down
/// 0.8 ms later. Its wires have no delay.
fn slow_session(change: impl FnOnce(&mut SessionParams)) -> SimSession {
    slow_session_over(Transport::Datagrams, change)
}

fn slow_session_over(transport: Transport, change: impl FnOnce(&mut SessionParams)) -> SimSession {
    let mut params = every(ms(100), Mode::Encrypted);
    change(&mut params);
    let mut sim = SimSession::over(transport, params);
    sim.wires_mut().for_each(|wire| wire.network.delay = Duration::ZERO);
    sim.follows_servers = true;
    sim
}

fn up(sim: &mut SimSession) -> &mut Wire {
    &mut sim.links[0].up[0]
}

fn down(sim: &mut SimSession) -> &mut Wire {
    &mut sim.links[0].down[0]
}

/// When a wire's packets were sent, from a time on.
fn sent_from(wire: &Wire, from: Duration) -> Vec<Duration> {
    wire.log.iter().map(|(time, _)| *time).filter(|&time| time >= from).collect()
}

/// Asserts that an end has lost its link for a reason with these words, and returns when.
#[track_caller]
fn lost(end: &LinkEnd, words: &str) -> Duration {
    match &end.outcome {
        Some((time, Err(Failure::Link(why)))) if why.contains(words) => *time,
        other => panic!("expected {words:?}, and not {other:?}"),
    }
}
