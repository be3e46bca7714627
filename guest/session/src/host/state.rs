//! What is known of the process's host memory as a whole.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use evenbeat_core::device::Extent;

use super::blocks::Blocks;
use super::sharers::Sharers;
use super::threads;
use super::tracker::Tracker;
use crate::os::lock;

/// The state of host memory that the process and the coherence of each of its GPUs share.
pub(crate) struct HostState {
    /// No other lock is taken while this one is held.
    pub(crate) blocks: Mutex<Blocks>,
    /// Whoever reads or writes the blocks' memory for a GPU holds it too, and takes it before any
    /// exclusion.
    pub(crate) tracker: Mutex<Tracker>,
    /// No other lock is taken while this one is held.
    pub(crate) sharers: Mutex<Sharers>,
    /// The program's threads that are waiting for a GPU.
    waiting: AtomicUsize,
    gpus: usize,
}

impl HostState {
    pub(crate) fn new(gpus: usize) -> Self {
        Self {
            blocks: Mutex::new(Blocks::new(gpus)),
            tracker: Mutex::default(),
            sharers: Mutex::default(),
            waiting: AtomicUsize::new(0),
            gpus,
        }
    }

    /// Has the next push compare all of a copy's source, however that was written.
    pub(crate) fn note_read(&self, source: Extent) {
        let block = lock(&self.blocks).at(source.addr);
        block.inspect(|block| lock(&self.tracker).note(block.extent.addr, source));
    }

    /// Runs a wait for a GPU, and meanwhile counts this thread as one that cannot be polling
    /// memory.
    pub(crate) fn waiting<T>(&self, wait: impl FnOnce() -> T) -> T {
        self.waiting.fetch_add(1, Ordering::Relaxed);
        let outcome = wait();
        self.waiting.fetch_sub(1, Ordering::Relaxed);
        outcome
    }

    /// Whether a thread of the program's, or a second GPU, may be polling what a GPU writes. Call
    /// it only from one of the library's own threads.
    pub(crate) fn may_be_polled(&self) -> bool {
        let waiting = self.waiting.load(Ordering::Relaxed);
        self.gpus > 1 || waiting == 0 || threads::others().len() != waiting
    }
}
