//! Writes kernels' text on a thread of its own.
//!
//! The output may be a full pipe, whose reader waits for the GPU. So the service thread must go on taking
//! downloads, which hold credit of the whole session's. Only the notices that show work to be over wait
//! for the text before them.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{Sender, channel};
use std::time::Duration;

use evenbeat_core::console::Message;
use evenbeat_core::failure::Failure;
use evenbeat_core::limits::UNREAD_TEXT_BYTES;

use crate::os::thread::spawn;
use crate::os::{say, stdio};

type Job = Box<dyn FnOnce() + Send>;

#[derive(Default)]
pub(super) struct Printer {
    /// There is no thread until a kernel prints.
    jobs: Option<Sender<(Job, usize)>>,
    /// What the unfinished jobs cost.
    backlog: Arc<AtomicUsize>,
    has_dropped: bool,
}

impl Printer {
    pub(super) fn print(&mut self, messages: Vec<Message>) -> Result<(), Failure> {
        if self.backlog.load(SeqCst) >= UNREAD_TEXT_BYTES {
            if !std::mem::replace(&mut self.has_dropped, true) {
                self.then(|| {
                    say("kernels printed 64 MiB more than the output took, and some was dropped")
                });
            }
            return Ok(());
        }
        if self.jobs.is_none() {
            let (jobs, waiting) = channel::<(Job, usize)>();
            let backlog = self.backlog.clone();
            let work = move || {
                for (job, cost) in waiting {
                    job();
                    backlog.fetch_sub(cost, SeqCst);
                }
            };
            spawn(c"evenbeat-print", work)
                .map_err(|error| Failure::Launch(format!("no thread for its text: {error}")))?;
            self.jobs = Some(jobs);
        }
        let cost = messages.iter().map(Message::cost).sum();
        self.send(Box::new(move || stdio::print(&messages)), cost);
        Ok(())
    }

    pub(super) fn is_idle(&self) -> bool {
        self.backlog.load(SeqCst) == 0
    }

    /// Does something once the text so far is out. Call it only if it is not idle.
    pub(super) fn then(&self, job: impl FnOnce() + Send + 'static) {
        self.send(Box::new(job), 1);
    }

    pub(super) fn finish(&self) {
        while !self.is_idle() {
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    fn send(&self, job: Job, cost: usize) {
        self.backlog.fetch_add(cost, SeqCst);
        if self.jobs.as_ref().is_none_or(|jobs| jobs.send((job, cost)).is_err()) {
            self.backlog.store(0, SeqCst);
        }
    }
}
