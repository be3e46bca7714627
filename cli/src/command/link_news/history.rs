//! Follows the rates of one link, and decides when a change is worth a line.

use std::time::Duration;

use evenbeat_core::rate::{LOW_RATE, Rate, Rates};
use evenbeat_runtime::LinkStatus;

use crate::command::speed::{DIRECTIONS, both_ways, is_below, shortfall};

/// A change is news once it has lasted this long. A probe of a higher rate is over sooner, and a link
/// that has fallen silent is cut sooner.
const SETTLED: Duration = Duration::from_secs(4);

/// What a link has carried, on average.
#[derive(Clone, Copy, Debug)]
pub struct Carried {
    pub rates: Rates,
    /// The part of the time for which `--leak-bits` held it low.
    pub low_share: f64,
    /// The shortest that was seen, since a stall of either machine lengthens some.
    pub round_trip: Duration,
}

pub(super) struct History {
    latest: LinkStatus,
    at: Duration,
    /// Whether it had sent anything since the status before. A cut link keeps its last status.
    is_sending: bool,
    /// What the user takes the link to carry, and since when that has been far from true.
    told: Rates,
    stale_since: Option<Duration>,
    /// Up and down.
    bytes: [u64; 2],
    low_time: Duration,
    round_trip: Option<Duration>,
}

/// What a link sends: what the network allows, unless `--leak-bits` holds it lower.
pub(super) fn sending(status: &LinkStatus) -> Rates {
    if status.is_low { status.rates.least(Rates::both(LOW_RATE)) } else { status.rates }
}

impl History {
    /// The user has been told of the first status.
    pub(super) fn new(first: LinkStatus) -> Self {
        Self {
            latest: first,
            at: Duration::ZERO,
            is_sending: true,
            told: first.rates,
            stale_since: None,
            bytes: [0; 2],
            low_time: Duration::ZERO,
            round_trip: None,
        }
    }

    /// Says whether a rate has changed.
    pub(super) fn note(&mut self, now: Duration, status: LinkStatus) -> bool {
        let passed = now.saturating_sub(std::mem::replace(&mut self.at, now));
        let before = std::mem::replace(&mut self.latest, status);
        for (bytes, (way, _)) in self.bytes.iter_mut().zip(DIRECTIONS) {
            *bytes += sending(&before).of(way).bytes_in(passed);
        }
        self.low_time += passed * u32::from(before.is_low);
        self.round_trip = self.round_trip.into_iter().chain(status.round_trip).min();
        self.is_sending = status.sent_bytes > before.sent_bytes;
        let is_stale = DIRECTIONS.iter().any(|&(way, _)| {
            is_far(self.told.of(way), status.rates.of(way), status.ceiling.of(way))
        });
        self.stale_since = is_stale.then(|| self.stale_since.unwrap_or(now));
        sending(&status) != sending(&before)
    }

    /// Words that follow the link's name.
    pub(super) fn take_news(&mut self, now: Duration) -> Option<String> {
        self.stale_since.take_if(|&mut since| self.is_sending && now >= since + SETTLED)?;
        let LinkStatus { rates, ceiling, .. } = self.latest;
        self.told = rates;
        Some(match shortfall(rates, ceiling) {
            Some(short) => format!("carries {short}; the job goes on at that"),
            None => format!("has recovered, and carries {}", both_ways(ceiling)),
        })
    }

    pub(super) fn carried(&self) -> Carried {
        let [up, down] = self.bytes.map(|bytes| Rate::of(bytes, self.at));
        Carried {
            rates: Rates { up, down },
            low_share: self.low_time.as_secs_f64() / self.at.as_secs_f64().max(1e-9),
            round_trip: self.round_trip.unwrap_or_default(),
        }
    }
}

/// A link is slow two rungs below its ceiling, and has recovered only at the ceiling. While it is slow,
/// it takes a halving or a doubling to be mentioned again.
fn is_far(told: Rate, rate: Rate, ceiling: Rate) -> bool {
    match is_below(told, ceiling) {
        false => rate.0 <= ceiling.0 / 4 * 3,
        true => !is_below(rate, ceiling) || rate.0 <= told.0 / 2 || rate.0 >= told.0 * 2,
    }
}

#[cfg(test)]
mod tests {
    use evenbeat_core::wire::Transport;

    use super::*;

    const FULL: Rates = Rates::both(Rate::megabits(100));

    fn status(up: u64, sent_bytes: u64) -> LinkStatus {
        LinkStatus {
            transport: Transport::Datagrams,
            ceiling: FULL,
            rates: Rates { up: Rate::megabits(up), ..FULL },
            is_low: false,
            round_trip: None,
            sent_bytes,
            lost: 0,
            damaged: 0,
        }
    }

    /// The news of a link that has each rate up for so many seconds, with the second of each.
    fn news(stretches: &[(u64, usize)]) -> Vec<String> {
        let mut history = History::new(status(stretches[0].0, 0));
        let rates = stretches.iter().flat_map(|&(up, seconds)| std::iter::repeat_n(up, seconds));
        let watch = |(second, up)| {
            let now = Duration::from_secs(second);
            history.note(now, status(up, second));
            Some(format!("{second}: {}", history.take_news(now)?))
        };
        (0..).zip(rates).filter_map(watch).collect()
    }

    #[test]
    fn a_fall_a_further_fall_and_a_recovery_are_each_told_once() {
        assert_eq!(
            news(&[(100, 10), (50, 20), (10, 20), (100, 20)]),
            [
                "14: carries only 50 Mb/s up of 100 Mb/s; the job goes on at that",
                "34: carries only 10 Mb/s up of 100 Mb/s; the job goes on at that",
                "54: has recovered, and carries 100 Mb/s up and 100 Mb/s down",
            ]
        );
    }

    #[test]
    fn dips_probes_and_single_rungs_are_not_news() {
        for wavering in
            [[(100, 9), (10, 4)], [(100, 9), (84, 9)], [(84, 9), (100, 4)], [(15, 9), (21, 9)]]
        {
            assert_eq!(news(&wavering.repeat(5)), [""; 0], "{wavering:?}");
        }
    }

    #[test]
    fn a_cut_link_is_not_said_to_carry_its_last_rate() {
        let mut history = History::new(status(100, 0));
        for now in (1..30).map(Duration::from_secs) {
            history.note(now, status(12, 1));
            assert_eq!(history.take_news(now), None);
        }
    }

    #[test]
    fn the_average_counts_each_rate_for_its_time() {
        let mut history = History::new(status(100, 0));
        let timed = |millis| Some(Duration::from_millis(millis));
        let low = LinkStatus { is_low: true, round_trip: timed(20), ..status(100, 0) };
        let slow = LinkStatus { round_trip: timed(90), ..status(10, 0) };
        let changes = [(1, low), (2, low), (3, slow), (4, slow)]
            .map(|(second, status)| history.note(Duration::from_secs(second), status));
        assert_eq!(changes, [true, false, true, false]);
        let Carried { rates, low_share, round_trip } = history.carried();
        assert_eq!(rates, Rates { up: Rate::megabits(28), down: Rate(50_500_000) });
        assert_eq!((low_share, Some(round_trip)), (0.5, timed(20)));
    }
}
