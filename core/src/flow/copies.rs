//! Copies of the latest records with content, for sending again after a cut.

use std::collections::TryReserveError;

use super::{carries_reports, record_len};
use crate::failure::{Failure, ensure};
use crate::params::Flow;
use crate::record::Header;

/// Reports that may await a receipt beyond the lane's window, since a receipt waits for a tick.
const SPARE_REPORTS: u64 = 16;
/// The same without padding, where reports come as fast as kernels end, and the most bytes of them.
const SPARE_UNPADDED: (u64, u64) = (1024, 16 << 20);
/// The most room for copies of cover, which is more than a core has of any cache.
const COVER_BYTES: u64 = 32 << 20;

/// Records with content are numbered from zero. Credit keeps those in flight within the flow's
/// window, so the oldest copy is never needed by the time that its place is.
pub(super) struct Copies {
    flow: Flow,
    pub(super) stow: fn(&mut [u8], &[u8]),
    /// Whole records, with their headers in the clear: `limit` for content, and the rest for cover.
    /// Cover goes round its places as content does, or else the cache would make it the quicker.
    places: Vec<u8>,
    limit: u64,
    for_cover: u64,
    /// Records of cover so far.
    covers: u64,
    /// Records with content so far.
    count: u64,
    /// Those of them that have been sent on this connection, or received on an earlier one.
    sent: u64,
    /// Those that the other end is known to have.
    received: u64,
}

impl Copies {
    pub(super) fn new(flow: Flow) -> Result<Self, TryReserveError> {
        let spare = match (carries_reports(&flow), flow.mode.is_padded()) {
            (false, _) => 0,
            (true, true) => SPARE_REPORTS,
            (true, false) => SPARE_UNPADDED.0.min(SPARE_UNPADDED.1 / flow.capacity as u64),
        };
        let limit = flow.window + spare;
        let mut places = Vec::new();
        let for_cover = match flow.mode.is_padded() {
            true => limit.min(COVER_BYTES / flow.capacity as u64),
            false => 1,
        };
        let bytes = (limit + for_cover) as usize * flow.record_bytes();
        places.try_reserve_exact(bytes)?;
        // Not zeros, which could leave each page to be faulted in by the first content to reach it.
        places.resize(bytes, 1);
        let stow = <[u8]>::copy_from_slice;
        Ok(Self { flow, stow, places, limit, for_cover, covers: 0, count: 0, sent: 0, received: 0 })
    }

    /// Whether lost content has yet to be sent again.
    pub(super) fn owes(&self) -> bool {
        self.sent < self.count
    }

    /// Whether new content would displace a copy that may be needed.
    pub(super) fn is_full(&self) -> bool {
        carries_reports(&self.flow) && self.count - self.received >= self.limit
    }

    /// Copies a record that is not yet sealed. Cover is copied too, so that it takes the same work.
    pub(super) fn keep(&mut self, header: &Header, record: &[u8]) {
        let len = record_len(&self.flow, header);
        let stow = self.stow;
        let place = match header.is_cover() {
            true => self.place(self.limit + self.covers % self.for_cover),
            false => self.place(self.count % self.limit),
        };
        stow(&mut place[..len], &record[..len]);
        header.write(place);
        self.covers += u64::from(header.is_cover());
        self.count += u64::from(!header.is_cover());
        self.sent = self.count;
    }

    /// Copies back the oldest record that it [owes](Self::owes).
    pub(super) fn repeat(&mut self, record: &mut [u8]) -> Header {
        let flow = self.flow;
        let place = self.place(self.sent % self.limit);
        let header = Header::read(place, flow.capacity).expect("`keep` wrote it");
        let len = record_len(&flow, &header);
        record[..len].copy_from_slice(&place[..len]);
        self.sent += 1;
        header
    }

    pub(super) fn take_receipt(&mut self, received: u64) {
        self.received = received.clamp(self.received, self.count);
    }

    /// Goes back to the first record that the other end lacks.
    pub(super) fn rewind(&mut self, received: u64) -> Result<(), Failure> {
        let oldest = self.count.saturating_sub(self.limit).max(self.received);
        ensure((oldest..=self.count).contains(&received), "a resumption from a record not held")?;
        (self.sent, self.received) = (received, received);
        Ok(())
    }

    fn place(&mut self, index: u64) -> &mut [u8] {
        let bytes = self.flow.record_bytes();
        &mut self.places[index as usize * bytes..][..bytes]
    }
}
