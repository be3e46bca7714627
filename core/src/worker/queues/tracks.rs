//! Which of the device's queues, or *tracks*, each of the client's queues runs on.
//!
//! A wait that ends on the status block's word leaves the GPU idle for over a tick. A queue can skip
//! that by taking over the track of the queue that it waits for, which keeps the order by itself.
//! It does so only if it follows all that is on that track anyway. So no kernels that the program
//! left unordered are ever put in order, and those that need each other still run together.
//!
//! A queue's unfinished launches all lie on one track. A queue that has lost its track submits
//! nothing until they are over, and then moves to an empty one.

use std::collections::VecDeque;

use super::{Queues, Submission};
use crate::device::Queue;
use crate::limits::{QUEUE_DEPTH, QUEUES};
use crate::message::Command;
use crate::record::QueueId;

impl Queues {
    /// Takes a queue past a wait for some commands of another. Says whether it could.
    pub(super) fn wait(
        &mut self,
        id: QueueId,
        (other, count): (QueueId, u64),
        batch: &mut VecDeque<Submission>,
    ) -> bool {
        if other != id && self.queues[other.index()].completed < count {
            if !self.may_take_over(id, other, count) {
                return false;
            }
            if self.is_unmarked(other) {
                self.mark(other, batch);
            }
            let track = self.queues[other.index()].track;
            self.queues[other.index()].has_lost_track = true;
            let queue = &mut self.queues[id.index()];
            (queue.track, queue.has_lost_track) = (track, false);
            self.mark(id, batch);
        }
        let queue = &mut self.queues[id.index()];
        queue.branch = Some((other, queue.launches));
        true
    }

    /// Gives an empty track to each queue that has lost its own and whose launches are over.
    pub(super) fn move_to_empty_tracks(&mut self) {
        for id in 0..QUEUES {
            if self.queues[id].has_lost_track && self.queues[id].has_drained() {
                let others = (0..QUEUES).filter(|&other| other != id);
                let taken =
                    others.fold(0_u32, |taken, other| taken | 1 << self.queues[other].track);
                let queue = &mut self.queues[id];
                (queue.track, queue.has_lost_track) = (taken.trailing_ones() as u8, false);
            }
        }
    }

    /// Whether a queue has a track that would take a launch and its progress kernel without blocking.
    pub(super) fn has_room(&self, id: QueueId) -> bool {
        let own = &self.queues[id.index()];
        let on_track = self.queues.iter().filter(|queue| queue.track == own.track);
        let depth: u64 = on_track.map(|queue| queue.launches - queue.finished).sum();
        !own.has_lost_track && depth + 2 <= QUEUE_DEPTH
    }

    pub(super) fn on(&self, id: QueueId) -> Queue {
        Queue::Program(self.queues[id.index()].track)
    }

    fn may_take_over(&self, id: QueueId, other: QueueId, count: u64) -> bool {
        let own = &self.queues[id.index()];
        let awaited = &self.queues[other.index()];
        // Losing its track would cost a queue with more to do the tick that this one gains.
        let can_spare_it = match awaited.held.front() {
            Some(next) => matches!(next, Command::Wait(..)),
            None => awaited.branch.is_some_and(|(from, at)| from == id && awaited.finished <= at),
        };
        can_spare_it
            && ![id, other].contains(&QueueId::COPIES)
            && awaited.passed == count
            && (own.has_drained() || own.track == awaited.track)
            && self.has_room(other)
    }
}
