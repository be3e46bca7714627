//! Finds what the host has changed, and sends it.

use std::sync::atomic::{Ordering, fence};
use std::time::Duration;

use evenbeat_core::device::Extent;

use super::changes::Changes;
use super::state::{Coherence, SyncState};
use crate::error::Error;
use crate::host::{Exclusion, Tracker};
use crate::os::lock;

/// If this many passes in a row find changes, the program's threads are paused for the next.
const PASSES: u32 = 3;
/// The longest first pause. A pass that outlasts one is made again with twice the time.
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const PAUSES: u32 = 8;

impl Coherence {
    /// Sends the host's changes. They are on the GPU by `sync.last`.
    ///
    /// It makes passes until one finds nothing new, or no thread ran during it. What it has then is what memory held at one
    /// moment.
    pub(super) fn push(&self, sync: &mut SyncState) -> Result<(), Error> {
        let mut changes = self.no_changes(sync, !sync.has_writers());
        let mut tracker = lock(&self.host.tracker);
        let mut is_one_moment = false;
        for pass in 0..PASSES + PAUSES {
            let exclusion = pass.checked_sub(PASSES).map(|pauses| {
                let mirrors = sync.mirrors.iter();
                let file_pages: Vec<_> = mirrors.flat_map(|mirror| &mirror.file_pages).collect();
                (Exclusion::new(lock(&self.host.sharers).of(&file_pages)), pauses)
            });
            let mut look = || self.pass_over_mirrors(sync, &mut tracker, &mut changes);
            let (found, has_run) = match exclusion {
                None => (look(), true),
                Some((Some(mut others), pauses)) => {
                    others.paused(FIRST_PAUSE * (1 << pauses), look)
                }
                Some((None, _)) => (look(), false),
            };
            is_one_moment = !(found? && has_run);
            if is_one_moment {
                break;
            }
        }
        drop(tracker);
        if !is_one_moment && !changes.is_idle {
            return Err(self.fail_for_thread("the host's writes were read for a running kernel"));
        }
        sync.mirrors.spare_lines = std::mem::take(&mut changes.lines);
        self.share_referenced(sync, std::mem::take(&mut changes.search.found))?;
        self.send(sync, changes)
    }

    /// One pass over all that the host may have written. Says whether it found any change.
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
        // Some processors would otherwise start on this pass's reads before the last one's are over.
        fence(Ordering::Acquire);
        tracker.refresh();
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
