//! Fits a schedule to a link.

use std::time::Duration;

use evenbeat_core::device::Direction;
use evenbeat_core::record::OVERHEAD_BYTES;
use evenbeat_core::schedule::Schedule;

/// The most of a link that a schedule should take. It needs the rest to catch up after a stall.
const FITS: f64 = 0.85;
/// What a proposal takes, so that it still fits when the link is measured again.
const PROPOSED: f64 = 0.7;
/// In bytes a second. Above a gigabit, CPUs set the limit and traffic costs a terabyte an hour, so
/// that choice is left to the user.
const MOST: f64 = 125e6;
/// Below this, a module of 100 kB would take ten seconds to send.
const LEAST: f64 = 64e3;
/// The part of a proposal that carries commands, up to the rate of `wan`'s.
const COMMANDS: (f64, f64) = (0.16, 2.064e6);

/// What a link was found to carry.
#[derive(Clone, Copy, Debug)]
pub(super) struct Capacity {
    /// Bytes a second, up and down.
    pub(super) rates: [f64; 2],
    pub(super) round_trip: Duration,
}

impl Capacity {
    pub(super) fn worst(self, other: Self) -> Self {
        let rates = [0, 1].map(|way| self.rates[way].min(other.rates[way]));
        Self { rates, round_trip: self.round_trip.max(other.round_trip) }
    }

    pub(super) fn shared_by(self, gpus: usize) -> Self {
        Self { rates: self.rates.map(|rate| rate / gpus as f64), ..self }
    }

    pub(super) fn carries(&self, schedule: &Schedule) -> bool {
        let mut ways = [Direction::Up, Direction::Down].into_iter().zip(self.rates);
        ways.all(|(direction, rate)| schedule.rates().of(direction).0 as f64 / 8.0 <= rate * FITS)
    }

    /// Whether every lane's window lasts until its credit comes back.
    pub(super) fn is_covered_by(&self, schedule: &Schedule) -> bool {
        let lanes = [schedule.commands, schedule.up, schedule.down];
        lanes.iter().all(|lane| lane.interval * lane.window >= self.round_trip)
    }

    /// With the text of its file.
    pub(super) fn propose(&self) -> Option<(Schedule, String)> {
        let [up, down] = self.rates.map(|rate| (rate * PROPOSED).min(MOST));
        if up.min(down) < LEAST {
            return None;
        }
        let commands = (up.min(down) * COMMANDS.0).min(COMMANDS.1);
        let text = format!(
            "version = 1\n\n[commands]\n{}launches = 32\n\n[up]\n{}\n[down]\n{}",
            self.lane(commands, Duration::from_millis(4)),
            self.lane(up - commands, Duration::from_millis(2)),
            self.lane(down - commands, Duration::from_millis(2)),
        );
        Some((Schedule::from_toml(&text).ok()?, text))
    }

    /// The keys of a lane within a rate, with the smallest record that keeps ticks `apart`.
    fn lane(&self, rate: f64, apart: Duration) -> String {
        let micros =
            |kib: usize| (((kib << 10) + OVERHEAD_BYTES) as f64 * 1e6 / rate).ceil() as u128;
        let kib = (0..10).map(|power| 1 << power).find(|&kib| micros(kib) >= apart.as_micros());
        let kib = kib.unwrap_or(1 << 10);
        let interval = micros(kib).next_multiple_of(10);
        // Credit also waits for ticks and for the GPU.
        let covered = self.round_trip * 2 + Duration::from_millis(200);
        let window = covered.as_micros().div_ceil(interval).clamp(4, 4096);
        format!("interval = \"{interval}us\"\nrecord = \"{kib} KiB\"\nwindow = {window}\n")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_proposal_fits_its_link_and_uses_most_of_it() {
        let rates = || (0..45).map(|step| 1e5 * 1.3_f64.powi(step));
        for rates in rates().flat_map(|up| rates().map(move |down| [up, down])) {
            for round_trip in [0, 30, 900].map(Duration::from_millis) {
                let link = Capacity { rates, round_trip };
                let (schedule, text) = link.propose().unwrap_or_else(|| panic!("{link:?}"));
                assert!(
                    link.carries(&schedule) && link.is_covered_by(&schedule),
                    "{link:?} {text}"
                );
                let used = schedule.bytes_per_second(Direction::Up);
                assert!(used > (rates[0] * PROPOSED).min(MOST) * 0.98, "{link:?} {text}");
            }
        }
    }

    #[test]
    fn a_slow_link_carries_no_preset_and_a_dead_one_gets_no_proposal() {
        let link = |up| Capacity { rates: [up, 1e9], round_trip: Duration::from_millis(300) };
        let wan = Schedule::default();
        assert!(link(20e6).carries(&wan) && !link(14e6).carries(&wan));
        assert!(!link(20e6).shared_by(2).carries(&wan) && !link(20e6).is_covered_by(&wan));
        assert!(link(0.0).propose().is_none());
    }
}
