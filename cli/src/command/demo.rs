//! `evenbeat demo`: one search from two secret sources, watched from a relay.

use std::io::Write;
use std::net::SocketAddr;
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use anyhow::{Result, ensure};
use evenbeat::{Error, ErrorKind, Mode, Options, Session};
use evenbeat_core::device::Direction;
use evenbeat_graph_workload::{ArcList, Graph, Remote, Solver, cpu};
use evenbeat_runtime::relay::{Observation, Relay};

use super::backend::GpuArgs;
use super::local::{LOOPBACK, LocalServer};

const SIDE: u32 = 96;
const SOURCES: [(&str, u32); 2] = [("a corner", 0), ("the middle", SIDE * SIDE / 2 + SIDE / 2)];
/// The relay shares this machine with both ends. If it fell behind, the rate would follow that slow link.
const RATE: &str = "10M";
const COLUMNS: usize = 40;
/// A whole number of every period of a derived schedule.
const COLUMN: Duration = Duration::from_millis(60);
/// An emulator or a busy machine may need this, for a search to end within its session.
const WIDEST_COLUMN: Duration = COLUMN.saturating_mul(16);
/// The last packets of a session may reach the relay after it has closed.
const SILENCE: Duration = Duration::from_millis(250);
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
        let search = |column: Duration, source| {
            let length = column * (COLUMNS as u32 + 2);
            search(&server, (address, &observations), (mode, length), &graph, source)
        };
        // Without padding, the session is over in a blink.
        let mut column = if mode.pads_wire() { COLUMN } else { COLUMN / 20 };
        while let Err(error) = compare(mode, column, search) {
            let kind = error.downcast_ref().map(Error::kind);
            if kind != Some(ErrorKind::Ended) || column >= WIDEST_COLUMN {
                return Err(error);
            }
            writeln!(out, "This machine needs longer, so both searches get twice the time.")?;
            column *= 2;
        }
    }
    Ok(())
}

/// Shows what the relay saw of the search from each source.
fn compare(
    mode: Mode,
    column: Duration,
    search: impl Fn(Duration, u32) -> Result<Vec<Observation>>,
) -> Result<()> {
    let mut out = std::io::stdout();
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
        let seen = search(column, source)?;
        let [up, down] = [Direction::Up, Direction::Down].map(|way| {
            seen.iter().filter(|seen| seen.direction == way).map(|seen| seen.bytes).sum::<usize>()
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
    let verdict = if same { "the same for both" } else { "different, so it can tell them apart" };
    writeln!(out, "Both results match the CPU. What the observer saw is {verdict}.")?;
    ensure!(
        same == mode.pads_wire(),
        "that is not what `{mode}` mode should give, unless this machine is so busy that its relay made a slow link"
    );
    Ok(())
}

/// Returns what the relay saw of it. With padding, the session has that length.
fn search(
    server: &LocalServer,
    (relay, observations): (SocketAddr, &Receiver<Observation>),
    (mode, length): (Mode, Duration),
    graph: &Graph,
    source: u32,
) -> Result<Vec<Observation>> {
    let options = Options::default().mode(mode).rate(RATE)?;
    let options = if mode.pads_wire() { options.duration(length) } else { options };
    let session = Session::connect(relay, &server.client_key, server.server_key, options)?;
    let mut seen: Vec<_> = observations.try_iter().collect();
    let start = handshake_end(&seen).filter(|_| mode.pads_wire());
    let levels = Solver::new(&Remote::new(session.gpu())?, graph)?.bfs(source)?;
    ensure!(
        cpu::first_difference(&levels, &cpu::bfs(graph, source)).is_none(),
        "the GPU's result differs from the CPU's"
    );
    session.close()?;
    seen.extend(std::iter::from_fn(|| observations.recv_timeout(SILENCE).ok()));
    seen.retain(|seen| Some(seen.time) > start);
    seen.sort_by_key(|seen| seen.time);
    Ok(seen)
}

/// When the server gave its last answer, among what was seen until a session began.
///
/// With padding the handshake measures the link, with more packets or fewer as the machine's load has it.
/// That is over before the session has a program, so it cannot depend on one.
fn handshake_end(seen: &[Observation]) -> Option<Duration> {
    let is_answer =
        |seen: &&Observation| seen.direction == Direction::Down && seen.datagram_bytes.is_none();
    seen.iter().filter(is_answer).map(|seen| seen.time).max()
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
