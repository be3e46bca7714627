//! The pools of stream-ordered allocation.
//!
//! A block that is freed in a stream stays in its pool. That stream may have it again at once, and
//! any other stream once it waits for the free, or once the free has happened. What a pool holds
//! beyond its threshold goes back to the arena at the next synchronisation.

use std::collections::{BTreeMap, HashMap};

use evenbeat_core::device::DeviceAddr;
use evenbeat_guest::{EventId, GpuId, Process, StreamId};

use crate::ffi::{Class, Handle, Ptr, require};
use crate::status::{Error, Result};

#[derive(Default)]
pub struct Pools {
    pub(crate) all: BTreeMap<Handle, Pool>,
    /// For each GPU, the pool that the program has put in place of its default one.
    pub(crate) chosen: HashMap<GpuId, Handle>,
    /// The pool and size of each block that the program has.
    pub(crate) lent: HashMap<Ptr, (Handle, u64)>,
}

#[derive(Default)]
pub(crate) struct Pool {
    pub(crate) gpu: GpuId,
    pub(crate) idle: Vec<FreedBlock>,
    /// Zero for no limit.
    pub(crate) most: u64,
    pub(crate) threshold: u64,
    /// The three kinds of reuse, by attribute, that the program has switched off.
    pub(crate) forbidden: [bool; 3],
    pub(crate) used: u64,
    pub(crate) used_high: u64,
    pub(crate) reserved_high: u64,
}

#[derive(Clone, Copy)]
pub(crate) struct FreedBlock {
    pub(crate) addr: DeviceAddr,
    pub(crate) len: u64,
    /// The stream that it was freed in.
    pub(crate) stream: StreamId,
    /// Recorded in that stream at the free.
    pub(crate) freed: EventId,
}

impl Pools {
    /// Ends any pool's claim on a block that is about to be freed, and says which had one. Fails
    /// if the block was freed before.
    pub(crate) fn take_out(&mut self, ptr: Ptr) -> Result<Option<Handle>> {
        let mut idle = self.all.values().flat_map(|pool| &pool.idle);
        require(!idle.any(|block| Ptr::from(block.addr) == ptr))?;
        let Some((handle, len)) = self.lent.remove(&ptr) else { return Ok(None) };
        Ok(self.all.get_mut(&handle).map(|pool| pool.used -= len).map(|()| handle))
    }

    /// Whether a block starts there, lent or idle.
    pub(crate) fn holds(&self, ptr: Ptr) -> bool {
        let mut idle = self.all.values().flat_map(|pool| &pool.idle);
        self.lent.contains_key(&ptr) || idle.any(|block| Ptr::from(block.addr) == ptr)
    }

    /// Forgets the pools of a GPU, and the blocks that they have lent.
    pub fn forget(&mut self, process: &Process, gpu: GpuId) -> Result {
        self.chosen.remove(&gpu);
        self.lent.retain(|&ptr, _| {
            ptr.addr()
                .ok()
                .and_then(|addr| process.addresses().locate(addr))
                .is_some_and(|pos| pos.buffer.gpu != gpu)
        });
        self.all
            .extract_if(.., |_, pool| pool.gpu == gpu)
            .try_for_each(|(_, mut pool)| pool.trim(process, 0))?;
        // The program may still have its handle.
        self.default_pool(gpu);
        Ok(())
    }

    /// A GPU's default pool, which is made when first asked for.
    pub(crate) fn default_pool(&mut self, gpu: GpuId) -> Handle {
        let handle = default_handle(gpu);
        self.all.entry(handle).or_insert_with(|| Pool { gpu, ..Pool::default() });
        handle
    }

    pub(crate) fn current(&mut self, gpu: GpuId) -> Handle {
        self.chosen.get(&gpu).copied().unwrap_or_else(|| self.default_pool(gpu))
    }

    pub(crate) fn pool(&mut self, handle: Handle) -> Result<&mut Pool> {
        self.all.get_mut(&handle).ok_or(Error::InvalidValue)
    }
}

/// The handle of a GPU's default pool. It is far above the numbers of the pools that a program
/// makes.
pub(crate) fn default_handle(gpu: GpuId) -> Handle {
    Handle::new(Class::Pool, (1 << 48) + u64::from(gpu.0))
}

impl Pool {
    pub(crate) fn reserved(&self) -> u64 {
        self.used + self.idle.iter().map(|block| block.len).sum::<u64>()
    }

    /// Takes an idle block that is at most an eighth too large.
    pub(crate) fn reuse(
        &mut self,
        process: &Process,
        len: u64,
        stream: StreamId,
    ) -> Result<Option<FreedBlock>> {
        let [after_waits, once_done, _] = self.forbidden.map(|forbidden| !forbidden);
        for (index, &block) in self.idle.iter().enumerate() {
            if block.len.checked_sub(len).is_some_and(|spare| spare <= len / 8)
                && (block.stream == stream
                    || after_waits && process.events().is_awaited_by(stream, block.freed)?
                    || once_done && process.events().has_happened(block.freed)?)
            {
                process.events().destroy(block.freed)?;
                return Ok(Some(self.idle.remove(index)));
            }
        }
        Ok(None)
    }

    /// Gives back blocks whose free has happened, while the pool holds more than `keep` bytes.
    pub(crate) fn trim(&mut self, process: &Process, keep: u64) -> Result {
        let mut reserved = self.reserved();
        for index in (0..self.idle.len()).rev() {
            if reserved > keep && process.events().has_happened(self.idle[index].freed)? {
                let block = self.idle.remove(index);
                reserved -= block.len;
                block.release(process)?;
            }
        }
        Ok(())
    }
}

impl FreedBlock {
    /// Waits for the free to happen.
    pub(crate) fn release(self, process: &Process) -> Result {
        process.memory().free_at(self.freed, self.addr)?;
        Ok(process.events().destroy(self.freed)?)
    }
}
