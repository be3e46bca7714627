//! The client's view of the server's queues, and the messages on their way there.

use std::collections::VecDeque;

use super::processes::{ProcessId, Processes};
use super::uploads::RecordContent;
use crate::codec::{LaunchEncoder, Outbox};
use crate::credit::Credit;
use crate::failure::{Failure, Violation, ensure};
use crate::limits::QUEUES;
use crate::message::{Command, Instruction};
use crate::params::SessionParams;
use crate::program::{Notice, Point, StreamId};
use crate::record::{QueueId, QueueSet};

/// Messages are encoded this many records ahead, so that filling a record is only a copy.
const RECORDS_AHEAD: usize = 4;

pub(super) struct Queues {
    queues: [QueueState; QUEUES],
    credit: Credit,
    outbox: Outbox,
    launches: LaunchEncoder,
    capacity: usize,
}

#[derive(Default)]
struct QueueState {
    completed: u64,
    /// The cost of each command that is sent and not complete.
    costs: VecDeque<u64>,
    stamps: VecDeque<(ProcessId, Point)>,
    /// Streams with work in flight here.
    streams: usize,
    /// Groups of collectives that have more commands to send here.
    open_groups: usize,
    /// The stream of its latest command, unless that is a mark.
    latest: Option<(ProcessId, StreamId)>,
    /// Whether a replay of another queue has it.
    is_lent: bool,
    /// The replays in flight here, and the queues that are lent to them.
    replays: usize,
    lent: QueueSet,
}

impl Queues {
    pub(super) fn new(params: &SessionParams) -> Self {
        let capacity = params.schedule.commands.record as usize;
        Self {
            queues: Default::default(),
            credit: Command::credit(),
            outbox: Outbox::default(),
            launches: LaunchEncoder::new(),
            capacity,
        }
    }

    pub(super) fn has_room(&self) -> bool {
        self.outbox.waiting() < RECORDS_AHEAD * self.capacity
    }

    pub(super) fn instruct(&mut self, instruction: &Instruction) {
        instruction.encode(&mut self.launches, &mut self.outbox);
    }

    pub(super) fn has_record(&self) -> bool {
        self.outbox.waiting() > 0
    }

    pub(super) fn take_record(&mut self, content: &mut RecordContent) {
        self.outbox.take(self.capacity, |bytes| content.set_messages(bytes));
    }

    /// The queue with the fewest busy streams. Streams share one only when all are busy, and never
    /// one that is lent: a replay's strand would follow the stream onto whatever driver queue it took over.
    pub(super) fn least_busy(&self) -> QueueId {
        for_kernels().min_by_key(|id| self.queues[id.index()].load()).unwrap_or_default()
    }

    /// A queue in which nothing can hold a copy up.
    pub(super) fn for_copy(&self) -> QueueId {
        for_kernels().find(|&id| self.is_idle(id)).unwrap_or(QueueId::COPIES)
    }

    /// Whether it has several streams, of which one may hold the others up.
    pub(super) fn is_shared(&self, queue: QueueId) -> bool {
        queue != QueueId::COPIES && self.queues[queue.index()].streams > 1
    }

    /// Call before a stream sends something that may block, so that it cannot hide the end of another
    /// stream's work. With no `stream` it hides no work at all. Says whether it may be sent.
    pub(super) fn separate(&mut self, id: QueueId, stream: Option<(ProcessId, StreamId)>) -> bool {
        let queue = &self.queues[id.index()];
        if queue.costs.is_empty() || queue.latest.is_none() || queue.latest == stream {
            return true;
        }
        let is_marked = self.send(id, Command::Mark).is_some();
        self.queues[id.index()].latest.take_if(|_| is_marked);
        is_marked
    }

    pub(super) fn set_latest(&mut self, queue: QueueId, stream: (ProcessId, StreamId)) {
        self.queues[queue.index()].latest = Some(stream);
    }

    pub(super) fn join(&mut self, queue: QueueId) {
        self.queues[queue.index()].streams += 1;
    }

    pub(super) fn leave(&mut self, queue: QueueId) {
        self.queues[queue.index()].streams -= 1;
    }

    pub(super) fn open_group(&mut self, queue: QueueId) {
        self.queues[queue.index()].open_groups += 1;
    }

    pub(super) fn close_group(&mut self, queue: QueueId) {
        self.queues[queue.index()].open_groups -= 1;
    }

    /// If so, other streams keep out where they can: their kernels may poll for that group's results.
    pub(super) fn has_open_group(&self, queue: QueueId) -> bool {
        self.queues[queue.index()].open_groups > 0
    }

    /// Lends idle queues to a replay, as far as there are any. The replays of a queue run one after
    /// another, so they share theirs.
    pub(super) fn lend(&mut self, to: QueueId, wanted: usize) -> QueueSet {
        let mut lent = self.queues[to.index()].lent;
        let idle: Vec<_> = for_kernels()
            .filter(|&id| id != to && self.is_idle(id))
            .take(wanted.saturating_sub(lent.iter().count()))
            .collect();
        for queue in idle {
            self.queues[queue.index()].is_lent = true;
            lent.insert(queue);
        }
        let queue = &mut self.queues[to.index()];
        (queue.replays, queue.lent) = (queue.replays + 1, lent);
        if wanted > 0 { lent } else { QueueSet::default() }
    }

    pub(super) fn end_replay(&mut self, id: QueueId) {
        let queue = &mut self.queues[id.index()];
        queue.replays -= 1;
        if queue.replays == 0 {
            for lent in std::mem::take(&mut queue.lent).iter() {
                self.queues[lent.index()].is_lent = false;
            }
        }
    }

    /// Sends a command if the queue has credit, and returns its number.
    pub(super) fn send(&mut self, id: QueueId, command: Command) -> Option<u64> {
        let cost = command.cost();
        self.credit.take(id, cost).then(|| {
            self.instruct(&Instruction::Enqueue(id, command));
            let queue = &mut self.queues[id.index()];
            queue.costs.push_back(cost);
            queue.completed + queue.costs.len() as u64
        })
    }

    pub(super) fn is_complete(&self, queue: QueueId, command: u64) -> bool {
        command <= self.queues[queue.index()].completed
    }

    pub(super) fn complete(&mut self, completed: &[u64; QUEUES]) -> Result<(), Failure> {
        for (id, queue) in QueueId::all().zip(&mut self.queues) {
            let newly = completed[id.index()].wrapping_sub(queue.completed);
            ensure(newly <= queue.costs.len() as u64, Violation::CompletedUnsent)?;
            self.credit.give_back(id, queue.costs.drain(..newly as usize).sum());
            queue.completed += newly;
        }
        Ok(())
    }

    pub(super) fn expect_stamp(&mut self, queue: QueueId, process: ProcessId, point: Point) {
        self.queues[queue.index()].stamps.push_back((process, point));
    }

    pub(super) fn stamped(
        &mut self,
        queue: QueueId,
        time: u64,
        processes: &mut Processes,
    ) -> Result<(), Failure> {
        let stamp = self.queues[queue.index()].stamps.pop_front();
        let (process, point) = stamp.ok_or(Violation::UnaskedTime)?;
        processes.tell(process, Notice::Stamped(point, time));
        Ok(())
    }

    fn is_idle(&self, queue: QueueId) -> bool {
        self.queues[queue.index()].load() == (false, false, 0)
    }
}

fn for_kernels() -> impl Iterator<Item = QueueId> {
    QueueId::all().filter(|&id| id != QueueId::COPIES)
}

impl QueueState {
    fn load(&self) -> (bool, bool, usize) {
        (self.is_lent, self.open_groups > 0, self.streams)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_stream_joins_a_queue_that_is_lent() {
        let mut queues = Queues::new(&SessionParams::default());
        let host = queues.least_busy();
        queues.join(host);
        let lent = queues.lend(host, 2);
        for _ in 0..QUEUES * 3 {
            let queue = queues.least_busy();
            assert!(lent.iter().all(|lent| lent != queue));
            queues.join(queue);
        }
        queues.end_replay(host);
        assert_eq!(Some(queues.least_busy()), lent.iter().next());
    }
}
