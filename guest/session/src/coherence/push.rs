//! Finds what the host has changed, and sends it.

use std::sync::atomic::{Ordering, fence};
use std::time::{Duration, Instant};

use evenbeat_core::device::Extent;

use super::changes::Changes;
use super::state::{Coherence, Intruder, SyncState};
use crate::error::Error;
use crate::host::{Exclusion, Look, Tracker};
use crate::os::lock;

/// If this many passes in a row find changes, the program's threads are paused for the next.
const PASSES: u32 = 3;
/// The longest first pause. A pass that outlasts one is made again with twice the time.
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const PAUSES: u32 = 8;
/// The passes of one pause. Whatever still writes then is not one of the threads.
const PAUSED_PASSES: u32 = 64;

impl Coherence {
    /// Sends the host's changes. They are on the GPU by `sync.last`. Gives the look that it took.
    ///
    /// It makes passes until a thorough one finds nothing new. What it has then is what memory held
    /// at one moment.
    pub(super) fn push(&self, sync: &mut SyncState, least: Look) -> Result<Look, Error> {
        let mut changes = self.no_changes(sync, !sync.has_writers());
        let mut tracker = lock(&self.host.tracker);
        let mut look =
            if sync.mirrors.is_empty() { Look::Thorough } else { tracker.refresh(least) };
        if self.pass_over_mirrors(sync, &mut tracker, &mut changes)? {
            look = Look::Thorough;
            let intruder = self.find_one_moment(sync, &mut tracker, &mut changes)?;
            if let Some(intruder) = intruder.filter(|_| !changes.is_idle) {
                drop(tracker);
                let happened = "the host's writes were read for a running kernel";
                return Err(self.fail_for_intruder(intruder, happened));
            }
        }
        drop(tracker);
        sync.mirrors.spare_lines = std::mem::take(&mut changes.lines);
        let before = sync.last;
        self.share_referenced(sync, std::mem::take(&mut changes.search.found))?;
        self.send(sync, changes)?;
        if look == Look::Thorough {
            sync.holds.release(sync.last.filter(|_| sync.last != before));
        }
        Ok(look)
    }

    /// Makes the passes that follow a first one with changes. Says who kept them from ending.
    fn find_one_moment(
        &self,
        sync: &mut SyncState,
        tracker: &mut Tracker,
        changes: &mut Changes<'_>,
    ) -> Result<Option<Intruder>, Error> {
        let is_idle = changes.is_idle;
        let mut is_quiet_within = |passes: u32, time: Duration, sync: &mut SyncState| {
            let start = Instant::now();
            for _ in (0..passes).take_while(|_| start.elapsed() < time) {
                // Some processors would otherwise start on this pass's reads before the last one's
                // are over.
                fence(Ordering::Acquire);
                tracker.refresh(Look::Thorough);
                if !self.pass_over_mirrors(sync, tracker, changes)? {
                    return Ok(true);
                }
            }
            Ok::<_, Error>(false)
        };
        if is_quiet_within(PASSES - 1, Duration::MAX, sync)? {
            return Ok(None);
        }
        let mut intruder = None;
        for pauses in 0..PAUSES {
            let mirrors = sync.mirrors.iter();
            let file_pages: Vec<_> = mirrors.flat_map(|mirror| &mirror.file_pages).collect();
            let exclusion = Exclusion::new(lock(&self.host.sharers).of(&file_pages));
            let time = FIRST_PAUSE * (1 << pauses);
            let mut look = || is_quiet_within(PAUSED_PASSES, time, sync);
            let (is_quiet, has_run) = match exclusion {
                Some(mut others) => others.paused(time, look),
                None => (look(), false),
            };
            if is_quiet? {
                return Ok(None);
            }
            intruder = Some(if has_run { Intruder::Thread } else { Intruder::Writer });
            if is_idle && !has_run {
                break;
            }
        }
        Ok(intruder)
    }

    /// One pass over all that the tracker says may have been written. Says whether it found any change.
    fn pass_over_mirrors(
        &self,
        sync: &mut SyncState,
        tracker: &mut Tracker,
        changes: &mut Changes<'_>,
    ) -> Result<bool, Error> {
        let SyncState { mirrors, shadow_upload, .. } = sync;
        let is_idle = changes.is_idle;
        // An upload that still reads a shadow would bring new bytes early, and their patch could
        // then undo a kernel's answer.
        let mut before_writing =
            || self.channel.settle(shadow_upload.take_if(|_| !is_idle).as_slice());
        let mut found = false;
        for mirror in mirrors.iter_mut() {
            let whole = mirror.block.extent;
            let Some((watched, written)) = tracker.take(whole.addr, self.gpu) else {
                found |= changes.add(mirror, whole, &mut before_writing)?;
                continue;
            };
            let end = watched.addr.offset(watched.len);
            let before = Extent { len: watched.addr.0 - whole.addr.0, ..whole };
            let after = Extent { addr: end, len: (whole.addr.0 + whole.len).saturating_sub(end.0) };
            for range in written.into_iter().chain([before, after]) {
                found |= changes.add(mirror, range, &mut before_writing)?;
            }
        }
        Ok(found)
    }
}
