//! Notices when kernels leave the GPU no room for ours, so that this ends in an error and not a hang.
//!
//! A local GPU copies, and tells the host of a kernel's end, with no compute unit. We use small kernels
//! for both. A grid that fills every unit keeps those out, and it may be polling for what the host does
//! once they have run. A stream that is held up in this way looks like one with a long kernel. So when
//! one stands still beside a large grid, a *trial* kernel of ours is sent in a stream of its own. It gets
//! in as soon as any block ends.
//!
//! With no reserved units, a kernel that prints much can be held up by its own grid in the same way.

use std::collections::BTreeMap;
use std::time::Duration;

use super::diagnostics::{WaitReason, Waiter};
use super::processes::ProcessId;
use super::resources::{Resources, StreamOp};
use super::streams::{StreamKey, Streams};
use crate::device::ChangeList;
use crate::limits::ROOM_WAIT;
use crate::program::{Point, StreamId};

/// How often the streams are looked at.
const INTERVAL: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Room {
    next_look: Duration,
    /// The streams that may have been short of room at the last look, and how far they had settled.
    watched: BTreeMap<StreamKey, u64>,
    trial: Option<Trial>,
}

struct Trial {
    /// The process whose stream stood still, and whose memory it uses.
    process: ProcessId,
    /// The end of its own stream.
    end: Point,
    since: Duration,
}

impl Room {
    /// Lets time pass. Gives a process that has had no room for too long.
    pub(super) fn poll(
        &mut self,
        now: Duration,
        streams: &mut Streams,
        resources: &mut Resources,
    ) -> Option<ProcessId> {
        self.trial.take_if(|trial| {
            streams.is_settled(trial.process, trial.end)
                || !resources.processes.is_live(trial.process)
        });
        if now < self.next_look {
            return None;
        }
        self.next_look = now + INTERVAL;
        let before =
            std::mem::replace(&mut self.watched, streams.short_of_room(resources).collect());
        let is_still = |(key, settled): &(&StreamKey, &u64)| {
            before.get(key) == Some(settled) && resources.processes.is_live(key.0)
        };
        let still: Vec<_> = self.watched.iter().filter(is_still).map(|(&key, _)| key).collect();
        let Some(trial) = &self.trial else {
            self.trial = still.iter().find_map(|&key| Trial::start(key, now, streams, resources));
            return None;
        };
        let &(process, _) = still.iter().find(|(_, id)| id.gpu() == trial.end.stream.gpu())?;
        (now - trial.since >= ROOM_WAIT).then_some(process)
    }

    /// The process whose trial has yet to get in.
    pub(super) fn waiter(&self) -> Option<Waiter> {
        self.trial.as_ref().map(|it| (it.process, WaitReason::Room, it.since.as_secs()))
    }
}

impl Trial {
    fn start(
        (process, stream): StreamKey,
        since: Duration,
        streams: &mut Streams,
        resources: &mut Resources,
    ) -> Option<Self> {
        let arena = &mut resources.gpus[stream.gpu().index()].arena;
        let list = arena.allocate(ChangeList::bytes_for(0), process)?;
        let stream = StreamId::new(stream.gpu(), StreamId::TRIAL);
        if streams.enqueue(process, stream, StreamOp::Trial(list)).is_err() {
            resources.free(list, process);
            return None;
        }
        streams.destroy(process, stream);
        Some(Self { process, end: Point { stream, count: 1 }, since })
    }
}
