//! Gives a block of host memory its mirror on a GPU, and takes that away again.

use std::collections::BTreeSet;

use evenbeat_core::device::{DeviceAddr, Extent};
use evenbeat_core::failure::Failure;
use evenbeat_core::program::{Mapping, Notice, Request};

use super::mirror::{Backing, LINE, Mirror, shadow_bytes};
use super::state::{Coherence, SyncState};
use crate::arena::{ALIGNMENT, take_from_arena};
use crate::error::{Error, wrong_answer};
use crate::host::{Block, Origin};
use crate::os::lock;

/// A smaller block is compared with its shadow faster than the system could say if it was written.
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
    /// Extends the mirror of the pool at an address, which has just got a new buffer.
    pub(crate) fn grow(&self, addr: DeviceAddr) -> Result<(), Error> {
        let Some(mut sync) = self.lock_if_used()? else { return Ok(()) };
        let block = lock(&self.host.blocks).at(addr);
        block.map_or(Ok(()), |block| self.extend(&mut sync, &block))
    }

    /// Stops keeping a block coherent. It has left the table, and no kernel uses it.
    pub(crate) fn unshare(&self, block: DeviceAddr) -> Result<(), Error> {
        let Some(mut sync) = self.lock_if_used()? else { return Ok(()) };
        let Some(mirror) = sync.mirrors.remove(block) else { return Ok(()) };
        lock(&self.host.tracker).forget(block);
        let SyncState { fetched, mirrors, .. } = &mut *sync;
        fetched.patches.retain(|patch| mirrors.of(patch).is_some());
        self.remove_entries(&mut sync, block)?;
        let mut uses = sync.workspace.as_ref().map(|it| it.probes()).unwrap_or_default();
        uses.extend(sync.last);
        let is_last = !sync.has_scans();
        let mut unused = sync.workspace.as_mut().map(|it| it.take_spare()).unwrap_or_default();
        unused.extend(sync.workspace.take_if(|_| is_last).iter().flat_map(|it| it.allocations()));
        drop(sync);
        self.channel.settle(&uses)?;
        for allocation in unused.into_iter().chain([mirror.gpu_shadow]) {
            self.channel.send(&Request::Free(allocation));
        }
        self.release(&mirror.block, mirror.backing)
    }

    /// Shares the blocks that shared memory points to. A match may be false, so it is no error if
    /// the GPU has no room.
    pub(super) fn share_referenced(
        &self,
        sync: &mut SyncState,
        mut referenced: BTreeSet<DeviceAddr>,
    ) -> Result<(), Error> {
        while let Some(block) = referenced.pop_first() {
            match self.add(sync, block, Contents::Any, &mut referenced) {
                Ok(()) | Err(Error::OutOfMemory) => {}
                Err(error) => return Err(error),
            }
            if lock(&self.host.blocks).is_contested(block, self.gpu) {
                let cause = Error::HostAddressTaken(block).to_string();
                return Err(self.channel.fail(Failure::HostMemory(cause)));
            }
        }
        Ok(())
    }

    pub(super) fn add(
        &self,
        sync: &mut SyncState,
        addr: DeviceAddr,
        contents: Contents,
        referenced: &mut BTreeSet<DeviceAddr>,
    ) -> Result<(), Error> {
        let block = lock(&self.host.blocks).at(addr);
        let Some(block) = block.filter(|_| sync.mirrors.at(addr).is_none()) else {
            return Ok(());
        };
        let copy = match block.origin {
            Origin::Arena(gpu, _) if gpu == self.gpu => (block.extent.addr, Backing::Given),
            Origin::Variable(gpu, on_gpu) if gpu == self.gpu => (on_gpu, Backing::Given),
            Origin::Session if self.map(block.extent)? == Mapping::Done => {
                (block.extent.addr, Backing::Pages)
            }
            Origin::Registered if self.keep_address(sync, &block, referenced)? => return Ok(()),
            _ => {
                let skipped = block.extent.addr.0 % ALIGNMENT;
                let allocation =
                    take_from_arena(&self.channel, self.gpu, skipped + block.extent.len)?;
                (allocation.offset(skipped), Backing::Allocation(allocation))
            }
        };
        self.mirror(sync, &block, copy, contents, referenced)
    }

    /// Gives a registered block its own address on the GPU, and says whether it could. Others in
    /// the same pages come along, since a kernel would no longer fault at their addresses.
    fn keep_address(
        &self,
        sync: &mut SyncState,
        block: &Block,
        referenced: &mut BTreeSet<DeviceAddr>,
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
        let kept = group.iter().try_for_each(|block| {
            (self.map(block.extent)? == Mapping::Done).then_some(()).ok_or(Error::OutOfMemory)?;
            self.mirror(sync, block, (block.extent.addr, Backing::Pages), Contents::Any, referenced)
        });
        self.unmap(span).and(kept).map(|()| true)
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

    /// Makes a block's mirror, with its copy at `copy`. If that fails, it gives up that memory.
    fn mirror(
        &self,
        sync: &mut SyncState,
        block: &Block,
        copy: (DeviceAddr, Backing),
        contents: Contents,
        referenced: &mut BTreeSet<DeviceAddr>,
    ) -> Result<(), Error> {
        let made =
            take_from_arena(&self.channel, self.gpu, shadow_bytes(block)).and_then(|shadow| {
                let mirror =
                    self.prepare_workspace(sync).and_then(|()| Mirror::new(*block, copy, shadow));
                mirror.inspect_err(|_| self.channel.send(&Request::Free(shadow)))
            });
        sync.mirrors.insert(made.inspect_err(|_| drop(self.release(block, copy.1)))?);
        self.channel.send(&Request::SharesHostMemory);
        self.extend(sync, block)?;
        if contents == Contents::Any {
            referenced.append(&mut self.push_whole(sync, block.extent.addr)?);
        }
        lock(&self.host.blocks).set_gpu_addr(block.extent.addr, self.gpu, copy.0);
        Ok(())
    }

    /// Makes a mirror cover all that its block uses. The new part starts as zeros.
    fn extend(&self, sync: &mut SyncState, block: &Block) -> Result<(), Error> {
        let addr = block.extent.addr;
        if sync.mirrors.at(addr).is_none_or(|mirror| mirror.block.used >= block.used) {
            return Ok(());
        }
        self.prepare_workspace(sync)?;
        let mirror = sync.mirrors.get_mut(addr).ok_or(Error::NoBuffer)?;
        let old = std::mem::replace(&mut mirror.block.used, block.used);
        let new = Extent { addr: mirror.on_gpu.offset(old), len: block.used - old };
        let shadow = mirror.gpu_shadow.offset(addr.0 % LINE + old);
        if let Some(pages) =
            mirror.pages.filter(|_| old <= TRACKED_BYTES && block.used > TRACKED_BYTES)
        {
            let mut tracker = lock(&self.host.tracker);
            tracker.watch(addr, pages, self.gpu);
            // Until now, all of this was compared at each push.
            tracker.note(addr, Extent { addr, len: old });
        }
        self.clear(sync, new.addr, new.len)?;
        self.clear(sync, shadow, new.len)?;
        self.add_entry(sync, addr, new, shadow)
    }

    fn release(&self, block: &Block, backing: Backing) -> Result<(), Error> {
        match backing {
            Backing::Given => {}
            Backing::Pages => self.unmap(block.extent)?,
            Backing::Allocation(allocation) => self.channel.send(&Request::Free(allocation)),
        }
        Ok(())
    }

    /// Whether the GPU has pages at any address of a range, for registered memory of this process.
    pub(super) fn has_pages_at(&self, extent: Extent) -> bool {
        let blocks = lock(&self.host.blocks);
        let has_its_address = |block: &Block| !blocks.is_elsewhere(block.extent.addr, self.gpu);
        self.page_bytes > 0 && blocks.registered_near(extent, self.page_bytes).any(has_its_address)
    }

    /// Asks for GPU pages at a range's own addresses. Any outcome but `Done` leaves nothing to
    /// undo.
    fn map(&self, extent: Extent) -> Result<Mapping, Error> {
        match self.channel.ask(|question| Request::Map(question, self.gpu, extent))? {
            Notice::Mapped(_, Mapping::Failed) => self.unmap(extent).map(|()| Mapping::Failed),
            Notice::Mapped(_, mapping) => Ok(mapping),
            _ => Err(wrong_answer()),
        }
    }

    fn unmap(&self, extent: Extent) -> Result<(), Error> {
        self.channel.ask(|question| Request::Unmap(question, self.gpu, extent)).map(drop)
    }
}
