//! Memory that a graph's node allocates.
//!
//! Its address is part of the graph, so it is taken from the arena when the node is made. It goes
//! back once it is not live and no graph or instance names it.

use std::collections::BTreeMap;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use evenbeat_core::device::{DeviceAddr, Extent, GpuId};
use evenbeat_core::order::StreamKind;
use evenbeat_core::program::Point;

use super::{Action, Work};
use crate::{Error, Process, lock};

/// The memory of a node that allocates.
pub struct Allocation {
    /// Where it lies.
    pub extent: Extent,
    /// The GPU that it is on.
    pub gpu: GpuId,
    /// Its buffer's number, which tells whether something else has freed that.
    buffer: u64,
    /// Whether the last to be enqueued for it was its allocation, and not its free.
    pub(super) live: AtomicBool,
    /// The end of the last launch that allocated or freed it. Every instance of its node, and of that
    /// node's copies, has this one address, so the next to allocate waits for that.
    pub(super) last: Mutex<Option<Point>>,
}

/// The bytes that the graphs of a process have on one GPU.
#[derive(Clone, Copy, Debug, Default)]
pub struct GraphMemory {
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
pub(super) struct Allocations {
    all: BTreeMap<DeviceAddr, Arc<Allocation>>,
    counts: BTreeMap<GpuId, GraphMemory>,
}

impl Process {
    /// The work of a node that allocates, and where its memory is.
    pub fn allocate_work(&self, gpu: GpuId, len: u64) -> Result<(Work, DeviceAddr), Error> {
        self.reap()?;
        let buffer = self.locate(self.allocate(gpu, len, 0)?).ok_or(Error::NoBuffer)?.buffer;
        let extent = buffer.extent;
        let live = AtomicBool::new(false);
        let allocation =
            Arc::new(Allocation { extent, gpu, buffer: buffer.id, live, last: Mutex::default() });
        lock(&self.graph_state.allocations).all.insert(extent.addr, allocation.clone());
        self.graph_memory(gpu, |_| ());
        Ok((Work::on_gpu(Action::Allocate(allocation), gpu, None), extent.addr))
    }

    /// The work of a node that frees what another allocates.
    pub fn free_work(&self, addr: DeviceAddr) -> Result<Work, Error> {
        let allocation = self.graph_allocation(addr).ok_or(Error::NoBuffer)?;
        Ok(Work::on_gpu(Action::Free(allocation.clone()), allocation.gpu, None))
    }

    /// Frees memory that a graph has left live, without waiting. Gives `None` for any other memory.
    pub fn free_from_graph(&self, addr: DeviceAddr) -> Option<Result<(), Error>> {
        let was_live = self.graph_allocation(addr)?.live.swap(false, Ordering::Relaxed);
        Some(self.reap().and(was_live.then_some(()).ok_or(Error::NoBuffer)))
    }

    /// Brings the counts for a GPU up to date, and lets the caller read or reset them.
    pub fn graph_memory<T>(&self, gpu: GpuId, visit: impl FnOnce(&mut GraphMemory) -> T) -> T {
        let Allocations { all, counts } = &mut *lock(&self.graph_state.allocations);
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
    pub fn reap(&self) -> Result<(), Error> {
        let is_dead =
            |it: &Arc<Allocation>| Arc::strong_count(it) == 1 && !it.live.load(Ordering::Relaxed);
        let dead: Vec<_> =
            lock(&self.graph_state.allocations).all.extract_if(.., |_, it| is_dead(it)).collect();
        dead.iter()
            .filter(|(_, it)| self.still_has(it))
            .try_for_each(|&(addr, _)| self.free_soon(addr))
    }

    /// Frees GPU memory once all work so far on its GPU is done, without waiting.
    pub fn free_soon(&self, addr: DeviceAddr) -> Result<(), Error> {
        let gpu = self.locate(addr).ok_or(Error::NoBuffer)?.buffer.gpu;
        let points = self.link.state()?.order.gpu_frontier(gpu);
        let stream = self.create_stream(gpu, StreamKind::NonBlocking)?;
        let waited = points.into_iter().try_for_each(|point| self.follow(stream, point));
        waited.and_then(|()| self.free_after(stream, addr)).and(self.destroy_stream(stream))
    }

    fn graph_allocation(&self, addr: DeviceAddr) -> Option<Arc<Allocation>> {
        let found = lock(&self.graph_state.allocations).all.get(&addr).cloned();
        found.filter(|allocation| self.still_has(allocation))
    }

    fn still_has(&self, allocation: &Allocation) -> bool {
        self.locate(allocation.extent.addr).is_some_and(|it| it.buffer.id == allocation.buffer)
    }
}
