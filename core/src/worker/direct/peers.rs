//! The slots of the peer channels: what this GPU sends to the others of its server, and receives.
//!
//! The client gives each piece of a copy a slot's number, which holds at both ends, and gives that
//! number again only once the piece has been copied in.

use std::collections::VecDeque;

use super::queues::Stretch;
use crate::device::{Device, Direction, HostBuffer};
use crate::failure::{Failure, Violation};
use crate::params::{Connection, Flow, PeerChannel, SessionParams};
use crate::record::{HEAD_BYTES, Header};
use crate::worker::ring_io::{read_body, read_head};
use crate::worker::rings::Rings;

pub(super) struct Peers(Vec<Channel>);

struct Channel {
    /// The flow up. Records down have the same size.
    flow: Flow,
    incoming: Vec<Slot>,
    outgoing: Vec<Slot>,
    /// Outgoing slots whose DMAs are over, each with its bytes.
    ready: VecDeque<(u32, usize)>,
}

struct Slot {
    buffer: HostBuffer,
    state: State,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Free,
    /// A record has come into it.
    Full,
    /// A command has it.
    InUse,
}

impl Peers {
    pub(super) fn new(params: &SessionParams, buffers: Vec<[Vec<HostBuffer>; 2]>) -> Self {
        let channel = |(channel, buffers): (PeerChannel, [Vec<HostBuffer>; 2])| {
            let slot = |buffer| Slot { buffer, state: State::Free };
            let [incoming, outgoing] = buffers.map(|it| it.into_iter().map(slot).collect());
            let flow = params.flow(Connection::PeerData(channel), Direction::Up);
            Channel { flow, incoming, outgoing, ready: VecDeque::new() }
        };
        Self(params.peer_channels().zip(buffers).map(channel).collect())
    }

    /// Moves the records that have come to their slots.
    pub(super) fn receive(
        &mut self,
        device: &mut dyn Device,
        rings: &mut dyn Rings,
    ) -> Result<(), Failure> {
        for Channel { flow, incoming, .. } in &mut self.0 {
            while let Some(head) = read_head(flow, rings) {
                let header = Header::read(&head, flow.capacity)?;
                let slot = usize::try_from(header.offset).ok().and_then(|it| incoming.get_mut(it));
                let slot =
                    slot.filter(|it| it.state == State::Free).ok_or(Violation::NoPeerSlot)?;
                read_body(
                    flow,
                    rings,
                    &mut device.host_buffer(slot.buffer)[..header.used as usize],
                )?;
                slot.state = State::Full;
                rings.pop(flow.connection);
            }
        }
        Ok(())
    }

    /// The rest of an incoming slot, if it has been filled, for a command that has copied so much of it.
    pub(super) fn content(&mut self, from: PeerChannel, slot: u32, copied: u64) -> Option<Stretch> {
        let Channel { flow, incoming, .. } = &mut self.0[from.index()];
        incoming[slot as usize].claim(State::Full, copied, flow)
    }

    /// The same of an outgoing one, if it is free.
    pub(super) fn room(&mut self, to: PeerChannel, slot: u32, copied: u64) -> Option<Stretch> {
        let Channel { flow, outgoing, .. } = &mut self.0[to.index()];
        outgoing[slot as usize].claim(State::Free, copied, flow)
    }

    pub(super) fn free(&mut self, from: PeerChannel, slot: u32) {
        self.0[from.index()].incoming[slot as usize].state = State::Free;
    }

    pub(super) fn filled(&mut self, to: PeerChannel, slot: u32, len: usize) {
        self.0[to.index()].ready.push_back((slot, len));
    }

    pub(super) fn has_unsent(&self) -> bool {
        self.0.iter().any(|channel| !channel.ready.is_empty())
    }

    /// Passes on what the rings have room for.
    pub(super) fn send(&mut self, device: &mut dyn Device, rings: &mut dyn Rings) {
        for Channel { flow, outgoing, ready, .. } in &mut self.0 {
            while let Some(&(number, len)) = ready.front() {
                let slot = &mut outgoing[number as usize];
                let mut head = [0; HEAD_BYTES];
                Header { used: len as u32, offset: number.into(), ..Header::default() }
                    .write(&mut head);
                if !rings.push(flow.connection, &head, &device.host_buffer(slot.buffer)[..len]) {
                    break;
                }
                slot.state = State::Free;
                ready.pop_front();
            }
        }
    }
}

impl Slot {
    /// A command that has copied some already has the slot.
    fn claim(&mut self, wanted: State, copied: u64, flow: &Flow) -> Option<Stretch> {
        (copied > 0 || self.state == wanted).then(|| {
            self.state = State::InUse;
            Stretch {
                buffer: self.buffer,
                offset: copied as usize,
                len: flow.capacity as u64 - copied,
            }
        })
    }
}
