//! The slots of one peer channel: for what this GPU sends to another, and for what it receives from one.
//!
//! The client gives each piece of a copy a slot number, which holds at both ends, and gives that
//! number again only once the piece has been copied in. So the workers need no credit of their own.

use std::collections::{BTreeMap, VecDeque};

use super::layout::{Layout, Ring, Slot};
use super::outflow::Source;
use super::staging::Parcel;
use crate::device::{Builtin, Queue, Region, Tag};
use crate::failure::Failure;
use crate::record::{COPY_ALIGNMENT, Header, QueueId};

pub(super) struct Handoffs {
    /// Up and down, by number.
    slots: [Vec<Slot>; 2],
    capacity: u64,
    arrived: BTreeMap<u32, Arrived>,
    /// In the order of their copy-outs.
    leaving: VecDeque<Leaving>,
}

struct Arrived {
    tag: Tag,
    tagged: bool,
}

struct Leaving {
    number: u32,
    used: u32,
    tag: Tag,
    tagged: bool,
    /// The queue of its copy-out, and which launch of that it is.
    launch: (QueueId, u64),
}

impl Handoffs {
    pub(super) fn new(rings: [Ring; 2]) -> Self {
        Self {
            slots: rings.map(|ring| ring.slots().collect()),
            capacity: rings[0].capacity,
            arrived: BTreeMap::new(),
            leaving: VecDeque::new(),
        }
    }

    pub(super) fn can_copy_to_peer(&self, number: u32, region: &Region) -> bool {
        (number as usize) < self.slots[0].len() && region.bytes() <= self.capacity
    }

    /// The copy-out that fills a slot, unless what the slot held has yet to leave.
    pub(super) fn send(
        &mut self,
        layout: &Layout,
        launch: (QueueId, u64),
        number: u32,
        from: Region,
        tag: Tag,
    ) -> Option<Builtin> {
        if self.leaving.iter().any(|leaving| leaving.number == number) {
            return None;
        }
        let slot = self.slots[1][number as usize];
        let len = from.bytes();
        let used = len.next_multiple_of(COPY_ALIGNMENT) as u32;
        self.leaving.push_back(Leaving { number, used, tag, tagged: false, launch });
        let scratch = layout.scratch(Queue::Program(launch.0.index() as u8));
        let tag = layout.tag_at(slot, tag);
        Some(Builtin::CopyOut { from, start: 0, len, to: slot.addr, tag, scratch })
    }

    pub(super) fn next_parcel(&mut self, layout: &Layout) -> Option<Source<Parcel>> {
        let first = self.leaving.iter().position(|leaving| leaving.tagged)?;
        let Leaving { number, used, tag, .. } = self.leaving.remove(first)?;
        let slot = self.slots[1][number as usize];
        let header = Header { used, offset: number.into(), ..Header::default() };
        let note = Parcel { header, ..Parcel::default() };
        Some(Source { from: slot.addr, used, after: layout.tag_at(slot, tag), note })
    }

    pub(super) fn admit(&mut self, header: &Header, tag: Tag) -> Result<(Slot, Tag), Failure> {
        let number = u32::try_from(header.offset).unwrap_or(u32::MAX);
        let slot =
            self.slots[0].get(number as usize).filter(|_| !self.arrived.contains_key(&number));
        let slot = *slot
            .ok_or_else(|| Failure::Protocol("a copy between GPUs with no free slot".into()))?;
        self.arrived.insert(number, Arrived { tag, tagged: false });
        Ok((slot, tag))
    }

    /// The copy-in that empties a slot, if it is staged.
    pub(super) fn receive(&mut self, layout: &Layout, number: u32, to: Region) -> Option<Builtin> {
        let tag = self.arrived.get(&number).filter(|arrived| arrived.tagged)?.tag;
        self.arrived.remove(&number);
        let slot = self.slots[0][number as usize];
        let tag = layout.tag_at(slot, tag);
        Some(Builtin::CopyIn { tag, from: slot.addr, to, start: 0, len: to.bytes() })
    }

    /// Reads the tags. Returns the latest launch of a queue that they show to be over.
    pub(super) fn observe(&mut self, queue: QueueId, tag_of: impl Fn(Slot) -> Tag) -> u64 {
        for (&number, arrived) in self.arrived.iter_mut().filter(|(_, arrived)| !arrived.tagged) {
            arrived.tagged = tag_of(self.slots[0][number as usize]) == arrived.tag;
        }
        let mut latest = 0;
        for leaving in self.leaving.iter_mut().filter(|leaving| leaving.launch.0 == queue) {
            if tag_of(self.slots[1][leaving.number as usize]) == leaving.tag {
                (leaving.tagged, latest) = (true, leaving.launch.1);
            }
        }
        latest
    }

    pub(super) fn has_data_down(&self) -> bool {
        !self.leaving.is_empty()
    }
}
