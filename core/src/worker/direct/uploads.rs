//! Records of data from the client, which wait in host buffers for their commands.
//!
//! The uploads of a queue form one stream of bytes, and each record has a stretch of one stream.

use std::collections::VecDeque;

use super::layout::Slots;
use super::queues::{Effect, Stretch};
use crate::device::{Device, Direction, HostBuffer};
use crate::failure::{Failure, Violation};
use crate::limits::QUEUES;
use crate::params::{Flow, SessionParams};
use crate::record::{COPY_ALIGNMENT, Header, QueueId};
use crate::worker::ring_io::{read_body, read_head};
use crate::worker::rings::Rings;

pub(super) struct Uploads {
    /// Each with the records that have been taken from it.
    flows: Vec<(Flow, u64)>,
    slots: Slots,
    streams: [Stream; QUEUES],
}

#[derive(Default)]
struct Stream {
    /// In the order of their offsets.
    records: VecDeque<(Header, HostBuffer)>,
    /// The bytes for which a DMA has been started.
    consumed: u64,
    /// The slots that it has emptied.
    freed: u64,
}

impl Uploads {
    pub(super) fn new(params: &SessionParams, slots: Slots) -> Self {
        let flows = params.data_connections().map(|it| (params.flow(it, Direction::Up), 0));
        Self { flows: flows.collect(), slots, streams: Default::default() }
    }

    /// Moves the oldest record of each connection to a slot. Says whether there was any.
    pub(super) fn receive(
        &mut self,
        device: &mut dyn Device,
        rings: &mut dyn Rings,
    ) -> Result<bool, Failure> {
        let mut has_any = false;
        for (flow, taken) in &mut self.flows {
            let Some(head) = read_head(flow, rings) else { continue };
            let header = Header::read(&head, flow.capacity)?;
            if !header.is_cover() {
                let stream = &mut self.streams[header.queue.index()];
                let place = stream.place_for(&header).ok_or(Violation::MisplacedUpload)?;
                let slot = self.slots.take(header.queue).ok_or(Violation::UploadBeyondCredit)?;
                read_body(flow, rings, &mut device.host_buffer(slot)[..header.used as usize])?;
                stream.records.insert(place, (header, slot));
                *taken += 1;
            }
            rings.pop(flow.connection);
            has_any = true;
        }
        Ok(has_any)
    }

    /// The next bytes of a queue's stream, if they have come.
    pub(super) fn next(&self, queue: QueueId) -> Option<Stretch> {
        let stream = &self.streams[queue.index()];
        let &(header, buffer) = stream.records.front()?;
        let skipped = stream.consumed.checked_sub(header.offset)?;
        let len = u64::from(header.used).checked_sub(skipped).filter(|&len| len > 0)?;
        Some(Stretch { buffer, offset: skipped as usize, len })
    }

    /// A DMA has been started for some of those. `is_last` says that they end their upload.
    pub(super) fn consume(&mut self, queue: QueueId, len: u64, is_last: bool) -> Option<Effect> {
        let Stream { records, consumed, .. } = &mut self.streams[queue.index()];
        *consumed = (*consumed + len).next_multiple_of(if is_last { COPY_ALIGNMENT } else { 1 });
        let emptied = records.pop_front_if(|(it, _)| *consumed - it.offset >= it.used.into());
        emptied.map(|(_, slot)| Effect::Emptied(slot))
    }

    pub(super) fn free(&mut self, queue: QueueId, slot: HostBuffer) {
        self.slots.give_back(queue, slot);
        self.streams[queue.index()].freed += 1;
    }

    pub(super) fn freed(&self) -> [u64; QUEUES] {
        self.streams.each_ref().map(|stream| stream.freed)
    }

    pub(super) fn taken(&self) -> impl Iterator<Item = u64> {
        self.flows.iter().map(|&(_, taken)| taken)
    }
}

impl Stream {
    fn place_for(&self, header: &Header) -> Option<usize> {
        let fits =
            u64::from(header.used).is_multiple_of(COPY_ALIGNMENT) && header.offset >= self.consumed;
        self.records.binary_search_by_key(&header.offset, |it| it.0.offset).err().filter(|_| fits)
    }
}
