//! Runs trials in a warm session, in windows of one length that the secret does not move.

use std::time::Duration;

use evenbeat_core::params::SessionParams;
use rand::seq::SliceRandom;

use crate::trace::{Batch, Observation, Observer, Trial};
use crate::{Error, SeededRng};

/// The places in a command interval at which an observer's windows may begin.
const PHASES: u64 = 32;
const RECENT_ROUNDS: usize = 16;

/// A session with a program in it and both observers on it, under real or virtual time.
pub trait Testbed {
    /// The time on the observers' clock.
    fn now(&self) -> Duration;

    /// Leaves the session idle until a time.
    fn idle_until(&mut self, time: Duration) -> Result<(), Error>;

    /// Runs the program to its end. While it is only warming up, there is no window.
    fn run(
        &mut self,
        input: usize,
        window: Option<Duration>,
        rng: &mut SeededRng,
    ) -> Result<(), Error>;

    /// Ends the session, and returns all that was seen of it.
    fn finish(self: Box<Self>) -> Result<Vec<Observation>, Error>;
}

/// What to record in one session.
pub struct Plan<'a> {
    /// The session's parameters.
    pub params: &'a SessionParams,
    /// The number of inputs.
    pub inputs: usize,
    /// The length of a trial, from [`fit_window`].
    pub window: Duration,
    /// The number of rounds.
    pub rounds: usize,
}

/// Runs each input once, unwatched, and returns how long each took.
pub fn time_inputs(
    testbed: &mut dyn Testbed,
    inputs: usize,
    rng: &mut SeededRng,
) -> Result<Vec<Duration>, Error> {
    let time = |input| {
        let start = testbed.now();
        testbed.run(input, None, rng).map(|()| testbed.now() - start)
    };
    (0..inputs).map(time).collect()
}

/// Rounds a length up to whole periods of every flow and of the moves of pages, so that all windows
/// hold the same ticks.
pub fn fit_window(params: &SessionParams, length: Duration) -> Duration {
    let whole = params.cycle().map(|cycle| cycle.max(params.move_interval()));
    let cycle = whole.unwrap_or(params.schedule.commands.interval).as_nanos();
    Duration::from_nanos((length.as_nanos().div_ceil(cycle).max(1) * cycle) as u64)
}

/// Records a session's trials, and ends it. `go_on` is called after each round. The rounds before
/// a failure are returned with it.
pub fn record(
    mut testbed: Box<dyn Testbed + '_>,
    plan: &Plan,
    rng: &mut SeededRng,
    mut go_on: impl FnMut() -> bool,
) -> (Batch, Result<(), Error>) {
    let mut order: Vec<_> = (0..plan.inputs).collect();
    let mut rounds = Vec::new();
    let mut run_rounds = || {
        let mut start = testbed.now() + plan.window;
        let mut needs = Vec::new();
        while rounds.len() < plan.rounds {
            order.shuffle(rng);
            let mut round = vec![(0, false); plan.inputs];
            let spacing = spacing(&needs);
            let mut need = 1;
            for &input in &order {
                testbed.idle_until(start)?;
                testbed.run(input, Some(plan.window), rng)?;
                let windows =
                    ((testbed.now() - start).as_nanos() / plan.window.as_nanos()) as u32 + 1;
                round[input] = (start.as_nanos() as u64, windows > 1);
                (start, need) = (start + plan.window * windows.max(spacing), need.max(windows));
            }
            needs.push(need);
            rounds.push(round);
            if !go_on() {
                break;
            }
        }
        testbed.idle_until(start)
    };
    let outcome = run_rounds();
    let mut batch = Batch { mode: plan.params.mode, rounds: Vec::new() };
    if outcome.is_err() {
        // Its last window may not have closed.
        rounds.pop();
    }
    let seen = testbed.finish().map(|seen| batch.rounds = cut(seen, &rounds, plan));
    (batch, outcome.and(seen))
}

/// The windows from one start to the next, given how many each round so far has needed.
///
/// A run that outlasts its window puts the next off, so that the times of a round would depend on
/// its order, and drift could pass for a leak. So once that has happened twice of late, every run
/// gets as long.
fn spacing(needs: &[u32]) -> u32 {
    let mut recent = needs[needs.len().saturating_sub(RECENT_ROUNDS)..].to_vec();
    recent.sort();
    recent.into_iter().rev().nth(1).unwrap_or(1)
}

/// Deals observations out to windows, each given by its start and whether its run outlasted it.
fn cut(mut seen: Vec<Observation>, rounds: &[Vec<(u64, bool)>], plan: &Plan) -> Vec<Vec<Trial>> {
    seen.sort_by_key(|observation| observation.time);
    let window = plan.window.as_nanos() as u64;
    let interval = plan.params.schedule.commands.interval.as_nanos() as u64;
    let starts = || rounds.iter().flatten().map(|&(start, _)| start);
    let leads = Observer::ALL.map(|observer| match observer.is_blinded_by(plan.params.mode) {
        true => quiet_lead(&seen, observer, starts(), interval),
        false => 0,
    });
    let trial = |&(start, overran): &(u64, bool)| {
        let views = Observer::ALL.into_iter().zip(leads).flat_map(|(observer, lead)| {
            let from = start.saturating_sub(lead);
            let view = between(&seen, observer, from, from + window);
            view.map(move |observation| Observation {
                time: observation.time - from,
                ..*observation
            })
        });
        Trial { overran, observations: views.collect() }
    };
    rounds.iter().map(|round| round.iter().map(trial).collect()).collect()
}

/// How far ahead of the program an observer's windows should open. An edge that cut through a tick
/// would turn its jitter into noise in every count. The choice does not look at the inputs.
fn quiet_lead(
    seen: &[Observation],
    observer: Observer,
    starts: impl Iterator<Item = u64>,
    interval: u64,
) -> u64 {
    let step = interval / PHASES;
    // Counted backward, from half an interval after the start.
    let mut counts = [0.0; 2 * PHASES as usize];
    for last in starts.map(|start| start + step * (PHASES / 2)) {
        let first = (last + 1).saturating_sub(2 * PHASES * step);
        for observation in between(seen, observer, first, last) {
            counts[((last - observation.time) / step) as usize] += 1.0;
        }
    }
    let crowding = |phase: u64| -> f64 {
        let edge = (phase + PHASES / 2) as f64 - 0.5;
        counts.iter().zip(0..).map(|(count, bin)| count / (f64::from(bin) - edge).powi(4)).sum()
    };
    (0..PHASES).min_by(|&a, &b| crowding(a).total_cmp(&crowding(b))).unwrap_or(0) * step
}

fn between(
    seen: &[Observation],
    observer: Observer,
    from: u64,
    to: u64,
) -> impl Iterator<Item = &Observation> {
    let [from, to] =
        [from, to].map(|time| seen.partition_point(|observation| observation.time < time));
    seen[from..to].iter().filter(move |observation| observation.channel.observer() == observer)
}
