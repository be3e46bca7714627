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
use crate::limits::{QUEUE_WAIT, RANKS_WAIT};

/// How often the streams are looked at.
const INTERVAL: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct SharedQueues {
    next_look: Duration,
    /// By the stream in front, its progress, and its limit.
    held: BTreeMap<((StreamKey, u64), Duration), Held>,
}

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
            // A rank that is only slow gets longer.
            let limit = streams.open_step_ahead(front.0).map_or(QUEUE_WAIT, |_| RANKS_WAIT);
            let since = before.get(&(front, limit)).map_or(now, |held| held.since);
            self.held.insert((front, limit), Held { process, since });
        }
        let overdue = self.held.iter().find(|&(&(_, limit), held)| now - held.since >= limit);
        overdue.map(|(_, held)| held.process)
    }

    pub(super) fn waiter(&self) -> Option<Waiter> {
        let for_kernels = self.held.iter().filter(|&(&(_, limit), _)| limit == QUEUE_WAIT);
        let (_, longest) = for_kernels.min_by_key(|(_, held)| held.since)?;
        Some((longest.process, WaitReason::Queue, longest.since.as_secs()))
    }
}
