//! Shortens a wait between two of the client's queues, by letting one take over the other's driver
//! queue.
//!
//! A wait that ends only when the status block says so leaves the GPU idle for over a tick. If the
//! waiting queue instead submits to the driver queue of the one that it waits for, the driver keeps
//! the order by itself. It does so only if it has to follow all that is in that driver queue
//! anyway. So kernels that the program left unordered are never put in order, and those that need
//! each other still run together.
//!
//! A queue's unfinished launches all lie in one driver queue. A queue that has been displaced
//! submits nothing until they are over, and then moves to an empty driver queue.

use std::collections::VecDeque;

use super::submission::Submission;
use super::table::QueueTable;
use crate::limits::QUEUES;
use crate::message::Command;
use crate::record::QueueId;

impl QueueTable {
    /// Takes a queue past a wait for some commands of another. Says whether it could.
    pub(super) fn wait(
        &mut self,
        id: QueueId,
        (other, count): (QueueId, u64),
        batch: &mut VecDeque<Submission>,
    ) -> bool {
        if other != id && self[other].completed < count {
            if !self.may_take_over(id, other, count) {
                return false;
            }
            if self.is_unmarked(other) {
                self.mark(other, batch);
            }
            let driver_queue = self[other].driver_queue;
            self[other].is_displaced = true;
            let queue = &mut self[id];
            queue.driver_queue = driver_queue;
            queue.is_displaced = false;
            self.mark(id, batch);
        }
        let queue = &mut self[id];
        queue.branch = Some((other, queue.launches));
        true
    }

    /// Gives an empty driver queue to each displaced queue whose launches are over.
    pub(super) fn reassign_displaced(&mut self) {
        for id in 0..QUEUES {
            if self.states[id].is_displaced && self.states[id].has_drained() {
                let others = (0..QUEUES).filter(|&other| other != id);
                let taken =
                    others.fold(0_u32, |taken, other| taken | 1 << self.states[other].driver_queue);
                let queue = &mut self.states[id];
                queue.driver_queue = taken.trailing_ones() as u8;
                queue.is_displaced = false;
            }
        }
    }

    fn may_take_over(&self, id: QueueId, other: QueueId, count: u64) -> bool {
        let own = &self[id];
        let awaited = &self[other];
        // If the awaited queue has more to do, being displaced would cost it the tick that this one
        // gains.
        let can_spare_it = match awaited.held.front() {
            Some(next) => matches!(next, Command::Wait(..)),
            None => awaited.branch.is_some_and(|(from, at)| from == id && awaited.finished <= at),
        };
        can_spare_it
            && ![id, other].contains(&QueueId::COPIES)
            && awaited.passed == count
            && (own.has_drained() || own.driver_queue == awaited.driver_queue)
            && self.has_room(other)
    }
}
