//! A made-up session, whose noise drifts, remembers and stalls, and whose leak is known.

use std::time::Duration;

use evenbeat_audit::store::{Clock, Setup};
use evenbeat_audit::trace::{Batch, Channel, Observation};
use evenbeat_audit::trials::{Plan, Testbed, record};
use evenbeat_audit::{Error, SeededRng};
use evenbeat_core::device::Direction;
use evenbeat_core::params::{Mode, SessionParams};
use rand::{Rng, SeedableRng};

pub const TICK: Duration = Duration::from_millis(4);
pub const WINDOW: Duration = Duration::from_millis(12);

/// What the last input does.
#[derive(Clone, Copy, Default)]
pub struct Habits {
    /// Nanoseconds by which it delays each record.
    pub delay: f64,
    /// Bytes that it adds to each record.
    pub growth: u32,
    /// How long it runs.
    pub takes: Duration,
    /// It fails from this time on.
    pub fails_at: Option<Duration>,
}

pub struct Synthetic {
    habits: Habits,
    last_input: usize,
    is_last: bool,
    now: Duration,
    ticks: u32,
    memory: f64,
    noise: SeededRng,
    seen: Vec<Observation>,
}

pub fn session(seed: u64, inputs: usize, rounds: usize, habits: Habits) -> (Batch, bool) {
    let (now, ticks, memory, is_last, seen) = Default::default();
    let last_input = inputs - 1;
    let noise = SeededRng::seed_from_u64(!seed);
    let testbed = Synthetic { habits, last_input, is_last, now, ticks, memory, noise, seen };
    let plan = Plan { params: &SessionParams::default(), inputs, window: WINDOW, rounds };
    let (batch, outcome) =
        record(Box::new(testbed), &plan, &mut SeededRng::seed_from_u64(seed), || true);
    (batch, outcome.is_ok())
}

pub fn batch(mode: Mode, seed: u64, habits: Habits) -> Batch {
    Batch { mode, ..session(seed, 2, 40, habits).0 }
}

pub fn setup() -> Setup {
    Setup {
        program: "./program {}".into(),
        inputs: vec!["a".into(), "b".into()],
        files: 7,
        gpu: "a GPU".into(),
        clock: Clock::Real,
        cores: "shared".into(),
        schedule: "wan".into(),
        window: WINDOW,
        evenbeat: "0.1.0".into(),
    }
}

impl Testbed for Synthetic {
    fn now(&self) -> Duration {
        self.now
    }

    fn idle_until(&mut self, time: Duration) -> Result<(), Error> {
        while TICK * self.ticks < time {
            let due = (TICK * self.ticks).as_nanos() as f64;
            self.ticks += 1;
            self.memory = 0.9 * self.memory + self.noise.random_range(-4e3..4e3);
            let stall = if self.noise.random_ratio(1, 50) { 1e6 } else { 0.0 };
            let habits = if self.is_last { self.habits } else { Habits::default() };
            let late = 5e4 + due * 1e-4 + self.memory + stall + habits.delay;
            let time = (due + late) as u64;
            let bytes = 1000 + habits.growth;
            for channel in [Channel::Wire(0, Direction::Up), Channel::Submit] {
                self.seen.push(Observation { time, channel, bytes, took: 0 });
            }
        }
        self.now = time;
        Ok(())
    }

    fn run(&mut self, input: usize, _: Option<Duration>, _: &mut SeededRng) -> Result<(), Error> {
        if self.habits.fails_at.is_some_and(|time| self.now >= time) {
            return Err("it failed".into());
        }
        self.is_last = input == self.last_input;
        self.idle_until(self.now + self.habits.takes * self.is_last.into())
    }

    fn finish(self: Box<Self>) -> Result<Vec<Observation>, Error> {
        Ok(self.seen)
    }
}
