//! How a link is doing, for its user.

use std::time::Duration;

use evenbeat_core::rate::{Rate, Rates};
use evenbeat_core::wire::{SendStatus, Transport};
use parking_lot::Mutex;

/// A client's view of its link to one server. An observer of the wire could tell all of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LinkStatus {
    /// How its packets travel.
    pub transport: Transport,
    /// The most that it sends that way.
    pub ceiling: Rates,
    /// What the network allows it now.
    pub rates: Rates,
    /// Whether `--leak-bits` holds it at the low rate.
    pub is_low: bool,
    /// The latest that was measured.
    pub round_trip: Option<Duration>,
    /// The bytes that it has sent, with the network's headers.
    pub sent_bytes: u64,
    /// The packets that it sent and that did not arrive.
    pub lost: u64,
    /// The datagrams that came to it and failed to verify.
    pub damaged: u64,
}

/// What the threads of one path have last said. They only try its locks, so a reader cannot make them late.
#[derive(Default)]
pub(super) struct PathStatus {
    pub(super) sending: Mutex<Option<(Transport, SendStatus)>>,
    /// The other end's rate, and the damaged datagrams.
    pub(super) receiving: Mutex<(Option<Rate>, u64)>,
}

impl LinkStatus {
    /// There is none until every path has sent and received.
    pub(super) fn of(ceiling: Rates, paths: &[PathStatus]) -> Option<Self> {
        let (transport, first) = (*paths.first()?.sending.lock())?;
        let mut status = Self {
            transport,
            ceiling: ceiling.map(|rate| transport.limit(rate)),
            rates: Rates::both(Rate(0)),
            is_low: first.is_low,
            round_trip: first.round_trip,
            sent_bytes: 0,
            lost: 0,
            damaged: 0,
        };
        for path in paths {
            let (_, sending) = (*path.sending.lock())?;
            let (rate, damaged) = *path.receiving.lock();
            status.rates.up.0 += sending.link_rate.0;
            status.rates.down.0 += rate?.0;
            status.sent_bytes += sending.sent_bytes;
            status.lost += sending.lost;
            status.damaged += damaged;
        }
        Some(status)
    }
}
