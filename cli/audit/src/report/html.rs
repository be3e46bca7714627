//! The report as a page. The templates escape all text.

use evenbeat_core::failure::printable;
use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::{ModeReport, Report, accuracy, least_p, size, time};
use crate::attack::Finding;
use crate::store::Setup;

pub fn page(report: &Report) -> Markup {
    let Setup { program, inputs, gpu, clock, cores, schedule, window, evenbeat, .. } =
        &report.setup;
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy"
                    content="default-src 'none'; style-src 'unsafe-inline'";
                title { "evenbeat audit" }
                style { (PreEscaped(include_str!("style.css"))) }
            }
            body {
                h1.leak[report.leak] { (prose(&report.verdict())) }
                p { code { (user(program)) } " on " (user(gpu)) ", " (clock.describe()) }
                @for mode in &report.modes { (timelines(report, mode)) }
                p.faint {
                    "Each strip is the mean trial of one input, on a square-root scale. Accuracy "
                    "is on held-out trials, with a 99% interval; chance is " (report.chance()) ". "
                    "Each p is adjusted for all the attacks on its mode, and 0.01 or less is a leak."
                }
                @for note in &report.notes { p.note { (prose(note)) } }

                h2 { "Details" }
                @for mode in &report.modes {
                    @for finding in &mode.findings { (details(report, mode, finding)) }
                }
                h2 { "Set-up" }
                table {
                    @for input in inputs { tr { th { "input" } td { (user(input)) } } }
                    tr { th { "window" } td { (time(window.as_nanos() as f64)) } }
                    tr { th { "schedule" } td { (user(schedule)) } }
                    tr { th { "cores" } td { (user(cores)) } }
                    tr { th { "evenbeat" } td { (user(evenbeat)) } }
                }
            }
        }
    }
}

fn timelines(report: &Report, mode: &ModeReport) -> Markup {
    html! {
        h2 { code { (mode.mode) } " " span.faint { (mode.trials) " trials" } }
        .observers {
            @for (finding, timeline) in mode.findings.iter().zip(&mode.timelines) {
                figure {
                    figcaption {
                        b { (finding.observer) }
                        span { "accuracy " (accuracy(finding)) }
                        span.result.leak[finding.leak] { (report.outcome(mode.mode, finding)) }
                    }
                    (timeline.draw(&report.setup.inputs))
                }
            }
        }
    }
}

fn details(report: &Report, mode: &ModeReport, finding: &Finding) -> Markup {
    html! {
        details open[finding.leak && mode.mode == report.mode] {
            summary {
                code { (mode.mode) } ", " (finding.observer) ": p = " (least_p(finding)) "; "
                (report.evidence(finding))
            }
            p {
                "The classifier has p = " (format!("{:.3}", finding.classifier_p)) ". "
                (finding.features) " features varied between trials."
            }
            @if !finding.differences.is_empty() {
                table {
                    tr { th { "feature" } th { "greater for" } th { "than for" } th { "by" } th { "p" } }
                    @for difference in &finding.differences {
                        tr {
                            td { (difference.feature) }
                            @for input in difference.inputs { td { (user(&report.setup.inputs[input])) } }
                            td.number { (size(difference)) }
                            td.number { (format!("{:.3}", difference.p)) }
                        }
                    }
                }
            }
            @if !finding.leak {
                table {
                    tr { th { "channel" } th { "smallest detectable shift in lateness" } }
                    @for each in &finding.sensitivity {
                        tr {
                            td { (each.channel) }
                            td { (each.nanoseconds.map_or("too few trials".into(), time)) }
                        }
                    }
                }
            }
        }
    }
}

/// Keeps a change of writing direction from reaching the words around it.
fn user(text: &str) -> Markup {
    html! { bdi { (printable(text)) } }
}

/// Our own words, with `code` marked as on a terminal.
fn prose(text: &str) -> Markup {
    html! {
        @for (place, part) in text.split('`').enumerate() {
            @if place % 2 == 1 { code { (part) } } @else { (part) }
        }
    }
}
