//! The checks of the links to servers, and what a session would send on them.

use std::time::Duration;

use evenbeat_core::params::SessionParams;
use evenbeat_core::rate::{LOW_RATE, Rate, Rates};
use evenbeat_core::schedule::LOCAL_CEILING;
use evenbeat_runtime::client::{Machines, SessionRequest, Speed};
use evenbeat_runtime::probe::{self, LinkFindings};

use super::{Findings, detail, heading};
use crate::command::servers::Servers;
use crate::command::speed::{
    CONTENT, both_ways, hourly_cost, is_below, is_udp_blocked, lowering, shortfall, total, traffic,
    transport_name,
};

const IF_UNREACHABLE: &str = "check the address, both keys, and any firewall or tunnel on the way";

/// Returns the rates that a session would get on the slowest link, if all could be measured.
pub(super) fn check(
    request: &SessionRequest,
    servers: &Servers,
    here: Machines,
    findings: &mut Findings,
) -> Option<Rates> {
    let asked = request.ceiling(&here);
    let widest = Rates::both(asked.up.max(asked.down).max(LOCAL_CEILING));
    let inspect = |index| inspect(servers, index, request.params.gpus, widest, findings);
    let offers: Vec<_> = (0..servers.names.len()).map(inspect).collect();
    let server_cpus = offers.iter().flatten().map(|offer| offer.cpus).min();
    let machines = Machines { server_cpus: server_cpus.unwrap_or(here.server_cpus), ..here };
    let ceiling = request.settle(&machines).ceiling();

    heading("A session");
    // The route depends on the ceiling, so each link is tried again as a session would try it.
    let try_link = |(index, offer): (usize, &Option<probe::Findings>)| {
        offer.as_ref()?.link?;
        let link = measure(servers, index, ceiling, findings)?.link?;
        judge(servers, index, link, ceiling, findings);
        Some(link.rates.least(ceiling))
    };
    let links: Vec<_> = offers.iter().enumerate().map(try_link).collect();
    let links: Option<Vec<_>> = links.into_iter().collect();
    describe(request, &machines, links.as_deref(), findings);
    links?.into_iter().reduce(Rates::least)
}

/// Says what a session would send, on links that carry these rates if they are known.
pub(super) fn describe(
    request: &SessionRequest,
    machines: &Machines,
    links: Option<&[Rates]>,
    findings: &Findings,
) {
    let params = request.settle(machines);
    let for_all = |rates| total(std::iter::repeat_n(rates, machines.servers));
    let ceiling = for_all(params.ceiling());
    if let Some(words) = lowering(request.speed, for_all(request.ceiling(machines)), ceiling) {
        findings.note(words, "give a lower `--rate`, or use machines with more cores");
    }
    let rates = links.map_or(ceiling, |links| total(links.iter().copied()));
    let slowest = links.into_iter().flatten().fold(params.ceiling(), |least, &it| least.least(it));
    let what = format!(
        "it sends {}, {}, and uploads a GB in {}",
        both_ways(rates),
        traffic(rates, request.is_local && !machines.is_simulated),
        in_words(upload_time(&params, slowest.up))
    );
    match (links, request.is_local) {
        (Some(_), _) => findings.ok(what),
        (None, true) => findings.note(
            format_args!("with a server of its own, {what}"),
            "with --server, doctor tries the link and says what it carries",
        ),
        (None, false) => findings.note(what, "whether the link carries that is unknown"),
    }
    if params.leak_bits > 0 {
        let low = for_all(Rates::both(LOW_RATE)).least(rates);
        detail(format_args!(
            "While --leak-bits holds the rate low, it sends {}.",
            hourly_cost(low)
        ));
    }
    let is_at_ceiling = !is_below(rates.up, ceiling.up) && !is_below(rates.down, ceiling.down);
    if request.speed == Speed::Default && links.is_some() && is_at_ceiling {
        detail(
            "`--rate` changes the ceiling. Large copies speed up with it, and so does the cost.",
        );
    }
}

/// Checks a server, and finds the most that the link to it carries.
fn inspect(
    servers: &Servers,
    index: usize,
    gpus: u8,
    widest: Rates,
    findings: &mut Findings,
) -> Option<probe::Findings> {
    heading(format_args!("The link to {}", servers.names[index]));
    let found = measure(servers, index, widest, findings)?;
    findings.ok("the keys and the protocol's version match");
    let offered = found.gpus.len();
    if offered < gpus.into() {
        findings.problem(
            format_args!("GPUs: {offered}"),
            format_args!("start it with `--gpus {gpus}`"),
        );
    } else {
        findings.ok(format_args!("GPUs: {offered}, whose kernels passed their self-test"));
    }
    super::gpus::describe(&found.gpus).for_each(|line| findings.ok(line));
    match found.link {
        Some(LinkFindings { round_trip, transport, rates }) => {
            findings.ok(format_args!("a round trip takes {round_trip:.1?}"));
            let [up, down] = [rates.up, rates.down].map(|rate| {
                let is_limit = is_below(rate, transport.limit(widest.up));
                format!("{}{rate}", if is_limit { "" } else { "at least " })
            });
            let transport = transport_name(transport);
            findings
                .ok(format_args!("it carries {up} up and {down} down at once, over {transport}"));
        }
        None => findings
            .note("the server is busy, and a test would disturb it", "try again when it is free"),
    }
    Some(found)
}

fn measure(
    servers: &Servers,
    index: usize,
    ceiling: Rates,
    findings: &mut Findings,
) -> Option<probe::Findings> {
    let found = servers.find(index).map_err(|error| format!("{error:#}")).and_then(|server| {
        probe::measure(&server, &servers.key, ceiling).map_err(|error| servers.explain(error))
    });
    found.map_err(|why| findings.problem(why, IF_UNREACHABLE)).ok()
}

fn judge(servers: &Servers, index: usize, link: LinkFindings, ceiling: Rates, findings: &Findings) {
    let name = &servers.names[index];
    let (way, why) = match servers.through(index) {
        Some(command) => (format!("through `{command}`"), "it cannot be dialled"),
        None => (format!("over {}", transport_name(link.transport)), "UDP does not pass"),
    };
    match servers.udp_advice(index).filter(|_| is_udp_blocked(link.transport, ceiling)) {
        Some(advice) => findings.note(format_args!("it reaches {name} {way}, since {why}"), advice),
        None => findings.ok(format_args!("it reaches {name} {way}")),
    }
    if let Some(short) = shortfall(link.rates, ceiling) {
        findings.note(
            format_args!("the link to {name} carries {short}"),
            "a session slows to that by itself; a lower `--rate` leaves room for other traffic",
        );
    }
}

/// To one GPU. The lane of a preset or a file may be slower than the wire.
fn upload_time(params: &SessionParams, wire: Rate) -> Duration {
    let lane = Rate::of(params.schedule.up.record.into(), params.schedule.up.interval);
    lane.min(Rate((wire.0 as f64 * CONTENT) as u64)).time_for(1_000_000_000)
}

fn in_words(time: Duration) -> String {
    match time.as_secs_f64() {
        seconds @ ..120.0 => format!("{seconds:.1} s"),
        seconds @ ..7200.0 => format!("{:.0} minutes", seconds / 60.0),
        seconds => format!("{:.0} hours", seconds / 3600.0),
    }
}
