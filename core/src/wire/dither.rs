//! Delays each tick's packets by a secret, random time.
//!
//! What cores share lets a busy program move a send by a fraction of a microsecond, which an observer
//! finds by averaging. Delays that were independent would average out as fast. These wander instead, so
//! that neither a mean over many ticks nor the step between two shows much.

use std::time::Duration;

use crate::device::Key;

/// A delay is at most this, and at most a quarter of a tick.
const LONGEST: Duration = Duration::from_micros(100);
/// How much of its distance from the middle a delay keeps in the next tick.
const MEMORY: f64 = 0.8;
/// The standard deviation of what is added, as a share of the range. That of the delays is then a sixth.
/// They must be rare at its edges, where an observer would know them.
const STEP: f64 = 0.1;
/// The sum of this many uniform numbers is nearly normal.
const DRAWS: usize = 8;

pub(super) struct Dither {
    random: blake3::OutputReader,
    range: Duration,
    /// The latest delay, as a share of the range.
    share: f64,
}

impl Dither {
    pub(super) fn new(key: &Key, period: Duration) -> Self {
        let random = blake3::Hasher::new_keyed(&key.0).finalize_xof();
        Self { random, range: LONGEST.min(period / 4), share: 0.5 }
    }

    /// The next tick's.
    pub(super) fn delay(&mut self) -> Duration {
        let mut bytes = [0; 2 * DRAWS];
        self.random.fill(&mut bytes);
        let centred = |pair: &[u8; 2]| f64::from(i16::from_le_bytes(*pair)) / 65_536.0;
        let sum: f64 = bytes.as_chunks().0.iter().map(centred).sum();
        let normal = sum * (12.0 / DRAWS as f64).sqrt();
        let share = 0.5 + (self.share - 0.5) * MEMORY + normal * STEP;
        // It bounces off the edges, since stopping there would make those delays common.
        self.share = share.abs().min(2.0 - share);
        self.range.mul_f64(self.share)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn micros(key: u8, period: u64, count: usize) -> Vec<f64> {
        let mut dither = Dither::new(&Key([key; 32]), Duration::from_micros(period));
        (0..count).map(|_| dither.delay().as_secs_f64() * 1e6).collect()
    }

    fn deviation(values: impl Iterator<Item = f64> + Clone) -> f64 {
        let count = values.clone().count() as f64;
        let mean = values.clone().sum::<f64>() / count;
        (values.map(|it| (it - mean).powi(2)).sum::<f64>() / count).sqrt()
    }

    #[test]
    fn delays_stay_within_a_quarter_of_a_tick_and_100_us_and_are_rare_at_the_edges() {
        for (period, range) in [(100, 25.0), (400, 100.0), (1000, 100.0)] {
            let delays = micros(1, period, 100_000);
            assert!(delays.iter().all(|&it| it <= range), "{period}");
            let outer = delays.iter().filter(|&&it| (it / range - 0.5).abs() > 0.49).count();
            assert!((1..200).contains(&outer), "{period}: {outer}");
        }
    }

    #[test]
    fn neither_a_mean_of_60_ticks_nor_a_step_is_steady() {
        let delays = micros(1, 200, 120_000);
        let means = deviation(delays.chunks(60).map(|it| it.iter().sum::<f64>() / 60.0));
        let steps = deviation(delays.windows(2).map(|it| it[1] - it[0]));
        // Independent delays of the same spread would give means of 1.1 us.
        assert!((2.8..3.4).contains(&means), "{means}");
        assert!((5.0..5.5).contains(&steps), "{steps}");
    }

    #[test]
    fn another_key_gives_other_delays() {
        assert_ne!(micros(1, 200, 4), micros(2, 200, 4));
    }
}
