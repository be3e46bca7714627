//! The submissions of one tick. They are planned together, and then made one at a time.

use std::collections::VecDeque;

use super::layout::{COVER, OPEN};
use super::peer_progress::PeerProgress;
use super::policy::Policy;
use super::queues::{Queues, Submission};
use super::staging::Staging;
use crate::device::{Builtin, Device, DeviceError};
use crate::failure::Failure;

pub(super) struct Batch {
    submissions: VecDeque<Submission>,
    size: usize,
}

impl Batch {
    pub(super) fn new(policy: Policy) -> Self {
        Self { submissions: VecDeque::new(), size: policy.batch_size }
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

    /// Adds a kernel that serves the console.
    pub(super) fn add_for_console(&mut self, kernel: Builtin) {
        self.submissions.push_back(Submission::Builtin(COVER, kernel));
    }

    /// Adds as much of the program's work as is ready and fits.
    pub(super) fn plan(
        &mut self,
        queues: &mut Queues,
        staging: &mut Staging,
        peers: &PeerProgress,
    ) -> Result<(), Failure> {
        queues.plan(&mut self.submissions, self.size, staging, peers)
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
