//! A random forest that learns from every other round, and guesses the inputs of the rest.

use smartcore::ensemble::random_forest_classifier::{
    RandomForestClassifier, RandomForestClassifierParameters,
};
use smartcore::error::Failed;
use smartcore::linalg::basic::matrix::DenseMatrix;
use statrs::distribution::{Beta, ContinuousCDF};

use super::permutation::{Null, Scores};
use crate::SeededRng;

/// The forest gets this many features: those that follow the inputs best in its own rounds.
const FEATURES: usize = 24;
const TREES: u16 = 63;
const SMALLEST_LEAF: usize = 3;

/// How well the held-out trials were guessed.
pub struct Score {
    pub accuracy: f64,
    pub rounds: usize,
    /// The chance of doing this well where nothing leaks.
    pub p: f64,
}

/// There must be at least one feature and two rounds.
pub fn score(features: &[&[f64]], inputs: usize, rng: &mut SeededRng) -> Result<Score, Failed> {
    let half = |values: &[f64], which| -> Vec<f64> {
        values.chunks(inputs).skip(which).step_by(2).flatten().copied().collect()
    };
    let learning: Vec<_> = features.iter().map(|values| half(values, 0)).collect();
    let columns: Vec<_> = learning.iter().map(Vec::as_slice).collect();
    let strengths = Scores::new(&columns, inputs).observed();
    let mut chosen: Vec<_> = (0..features.len()).collect();
    chosen.sort_by(|&a, &b| strengths[b].total_cmp(&strengths[a]));
    chosen.truncate(FEATURES);
    let matrix = |which| {
        let values: Vec<_> = chosen.iter().flat_map(|&i| half(features[i], which)).collect();
        DenseMatrix::new(values.len() / chosen.len(), chosen.len(), values, true)
    };
    let labels: Vec<_> = (0..columns[0].len()).map(|trial| (trial % inputs) as u32).collect();
    let parameters = RandomForestClassifierParameters::default()
        .with_n_trees(TREES)
        .with_min_samples_leaf(SMALLEST_LEAF);
    let forest = RandomForestClassifier::fit(&matrix(0)?, &labels, parameters)?;
    let guesses = forest.predict(&matrix(1)?)?;

    let mut labels: Vec<_> = (0..inputs).collect();
    let mut right = |relabel: &mut dyn FnMut(&mut [usize])| {
        let in_round = |round: &[u32]| {
            relabel(&mut labels);
            round.iter().zip(&labels).filter(|&(&guess, &label)| guess as usize == label).count()
        };
        guesses.chunks(inputs).map(in_round).sum::<usize>() as f32
    };
    let observed = right(&mut |_| {});
    Ok(Score {
        accuracy: f64::from(observed) / guesses.len() as f64,
        rounds: guesses.len() / inputs,
        p: Null::of(rng, right).p(observed),
    })
}

impl Score {
    /// Clopper and Pearson's interval. The guesses of a round are not independent, so each round
    /// counts as one, which can only widen it.
    pub fn interval(&self, confidence: f64) -> [f64; 2] {
        let right = self.accuracy * self.rounds as f64;
        let wrong = self.rounds as f64 - right;
        let tail = (1.0 - confidence) / 2.0;
        let least = |right, wrong| {
            Beta::new(right, wrong + 1.0).map_or(0.0, |beta: Beta| beta.inverse_cdf(tail))
        };
        [least(right, wrong), 1.0 - least(wrong, right)]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn intervals_meet_their_closed_forms() {
        let interval = |accuracy, rounds| Score { accuracy, rounds, p: 1.0 }.interval(0.99);
        let [least, most] = interval(1.0, 50);
        assert!((least - 0.005_f64.powf(1.0 / 50.0)).abs() < 1e-4 && most == 1.0);
        // One right of two: 1 - (1 - p)^2 = 0.005.
        let [least, most] = interval(0.5, 2);
        assert!((least - (1.0 - 0.995_f64.sqrt())).abs() < 1e-4);
        assert!((most - 0.995_f64.sqrt()).abs() < 1e-4);
    }
}
