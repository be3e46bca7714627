//! Allocating and registering host memory: pinned, managed and the program's own.

use std::sync::Arc;

use evenbeat_core::device::{DeviceAddr, Extent, GpuId};
use evenbeat_core::program::Request;

use super::address_map::AddressMap;
use super::removal::remove_when_idle;
use crate::access::Access;
use crate::arena::{ask_for_addresses, take_from_arena};
use crate::buffers::{BufferPos, Kind};
use crate::channel::Channel;
use crate::coherence::{CoherenceSet, Contents};
use crate::error::{Error, Unsupported};
use crate::gpus::Gpus;
use crate::host::{Block, HostState, Origin, PoolKind};
use crate::order::Streams;
use crate::os::address_space::{page_bytes, pointer};
use crate::os::{address_space, lock};

/// A buffer goes in a pool if it is at most one part in this many of a pool's size.
const POOLED_SHARE: u64 = 8;
/// Where pages cannot move, pinned memory takes up to one part in this many of an arena, in case a
/// kernel needs it.
const EAGER_SHARE: u64 = 16;

/// Makes host memory that copies and kernels can use.
pub struct HostMemory {
    pub(crate) channel: Arc<Channel>,
    pub(crate) gpus: Arc<Gpus>,
    pub(crate) coherence: Arc<CoherenceSet>,
    pub(crate) streams: Arc<Streams>,
    pub(crate) addresses: Arc<AddressMap>,
    pub(crate) host: Arc<HostState>,
}

impl HostMemory {
    /// Allocates zeroed host memory that copies read and write in stream order. Where the GPUs can
    /// move pages, it takes no GPU memory until a kernel is given it.
    pub fn allocate_pinned(&self, gpu: GpuId, len: u64, flags: u32) -> Result<DeviceAddr, Error> {
        self.channel.check()?;
        let len = len.max(1);
        let addr = if self.can_move_pages() {
            self.allocate_host(None, len)?
        } else {
            let taken = lock(&self.host.blocks).arena_bytes.saturating_add(len);
            let has_room = taken <= self.gpus.get(gpu).arena.len / EAGER_SHARE;
            match has_room.then(|| self.allocate_host(Some(gpu), len)) {
                Some(Ok(addr)) => addr,
                _ => self.insert_block(address_space::map(len)?, Origin::Anywhere),
            }
        };
        self.addresses.buffers()?.insert(gpu, Extent { addr, len }, Kind::Pinned, flags);
        Ok(addr)
    }

    /// Allocates zeroed host memory that a GPU's kernels can use from the start.
    pub fn allocate_managed(&self, gpu: GpuId, len: u64, flags: u32) -> Result<DeviceAddr, Error> {
        self.channel.check()?;
        let len = len.max(1);
        let addr = self.allocate_host(Some(gpu), len)?;
        self.addresses.buffers()?.insert(gpu, Extent { addr, len }, Kind::Managed, flags);
        Ok(addr)
    }

    /// Gives a module's variable, which holds `value`, a copy on the host. Returns where that is.
    pub(crate) fn mirror_variable(
        &self,
        gpu: GpuId,
        variable: Extent,
        value: &[u8],
    ) -> Result<Extent, Error> {
        assert_eq!(value.len() as u64, variable.len, "the value is the variable's");
        let mut buffers = self.addresses.buffers()?;
        let skipped = variable.addr.0 % page_bytes();
        let addr = match buffers.map_variable(variable) {
            true => variable.addr,
            false => address_space::map(skipped + variable.len)?.addr.offset(skipped),
        };
        let host = Extent { addr, ..variable };
        // SAFETY: the memory is this variable's alone, is as long as the value, and is never
        // unmapped.
        unsafe { pointer(addr).copy_from(value.as_ptr(), value.len()) };
        buffers.remove(variable.addr, &[Kind::Global]);
        buffers.insert(gpu, host, Kind::Registered, 0);
        drop(buffers);
        self.insert_block(host, Origin::Variable(gpu, variable.addr));
        self.coherence.of(gpu).share(addr, Contents::Any).map(|()| host)
    }

    /// Treats memory of the program's own as pinned.
    ///
    /// # Safety
    ///
    /// The memory stays valid while a copy or a kernel uses it.
    pub unsafe fn register(&self, gpu: GpuId, extent: Extent, flags: u32) -> Result<(), Error> {
        if extent.len == 0 || !address_space::is_mapped(extent) {
            return Err(Error::BadRegion);
        }
        let mut buffers = self.addresses.buffers()?;
        if buffers.overlaps(extent) {
            return Err(Error::Registered);
        }
        if self.addresses.is_in_arena(extent.addr)
            || lock(&self.host.blocks).at(extent.addr).is_some()
        {
            return Err(Error::BadRegion);
        }
        buffers.insert(gpu, extent, Kind::Registered, flags);
        drop(buffers);
        self.insert_block(extent, Origin::Registered);
        let shared = self.coherence.iter().try_for_each(|gpu| gpu.share_if_mapped(extent));
        shared.inspect_err(|_| drop(self.unregister(extent.addr)))
    }

    /// Lets no GPU write to some memory that has just been registered.
    pub fn forbid_writes(&self, extent: Extent) -> Result<(), Error> {
        self.addresses.buffers()?.access.set(extent, Access::Read);
        lock(&self.host.blocks).read_only.insert(extent.addr);
        Ok(())
    }

    /// Waits for all streams, and forgets the registered memory that starts at an address.
    pub fn unregister(&self, addr: DeviceAddr) -> Result<(), Error> {
        let buffer = remove_when_idle(&self.addresses, &self.streams, addr, &[Kind::Registered])?;
        if lock(&self.host.blocks).read_only.remove(&addr) {
            self.addresses.buffers()?.access.set(buffer.extent, Access::Write);
        }
        self.release(buffer.extent)
    }

    /// Where a GPU's kernels have a byte. Host memory gets GPU memory at the first asking, and is
    /// kept coherent from then on. Another GPU's memory is out of reach.
    pub fn reach(&self, pos: BufferPos, gpu: GpuId) -> Result<DeviceAddr, Error> {
        if pos.buffer.kind.is_host() && self.addresses.on_gpu(&pos, gpu).is_none() {
            self.coherence.of(gpu).share(pos.addr(), Contents::Any)?;
        }
        self.addresses.on_gpu(&pos, gpu).ok_or(Error::NoBuffer)
    }

    /// Lets go of a host buffer whose last use has settled.
    pub(crate) fn release(&self, buffer: Extent) -> Result<(), Error> {
        if lock(&self.host.blocks).is_pooled(buffer.addr) {
            // SAFETY: the buffer is in a pool of ours, and has yet to go back to it.
            unsafe { pointer(buffer.addr).write_bytes(0, buffer.len as usize) };
        }
        let Some(block) = lock(&self.host.blocks).remove(buffer.addr) else { return Ok(()) };
        self.coherence.iter().try_for_each(|gpu| gpu.unshare(block.extent.addr))?;
        // SAFETY: each came from the call that is undone here, and nothing uses it any more.
        unsafe {
            match (block.origin, self.addresses.reservation()) {
                (Origin::Session, _) => {
                    address_space::unmap_at(block.extent);
                    self.channel.send(&Request::Free(block.extent.addr));
                }
                (Origin::Arena(_, allocation), Some(reservation)) => {
                    reservation.back(block.extent, false)?;
                    self.channel.send(&Request::Free(allocation));
                }
                (Origin::Anywhere, _) => address_space::unmap(block.extent),
                _ => {}
            }
        }
        Ok(())
    }

    fn can_move_pages(&self) -> bool {
        self.gpus.all().iter().all(|gpu| gpu.page_bytes > 0)
    }

    /// Takes memory from a pool or a new block. If a GPU is given, it has the memory at the same
    /// address from the start.
    fn allocate_host(&self, gpu: PoolKind, len: u64) -> Result<DeviceAddr, Error> {
        // Memory for one GPU alone is put where that has some already, which saves moving pages.
        let arena = gpu.filter(|_| self.gpus.all().len() == 1 || !self.can_move_pages());
        let pool_bytes = match arena {
            Some(gpu) => 1 << (self.gpus.get(gpu).arena.len / 128).clamp(64 << 10, 2 << 20).ilog2(),
            None => self.gpus.all().iter().map(|gpu| gpu.page_bytes).min().unwrap_or_default(),
        };
        let new_block = |len| match arena {
            Some(gpu) => self.block_in_arena(gpu, len),
            None => self.block_in_session(len),
        };
        let addr = if len > pool_bytes / POOLED_SHARE {
            let block = new_block(len)?;
            self.insert_block(block.extent, block.origin)
        } else {
            loop {
                if let Some(addr) = lock(&self.host.blocks).take_from_pool(gpu, len) {
                    break addr;
                }
                let block = new_block(pool_bytes)?;
                lock(&self.host.blocks).insert_pool(block, gpu);
            }
        };
        let is_pooled = len <= pool_bytes / POOLED_SHARE;
        let share = || {
            self.coherence.iter().try_for_each(|gpu| gpu.grow(addr))?;
            let Some(gpu) = gpu else { return Ok(()) };
            let contents = if is_pooled { Contents::Any } else { Contents::Zeros };
            self.coherence.of(gpu).share(addr, contents)?;
            let is_at_home = lock(&self.host.blocks).on_gpu(addr, gpu) == Some(addr);
            if is_at_home { Ok(()) } else { Err(Error::OutOfMemory) }
        };
        share().inspect_err(|_| drop(self.release(Extent { addr, len }))).map(|()| addr)
    }

    /// A block at the addresses of an allocation. Like every new block it has a gap after it, so
    /// that a pointer to its end is no other block's start.
    fn block_in_arena(&self, gpu: GpuId, len: u64) -> Result<Block, Error> {
        let reservation = self.addresses.reservation().ok_or(Unsupported::ManagedMemory)?;
        let page = page_bytes();
        let pages = len.checked_next_multiple_of(page).ok_or(Error::OutOfMemory)?;
        let allocation = take_from_arena(&self.channel, gpu, pages.saturating_add(page))?;
        let extent = Extent { addr: DeviceAddr(allocation.0.next_multiple_of(page)), len };
        // SAFETY: the pages lie within the new allocation, so nothing else has them.
        unsafe { reservation.back(extent, true) }
            .inspect_err(|_| self.channel.send(&Request::Free(allocation)))?;
        Ok(Block::whole(extent, Origin::Arena(gpu, allocation)))
    }

    fn block_in_session(&self, len: u64) -> Result<Block, Error> {
        // A forked child still has its parent's blocks. Such addresses are kept, and never used.
        loop {
            let addr = ask_for_addresses(&self.channel, len.saturating_add(1))?;
            let extent = Extent { addr, len };
            let mapped = address_space::map_at(extent);
            if mapped.inspect_err(|_| self.channel.send(&Request::Free(addr)))? {
                return Ok(Block::whole(extent, Origin::Session));
            }
        }
    }

    fn insert_block(&self, extent: Extent, origin: Origin) -> DeviceAddr {
        lock(&self.host.blocks).insert(Block::whole(extent, origin));
        extent.addr
    }
}
