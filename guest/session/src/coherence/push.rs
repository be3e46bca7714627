//! Sends what the host has changed.
//!
//! Changes go as patches, which write the changed bytes and no others. Where no kernel can be using
//! the memory, long runs of them go as plain uploads, and a few words as fills, which await no upload.

use std::collections::BTreeSet;
use std::ops::Range;

use evenbeat_core::device::{DeviceAddr, Extent, Patch, Patches, Region};
use evenbeat_core::program::{GpuOp, Op};

use super::mirror::{LINE, Mirror};
use super::patches::{as_fills, flags_last, masks_in, tidy};
use super::{Coherence, Disorder, Shared};
use crate::address_space::address;
use crate::host::Tracker;
use crate::host::exclusion::Exclusion;
use crate::host::sighting::Search;
use crate::transfer::{Role, Transfer};
use crate::{Error, fork, lock};

/// The host's memory is compared in pieces of this size.
const PIECE: u64 = 64 << 10;
/// A piece goes whole if at least half of it has changed, and at least this many lines.
const LEAST_PLAIN_LINES: usize = 32;
/// More fills than this would take longer than an upload and its patch.
const MOST_FILLS: usize = 8;
/// If this many looks in a row find changes, the program's threads are paused for as many more.
const LOOKS: usize = 3;

/// What some looks at the host's memory have found. The host's twins have it already.
struct Changes<'a> {
    /// Whether no kernel can be using the memory.
    is_idle: bool,
    patches: Vec<Patch>,
    /// Each with its block, and its offsets there.
    runs: Vec<(DeviceAddr, Range<u64>)>,
    search: Search<'a>,
    lines: Vec<u8>,
}

impl Coherence {
    /// Afterwards the changes are on the GPU by the last point of the stream.
    ///
    /// It looks until a look finds nothing new. What it has is then what memory held at one moment.
    pub(super) fn push(&self, shared: &mut Shared) -> Result<(), Error> {
        let mut changes = self.no_changes(shared, !shared.has_writers());
        let mut tracker = lock(&self.host.tracker);
        let mut paused = None;
        for look in 0..2 * LOOKS {
            if look == LOOKS {
                paused = Exclusion::new();
                paused.iter_mut().for_each(Exclusion::pause);
            }
            if !self.look(shared, &mut tracker, &mut changes)? {
                break;
            }
        }
        drop((paused, tracker));
        shared.mirrors.spare_lines = std::mem::take(&mut changes.lines);
        self.add_sighted(shared, std::mem::take(&mut changes.search.found))?;
        self.send(shared, changes)
    }

    /// Sends all of a new mirror, and gives the blocks that it may point to.
    pub(super) fn push_whole(
        &self,
        shared: &mut Shared,
        block: DeviceAddr,
    ) -> Result<BTreeSet<DeviceAddr>, Error> {
        let mut changes = self.no_changes(shared, true);
        let mirror = shared.mirrors.get_mut(block).ok_or(Error::NoBuffer)?;
        let reading = lock(&self.host.tracker);
        changes.add(mirror, mirror.block.extent, &mut || Ok(()))?;
        drop(reading);
        let sighted = std::mem::take(&mut changes.search.found);
        self.send(shared, changes).map(|()| sighted)
    }

    fn no_changes(&self, shared: &mut Shared, is_idle: bool) -> Changes<'_> {
        let search = Search::new(&self.host.blocks, self.gpu);
        let lines = std::mem::take(&mut shared.mirrors.spare_lines);
        Changes { is_idle, patches: Vec::new(), runs: Vec::new(), search, lines }
    }

    /// Says whether it found anything.
    fn look(
        &self,
        shared: &mut Shared,
        tracker: &mut Tracker,
        changes: &mut Changes<'_>,
    ) -> Result<bool, Error> {
        let Shared { mirrors, lent, .. } = shared;
        let is_idle = changes.is_idle;
        // An upload that still reads a twin would bring new bytes early, and their patch could then
        // undo a kernel's answer.
        let mut before_writing = || self.link.settle(lent.take_if(|_| !is_idle).as_slice());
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

    /// The runs go last, since they read the twins as the last look left them.
    fn send(&self, shared: &mut Shared, mut changes: Changes<'_>) -> Result<(), Error> {
        let runs = std::mem::take(&mut changes.runs);
        self.send_patches(shared, changes)?;
        runs.into_iter().try_for_each(|(block, offsets)| self.send_run(shared, block, offsets))
    }

    fn send_patches(&self, shared: &mut Shared, mut changes: Changes<'_>) -> Result<(), Error> {
        if changes.patches.is_empty() {
            return Ok(());
        }
        tidy(&mut changes.patches);
        for patch in &changes.patches {
            let fetched = masks_in(&shared.fetched.patches, patch);
            let clash = (0..Patch::WORDS).find(|&at| fetched[at] & patch.masks[at] != 0);
            if let Some((at, mirror)) = clash.zip(shared.mirrors.of(patch)) {
                return Err(
                    self.fail_for_conflict(mirror.host(mirror.offset_of(patch) + 8 * at as u64))
                );
            }
        }
        let fills: Vec<_> =
            changes.patches.iter().flat_map(as_fills).take(MOST_FILLS + 1).collect();
        // The client could not search fills for a parent's addresses.
        if changes.is_idle && fills.len() <= MOST_FILLS && !fork::is_child() {
            return fills.into_iter().try_for_each(|op| self.append(shared, Op::Gpu(op)).map(drop));
        }
        let patches = flags_last(&changes.patches);
        let conflict = shared.workspace.as_ref().map(|workspace| workspace.conflict());
        self.with_list(shared, patches.len().min(Patch::AT_ONCE) as u32, 0, |shared, list| {
            if !changes.is_idle && patches.len() > list.capacity as usize {
                self.warn(Disorder::LargeChange);
            }
            // The last launch is the full one.
            patches.rchunks(list.capacity as usize).rev().try_for_each(|batch| {
                self.upload(shared, list.addr, batch.iter().map(|patch| patch.encode()))?;
                let patches = Patches { from: list.addr, count: batch.len() as u16, conflict };
                self.append(shared, Op::Gpu(GpuOp::Patch(patches))).map(drop)
            })
        })
    }

    fn send_run(
        &self,
        shared: &mut Shared,
        block: DeviceAddr,
        run: Range<u64>,
    ) -> Result<(), Error> {
        let mirror = shared.mirrors.at(block).ok_or(Error::NoBuffer)?;
        let [source, copy, twin] = [
            address(mirror.twin()[run.start as usize..].as_ptr()),
            mirror.gpu(run.start),
            mirror.gpu_twin.offset(run.start),
        ]
        .map(|addr| Region::linear(addr, run.end - run.start));
        // SAFETY: the twin lives until `unshare` has seen this settle. A later push may change it
        // first, but then sends those bytes again before any kernel runs.
        let source = unsafe { Transfer::new(source, Role::Source) };
        shared.lent = Some(self.admit(shared, false)?.upload(copy, source, false));
        shared.last = shared.lent;
        self.append(shared, Op::Gpu(GpuOp::Copy { from: copy, to: twin })).map(drop)
    }
}

impl Changes<'_> {
    /// Takes the changes in a range of host addresses, and says whether there were any.
    fn add(
        &mut self,
        mirror: &mut Mirror,
        range: Extent,
        before_writing: &mut impl FnMut() -> Result<(), Error>,
    ) -> Result<bool, Error> {
        let mut left = mirror.offsets(range);
        let mut found = false;
        while !left.is_empty() {
            let piece = left.start..left.end.min(left.start / PIECE * PIECE + PIECE);
            left.start = piece.end;
            if mirror.read_changed(piece.clone(), &mut self.lines) {
                before_writing()?;
                self.add_piece(mirror, piece);
                found = true;
            }
        }
        Ok(found)
    }

    /// For a piece whose lines have just been read.
    fn add_piece(&mut self, mirror: &mut Mirror, piece: Range<u64>) {
        let first = piece.start / LINE * LINE;
        let new = self.lines.as_chunks::<{ Patch::LINE }>().0;
        let old = mirror.twin()[first as usize..].as_chunks().0;
        let pairs = (first..).step_by(Patch::LINE).zip(old.iter().zip(new));
        let changed = pairs.filter(|(_, (old, new))| old != new);
        self.search.add(self.lines.as_chunks().0);
        if self.is_idle && changed.clone().count() >= LEAST_PLAIN_LINES.max(new.len() / 2) {
            match self.runs.last_mut() {
                Some((block, run)) if *block == mirror.addr() && run.end == piece.start => {
                    run.end = piece.end
                }
                _ => self.runs.push((mirror.addr(), piece)),
            }
        } else {
            self.patches.extend(changed.map(|(offset, (old, new))| {
                Patch::between(mirror.gpu(offset), mirror.gpu_twin.offset(offset), old, new)
            }));
        }
        mirror.twin_mut()[first as usize..][..self.lines.len()].copy_from_slice(&self.lines);
    }
}
