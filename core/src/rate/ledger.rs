//! Every choice in a session that depended on the program, and the most that each can have leaked.

use std::fmt;
use std::time::Duration;

use super::Spent;
use crate::length::{Length, ladder};
use crate::loading::{padded_len, padded_sizes};
use crate::store::Growth;

/// A program is taken to choose among at most 65,536 libraries.
const LIBRARY_BITS: f64 = 16.0;
/// How finely the bus is taken to show the times of a preemption.
const FINEST_TIME: Duration = Duration::from_micros(1);

/// What a session leaked. It displays as a line about the wire, and one about the bus if need be.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Ledger {
    /// How the end was chosen.
    pub length: Length,
    /// How long the session lasted by its schedule: with [`Length::Ladder`], the step.
    pub lasted: Duration,
    /// Changes of rate under `--leak-bits`.
    pub rate: Spent,
    /// Loads of code that the program may have chosen.
    pub loads: Loads,
    /// Restarts of the workers.
    pub restarts: u64,
    /// Times that running kernels were [preempted](crate::device::Isolation).
    pub preemptions: u64,
    /// What the session added to its stores.
    pub store: Growth,
    /// The bus's tick, which is how finely it shows the time of a restart.
    pub tick: Duration,
    /// The time from one [moment](crate::loading::moment_interval) for loads to the next.
    pub moment: Duration,
    /// The session's GPUs. The bus shows which of them a late load is for.
    pub gpus: usize,
}

/// What the bus has seen of [loads](crate::loading), beyond the code of the program's files.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Loads {
    /// The step at which the first process's files were loaded, summed over the GPUs. It is zero if
    /// that was in the opening phase.
    pub steps: u64,
    /// Later rounds: for another process, a library that was opened late, or a new worker.
    pub rounds: u64,
    /// The libraries in those that the program's files do not include.
    pub libraries: u64,
    /// For each process that got copies of modules with variables in those, a bit for each of the
    /// program's files: whether the process has it.
    pub copy_bits: u64,
    /// Code that a process asked for, and that was not there.
    pub late: PaddedLoads,
    /// Those of them that were made in the opening phase, where any tick will do.
    pub between_moments: u64,
    /// Code that was preloaded because an earlier run had asked for it.
    pub remembered: PaddedLoads,
    /// The modules that were unloaded before any of those.
    pub unloads: u64,
}

/// Loads that each had one of the padded sizes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PaddedLoads {
    /// How many there were.
    pub count: u64,
    /// What their exact sizes would add to the padded ones.
    pub exact_bits: u64,
}

impl PaddedLoads {
    pub(crate) fn add(&mut self, bytes: usize) {
        self.count += 1;
        self.exact_bits += u64::from(padded_len(bytes).ilog2());
    }

    fn plus(self, other: Self) -> Self {
        Self { count: self.count + other.count, exact_bits: self.exact_bits + other.exact_bits }
    }
}

impl Loads {
    pub(crate) fn plus(self, other: Self) -> Self {
        Self {
            steps: self.steps + other.steps,
            rounds: self.rounds + other.rounds,
            libraries: self.libraries + other.libraries,
            copy_bits: self.copy_bits + other.copy_bits,
            late: self.late.plus(other.late),
            between_moments: self.between_moments + other.between_moments,
            remembered: self.remembered.plus(other.remembered),
            unloads: self.unloads + other.unloads,
        }
    }
}

impl Ledger {
    /// The bound for the length: log2 of the ladder's steps up to this one.
    pub fn length_bits(&self) -> f64 {
        match self.length {
            Length::Ladder | Length::LadderUpTo(_) => {
                let earlier = ladder().take_while(|&step| step < self.lasted).count();
                ((earlier + 1) as f64).log2()
            }
            Length::Fixed(_) => 0.0,
        }
    }

    /// The bound for all that the network sees.
    pub fn wire_bits(&self) -> f64 {
        self.length_bits() + self.rate.bits
    }

    /// The bound for loads, restarts and preemptions, which only the server's bus sees: for their times, their
    /// padded sizes, and which libraries were opened late.
    pub fn bus_bits(&self) -> f64 {
        let Loads { steps, rounds, libraries, copy_bits, late, remembered, unloads, .. } =
            self.loads;
        let ticks_in_moment = self.moment.div_duration_f64(self.tick).max(1.0);
        let times = |apart: Duration| self.lasted.as_nanos() / apart.as_nanos().max(1) + 1;
        let moments = times(self.moment) as f64 * self.gpus as f64;
        // One more choice than there are sizes allows for fewer loads.
        let size_bits = (padded_sizes().count() as f64 + 1.0).log2();
        (steps as f64 + 1.0).log2()
            + placing_bits(rounds, moments)
            + placing_bits(late.count, moments)
            + self.loads.between_moments as f64 * ticks_in_moment.log2()
            + placing_bits(unloads, (rounds + late.count + 1) as f64)
            + placing_bits(self.restarts, times(self.tick) as f64)
            // Each has a submission, a start and an end.
            + placing_bits(3 * self.preemptions, times(FINEST_TIME) as f64 * self.gpus as f64)
            + (late.count + remembered.count) as f64 * size_bits
            + libraries as f64 * LIBRARY_BITS
            + copy_bits as f64
    }

    /// The same, if the driver's own copies within a load show the exact size of its code.
    pub fn exact_bus_bits(&self) -> f64 {
        self.bus_bits() + self.loads.late.plus(self.loads.remembered).exact_bits as f64
    }

    /// What the bus saw, in words.
    fn bus_events(&self) -> Vec<String> {
        let Loads { steps, rounds, libraries, late, remembered, .. } = self.loads;
        let counted = [
            (remembered.count, "remembered module", "remembered modules"),
            (rounds, "later round of loads", "later rounds of loads"),
            (libraries, "late library", "late libraries"),
            (late.count, "late load", "late loads"),
            (self.restarts, "restart", "restarts"),
            (self.preemptions, "preemption", "preemptions"),
        ];
        let counted = counted.into_iter().filter(|&(count, ..)| count > 0);
        let counted =
            counted.map(|(n, one, many)| format!("{n} {}", if n == 1 { one } else { many }));
        let start = (steps > 0).then(|| "about when the program first used the GPU".into());
        start.into_iter().chain(counted).collect()
    }
}

impl fmt::Display for Ledger {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the wire leaked at most {:.1} bits: ", round_up(self.wire_bits()))?;
        match self.length {
            Length::Fixed(_) => write!(f, "the length was fixed")?,
            _ => write!(f, "{:.1} by the length", round_up(self.length_bits()))?,
        }
        let Spent { changes, allowed, bits, .. } = self.rate;
        if allowed > 0 {
            write!(f, ", {:.1} by the rate ({changes} of {allowed} changes made)", round_up(bits))?;
        }
        if let Some((last, others)) = self.bus_events().split_last() {
            let others =
                if others.is_empty() { String::new() } else { others.join(", ") + " and " };
            let bits = self.bus_bits().ceil();
            write!(f, "\nthe server's bus also saw {others}{last}: at most {bits} bits")?;
            let exact = self.exact_bus_bits().ceil();
            if exact > bits {
                write!(f, ", or {exact} if its driver shows the sizes beneath the padding")?;
            }
        }
        if self.store.bytes > 0 {
            let Growth { bytes, bits, was_cold } = self.store;
            let size = bytesize::ByteSize(bytes).display().iec();
            let how = if was_cold { "was cold, and grew" } else { "grew" };
            write!(
                f,
                "\nthe store {how} by {size}: at most {:.1} bits by its size",
                round_up(bits)
            )?;
        }
        Ok(())
    }
}

/// At most k events fall on n places in C(n + k, k) ways, since several may share one.
fn placing_bits(events: u64, places: f64) -> f64 {
    (1..=events).map(|k| (places / k as f64 + 1.0).log2()).sum()
}

/// To a tenth. A bound must not be rounded down.
fn round_up(bits: f64) -> f64 {
    (bits * 10.0).ceil() / 10.0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_length_alone() {
        let ledger = Ledger { lasted: Duration::from_millis(1952), ..Ledger::default() };
        assert_eq!(ledger.to_string(), "the wire leaked at most 2.0 bits: 2.0 by the length");
        let fixed = Ledger { length: Length::Fixed(ledger.lasted), ..ledger };
        assert_eq!(fixed.to_string(), "the wire leaked at most 0.0 bits: the length was fixed");
    }

    #[test]
    fn a_preemption_costs_three_times_to_the_microsecond() {
        let second = Duration::from_secs(1);
        let quiet = Ledger { lasted: second, tick: second, gpus: 1, ..Ledger::default() };
        // There are about 10^18 / 6 ways to place three times in a second.
        let told = Ledger { preemptions: 1, moment: second, ..quiet }.to_string();
        assert!(told.ends_with("bus also saw 1 preemption: at most 58 bits"), "{told}");
    }

    #[test]
    fn every_entry() {
        let ledger = Ledger {
            length: Length::Ladder,
            lasted: Duration::from_millis(1250),
            rate: Spent { changes: 2, allowed: 3, bits: 10.84, ..Spent::default() },
            loads: Loads {
                steps: 3,
                rounds: 1,
                libraries: 2,
                copy_bits: 3,
                late: PaddedLoads { count: 2, exact_bits: 32 },
                between_moments: 1,
                remembered: PaddedLoads { count: 1, exact_bits: 18 },
                unloads: 1,
            },
            restarts: 1,
            preemptions: 0,
            tick: Duration::from_millis(125),
            moment: Duration::from_millis(250),
            gpus: 1,
            store: Growth::of(5 << 20, 200, true),
        };
        // Four steps. Six moments: 7 ways for up to one round, and 28 for up to two loads. 2 for
        // the tick of one, 5 for the unload, 12 for the restart, and 8 for each of three sizes.
        let ways = 4.0 * 7.0 * 28.0 * 2.0 * 5.0 * 12.0 * 512.0_f64;
        assert!((ledger.bus_bits() - ways.log2() - 35.0).abs() < 1e-9);
        assert_eq!(
            ledger.to_string(),
            "the wire leaked at most 11.9 bits: 1.0 by the length, 10.9 by the rate (2 of 3 changes made)\n\
             the server's bus also saw about when the program first used the GPU, 1 remembered module, \
             1 later round of loads, 2 late libraries, 2 late loads and 1 restart: at most 61 bits, \
             or 111 if its driver shows the sizes beneath the padding\n\
             the store was cold, and grew by 5.0 MiB: at most 4.0 bits by its size"
        );
    }
}
