//! One machine's cores, divided as the machines of a deployment would divide them. Otherwise the
//! program's load would reach the relay and the server as it cannot there.

use std::io;

use rustix::thread::{CpuSet, sched_setaffinity};

use crate::observers::packets::Packets;

/// The cores that this process may use.
pub struct Machines {
    /// The CPUs of each core.
    cores: Vec<Vec<usize>>,
    /// Why the wire is watched by a relay, if it is.
    pub no_capture: Option<io::Error>,
}

/// One share of the cores.
#[derive(Clone, Copy)]
pub enum Machine {
    /// The client and the program.
    Client,
    /// The relay that watches the wire, where packets cannot be captured.
    Relay,
    /// The server and its worker.
    Server,
}

impl Machines {
    /// Looks at this machine.
    pub fn find() -> io::Result<Self> {
        let cores = evenbeat_runtime::cores::allowed_cores()?;
        Ok(Self { cores, no_capture: Packets::open().err() })
    }

    /// Moves this thread, and so all that it starts from now on.
    pub fn enter(&self, machine: Machine) -> io::Result<()> {
        let mut set = CpuSet::new();
        self.of(machine).iter().flatten().for_each(|&cpu| set.set(cpu));
        Ok(sched_setaffinity(None, &set)?)
    }

    /// Says how the cores are divided. Trials that differ in this cannot be compared.
    pub fn describe(&self) -> String {
        let [client, relay, server] = [Machine::Client, Machine::Relay, Machine::Server]
            .map(|each| self.of(each).iter().flatten().count());
        match (self.is_divided(), self.no_capture.is_some()) {
            (false, false) => format!("{client}, shared by the client, program and server"),
            (false, true) => format!("{client}, shared by the client, program, relay and server"),
            (true, false) => {
                format!("{client} for the client and program, {server} for the server")
            }
            (true, true) => format!(
                "{client} for the client and program, {server} for the server, {relay} for a relay"
            ),
        }
    }

    /// Whether a [description](Self::describe) is of machines on which a relay watches the wire.
    pub(crate) fn has_relay(description: &str) -> bool {
        description.contains("relay")
    }

    /// Each end needs a core for its clock and one for the rest.
    fn is_divided(&self) -> bool {
        self.each_end() >= 2
    }

    fn each_end(&self) -> usize {
        self.cores.len() * if self.no_capture.is_some() { 3 } else { 4 } / 8
    }

    fn of(&self, machine: Machine) -> &[Vec<usize>] {
        let all = self.cores.len();
        let end = self.each_end();
        match machine {
            _ if !self.is_divided() => &self.cores,
            Machine::Client => &self.cores[..end],
            Machine::Relay => &self.cores[end..all - end],
            Machine::Server => &self.cores[all - end..],
        }
    }
}
