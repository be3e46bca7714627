//! The checks of the links to servers, and of schedules against them.

use std::time::Duration;

use evenbeat_core::device::Direction;
use evenbeat_core::schedule::{PRESETS, Schedule};
use evenbeat_runtime::probe;

use super::proposal::Capacity;
use super::{Findings, detail, heading};
use crate::command::route::{Route, Servers, traffic};

/// Returns the file of the schedule that it proposes.
pub(super) fn check(route: &Route, findings: &mut Findings) -> Option<String> {
    let name = &route.schedule;
    let schedule = &route.params.schedule;
    let count = route.servers.as_ref().map_or(1, |servers| servers.names.len());
    let gpus = count * usize::from(route.params.gpus);
    let capacity = route.servers.as_ref().and_then(|servers| {
        let measure = |index| measure(servers, index, route.params.gpus, findings);
        let each: Vec<_> = (0..count).map(measure).collect();
        // The links are taken to share their narrowest part, which is most often the client's.
        each.into_iter().collect::<Option<Vec<_>>>()?.into_iter().reduce(Capacity::worst)
    });
    heading("Schedule");
    let what = format!("`{name}` {}", cost(schedule, gpus));
    let Some(capacity) = capacity.map(|capacity| capacity.shared_by(gpus)) else {
        let remedy = match route.servers {
            Some(_) => "whether the link carries it is unknown",
            None => "with --server, doctor tries the link and proposes a schedule that fits it",
        };
        findings.note(what, remedy);
        return None;
    };
    if !capacity.carries(schedule) {
        findings.problem(format_args!("{what}: too much for this link"), "use a slower schedule");
    } else if !capacity.is_covered_by(schedule) {
        findings.note(what, "the link carries it, but copies wait for credit: raise `window`");
    } else {
        findings.ok(format_args!("{what}: the link carries it"));
    }
    let fits = |name: &&str| Schedule::preset(name).is_some_and(|preset| capacity.carries(&preset));
    let presets: Vec<_> = PRESETS.iter().map(|(name, _)| *name).filter(fits).collect();
    detail(format_args!(
        "Presets that fit: {}.",
        if presets.is_empty() { "none".into() } else { presets.join(", ") }
    ));
    let Some((proposed, text)) = capacity.propose() else {
        findings.problem("the link is too slow for any useful schedule", "use another network");
        return None;
    };
    heading("Proposed schedule");
    detail(format_args!("It {}.\n", cost(&proposed, gpus)));
    text.lines().for_each(|line| detail(format!("  {line}").trim_end()));
    Some(text)
}

fn measure(servers: &Servers, index: usize, gpus: u8, findings: &mut Findings) -> Option<Capacity> {
    heading(format_args!("The link to {}", servers.names[index]));
    let found = servers.find(index).map_err(|error| format!("{error:#}")).and_then(|server| {
        probe::measure(
            &server,
            &servers.key,
            evenbeat_core::rate::Rates::both(evenbeat_core::schedule::LOCAL_CEILING),
        )
        .map_err(|error| servers.explain(error))
    });
    let remedy = "check the address, both keys, and any firewall or tunnel on the way";
    let probe::Findings { gpus: summaries, link, .. } =
        found.map_err(|why| findings.problem(why, remedy)).ok()?;
    findings.ok("the keys and the protocol's version match");
    let offered = summaries.len();
    if offered < gpus.into() {
        findings.problem(
            format_args!("GPUs: {offered}"),
            format_args!("start it with `--gpus {gpus}`"),
        );
    } else {
        findings.ok(format_args!("GPUs: {offered}, whose kernels passed their self-test"));
    }
    super::gpus::describe(&summaries).for_each(|line| findings.ok(line));
    let Some(probe::LinkFindings { round_trip, rates, .. }) = link else {
        findings
            .note("the server is busy, and a flood would disturb it", "try again when it is free");
        return None;
    };
    findings.ok(format_args!("a round trip takes {round_trip:.1?}"));
    let rates = [rates.up, rates.down].map(|rate| rate.0 as f64 / 8.0);
    let [up, down] = rates.map(|rate| rate * 8e-6);
    findings
        .ok(format_args!("one connection carries {up:.1} Mb/s up and {down:.1} Mb/s down at once"));
    Some(Capacity { rates, round_trip })
}

fn cost(schedule: &Schedule, gpus: usize) -> String {
    let lane = schedule.data(Direction::Up);
    let upload =
        Duration::from_secs_f64(lane.interval.as_secs_f64() * 1e9 / f64::from(lane.record));
    format!("sends {}, and uploads a GB in {upload:.1?}", traffic(schedule, gpus))
}
