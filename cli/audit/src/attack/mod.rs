//! Tries to tell a program's inputs apart from what one observer saw.

mod classifier;
mod features;
mod permutation;

use std::cmp::Ordering;
use std::time::Duration;

use rand::SeedableRng;
use serde::Serialize;
use statrs::statistics::Statistics;

pub use self::features::Unit;
pub(crate) use self::features::median;
use self::features::{Feature, Quantity, Summary};
use self::permutation::{Scores, smallest_shift};
use crate::trace::{Batch, Observer};
use crate::{Error, SeededRng};

/// The most that the chance of a false alarm can be, over all the attacks on one mode.
const FAMILY_ERROR: f64 = 0.01;
/// With fewer rounds than this, even a plain leak might be missed.
pub const FEWEST_ROUNDS: usize = 20;

/// The family: the classifier and the tests of features, for each observer. Each has an equal share
/// of the error.
const ATTACKS: f64 = 4.0;
const SHOWN_DIFFERENCES: usize = 8;

/// What one observer learnt. Each `p` is adjusted for the whole family.
#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    /// Whose view was attacked.
    pub observer: Observer,
    /// Whether either attack succeeded.
    pub leak: bool,
    /// The share of held-out trials whose input the classifier guessed.
    pub accuracy: f64,
    /// A 99% confidence interval for that.
    pub interval: [f64; 2],
    /// The chance of such an accuracy where nothing leaks.
    pub classifier_p: f64,
    /// The number of features that were not the same in all trials.
    pub features: usize,
    /// The chance, where nothing leaks, that any would follow the inputs as well as the best does.
    pub features_p: f64,
    /// The features that follow the inputs best, whether or not by chance.
    pub differences: Vec<Difference>,
    /// What could have been found, for each channel that most trials use.
    pub sensitivity: Vec<Sensitivity>,
}

/// How one feature differs between the two inputs that it best tells apart.
#[derive(Clone, Debug, Serialize)]
pub struct Difference {
    /// Its name.
    pub feature: String,
    /// The input for which it is more often the greater, and the other.
    pub inputs: [usize; 2],
    /// The median of their difference within a round.
    pub median: f64,
    /// The mean of that difference.
    pub mean: f64,
    /// The unit of both.
    pub unit: Unit,
    /// The chance, where nothing leaks, that any feature would follow the inputs this well.
    pub p: f64,
}

/// The smallest effect that this many trials could have found on one channel.
#[derive(Clone, Debug, Serialize)]
pub struct Sensitivity {
    /// Its name.
    pub channel: String,
    /// A shift in one input's mean lateness that is found four times in five, if any is.
    pub nanoseconds: Option<f64>,
}

/// Attacks some sessions of one mode and set-up. The same trials give the same finding.
pub fn attack(batches: &[&Batch], observer: Observer, window: Duration) -> Result<Finding, Error> {
    let rounds: Vec<_> = batches.iter().flat_map(|batch| &batch.rounds).collect();
    if rounds.len() < FEWEST_ROUNDS {
        return Err(format!("an attack needs {FEWEST_ROUNDS} trials of each input").into());
    }
    let inputs = rounds[0].len();
    let rng = &mut SeededRng::seed_from_u64(0);
    let all = features::extract(batches, observer, window.as_nanos() as u64);
    let varies = |feature: &&Feature| feature.values.array_windows().any(|[a, b]| a != b);
    let varying: Vec<_> = all.iter().filter(varies).collect();
    let constant = vec![0.0; rounds.len() * inputs];
    let mut columns: Vec<_> = varying.iter().map(|feature| &feature.values[..]).collect();
    columns.extend(varying.is_empty().then_some(&constant[..]));

    let scores = Scores::new(&columns, inputs);
    let null = scores.null(rng);
    let mut ranked: Vec<_> = varying.iter().zip(scores.observed()).collect();
    // Of features that are nearly as strong, a total or a time is the easiest to understand.
    let appeal = |&(feature, strength): &(&&Feature, f32)| {
        let is_plain = feature.summary == Summary::Total || feature.quantity == Quantity::Time;
        (-null.p(strength), if is_plain { strength * 1.1 } else { strength })
    };
    ranked.sort_by(|a, b| appeal(b).partial_cmp(&appeal(a)).unwrap_or(Ordering::Equal));
    let differences: Vec<_> = ranked
        .iter()
        .take(SHOWN_DIFFERENCES)
        .map(|&(feature, strength)| difference(feature, inputs, adjusted(null.p(strength))))
        .collect();
    let features_p = differences.first().map_or(1.0, |best| best.p);
    let score = classifier::score(&columns, inputs, rng)?;

    let level = FAMILY_ERROR / ATTACKS;
    let sensitivity = all
        .iter()
        .filter(|feature| {
            feature.quantity == Quantity::Lateness && feature.summary == Summary::Mean
        })
        .map(|Feature { channel, values, .. }| Sensitivity {
            channel: channel.to_string(),
            nanoseconds: smallest_shift(values, inputs, null.critical(level), level, rng),
        });
    Ok(Finding {
        observer,
        leak: features_p.min(adjusted(score.p)) <= FAMILY_ERROR,
        accuracy: score.accuracy,
        interval: score.interval(1.0 - FAMILY_ERROR),
        classifier_p: adjusted(score.p),
        features: varying.len(),
        features_p,
        differences,
        sensitivity: sensitivity.collect(),
    })
}

impl Finding {
    /// The smallest shift in nanoseconds that would have been found on whichever channel it was.
    pub fn smallest_shift(&self) -> Option<f64> {
        let shifts: Option<Vec<_>> = self.sensitivity.iter().map(|each| each.nanoseconds).collect();
        shifts?.into_iter().reduce(f64::max)
    }
}

fn adjusted(p: f64) -> f64 {
    (p * ATTACKS).min(1.0)
}

fn difference(feature: &Feature, inputs: usize, p: f64) -> Difference {
    let between =
        |[a, b]: [usize; 2]| feature.values.chunks(inputs).map(move |round| round[a] - round[b]);
    let lead =
        |&pair: &[usize; 2]| between(pair).map(|gap| gap.total_cmp(&0.0) as i64).sum::<i64>();
    let pairs = (0..inputs).flat_map(|a| (0..inputs).map(move |b| [a, b]));
    let pair = pairs.filter(|[a, b]| a != b).max_by_key(lead).expect("there are two inputs");
    Difference {
        feature: feature.to_string(),
        inputs: pair,
        median: median(between(pair)),
        mean: between(pair).mean(),
        unit: feature.quantity.unit(),
        p,
    }
}
