//! What time does to groups that wait: their calls are buffered, or found never to end.

use std::time::Duration;

use super::buffers::Budget;
use super::deadlocks::Wait;
use super::groups::GroupId;
use super::{Collectives, buffers};
use crate::client::processes::Processes;
use crate::client::streams::Streams;
use crate::schedule::Schedule;

/// How often calls are looked at for buffering, and for deadlocks.
const BUFFER_INTERVAL: Duration = Duration::from_millis(2);
const DEADLOCK_INTERVAL: Duration = Duration::from_millis(250);

impl Collectives {
    /// Starts to buffer the calls that have waited long enough, and releases those whose inputs have
    /// arrived. Says whether any group may have more to send.
    pub(super) fn buffer(&mut self, schedule: &Schedule) -> bool {
        if !is_due(&mut self.next_buffering, self.now, BUFFER_INTERVAL) {
            return false;
        }
        let waited = self.groups.waiting().map(|(group, _, since)| (group, self.now - since));
        let waited: Vec<_> = waited.filter(|&(_, time)| time >= buffers::LEAST_WAIT).collect();
        let mut moved = false;
        for (group, time) in waited {
            moved |= self.release_buffered(group, schedule.peers.record.into());
            moved |= self.start_buffering(group, time, schedule);
        }
        moved
    }

    /// Breaks the communicators whose ranks wait for each other.
    pub(super) fn break_deadlocks(&mut self, streams: &Streams, processes: &mut Processes) {
        if !is_due(&mut self.next_search, self.now, DEADLOCK_INTERVAL) {
            return;
        }
        let mut waits = Vec::new();
        for (group, stream, _) in self.groups.waiting() {
            for seat @ (number, own) in self.groups.seats(group) {
                let Some(communicator) = self.communicators.get(&number) else { continue };
                let awaited = communicator.awaited((own, group), &self.budget);
                let with_room = communicator.awaited((own, group), &Budget::default());
                waits.extend(awaited.into_iter().map(|(rank, call)| {
                    let other = communicator.rank(rank);
                    let process = other.member.0;
                    let pending =
                        other.pending.front().copied().filter(|_| with_room.contains_key(&rank));
                    Wait { seat, stream, call, rank, process, pending }
                }));
            }
        }
        for (number, why) in self.deadlocks.find(self.now, &waits, streams) {
            self.break_up(number, why, processes);
            self.break_dependents(processes);
        }
    }

    fn release_buffered(&mut self, group: GroupId, piece: u64) -> bool {
        let mut moved = false;
        for (number, rank) in self.groups.seats(group).collect::<Vec<_>>() {
            let Some(communicator) = self.communicators.get_mut(&number) else { continue };
            for released in communicator.release_buffered((rank, group), piece) {
                self.groups.release(number, released);
                moved = true;
            }
        }
        moved
    }

    fn start_buffering(&mut self, group: GroupId, waited: Duration, schedule: &Schedule) -> bool {
        let Self { groups, communicators, budget, .. } = self;
        let seats: Vec<_> = groups.seats(group).collect();
        let all = || {
            let known = |&(number, rank)| Some((communicators.get(&number)?, (rank, group)));
            seats.iter().filter_map(known)
        };
        let with_sends = !all().any(|(it, open)| it.must_wait(open, budget));
        let bytes = all().flat_map(|(it, open)| it.to_buffer(open, with_sends, budget)).sum();
        if bytes == 0 || waited < buffers::wait(bytes, schedule) {
            return false;
        }
        for (number, rank) in seats {
            let Some(communicator) = communicators.get_mut(&number) else { continue };
            for (input, buffer) in communicator.buffer((rank, group), with_sends, budget) {
                input.regions().for_each(|from| groups.download(group, from, buffer.clone()));
            }
        }
        true
    }
}

fn is_due(next: &mut Duration, now: Duration, interval: Duration) -> bool {
    let is_due = now >= *next;
    if is_due {
        *next = now + interval;
    }
    is_due
}
