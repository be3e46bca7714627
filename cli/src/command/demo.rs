//! `evenbeat demo`: one search from two secret sources, watched from a relay.

use std::io::Write;
use std::net::SocketAddr;
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Result, ensure};
use evenbeat::{Mode, Options, Session};
use evenbeat_core::device::Direction;
use evenbeat_graph_workload::{ArcList, Graph, Remote, Solver, cpu};
use evenbeat_runtime::relay::{Observation, Relay};

use super::backend::GpuArgs;
use super::local::{LOOPBACK, LocalServer};

const SIDE: u32 = 96;
const SOURCES: [(&str, u32); 2] = [("a corner", 0), ("the middle", SIDE * SIDE / 2 + SIDE / 2)];
const COLUMNS: usize = 40;
/// A whole number of every period of the default schedule.
const COLUMN: Duration = Duration::from_millis(60);
const BARS: [char; 7] = [' ', '▁', '▂', '▃', '▄', '▅', '▆'];

pub fn main() -> Result<()> {
    let server = LocalServer::start(GpuArgs::default(), &[Mode::Baseline, Mode::Encrypted])?;
    let relay = Relay::bind(LOOPBACK, vec![server.address], Duration::ZERO)?;
    let address = relay.address()?;
    let (observer, observations) = mpsc::channel();
    std::thread::spawn(move || {
        relay.run(move |observation| observer.send(observation).unwrap_or(()))
    });
    let graph = Graph::new(&ArcList::road_grid(SIDE * SIDE), false);

    let mut out = std::io::stdout();
    writeln!(
        out,
        "A breadth-first search of {} road junctions, on the simulated GPU.",
        graph.nodes
    )?;
    writeln!(
        out,
        "Where it starts is the secret. A relay with no key notes the size and time of all it passes."
    )?;
    for mode in [Mode::Baseline, Mode::Encrypted] {
        // Without padding, the session is over in a blink.
        let column = if mode.is_padded() { COLUMN } else { COLUMN / 20 };
        let seconds = (column * COLUMNS as u32).as_secs_f64();
        writeln!(
            out,
            "\n{mode:<16} {:COLUMNS$}  {:>10} {:>10}",
            format!(" traffic in the first {seconds} s"),
            "bytes up",
            "bytes down"
        )?;
        let mut totals = Vec::new();
        for (name, source) in SOURCES {
            search(&server, address, mode, &graph, source)?;
            let seen: Vec<_> = observations.try_iter().collect();
            let [up, down] = [Direction::Up, Direction::Down].map(|way| {
                seen.iter()
                    .filter(|seen| seen.direction == way)
                    .map(|seen| seen.bytes)
                    .sum::<usize>()
            });
            writeln!(
                out,
                "{:<16} |{}| {up:>10} {down:>10}",
                format!("from {name}"),
                timeline(&seen, column)
            )?;
            totals.push((up, down));
        }
        let same = totals[0] == totals[1];
        let verdict =
            if same { "the same for both" } else { "different, so it can tell them apart" };
        writeln!(out, "Both results match the CPU. What the observer saw is {verdict}.")?;
        ensure!(same == mode.is_padded(), "that is not what `{mode}` mode should give");
    }
    Ok(())
}

fn search(
    server: &LocalServer,
    relay: SocketAddr,
    mode: Mode,
    graph: &Graph,
    source: u32,
) -> Result<()> {
    let options = Options::default().mode(mode);
    let options =
        if mode.is_padded() { options.duration(COLUMN * (COLUMNS as u32 + 2)) } else { options };
    let session = Session::connect(relay, &server.client_key, server.server_key, options)?;
    let levels = Solver::new(&Remote::new(session.gpu())?, graph)?.bfs(source)?;
    ensure!(
        cpu::first_difference(&levels, &cpu::bfs(graph, source)).is_none(),
        "the GPU's result differs from the CPU's"
    );
    Ok(session.close()?)
}

/// Bytes in each column, on a scale on which each bar is ten times the one before.
fn timeline(seen: &[Observation], column: Duration) -> String {
    let start = seen.first().map_or(Duration::ZERO, |first| first.time);
    let mut bytes = [0; COLUMNS];
    for observation in seen {
        let index = observation.time.saturating_sub(start).div_duration_f64(column) as usize;
        if let Some(bytes) = bytes.get_mut(index) {
            *bytes += observation.bytes;
        }
    }
    bytes
        .iter()
        .map(|&bytes| BARS[((bytes as f64).log10().round() as usize).min(BARS.len() - 1)])
        .collect()
}
