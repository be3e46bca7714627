//! The submissions of one tick. They are planned together, and then made one at a time.

use std::collections::VecDeque;
use std::time::Duration;

use super::layout::{COVER, OPEN};
use super::policy::Policy;
use super::queues::{Queues, Submission};
use super::staging::Staging;
use crate::device::{Builtin, Device, DeviceError};
use crate::failure::Failure;

pub(super) struct Batch {
    submissions: VecDeque<Submission>,
    size: usize,
    /// The least time between batches, if there is one, and so the earliest time for the next.
    interval: Option<Duration>,
    not_before: Duration,
}

impl Batch {
    pub(super) fn new(policy: Policy) -> Self {
        Self {
            submissions: VecDeque::new(),
            size: policy.batch_size,
            interval: policy.batch_interval,
            not_before: Duration::ZERO,
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.submissions.is_empty()
    }

    pub(super) fn clear(&mut self) {
        self.submissions.clear();
    }

    /// Adds the kernel that installs a new key for uploads.
    pub(super) fn add_key(&mut self, install: Builtin) {
        self.submissions.push_back(Submission::Builtin(OPEN, install));
    }

    /// Adds as much of the program's work as is ready and fits.
    pub(super) fn plan(
        &mut self,
        now: Duration,
        queues: &mut Queues,
        staging: &mut Staging,
    ) -> Result<(), Failure> {
        if now < self.not_before {
            return Ok(());
        }
        queues.plan(&mut self.submissions, self.size, staging)?;
        if let Some(interval) = self.interval.filter(|_| !self.is_empty()) {
            self.not_before = now + interval;
        }
        Ok(())
    }

    /// Makes the next submission, or a no-op if none is left. If the driver refuses one of the
    /// program's launches, nothing is submitted and the failure is returned.
    pub(super) fn submit_next(
        &mut self,
        device: &mut dyn Device,
    ) -> Result<Option<Failure>, DeviceError> {
        match self.submissions.pop_front() {
            None => device.builtin(COVER, &Builtin::NoOp)?,
            Some(Submission::Builtin(queue, kernel)) => device.builtin(queue, &kernel)?,
            Some(Submission::Launch(queue, launch)) => match device.launch(queue, &launch) {
                Err(DeviceError::Refused(why)) => return Ok(Some(Failure::Launch(why))),
                outcome => outcome?,
            },
        }
        Ok(None)
    }
}
