//! Holds kernels to the access of [virtual memory](crate::virtual_memory).
//!
//! The GPU lets them read and write every page that is there, and mappings share pages. So a page that
//! no kernel may touch has its bytes moved away, and goes. What kernels can still reach and may not write
//! is [guarded](evenbeat_guest::Pages::guard).
//!
//! Frameworks give access as soon as they have mapped, and release as soon as they have unmapped. So
//! nothing is done about those two calls until a kernel is launched.

use std::sync::atomic::Ordering;
use std::time::Duration;

use evenbeat_core::device::{DeviceAddr, Extent};
use evenbeat_guest::{Access, GpuId, lock};

use crate::ffi::Handle;
use crate::runtime::Runtime;
use crate::state::virtual_memory::{Backing, Guard, Mapping, Place, VirtualMemory};
use crate::status::{Error, Result};
use crate::stderr::print_once;

/// How long a change to a mapping waits while no work ends. A kernel may be polling for the program.
const IDLE_LIMIT: Duration = Duration::from_secs(2);
/// Making kernels fault may take one part in this many of an arena, in each of its two ways.
pub(crate) const SHARE_OF_ARENA: u64 = 16;

impl Runtime {
    /// Comes before all work that runs kernels.
    pub fn enforce_access(&self) -> Result {
        if !self.has_unenforced_access.load(Ordering::Acquire) {
            return Ok(());
        }
        lock(&self.virtual_memory).enforce(self)
    }

    /// Notes a change to the mappings, under their lock.
    pub(crate) fn enforce_access_later(&self) {
        self.has_unenforced_access.store(true, Ordering::Release);
    }

    /// Lets outstanding work end under the access that it was enqueued with.
    pub(crate) fn finish_earlier_work(&self, gpu: GpuId) -> Result {
        Ok(self.process.streams().drain_gpu(gpu, IDLE_LIMIT).map(drop)?)
    }
}

impl VirtualMemory {
    pub(crate) fn enforce(&mut self, rt: &Runtime) -> Result {
        self.move_out_of_reach(rt)?;
        let closed = self.mappings.iter().filter(|(_, it)| it.access < Access::Write);
        for start in closed.map(|(&start, _)| start).collect::<Vec<_>>() {
            let Mapping { backing, access, .. } = self.mappings[&start];
            let gpu = self.backings[&backing].gpu;
            for range in self.within_reach(rt, gpu, start) {
                self.guard(rt, gpu, range, access).inspect_err(|&error| {
                    if error == Error::OutOfMemory {
                        print_once(&format!(
                            "the GPU has no room to keep watch on memory {access}"
                        ));
                    }
                })?;
            }
        }
        for (addr, handle) in self.closed_residents() {
            let Backing { gpu, len, .. } = self.backings[&handle];
            let range = Extent { addr, len };
            if self.is_vacant(range) {
                unless_full(self.guard(rt, gpu, range, Access::None))?;
            }
        }
        rt.has_unenforced_access.store(false, Ordering::Release);
        Ok(())
    }

    /// Gives new access to some mappings on one GPU, which are in order. It is then yet to be enforced.
    pub(crate) fn change_access(
        &mut self,
        rt: &Runtime,
        gpu: GpuId,
        starts: &[DeviceAddr],
        access: Access,
    ) -> Result {
        // Other threads' launches are not to wait for pages to move, where all will then be open.
        let next = |start, old| if starts.binary_search(start).is_ok() { access } else { old };
        let is_all_open =
            self.mappings.iter().all(|(start, it)| next(start, it.access) == Access::Write)
                && self.residents.values().all(|handle| self.backings[handle].mapped);
        rt.has_unenforced_access.store(!is_all_open, Ordering::Release);
        let ranges = starts.iter().map(|&addr| Extent { addr, len: self.mappings[&addr].len });
        // Each end of guards takes a round trip, so neighbours' go together.
        let ranges = Vec::from_iter(ranges);
        for run in ranges.chunk_by(|one, next| one.addr.offset(one.len) == next.addr) {
            self.unguard(rt, Extent { len: run.iter().map(|it| it.len).sum(), ..run[0] })?;
        }
        if access != Access::None {
            self.make_ready(rt, gpu, starts)?;
        }
        for &addr in starts {
            let may_leave = access == Access::None && self.is_paged(addr);
            let Some(mapping) = self.mappings.get_mut(&addr) else { continue };
            mapping.access = access;
            self.backings
                .entry(mapping.backing)
                .and_modify(|it| it.has_bytes |= access != Access::None);
            mapping.is_ready &= !may_leave;
            rt.process.pages().set_access(Extent { addr, len: mapping.len }, access)?;
        }
        Ok(())
    }

    /// Ends the guards that reach into a range, or fails if a kernel has written there.
    pub(crate) fn unguard(&mut self, rt: &Runtime, range: Extent) -> Result {
        let starts = Vec::from_iter(self.guards_in(range));
        let all = Vec::from_iter(starts.iter().filter_map(|start| self.guards.remove(start)));
        let pages = rt.process.pages();
        for guards in all.chunk_by(|one, next| one.gpu == next.gpu) {
            pages.unguard(guards[0].gpu, &Vec::from_iter(guards.iter().map(|it| it.shadow)))?;
            // A scan may still be reading the pages.
            rt.finish_earlier_work(guards[0].gpu)?;
        }
        if all.iter().any(|guard| !range.contains(guard.range)) {
            rt.enforce_access_later();
        }
        all.iter().try_for_each(|guard| self.give_back(rt, guard.gpu, guard.range))
    }

    /// Evicts the handles that kernels have no access to, where that frees a page. Each takes twice its
    /// size as it comes back, which must not keep a program from fitting.
    fn move_out_of_reach(&mut self, rt: &Runtime) -> Result {
        let closed = self.closed_residents();
        let mut kept = vec![0; rt.process.gpus().len()];
        for backing in self.backings.values().filter(|it| matches!(it.place, Place::Kept(_))) {
            kept[backing.gpu.index()] += backing.len;
        }
        let mut has_moved = false;
        for (addr, handle) in closed {
            let Backing { gpu, len, .. } = self.backings[&handle];
            let goes = |page| self.residents_in(page).iter().all(|&it| !self.is_open(it));
            if self.is_paged(addr)
                && kept[gpu.index()] + len <= rt.process.gpu(gpu).arena.len / SHARE_OF_ARENA
                && pages_of(rt, gpu, Extent { addr, len }).any(goes)
            {
                unless_full(self.evict(rt, handle))?;
                kept[gpu.index()] += len;
                has_moved = true;
            }
        }
        if has_moved {
            rt.process.pages().await_returns()?;
        }
        Ok(())
    }

    /// Guards a range, unless some of it is already. The guard holds its pages.
    fn guard(&mut self, rt: &Runtime, gpu: GpuId, range: Extent, access: Access) -> Result {
        if self.guards_in(range).next().is_some() {
            return Ok(());
        }
        let pages = rt.process.pages();
        let is_blank = self.residents_in(range).iter().all(|it| !self.backings[it].has_bytes);
        let shadow = rt.or_reclaim(gpu, 0, || {
            pages.map(gpu, self.is_paged(range.addr).then_some(range).as_slice())?;
            let guarded = pages.guard(gpu, range, access, is_blank);
            guarded.inspect_err(|_| _ = self.give_back(rt, gpu, range))
        })?;
        self.guards.insert(range.addr, Guard { gpu, range, shadow });
        Ok(())
    }

    /// The parts of a mapping that have memory behind them.
    fn within_reach(&self, rt: &Runtime, gpu: GpuId, start: DeviceAddr) -> Vec<Extent> {
        let mapping = &self.mappings[&start];
        let whole = Extent { addr: start, len: mapping.len };
        if mapping.is_ready {
            return vec![whole];
        }
        let is_there =
            |&page: &Extent| self.residents_in(page).iter().any(|it| self.backings[it].gpu == gpu);
        let part = |page: Extent| {
            let addr = page.addr.max(start);
            let end = page.addr.offset(page.len).min(start.offset(whole.len));
            Extent { addr, len: end.0 - addr.0 }
        };
        pages_of(rt, gpu, whole).filter(is_there).map(part).collect()
    }

    fn guards_in(&self, range: Extent) -> impl Iterator<Item = DeviceAddr> {
        let before_end = self.guards.range(..range.addr.offset(range.len)).rev();
        before_end.take_while(move |(_, it)| it.range.overlaps(range)).map(|(&start, _)| start)
    }

    /// The handles whose bytes lie at reserved addresses, and need not.
    fn closed_residents(&self) -> Vec<(DeviceAddr, Handle)> {
        let all = self.residents.iter().map(|(&addr, &handle)| (addr, handle));
        all.filter(|&(_, handle)| !self.is_open(handle)).collect()
    }

    fn is_open(&self, handle: Handle) -> bool {
        let Place::Reserved(addr) = self.backings[&handle].place else { return false };
        self.mappings.get(&addr).is_some_and(|it| it.backing == handle && it.is_ready)
    }
}

/// The whole pages that a range touches, on a GPU that has pages.
fn pages_of(rt: &Runtime, gpu: GpuId, range: Extent) -> impl Iterator<Item = Extent> + use<> {
    let len = rt.process.gpu(gpu).page_bytes;
    let starts = range.addr.0 - range.addr.0 % len..range.addr.0 + range.len;
    starts.step_by(len as usize).map(move |start| Extent { addr: DeviceAddr(start), len })
}

/// For work on memory that is not mapped, for whose sake no launch is to fail.
fn unless_full(outcome: Result) -> Result {
    outcome.or_else(|error| if error == Error::OutOfMemory { Ok(()) } else { Err(error) })
}
