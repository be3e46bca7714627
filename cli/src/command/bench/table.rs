//! Figures from several pairs of runs, as a table and as JSON.

use std::fmt::Write;
use std::time::Duration;

use serde::Serialize;

pub struct Figure {
    pub name: String,
    pub time: Duration,
    pub unit: Unit,
}

#[derive(Clone, Copy)]
pub enum Unit {
    Time,
    /// The time moved this many bytes.
    Bytes(u64),
}

#[derive(Default)]
pub struct Table(Vec<Row>);

struct Row {
    name: String,
    unit: Unit,
    /// Seconds, native and through evenbeat.
    pairs: Vec<[f64; 2]>,
}

/// A row's medians.
#[derive(Serialize)]
pub struct Summary<'a> {
    work: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    bytes: Option<u64>,
    native_seconds: f64,
    evenbeat_seconds: f64,
    ratio: f64,
    /// The least and the greatest ratio of any pair.
    ratio_range: [f64; 2],
}

impl Table {
    /// Adds a pair to the row of that name.
    pub fn add(&mut self, native: Figure, ours: Duration) {
        let Figure { name, time, unit } = native;
        let pair = [time, ours].map(|time| time.as_secs_f64().max(1e-9));
        match self.0.iter_mut().find(|row| row.name == name) {
            Some(row) => row.pairs.push(pair),
            None => self.0.push(Row { name, unit, pairs: vec![pair] }),
        }
    }

    pub fn summaries(&self) -> Vec<Summary<'_>> {
        self.0.iter().map(Row::summary).collect()
    }

    pub fn text(&self) -> String {
        let mut text =
            format!("{:<52} {:>13} {:>13}  time ratio (range)\n", "work", "native", "evenbeat");
        for row in &self.0 {
            let Summary {
                work,
                native_seconds,
                evenbeat_seconds,
                ratio,
                ratio_range: [least, most],
                ..
            } = row.summary();
            let [native, ours] = [native_seconds, evenbeat_seconds].map(|time| row.unit.show(time));
            let _ = writeln!(
                text,
                "{work:<52} {native:>13} {ours:>13}  {ratio:.2} ({least:.2} to {most:.2})"
            );
        }
        text
    }
}

impl Row {
    fn summary(&self) -> Summary<'_> {
        let sorted = |of: fn(&[f64; 2]) -> f64| {
            let mut values: Vec<_> = self.pairs.iter().map(of).collect();
            values.sort_by(f64::total_cmp);
            values
        };
        let median =
            |sorted: &[f64]| sorted[(sorted.len() - 1) / 2].midpoint(sorted[sorted.len() / 2]);
        let ratios = sorted(|[native, ours]| ours / native);
        Summary {
            work: &self.name,
            bytes: if let Unit::Bytes(bytes) = self.unit { Some(bytes) } else { None },
            native_seconds: median(&sorted(|pair| pair[0])),
            evenbeat_seconds: median(&sorted(|pair| pair[1])),
            ratio: median(&ratios),
            ratio_range: [ratios[0], ratios[ratios.len() - 1]],
        }
    }
}

impl Unit {
    fn show(self, seconds: f64) -> String {
        match self {
            Self::Time if seconds < 1e-5 => format!("{:.2} us", seconds * 1e6),
            Self::Time if seconds < 2e-3 => format!("{:.0} us", seconds * 1e6),
            Self::Time => format!("{:.1} ms", seconds * 1e3),
            Self::Bytes(bytes) => format!("{:.3} GB/s", bytes as f64 / seconds / 1e9),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ratio_comes_from_the_pairs_and_not_from_the_medians() {
        let mut table = Table::default();
        for [native, ours] in
            [[10, 50], [40, 80], [20, 20]].map(|pair| pair.map(Duration::from_millis))
        {
            table.add(Figure { name: "work".into(), time: native, unit: Unit::Time }, ours);
        }
        assert!(
            table.text().ends_with("20.0 ms       50.0 ms  2.00 (1.00 to 5.00)\n"),
            "{}",
            table.text()
        );
    }
}
