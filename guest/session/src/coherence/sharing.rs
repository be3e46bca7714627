//! Gives a block of host memory its mirror on a GPU, and takes that away again.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use evenbeat_core::device::{DeviceAddr, Extent};
use evenbeat_core::failure::Failure;
use evenbeat_core::program::{Mapping, Notice, Request};

use super::mirror::{Backing, LINE, Mirror, twin_bytes};
use super::{Coherence, Shared};
use crate::host::{Block, Origin};
use crate::memory::{ALIGNMENT, take_from_arena, wrong_answer};
use crate::{Error, lock};

/// A smaller block is compared with its twin faster than the system could say if it was written.
const TRACKED_BYTES: u64 = 16 << 10;
/// Registered memory keeps its address if that brings along no more of its neighbours than this.
const NEIGHBOUR_BYTES: u64 = 256 << 20;

/// What a block holds as it is shared.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Contents {
    Zeros,
    Any,
}

impl Coherence {
    /// Starts to keep the block at an address coherent, unless that is so already or there is none.
    /// So too for every block that it points to, if the GPU has room.
    pub(crate) fn share(
        self: &Arc<Self>,
        addr: DeviceAddr,
        contents: Contents,
    ) -> Result<(), Error> {
        if !self.used.swap(true, Ordering::AcqRel) {
            // A kernel that is running already may yet be given the address.
            let mut shared = self.shared()?.ok_or(Error::NoBuffer)?;
            let running = self.link.state()?.order.gpu_frontier(self.gpu);
            running.into_iter().for_each(|point| super::extend_to(&mut shared.writers, point));
        }
        let mut shared = self.shared()?.ok_or(Error::NoBuffer)?;
        let mut sighted = BTreeSet::new();
        self.add(&mut shared, addr, contents, &mut sighted)?;
        self.add_sighted(&mut shared, sighted)?;
        self.start_exchange(&mut shared);
        Ok(())
    }

    /// Shares memory that has just been registered, if the GPU has pages at any of its addresses: a
    /// kernel would not fault there.
    pub(crate) fn share_if_mapped(self: &Arc<Self>, extent: Extent) -> Result<(), Error> {
        if self.has_pages_at(extent) { self.share(extent.addr, Contents::Any) } else { Ok(()) }
    }

    /// Catches up with the pool at an address, which has a new buffer.
    pub(crate) fn grow(&self, addr: DeviceAddr) -> Result<(), Error> {
        let Some(mut shared) = self.shared()? else { return Ok(()) };
        let block = lock(&self.host.blocks).at(addr);
        block.map_or(Ok(()), |block| self.extend(&mut shared, &block))
    }

    /// For a block that has left the table, and that no kernel uses.
    pub(crate) fn unshare(&self, block: DeviceAddr) -> Result<(), Error> {
        let Some(mut shared) = self.shared()? else { return Ok(()) };
        let Some(mirror) = shared.mirrors.remove(block) else { return Ok(()) };
        lock(&self.host.tracker).forget(block);
        let Shared { fetched, mirrors, .. } = &mut *shared;
        fetched.patches.retain(|patch| mirrors.of(patch).is_some());
        self.remove_entries(&mut shared, block)?;
        let mut uses = shared.workspace.as_ref().map(|it| it.peeks()).unwrap_or_default();
        uses.extend(shared.last);
        let is_last = shared.mirrors.is_empty();
        let mut unused = shared.workspace.as_mut().map(|it| it.take_spare()).unwrap_or_default();
        unused.extend(shared.workspace.take_if(|_| is_last).iter().flat_map(|it| it.allocations()));
        drop(shared);
        self.link.settle(&uses)?;
        for allocation in unused.into_iter().chain([mirror.gpu_twin]) {
            self.link.send(&Request::Free(allocation));
        }
        self.release(&mirror.block, mirror.backing)
    }

    /// For blocks that shared memory points to. A sighting may be false, so it is no error if the GPU
    /// has no room.
    pub(super) fn add_sighted(
        &self,
        shared: &mut Shared,
        mut sighted: BTreeSet<DeviceAddr>,
    ) -> Result<(), Error> {
        while let Some(block) = sighted.pop_first() {
            match self.add(shared, block, Contents::Any, &mut sighted) {
                Ok(()) | Err(Error::OutOfMemory) => {}
                Err(error) => return Err(error),
            }
            if lock(&self.host.blocks).is_contested(block, self.gpu) {
                let cause = Error::HostAddressTaken(block).to_string();
                return Err(self.link.fail(Failure::HostMemory(cause)));
            }
        }
        Ok(())
    }

    fn add(
        &self,
        shared: &mut Shared,
        addr: DeviceAddr,
        contents: Contents,
        sighted: &mut BTreeSet<DeviceAddr>,
    ) -> Result<(), Error> {
        let block = lock(&self.host.blocks).at(addr);
        let Some(block) = block.filter(|_| shared.mirrors.at(addr).is_none()) else {
            return Ok(());
        };
        let place = match block.origin {
            Origin::Arena(gpu, _) if gpu == self.gpu => (block.extent.addr, Backing::Given),
            Origin::Variable(gpu, on_gpu) if gpu == self.gpu => (on_gpu, Backing::Given),
            Origin::Session if self.map(block.extent)? == Mapping::Done => {
                (block.extent.addr, Backing::Pages)
            }
            Origin::Registered if self.follow(shared, &block, sighted)? => return Ok(()),
            _ => {
                let skipped = block.extent.addr.0 % ALIGNMENT;
                let allocation = take_from_arena(&self.link, self.gpu, skipped + block.extent.len)?;
                (allocation.offset(skipped), Backing::Allocation(allocation))
            }
        };
        self.mirror(shared, &block, place, contents, sighted)
    }

    /// Gives a registered block its own address on the GPU, and says whether it could. Others in
    /// the same pages come along, since a kernel would no longer fault at their addresses.
    fn follow(
        &self,
        shared: &mut Shared,
        block: &Block,
        sighted: &mut BTreeSet<DeviceAddr>,
    ) -> Result<bool, Error> {
        let neighbours = self.neighbours(block);
        let mapping =
            neighbours.as_ref().map_or(Ok(Mapping::NoRoom), |(span, _)| self.map(*span))?;
        let Some((span, group)) = neighbours.filter(|_| mapping == Mapping::Done) else {
            if mapping != Mapping::NoRoom || self.has_pages_at(block.extent) {
                lock(&self.host.blocks).contest(block.extent.addr, self.gpu);
            }
            return Ok(false);
        };
        let followed = group.iter().try_for_each(|block| {
            (self.map(block.extent)? == Mapping::Done).then_some(()).ok_or(Error::OutOfMemory)?;
            self.mirror(shared, block, (block.extent.addr, Backing::Pages), Contents::Any, sighted)
        });
        self.unmap(span).and(followed).map(|()| true)
    }

    /// The registered blocks that the GPU lacks and must be given along with one, and their span.
    fn neighbours(&self, block: &Block) -> Option<(Extent, Vec<Block>)> {
        let page = Some(self.page_bytes).filter(|&bytes| bytes > 0)?;
        let blocks = lock(&self.host.blocks);
        let mut span = block.extent;
        loop {
            let near = || blocks.registered_near(span, page);
            let is_lacking = |it: &&Block| blocks.is_elsewhere(it.extent.addr, self.gpu);
            let group: Vec<_> = near().filter(is_lacking).copied().collect();
            let start = group.last()?.extent.addr;
            let wider =
                Extent { addr: start, len: group[0].extent.addr.0 + group[0].extent.len - start.0 };
            let bytes = group.iter().map(|it| it.extent.len).sum::<u64>() - block.extent.len;
            let has_other_address = |it: &Block| blocks.on_gpu(it.extent.addr, self.gpu).is_some();
            if bytes > NEIGHBOUR_BYTES.max(block.extent.len) || group.iter().any(has_other_address)
            {
                return None;
            }
            if std::mem::replace(&mut span, wider) == wider {
                return Some((span, group));
            }
        }
    }

    /// Makes the mirror of a block whose copy has its place, or gives that place up.
    fn mirror(
        &self,
        shared: &mut Shared,
        block: &Block,
        place: (DeviceAddr, Backing),
        contents: Contents,
        sighted: &mut BTreeSet<DeviceAddr>,
    ) -> Result<(), Error> {
        let made = take_from_arena(&self.link, self.gpu, twin_bytes(block)).and_then(|twin| {
            let mirror =
                self.prepare_workspace(shared).and_then(|()| Mirror::new(*block, place, twin));
            mirror.inspect_err(|_| self.link.send(&Request::Free(twin)))
        });
        shared.mirrors.insert(made.inspect_err(|_| drop(self.release(block, place.1)))?);
        self.extend(shared, block)?;
        if contents == Contents::Any {
            sighted.append(&mut self.push_whole(shared, block.extent.addr)?);
        }
        lock(&self.host.blocks).place(block.extent.addr, self.gpu, place.0);
        Ok(())
    }

    /// Makes a mirror cover all that its block uses. The new part starts as zeros.
    fn extend(&self, shared: &mut Shared, block: &Block) -> Result<(), Error> {
        let addr = block.extent.addr;
        if shared.mirrors.at(addr).is_none_or(|mirror| mirror.block.used >= block.used) {
            return Ok(());
        }
        self.prepare_workspace(shared)?;
        let mirror = shared.mirrors.get_mut(addr).ok_or(Error::NoBuffer)?;
        let old = std::mem::replace(&mut mirror.block.used, block.used);
        let new = Extent { addr: mirror.on_gpu.offset(old), len: block.used - old };
        let twin = mirror.gpu_twin.offset(addr.0 % LINE + old);
        if let Some(pages) =
            mirror.pages.filter(|_| old <= TRACKED_BYTES && block.used > TRACKED_BYTES)
        {
            let mut tracker = lock(&self.host.tracker);
            tracker.watch(addr, pages, self.gpu);
            // Until now, all of this was compared at each push.
            tracker.note(addr, Extent { addr, len: old });
        }
        self.clear(shared, new.addr, new.len)?;
        self.clear(shared, twin, new.len)?;
        self.add_entry(shared, addr, new, twin)
    }

    fn release(&self, block: &Block, backing: Backing) -> Result<(), Error> {
        match backing {
            Backing::Given => {}
            Backing::Pages => self.unmap(block.extent)?,
            Backing::Allocation(allocation) => self.link.send(&Request::Free(allocation)),
        }
        Ok(())
    }

    /// Whether the GPU has pages at any address of a range, for registered memory of this process.
    fn has_pages_at(&self, extent: Extent) -> bool {
        let blocks = lock(&self.host.blocks);
        let is_followed = |block: &Block| !blocks.is_elsewhere(block.extent.addr, self.gpu);
        self.page_bytes > 0 && blocks.registered_near(extent, self.page_bytes).any(is_followed)
    }

    /// Unless it is done, it leaves nothing to undo.
    fn map(&self, extent: Extent) -> Result<Mapping, Error> {
        match self.link.ask(|question| Request::Map(question, self.gpu, extent))? {
            Notice::Mapped(_, Mapping::Failed) => self.unmap(extent).map(|()| Mapping::Failed),
            Notice::Mapped(_, mapping) => Ok(mapping),
            _ => Err(wrong_answer()),
        }
    }

    fn unmap(&self, extent: Extent) -> Result<(), Error> {
        self.link.ask(|question| Request::Unmap(question, self.gpu, extent)).map(drop)
    }
}
