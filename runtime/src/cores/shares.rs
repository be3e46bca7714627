//! How the sessions of one machine learn which CPUs the others' clocks have.
//!
//! A share of a CPU is an abstract socket's name, which one process can hold at a time. The kernel
//! gives it back when that process ends, however it does.

use std::io::{self, Cursor, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

/// The shares of one CPU, and so the most clocks that can be on it.
pub(super) const PER_CPU: usize = 4;

/// The shares of a machine, as one who chooses among them sees them.
pub(super) trait Claims {
    /// How many of a CPU's shares are held, by anyone.
    fn taken(&self, cpu: usize) -> usize;

    /// Takes `count` of a CPU's shares, or none. Says whether it did.
    fn take(&mut self, cpu: usize, count: usize) -> bool;
}

pub(super) struct Shares {
    /// It never sends. Whether it can be connected to a name says whether that is held.
    probe: UnixDatagram,
}

struct Claiming<'a> {
    shares: &'a Shares,
    held: &'a mut Vec<UnixDatagram>,
}

impl Shares {
    pub(super) fn new() -> io::Result<Self> {
        Ok(Self { probe: UnixDatagram::unbound()? })
    }

    pub(super) fn taken(&self, cpu: usize) -> usize {
        names(cpu).filter(|name| self.probe.connect_addr(name).is_ok()).count()
    }

    /// What is taken through it lasts as long as its sockets in `held`.
    pub(super) fn claiming<'a>(&'a self, held: &'a mut Vec<UnixDatagram>) -> impl Claims {
        Claiming { shares: self, held }
    }
}

impl Claims for Claiming<'_> {
    fn taken(&self, cpu: usize) -> usize {
        self.shares.taken(cpu)
    }

    fn take(&mut self, cpu: usize, count: usize) -> bool {
        let bound = names(cpu).filter_map(|name| UnixDatagram::bind_addr(&name).ok());
        let bound: Vec<_> = bound.take(count).collect();
        let is_whole = bound.len() == count;
        self.held.extend(bound.into_iter().filter(|_| is_whole));
        is_whole
    }
}

/// It allocates nothing, since a running session calls it.
fn names(cpu: usize) -> impl Iterator<Item = SocketAddr> {
    (0..PER_CPU).filter_map(move |share| {
        let mut name = Cursor::new([0; 64]);
        write!(name, "evenbeat-clock-{cpu}-{share}").ok()?;
        SocketAddr::from_abstract_name(&name.get_ref()[..name.position() as usize]).ok()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_share_has_one_holder_until_it_is_dropped() {
        // No machine has this CPU, and no other test this number.
        let cpu = 100_000 + std::process::id() as usize;
        let shares = Shares::new().unwrap();
        let mut first = Vec::new();
        let mut second = Vec::new();
        assert!(shares.claiming(&mut first).take(cpu, PER_CPU - 1));
        assert!(!shares.claiming(&mut second).take(cpu, 2));
        assert_eq!(shares.taken(cpu), PER_CPU - 1);
        assert!(shares.claiming(&mut second).take(cpu, 1));
        first.clear();
        assert_eq!(shares.taken(cpu), 1);
    }
}
