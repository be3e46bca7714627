//! `evenbeat bench`: the same work on one GPU, directly and through a session, by turns.

mod cipher;
mod graphs;
mod native;
mod table;
mod work;

use std::io::{self, Write};
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Result, ensure};
use evenbeat::{Mode, Options, Session};
use evenbeat_core::rate::Rates;
use evenbeat_core::schedule::{parse_duration, parse_size};
use evenbeat_graph_workload::{ROUNDS_PER_CHECK, Remote, Runner};
use evenbeat_runtime::relay::{LONGEST_DELAY, Relay};
use evenbeat_runtime::{oversleeps, take_lateness};

use self::graphs::Graphs;
use self::native::Native;
use self::table::{Figure, Table, Unit};
use self::work::Copies;
use super::backend::{Backend, GpuArgs};
use super::local::{LOOPBACK, LocalServer};
use super::speed::{self, SpeedArgs, both_ways, machines_like_this};

/// Of the JSON.
const VERSION: u32 = 1;
/// The graph, its reverse and all the algorithms' arrays take less than this.
const BYTES_PER_NODE: u64 = 128;
const RECORD_BYTES: u32 = 1 << 20;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    gpu: GpuArgs,
    /// How much to hide: baseline, batched, wire, managed or encrypted
    #[arg(long, default_value_t)]
    mode: Mode,
    #[command(flatten)]
    speed: SpeedArgs,
    /// Add this round trip, with a relay
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    round_trip: Option<Duration>,
    /// Run only these parts, with commas between
    #[arg(long, value_name = "PARTS", value_delimiter = ',')]
    only: Vec<Part>,
    /// How often to run the work each way [default: 5, or 1 on the simulator]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1000))]
    pairs: Option<u32>,
    /// Nodes in the graph [default: 20 million, or 10,000 on the simulator]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..1 << 30))]
    nodes: Option<u32>,
    /// Rounds of a search for each time that it asks whether it has ended
    #[arg(long, value_name = "N", default_value_t = ROUNDS_PER_CHECK, value_parser = clap::value_parser!(u32).range(1..=65_536))]
    check_every: u32,
    /// Random data to send up and back [default: 2 GiB, or 8 MiB on the simulator]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    data: Option<u64>,
    /// Print JSON on standard output, and the table on standard error
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Part {
    Cipher,
    Copies,
    Launches,
    Graphs,
}

/// What is timed both ways.
struct Work {
    copies: Option<Copies>,
    launches: bool,
    graphs: Option<Graphs>,
}

pub fn main(args: &Args) -> Result<()> {
    let gpu = args.gpu.clone().choose();
    let (pairs, nodes, data, sealed) = match gpu.backend() {
        Backend::Sim => (1, 10_000, 8 << 20, RECORD_BYTES),
        Backend::Hip | Backend::Cuda => (5, 20_000_000, 2 << 30, 256 << 20),
    };
    let pairs = args.pairs.unwrap_or(pairs);
    let nodes = args.nodes.unwrap_or(nodes);
    let data = args.data.unwrap_or(data);
    let (options, rates) = options(args, gpu.backend())?;
    let round_trip = args.round_trip.unwrap_or_default();
    ensure!(round_trip <= 2 * LONGEST_DELAY, "--round-trip is at most {:?}", 2 * LONGEST_DELAY);
    ensure!(data > 0, "--data must not be zero");
    let wants = |part| args.only.is_empty() || args.only.contains(&part);
    if wants(Part::Cipher) {
        // It reserves units in this process.
        gpu.restart_for_driver("bench", args.gpu.backend.is_none())?;
    }
    let mut out: Box<dyn Write> =
        if args.json { Box::new(io::stderr()) } else { Box::new(io::stdout()) };

    let native = Native::open(&gpu)?;
    let info = native.info().clone();
    let mut first = Some(native);
    let mode = args.mode;
    let name = args.speed.schedule().map(|name| name.display().to_string());
    let speed = name.as_ref().map_or_else(
        || format!("at {}", both_ways(rates)),
        |name| format!("on the {name} schedule"),
    );
    writeln!(out, "{}; `{mode}` mode {speed}, over loopback with {round_trip:?} added", info.name)?;
    if gpu.backend() == Backend::Sim {
        writeln!(out, "These figures are the simulator's, and say nothing of any real GPU.")?;
    }
    for (part, needed) in [(Part::Copies, data), (Part::Graphs, u64::from(nodes) * BYTES_PER_NODE)]
    {
        let has = info.arena.len;
        ensure!(!wants(part) || needed <= has, "this needs {needed} bytes, and the GPU has {has}");
    }
    let mut table = Table::default();
    if let Some(whole) = first.take_if(|_| wants(Part::Cipher)) {
        let trials = time_ciphers(whole, &gpu, sealed, pairs, &mut table)?;
        writeln!(
            out,
            "The GPU's AES-256-GCM agrees with the aes-gcm crate on {trials} random keys and lengths."
        )?;
    }
    let mut work = Work {
        copies: wants(Part::Copies).then(|| Copies::prepare(data as usize)),
        launches: wants(Part::Launches),
        graphs: wants(Part::Graphs)
            .then(|| Graphs::prepare(nodes, args.check_every))
            .transpose()?,
    };
    if work.copies.is_some() || work.launches || work.graphs.is_some() {
        for _ in 0..pairs {
            let direct = work.measure(&first.take().map_or_else(|| Native::open(&gpu), Ok)?)?;
            let server = LocalServer::start(gpu.clone(), &[mode])?;
            let address = delayed(server.address, round_trip)?;
            let session =
                Session::connect(address, &server.client_key, server.server_key, options.clone())?;
            let remote = Remote::new(session.gpu())?;
            take_lateness();
            let through = work.measure(&remote)?;
            let lateness = take_lateness();
            session.close()?;
            direct.into_iter().zip(through).for_each(|(direct, ours)| table.add(direct, ours.time));
            lateness.into_iter().for_each(|ours| table.add(oversleep(), ours));
        }
        writeln!(out, "Both ways, all data came back intact and all results match the CPU.")?;
    }

    write!(out, "\n{}", table.text())?;
    if args.json {
        let json = serde_json::json!({
            "version": VERSION,
            "gpu": info.name,
            "mode": mode.to_string(),
            "schedule": name.unwrap_or("derived".into()),
            "up_bits_per_second": rates.up.0,
            "down_bits_per_second": rates.down.0,
            "round_trip_seconds": round_trip.as_secs_f64(),
            "pairs": pairs,
            "rows": table.summaries(),
        });
        writeln!(io::stdout(), "{json:#}")?;
    }
    Ok(())
}

impl Work {
    fn measure(&mut self, gpu: &impl Runner) -> Result<Vec<Figure>> {
        let parts = [
            self.copies.as_mut().map(|copies| copies.measure(gpu)).transpose()?,
            self.launches.then(|| work::launches(gpu)).transpose()?,
            self.graphs.as_ref().map(|graphs| graphs.measure(gpu)).transpose()?,
        ];
        Ok(parts.into_iter().flatten().flatten().collect())
    }
}

/// The options of the session that `run` would have with a server of its own, and its ceiling.
fn options(args: &Args, backend: Backend) -> Result<(Options, Rates)> {
    let mut request = speed::request(args.speed.setting())?;
    request.params.mode = args.mode;
    // A schedule goes to the session as it is, which then takes its server for another machine.
    request.is_local = args.speed.schedule().is_none();
    let rates = request.settle(&machines_like_this(1, backend == Backend::Sim)).ceiling();
    let options = Options::default().mode(args.mode);
    let options = match args.speed.schedule() {
        Some(name) => options.schedule(name)?,
        None => options.rate(&format!("{} b/s/{} b/s", rates.up.0, rates.down.0))?,
    };
    Ok((options, rates))
}

/// On the whole GPU, and then on reserved units. Returns how often it checked the cipher.
fn time_ciphers(
    whole: Native,
    gpu: &GpuArgs,
    len: u32,
    pairs: u32,
    table: &mut Table,
) -> Result<u32> {
    let trials = cipher::check(&whole)?;
    let mut time = |native: Native, len| {
        (0..pairs).try_for_each(|_| {
            let rows = cipher::measure(&native, len)?;
            rows.into_iter().for_each(|(host, ours)| table.add(host, ours));
            anyhow::Ok(())
        })
    };
    time(whole, len)?;
    let reserving = Native::reserving(gpu, None)?;
    if reserving.info().reserved_units > 0 {
        time(reserving, RECORD_BYTES)?;
    }
    Ok(trials)
}

/// The address of a server, with a round trip added. Its relay lasts as long as the process.
fn delayed(server: SocketAddr, round_trip: Duration) -> Result<SocketAddr> {
    if round_trip.is_zero() {
        return Ok(server);
    }
    let relay = Relay::bind(LOOPBACK, vec![server], round_trip / 2)?;
    let address = relay.address()?;
    std::thread::spawn(move || relay.run(drop));
    Ok(address)
}

fn oversleep() -> Figure {
    let time = oversleeps(Duration::from_micros(100), 500)[494];
    Figure { name: "lateness, p99: a bare sleep, and a send".into(), time, unit: Unit::Time }
}
