//! Every choice in a session that depended on the program, and the most that each can have leaked.

use std::fmt;
use std::time::Duration;

use super::Spent;
use crate::length::{Length, ladder};

/// What a session leaked. It displays as a line about the wire, and one about the bus if need be.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Ledger {
    /// How the end was chosen.
    pub length: Length,
    /// How long the session lasted by its schedule: with [`Length::Ladder`], the step.
    pub lasted: Duration,
    /// Changes of rate under `--leak-bits`.
    pub rate: Spent,
    /// Loads of code at a time that the program chose.
    pub late_loads: u64,
    /// Restarts of the workers.
    pub restarts: u64,
    /// The bus's tick, which is how finely it shows the time of a load or a restart.
    pub tick: Duration,
}

impl Ledger {
    /// The bound for the length: log2 of the ladder's steps up to this one.
    pub fn length_bits(&self) -> f64 {
        match self.length {
            Length::Ladder => {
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

    /// The bound for the times of late loads and restarts, which only the server's bus sees. It does
    /// not cover which code was loaded.
    pub fn bus_bits(&self) -> f64 {
        let ticks = (self.lasted.as_nanos() / self.tick.as_nanos().max(1)) as f64 + 1.0;
        // At most k events fall on n ticks in C(n + k, k) ways, since several may share a tick.
        let bits = |events| (1..=events).map(|k| (ticks / k as f64 + 1.0).log2()).sum::<f64>();
        bits(self.late_loads) + bits(self.restarts)
    }
}

impl fmt::Display for Ledger {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the wire leaked at most {:.1} bits: ", round_up(self.wire_bits()))?;
        match self.length {
            Length::Ladder => write!(f, "{:.1} by the length", round_up(self.length_bits()))?,
            Length::Fixed(_) => write!(f, "the length was fixed")?,
        }
        let Spent { changes, allowed, bits, .. } = self.rate;
        if allowed > 0 {
            write!(f, ", {:.1} by the rate ({changes} of {allowed} changes made)", round_up(bits))?;
        }
        let events = [(self.late_loads, "late load"), (self.restarts, "restart")];
        let events: Vec<String> = events
            .into_iter()
            .filter(|&(count, _)| count > 0)
            .map(|(count, name)| format!("{count} {name}{}", if count == 1 { "" } else { "s" }))
            .collect();
        if !events.is_empty() {
            let events = events.join(" and ");
            let bits = self.bus_bits().ceil();
            write!(f, "\nthe server's bus also saw {events}: at most {bits} bits by their times")?;
        }
        Ok(())
    }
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
    fn every_entry() {
        let ledger = Ledger {
            length: Length::Ladder,
            lasted: Duration::from_millis(1250),
            rate: Spent { changes: 2, allowed: 3, bits: 10.84, ..Spent::default() },
            late_loads: 2,
            restarts: 1,
            tick: Duration::from_millis(250),
        };
        // Six ticks: 28 ways for up to two loads, and 7 for up to one restart.
        assert!((ledger.bus_bits() - 196_f64.log2()).abs() < 1e-9);
        assert_eq!(
            ledger.to_string(),
            "the wire leaked at most 11.9 bits: 1.0 by the length, 10.9 by the rate (2 of 3 changes made)\n\
             the server's bus also saw 2 late loads and 1 restart: at most 8 bits by their times"
        );
    }
}
