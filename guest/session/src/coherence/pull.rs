//! Fetches what the GPU has changed.
//!
//! One scan is enough once all kernels have ended. While any runs, a scan may read a flag after it is
//! set and the data before that was written. So a second scan follows, and the host is shown nothing
//! until that finds no change, or none but in words of which the GPU has taken a snapshot.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use evenbeat_core::device::{
    ChangeList, DeviceAddr, Extent, Patch, Region, ScanSummary, differing_bytes,
};
use evenbeat_core::program::{GpuOp, Op, Point};

use super::patches::{masks_in, tidy};
use super::{Coherence, Disorder, Shared};
use crate::link::Admitted;
use crate::service::unexpected;
use crate::transfer::Transfer;
use crate::{Error, lock};

/// The most patches that are downloaded before the scan has said how many it found.
pub(super) const EARLY_LINES: u32 = 512;
/// A kernel that never pauses in its writing holds the host up for this long, and this many rounds.
const PATIENCE: (Duration, u32) = (Duration::from_secs(3), 4);

/// Changes that the GPU's twins have, and that the host has yet to be shown.
#[derive(Default)]
pub(super) struct Fetched {
    /// Tidy. Each differs from the host's twin in just the bytes of its masks.
    pub(super) patches: Vec<Patch>,
    /// About how many lines the next first and second scans will find.
    pub(super) expected: [u32; 2],
    /// Since when, and for how many rounds, memory has not been seen at one moment.
    restless: Option<(Instant, u32)>,
    /// The lines that have been fetched since a first scan last had room for all.
    overflowed: u64,
}

/// The front of a scan's list, on its way to the host.
pub(super) struct Download {
    pub(super) list: ChangeList,
    pub(super) point: Point,
    bytes: Arc<Mutex<Vec<u8>>>,
}

impl Download {
    /// Appends the download of a list's summary and its first patches.
    pub(super) fn start(stream: &mut Admitted<'_>, list: ChangeList, lines: u32) -> Self {
        let len = ChangeList::bytes_for(lines.min(list.capacity));
        let bytes = Arc::default();
        let point = stream
            .download(Transfer::onto(Arc::clone(&bytes), len), Region::linear(list.addr, len));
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

impl Coherence {
    /// Takes the GPU's changes. It costs nothing if no work could have made any.
    pub(crate) fn pull(&self) -> Result<(), Error> {
        while let Some(mut shared) = self.shared()?.filter(|it| it.may_have_changes()) {
            if self.pull_once(&mut shared)? {
                break;
            }
            // The kernel may be busy until it hears from the host.
            self.push(&mut shared)?;
        }
        Ok(())
    }

    /// One round. Says whether the host now has all that the GPU had as it began.
    pub(super) fn pull_once(&self, shared: &mut Shared) -> Result<bool, Error> {
        let state = self.link.state()?;
        let ended: Vec<_> = shared.writers().filter(|&it| state.order.is_settled(it)).collect();
        drop(state);
        let is_at_rest = shared.entering == 0 && ended.len() == shared.writers.len();
        let lines = shared.workspace.as_ref().map_or(0, |workspace| workspace.lines());
        let [first, second] =
            shared.fetched.expected.map(|it| it.saturating_mul(2).max(EARLY_LINES).min(lines));
        let ((summary, mut earlier), later) =
            self.with_list(shared, first, 0, |shared, first| {
                if is_at_rest {
                    return Ok((self.fetch_all(shared, first)?, None));
                }
                self.with_list(shared, second, 1, |shared, second| {
                    let downloads = self.scan_twice(shared, first, second)?;
                    Ok((
                        self.fetch(shared, &downloads[0])?,
                        Some(self.fetch(shared, &downloads[1])?),
                    ))
                })
            })?;
        let (later_summary, mut later) = later.unwrap_or_default();
        let is_whole = earlier.len() == summary.count as usize;
        let is_later_whole = later.len() == later_summary.count as usize;
        let fetched = &mut shared.fetched;
        fetched.expected = [summary.count.max(later_summary.count), later_summary.count];
        fetched.overflowed = if is_whole { 0 } else { fetched.overflowed + earlier.len() as u64 };
        if fetched.overflowed > 4 * u64::from(lines) {
            // Kernels change more than a full arena leaves room to list. The twins have these already.
            fetched.overflowed = 0;
            earlier.append(&mut later);
            return self.keep(shared, earlier).and(Err(Error::OutOfMemory));
        }

        // A word that both scans found changed keeps its earlier value for now, so that it is never
        // ahead of the rest.
        tidy(&mut earlier);
        let mut deferred = later.clone();
        for (later, deferred) in later.iter_mut().zip(&mut deferred) {
            for (at, mask) in masks_in(&earlier, later).into_iter().enumerate() {
                *(if mask == 0 { &mut deferred.masks[at] } else { &mut later.masks[at] }) = 0;
            }
        }
        let is_covered = summary.is_snapshot && is_later_whole && later.iter().all(Patch::is_empty);
        let is_one_moment = is_whole && (later_summary.count == 0 || is_covered);
        earlier.append(&mut later);
        self.keep(shared, earlier)?;
        let is_done = is_one_moment || is_whole && shared.fetched.is_out_of_patience();
        if is_one_moment {
            shared.fetched.restless = None;
        } else if is_done {
            self.warn(Disorder::RestlessKernel);
        }
        if is_done {
            self.publish(shared)?;
            shared.forget_writers(&ended);
            shared.pulls += 1;
        }
        self.keep(shared, deferred).map(|()| is_done)
    }

    /// Adds what a scan has found to the changes that the host is yet to be shown.
    pub(super) fn keep(&self, shared: &mut Shared, mut found: Vec<Patch>) -> Result<(), Error> {
        let Shared { fetched, mirrors, .. } = shared;
        if !fetched.patches.is_empty() {
            fetched.patches.append(&mut found);
            found = std::mem::take(&mut fetched.patches);
        }
        tidy(&mut found);
        for patch in &mut found {
            let mirror = mirrors.of(patch).ok_or_else(|| self.link.fail(unexpected("change")))?;
            patch.to = mirror.gpu(mirror.offset_of(patch));
            patch.clip(Extent { addr: mirror.on_gpu, len: mirror.block.used });
            for (at, &known) in mirror.twin_words(patch).iter().enumerate() {
                patch.masks[at] &= differing_bytes(known, patch.words[at]);
            }
        }
        found.retain(|patch| !patch.is_empty());
        fetched.patches = found;
        Ok(())
    }

    /// Fails the process if a patch has written over a kernel's change.
    pub(super) fn check_summary(
        &self,
        shared: &Shared,
        summary: &ScanSummary,
    ) -> Result<(), Error> {
        let word = DeviceAddr(summary.conflict);
        if word == DeviceAddr::default() {
            return Ok(());
        }
        let on_host = shared.mirrors.iter().find_map(|mirror| {
            let offset = word.0.checked_sub(mirror.gpu(0).0)?;
            (offset < mirror.offsets(mirror.block.extent).end).then(|| mirror.host(offset))
        });
        Err(self.fail_for_conflict(on_host.unwrap_or(word)))
    }

    /// Scans memory that nothing is writing, until the list has had room for the rest.
    fn fetch_all(
        &self,
        shared: &mut Shared,
        list: ChangeList,
    ) -> Result<(ScanSummary, Vec<Patch>), Error> {
        let mut all = Vec::new();
        let [mut expected, _] = shared.fetched.expected;
        loop {
            self.append_scan(shared, list)?;
            let download = self.download(shared, list, expected)?;
            let (summary, mut patches) = self.fetch(shared, &download)?;
            all.append(&mut patches);
            expected = summary.count.saturating_sub(list.capacity);
            // The next round asks for a list that fits, unless the arena has just refused one.
            if expected == 0 || list.capacity >= shared.fetched.expected[0].max(EARLY_LINES) {
                return Ok((
                    ScanSummary { count: expected.saturating_add(all.len() as u32), ..summary },
                    all,
                ));
            }
        }
    }

    /// The downloads come last, so that the scans are close together.
    fn scan_twice(
        &self,
        shared: &mut Shared,
        first: ChangeList,
        second: ChangeList,
    ) -> Result<[Download; 2], Error> {
        self.append_scan(shared, first)?;
        self.append(shared, Op::Gpu(GpuOp::Snapshot(first)))?;
        self.append_scan(shared, second)?;
        let [earlier, later] = shared.fetched.expected;
        Ok([self.download(shared, first, earlier)?, self.download(shared, second, later)?])
    }

    fn append_scan(&self, shared: &mut Shared, list: ChangeList) -> Result<(), Error> {
        let scan = shared.workspace.as_ref().ok_or(Error::NoBuffer)?.scan(list, true);
        self.append(shared, scan).map(drop)
    }

    fn download(
        &self,
        shared: &mut Shared,
        list: ChangeList,
        expected: u32,
    ) -> Result<Download, Error> {
        let mut stream = self.admit(shared, false)?;
        Ok(Download::start(&mut stream, list, early_lines(expected)))
    }

    /// Waits for a download, and for the rest of its list.
    fn fetch(
        &self,
        shared: &Shared,
        download: &Download,
    ) -> Result<(ScanSummary, Vec<Patch>), Error> {
        self.link.settle(&[download.point])?;
        let summary = download.summary().ok_or(Error::NoBuffer)?;
        self.check_summary(shared, &summary)?;
        let (arrived, listed) = download.progress(&summary);
        if arrived < listed {
            let len = u64::from(listed - arrived) * Patch::BYTES as u64;
            let sink = Transfer::onto(Arc::clone(&download.bytes), len);
            let from = Region::linear(download.list.patch(arrived), len);
            let end = self.link.admit(download.point.stream)?.download(sink, from);
            self.link.settle(&[end])?;
        }
        Ok((summary, download.patches(&summary)))
    }
}

impl Fetched {
    /// Counts a round that did not see memory at one moment.
    fn is_out_of_patience(&mut self) -> bool {
        let (since, rounds) = self.restless.get_or_insert_with(|| (Instant::now(), 0));
        *rounds = rounds.saturating_add(1);
        since.elapsed() >= PATIENCE.0 && *rounds >= PATIENCE.1
    }
}

/// How many patches to download along with a summary.
pub(super) fn early_lines(expected: u32) -> u32 {
    expected.saturating_mul(2).clamp(16, EARLY_LINES)
}
