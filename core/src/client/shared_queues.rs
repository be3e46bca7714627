//! Notices a kernel that holds up work which the program did not put behind it, so that this ends in an
//! error and not a hang.
//!
//! Streams share a queue when all are busy, and so do a graph's branches. The kernel in front may be
//! polling for the work behind it, which a local GPU might have run beside it.

use std::collections::BTreeMap;
use std::time::Duration;

use super::diagnostics::{WaitReason, Waiter};
use super::processes::ProcessId;
use super::resources::Resources;
use super::streams::{StreamKey, Streams};
use crate::limits::QUEUE_WAIT;

/// How often the streams are looked at.
const INTERVAL: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct SharedQueues {
    next_look: Duration,
    /// By the stream in front, and its progress.
    held: BTreeMap<(StreamKey, u64), Held>,
}

#[derive(Clone, Copy)]
struct Held {
    process: ProcessId,
    since: Duration,
}

impl SharedQueues {
    /// Lets time pass. Gives a process whose work has been held up for too long.
    pub(super) fn poll(
        &mut self,
        now: Duration,
        streams: &Streams,
        resources: &Resources,
    ) -> Option<ProcessId> {
        if now < self.next_look {
            return None;
        }
        self.next_look = now + INTERVAL;
        let before = std::mem::take(&mut self.held);
        for (front, process) in streams.holding_up(resources) {
            let since = before.get(&front).map_or(now, |held| held.since);
            self.held.insert(front, Held { process, since });
        }
        self.longest().filter(|held| now - held.since >= QUEUE_WAIT).map(|held| held.process)
    }

    pub(super) fn waiter(&self) -> Option<Waiter> {
        self.longest().map(|held| (held.process, WaitReason::Queue, held.since.as_secs()))
    }

    fn longest(&self) -> Option<Held> {
        self.held.values().min_by_key(|held| held.since).copied()
    }
}
