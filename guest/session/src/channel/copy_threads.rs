//! Threads that share a batch of large copies, since one core moves less than a fast schedule does.

use std::ptr::NonNull;
use std::sync::{Arc, PoisonError};

use evenbeat_ipc::sync::{Condvar, Mutex};
use evenbeat_ipc::{SharedBytes, SharedBytesMut};

use crate::os::lock;
use crate::os::thread::{Thread, spawn};

/// There is one helper for each so many cores that the program may use.
const CORES_PER_HELPER: usize = 2;
const MOST_HELPERS: usize = 2;

/// The calling thread and its helpers. They start when first needed, and end when this is dropped.
#[derive(Default)]
pub(crate) struct CopyThreads {
    queue: Arc<Queue>,
    helpers: Option<Vec<Thread>>,
}

/// A copy between two ranges of one length.
pub(crate) struct Job {
    pub(crate) to: NonNull<[u8]>,
    pub(crate) from: NonNull<[u8]>,
}

// SAFETY: `CopyThreads::copy` is promised that any thread may use both ranges until it returns.
unsafe impl Send for Job {}

#[derive(Default)]
struct Queue {
    jobs: Mutex<Jobs>,
    posted: Condvar,
    done: Condvar,
}

#[derive(Default)]
struct Jobs {
    waiting: Vec<Job>,
    unfinished: usize,
    closed: bool,
}

impl CopyThreads {
    /// Starts so many helpers now, whatever cores the machine has.
    #[cfg(test)]
    pub(crate) fn with_helpers(count: usize) -> Self {
        let queue = Arc::default();
        Self { helpers: Some(start_helpers(&queue, count)), queue }
    }

    /// Does some jobs, in any order.
    ///
    /// # Safety
    ///
    /// Their ranges are valid for the call, and no reference refers to one that is written.
    pub(crate) unsafe fn copy(&mut self, batch: impl Iterator<Item = Job>) {
        let mut jobs = lock(&self.queue.jobs);
        jobs.waiting.extend(batch);
        jobs.unfinished = jobs.waiting.len();
        let wants_help = jobs.unfinished > 1;
        drop(jobs);
        if wants_help {
            self.helpers.get_or_insert_with(|| {
                let cores = std::thread::available_parallelism().map_or(1, usize::from);
                start_helpers(&self.queue, (cores / CORES_PER_HELPER).min(MOST_HELPERS))
            });
            self.queue.posted.notify_all();
        }
        self.queue.work();
        drop(self.queue.done.wait_while(lock(&self.queue.jobs), |jobs| jobs.unfinished > 0));
    }
}

impl Queue {
    fn work(&self) {
        let mut jobs = lock(&self.jobs);
        while let Some(Job { to, from }) = jobs.waiting.pop() {
            drop(jobs);
            // SAFETY: `copy` does not return before this job is counted as finished.
            unsafe {
                SharedBytesMut::from_raw(to).copy_from_nontemporal(SharedBytes::from_raw(from))
            };
            jobs = lock(&self.jobs);
            jobs.unfinished -= 1;
        }
        drop(jobs);
        self.done.notify_one();
    }

    fn help(&self) {
        let is_idle = |jobs: &mut Jobs| jobs.waiting.is_empty() && !jobs.closed;
        let wait = || self.posted.wait_while(lock(&self.jobs), is_idle);
        while !wait().unwrap_or_else(PoisonError::into_inner).closed {
            self.work();
        }
    }
}

impl Drop for CopyThreads {
    fn drop(&mut self) {
        lock(&self.queue.jobs).closed = true;
        self.queue.posted.notify_all();
        self.helpers.take().into_iter().flatten().for_each(Thread::join);
    }
}

/// A helper that cannot be started is left out. The work then only takes longer.
fn start_helpers(queue: &Arc<Queue>, count: usize) -> Vec<Thread> {
    let start = |queue: Arc<Queue>| spawn(c"evenbeat-copy", move || queue.help()).ok();
    std::iter::repeat_n(queue.clone(), count).filter_map(start).collect()
}
