//! Finds the *sharers* of registered memory: the other processes that map the same pages.
//!
//! One may poll for a kernel's flag or raise its own, so it is held still with the program's threads.

use std::collections::BTreeMap;
use std::fs;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::{Duration, Instant};

use evenbeat_core::device::Extent;

use super::threads::{Stat, own_process};
use crate::os::maps::{self, FilePages};
use crate::os::thread;

/// The longest wait for a [`Turn`]. Any user can take its name.
const TURN_WAIT: Duration = Duration::from_secs(2);
/// A process that is ending has left `/proc` before its pages are unmapped. That may take this long.
const UNMAP_TIME: Duration = Duration::from_secs(2);
const NAP: Duration = Duration::from_micros(100);

#[derive(Default)]
pub(crate) struct Sharers {
    known: BTreeMap<libc::pid_t, Known>,
}

/// A process's mappings of files, which are costly to list, and its footprint when they were listed.
struct Known {
    footprint: [u64; 4],
    pages: Vec<FilePages>,
}

/// While a process has it, no other stops its sharers. Two that stopped each other would never go on.
pub(super) struct Turn {
    _name: UnixDatagram,
}

impl Sharers {
    /// The processes that map any of these, oldest first.
    pub(crate) fn of(&mut self, pages: &[&FilePages]) -> Vec<libc::pid_t> {
        if pages.is_empty() {
            return Vec::new();
        }
        let mut before = std::mem::take(&mut self.known);
        let names = fs::read_dir("/proc").into_iter().flatten().flatten();
        let ids = names.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let mut found = Vec::new();
        for id in ids.filter(|&id| id != own_process()) {
            let Some(stat) = Stat::of_live_thread(id) else { continue };
            let footprint = stat.footprint;
            let known = before.remove(&id).filter(|known| known.footprint == footprint);
            let known =
                known.unwrap_or_else(|| Known { footprint, pages: maps::files_of(stat.id) });
            if known.pages.iter().any(|its| pages.iter().any(|ours| ours.overlaps(its))) {
                found.push((stat.started, id));
            }
            self.known.insert(id, known);
        }
        found.sort_unstable();
        found.into_iter().map(|(_, id)| id).collect()
    }

    /// Whether some pages of a block are mapped by a process that cannot be found, as far as that can
    /// be told: it can if no other mapping of the block is known.
    pub(crate) fn has_hidden(&mut self, block: &[FilePages], pages: &[Extent]) -> bool {
        let start = Instant::now();
        while !block.is_empty() && maps::are_mapped_again(pages) {
            let own = maps::files_of(thread::id());
            let is_twice_ours =
                |part: &FilePages| own.iter().map(|it| it.common(part)).sum::<u64>() > part.len();
            if block.iter().any(is_twice_ours) || !self.of(&Vec::from_iter(block)).is_empty() {
                break;
            }
            if start.elapsed() >= UNMAP_TIME {
                return true;
            }
            std::thread::sleep(UNMAP_TIME / 100);
        }
        false
    }
}

impl Turn {
    pub(super) fn take() -> Option<Self> {
        // SAFETY: the call takes nothing.
        let name = format!("evenbeat-stop-{}", unsafe { libc::getuid() });
        let address = SocketAddr::from_abstract_name(name).ok()?;
        let start = Instant::now();
        loop {
            match UnixDatagram::bind_addr(&address) {
                Ok(_name) => return Some(Self { _name }),
                Err(_) if start.elapsed() < TURN_WAIT => std::thread::sleep(NAP),
                Err(_) => return None,
            }
        }
    }
}
