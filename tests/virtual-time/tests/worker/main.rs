//! When the worker calls the driver, on a thread whose work takes time.

mod backlog;
mod blocking;
mod cover;
mod direct;
mod pacing;
mod page_moves;

use std::ops::Range;
use std::time::Duration;

use evenbeat_core::length::Length;
use evenbeat_core::params::{Mode, SessionParams};
use evenbeat_core::schedule::{Lane, Schedule};
use evenbeat_sim_session::bus::Call;
use evenbeat_sim_session::cpu::Costs;
use evenbeat_sim_session::sim::{SimSession, ms};

const fn us(count: u64) -> Duration {
    Duration::from_micros(count)
}

fn lane(micros: u64, record: u32) -> Lane {
    Lane { interval: us(micros), record, window: 16 }
}

/// One data connection, whose two ways are alike.
fn schedule(commands: Lane, data: Lane, launches: u32) -> Schedule {
    Schedule {
        commands,
        up: data,
        down: data,
        peers: data,
        launches,
        connections: 1,
        opening: ms(2),
    }
}

/// An encrypted session, which lasts longer than any test.
fn session(schedule: &Schedule, costs: Costs) -> SimSession {
    session_in(Mode::Encrypted, schedule, costs)
}

fn session_in(mode: Mode, schedule: &Schedule, costs: Costs) -> SimSession {
    let length = Length::Fixed(ms(10_000));
    let schedule = schedule.clone();
    let sim = SimSession::new(SessionParams { mode, schedule, length, ..Default::default() });
    sim.nodes[0].cpu.costs.set(costs);
    sim
}

/// Runs past a stretch of time, and returns the calls in it.
fn calls(sim: &mut SimSession, time: Range<Duration>) -> Vec<(Duration, Call)> {
    sim.run_to(time.end + ms(1));
    assert_eq!(sim.process.failure, None);
    sim.nodes[0].bus.calls.iter().copied().filter(|(at, _)| time.contains(at)).collect()
}

/// Like `assert_eq`, but it shows only the first difference.
#[track_caller]
fn assert_same(found: &[(Duration, Call)], expected: &[(Duration, Call)], what: &str) {
    assert_eq!(found.iter().zip(expected).find(|(a, b)| a != b), None, "{what}");
    assert_eq!(found.len(), expected.len(), "{what}");
}
