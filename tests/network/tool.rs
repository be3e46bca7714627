//! The network tests' emulated link, for benchmarks.
//!
//! ```sh
//! cargo build --release --bin evenbeat --example network
//! target/release/examples/network copies
//! target/release/examples/network --link delay=25ms --at 10s:rate=10M run 'SERVER...' 'CLIENT...'
//! ```

// The tests use the rest of these modules.
#![allow(dead_code)]

mod bench;
mod conditions;
mod emulator;
mod link;
mod namespace;
mod packet;
mod process;
mod server;

use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clap::{Parser, Subcommand};

use crate::link::{CLIENT, Link, SERVER};
use crate::process::Process;

/// The syntax that [`conditions::change`] takes.
const SETTINGS: &str = "\
Settings are KEY=VALUE, joined by commas. Each holds both ways, unless its key starts with `up.`
(to the server) or `down.`:
  delay=25ms     one way
  jitter=2ms     the most that is added to the delay or taken off
  reorder=on     lets jitter reorder packets
  loss=1%  duplicate=1%  damage=1%
  rate=15M       bits a second with Ethernet's header, or `any`
  buffer=50ms    the drop-tail queue before that rate
  mtu=1280       larger packets vanish, and new TCP connections are clamped to it
  udp=off        drops all UDP
  nat=1          the client's UDP ports are mapped anew whenever this changes, from 0 to 255";

/// Runs commands or benchmarks in two network namespaces, across an emulated link.
#[derive(Parser)]
#[command(after_help = SETTINGS)]
struct Arguments {
    /// The link's settings. Each benchmark has a default.
    #[arg(long, global = true, value_name = "SETTINGS")]
    link: Option<String>,
    /// Changes them after some time. It may be given several times.
    #[arg(long, global = true, value_name = "TIME:SETTINGS", value_parser = change)]
    at: Vec<(Duration, String)>,
    /// The seed of the link's faults.
    #[arg(long, global = true, default_value_t = 1)]
    seed: u64,
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// Runs a shell command at each end, until the client's ends. Both have $SERVER and $CLIENT.
    Run {
        server: String,
        client: String,
        /// Starts the client only when the server has printed these words.
        #[arg(long, value_name = "WORDS")]
        ready: Option<String>,
    },
    /// Measures a large copy each way, and a module, at 50 ms with 1% loss.
    Copies,
    /// Measures a wait against the round trip, at 50 ms.
    Waits,
    /// Measures what a CUBIC flow keeps beside a session, at 40 ms and 50 Mb/s up.
    Cubic {
        #[arg(long, default_value = "60s", value_parser = humantime::parse_duration)]
        time: Duration,
    },
    #[command(hide = true)]
    Job { job: bench::Job },
}

fn main() -> Result<ExitCode> {
    let Arguments { link, at, seed, action } = Arguments::parse();
    let start = |default| start_link(link.as_deref().unwrap_or(default), at.clone(), seed);
    let measure = |default, benchmark: &dyn Fn(&Link) -> Result<()>| {
        let link = start(default)?;
        let outcome = benchmark(&link);
        eprint!("{link}");
        outcome.map(|()| ExitCode::SUCCESS)
    };
    match action {
        Action::Run { server, client, ready } => run(&*start("")?, &server, &client, ready),
        Action::Copies => measure("delay=25ms,loss=1%", &bench::copies),
        Action::Waits => measure("delay=25ms", &bench::waits),
        Action::Cubic { time } => {
            measure("delay=20ms,up.rate=50M,buffer=40ms", &|link| bench::cubic(link, time))
        }
        Action::Job { job } => job.run().map(|()| ExitCode::SUCCESS),
    }
}

fn change(text: &str) -> Result<(Duration, String)> {
    let (time, settings) = text.split_once(':').context("it has no colon")?;
    conditions::change(&mut Default::default(), settings)?;
    Ok((humantime::parse_duration(time)?, settings.into()))
}

fn start_link(
    settings: &str,
    mut changes: Vec<(Duration, String)>,
    seed: u64,
) -> Result<Arc<Link>> {
    namespace::prepare()?;
    let link = Arc::new(Link::new(settings, seed)?);
    let changing = link.clone();
    let start = Instant::now();
    changes.sort_by_key(|&(time, _)| time);
    std::thread::spawn(move || {
        for (time, settings) in changes {
            std::thread::sleep(time.saturating_sub(start.elapsed()));
            changing.emulator().change(&settings).expect("the settings were checked");
        }
    });
    Ok(link)
}

fn run(link: &Link, server: &str, client: &str, ready: Option<String>) -> Result<ExitCode> {
    let shell = |namespace: &namespace::Namespace, line: &str| {
        let mut command = namespace.command("sh");
        command
            .args(["-c", line])
            .env("SERVER", SERVER.to_string())
            .env("CLIENT", CLIENT.to_string());
        command
    };
    // With `exec`, the process that we end is the server's own.
    let mut server = Process::start(shell(&link.server, &format!("exec {server}")))?;
    if let Some(words) = ready {
        server.await_words(&words)?;
    }
    let status = shell(&link.client, client).status()?;
    eprint!("the server said:\n{}{link}", server.said());
    Ok(status.code().map_or(ExitCode::FAILURE, |code| ExitCode::from(code as u8)))
}
