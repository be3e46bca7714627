//! The staging rings: which slot holds which stretch of each queue's data, and under what tag.
//!
//! A tag is known to be in its word only from a copy of the status block. Nothing that needs the
//! slot is submitted before then, so no kernel ever waits for a tag.

use std::collections::VecDeque;

use super::handoffs::Handoffs;
use super::layout::{Layout, Slot, Word};
use super::outflow::Source;
use crate::credit::Credit;
use crate::device::{Builtin, Direction, Queue, Region, Tag};
use crate::failure::Failure;
use crate::limits::QUEUES;
use crate::params::PeerChannel;
use crate::record::{COPY_ALIGNMENT, Header, QueueId};
use crate::schedule::Schedule;

pub(super) struct Staging {
    layout: Layout,
    latest_tag: Tag,
    up: Ring,
    down: Ring,
    arrived: [Arrived; QUEUES],
    /// For each queue, the slots that it has filled or is filling, in order.
    leaving: [Leaving; QUEUES],
    turn: QueueId,
    freed: [u64; QUEUES],
    peer_channels: Vec<Handoffs>,
    /// Whether a guess is on its way. With one at a time, none reads a slot that has been freed.
    is_guessing: bool,
}

/// One launch's share of a copy.
pub(super) struct Step {
    pub(super) kernel: Builtin,
    pub(super) len: u64,
    /// A slot up that is free once the launch has finished.
    pub(super) empties: Option<Slot>,
}

/// A stretch of a slot on its way to the client.
#[derive(Clone, Copy, Default)]
pub(super) struct Parcel {
    pub(super) header: Header,
    /// The slot, if this is the last of it.
    pub(super) empties: Option<Slot>,
    /// For a guess, the copies of the status block that were sealed before it.
    pub(super) guessed_after: Option<u64>,
}

struct Ring {
    free: Vec<Slot>,
    credit: Credit,
    capacity: u64,
}

#[derive(Default)]
struct Arrived {
    /// In the order of their offsets.
    records: VecDeque<Staged>,
    /// The bytes of that stream for which a copy-in has been submitted.
    consumed: u64,
}

struct Staged {
    /// In the queue's stream.
    offset: u64,
    slot: Slot,
    tag: Tag,
    used: u64,
    tagged: bool,
}

#[derive(Default)]
struct Leaving {
    slots: VecDeque<Filling>,
    /// Copy-outs not known to be over: their tag, where they end in their slot, and their launch.
    unseen: VecDeque<(Tag, u64, u64)>,
    /// The bytes of the queue's stream that have been given out for sealing.
    sealed: u64,
}

/// A slot down. It is only appended to, and each copy-out gives it a higher tag, so its front can
/// be sealed while later copies wait behind a long kernel.
struct Filling {
    slot: Slot,
    filled: u64,
    /// The tag and the end of the latest copy-out that is known to be over.
    seen: (Tag, u64),
    sealed: u64,
}

impl Staging {
    pub(super) fn new(schedule: &Schedule, layout: &Layout) -> Self {
        let ring = |direction| {
            let ring = layout.rings[0][direction as usize];
            Ring {
                free: ring.slots().rev().collect(),
                credit: Credit::slots(schedule.data(direction).window),
                capacity: ring.capacity,
            }
        };
        let peer_channels = layout.rings[1..].iter().map(|&rings| Handoffs::new(rings)).collect();
        let (latest_tag, arrived, leaving, turn, freed, is_guessing) = Default::default();
        let up = ring(Direction::Up);
        let down = ring(Direction::Down);
        let layout = layout.clone();
        Self {
            layout,
            latest_tag,
            up,
            down,
            arrived,
            leaving,
            turn,
            freed,
            peer_channels,
            is_guessing,
        }
    }

    /// Finds a slot and a tag for a record of data up: the client's, or that of a peer channel.
    pub(super) fn admit(
        &mut self,
        peer_channel: Option<PeerChannel>,
        header: &Header,
    ) -> Result<(Slot, Tag), Failure> {
        let used = u64::from(header.used);
        let tag = self.next_tag();
        if let Some(peer_channel) = peer_channel {
            return self.peer_channels[peer_channel.index()].admit(header, tag);
        }
        let arrived = &mut self.arrived[header.queue.index()];
        let offset = header.offset;
        let place = arrived.records.binary_search_by_key(&offset, |staged| staged.offset).err();
        let fits = used.is_multiple_of(COPY_ALIGNMENT) && offset >= arrived.consumed;
        let place =
            place.filter(|_| fits).ok_or_else(|| Failure::Protocol("misplaced data up".into()))?;
        let slot = self
            .up
            .take(header.queue)
            .ok_or_else(|| Failure::Protocol("data up beyond its credit".into()))?;
        arrived.records.insert(place, Staged { offset, slot, tag, used, tagged: false });
        Ok((slot, tag))
    }

    /// The next copy-in of an upload that has come as far as `start`, if its data is staged.
    pub(super) fn copy_in(&mut self, queue: QueueId, to: Region, start: u64) -> Option<Step> {
        let arrived = &mut self.arrived[queue.index()];
        let &Staged { offset, slot, tag, used, .. } =
            arrived.records.front().filter(|staged| staged.tagged)?;
        let skipped = arrived.consumed.checked_sub(offset).filter(|&skipped| skipped < used)?;
        let len = (used - skipped).min(to.bytes() - start);
        arrived.consumed += len.next_multiple_of(COPY_ALIGNMENT);
        let is_last = skipped + len.next_multiple_of(COPY_ALIGNMENT) == used;
        let empties = arrived.records.pop_front_if(|_| is_last).map(|_| slot);
        let from = slot.addr.offset(skipped);
        let tag = self.layout.tag_at(slot, tag);
        Some(Step { kernel: Builtin::CopyIn { tag, from, to, start, len }, len, empties })
    }

    pub(super) fn free_up(&mut self, queue: QueueId, slot: Slot) {
        self.up.give_back(queue, slot);
        self.freed[queue.index()] += 1;
    }

    pub(super) fn freed(&self) -> [u64; QUEUES] {
        self.freed
    }

    /// The next copy-out of a download that has come as far as `start`, if a slot has room. It
    /// will be the queue's launch number `launch`.
    pub(super) fn copy_out(
        &mut self,
        queue: QueueId,
        from: Region,
        start: u64,
        launch: u64,
    ) -> Option<Step> {
        let tag = self.next_tag();
        let Leaving { slots, unseen, .. } = &mut self.leaving[queue.index()];
        let capacity = self.down.capacity;
        if slots.back().is_none_or(|filling| filling.filled == capacity) {
            let slot = self.down.take(queue)?;
            slots.push_back(Filling { slot, filled: 0, seen: (Tag(0), 0), sealed: 0 });
        }
        let filling = slots.back_mut()?;
        let to = filling.slot.addr.offset(filling.filled);
        let len = (capacity - filling.filled).min(from.bytes() - start);
        filling.filled += len.next_multiple_of(COPY_ALIGNMENT);
        unseen.push_back((tag, filling.filled, launch));
        let tag = self.layout.tag_at(filling.slot, tag);
        let scratch = self.layout.scratch(Queue::Program(queue.index() as u8));
        Some(Step {
            kernel: Builtin::CopyOut { from, start, len, to, tag, scratch },
            len,
            empties: None,
        })
    }

    /// Whether a peer channel has a slot of this number that holds a region.
    pub(super) fn can_copy_to_peer(
        &self,
        peer_channel: PeerChannel,
        slot: u32,
        region: &Region,
    ) -> bool {
        self.peer_channels
            .get(peer_channel.index())
            .is_some_and(|peer_channel| peer_channel.can_copy_to_peer(slot, region))
    }

    /// The copy-out of a send to another GPU. It will be the queue's launch number `launch`.
    pub(super) fn send(
        &mut self,
        (queue, launch): (QueueId, u64),
        peer_channel: PeerChannel,
        slot: u32,
        from: Region,
    ) -> Option<Builtin> {
        let tag = self.next_tag();
        self.peer_channels[peer_channel.index()].send(
            &self.layout,
            (queue, launch),
            slot,
            from,
            tag,
        )
    }

    /// The copy-in of what another GPU has sent, if it is staged.
    pub(super) fn receive(
        &mut self,
        peer_channel: PeerChannel,
        slot: u32,
        to: Region,
    ) -> Option<Builtin> {
        self.peer_channels[peer_channel.index()].receive(&self.layout, slot, to)
    }

    /// Gives out what is ready for a peer channel, or of the next queue's data for the client.
    pub(super) fn next_parcel(
        &mut self,
        peer_channel: Option<PeerChannel>,
    ) -> Option<Source<Parcel>> {
        if let Some(peer_channel) = peer_channel {
            return self.peer_channels[peer_channel.index()].next_parcel(&self.layout);
        }
        let queue = self.next_turn(|filling| filling.sealed < filling.seen.1)?;
        self.give_out(queue, u64::MAX)
    }

    /// A stretch whose copy-outs are not known to be over, to be sealed in place of cover. The seal
    /// must follow that many of the status block in one queue, and go to [`confirm`](Self::confirm).
    pub(super) fn guess(&mut self, statuses: u64) -> Option<Source<Parcel>> {
        let may = !self.is_guessing;
        let queue = self.next_turn(|filling| may && filling.sealed < filling.filled)?;
        let leaving = &self.leaving[queue.index()];
        let filling = leaving.slots.front()?;
        let used = (filling.filled - filling.sealed) as u32;
        let header = Header { used, queue, offset: leaving.sealed, ..Header::default() };
        self.is_guessing = true;
        Some(Source {
            from: filling.slot.addr.offset(filling.sealed),
            used,
            after: self.layout.no_tag(),
            note: Parcel { header, empties: None, guessed_after: Some(statuses) },
        })
    }

    /// Gives out as much of a guess as the tags show to have been there, or else cover. It is
    /// `sound` only if every status block read so far was sealed before it.
    pub(super) fn confirm(&mut self, guess: &Header, sound: bool) -> Parcel {
        self.is_guessing = false;
        let is_next = sound && self.leaving[guess.queue.index()].sealed == guess.offset;
        let source = is_next.then(|| self.give_out(guess.queue, guess.used.into())).flatten();
        source.map(|source| source.note).unwrap_or_default()
    }

    /// All seals share a queue, so when a slot's last parcel has landed, none is reading it.
    pub(super) fn landed(&mut self, parcel: &Parcel) {
        if let Some(slot) = parcel.empties {
            self.down.give_back(parcel.header.queue, slot);
        }
    }

    /// Reads a queue's tags in a copy of the status block. Returns the latest launch that they
    /// show to be over.
    pub(super) fn observe(&mut self, queue: QueueId, status: &[u8]) -> u64 {
        let tag_of = |slot| Tag(self.layout.read(status, Word::Tag(slot)));
        for staged in &mut self.arrived[queue.index()].records {
            staged.tagged |= tag_of(staged.slot) == staged.tag;
        }
        let mut latest = 0;
        let Leaving { slots, unseen, .. } = &mut self.leaving[queue.index()];
        for filling in slots {
            let there = tag_of(filling.slot);
            while filling.seen.1 < filling.filled
                && let Some((tag, end, launch)) = unseen.pop_front_if(|(tag, ..)| *tag <= there)
            {
                (filling.seen, latest) = ((tag, end), launch);
            }
            if filling.seen.1 < filling.filled {
                break;
            }
        }
        self.peer_channels
            .iter_mut()
            .map(|peer_channel| peer_channel.observe(queue, tag_of))
            .fold(latest, u64::max)
    }

    pub(super) fn has_data_down(&self) -> bool {
        self.leaving
            .iter()
            .flat_map(|leaving| leaving.slots.front())
            .any(|filling| filling.sealed < filling.filled)
            || self.peer_channels.iter().any(Handoffs::has_data_down)
    }

    /// The next queue whose oldest slot down is wanted.
    fn next_turn(&mut self, wants: impl Fn(&Filling) -> bool) -> Option<QueueId> {
        let is_wanted =
            |queue: &QueueId| self.leaving[queue.index()].slots.front().is_some_and(&wants);
        self.turn = self.turn.round().find(is_wanted)?;
        Some(self.turn)
    }

    /// At most this many bytes of what a queue's oldest slot is known to hold.
    fn give_out(&mut self, queue: QueueId, most: u64) -> Option<Source<Parcel>> {
        let leaving = &mut self.leaving[queue.index()];
        let filling =
            leaving.slots.front_mut().filter(|filling| filling.sealed < filling.seen.1)?;
        let slot = filling.slot;
        let start = filling.sealed;
        let (tag, seen) = filling.seen;
        let used = most.min(seen - start);
        let header =
            Header { used: used as u32, queue, offset: leaving.sealed, ..Header::default() };
        filling.sealed += used;
        leaving.sealed += used;
        let emptied = leaving.slots.pop_front_if(|filling| filling.sealed == self.down.capacity);
        Some(Source {
            from: slot.addr.offset(start),
            used: header.used,
            after: self.layout.tag_at(slot, tag),
            note: Parcel { header, empties: emptied.map(|_| slot), guessed_after: None },
        })
    }

    fn next_tag(&mut self) -> Tag {
        self.latest_tag.0 += 1;
        self.latest_tag
    }
}

impl Ring {
    fn take(&mut self, queue: QueueId) -> Option<Slot> {
        self.credit.take(queue, 1).then(|| self.free.pop().expect("there is a slot for all credit"))
    }

    fn give_back(&mut self, queue: QueueId, slot: Slot) {
        self.credit.give_back(queue, 1);
        self.free.push(slot);
    }
}
