//! Permutation tests that relabel the trials within each round.
//!
//! Those relabellings are just the shuffles that could have been drawn, so a test is exact
//! whatever the noise does over time. Values come round by round, and within each by input.

use rand::seq::SliceRandom;
use statrs::distribution::{ChiSquared, ContinuousCDF};
use statrs::statistics::{Data, OrderStatistics, RankTieBreaker, Statistics};

use crate::SeededRng;

const PERMUTATIONS: usize = 3999;
/// Sums that differ only by the order of their parameters must count as ties.
const ROUNDING: f32 = 1e-4;
/// The chance with which the smallest detectable shift is found.
const POWER: f64 = 0.8;
/// The noise is dealt out this many ways to estimate that chance.
const DEALS: usize = 50;

/// A statistic under random relabellings, in rising order.
pub struct Null(Vec<f32>);

impl Null {
    /// `statistic` is given a way to draw each round's labels.
    pub fn of(
        rng: &mut SeededRng,
        mut statistic: impl FnMut(&mut dyn FnMut(&mut [usize])) -> f32,
    ) -> Self {
        let mut draws: Vec<_> =
            (0..PERMUTATIONS).map(|_| statistic(&mut |labels| labels.shuffle(rng))).collect();
        draws.sort_by(f32::total_cmp);
        Self(draws)
    }

    /// The chance of a statistic this large where nothing leaks.
    pub fn p(&self, observed: f32) -> f64 {
        let below = self.0.partition_point(|&draw| draw < observed * (1.0 - ROUNDING));
        (1 + PERMUTATIONS - below) as f64 / (1 + PERMUTATIONS) as f64
    }

    /// The statistic above which `p` is at most `level`.
    pub fn critical(&self, level: f64) -> f32 {
        self.0[PERMUTATIONS - (level * (1 + PERMUTATIONS) as f64) as usize]
    }
}

/// Many features' scores, with a row for each trial.
pub struct Scores {
    inputs: usize,
    features: usize,
    rows: Vec<f32>,
}

impl Scores {
    /// There must be at least one feature.
    pub fn new(features: &[&[f64]], inputs: usize) -> Self {
        let columns: Vec<_> = features.iter().map(|values| scores(values, inputs)).collect();
        let rows = (0..features[0].len())
            .flat_map(|trial| columns.iter().map(move |column| column[trial]))
            .collect();
        Self { inputs, features: features.len(), rows }
    }

    /// How strongly each feature follows the true labels.
    pub fn observed(&self) -> Vec<f32> {
        self.statistics(&mut |_| {})
    }

    /// The largest of all features' statistics. Holding each against that controls the error of
    /// the whole family, however they are correlated (Westfall and Young's max-T).
    pub fn null(&self, rng: &mut SeededRng) -> Null {
        Null::of(rng, |relabel| self.statistics(relabel).into_iter().fold(0.0, f32::max))
    }

    /// Where nothing leaks, each is about chi-squared, with one degree fewer than there are inputs.
    fn statistics(&self, relabel: &mut dyn FnMut(&mut [usize])) -> Vec<f32> {
        let Self { inputs, features, .. } = *self;
        let mut labels: Vec<_> = (0..inputs).collect();
        // A round's scores add up to zero, so the last input's sum follows from the others'.
        let mut sums = vec![0.0; (inputs - 1) * features];
        for round in self.rows.chunks(inputs * features) {
            relabel(&mut labels);
            for (sums, trial) in sums.chunks_mut(features).zip(&labels) {
                let row = &round[trial * features..][..features];
                sums.iter_mut().zip(row).for_each(|(sum, score)| *sum += score);
            }
        }
        let statistic = |feature| {
            let sums = || sums.iter().skip(feature).step_by(features);
            (sums().map(|sum| sum * sum).sum::<f32>() + sums().sum::<f32>().powi(2))
                * (inputs - 1) as f32
        };
        (0..features).map(statistic).collect()
    }
}

/// The least that, added to one input's values, would be found four times in five. It is measured
/// by adding it to this very noise. With too few rounds there is none.
pub fn smallest_shift(
    values: &[f64],
    inputs: usize,
    critical: f32,
    level: f64,
    rng: &mut SeededRng,
) -> Option<f64> {
    // A shifted feature would join the family, even if nothing in that varies now.
    let alone = ChiSquared::new((inputs - 1) as f64).ok()?.inverse_cdf(1.0 - level);
    let critical = critical.max(alone as f32);
    let deal = |_| {
        let mut dealt = values.to_vec();
        dealt.chunks_mut(inputs).for_each(|round| round.shuffle(rng));
        dealt
    };
    let deals: Vec<_> = (0..DEALS).map(deal).collect();
    let is_found = |shift: f64| {
        let found = deals.iter().filter(|&dealt| {
            let mut shifted = dealt.clone();
            shifted.iter_mut().step_by(inputs).for_each(|value| *value += shift);
            Scores::new(&[&shifted], inputs).observed()[0] > critical
        });
        found.count() as f64 >= POWER * DEALS as f64
    };
    // From a nanosecond to a quarter of an hour, in steps of a tenth.
    let shifts: Vec<_> = (0..290).map(|step| 1.1_f64.powi(step)).collect();
    shifts.get(shifts.partition_point(|&shift| !is_found(shift))).copied()
}

/// Aligned ranks. Taking each round's mean off removes drift, and ranking keeps a rare stall from
/// drowning a small, steady difference. The result has a sum of squares of one, or is all zeros.
fn scores(values: &[f64], inputs: usize) -> Vec<f32> {
    let centred = |values: &[f64]| -> Vec<f64> {
        let rounds = values.chunks(inputs).map(|round| (round, symmetric_mean(round)));
        rounds.flat_map(|(round, mean)| round.iter().map(move |value| value - mean)).collect()
    };
    let ranks = centred(&Data::new(centred(values)).ranks(RankTieBreaker::Average));
    let norm = ranks.iter().map(|rank| rank * rank).sum::<f64>().sqrt().max(f64::MIN_POSITIVE);
    ranks.iter().map(|rank| (rank / norm) as f32).collect()
}

/// A mean whose rounding does not depend on the order of its parameters, since that is the secret.
fn symmetric_mean(round: &[f64]) -> f64 {
    let mut sorted = round.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted.mean()
}
