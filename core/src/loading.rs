//! The public times at which code may load, and the public sizes that it may have, in a mode that
//! pads the bus.
//!
//! The code in a program's files is *preloaded*, all of it and before any use, in *rounds*. Any
//! other load is the program's choice. That is a *late* load, which is padded, and waits for a *moment*
//! once the opening phase is over. The [ledger](crate::rate::Ledger) counts both.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::limits::MODULE_BYTES;
use crate::schedule::Schedule;

/// A program that compiles its kernels one by one waits about this long for each.
const MOMENT: Duration = Duration::from_millis(20);
const SHORTEST_STEP: Duration = Duration::from_millis(250);
const LONGEST_STEP: Duration = Duration::from_secs(2);
/// Most kernels that are compiled at run time fit this.
const LEAST_PADDED: usize = 64 << 10;

/// When a round of preloads starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RoundStart {
    /// At once. The opening phase has been held for it, and may end with it.
    Opening,
    /// At the next [step](step_after). That is for the first process's files.
    Step,
    /// At the next moment.
    Moment,
}

/// What became of one preload.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Preloaded {
    /// It keeps nothing between launches, so any number of processes can use it.
    Stateless,
    /// It serves one process, once.
    Stateful,
    /// The GPU has too little memory left.
    NoRoom,
    /// The driver refused it, or the GPU never emptied.
    Refused,
}

/// The time from one moment to the next: a whole number of ticks.
pub fn moment_interval(schedule: &Schedule) -> Duration {
    let tick = schedule.commands.interval;
    tick * MOMENT.as_nanos().div_ceil(tick.as_nanos()) as u32
}

/// The first of the *steps*: the last tick of the opening phase.
pub fn first_step(schedule: &Schedule) -> Duration {
    schedule.opening.saturating_sub(schedule.commands.interval)
}

/// Each is a quarter later than the last, within limits. They are far fewer than the moments, so
/// they say less of when a program first turned to the GPU.
pub fn step_after(step: Duration) -> Duration {
    step + (step / 4).clamp(SHORTEST_STEP, LONGEST_STEP)
}

/// The sizes that padded code may have.
pub fn padded_sizes() -> impl Iterator<Item = usize> {
    std::iter::successors(Some(LEAST_PADDED), |size| Some(size * 4))
        .take_while(|&size| size <= MODULE_BYTES)
}

/// The least of those that holds so many bytes.
pub fn padded_len(len: usize) -> usize {
    padded_sizes().find(|&size| size >= len).unwrap_or(len)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_module_has_a_padded_size() {
        assert_eq!(padded_sizes().last(), Some(MODULE_BYTES));
        assert_eq!([1, 65_536, 65_537].map(padded_len), [65_536, 65_536, 262_144]);
    }
}
