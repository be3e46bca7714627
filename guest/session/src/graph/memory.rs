//! Memory that a graph's node allocates.
//!
//! Its address is part of the graph, so it is taken from the arena when the node is made. It is
//! *live* from the node that allocates it to the one that frees it. It goes back to the arena once
//! it is not live and no graph or instance names it.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use evenbeat_core::device::{DeviceAddr, GpuId};

use crate::error::Error;
use crate::memory::{AddressMap, Memory};
use crate::os::lock;
use crate::work::{Action, Allocation, Work};

/// The bytes that the graphs of a process have on one GPU.
#[derive(Clone, Copy, Debug, Default)]
pub struct GraphMemoryUsage {
    /// Those that are live.
    pub used: u64,
    /// The most that have been.
    pub used_high: u64,
    /// Those that are taken from the arena.
    pub reserved: u64,
    /// The most that have been.
    pub reserved_high: u64,
}

#[derive(Default)]
pub(crate) struct Allocations {
    all: BTreeMap<DeviceAddr, Arc<Allocation>>,
    counts: BTreeMap<GpuId, GraphMemoryUsage>,
}

/// Keeps the memory of the nodes that allocate.
pub struct GraphMemory {
    pub(crate) addresses: Arc<AddressMap>,
    pub(crate) memory: Arc<Memory>,
    pub(crate) allocations: Mutex<Allocations>,
}

impl GraphMemory {
    /// The work of a node that allocates, and where its memory is.
    pub fn allocate_work(&self, gpu: GpuId, len: u64) -> Result<(Work, DeviceAddr), Error> {
        self.free_unused()?;
        let buffer = self
            .addresses
            .locate(self.memory.allocate(gpu, len, 0)?)
            .ok_or(Error::NoBuffer)?
            .buffer;
        let extent = buffer.extent;
        let live = AtomicBool::new(false);
        let allocation =
            Arc::new(Allocation { extent, gpu, buffer: buffer.id, live, last: Mutex::default() });
        lock(&self.allocations).all.insert(extent.addr, allocation.clone());
        self.usage(gpu, |_| ());
        Ok((Work::on_gpu(Action::Allocate(allocation), gpu, None), extent.addr))
    }

    /// The work of a node that frees what another allocates.
    pub fn free_work(&self, addr: DeviceAddr) -> Result<Work, Error> {
        let allocation = self.graph_allocation(addr).ok_or(Error::NoBuffer)?;
        Ok(Work::on_gpu(Action::Free(allocation.clone()), allocation.gpu, None))
    }

    /// Frees memory that a graph has left live, without waiting. Gives `None` for any other memory.
    pub fn free_live(&self, addr: DeviceAddr) -> Option<Result<(), Error>> {
        let was_live = self.graph_allocation(addr)?.live.swap(false, Ordering::Relaxed);
        Some(self.free_unused().and(was_live.then_some(()).ok_or(Error::NoBuffer)))
    }

    /// Whether a node's memory starts at an address.
    pub fn holds(&self, addr: DeviceAddr) -> bool {
        self.graph_allocation(addr).is_some()
    }

    /// Brings the counts for a GPU up to date, and lets the caller read or reset them.
    pub fn usage<T>(&self, gpu: GpuId, visit: impl FnOnce(&mut GraphMemoryUsage) -> T) -> T {
        let Allocations { all, counts } = &mut *lock(&self.allocations);
        let counts = counts.entry(gpu).or_default();
        let all = all.values().filter(|it| it.gpu == gpu);
        counts.reserved = all.clone().map(|it| it.extent.len).sum();
        counts.used =
            all.filter(|it| it.live.load(Ordering::Relaxed)).map(|it| it.extent.len).sum();
        counts.reserved_high = counts.reserved_high.max(counts.reserved);
        counts.used_high = counts.used_high.max(counts.used);
        visit(counts)
    }

    /// Gives back the memory that nothing can use any more.
    pub fn free_unused(&self) -> Result<(), Error> {
        let is_dead =
            |it: &Arc<Allocation>| Arc::strong_count(it) == 1 && !it.live.load(Ordering::Relaxed);
        let dead: Vec<_> =
            lock(&self.allocations).all.extract_if(.., |_, it| is_dead(it)).collect();
        dead.iter()
            .filter(|(_, it)| self.still_has(it))
            .try_for_each(|&(addr, _)| self.memory.free_soon(addr))
    }

    fn graph_allocation(&self, addr: DeviceAddr) -> Option<Arc<Allocation>> {
        let found = lock(&self.allocations).all.get(&addr).cloned();
        found.filter(|allocation| self.still_has(allocation))
    }

    fn still_has(&self, allocation: &Allocation) -> bool {
        self.addresses
            .locate(allocation.extent.addr)
            .is_some_and(|it| it.buffer.id == allocation.buffer)
    }
}
