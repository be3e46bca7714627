//! An observer's timeline: the mean trial of each input, as bars.

use std::fmt::Write;

use evenbeat_core::failure::printable;
use maud::{Markup, html};

use super::{figure, time};
use crate::attack::median;
use crate::store::Setup;
use crate::trace::{Batch, Observer, Trial};

const BINS: usize = 120;
const HEIGHT: f64 = 100.0;
/// The least height of a bar that is not empty.
const SLIVER: f64 = 2.0;

pub struct Timeline {
    observer: Observer,
    /// The nanoseconds that are shown. Without padding, most of a window may be silent.
    span: u64,
    /// For each input, the mean bytes or calls in each bin.
    lanes: Vec<[f64; BINS]>,
}

impl Timeline {
    pub fn new(batches: &[&Batch], observer: Observer, setup: &Setup) -> Self {
        let trials_of =
            |input| batches.iter().flat_map(|batch| &batch.rounds).map(move |round| &round[input]);
        let end =
            |trial: &Trial| trial.observations.iter().map(|seen| seen.time).max().unwrap_or(0);
        let usual_end = |input| median(trials_of(input).map(|trial| end(trial) as f64)) as u64;
        let latest = (0..setup.inputs.len()).map(usual_end).max().filter(|&end| end > 0);
        let window = setup.window.as_nanos() as u64;
        let span = latest.map_or(window, |end| (end + end / 3).min(window));
        let lane = |input| {
            let mut bins = [0.0; BINS];
            let trials = trials_of(input).count() as f64;
            for seen in trials_of(input).flat_map(|trial: &Trial| &trial.observations) {
                if seen.channel.observer() == observer && seen.time < span {
                    bins[(seen.time * BINS as u64 / span) as usize] += seen.weight() as f64;
                }
            }
            bins.map(|total| total / trials)
        };
        Self { observer, span, lanes: (0..setup.inputs.len()).map(lane).collect() }
    }

    pub fn draw(&self, inputs: &[String]) -> Markup {
        let tallest = self.lanes.iter().flatten().copied().fold(f64::MIN_POSITIVE, f64::max);
        let bars = |lane: &[f64; BINS]| {
            let mut path = String::new();
            for (bin, amount) in lane.iter().enumerate().filter(|(_, amount)| **amount > 0.0) {
                let height = (HEIGHT * (amount / tallest).sqrt()).max(SLIVER);
                let _ = write!(path, "M{bin} {HEIGHT}v-{height:.0}h.8v{height:.0}z");
            }
            path
        };
        let unit = if self.observer == Observer::Wire { "bytes" } else { "calls" };
        html! {
            @for (place, (lane, input)) in self.lanes.iter().zip(inputs).enumerate() {
                .lane.odd[place % 2 == 1] {
                    bdi title=(input) { (printable(input)) }
                    svg viewBox={ "0 0 " (BINS) " " (HEIGHT) } preserveAspectRatio="none" role="img"
                        aria-label={ (unit) " over time" } { path d=(bars(lane)) {} }
                }
            }
            .axis {
                span { "0" }
                span { "tallest bar: " (figure(tallest)) " " (unit) }
                span { (time(self.span as f64)) }
            }
        }
    }
}
