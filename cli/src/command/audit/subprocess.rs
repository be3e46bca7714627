//! `evenbeat audit-subprocess`: an audit's server and any relay, each in a process of its own, on
//! loopback. Not for users.
//!
//! Each prints one line that says how to reach it, and ends when its standard input closes.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader};
use std::net::{SocketAddr, SocketAddrV4};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use evenbeat::{Mode, PublicKey, SecretKey};
use evenbeat_audit::observers::capture::Capture;
use evenbeat_audit::observers::recorder::{Recorder, now};
use evenbeat_audit::trace::Channel;
use evenbeat_runtime::relay::{Observation, Relay};
use evenbeat_runtime::server::{Config, GpuSummary, Server};
use rustix::process::Pid;

use crate::command::local::LOOPBACK;
use crate::command::{myself, spawn};

#[derive(clap::Subcommand)]
pub enum Args {
    Server {
        client: PublicKey,
        mode: Mode,
        /// Record its packets in this file.
        #[arg(long)]
        capture: Option<PathBuf>,
        /// Its GPU is the simulator.
        #[arg(long)]
        simulated: bool,
        /// The worker's arguments.
        #[arg(last = true)]
        worker: Vec<OsString>,
    },
    Relay {
        to: SocketAddr,
        record: PathBuf,
    },
}

pub fn main(args: Args) -> Result<()> {
    let await_end = || io::copy(&mut io::stdin(), &mut io::sink());
    match args {
        Args::Server { client, mode, capture, simulated, worker: args } => {
            let worker = Box::new(move |_| {
                let mut worker = myself("worker");
                worker.args(&args);
                worker
            });
            let key = SecretKey::generate();
            let clients = vec![client];
            let modes = vec![mode];
            let public = key.public();
            let gpus = GpuSummary::unopened(1, simulated);
            let server = Server::bind(LOOPBACK, Config { key, clients, modes, gpus, worker })?;
            let address = SocketAddrV4::new(LOOPBACK.0, server.address()?.port());
            let capture = capture.map(|path| Capture::start(address, &path)).transpose();
            let _capture = capture.context("cannot capture its packets")?;
            println!("{address} {public}");
            let monitor = server.monitor();
            spawn(move || server.run())?;
            await_end()?;
            monitor.wait_until_idle();
        }
        Args::Relay { to, record } => {
            let relay = Relay::bind(LOOPBACK, vec![to], Duration::ZERO)?;
            let recorder = Recorder::create(&record)?;
            println!("{}", relay.address()?);
            let handle = recorder.handle().clone();
            spawn(move || {
                // The relay's times count from a moment later, which moves all of them alike.
                let start = now();
                relay.run(move |seen| {
                    handle.note(start + seen.time, channel(&seen), seen.bytes, Duration::ZERO)
                })
            })?;
            await_end()?;
        }
    }
    Ok(())
}

fn channel(seen: &Observation) -> Channel {
    match seen.datagram_bytes {
        Some(_) => Channel::Datagrams(seen.direction),
        None => Channel::Wire(seen.connection as u8, seen.direction),
    }
}

/// Dropping it ends the process, and waits for it to complete its files.
pub struct Subprocess(Child);

impl Subprocess {
    pub fn command(part: &str) -> Command {
        let mut command = myself("audit-subprocess");
        // In a group of its own, it does not get the terminal's Ctrl-C.
        command.arg(part).stdin(Stdio::piped()).stdout(Stdio::piped()).process_group(0);
        command
    }

    /// Also returns its line.
    pub fn start(command: &mut Command) -> Result<(Self, String)> {
        let mut part = Self(command.spawn()?);
        let mut line = String::new();
        BufReader::new(part.0.stdout.take().context("it has no output")?).read_line(&mut line)?;
        ensure!(line.pop() == Some('\n'), "it ended at once");
        Ok((part, line))
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.0)
    }
}

impl Drop for Subprocess {
    fn drop(&mut self) {
        let _ = self.0.wait();
    }
}
