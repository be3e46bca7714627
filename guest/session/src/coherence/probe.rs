//! Probes: scans that change nothing, and so may run in any stream and at any time.
//!
//! A probe at the end of a stream tells a wait whether a pull is needed, and brings small changes
//! along. That matters because cuDNN maps four bytes: without probes, every wait of a program that
//! uses it would take two round trips. A probe before an event does the same for PyTorch's
//! allocator, which asks about events while it runs ahead of the GPU.

use std::sync::Arc;

use evenbeat_core::device::{ChangeList, Isolation, Patches, ScanSummary};
use evenbeat_core::program::{GpuOp, Op, Point, StreamId};

use super::download::{EARLY_LINES, ListDownload, early_lines};
use super::event_probes::{Probe, Version};
use super::state::{Coherence, SyncState};
use super::workspace::ProbeList;
use crate::arena::ask_arena;
use crate::channel::Admitted;
use crate::error::Error;
use crate::os::lock;

/// Streams that can have a probe at once.
const LISTS: usize = 16;
/// An event gets a probe only if the scan compares at most this much, since nobody may ever ask
/// about it.
const EVENT_BYTES: u64 = 4 << 20;

impl Coherence {
    /// Waits for some points, all on this GPU. Says whether the host has all that the GPU
    /// had by then, and so needs no pull.
    pub(crate) fn settle_with_changes(&self, points: &[Point]) -> Result<bool, Error> {
        let probe = self.lock_if_used()?.and_then(|mut sync| {
            let own = sync.own_streams();
            let mut theirs = points.iter().filter(|point| !own.contains(&Some(point.stream)));
            let end = theirs.next().filter(|_| theirs.next().is_none())?;
            let lines = early_lines(sync.fetched.expected[0]);
            self.probe(&mut sync, *end, lines)
        });
        self.host.waiting(|| self.channel.settle(points))?;
        let Some(probe) = probe else { return Ok(false) };
        self.channel.settle(&[probe.point()])?;
        self.take_probe(&mut lock(&self.sync), &probe)
    }

    /// Puts a probe at the end of a busy stream, where an event is about to be recorded.
    pub(crate) fn probe_for_event(&self, stream: StreamId) -> Option<Probe> {
        let is_small = |sync: &SyncState| {
            sync.workspace.as_ref().is_some_and(|it| it.scanned_bytes() <= EVENT_BYTES)
        };
        self.lock_if_used()
            .ok()?
            .filter(|sync| sync.may_have_changes() && is_small(sync))
            .map(drop)?;
        // The waits that the stream owes come first, and waiting for room must hold no lock.
        let admitted = self.channel.admit(stream).ok()?;
        let order = &admitted.state.order;
        let end = Some(order.end(stream)).filter(|&end| !order.looks_done(end))?;
        drop(admitted);
        self.probe(&mut *self.lock_if_used().ok()??, end, 0)
    }

    /// Whether the host already has all that the GPU had at a probe that has settled.
    pub(crate) fn agrees_with(&self, probe: &Probe) -> Result<bool, Error> {
        self.lock_if_used()?.map_or(Ok(false), |mut sync| self.take_probe(&mut sync, probe))
    }

    /// Puts a probe among the pushes and pulls, after the writers that have ended.
    pub(super) fn probe_now(&self, sync: &mut SyncState) -> Result<Option<Probe>, Error> {
        let Some(list) = self.free_list(sync, None) else { return Ok(None) };
        // A kernel that is launched next will not wait for it, and may leave it no room.
        let mut stream = self.admit(sync, true)?;
        Ok(sync.streams[1].and_then(|id| append_probe(sync, &mut stream, id, list, 0)))
    }

    /// Applies what a settled probe found, if that is all that the host lacked. Says whether it
    /// was.
    pub(super) fn take_probe(&self, sync: &mut SyncState, probe: &Probe) -> Result<bool, Error> {
        let Some(summary) = probe.download.summary() else { return Ok(false) };
        self.check_summary(sync, &summary)?;
        if !sync.fetched.patches.is_empty() {
            return Ok(false);
        }
        if summary.count > 0 {
            sync.fetched.expected[0] = summary.count;
            let (arrived, _) = probe.download.progress(&summary);
            if arrived < summary.count || probe.version.is_none() || probe.version != sync.version()
            {
                return Ok(false);
            }
            self.accept_probe(sync, probe, &summary)?;
        }
        sync.forget_writers(&probe.follows);
        sync.pulls += u64::from(!sync.has_writers());
        Ok(true)
    }

    /// Shows the host a whole list, and brings the GPU's shadows up to date from it.
    fn accept_probe(
        &self,
        sync: &mut SyncState,
        probe: &Probe,
        summary: &ScanSummary,
    ) -> Result<(), Error> {
        let list = probe.download.list;
        let patches = Patches {
            from: list.patch(0),
            count: summary.count,
            conflict: None,
            isolation: Isolation::None,
        };
        let point = self.append(sync, Op::Gpu(GpuOp::Patch(patches)))?;
        let lists = sync.workspace.iter_mut().flat_map(|workspace| &mut workspace.probe_lists);
        let is_held = |it: &&mut ProbeList| {
            probe.holder.as_ref().is_some_and(|held| Arc::ptr_eq(held, &it.holder))
        };
        lists.filter(is_held).for_each(|it| it.last_use = Some(point));
        self.keep(sync, probe.download.patches(summary))?;
        self.publish(sync)
    }

    /// Puts a probe after the unsettled end of a stream, if the stream has room. It lists up to
    /// `lines` patches.
    fn probe(&self, sync: &mut SyncState, end: Point, lines: u32) -> Option<Probe> {
        sync.may_have_changes().then_some(())?;
        let list = self.free_list(sync, Some(end.stream))?;
        // Waiting for room here would hold the lock that a host function in the stream needs.
        append_probe(sync, &mut self.channel.admit_at(end, 3)?, end.stream, list, lines)
    }

    /// The number of a list that the next probe can use: its last use is over, or comes before that
    /// probe. `own` is the probe's stream, if that is one of the program's.
    fn free_list(&self, sync: &mut SyncState, own: Option<StreamId>) -> Option<usize> {
        let last = sync.last;
        let lists = &mut sync.workspace.as_mut()?.probe_lists;
        let state = self.channel.state().ok()?;
        let is_before = |it: Point| {
            Some(it.stream) == own
                || last.is_some_and(|last| it.stream == last.stream && it <= last)
        };
        let is_over = |it| is_before(it) || state.order.is_settled(it);
        let free = lists.iter().position(|it| !it.is_held() && it.last_use.is_none_or(is_over));
        drop(state);
        if free.is_none() && lists.len() < LISTS {
            let addr =
                ask_arena(&self.channel, self.gpu, ChangeList::bytes_for(EARLY_LINES)).ok()??;
            lists.push(ProbeList { addr, last_use: None, holder: Arc::default() });
            return Some(lists.len() - 1);
        }
        free
    }
}

/// Appends a probe to a stream, with the list of this number.
fn append_probe(
    sync: &mut SyncState,
    stream: &mut Admitted<'_>,
    id: StreamId,
    list: usize,
    lines: u32,
) -> Option<Probe> {
    // It is at the stream's end, so it follows whatever that stream has waited for.
    let order = &stream.state.order;
    let is_before = |it| order.is_settled(it) || order.follows(id, it) == Ok(true);
    let follows: Vec<_> = sync.writers().filter(|&it| is_before(it)).collect();
    let version = sync.version().filter(|_| lines > 0 && follows.len() == sync.writers.len());
    if let Some(last) = sync.last.filter(|&last| !is_before(last)) {
        stream.append(Op::Wait(last));
    }
    let workspace = sync.workspace.as_mut()?;
    let to = ChangeList { addr: workspace.probe_lists[list].addr, capacity: lines };
    stream.append(Op::Gpu(GpuOp::Scan(workspace.scan(to, false))));
    let download = ListDownload::start(stream, to, lines);
    let list = &mut workspace.probe_lists[list];
    list.last_use = Some(download.point);
    Some(Probe { download, follows, holder: version.map(|_| list.holder.clone()), version })
}

impl SyncState {
    /// `None` while any writer is not yet in its stream.
    fn version(&self) -> Option<Version> {
        (self.enqueuing == 0).then_some((self.enqueued, self.last))
    }
}
