//! Lets a process go on that lost a little memory in a restart, for as long as it does not use that.
//!
//! The pages that held the memory are *quarantined*: they leave the arena. So no kernel can take their
//! zeros for the data, however it came by the address: it faults. Copies and arguments are checked here
//! first, since a fault would cost other processes their memory too.

use std::collections::{BTreeMap, BTreeSet};

use super::pages::{CLIENT, Pages};
use super::processes::ProcessId;
use super::queues::Queues;
use crate::arena::Arena;
use crate::device::{DeviceAddr, DeviceInfo, Extent, Launch, PageMove};
use crate::failure::Failure;

/// The most pages that one GPU has quarantined. They are also at most a quarter of its arena.
const PAGES: u64 = 16;

#[derive(Default)]
pub(super) struct Quarantine(BTreeMap<ProcessId, LostMemory>);

struct LostMemory {
    failure: Failure,
    /// What the process has yet to free. The arena has forgotten these.
    allocations: BTreeSet<DeviceAddr>,
    /// The place of each page in the arena.
    pages: Vec<Extent>,
}

impl Quarantine {
    /// The error for a process whose kernel has used a bad address, if that may be a lost one.
    pub(super) fn explain(&self, process: ProcessId) -> Option<&Failure> {
        self.0.get(&process).map(|lost| &lost.failure)
    }

    pub(super) fn check_span(&self, span: Extent) -> Result<(), Failure> {
        self.0.values().try_for_each(|lost| lost.check(span))
    }

    pub(super) fn check_launch(&self, process: ProcessId, launch: &Launch) -> Result<(), Failure> {
        let Some(lost) = self.0.get(&process) else { return Ok(()) };
        let mut words = launch.args.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word));
        words.try_for_each(|word| lost.check(Extent { addr: DeviceAddr(word), len: 1 }))
    }

    /// For a process that has gone. Its pages go back with its others.
    pub(super) fn remove(&mut self, process: ProcessId) {
        self.0.remove(&process);
    }

    /// Quarantines all a process's allocations, if they lie in a few pages that hold nobody else's. A
    /// kernel would find zeros behind its host memory, so it must have none there.
    pub(super) fn add(
        &mut self,
        process: ProcessId,
        failure: &Failure,
        info: &DeviceInfo,
        arena: &mut Arena<ProcessId>,
        pages: &mut Pages,
        queues: &mut Queues,
    ) {
        if pages.has_mapped(process) {
            return;
        }
        let Some(homes) = self.pages_to_quarantine(process, info, arena) else { return };
        let new = || LostMemory {
            failure: failure.clone(),
            allocations: BTreeSet::new(),
            pages: Vec::new(),
        };
        let lost = self.0.entry(process).or_insert_with(new);
        lost.allocations.extend(arena.owned_by(process).map(|extent| extent.addr));
        arena.free_all(process);
        for home in homes {
            let is_taken = arena.allocate_at(home, CLIENT);
            assert!(is_taken, "the page held only what has just been freed");
            pages.quarantine(process, PageMove::out_of_reach(home.addr), queues);
            lost.pages.push(home);
        }
    }

    /// Says whether a process had such an allocation. The pages return with the last.
    pub(super) fn free(
        &mut self,
        addr: DeviceAddr,
        process: ProcessId,
        pages: &mut Pages,
        queues: &mut Queues,
    ) -> bool {
        let Some(lost) = self.0.get_mut(&process) else { return false };
        let had_it = lost.allocations.remove(&addr);
        if lost.allocations.is_empty() {
            for page in &lost.pages {
                pages.send_home(PageMove::out_of_reach(page.addr).to, queues);
            }
            self.remove(process);
        }
        had_it
    }

    /// Whether a process still has lost memory in a page that stayed where it was.
    pub(super) fn exposes_loss(&self, process: ProcessId, pages: &Pages) -> bool {
        self.0.contains_key(&process) && pages.failed_to_quarantine(process)
    }

    fn pages_to_quarantine(
        &self,
        process: ProcessId,
        info: &DeviceInfo,
        arena: &Arena<ProcessId>,
    ) -> Option<Vec<Extent>> {
        let len = info.page_bytes;
        let taken = self.0.values().map(|it| it.pages.len() as u64).sum();
        let room = PAGES.min(info.arena.len.checked_div(len)? / 4).checked_sub(taken)?;
        let mut starts = BTreeSet::new();
        for Extent { addr, len: bytes } in arena.owned_by(process) {
            for page in addr.0 / len..(addr.0 + bytes).div_ceil(len) {
                starts.insert(DeviceAddr(page * len));
                (starts.len() as u64 <= room).then_some(())?;
            }
        }
        let pages: Vec<_> = starts.into_iter().map(|addr| Extent { addr, len }).collect();
        let is_its_own = |&page: &Extent| {
            info.arena.contains(page) && arena.owners_in(page).all(|it| it == process)
        };
        let may = !pages.is_empty() && pages.iter().all(is_its_own);
        may.then_some(pages)
    }
}

impl LostMemory {
    fn check(&self, span: Extent) -> Result<(), Failure> {
        let touches = |page: &Extent| {
            span.addr < page.addr.offset(page.len)
                && page.addr.0 < span.addr.0.saturating_add(span.len)
        };
        if self.pages.iter().any(touches) { Err(self.failure.clone()) } else { Ok(()) }
    }
}
