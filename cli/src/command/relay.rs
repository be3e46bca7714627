//! `evenbeat relay`.

use std::fs::File;
use std::io::Write;
use std::net::ToSocketAddrs;
use std::path::PathBuf;
use std::sync::Once;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use evenbeat_core::device::Direction;
use evenbeat_core::schedule::parse_duration;
use evenbeat_runtime::relay::{LONGEST_DELAY, Observation, Relay};

/// A later version of the format will have other columns, or more at the end.
const TRACE_HEADER: &str = "microseconds,connection,direction,bytes\n";

#[derive(clap::Args)]
pub struct Args {
    /// The address and port to listen on, for TCP and UDP
    #[arg(long, value_name = "ADDR")]
    listen: String,
    /// The server
    #[arg(long, value_name = "ADDR")]
    to: String,
    /// Hold all bytes back for this long, in each direction
    #[arg(long, value_name = "TIME", value_parser = parse_duration, default_value = "0s")]
    delay: Duration,
    /// Write the size and time of all that passes to a CSV file
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
}

pub fn main(Args { listen, to, delay, trace }: Args) -> Result<()> {
    super::logging::start_for_service()?;
    evenbeat_ipc::ulimit::allow_all_descriptors();
    ensure!(delay <= LONGEST_DELAY, "--delay is at most {LONGEST_DELAY:?}");
    let to = to.to_socket_addrs().with_context(|| format!("cannot resolve {to}"))?.collect();
    let relay =
        Relay::bind(&listen, to, delay).with_context(|| format!("cannot listen on {listen}"))?;
    let create = |path: PathBuf| {
        let file = File::create(&path)
            .and_then(|mut file| file.write_all(TRACE_HEADER.as_bytes()).map(|()| file));
        file.with_context(|| format!("cannot write {}", path.display()))
    };
    let trace = trace.map(create).transpose()?;
    let complaint = Once::new();
    say!("listening on {}", relay.address()?);
    relay.run(move |seen @ Observation { time, connection, direction, .. }| {
        let Some(mut file) = trace.as_ref() else { return };
        let direction = if direction == Direction::Up { "up" } else { "down" };
        let mut rows = Vec::new();
        for bytes in seen.sizes() {
            let _ = writeln!(rows, "{},{connection},{direction},{bytes}", time.as_micros());
        }
        // In one write, so that the file is whole however the relay is stopped.
        if let Err(error) = file.write_all(&rows) {
            complaint.call_once(|| say!("warning: the trace is incomplete: {error}"));
        }
    })
}
