//! How long after their ticks the packets of this process have been sent, on all its links.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

/// A histogram: the sends in each [`bucket`]. The last counts all that are a minute or more late.
static SENDS: [AtomicU64; BUCKETS] = [const { AtomicU64::new(0) }; BUCKETS];
const BUCKETS: usize = 192;

/// The lateness that 99 in 100 sends have kept within since the last call, rounded up by at most an
/// eighth. Only padded modes have ticks.
pub fn take_lateness() -> Option<Duration> {
    percentile(&SENDS.each_ref().map(|count| count.swap(0, Ordering::Relaxed)))
}

pub(crate) fn record(late: Duration) {
    SENDS[bucket(late)].fetch_add(1, Ordering::Relaxed);
}

/// A microsecond each up to 16, and then eight for each doubling.
fn bucket(late: Duration) -> usize {
    let micros = late.as_micros();
    let shift = (micros | 8).ilog2() - 3;
    (8 * shift as usize + (micros >> shift) as usize).min(BUCKETS - 1)
}

fn percentile(counts: &[u64; BUCKETS]) -> Option<Duration> {
    let total = counts.iter().sum::<u64>();
    let mut within = 0;
    let place = counts.iter().position(|count| {
        within += count;
        within > 0 && within * 100 >= total * 99
    })?;
    let shift = (place / 8).saturating_sub(1);
    Some(Duration::from_micros((place as u64 + 1 - 8 * shift as u64) << shift))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_worst_in_a_hundred_is_left_out_and_the_rest_rounded_up() {
        assert_eq!(percentile(&[0; BUCKETS]), None);
        for (micros, shown) in [(0, 1), (7, 8), (15, 16), (16, 18), (50, 52), (1000, 1024)] {
            let mut counts = [0; BUCKETS];
            counts[bucket(Duration::from_micros(micros))] = 99;
            counts[bucket(Duration::MAX)] = 1;
            assert_eq!(percentile(&counts), Some(Duration::from_micros(shown)));
            counts[bucket(Duration::MAX)] = 2;
            assert!(percentile(&counts) > Some(Duration::from_secs(60)));
        }
    }
}
