//! Where the bytes of [virtual memory](crate::virtual_memory) lie.
//!
//! A page of the arena is larger than most handles, and loses its contents when it moves. So a handle
//! owns no page. Its bytes lie in whatever memory is behind the addresses where it is mapped, and stay
//! there when it is unmapped. They are copied only if it is then mapped elsewhere, or its place is needed.

use evenbeat_core::device::{DeviceAddr, Extent};
use evenbeat_guest::{Access, GpuId};

use crate::ffi::Handle;
use crate::runtime::Runtime;
use crate::state::virtual_memory::{Backing, Place, VirtualMemory};
use crate::status::Result;

impl VirtualMemory {
    /// Keeps enough pages for the handles that have no place, and for `more` bytes of them, if they are
    /// mapped side by side. Programs expect to run out of memory as they make a handle, and not later.
    pub(crate) fn set_aside(&self, rt: &Runtime, gpu: GpuId, more: u64) -> Result {
        let page = rt.process.gpu(gpu).page_bytes;
        if page == 0 {
            return Ok(());
        }
        let bytes = self.unplaced.get(&gpu).copied().unwrap_or(0) + more;
        let count = bytes.div_ceil(page) + u64::from(bytes > 0);
        let set_aside = || rt.process.pages().set_aside(gpu, count);
        match more {
            // If it would take more than there are, the ones that it has will do.
            0 => set_aside().or_else(|_| rt.process.check()).map_err(Into::into),
            _ => rt.or_reclaim(gpu, more, set_aside),
        }
    }

    /// Brings the bytes of some mappings on one GPU to their addresses.
    pub(crate) fn make_ready(&mut self, rt: &Runtime, gpu: GpuId, starts: &[DeviceAddr]) -> Result {
        let unready = starts.iter().map(|at| (*at, &self.mappings[at])).filter(|it| !it.1.is_ready);
        let unready: Vec<_> =
            unready.map(|(addr, it)| (Extent { addr, len: it.len }, it.backing)).collect();
        let is_elsewhere = |(range, handle): &(Extent, Handle)| {
            self.backings[handle].place != Place::Reserved(range.addr)
        };
        let moving: Vec<_> = unready.iter().copied().filter(is_elsewhere).collect();
        for &(range, handle) in &moving {
            self.evict(rt, handle).and_then(|()| self.vacate(rt, range))?;
        }
        let paged: Vec<_> =
            moving.iter().map(|it| it.0).filter(|it| self.is_paged(it.addr)).collect();
        rt.or_reclaim(gpu, 0, || rt.process.pages().map(gpu, &paged))?;
        for (range, handle) in moving {
            if let Place::Kept(addr) = self.backings[&handle].place {
                let stream = rt.device(gpu).own_stream;
                rt.process.pages().copy(stream, range.addr, Extent { addr, ..range })?;
                rt.process.memory().free_after(stream, addr)?;
            }
            self.set_place(handle, Place::Reserved(range.addr));
        }
        for (range, _) in unready {
            self.mappings.entry(range.addr).and_modify(|mapping| mapping.is_ready = true);
        }
        self.set_aside(rt, gpu, 0)
    }

    /// Ends a mapping that no work uses.
    pub(crate) fn remove_mapping(&mut self, rt: &Runtime, addr: DeviceAddr) -> Result {
        let Some(mapping) = self.mappings.remove(&addr) else { return Ok(()) };
        let range = Extent { addr, len: mapping.len };
        self.unguard(rt, range)?;
        let pages = rt.process.pages();
        match self.is_paged(addr) {
            true => pages.hide(range).and_then(|()| pages.set_access(range, Access::Write)),
            false => pages.set_access(range, Access::None),
        }?;
        rt.enforce_access_later();
        self.backings.entry(mapping.backing).and_modify(|backing| backing.mapped = false);
        self.drop_if_unused(rt, mapping.backing)
    }

    /// Moves the bytes of unmapped handles out of a range.
    pub(crate) fn vacate(&mut self, rt: &Runtime, range: Extent) -> Result {
        self.residents_in(range).into_iter().try_for_each(|handle| self.evict(rt, handle))
    }

    pub(crate) fn drop_if_unused(&mut self, rt: &Runtime, handle: Handle) -> Result {
        let unused = self.backings.get(&handle).filter(|it| it.references == 0 && !it.mapped);
        let Some(&Backing { gpu, len, place, .. }) = unused else { return Ok(()) };
        self.backings.remove(&handle);
        match place {
            Place::Nowhere => {
                self.unplaced.entry(gpu).and_modify(|bytes| *bytes -= len);
                self.set_aside(rt, gpu, 0)
            }
            Place::Reserved(addr) => {
                self.residents.remove(&addr);
                self.unguard(rt, Extent { addr, len })?;
                rt.enforce_access_later();
                self.give_back(rt, gpu, Extent { addr, len })
            }
            Place::Kept(addr) => {
                Ok(rt.process.memory().free_after(rt.device(gpu).own_stream, addr)?)
            }
        }
    }

    /// Forgets all that is on a GPU, which no work uses. The caller then frees its allocations.
    pub(crate) fn forget(&mut self, rt: &Runtime, gpu: GpuId) -> Result {
        let here = self.mappings.iter().filter(|(_, it)| self.backings[&it.backing].gpu == gpu);
        let starts: Vec<_> = here.map(|(&addr, _)| addr).collect();
        starts.into_iter().try_for_each(|addr| self.remove_mapping(rt, addr))?;
        let here = self.backings.iter().filter(|(_, it)| it.gpu == gpu);
        for handle in here.map(|(&handle, _)| handle).collect::<Vec<_>>() {
            self.backings.entry(handle).and_modify(|backing| backing.references = 0);
            self.drop_if_unused(rt, handle)?;
        }
        let mut gone =
            self.reserved.extract_if(.., |_, it| it.allocation.is_some_and(|it| it.0 == gpu));
        Ok(gone.try_for_each(|(_, it)| rt.process.pages().set_access(it.extent, Access::Write))?)
    }

    /// Moves a handle's bytes from reserved addresses to an allocation of their own.
    pub(crate) fn evict(&mut self, rt: &Runtime, handle: Handle) -> Result {
        let Backing { gpu, len, place, .. } = self.backings[&handle];
        let Place::Reserved(addr) = place else { return Ok(()) };
        self.unguard(rt, Extent { addr, len })?;
        let kept = rt.allocate(gpu, len, 0)?;
        rt.process.pages().copy(rt.device(gpu).own_stream, kept, Extent { addr, len })?;
        self.set_place(handle, Place::Kept(kept));
        self.give_back(rt, gpu, Extent { addr, len })
    }

    pub(crate) fn give_back(&self, rt: &Runtime, gpu: GpuId, range: Extent) -> Result {
        if self.is_paged(range.addr) {
            rt.process.pages().unmap(gpu, range)?;
        }
        Ok(())
    }
}
