//! What the user is to be told, and what counts for the exit status. None of it is ever sent.

use std::collections::{BTreeSet, VecDeque};
use std::fmt;
use std::time::Duration;

use super::processes::ProcessId;
use crate::failure::Failure;

/// The most diagnostics that wait to be read. Any more are dropped.
const UNREAD: usize = 256;

/// Something that the user should be told.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Diagnostic {
    /// A worker has failed under the [program's own process](super::Client::follow).
    Failed(Failure),
    /// One has failed under the work of other processes.
    OtherFailed(Failure),
    /// One has failed while no process had work on a GPU.
    IdleFailed(Failure),
    /// A GPU could not preload all of the program's code.
    NoRoomForCode,
    /// Some of its uploads cannot be kept.
    NoRoomToKeep,
    /// Kernels' text has been dropped, since its process did not take it.
    TextDropped,
    /// Some has come while several processes had kernels that could have printed it.
    TextOfSeveral,
    /// A process has waited long. Each is named once for each cause.
    Waiting(WaitReason),
}

/// What a process waits for, that its user cannot see.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum WaitReason {
    /// Running kernels, which keep its code from loading.
    Kernels,
    /// Its code, on the command lane or in the driver.
    Code,
    /// All the code of its files, in the driver.
    Preloads,
    /// A kernel of a process that has ended.
    Orphan,
    /// New workers.
    Restart,
    /// Room on the GPU for a kernel of ours, which copies or shows that work has ended.
    Room,
    /// A kernel that is ahead of it only because they share a queue.
    Queue,
    /// Memory that kept uploads are still copied from.
    Kept,
    /// Running kernels, which must not see a part of a large change to host memory.
    Isolation,
    /// The other ranks of a communicator.
    Ranks,
}

impl WaitReason {
    /// How long it lasts before the user is told.
    fn report_after(self) -> Duration {
        Duration::from_secs(match self {
            Self::Code | Self::Room | Self::Kept | Self::Isolation => 10,
            Self::Preloads => 5,
            Self::Ranks | Self::Queue => 60,
            Self::Kernels | Self::Orphan | Self::Restart => 2,
        })
    }
}

impl fmt::Display for WaitReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Kernels => {
                "waiting to load a module, which cannot happen while a kernel is running"
            }
            Self::Code => "waiting for a module to cross the command lane and load",
            Self::Preloads => {
                "loading all of the program's code, so that the bus cannot tell which of it is used"
            }
            Self::Orphan => {
                "waiting for a kernel that was left running by a process that has ended"
            }
            Self::Ranks => "waiting for the other ranks of a communicator",
            Self::Restart => "waiting for the GPU's worker to restart",
            Self::Kept => "waiting for memory that --keep has, until the uploads so far have ended",
            Self::Isolation => {
                "waiting for a kernel to end, since more host memory has changed than it can be shown at once"
            }
            Self::Queue => {
                "waiting for a kernel of another stream or branch, since the GPU has no queue free"
            }
            Self::Room => {
                "waiting for a copy or an event, which has no room while kernels fill the GPU"
            }
        })
    }
}

/// Who waits, for what, and a number that changes whenever the wait has come further.
pub(super) type Waiter = (ProcessId, WaitReason, u64);

#[derive(Default)]
pub(super) struct Diagnostics {
    unread: VecDeque<Diagnostic>,
    /// The attachments of the program's own process. It has a new one after each `exec`.
    pub(super) followed: BTreeSet<ProcessId>,
    /// The first error that counts for the exit status.
    pub(super) program_error: Option<Failure>,
    /// The present wait, and when it began.
    waiter: Option<(Waiter, Duration)>,
    told: BTreeSet<(ProcessId, WaitReason)>,
    told_once: Vec<Diagnostic>,
}

impl Diagnostics {
    pub(super) fn take(&mut self) -> Option<Diagnostic> {
        self.unread.pop_front()
    }

    /// Counts an error, if it befell the program's own process. Says whether it did.
    pub(super) fn count(&mut self, process: ProcessId, failure: &Failure) -> bool {
        let counts = self.followed.contains(&process);
        if counts {
            self.program_error.get_or_insert_with(|| failure.clone());
        }
        counts
    }

    pub(super) fn watch(&mut self, now: Duration, waiter: Option<Waiter>) {
        self.waiter.take_if(|(known, _)| Some(*known) != waiter);
        let Some(waiter @ (process, wait, _)) = waiter else { return };
        let (_, since) = *self.waiter.get_or_insert((waiter, now));
        if now - since >= wait.report_after() && self.told.insert((process, wait)) {
            self.push(Diagnostic::Waiting(wait));
        }
    }

    pub(super) fn forget(&mut self, process: ProcessId) {
        self.told.retain(|(told, _)| *told != process);
    }

    pub(super) fn push_once(&mut self, diagnostic: Diagnostic) {
        if !self.told_once.contains(&diagnostic) {
            self.told_once.push(diagnostic.clone());
            self.push(diagnostic);
        }
    }

    pub(super) fn push(&mut self, diagnostic: Diagnostic) {
        if self.unread.len() < UNREAD {
            self.unread.push_back(diagnostic);
        }
    }
}
