//! Writes a rate as a schedule file, for those who want to set every number.

use std::time::Duration;

use evenbeat_core::rate::{Rate, Rates};
use evenbeat_core::schedule::{Schedule, Tempo};

/// What the format adds to each record, in working out a rate.
const ALLOWANCE: u64 = 64;
const LEAST_RECORD: u64 = 1 << 10;
/// Ticks are this far apart, unless that would take too small a record or one larger than this.
const INTERVAL: Duration = Duration::from_millis(1);
const LARGE_RECORD: u64 = 4 << 20;
const LONGEST_INTERVAL: Duration = Duration::from_secs(1);
/// Commands get this part of the slower direction, up to this rate.
const COMMANDS: (u64, Rate) = (6, Rate::megabits(128));
/// A window covers this time, as far as these bytes allow.
const WINDOW: (Duration, u64) = (Duration::from_secs(1), 64 << 20);

/// A file whose lanes add up to these rates, which are for one GPU.
pub(super) fn text(rates: Rates) -> String {
    let share = Rate(rates.up.min(rates.down).0 / COMMANDS.0).min(COMMANDS.1);
    let (commands, taken) = lane(share);
    let [up, down] = [rates.up, rates.down].map(|it| lane(Rate(it.0.saturating_sub(taken.0))).0);
    let Schedule { connections, launches, .. } = Schedule::derive(rates, Tempo::Slow);
    format!(
        "version = 1\nconnections = {connections}\n\n[commands]\n{commands}launches = {launches}\n\n\
         [up]\n{up}\n[down]\n{down}"
    )
}

/// The keys of the fastest lane within a rate, or else of the slowest of all, and its own rate.
fn lane(rate: Rate) -> (String, Rate) {
    let record = |interval| rate.bytes_in(interval).saturating_sub(ALLOWANCE) / 16 * 16;
    let mut interval = INTERVAL;
    while record(interval) > LARGE_RECORD {
        interval /= 2;
    }
    while record(interval) < LEAST_RECORD && interval < LONGEST_INTERVAL {
        interval = LONGEST_INTERVAL.min(interval * 2);
    }
    let record = record(interval).max(LEAST_RECORD);
    let window = (WINDOW.0.div_duration_f64(interval) as u64).min(WINDOW.1 / record).max(4);
    let keys = format!("interval = \"{interval:?}\"\nrecord = {record}\nwindow = {window}\n");
    (keys.replace('µ', "u"), Rate::of(record + ALLOWANCE, interval))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn its_lanes_add_up_to_the_rates() {
        let rates = || std::iter::successors(Some(Rate::LEAST), |it| Some(Rate(it.0 * 17 / 10)));
        let rates = || rates().take_while(|&rate| rate < Rate::MOST).chain([Rate::MOST]);
        for rates in rates().flat_map(|up| rates().map(move |down| Rates { up, down })) {
            let text = text(rates);
            let sum =
                Schedule::from_toml(&text).unwrap_or_else(|why| panic!("{why}: {text}")).rates();
            for (sum, rate) in [(sum.up, rates.up), (sum.down, rates.down)] {
                assert!((rate.0 / 50 * 49..=rate.0).contains(&sum.0), "{rates:?}: {text}");
            }
        }
    }

    #[test]
    fn the_least_rate_among_many_gpus_still_gives_a_valid_file() {
        assert!(Schedule::from_toml(&text(Rates::both(Rate(Rate::LEAST.0 / 64)))).is_ok());
    }
}
