//! `evenbeat bench`: the same work on one GPU, directly and through a session, in one run.

mod cipher;
mod native;
mod work;

use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use evenbeat::{Mode, Options, Session};
use evenbeat_core::schedule::parse_size;

use self::native::Native;
use self::work::{Figure, Work};
use super::backend::{Backend, GpuArgs};
use super::local::LocalServer;
use crate::workload::Remote;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    gpu: GpuArgs,
    /// How much to hide: baseline, batched, managed or encrypted
    #[arg(long, default_value_t)]
    mode: Mode,
    /// A preset or a TOML file [default: max, or wan on the simulator]
    #[arg(long, value_name = "NAME|FILE")]
    schedule: Option<PathBuf>,
    /// Nodes in the graph [default: 20 million, or 10,000 on the simulator]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..1 << 30))]
    nodes: Option<u32>,
    /// Random data to send up and back [default: 4 GiB, or 8 MiB on the simulator]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    data: Option<u64>,
}

pub fn main(args: &Args) -> Result<()> {
    let gpu = args.gpu.clone().choose();
    let (schedule, nodes, data, sealed) = match gpu.backend() {
        Backend::Sim => ("wan", 10_000, 8 << 20, 1 << 20),
        Backend::Hip | Backend::Cuda => ("max", 20_000_000, 4 << 30, 256 << 20),
    };
    let schedule = args.schedule.clone().unwrap_or(schedule.into());
    let options = Options::default().mode(args.mode).schedule(&schedule)?;
    let mut out = std::io::stdout();

    let native = Native::open(&gpu)?;
    writeln!(
        out,
        "{}; `{}` mode on the {} schedule, over loopback",
        native.name(),
        args.mode,
        schedule.display()
    )?;
    if gpu.backend() == Backend::Sim {
        writeln!(out, "These figures are the simulator's, and say nothing of any real GPU.")?;
    }
    let work = Work::prepare(args.nodes.unwrap_or(nodes), args.data.unwrap_or(data), &native)?;
    let trials = cipher::check(&native)?;
    writeln!(
        out,
        "The GPU's AES-256-GCM agrees with the aes-gcm crate on {trials} random keys and lengths."
    )?;
    let mut rows = cipher::measure(&native, sealed)?;
    let direct = work.measure(&native)?;
    drop(native);

    let server = LocalServer::start(gpu, &[args.mode])?;
    let session = Session::connect(server.address, &server.client_key, server.server_key, options)?;
    let through = work.measure(&Remote::new(session.gpu())?)?;
    writeln!(out, "Both ways, the data came back intact and the graph's results match the CPU.")?;
    rows.extend(direct.into_iter().zip(through).map(|(direct, through)| (direct, through.time)));

    writeln!(out, "\n{:<52} {:>13} {:>13} {:>11}", "work", "native", "evenbeat", "time ratio")?;
    for (Figure { name, time, unit }, ours) in rows {
        let ratio = ours.div_duration_f64(time.max(Duration::from_nanos(1)));
        writeln!(out, "{name:<52} {:>13} {:>13} {ratio:>11.2}", unit.show(time), unit.show(ours))?;
    }
    Ok(session.close()?)
}
