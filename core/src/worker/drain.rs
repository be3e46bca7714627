//! Decides what to hold back so that the GPU empties for a load.
//!
//! A driver loads code only once every running kernel has ended. If nothing were held, a busy
//! process would put that off for good. If everything were, a kernel that polls would never get the
//! copy or the later kernel that it waits for. So copies go on while any kernel runs, and new
//! kernels are held only for as long as the running ones keep ending.

use std::time::Duration;

use crate::limits::{LOAD_WAIT, QUEUES};
use crate::message::Command;
use crate::program::GpuOp;

/// How long new kernels are first held while none ends.
const FIRST_HOLD: Duration = Duration::from_millis(100);

/// A number of launches for each queue.
pub(super) type Launches = [u64; QUEUES];

/// What a batch leaves out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Hold {
    #[default]
    Nothing,
    /// The program's kernels.
    Kernels,
    Everything,
}

impl Hold {
    pub(super) fn allows(self, command: &Command) -> bool {
        match command {
            Command::Gpu(GpuOp::Launch(_) | GpuOp::Replay { .. }) => self == Self::Nothing,
            _ => self != Self::Everything,
        }
    }
}

/// The attempt to empty the GPU for the loads that wait.
pub(super) struct Drain {
    /// The kernels that it waits for: in each queue, the launch of the latest.
    awaited: Launches,
    /// How far those had come at the time `progressed_at`.
    progress: u64,
    progressed_at: Duration,
    /// How long new kernels are held while none of the awaited ones ends.
    hold_time: Duration,
    /// When it stopped holding kernels, since the awaited ones may need them.
    released_at: Option<Duration>,
}

impl Drain {
    pub(super) fn new(now: Duration, tick: Duration, kernels: Launches) -> Self {
        let hold_time = FIRST_HOLD.max(4 * tick);
        Self { awaited: kernels, progress: 0, progressed_at: now, hold_time, released_at: None }
    }

    /// What the next batch must leave out, or `None` once the loads have waited too long. `kernels`
    /// has the launch of each queue's latest kernel, and `finished` its latest launch that is over.
    pub(super) fn poll(
        &mut self,
        now: Duration,
        kernels: Launches,
        finished: Launches,
    ) -> Option<Hold> {
        let are_over = |awaited: &Launches| awaited.iter().zip(&finished).all(|(a, b)| a <= b);
        if let Some(released_at) = self.released_at.take_if(|_| are_over(&self.awaited)) {
            // The awaited kernels may not have needed the others, but only been slow. So the next
            // hold is longer, by twice the time that they went on for.
            self.hold_time = (4 * self.hold_time).min(self.hold_time + 2 * (now - released_at));
            self.awaited = kernels;
            self.progressed_at = now;
        }
        if are_over(&kernels) {
            return Some(Hold::Everything);
        }
        let progress = self.awaited.iter().zip(finished).map(|(&a, b)| a.min(b)).sum();
        if std::mem::replace(&mut self.progress, progress) != progress {
            self.progressed_at = now;
        }
        let stalled = now.saturating_sub(self.progressed_at);
        if stalled >= self.hold_time {
            self.released_at.get_or_insert(now);
        }
        let hold = if self.released_at.is_some() { Hold::Nothing } else { Hold::Kernels };
        (stalled < LOAD_WAIT).then_some(hold)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TICK: Duration = Duration::from_millis(10);

    /// Two queues each start a kernel of a length whenever they may, half that length apart. Gives
    /// the time until both are empty.
    fn time_to_drain(length: Duration) -> Option<Duration> {
        let mut kernels = Launches::default();
        let mut finished = Launches::default();
        let mut ends = [length / 2, length];
        kernels[..2].fill(1);
        let mut drain = Drain::new(Duration::ZERO, TICK, kernels);
        (0..).map(|ticks| TICK * ticks).find_map(|now| {
            (0..2).filter(|&queue| ends[queue] <= now).for_each(|it| finished[it] = kernels[it]);
            match drain.poll(now, kernels, finished) {
                None => return Some(None),
                Some(Hold::Everything) => return Some(Some(now)),
                Some(Hold::Kernels) => return None,
                Some(Hold::Nothing) => {}
            }
            for queue in
                (0..2).filter(|&queue| finished[queue] == kernels[queue]).collect::<Vec<_>>()
            {
                kernels[queue] += 1;
                ends[queue] = now + length;
            }
            None
        })?
    }

    #[test]
    fn kernels_that_always_overlap_do_not_starve_a_load() {
        for length in [20, 300, 5000, 100_000].map(Duration::from_millis) {
            assert!(time_to_drain(length).unwrap() < 12 * length, "{length:?}");
        }
    }

    #[test]
    fn a_load_behind_a_kernel_that_never_ends_is_given_up() {
        assert_eq!(time_to_drain(4 * LOAD_WAIT), None);
    }
}
