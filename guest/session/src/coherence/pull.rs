//! Fetches what the GPU has changed.
//!
//! One scan is enough once all kernels have ended. While any runs, a scan may read some data before
//! it is written, and then the data's flag after it is set. So a second scan follows. The host is
//! shown nothing until that finds no change, or only changes in words of which the GPU has taken a
//! snapshot. If kernels go on writing more than that for seconds, one scan is isolated from them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use evenbeat_core::device::{
    ChangeList, DeviceAddr, Extent, Isolation, Patch, Region, Scan, ScanSummary, differing_bytes,
};
use evenbeat_core::failure::Failure;
use evenbeat_core::limits::ISOLATION_WAIT;
use evenbeat_core::program::{GpuOp, Op};

use super::download::{EARLY_LINES, ListDownload, early_lines};
use super::patches::{masks_in, normalize};
use super::state::{Coherence, SyncState};
use crate::channel::Transfer;
use crate::error::Error;
use crate::host::Look;

impl Coherence {
    /// Takes the GPU's changes. It costs nothing if no work could have made any.
    pub(crate) fn pull(&self) -> Result<(), Error> {
        while let Some(mut sync) = self.lock_if_used()?.filter(|it| it.may_have_changes()) {
            if self.pull_once(&mut sync)? {
                break;
            }
            // The kernel may be busy until it hears from the host.
            self.push(&mut sync, Look::Quick)?;
        }
        Ok(())
    }

    /// One round. Says whether the host now has all that the GPU had as it began.
    pub(super) fn pull_once(&self, sync: &mut SyncState) -> Result<bool, Error> {
        let isolated = self.room_in_isolation(sync);
        if let Some(time) = sync.fetched.overdue().filter(|_| isolated.is_none()) {
            self.let_kernels_end(time / 3)?;
        }
        let state = self.channel.state()?;
        let ended: Vec<_> = sync.writers().filter(|&it| state.order.is_settled(it)).collect();
        drop(state);
        let is_at_rest = sync.enqueuing == 0 && ended.len() == sync.writers.len();
        let lines = sync.workspace.as_ref().map_or(0, |workspace| workspace.lines());
        let [first, second] =
            sync.fetched.expected.map(|it| it.saturating_mul(2).max(EARLY_LINES).min(lines));
        let isolated = isolated.filter(|_| !is_at_rest);
        let first = isolated.map_or(first, |room| room.min(lines));
        let ((summary, mut earlier), later) = self.with_list(sync, first, 0, |sync, first| {
            if isolated.is_some() {
                self.append_scan(sync, first, Isolation::Whole)?;
                let download = self.download(sync, first, sync.fetched.expected[1])?;
                return Ok((self.fetch(sync, &download)?, None));
            }
            if is_at_rest {
                return Ok((self.fetch_all(sync, first)?, None));
            }
            self.with_list(sync, second, 1, |sync, second| {
                let downloads = self.scan_twice(sync, first, second)?;
                Ok((self.fetch(sync, &downloads[0])?, Some(self.fetch(sync, &downloads[1])?)))
            })
        })?;
        let (later_summary, mut later) = later.unwrap_or_default();
        let is_whole = earlier.len() == summary.count as usize;
        let is_later_whole = later.len() == later_summary.count as usize;
        let fetched = &mut sync.fetched;
        fetched.expected = [summary.count.max(later_summary.count), later_summary.count];
        fetched.overflowed = if is_whole { 0 } else { fetched.overflowed + earlier.len() as u64 };
        if fetched.overflowed > 4 * u64::from(lines) {
            // Kernels change more than a full arena leaves room to list. The shadows have these
            // already.
            fetched.overflowed = 0;
            earlier.append(&mut later);
            return self.keep(sync, earlier).and(Err(Error::OutOfMemory));
        }

        // A word that both scans found changed keeps its earlier value for now, so that it is never
        // ahead of the rest.
        normalize(&mut earlier);
        let mut deferred = later.clone();
        for (later, deferred) in later.iter_mut().zip(&mut deferred) {
            for (at, mask) in masks_in(&earlier, later).into_iter().enumerate() {
                *(if mask == 0 { &mut deferred.masks[at] } else { &mut later.masks[at] }) = 0;
            }
        }
        let is_covered = summary.is_snapshot && is_later_whole && later.iter().all(Patch::is_empty);
        let is_one_moment = is_whole && (later_summary.count == 0 || is_covered);
        earlier.append(&mut later);
        self.keep(sync, earlier)?;
        if is_one_moment {
            sync.fetched.unstable = None;
            self.publish(sync)?;
            sync.forget_writers(&ended);
            sync.pulls += 1;
        } else if !is_at_rest && sync.fetched.note_unstable() >= ISOLATION_WAIT {
            let why = "kernels have written it for 5 minutes without a pause, and this GPU cannot preempt \
                       them for long enough to read it. A thread that polls might see a flag before its \
                       data. Write to GPU memory and copy that, or let the kernels pause";
            return Err(self.channel.fail(Failure::HostMemory(why.into())));
        }
        self.keep(sync, deferred).map(|()| is_one_moment)
    }

    /// Waits some time for the GPU to empty, which it does since a launch needs the caller's lock. So
    /// does a push, which a kernel may be polling for.
    fn let_kernels_end(&self, longest: Duration) -> Result<(), Error> {
        let start = Instant::now();
        while start.elapsed() < longest {
            let state = self.channel.state()?;
            if state.order.gpu_frontier(self.gpu).into_iter().all(|it| state.order.is_settled(it)) {
                break;
            }
            drop(state);
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }

    /// The lines that an isolated scan would have time to list, if one is due and is likely to find
    /// no more than that.
    fn room_in_isolation(&self, sync: &SyncState) -> Option<u32> {
        sync.fetched.overdue()?;
        let scan = sync.workspace.as_ref()?.scan(ChangeList::default(), true);
        let room = self.preemption_bytes.checked_sub(scan.traffic(0))? / Patch::TRAFFIC;
        Some(room.try_into().unwrap_or(u32::MAX)).filter(|&room| room > sync.fetched.expected[0])
    }

    /// Adds what a scan has found to the changes that the host is yet to be shown.
    pub(super) fn keep(&self, sync: &mut SyncState, mut found: Vec<Patch>) -> Result<(), Error> {
        let SyncState { fetched, mirrors, guards, .. } = sync;
        if !fetched.patches.is_empty() {
            fetched.patches.append(&mut found);
            found = std::mem::take(&mut fetched.patches);
        }
        normalize(&mut found);
        for patch in &mut found {
            let mirror = mirrors.of(patch).ok_or_else(|| self.fail_for_change(guards, patch))?;
            patch.to = mirror.gpu(mirror.offset_of(patch));
            patch.clip(Extent { addr: mirror.on_gpu, len: mirror.block.used });
            for (at, &known) in mirror.shadow_words(patch).iter().enumerate() {
                patch.masks[at] &= differing_bytes(known, patch.words[at]);
            }
        }
        found.retain(|patch| !patch.is_empty());
        self.check_writable(mirrors, &found)?;
        fetched.patches = found;
        Ok(())
    }

    /// Fails the process if a patch has written over a kernel's change.
    pub(super) fn check_summary(
        &self,
        sync: &SyncState,
        summary: &ScanSummary,
    ) -> Result<(), Error> {
        let word = DeviceAddr(summary.conflict);
        if word == DeviceAddr::default() {
            return Ok(());
        }
        let on_host = sync.mirrors.iter().find_map(|mirror| {
            let offset = word.0.checked_sub(mirror.gpu(0).0)?;
            (offset < mirror.offsets(mirror.block.extent).end).then(|| mirror.host(offset))
        });
        Err(self.fail_for_conflict(on_host.unwrap_or(word)))
    }

    /// Scans memory that nothing is writing, until the list has had room for the rest.
    fn fetch_all(
        &self,
        sync: &mut SyncState,
        list: ChangeList,
    ) -> Result<(ScanSummary, Vec<Patch>), Error> {
        let mut all = Vec::new();
        let [mut expected, _] = sync.fetched.expected;
        loop {
            self.append_scan(sync, list, Isolation::None)?;
            let download = self.download(sync, list, expected)?;
            let (summary, mut patches) = self.fetch(sync, &download)?;
            all.append(&mut patches);
            expected = summary.count.saturating_sub(list.capacity);
            // The next round asks for a list that fits, unless the arena has just refused one.
            if expected == 0 || list.capacity >= sync.fetched.expected[0].max(EARLY_LINES) {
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
        sync: &mut SyncState,
        first: ChangeList,
        second: ChangeList,
    ) -> Result<[ListDownload; 2], Error> {
        self.append_scan(sync, first, Isolation::None)?;
        self.append(sync, Op::Gpu(GpuOp::Snapshot(first)))?;
        self.append_scan(sync, second, Isolation::None)?;
        let [earlier, later] = sync.fetched.expected;
        Ok([self.download(sync, first, earlier)?, self.download(sync, second, later)?])
    }

    fn append_scan(
        &self,
        sync: &mut SyncState,
        list: ChangeList,
        isolation: Isolation,
    ) -> Result<(), Error> {
        let scan = sync.workspace.as_ref().ok_or(Error::NoBuffer)?.scan(list, true);
        self.append(sync, Op::Gpu(GpuOp::Scan(Scan { isolation, ..scan }))).map(drop)
    }

    fn download(
        &self,
        sync: &mut SyncState,
        list: ChangeList,
        expected: u32,
    ) -> Result<ListDownload, Error> {
        let mut stream = self.admit(sync, false)?;
        Ok(ListDownload::start(&mut stream, list, early_lines(expected)))
    }

    /// Waits for a download, and for the rest of its list.
    fn fetch(
        &self,
        sync: &SyncState,
        download: &ListDownload,
    ) -> Result<(ScanSummary, Vec<Patch>), Error> {
        self.channel.settle(&[download.point])?;
        let summary = download.summary().ok_or(Error::NoBuffer)?;
        self.check_summary(sync, &summary)?;
        let (arrived, listed) = download.progress(&summary);
        if arrived < listed {
            let len = u64::from(listed - arrived) * Patch::BYTES as u64;
            let sink = Transfer::collect(Arc::clone(&download.bytes), len);
            let from = Region::linear(download.list.patch(arrived), len);
            let end = self.channel.admit(download.point.stream)?.download(sink, from);
            self.channel.settle(&[end])?;
        }
        Ok((summary, download.patches(&summary)))
    }
}
