//! Turns one observer's view of each trial into numbers. Nothing here looks at a trial's input.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::Serialize;
use statrs::statistics::{Data, OrderStatistics, Statistics};

use crate::trace::{Batch, Channel, Observation, Observer};

/// A window is also measured in this many parts, so that a brief difference is not diluted.
const PARTS: usize = 16;
/// The most places in a channel's traffic at which lateness is measured.
const MARKS: usize = 4096;

/// One number of each trial.
pub struct Feature {
    pub channel: Channel,
    pub quantity: Quantity,
    pub summary: Summary,
    /// Round by round, and within each by input.
    pub values: Vec<f64>,
}

/// What is measured of each observation.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Quantity {
    Count,
    Size,
    /// Since the start of the window.
    Time,
    /// Since the channel's observation before.
    Gap,
    /// Since the time at which the session's median trial had got as far.
    Lateness,
    /// Of a call, or of the wait for an acknowledgement.
    Duration,
}

/// How a trial's measurements become one number.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Summary {
    Total,
    Mean,
    Deviation,
    Percentile(usize),
    /// The total in one part of the window.
    TotalIn(usize),
    /// The mean of one part of the measurements.
    MeanOf(usize),
}

/// The unit of a difference.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Unit {
    /// Packets, reads from a socket, or calls on the driver.
    Events,
    /// Bytes.
    Bytes,
    /// Nanoseconds.
    Nanoseconds,
}

impl Quantity {
    pub fn unit(self) -> Unit {
        match self {
            Self::Count => Unit::Events,
            Self::Size => Unit::Bytes,
            _ => Unit::Nanoseconds,
        }
    }
}

/// Every feature of one observer's view. Where a trial has nothing to measure, its value is zero.
pub fn extract(batches: &[&Batch], observer: Observer, window: u64) -> Vec<Feature> {
    let trials = || batches.iter().flat_map(|batch| batch.trials());
    let channels = trials().flat_map(|trial| &trial.observations).map(|seen| seen.channel);
    let mut seen = BTreeSet::new();
    seen.extend(channels.filter(|channel| channel.observer() == observer));
    let count = trials().count();
    let mut features = Vec::new();
    for channel in seen {
        let mut columns = BTreeMap::new();
        let mut row = 0;
        for batch in batches {
            let of_channel = |seen: &&Observation| seen.channel == channel;
            let views: Vec<Vec<_>> = batch
                .trials()
                .map(|trial| trial.observations.iter().filter(of_channel).copied().collect())
                .collect();
            for (view, lateness) in views.iter().zip(lateness(&views, window)) {
                measure(view, lateness, window, &mut |quantity, summary, value| {
                    columns.entry((quantity, summary)).or_insert_with(|| vec![0.0; count])[row] +=
                        value;
                });
                row += 1;
            }
        }
        let feature =
            |((quantity, summary), values)| Feature { channel, quantity, summary, values };
        features.extend(columns.into_iter().map(feature));
    }
    features
}

pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    Data::new(values.into_iter().collect::<Vec<_>>()).quantile(0.5)
}

fn measure(
    view: &[Observation],
    lateness: Vec<f64>,
    window: u64,
    add: &mut impl FnMut(Quantity, Summary, f64),
) {
    let mut totals = [(0.0, 0.0); PARTS];
    for seen in view {
        let (count, bytes) = &mut totals[(seen.time * PARTS as u64 / window) as usize];
        (*count, *bytes) = (*count + 1.0, *bytes + f64::from(seen.bytes));
    }
    for (part, (count, bytes)) in totals.into_iter().enumerate() {
        for summary in [Summary::Total, Summary::TotalIn(part)] {
            add(Quantity::Count, summary, count);
            add(Quantity::Size, summary, bytes);
        }
    }
    let each = |of: fn(&Observation) -> f64| view.iter().map(of).collect::<Vec<_>>();
    let times = each(|seen| seen.time as f64);
    let measurements = [
        (Quantity::Size, each(|seen| seen.bytes.into())),
        (Quantity::Gap, times.array_windows().map(|[before, time]| time - before).collect()),
        (Quantity::Time, times),
        (Quantity::Lateness, lateness),
        (Quantity::Duration, each(|seen| seen.took.into())),
    ];
    for (quantity, values) in measurements.into_iter().filter(|(_, values)| !values.is_empty()) {
        add(quantity, Summary::Mean, values.iter().mean());
        add(quantity, Summary::Deviation, values.iter().population_std_dev());
        if matches!(quantity, Quantity::Lateness | Quantity::Duration) {
            for (part, values) in values.chunks(values.len().div_ceil(PARTS)).enumerate() {
                add(quantity, Summary::MeanOf(part), values.mean());
            }
        }
        let mut values = Data::new(values);
        for percent in [0, 10, 50, 90, 100] {
            add(quantity, Summary::Percentile(percent), values.percentile(percent));
        }
    }
}

/// For each trial of a session, how late it passed each of some marks, which are evenly spaced
/// through the bytes or calls of the median trial. A mark that it never passed is at the window's
/// end. So this needs no timetable, and works in every mode.
fn lateness(views: &[Vec<Observation>], window: u64) -> Vec<Vec<f64>> {
    let total = median(views.iter().map(|view| view.iter().map(|seen| seen.weight() as f64).sum()));
    let marks = (median(views.iter().map(|view| view.len() as f64)) as usize).min(MARKS);
    let passings = |view: &Vec<Observation>| {
        let mut rest = view.iter();
        let mut passed = 0.0;
        let mut time = window;
        let passing = |mark| {
            while passed < (mark as f64 + 0.5) * total / marks as f64 {
                let Some(seen) = rest.next() else { return window as f64 };
                (passed, time) = (passed + seen.weight() as f64, seen.time);
            }
            time as f64
        };
        (0..marks).map(passing).collect()
    };
    let mut times: Vec<Vec<f64>> = views.iter().map(passings).collect();
    for mark in 0..marks {
        let usual = median(times.iter().map(|trial| trial[mark]));
        times.iter_mut().for_each(|trial| trial[mark] -= usual);
    }
    times
}

impl fmt::Display for Feature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let what = match self.quantity {
            Quantity::Count => "count",
            Quantity::Size => "size",
            Quantity::Time => "time",
            Quantity::Gap => "gap",
            Quantity::Lateness => "lateness",
            Quantity::Duration => "duration",
        };
        write!(f, "{}: ", self.channel)?;
        match self.summary {
            Summary::Total => write!(f, "total {what}"),
            Summary::Mean => write!(f, "mean {what}"),
            Summary::Deviation => write!(f, "spread of {what}"),
            Summary::Percentile(0) => write!(f, "least {what}"),
            Summary::Percentile(50) => write!(f, "median {what}"),
            Summary::Percentile(100) => write!(f, "greatest {what}"),
            Summary::Percentile(percent) => write!(f, "{percent}th percentile of {what}"),
            Summary::TotalIn(part) => write!(f, "total {what} in part {}", part + 1),
            Summary::MeanOf(part) => write!(f, "mean {what} in part {}", part + 1),
        }
    }
}
