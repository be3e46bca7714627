//! Holds kernels to the access of [virtual memory](crate::virtual_memory).
//!
//! The GPU lets them read and write every page that is there, and mappings share pages. So bytes that
//! no kernel may touch are moved away, which leaves a fault where their pages go. What kernels can still
//! reach and may not write is [guarded](evenbeat_guest::Pages::guard).
//!
//! Frameworks give access as soon as they have mapped, and release as soon as they have unmapped. So
//! nothing is done about those two calls until a kernel is launched.

use std::sync::atomic::Ordering;
use std::time::Duration;

use evenbeat_core::device::{DeviceAddr, Extent};
use evenbeat_guest::{Access, Error as Guest, GpuId, lock};

use crate::runtime::Runtime;
use crate::state::virtual_memory::{Backing, Guard, Place, VirtualMemory};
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
        Ok(self.process.streams().drain_gpu(gpu, IDLE_LIMIT)?)
    }
}

impl VirtualMemory {
    pub(crate) fn enforce(&mut self, rt: &Runtime) -> Result {
        self.move_out_of_reach(rt)?;
        let closed = self.mappings.iter().filter(|(_, it)| it.access < Access::Write);
        for start in closed.map(|(&start, _)| start).collect::<Vec<_>>() {
            self.guard(rt, start)?;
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
        self.unguard(rt, starts)?;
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

    /// Ends the guards of some mappings, or fails if a kernel has written there.
    pub(crate) fn unguard(&mut self, rt: &Runtime, starts: &[DeviceAddr]) -> Result {
        let mut all = Vec::new();
        for start in starts {
            all.extend(self.mappings.get_mut(start).into_iter().flat_map(|it| it.guards.drain(..)));
        }
        if all.is_empty() {
            return Ok(());
        }
        let pages = rt.process.pages();
        for guards in all.chunk_by(|one, next| one.gpu == next.gpu) {
            pages.unguard(guards[0].gpu, &Vec::from_iter(guards.iter().map(|it| it.shadow)))?;
            // A scan may still be reading the pages.
            rt.finish_earlier_work(guards[0].gpu)?;
        }
        all.iter().try_for_each(|guard| self.give_back(rt, guard.gpu, guard.range))
    }

    /// Evicts the handles that kernels have no access to. Each takes twice its size as it comes back,
    /// which must not keep a program from fitting.
    fn move_out_of_reach(&mut self, rt: &Runtime) -> Result {
        let is_open = |addr, handle| {
            self.mappings.get(addr).is_some_and(|it| it.backing == handle && it.is_ready)
        };
        let closed = self.residents.iter().filter(|&(addr, &handle)| !is_open(addr, handle));
        let mut kept = vec![0; rt.process.gpus().len()];
        for backing in self.backings.values().filter(|it| matches!(it.place, Place::Kept(_))) {
            kept[backing.gpu.index()] += backing.len;
        }
        for handle in closed.map(|(_, &handle)| handle).collect::<Vec<_>>() {
            let Backing { gpu, len, .. } = self.backings[&handle];
            if kept[gpu.index()] + len <= rt.process.gpu(gpu).arena.len / SHARE_OF_ARENA {
                match self.evict(rt, handle) {
                    Ok(()) => kept[gpu.index()] += len,
                    Err(Error::OutOfMemory) => {}
                    Err(error) => return Err(error),
                }
            }
        }
        Ok(())
    }

    /// Guards what kernels can reach of a mapping. Each guard holds its pages.
    fn guard(&mut self, rt: &Runtime, start: DeviceAddr) -> Result {
        let mapping = &self.mappings[&start];
        let (gpu, access) = (self.backings[&mapping.backing].gpu, mapping.access);
        let mut ranges = self.within_reach(rt, gpu, start);
        ranges.retain(|&range| mapping.guards.iter().all(|guard| guard.range != range));
        let pages = rt.process.pages();
        for range in ranges {
            let is_blank = self.residents_in(range).iter().all(|it| !self.backings[it].has_bytes);
            let make = || -> std::result::Result<_, Guest> {
                pages.map(gpu, self.is_paged(start).then_some(range).as_slice())?;
                pages
                    .guard(gpu, range, access, is_blank)
                    .inspect_err(|_| _ = self.give_back(rt, gpu, range))
            };
            let shadow = rt.or_reclaim(gpu, 0, make).inspect_err(|&error| {
                if error == Error::OutOfMemory {
                    print_once(&format!("the GPU has no room to keep watch on memory {access}"));
                }
            })?;
            self.mappings
                .entry(start)
                .and_modify(|it| it.guards.push(Guard { gpu, range, shadow }));
        }
        Ok(())
    }

    /// The parts of a mapping that have memory behind them.
    fn within_reach(&self, rt: &Runtime, gpu: GpuId, start: DeviceAddr) -> Vec<Extent> {
        let mapping = &self.mappings[&start];
        if mapping.is_ready {
            return vec![Extent { addr: start, len: mapping.len }];
        }
        let len = rt.process.gpu(gpu).page_bytes;
        let end = start.offset(mapping.len);
        let pages = (start.0 - start.0 % len..end.0).step_by(len as usize).map(DeviceAddr);
        let is_there = |&addr: &DeviceAddr| {
            self.residents_in(Extent { addr, len }).iter().any(|it| self.backings[it].gpu == gpu)
        };
        let part = |page: DeviceAddr| {
            let addr = page.max(start);
            Extent { addr, len: page.offset(len).min(end).0 - addr.0 }
        };
        pages.filter(is_there).map(part).collect()
    }
}
