//! Threads that share a run of large copies, since one core moves less than a fast schedule does.

use std::ptr::NonNull;
use std::sync::{Arc, Condvar, Mutex, PoisonError};

use evenbeat_ipc::{SharedBytes, SharedBytesMut};

use crate::lock;
use crate::thread::{Thread, spawn};

/// One helper for each so many cores beside the clock's, and at most so many.
const HELPERS: (usize, usize) = (2, 2);

/// Its helpers start when first needed, and end when it is dropped.
#[derive(Default)]
pub(crate) struct Crew {
    board: Arc<Board>,
    helpers: Option<Vec<Thread>>,
}

/// A copy between two ranges of one length.
pub(crate) struct Job {
    pub(crate) to: NonNull<[u8]>,
    pub(crate) from: NonNull<[u8]>,
}

// SAFETY: `Crew::copy` is promised that any thread may use both ranges until it returns.
unsafe impl Send for Job {}

#[derive(Default)]
struct Board {
    state: Mutex<State>,
    posted: Condvar,
    done: Condvar,
}

#[derive(Default)]
struct State {
    jobs: Vec<Job>,
    unfinished: usize,
    closed: bool,
}

impl Crew {
    /// Does some jobs, in any order.
    ///
    /// # Safety
    ///
    /// Their ranges are valid for the call, and no reference refers to one that is written.
    pub(crate) unsafe fn copy(&mut self, jobs: impl Iterator<Item = Job>) {
        let mut state = lock(&self.board.state);
        state.jobs.extend(jobs);
        state.unfinished = state.jobs.len();
        let is_shared = state.unfinished > 1;
        drop(state);
        if is_shared {
            self.helpers.get_or_insert_with(|| {
                let cores = std::thread::available_parallelism().map_or(1, usize::from);
                hire(&self.board, (cores / HELPERS.0).min(HELPERS.1))
            });
            self.board.posted.notify_all();
        }
        self.board.work();
        drop(self.board.done.wait_while(lock(&self.board.state), |state| state.unfinished > 0));
    }
}

impl Board {
    fn work(&self) {
        let mut state = lock(&self.state);
        while let Some(Job { to, from }) = state.jobs.pop() {
            drop(state);
            // SAFETY: `copy` does not return before this job is counted as finished.
            unsafe {
                SharedBytesMut::from_raw(to).copy_from_nontemporal(SharedBytes::from_raw(from))
            };
            state = lock(&self.state);
            state.unfinished -= 1;
        }
        drop(state);
        self.done.notify_one();
    }

    fn help(&self) {
        let is_idle = |state: &mut State| state.jobs.is_empty() && !state.closed;
        let wait = || self.posted.wait_while(lock(&self.state), is_idle);
        while !wait().unwrap_or_else(PoisonError::into_inner).closed {
            self.work();
        }
    }
}

impl Drop for Crew {
    fn drop(&mut self) {
        lock(&self.board.state).closed = true;
        self.board.posted.notify_all();
        self.helpers.take().into_iter().flatten().for_each(Thread::join);
    }
}

/// With fewer, the work only takes longer.
fn hire(board: &Arc<Board>, count: usize) -> Vec<Thread> {
    let start = |board: Arc<Board>| spawn(c"evenbeat-copy", move || board.help()).ok();
    std::iter::repeat_n(board.clone(), count).filter_map(start).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_job_is_done_when_the_call_returns() {
        let mut crew = Crew::default();
        crew.helpers = Some(hire(&crew.board, 3));
        let mut to = vec![0; 1 << 20];
        for round in 1..=200_u8 {
            let from = vec![round; to.len()];
            let len = to.len() / usize::from(1 + round % 9);
            let job = |(to, from): (&mut [u8], &[u8])| Job { to: to.into(), from: from.into() };
            // SAFETY: the chunks are apart, and outlive the call.
            unsafe { crew.copy(to.chunks_mut(len).zip(from.chunks(len)).map(job)) };
            assert!(to == from, "round {round}");
        }
    }
}
