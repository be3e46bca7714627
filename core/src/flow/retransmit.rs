//! Keeps the latest records with content, to send them again after a cut.

use std::collections::TryReserveError;

use crate::failure::{Failure, Violation, ensure};
use crate::params::Flow;
use crate::protection::Framing;
use crate::record::Header;

/// Reports that may await a receipt beyond the lane's window, since a receipt waits for a tick.
const SPARE_REPORTS: u64 = 16;
/// The same without padding, where reports come as fast as kernels end.
const SPARE_REPORTS_UNPADDED: u64 = 1024;
/// The most memory for those.
const SPARE_BYTES_UNPADDED: u64 = 16 << 20;
/// The most memory for copies of cover. It is more than a core has of any cache.
const COVER_BYTES: u64 = 32 << 20;

/// A ring of records that are not yet sealed, with their headers in the clear.
///
/// Records with content are numbered from zero. On most flows, credit keeps those in flight within the
/// window, so the oldest is never needed by the time that its entry is. Reports need no credit, so their
/// sender must instead wait for receipts when the buffer [is full](Self::is_full).
///
/// Cover is copied too, into a ring of its own, and is never read back. Were it not copied, or always
/// copied to one place in the cache, a record of cover would be quicker to make than one of content.
pub(super) struct RetransmitBuffer {
    flow: Flow,
    framing: Framing,
    /// Copies a record into its entry.
    pub(super) copy: fn(&mut [u8], &[u8]),
    /// The entries for content, and then those for cover.
    entries: Vec<u8>,
    content_entries: u64,
    cover_entries: u64,
    /// Records of cover so far.
    covers: u64,
    /// Records with content so far.
    count: u64,
    /// Those of them that have been sent on this connection, or received on an earlier one.
    sent: u64,
    /// Those that the other end is known to have.
    received: u64,
}

impl RetransmitBuffer {
    pub(super) fn new(flow: Flow) -> Result<Self, TryReserveError> {
        let framing = Framing::of(&flow);
        let capacity = flow.capacity as u64;
        let (spare_reports, most_cover) = match framing {
            Framing::Padded(_) => (SPARE_REPORTS, COVER_BYTES / capacity),
            Framing::Unpadded => (SPARE_REPORTS_UNPADDED.min(SPARE_BYTES_UNPADDED / capacity), 1),
        };
        let content_entries = flow.window + if flow.carries_reports() { spare_reports } else { 0 };
        let cover_entries = content_entries.min(most_cover);
        let bytes = (content_entries + cover_entries) as usize * flow.record_bytes();
        let mut entries = Vec::new();
        entries.try_reserve_exact(bytes)?;
        // Not zeros, which could leave each page to be faulted in by the first content to reach it.
        entries.resize(bytes, 1);
        Ok(Self {
            flow,
            framing,
            copy: <[u8]>::copy_from_slice,
            entries,
            content_entries,
            cover_entries,
            covers: 0,
            count: 0,
            sent: 0,
            received: 0,
        })
    }

    /// Whether lost content has yet to be sent again.
    pub(super) fn has_lost(&self) -> bool {
        self.sent < self.count
    }

    /// Whether new content would overwrite a record that may still be needed.
    pub(super) fn is_full(&self) -> bool {
        self.flow.carries_reports() && self.count - self.received >= self.content_entries
    }

    /// Copies a new record in.
    pub(super) fn keep(&mut self, header: &Header, record: &[u8]) {
        let len = self.framing.record_len(header);
        let copy = self.copy;
        let entry = match header.is_cover() {
            true => self.entry(self.content_entries + self.covers % self.cover_entries),
            false => self.entry(self.count % self.content_entries),
        };
        copy(&mut entry[..len], &record[..len]);
        header.write(entry);
        self.covers += u64::from(header.is_cover());
        self.count += u64::from(!header.is_cover());
        self.sent = self.count;
    }

    /// Copies out the oldest record that [was lost](Self::has_lost).
    pub(super) fn repeat(&mut self, record: &mut [u8]) -> Header {
        let capacity = self.flow.capacity;
        let framing = self.framing;
        let entry = self.entry(self.sent % self.content_entries);
        let header = Header::read(entry, capacity).expect("`keep` wrote it");
        let len = framing.record_len(&header);
        record[..len].copy_from_slice(&entry[..len]);
        self.sent += 1;
        header
    }

    /// Notes that the other end has this many records with content.
    pub(super) fn on_receipt(&mut self, received: u64) {
        self.received = received.clamp(self.received, self.count);
    }

    /// Goes back to the first record that the other end lacks.
    pub(super) fn rewind(&mut self, received: u64) -> Result<(), Failure> {
        let oldest = self.count.saturating_sub(self.content_entries).max(self.received);
        ensure((oldest..=self.count).contains(&received), Violation::ResumedFromUnheld)?;
        self.sent = received;
        self.received = received;
        Ok(())
    }

    fn entry(&mut self, index: u64) -> &mut [u8] {
        let bytes = self.flow.record_bytes();
        &mut self.entries[index as usize * bytes..][..bytes]
    }
}
