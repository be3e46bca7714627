//! Who may touch a device's pinned memory, and when.
//!
//! Three parties use a host buffer: the worker's thread, a copy thread and the GPU's DMA engine.
//! Only one may do so at a time. [`HostBuffers`] keeps the two threads apart by ownership: a
//! buffer's memory is either in the table or in a [`LentBuffer`]. [`DmaTracker`] knows when a DMA
//! is certainly over.

use std::sync::Arc;

use super::resources::{Fence, HostBuffer, Queue, Setup};

/// The memory of one host buffer, in whatever type its back end keeps it.
pub type HostMemory = Box<dyn AsMut<[u8]> + Send>;

/// The host buffers of one device.
#[derive(Default)]
pub struct HostBuffers {
    /// `None` while it is lent.
    memory: Vec<Option<HostMemory>>,
    /// Each lent buffer holds a clone, which both names its table and counts it as lent.
    owner: Arc<()>,
}

/// A host buffer that has left its device, with sole access to its memory.
pub struct LentBuffer {
    buffer: HostBuffer,
    memory: HostMemory,
    /// Declared after the memory so that it is dropped after it.
    owner: Arc<()>,
}

impl HostBuffers {
    /// The buffers are numbered in this order.
    pub fn new(memory: impl IntoIterator<Item = HostMemory>) -> Self {
        Self { memory: memory.into_iter().map(Some).collect(), owner: Arc::default() }
    }

    /// Whether there is such a buffer, and it is not lent.
    pub fn holds(&self, buffer: HostBuffer) -> bool {
        self.memory.get(buffer.0 as usize).is_some_and(Option::is_some)
    }

    /// The memory of a buffer that it [holds](Self::holds).
    pub fn bytes(&mut self, buffer: HostBuffer) -> &mut [u8] {
        let memory = self.memory[buffer.0 as usize].as_deref_mut();
        memory.expect("the host buffer is lent").as_mut()
    }

    /// Moves out the memory of a buffer that it [holds](Self::holds).
    pub fn lend(&mut self, buffer: HostBuffer) -> LentBuffer {
        let memory = self.memory[buffer.0 as usize].take().expect("the host buffer is lent");
        LentBuffer { buffer, memory, owner: Arc::clone(&self.owner) }
    }

    /// Moves it back in. It panics if another table lent it.
    pub fn take_back(&mut self, lent: LentBuffer) -> HostBuffer {
        assert!(Arc::ptr_eq(&lent.owner, &self.owner), "the host buffer is another device's");
        self.memory[lent.buffer.0 as usize] = Some(lent.memory);
        lent.buffer
    }

    /// Drops the memory that it holds. Returns whether all that it lent has been dropped too.
    #[must_use]
    pub fn release(mut self) -> bool {
        Arc::get_mut(&mut self.owner).is_some()
    }
}

impl LentBuffer {
    /// Its memory.
    pub fn bytes(&mut self) -> &mut [u8] {
        (*self.memory).as_mut()
    }
}

/// Follows the calls on a device, to know which host buffers no DMA can still be using.
///
/// The DMAs of each queue are numbered from one. They finish in that order, so a fence that is
/// reached shows all that were started before it to be over.
pub struct DmaTracker {
    started: DmaCounts,
    finished: DmaCounts,
    /// For each host buffer, its latest DMA in each queue.
    buffers: Vec<DmaCounts>,
    /// For each fence, the index of its queue and the number of DMAs ahead of it.
    fences: Vec<(usize, u64)>,
}

type DmaCounts = [u64; Queue::COUNT];

impl DmaTracker {
    /// For a device with this setup. Later calls must name only its queues, buffers and fences.
    pub fn new(setup: &Setup) -> Self {
        Self {
            started: DmaCounts::default(),
            finished: DmaCounts::default(),
            buffers: vec![DmaCounts::default(); setup.host_buffers.len()],
            fences: vec![(0, 0); setup.fences as usize],
        }
    }

    /// Call before a DMA is started.
    pub fn starting(&mut self, queue: Queue, buffer: HostBuffer) {
        let queue = queue.index();
        self.started[queue] += 1;
        self.buffers[buffer.0 as usize][queue] = self.started[queue];
    }

    /// Call once a fence has been moved to the end of a queue.
    pub fn signalled(&mut self, queue: Queue, fence: Fence) {
        self.fences[fence.0 as usize] = (queue.index(), self.started[queue.index()]);
    }

    /// Call once a fence has been found reached.
    pub fn reached(&mut self, fence: Fence) {
        let (queue, ahead) = self.fences[fence.0 as usize];
        self.finished[queue] = self.finished[queue].max(ahead);
    }

    /// Call once all queues have been found empty.
    pub fn drained(&mut self) {
        self.finished = self.started;
    }

    /// Panics unless every DMA with this buffer is known to be over.
    pub fn assert_idle(&self, buffer: HostBuffer) {
        let mut queues = self.buffers[buffer.0 as usize].iter().zip(&self.finished);
        let is_idle = queues.all(|(latest, finished)| latest <= finished);
        assert!(is_idle, "a host buffer was touched during its DMA");
    }
}
