//! The result of a scan, on its way to the host.

use std::sync::{Arc, Mutex};

use evenbeat_core::device::{ChangeList, Patch, Region, ScanSummary};
use evenbeat_core::program::Point;

use crate::channel::{Admitted, Transfer};
use crate::os::lock;

/// The most patches that are downloaded before the scan has said how many it found.
pub(super) const EARLY_LINES: u32 = 512;

/// The front of a scan's list, on its way to the host.
pub(super) struct ListDownload {
    pub(super) list: ChangeList,
    pub(super) point: Point,
    pub(super) bytes: Arc<Mutex<Vec<u8>>>,
}

impl ListDownload {
    /// Appends the download of a list's summary and its first patches.
    pub(super) fn start(stream: &mut Admitted<'_>, list: ChangeList, lines: u32) -> Self {
        let len = ChangeList::bytes_for(lines.min(list.capacity));
        let bytes = Arc::default();
        let point = stream
            .download(Transfer::collect(Arc::clone(&bytes), len), Region::linear(list.addr, len));
        Self { list, point, bytes }
    }

    /// `None` until it has arrived.
    pub(super) fn summary(&self) -> Option<ScanSummary> {
        lock(&self.bytes).first_chunk().map(ScanSummary::decode)
    }

    /// How many of the patches that the scan listed have arrived, and how many it listed.
    pub(super) fn progress(&self, summary: &ScanSummary) -> (u32, u32) {
        let listed = summary.count.min(self.list.capacity);
        let arrived = (lock(&self.bytes).len() - ScanSummary::BYTES) / Patch::BYTES;
        (listed.min(arrived as u32), listed)
    }

    /// Those that have arrived.
    pub(super) fn patches(&self, summary: &ScanSummary) -> Vec<Patch> {
        let (arrived, _) = self.progress(summary);
        let bytes = lock(&self.bytes);
        let all = bytes[ScanSummary::BYTES..].as_chunks().0;
        all[..arrived as usize].iter().map(Patch::decode).collect()
    }
}

/// How many patches to download along with a summary.
pub(super) fn early_lines(expected: u32) -> u32 {
    expected.saturating_mul(2).clamp(16, EARLY_LINES)
}
