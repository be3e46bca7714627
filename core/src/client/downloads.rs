//! Data down: put back in order, and dealt out to the downloads that it belongs to.

use std::collections::VecDeque;

use super::collectives::Buffer;
use super::peer_copies::{PeerCopies, Ticket};
use super::processes::{ProcessId, Processes};
use super::queues::Queues;
use super::transfers::Meter;
use crate::bulk::Bulk;
use crate::device::Direction;
use crate::failure::{Failure, Violation, ensure};
use crate::limits::{PIECE_BYTES, QUEUES};
use crate::message::Instruction;
use crate::params::{Connection, SessionParams};
use crate::program::{Notice, TransferId};
use crate::record::{COPY_ALIGNMENT, Header, QueueId};

/// With this much waiting for processes to take it, the server gets no more credit.
const STORED_BYTES: usize = 8 << 20;

pub(super) struct Downloads {
    queues: [DownloadQueue; QUEUES],
    connections: Vec<Counts>,
    pub(super) meter: Meter,
}

/// Who a download is for.
pub(super) enum Recipient {
    Transfer(ProcessId, TransferId),
    /// A GPU of another server.
    Relay(Ticket),
    /// Ranks that have yet to make their calls.
    Buffer(Buffer),
}

#[derive(Default)]
struct DownloadQueue {
    /// Downloads with bytes yet to come, and how many.
    expected: VecDeque<(Recipient, u64)>,
    /// Where in the queue's stream the last of them ends.
    end: u64,
    delivered: u64,
    /// Records that overtook an earlier one on another connection, in the order of their offsets.
    early: VecDeque<(u64, Connection, Bulk)>,
}

/// Records with content.
struct Counts {
    connection: Connection,
    window: u64,
    received: u64,
    delivered: u64,
    released: u64,
}

impl Downloads {
    pub(super) fn new(params: &SessionParams) -> Self {
        let counts = |connection| Counts {
            connection,
            window: params.flow(connection, Direction::Down).window,
            received: 0,
            delivered: 0,
            released: 0,
        };
        let connections = params.connections().map(counts).collect();
        Self { queues: Default::default(), connections, meter: Meter::default() }
    }

    /// Returns where its bytes will end in the queue's stream.
    pub(super) fn expect(&mut self, queue: QueueId, recipient: Recipient, len: u64) -> u64 {
        match recipient {
            Recipient::Transfer(process, _) => self.meter.begin(Some(process), len),
            Recipient::Relay(_) | Recipient::Buffer(_) => self.meter.begin(None, len),
        }
        let queue = &mut self.queues[queue.index()];
        queue.expected.push_back((recipient, len));
        queue.end += len.next_multiple_of(COPY_ALIGNMENT);
        queue.end
    }

    pub(super) fn has_delivered(&self, queue: QueueId, end: u64) -> bool {
        end <= self.delivered(queue)
    }

    /// The bytes that have come from a queue.
    pub(super) fn delivered(&self, queue: QueueId) -> u64 {
        self.queues[queue.index()].delivered
    }

    pub(super) fn is_idle(&self, queue: QueueId) -> bool {
        self.queues[queue.index()].expected.is_empty()
    }

    pub(super) fn receive(
        &mut self,
        connection: Connection,
        header: &Header,
        content: Bulk,
        processes: &mut Processes,
        peer_copies: &mut PeerCopies,
    ) -> Result<(), Failure> {
        if header.is_cover() {
            return Ok(());
        }
        let queue = &mut self.queues[header.queue.index()];
        let counts = &mut self.connections[connection.wire_index()];
        counts.received += 1;
        ensure(
            counts.received - counts.released <= counts.window,
            Violation::DownloadBeyondCredit,
        )?;
        let fits = header.offset >= queue.delivered
            && u64::from(header.used).is_multiple_of(COPY_ALIGNMENT);
        let index = queue.early.binary_search_by_key(&header.offset, |early| early.0).err();
        let index = index.filter(|_| fits).ok_or(Violation::MisplacedDownload)?;
        queue.early.insert(index, (header.offset, connection, content));
        while let Some((_, connection, content)) =
            queue.early.pop_front_if(|early| early.0 == queue.delivered)
        {
            self.connections[connection.wire_index()].delivered += 1;
            queue.deliver(content, processes, peer_copies, &mut self.meter)?;
        }
        Ok(())
    }

    /// Gives the server credit for delivered records, unless the processes have fallen behind.
    pub(super) fn release(&mut self, processes: &Processes, queues: &mut Queues) {
        for counts in &mut self.connections {
            if counts.released < counts.delivered && processes.stored_bytes() < STORED_BYTES {
                counts.released = counts.delivered;
                queues.instruct(&Instruction::Released(counts.connection, counts.released));
            }
        }
    }
}

impl DownloadQueue {
    fn deliver(
        &mut self,
        mut content: Bulk,
        processes: &mut Processes,
        peer_copies: &mut PeerCopies,
        meter: &mut Meter,
    ) -> Result<(), Failure> {
        self.delivered += content.len() as u64;
        while !content.is_empty() {
            let download = self.expected.front_mut();
            let (recipient, left) = download.ok_or(Violation::UnaskedDownload)?;
            let len = (*left).min(content.len().min(PIECE_BYTES) as u64);
            let bytes = content.split_to(len as usize);
            match *recipient {
                Recipient::Transfer(process, transfer) => {
                    processes.tell(process, Notice::Store(transfer, bytes))
                }
                Recipient::Relay(ticket) => peer_copies.relay(ticket, &bytes),
                Recipient::Buffer(ref buffer) => buffer.extend(&bytes),
            }
            content.split_to((len.next_multiple_of(COPY_ALIGNMENT) - len) as usize);
            *left -= len;
            meter.arrive(len);
            self.expected.pop_front_if(|(_, left)| *left == 0);
        }
        Ok(())
    }
}
