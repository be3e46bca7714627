//! Host memory that kernels may be given: pinned, managed and registered.
//!
//! It has one address on the host and on every GPU. Its [`blocks`] get GPU memory behind that address
//! when they are first needed, which [`sighting`] finds out. From then on each GPU's
//! [`Coherence`](crate::coherence::Coherence) keeps the two the same. For that, the [`tracker`] says
//! which pages the host has written, and [`exclusion`] keeps the program's threads from seeing half
//! of a change.

mod blocks;
pub(crate) mod exclusion;
pub(crate) mod sighting;
mod threads;
mod tracker;

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use evenbeat_core::device::{DeviceAddr, Extent, GpuId};
use evenbeat_core::program::{Request, StreamId};

use self::blocks::PoolKind;
pub(crate) use self::blocks::{Block, Blocks, Origin};
pub(crate) use self::tracker::Tracker;
use crate::address_space::{self, page_bytes, pointer};
use crate::buffers::{Kind, Place};
use crate::coherence::Contents;
use crate::memory::{ask_for_addresses, take_from_arena};
use crate::{Error, Process, lock};

/// A buffer that is at most this part of a pool goes in one.
const POOLED_SHARE: u64 = 8;
/// Where pages cannot move, pinned memory takes up to this part of an arena in case a kernel needs it.
const EAGER_SHARE: u64 = 16;

/// What a process and the coherence of each of its GPUs share.
pub(crate) struct Host {
    /// Taken last of all.
    pub(crate) blocks: Mutex<Blocks>,
    /// Also held by whoever reads or writes blocks for a GPU, and taken before any exclusion.
    pub(crate) tracker: Mutex<Tracker>,
    /// The program's threads that are waiting for a GPU.
    waiting: AtomicUsize,
    gpus: usize,
}

impl Host {
    pub(crate) fn new(gpus: usize) -> Self {
        Self {
            blocks: Mutex::new(Blocks::new(gpus)),
            tracker: Mutex::default(),
            waiting: AtomicUsize::new(0),
            gpus,
        }
    }

    /// Has the next push compare all of a copy's source, however that was written.
    pub(crate) fn note_read(&self, source: Extent) {
        let block = lock(&self.blocks).at(source.addr);
        block.inspect(|block| lock(&self.tracker).note(block.extent.addr, source));
    }

    /// Counts this thread as unable to look at memory, until a call returns.
    pub(crate) fn waiting<T>(&self, wait: impl FnOnce() -> T) -> T {
        self.waiting.fetch_add(1, Ordering::Relaxed);
        let outcome = wait();
        self.waiting.fetch_sub(1, Ordering::Relaxed);
        outcome
    }

    /// Whether a thread of the program's, or a second GPU, may be polling what a GPU writes. The caller
    /// is no such thread.
    pub(crate) fn may_be_polled(&self) -> bool {
        let waiting = self.waiting.load(Ordering::Relaxed);
        self.gpus > 1 || waiting == 0 || threads::others().len() != waiting
    }
}

impl Process {
    /// Allocates zeroed host memory that copies read and write in stream order. Where the GPUs can
    /// move pages, it takes no GPU memory until a kernel is given it.
    pub fn allocate_pinned(&self, gpu: GpuId, len: u64, flags: u32) -> Result<DeviceAddr, Error> {
        self.check()?;
        let len = len.max(1);
        let addr = if self.can_move_pages() {
            self.allocate_host(None, len)?
        } else {
            let taken = lock(&self.host.blocks).arena_bytes.saturating_add(len);
            let has_room = taken <= self.gpu(gpu).arena.len / EAGER_SHARE;
            match has_room.then(|| self.allocate_host(Some(gpu), len)) {
                Some(Ok(addr)) => addr,
                _ => self.insert_block(address_space::map(len)?, Origin::Anywhere),
            }
        };
        self.buffers()?.insert(gpu, Extent { addr, len }, Kind::Pinned, flags);
        Ok(addr)
    }

    /// Allocates zeroed host memory that a GPU's kernels can use from the start.
    pub fn allocate_managed(&self, gpu: GpuId, len: u64, flags: u32) -> Result<DeviceAddr, Error> {
        self.check()?;
        let len = len.max(1);
        let addr = self.allocate_host(Some(gpu), len)?;
        self.buffers()?.insert(gpu, Extent { addr, len }, Kind::Managed, flags);
        Ok(addr)
    }

    /// Gives a module's variable a copy on the host, which is kept coherent with it for as long as
    /// the process lives. It has the variable's address, unless the process has something there. No
    /// kernel may be using it. The stream is on its GPU.
    pub fn share_variable(&self, stream: StreamId, variable: Extent) -> Result<Extent, Error> {
        let gpu = stream.gpu();
        let mut value = vec![0; variable.len as usize];
        self.download(stream, &mut value, variable.addr)?;
        let mut buffers = self.buffers()?;
        let skipped = variable.addr.0 % page_bytes();
        let addr = match buffers.map_variable(variable) {
            true => variable.addr,
            false => address_space::map(skipped + variable.len)?.addr.offset(skipped),
        };
        let host = Extent { addr, ..variable };
        // SAFETY: the memory is this variable's alone, is as long as the value, and is never unmapped.
        unsafe { pointer(addr).copy_from(value.as_ptr(), value.len()) };
        buffers.remove(variable.addr, &[Kind::Global]);
        buffers.insert(gpu, host, Kind::Registered, 0);
        drop(buffers);
        self.insert_block(host, Origin::Variable(gpu, variable.addr));
        self.coherence[gpu.index()].share(addr, Contents::Any).map(|()| host)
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
        let mut buffers = self.buffers()?;
        if buffers.overlaps(extent) {
            return Err(Error::Registered);
        }
        if self.is_on_gpu(extent.addr) || lock(&self.host.blocks).at(extent.addr).is_some() {
            return Err(Error::BadRegion);
        }
        buffers.insert(gpu, extent, Kind::Registered, flags);
        drop(buffers);
        self.insert_block(extent, Origin::Registered);
        let shared = self.coherence.iter().try_for_each(|gpu| gpu.share_if_mapped(extent));
        shared.inspect_err(|_| drop(self.unregister(extent.addr)))
    }

    /// Where a GPU's kernels have a byte, if they can reach it yet.
    pub fn on_gpu(&self, place: &Place, gpu: GpuId) -> Option<DeviceAddr> {
        self.link.socket.get().ok()?;
        match place.buffer.kind.is_host() {
            true => lock(&self.host.blocks).on_gpu(place.addr(), gpu),
            false => (place.buffer.gpu == gpu).then(|| place.addr()),
        }
    }

    /// Where a GPU's kernels have a byte. Host memory gets GPU memory at the first asking, and is
    /// kept coherent from then on. Another GPU's memory is out of reach.
    pub fn reach(&self, place: Place, gpu: GpuId) -> Result<DeviceAddr, Error> {
        if place.buffer.kind.is_host() && self.on_gpu(&place, gpu).is_none() {
            self.coherence[gpu.index()].share(place.addr(), Contents::Any)?;
        }
        self.on_gpu(&place, gpu).ok_or(Error::NoBuffer)
    }

    /// Lets go of a host buffer whose last use has settled.
    pub(crate) fn release_host(&self, buffer: Extent) -> Result<(), Error> {
        if lock(&self.host.blocks).is_pooled(buffer.addr) {
            // SAFETY: the buffer is in a pool of ours, and has yet to go back to it.
            unsafe { pointer(buffer.addr).write_bytes(0, buffer.len as usize) };
        }
        let Some(block) = lock(&self.host.blocks).remove(buffer.addr) else { return Ok(()) };
        self.coherence.iter().try_for_each(|gpu| gpu.unshare(block.extent.addr))?;
        // SAFETY: each came from the call that is undone here, and nothing uses it any more.
        unsafe {
            match (block.origin, self.reservation) {
                (Origin::Session, _) => {
                    address_space::unmap_at(block.extent);
                    self.link.send(&Request::Free(block.extent.addr));
                }
                (Origin::Arena(_, allocation), Some(reservation)) => {
                    reservation.back(block.extent, false)?;
                    self.link.send(&Request::Free(allocation));
                }
                (Origin::Anywhere, _) => address_space::unmap(block.extent),
                _ => {}
            }
        }
        Ok(())
    }

    fn can_move_pages(&self) -> bool {
        self.gpus().iter().all(|gpu| gpu.page_bytes > 0)
    }

    /// Takes memory from a pool or a new block. The GPU, if one is given, has it at that address.
    fn allocate_host(&self, gpu: PoolKind, len: u64) -> Result<DeviceAddr, Error> {
        // Memory for one GPU alone is put where that has some already, which saves moving pages.
        let arena = gpu.filter(|_| self.gpus().len() == 1 || !self.can_move_pages());
        let pool_bytes = match arena {
            Some(gpu) => 1 << (self.gpu(gpu).arena.len / 128).clamp(64 << 10, 2 << 20).ilog2(),
            None => self.gpus().iter().map(|gpu| gpu.page_bytes).min().unwrap_or_default(),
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
            self.coherence[gpu.index()].share(addr, contents)?;
            let is_at_home = lock(&self.host.blocks).on_gpu(addr, gpu) == Some(addr);
            if is_at_home { Ok(()) } else { Err(Error::OutOfMemory) }
        };
        share().inspect_err(|_| drop(self.release_host(Extent { addr, len }))).map(|()| addr)
    }

    /// Like every new block, it has a gap after it, so that its end is no other's start.
    fn block_in_arena(&self, gpu: GpuId, len: u64) -> Result<Block, Error> {
        let reservation = self.reservation.ok_or(Error::Unsupported("managed memory"))?;
        let page = page_bytes();
        let pages = len.checked_next_multiple_of(page).ok_or(Error::OutOfMemory)?;
        let allocation = take_from_arena(&self.link, gpu, pages.saturating_add(page))?;
        let extent = Extent { addr: DeviceAddr(allocation.0.next_multiple_of(page)), len };
        // SAFETY: the pages lie within the new allocation, so nothing else has them.
        unsafe { reservation.back(extent, true) }
            .inspect_err(|_| self.link.send(&Request::Free(allocation)))?;
        Ok(Block::whole(extent, Origin::Arena(gpu, allocation)))
    }

    fn block_in_session(&self, len: u64) -> Result<Block, Error> {
        // A forked child still has its parent's blocks. Such addresses are kept, and never used.
        loop {
            let addr = ask_for_addresses(&self.link, len.saturating_add(1))?;
            let extent = Extent { addr, len };
            let mapped = address_space::map_at(extent);
            if mapped.inspect_err(|_| self.link.send(&Request::Free(addr)))? {
                return Ok(Block::whole(extent, Origin::Session));
            }
        }
    }

    fn insert_block(&self, extent: Extent, origin: Origin) -> DeviceAddr {
        lock(&self.host.blocks).insert(Block::whole(extent, origin));
        extent.addr
    }
}
