//! Pieces of copies between GPUs, from when their source is told until they have been copied in.
//!
//! Within a server a piece crosses a peer channel, in a slot that is chosen here. Between servers it is
//! downloaded, held here, and uploaded.

use std::collections::BTreeMap;

use bytes::Bytes;

use crate::credit::Credit;
use crate::device::GpuId;
use crate::params::SessionParams;
use crate::record::QueueId;

/// Joins the two halves of a piece. No number is used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Ticket(u64);

pub(super) struct PeerCopies {
    /// What each pair of GPUs starts with.
    credit: Credit,
    routes: BTreeMap<(GpuId, GpuId), Route>,
    begun: BTreeMap<Ticket, Piece>,
    tickets: u64,
}

struct Route {
    credit: Credit,
    free: Vec<u32>,
}

struct Piece {
    route: (GpuId, GpuId),
    queue: QueueId,
    slot: u32,
    relayed: Vec<u8>,
}

impl PeerCopies {
    pub(super) fn new(params: &SessionParams) -> Self {
        let (routes, begun, tickets) = Default::default();
        Self { credit: params.peer_channel_credit(), routes, begun, tickets }
    }

    /// Forgets every piece that has begun, since its workers have gone.
    pub(super) fn reset(&mut self) {
        self.routes.clear();
        self.begun.clear();
    }

    pub(super) fn ticket(&mut self) -> Ticket {
        self.tickets += 1;
        Ticket(self.tickets)
    }

    /// Takes a slot for a piece that a queue of its source will send, if there is one.
    pub(super) fn begin(
        &mut self,
        ticket: Ticket,
        route: (GpuId, GpuId),
        queue: QueueId,
    ) -> Option<u32> {
        let Route { credit, free } = self.routes.entry(route).or_insert_with(|| Route {
            credit: self.credit.clone(),
            free: (0..self.credit.total() as u32).rev().collect(),
        });
        let slot = credit.take(queue, 1).then(|| free.pop()).flatten()?;
        self.begun.insert(ticket, Piece { route, queue, slot, relayed: Vec::new() });
        Some(slot)
    }

    /// The slot of a piece that has begun.
    pub(super) fn slot(&self, ticket: Ticket) -> Option<u32> {
        self.begun.get(&ticket).map(|piece| piece.slot)
    }

    pub(super) fn relay(&mut self, ticket: Ticket, bytes: &[u8]) {
        self.begun.entry(ticket).and_modify(|piece| piece.relayed.extend_from_slice(bytes));
    }

    pub(super) fn has_relayed(&self, ticket: Ticket, len: u64) -> bool {
        self.begun.get(&ticket).is_some_and(|piece| piece.relayed.len() as u64 == len)
    }

    pub(super) fn take_relayed(&mut self, ticket: Ticket) -> Bytes {
        let piece = self.begun.get_mut(&ticket);
        piece.map(|piece| std::mem::take(&mut piece.relayed).into()).unwrap_or_default()
    }

    /// Frees a piece's slot.
    pub(super) fn end(&mut self, ticket: Ticket) {
        let Some(Piece { route, queue, slot, .. }) = self.begun.remove(&ticket) else { return };
        self.routes.entry(route).and_modify(|route| {
            route.credit.give_back(queue, 1);
            route.free.push(slot);
        });
    }
}
