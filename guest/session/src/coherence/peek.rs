//! Scans that change nothing, and so may run in any stream and at any time.
//!
//! One at the end of a stream tells a wait whether a pull is needed, and brings small changes along.
//! cuDNN maps four bytes, so without this every wait of a program that uses it would take two round
//! trips. One before an event does the same for PyTorch's allocator, which asks about events while it
//! runs ahead of the GPU.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use evenbeat_core::device::{ChangeList, DeviceAddr, Patches, ScanSummary};
use evenbeat_core::order::EventId;
use evenbeat_core::program::{GpuOp, Op, Point, StreamId};

use super::pull::{Download, EARLY_LINES, early_lines};
use super::{Coherence, Shared};
use crate::link::Admitted;
use crate::memory::ask_arena;
use crate::{Error, lock};

/// Streams that can have a peek at once.
const LISTS: usize = 16;
/// An event has one only if the scan compares at most this much, since nobody may ever ask about it.
const EVENT_BYTES: u64 = 4 << 20;

/// GPU memory for the lists of one stream's peeks at a time.
pub(super) struct PeekList {
    pub(super) addr: DeviceAddr,
    pub(super) last_use: Option<Point>,
    /// A peek has a clone for as long as its patches may be needed on the GPU.
    holder: Arc<()>,
}

pub(crate) struct Peek {
    download: Download,
    /// The writers that come before it.
    follows: Vec<Point>,
    /// What it is good for, if those are all.
    version: Option<Version>,
    holder: Option<Arc<()>>,
}

/// Changes with any push, pull, writer, or change of what is shared.
type Version = (u64, Option<Point>);

/// Of the events that have had one, each just before its event.
#[derive(Default)]
pub(crate) struct EventPeeks(Mutex<HashMap<EventId, Watched>>);

#[derive(Default)]
struct Watched {
    peek: Option<Arc<Peek>>,
    was_asked_for: bool,
}

impl EventPeeks {
    /// False for an event whose peek went unused. cuDNN records many that only streams wait for,
    /// and each peek takes places in a batch.
    pub(crate) fn is_worth_one(&self, event: EventId) -> bool {
        lock(&self.0).get(&event).is_none_or(|watched| watched.was_asked_for)
    }

    /// For an event that has just been recorded at a point.
    pub(crate) fn set(&self, event: EventId, point: Option<Point>, peek: Option<Peek>) {
        let peek = peek.filter(|peek| peek.speaks_for(point));
        let mut all = lock(&self.0);
        if peek.is_some() || all.contains_key(&event) {
            all.entry(event).or_default().peek = peek.map(Arc::new);
        }
    }

    /// The peek of an event that the host has found to have happened at a point.
    pub(crate) fn ask_for(&self, event: EventId, point: Option<Point>) -> Option<Arc<Peek>> {
        let mut all = lock(&self.0);
        let watched = all.get_mut(&event)?;
        watched.was_asked_for = true;
        watched.peek.clone().filter(|peek| peek.speaks_for(point))
    }

    pub(crate) fn forget(&self, event: EventId) {
        lock(&self.0).remove(&event);
    }
}

impl PeekList {
    pub(super) fn is_held(&self) -> bool {
        Arc::strong_count(&self.holder) > 1
    }
}

impl Peek {
    pub(crate) fn point(&self) -> Point {
        self.download.point
    }

    /// Whether nothing but an event's own stamp lies between it and that event's point.
    fn speaks_for(&self, event: Option<Point>) -> bool {
        event == Some(Point { count: self.point().count + 1, ..self.point() })
    }
}

impl Coherence {
    /// Waits for some points, all on this GPU. Says whether the host has all that the GPU
    /// had by then, and so needs no pull.
    pub(crate) fn settle_with_changes(&self, points: &[Point]) -> Result<bool, Error> {
        let peek = self.shared()?.and_then(|mut shared| {
            let own = shared.streams;
            let mut theirs = points.iter().filter(|point| !own.contains(&Some(point.stream)));
            let end = theirs.next().filter(|_| theirs.next().is_none())?;
            let lines = early_lines(shared.fetched.expected[0]);
            self.peek(&mut shared, *end, lines)
        });
        self.host.waiting(|| self.link.settle(points))?;
        let Some(peek) = peek else { return Ok(false) };
        self.link.settle(&[peek.point()])?;
        self.take(&mut lock(&self.shared), &peek)
    }

    /// Puts one at the end of a busy stream, where an event is about to be.
    pub(crate) fn peek_for_event(&self, stream: StreamId) -> Option<Peek> {
        let is_small = |shared: &Shared| {
            shared.workspace.as_ref().is_some_and(|it| it.scanned_bytes() <= EVENT_BYTES)
        };
        self.shared()
            .ok()?
            .filter(|shared| shared.may_have_changes() && is_small(shared))
            .map(drop)?;
        // The waits that the stream owes come first, and waiting for room must hold no lock.
        let admitted = self.link.admit(stream).ok()?;
        let order = &admitted.state.order;
        let end = Some(order.end(stream)).filter(|&end| !order.looks_done(end))?;
        drop(admitted);
        self.peek(&mut *self.shared().ok()??, end, 0)
    }

    /// Whether the host already has all that the GPU had at a peek that has settled.
    pub(crate) fn agrees_with(&self, peek: &Peek) -> Result<bool, Error> {
        self.shared()?.map_or(Ok(false), |mut shared| self.take(&mut shared, peek))
    }

    /// Puts one among the pushes and pulls, after the writers that have ended.
    pub(super) fn peek_now(&self, shared: &mut Shared) -> Result<Option<Peek>, Error> {
        let Some(list) = self.free_list(shared, None) else { return Ok(None) };
        // A kernel that is launched next will not wait for it, and may leave it no room.
        let mut stream = self.admit(shared, true)?;
        Ok(shared.streams[1].and_then(|id| append_peek(shared, &mut stream, id, list, 0)))
    }

    /// Takes what a peek that has settled found, if that is all that the host lacked. Says whether it was.
    pub(super) fn take(&self, shared: &mut Shared, peek: &Peek) -> Result<bool, Error> {
        let Some(summary) = peek.download.summary() else { return Ok(false) };
        self.check_summary(shared, &summary)?;
        if !shared.fetched.patches.is_empty() {
            return Ok(false);
        }
        if summary.count > 0 {
            shared.fetched.expected[0] = summary.count;
            let (arrived, _) = peek.download.progress(&summary);
            if arrived < summary.count || peek.version.is_none() || peek.version != shared.version()
            {
                return Ok(false);
            }
            self.accept(shared, peek, &summary)?;
        }
        shared.forget_writers(&peek.follows);
        shared.pulls += u64::from(!shared.has_writers());
        Ok(true)
    }

    /// Shows the host a whole list, and brings the GPU's twins up to date from it.
    fn accept(&self, shared: &mut Shared, peek: &Peek, summary: &ScanSummary) -> Result<(), Error> {
        let list = peek.download.list;
        let patches = Patches { from: list.patch(0), count: summary.count as u16, conflict: None };
        let point = self.append(shared, Op::Gpu(GpuOp::Patch(patches)))?;
        let lists = shared.workspace.iter_mut().flat_map(|workspace| &mut workspace.peek_lists);
        let is_held = |it: &&mut PeekList| {
            peek.holder.as_ref().is_some_and(|held| Arc::ptr_eq(held, &it.holder))
        };
        lists.filter(is_held).for_each(|it| it.last_use = Some(point));
        self.keep(shared, peek.download.patches(summary))?;
        self.publish(shared)
    }

    /// Puts one after the unsettled end of a stream, with up to so many patches, if there is room.
    fn peek(&self, shared: &mut Shared, end: Point, lines: u32) -> Option<Peek> {
        shared.may_have_changes().then_some(())?;
        let list = self.free_list(shared, Some(end.stream))?;
        // Waiting for room here would hold the lock that a host function in the stream needs.
        append_peek(shared, &mut self.link.admit_at(end, 3)?, end.stream, list, lines)
    }

    /// A list whose last use is over, or comes before the next peek, which may be in a stream of the
    /// program's.
    fn free_list(&self, shared: &mut Shared, own: Option<StreamId>) -> Option<usize> {
        let last = shared.last;
        let lists = &mut shared.workspace.as_mut()?.peek_lists;
        let state = self.link.state().ok()?;
        let is_before = |it: Point| {
            Some(it.stream) == own
                || last.is_some_and(|last| it.stream == last.stream && it <= last)
        };
        let is_over = |it| is_before(it) || state.order.is_settled(it);
        let free = lists.iter().position(|it| !it.is_held() && it.last_use.is_none_or(is_over));
        drop(state);
        if free.is_none() && lists.len() < LISTS {
            let addr =
                ask_arena(&self.link, self.gpu, ChangeList::bytes_for(EARLY_LINES)).ok()??;
            lists.push(PeekList { addr, last_use: None, holder: Arc::default() });
            return Some(lists.len() - 1);
        }
        free
    }
}

/// Appends one to a stream, with the list of this number.
fn append_peek(
    shared: &mut Shared,
    stream: &mut Admitted<'_>,
    id: StreamId,
    list: usize,
    lines: u32,
) -> Option<Peek> {
    // It is at the stream's end, so it follows whatever that stream has waited for.
    let order = &stream.state.order;
    let is_before = |it| order.is_settled(it) || order.follows(id, it) == Ok(true);
    let follows: Vec<_> = shared.writers().filter(|&it| is_before(it)).collect();
    let version = shared.version().filter(|_| lines > 0 && follows.len() == shared.writers.len());
    if let Some(last) = shared.last.filter(|&last| !is_before(last)) {
        stream.append(Op::Wait(last));
    }
    let workspace = shared.workspace.as_mut()?;
    let to = ChangeList { addr: workspace.peek_lists[list].addr, capacity: lines };
    stream.append(workspace.scan(to, false));
    let download = Download::start(stream, to, lines);
    let list = &mut workspace.peek_lists[list];
    list.last_use = Some(download.point);
    Some(Peek { download, follows, holder: version.map(|_| list.holder.clone()), version })
}

impl Shared {
    /// `None` unless all writers have their places.
    fn version(&self) -> Option<Version> {
        (self.entering == 0).then_some((self.entered, self.last))
    }
}
