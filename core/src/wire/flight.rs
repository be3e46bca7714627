//! Limits what a path without padding has on its way.
//!
//! Such a path has no rate, and TCP's buffers would take megabytes. On a slow link a packet, or the
//! acknowledgement behind it, would then be under way for so long that the link counted as cut.

use std::time::Duration;

use crate::rate::Sample;

const LEAST_BYTES: u64 = 32 << 10;
const MOST_BYTES: u64 = 1 << 30;
/// The limit grows while a round trip is shorter than this, and shrinks while it is longer.
const ROUND_TRIP: Duration = Duration::from_secs(1);

pub(super) struct Flight {
    limit: u64,
    /// The wire's bytes up to the newest packet that has been acknowledged.
    acknowledged: u64,
}

impl Default for Flight {
    fn default() -> Self {
        Self { limit: LEAST_BYTES, acknowledged: 0 }
    }
}

impl Flight {
    pub(super) fn on_sample(&mut self, sample: &Sample) {
        let newly =
            sample.sent_bytes - std::mem::replace(&mut self.acknowledged, sample.sent_bytes);
        self.limit = match sample.round_trip < ROUND_TRIP {
            true => (self.limit + newly).min(MOST_BYTES),
            false => self.limit.saturating_sub(newly / 2).max(LEAST_BYTES),
        };
    }

    /// The most that the next packet may hold, once `sent_bytes` have been sent.
    pub(super) fn room(&self, sent_bytes: u64) -> usize {
        self.limit.saturating_sub(sent_bytes - self.acknowledged).min(self.limit / 2) as usize
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limit_doubles_each_quick_round_trip_and_halves_each_slow_one() {
        let mut flight = Flight::default();
        assert_eq!([0, 30 << 10, 40 << 10].map(|sent| flight.room(sent)), [16 << 10, 2 << 10, 0]);
        let limits = [50, 50, 1000, 1000, 1000].map(|millis| {
            let sent_bytes = flight.acknowledged + flight.limit;
            let round_trip = Duration::from_millis(millis);
            let zero = Duration::ZERO;
            flight.on_sample(&Sample {
                number: 0,
                sent: zero,
                sent_bytes,
                arrived: zero,
                received: 0,
                round_trip,
            });
            flight.limit >> 10
        });
        assert_eq!(limits, [64, 128, 64, 32, 32]);
    }
}
