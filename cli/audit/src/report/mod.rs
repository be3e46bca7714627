//! What an audit found: as a few lines of text, as JSON and as a page.

mod html;
mod plot;

use std::fmt;

use evenbeat_core::failure::printable;
use evenbeat_core::params::Mode;
use serde::{Serialize, Serializer};

use self::plot::Timeline;
use crate::Error;
use crate::attack::{Difference, FEWEST_ROUNDS, Finding, Unit, attack};
use crate::machines::Machines;
use crate::store::{Clock, Setup};
use crate::trace::{Batch, Observer};

/// The attacks on all trials of a set-up. Its `Display` is the short verdict.
#[derive(Serialize)]
pub struct Report {
    /// Of the JSON's format.
    version: u32,
    /// Whether an observer that counts told the inputs apart in the mode that is judged.
    pub leak: bool,
    #[serde(serialize_with = "as_text")]
    mode: Mode,
    setup: Setup,
    /// Each mode that has enough trials.
    pub modes: Vec<ModeReport>,
    /// What the reader must know to weigh the verdict.
    pub notes: Vec<String>,
}

/// The attacks on the trials of one mode.
#[derive(Serialize)]
pub struct ModeReport {
    #[serde(serialize_with = "as_text")]
    mode: Mode,
    trials: usize,
    /// Trials whose run outlasted its window.
    overruns: usize,
    /// The wire's, and then the bus's.
    pub findings: Vec<Finding>,
    #[serde(skip)]
    timelines: [Timeline; 2],
}

impl Report {
    /// Attacks every mode that has trials, and judges one.
    pub fn new(setup: &Setup, batches: &[Batch], judged: Mode) -> Result<Self, Error> {
        let mut modes: Vec<_> = batches.iter().map(|batch| batch.mode).chain([judged]).collect();
        modes.sort();
        modes.dedup();
        let setup = setup.clone();
        let mode = judged;
        let mut report =
            Self { version: 1, leak: false, mode, setup, modes: vec![], notes: vec![] };
        for mode in modes {
            let batches: Vec<_> = batches.iter().filter(|batch| batch.mode == mode).collect();
            let rounds: usize = batches.iter().map(|batch| batch.rounds.len()).sum();
            if rounds >= FEWEST_ROUNDS {
                report.modes.push(ModeReport::new(&report.setup, &batches, mode)?);
                continue;
            }
            let few = format!(
                "`{mode}` has {rounds} trials of each input, and an attack needs {FEWEST_ROUNDS}"
            );
            if mode == judged {
                return Err(few.into());
            }
            report.notes.push(few + ".");
        }
        let leaks = report.leaks_to(judged).count();
        report.leak = leaks > 0;
        report.add_notes();
        report.notes.extend(wire_note(&report.setup).map(String::from));
        Ok(report)
    }

    /// All of it but the plots.
    pub fn to_json(&self) -> String {
        serde_json::to_string_pretty(self).expect("every key is a string") + "\n"
    }

    /// One page that needs no other file and runs no script.
    pub fn to_html(&self) -> String {
        html::page(self).into_string()
    }

    /// A simulator on real clocks takes its time from the worker's own thread, and so delays the
    /// worker's calls as no GPU does. And `wire` mode promises nothing of the bus.
    fn counts(&self, mode: Mode, observer: Observer) -> bool {
        observer == Observer::Wire
            || (self.setup.clock != Clock::RealWithSimulator && mode != Mode::Wire)
    }

    fn leaks_to(&self, mode: Mode) -> impl Iterator<Item = &Finding> {
        let of_mode = self.modes.iter().filter(move |each| each.mode == mode);
        let findings = of_mode.flat_map(|each| &each.findings);
        findings.filter(move |finding| finding.leak && self.counts(mode, finding.observer))
    }

    fn add_notes(&mut self) {
        let mut notes = Vec::new();
        for ModeReport { mode, trials, overruns, .. } in &self.modes {
            if *overruns > 0 {
                notes.push(format!(
                    "In `{mode}`, {overruns} of {trials} runs outlasted the window, and their ends \
                     were not watched."
                ));
            }
            if *mode == Mode::Baseline && !self.leak && self.leaks_to(*mode).next().is_none() {
                notes.push(
                    "These inputs look alike even in `baseline`, so they do not test the padding."
                        .into(),
                );
            }
        }
        if self.mode == Mode::Wire {
            notes.push("`wire` mode leaves the bus unpadded, so the bus does not count.".into());
        }
        notes.extend(match self.setup.clock {
            Clock::Virtual => Some(
                "Virtual time tests the design against a model of a GPU. It has no jitter, and no \
                 load on a CPU."
                    .into(),
            ),
            Clock::RealWithSimulator => Some(
                "The simulator runs in the worker's thread, so the bus says little about a GPU and \
                 does not count. Its load on this machine can show on the wire too."
                    .into(),
            ),
            Clock::Real => None,
        });
        self.notes.extend(notes);
    }

    fn verdict(&self) -> String {
        let observers: Vec<_> =
            self.leaks_to(self.mode).map(|finding| format!("the {}", finding.observer)).collect();
        match self.leak {
            true => format!("Leak in `{}` mode, on {}.", self.mode, observers.join(" and ")),
            false => format!("No leak found in `{}` mode.", self.mode),
        }
    }

    fn outcome(&self, mode: Mode, finding: &Finding) -> &'static str {
        match (finding.leak, self.counts(mode, finding.observer)) {
            (true, true) => "leak",
            (true, false) => "leak, not counted",
            (false, _) => "none found",
        }
    }

    fn chance(&self) -> String {
        percent(1.0 / self.setup.inputs.len() as f64)
    }

    /// What gave the input away, or else what would have.
    fn evidence(&self, finding: &Finding) -> String {
        match finding.differences.first() {
            Some(best) if finding.leak => {
                let input = self.setup.inputs[best.inputs[0]].escape_debug();
                format!("{} is greater by {} for \"{input}\"", best.feature, size(best))
            }
            None => "every trial looked exactly alike".into(),
            _ => match finding.smallest_shift() {
                Some(shift) => format!("a shift of {} in lateness would have shown", time(shift)),
                None => "too little was seen to bound a shift in lateness".into(),
            },
        }
    }
}

/// Says how the wire was watched.
fn wire_note(setup: &Setup) -> Option<&'static str> {
    (setup.clock != Clock::Virtual).then(|| {
        if Machines::has_relay(&setup.cores) {
            "A relay watched the wire. On TCP the times are those of a relay's reads, which have its \
             jitter and show no acknowledgement."
        } else {
            "The wire's times are the kernel's, for each packet and acknowledgement."
        }
    })
}

impl ModeReport {
    fn new(setup: &Setup, batches: &[&Batch], mode: Mode) -> Result<Self, Error> {
        let trials = batches.iter().flat_map(|batch| batch.trials());
        let findings = Observer::ALL.map(|observer| attack(batches, observer, setup.window));
        Ok(Self {
            mode,
            trials: trials.clone().count(),
            overruns: trials.filter(|trial| trial.overran).count(),
            findings: findings.into_iter().collect::<Result<_, _>>()?,
            timelines: Observer::ALL.map(|observer| Timeline::new(batches, observer, setup)),
        })
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Setup { program, gpu, clock, window, .. } = &self.setup;
        let program = printable(program);
        let gpu = printable(gpu);
        let clock = clock.describe();
        writeln!(f, "{program} on {gpu}, {clock}, windows of {window:?}\n")?;
        let heading = format!("accuracy (chance is {})", self.chance());
        writeln!(f, "mode       trials  observer  {heading:<28}{:<8}result", "p")?;
        for ModeReport { mode, trials, findings, .. } in &self.modes {
            for finding in findings {
                let observer = finding.observer;
                let accuracy = accuracy(finding);
                let p = least_p(finding);
                let outcome = self.outcome(*mode, finding);
                writeln!(f, "{mode:<10} {trials:>6}  {observer:<9} {accuracy:<28}{p:<8}{outcome}")?;
            }
        }
        writeln!(f, "\n{}", self.verdict())?;
        let judged = self.modes.iter().filter(|each| each.mode == self.mode);
        for finding in judged.flat_map(|each| &each.findings) {
            if self.counts(self.mode, finding.observer) {
                writeln!(f, "  {}: {}", finding.observer, self.evidence(finding))?;
            }
        }
        self.notes.iter().try_for_each(|note| writeln!(f, "{note}"))
    }
}

fn as_text<S: Serializer>(mode: &Mode, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(mode)
}

fn accuracy(finding: &Finding) -> String {
    let [least, most] = finding.interval.map(percent);
    format!("{} ({least} to {most})", percent(finding.accuracy))
}

fn least_p(finding: &Finding) -> String {
    format!("{:.3}", finding.classifier_p.min(finding.features_p))
}

fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}

/// The median difference, or the mean where most rounds have none.
fn size(difference: &Difference) -> String {
    let size = if difference.median == 0.0 { difference.mean } else { difference.median };
    match difference.unit {
        Unit::Events => figure(size),
        Unit::Bytes => figure(size) + " B",
        Unit::Nanoseconds => time(size),
    }
}

fn time(nanoseconds: f64) -> String {
    match nanoseconds.abs() {
        1e9.. => figure(nanoseconds / 1e9) + " s",
        1e6.. => figure(nanoseconds / 1e6) + " ms",
        1e3.. => figure(nanoseconds / 1e3) + " us",
        _ => figure(nanoseconds) + " ns",
    }
}

/// To three significant digits, or all those before the point.
fn figure(number: f64) -> String {
    let decimals = (2.0 - number.abs().log10().floor()).clamp(0.0, 4.0) as usize;
    let text = format!("{number:.decimals$}");
    if decimals > 0 { text.trim_end_matches('0').trim_end_matches('.').into() } else { text }
}
