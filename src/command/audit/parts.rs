//! `evenbeat audit-part`: an audit's server and its relay, each in a process of its own, on
//! loopback. Not for users.
//!
//! A part prints one line that says how to reach it, and ends when its standard input closes.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader};
use std::net::SocketAddr;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use evenbeat::{Mode, PublicKey, SecretKey};
use evenbeat_audit::trace::Channel;
use evenbeat_runtime::relay::{Relay, Sighting};
use evenbeat_runtime::server::{Config, Server};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::recorder::{Recorder, now};
use crate::command::local::LOOPBACK;
use crate::command::myself;

/// With fewer cores than this, the processes share them all.
const CORES_TO_DIVIDE: usize = 8;

#[derive(clap::Subcommand)]
pub enum Args {
    Server {
        client: PublicKey,
        mode: Mode,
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
        Args::Server { client, mode, worker: args } => {
            let worker = Box::new(move |_| {
                let mut worker = myself("worker");
                worker.args(&args);
                worker
            });
            let (key, clients, modes) = (SecretKey::generate(), vec![client], vec![mode]);
            let public = key.public();
            let server = Server::bind(LOOPBACK, Config { key, clients, modes, gpus: 1, worker })?;
            println!("{} {public}", server.address()?);
            let monitor = server.monitor();
            std::thread::spawn(move || server.run());
            await_end()?;
            monitor.wait_until_idle();
        }
        Args::Relay { to, record } => {
            let relay = Relay::bind(LOOPBACK, vec![to], Duration::ZERO)?;
            let recorder = Recorder::create(&record)?;
            println!("{}", relay.address()?);
            let pen = recorder.pen().clone();
            let observe = move |Sighting { connection, direction, bytes, .. }| {
                pen.note(now(), Channel::Wire(connection as u8, direction), bytes, Duration::ZERO)
            };
            std::thread::spawn(move || relay.run(observe));
            await_end()?;
        }
    }
    Ok(())
}

/// Dropping it ends the process, and waits for it to complete its files.
pub struct Part(Child);

impl Part {
    pub fn command(part: &str) -> Command {
        let mut command = myself("audit-part");
        // In a group of its own, it does not get the terminal's Ctrl-C.
        command.arg(part).stdin(Stdio::piped()).stdout(Stdio::piped()).process_group(0);
        command
    }

    /// Also returns its line.
    pub fn start(command: &mut Command) -> Result<(Self, String)> {
        let (mut part, mut line) = (Self(command.spawn()?), String::new());
        BufReader::new(part.0.stdout.take().context("it has no output")?).read_line(&mut line)?;
        ensure!(line.pop() == Some('\n'), "it ended at once");
        Ok((part, line))
    }
}

impl Drop for Part {
    fn drop(&mut self) {
        let _ = self.0.wait();
    }
}

/// The cores that this process may use, divided as three machines would divide them. Otherwise the
/// program's load would reach the relay and the server as it cannot in a deployment.
pub struct Cores(Vec<usize>);

#[derive(Clone, Copy)]
pub enum Machine {
    Client,
    Relay,
    Server,
}

impl Cores {
    pub fn allowed() -> io::Result<Self> {
        let set = sched_getaffinity(None)?;
        Ok(Self((0..CpuSet::MAX_CPU).filter(|&core| set.is_set(core)).collect()))
    }

    /// Moves this thread, and so all that it starts from now on.
    pub fn enter(&self, machine: Machine) -> io::Result<()> {
        let mut set = CpuSet::new();
        self.of(machine).iter().for_each(|&core| set.set(core));
        Ok(sched_setaffinity(None, &set)?)
    }

    pub fn describe(&self) -> String {
        let [client, relay, server] =
            [Machine::Client, Machine::Relay, Machine::Server].map(|each| self.of(each).len());
        match self.0.len() {
            shared @ ..CORES_TO_DIVIDE => format!("{shared}, shared by all processes"),
            _ => format!(
                "{client} for the client and program, {relay} for the relay, {server} for the server"
            ),
        }
    }

    fn of(&self, machine: Machine) -> &[usize] {
        let (all, end) = (self.0.len(), self.0.len() * 3 / 8);
        match machine {
            _ if all < CORES_TO_DIVIDE => &self.0,
            Machine::Client => &self.0[..end],
            Machine::Relay => &self.0[end..all - end],
            Machine::Server => &self.0[all - end..],
        }
    }
}
