//! Data for the client, which waits in host buffers for room in a ring.

use std::collections::VecDeque;

use super::layout::Slots;
use super::queues::{Effect, Stretch};
use crate::device::{Device, Direction, HostBuffer};
use crate::failure::{Failure, Violation, ensure};
use crate::limits::QUEUES;
use crate::params::{Connection, SessionParams};
use crate::record::{COPY_ALIGNMENT, HEAD_BYTES, Header, QueueId};
use crate::worker::rings::{BACKLOG_DOWN, Rings};

pub(super) struct Downloads {
    channels: Vec<Channel>,
    slots: Slots,
    capacity: usize,
    streams: [Stream; QUEUES],
    /// The queue whose data was last sent.
    turn: QueueId,
    /// Where small downloads are joined into one record.
    joined: Vec<u8>,
}

struct Channel {
    connection: Connection,
    window: u64,
    /// Records, and those of them that the client has released.
    sent: u64,
    released: u64,
}

#[derive(Default)]
struct Stream {
    /// The slot that DMAs are being started for, and their bytes so far.
    filling: Option<(HostBuffer, usize)>,
    /// Slots whose DMAs are over, each with its bytes.
    ready: VecDeque<(HostBuffer, usize)>,
    /// The bytes that have been sent.
    offset: u64,
}

impl Downloads {
    pub(super) fn new(params: &SessionParams, slots: Slots) -> Self {
        let channel = |connection| Channel {
            connection,
            window: params.flow(connection, Direction::Down).window,
            sent: 0,
            released: 0,
        };
        let capacity = params.schedule.down.record as usize;
        Self {
            channels: params.data_connections().map(channel).collect(),
            slots,
            capacity,
            streams: Default::default(),
            turn: QueueId::default(),
            joined: Vec::with_capacity(capacity),
        }
    }

    /// Where a queue's next bytes go, if it can have a slot.
    pub(super) fn room(&mut self, queue: QueueId) -> Option<Stretch> {
        let filling = &mut self.streams[queue.index()].filling;
        *filling = filling.or_else(|| Some((self.slots.take(queue)?, 0)));
        let (buffer, offset) = (*filling)?;
        Some(Stretch { buffer, offset, len: (self.capacity - offset) as u64 })
    }

    /// A DMA has been started for some of those. `is_last` says that they end their download.
    pub(super) fn append(&mut self, queue: QueueId, len: u64, is_last: bool) -> Option<Effect> {
        let (slot, filled) = self.streams[queue.index()].filling.take_if(|(_, filled)| {
            *filled += len as usize;
            is_last || *filled == self.capacity
        })?;
        Some(Effect::Filled(slot, filled))
    }

    pub(super) fn filled(&mut self, queue: QueueId, slot: HostBuffer, len: usize) {
        self.streams[queue.index()].ready.push_back((slot, len));
    }

    pub(super) fn has_unsent(&self) -> bool {
        self.streams.iter().any(|stream| !stream.ready.is_empty())
    }

    /// Notes that the client has released `count` records of a connection in all.
    pub(super) fn release(&mut self, connection: Connection, count: u64) -> Result<(), Failure> {
        let channel = self.channels.iter_mut().find(|it| it.connection == connection);
        let channel = channel.filter(|it| (it.released..=it.sent).contains(&count));
        channel.ok_or(Violation::CreditForUnsent)?.released = count;
        Ok(())
    }

    /// Passes on what the rings have room for. The queues take turns.
    pub(super) fn send(
        &mut self,
        device: &mut dyn Device,
        rings: &mut dyn Rings,
    ) -> Result<(), Failure> {
        while let Some(queue) =
            self.turn.round().find(|it| !self.streams[it.index()].ready.is_empty())
            && let Some(channel) = self.least_busy(rings)
        {
            self.turn = queue;
            self.channels[channel].sent += 1;
            self.send_record(queue, self.channels[channel].connection, device, rings)?;
        }
        Ok(())
    }

    /// Of several that are idle it gives the first, whose path has the shortest ticks.
    fn least_busy(&self, rings: &mut dyn Rings) -> Option<usize> {
        let channels = self.channels.iter().enumerate();
        let with_credit = channels.filter(|(_, it)| it.sent - it.released < it.window);
        let (backlog, index) =
            with_credit.map(|(index, it)| (rings.backlog(it.connection), index)).min()?;
        (backlog < BACKLOG_DOWN).then_some(index)
    }

    fn send_record(
        &mut self,
        queue: QueueId,
        connection: Connection,
        device: &mut dyn Device,
        rings: &mut dyn Rings,
    ) -> Result<(), Failure> {
        let Stream { ready, offset, .. } = &mut self.streams[queue.index()];
        let full = ready.pop_front_if(|&mut (_, len)| len == self.capacity);
        self.joined.clear();
        while full.is_none()
            && let Some((slot, len)) =
                ready.pop_front_if(|it| self.joined.len() + it.1 <= self.capacity)
        {
            self.joined.extend_from_slice(&device.host_buffer(slot)[..len]);
            self.joined.resize(self.joined.len().next_multiple_of(COPY_ALIGNMENT as usize), 0);
            self.slots.give_back(queue, slot);
        }
        let body = full.map_or(&self.joined[..], |(slot, _)| device.host_buffer(slot));
        let mut head = [0; HEAD_BYTES];
        Header { used: body.len() as u32, queue, offset: *offset, ..Header::default() }
            .write(&mut head);
        *offset += body.len() as u64;
        ensure(rings.push(connection, &head, body), Violation::CreditForUndelivered)?;
        full.into_iter().for_each(|(slot, _)| self.slots.give_back(queue, slot));
        Ok(())
    }
}
