//! Guards: ranges of GPU memory that no kernel may write, though the GPU would let it.
//!
//! Each has [digests](ScanEntry::with_digests) for a shadow, and is scanned with the mirrors. So a write is found before any wait after it
//! returns, and fails the process as a fault would.

use std::collections::BTreeMap;
use std::sync::Arc;

use evenbeat_core::device::{ChangeList, DeviceAddr, Extent, Patch, Region, Scan, ScanEntry};
use evenbeat_core::failure::{Failure, Violation};
use evenbeat_core::program::{GpuOp, Op, Request};

use super::mirror::Mirrors;
use super::state::{Coherence, SyncState};
use super::workspace::ENTRY_BYTES;
use crate::access::Access;
use crate::arena::take_from_arena;
use crate::error::Error;
use crate::os::lock;

/// As a `float` it is not a number.
const BLANK: [u8; 4] = 0x7fd5_a6b3_u32.to_le_bytes();

/// By their shadows.
pub(super) type Guards = BTreeMap<DeviceAddr, Guard>;

pub(super) struct Guard {
    range: Extent,
    access: Access,
}

impl Coherence {
    /// Guards whole lines against all work from now on. Gives the shadow, which names the guard.
    ///
    /// A range that `is_blank` holds nobody's bytes, and is first given some that no kernel is likely
    /// to write.
    pub(crate) fn guard(
        self: &Arc<Self>,
        range: Extent,
        access: Access,
        is_blank: bool,
    ) -> Result<DeviceAddr, Error> {
        let mut sync = self.start_using()?;
        let table_at = 8 * range.len.div_ceil(ScanEntry::TILE);
        let shadow = take_from_arena(&self.channel, self.gpu, table_at + ENTRY_BYTES)?;
        self.prepare_workspace(&mut sync)
            .inspect_err(|_| self.channel.send(&Request::Free(shadow)))?;
        if is_blank {
            let to = Region::linear(range.addr, range.len);
            self.append(&mut sync, Op::Gpu(GpuOp::Fill { to, pattern: BLANK }))?;
        }
        // A scan of it alone takes the digests, before any probe can look at them.
        let entry = ScanEntry::with_digests(range, shadow, 0);
        let table = shadow.offset(table_at);
        self.upload(&mut sync, table, [entry.encode()].into_iter())?;
        self.with_list(&mut sync, 0, 0, |sync, list| {
            let workspace = sync.workspace.as_ref().ok_or(Error::NoBuffer)?;
            let all = workspace.scan(ChangeList { capacity: 0, ..list }, true);
            let scan = Scan { table, entries: 1, tiles: entry.tiles() as u32, ..all };
            self.append(sync, Op::Gpu(GpuOp::Scan(scan)))
        })?;
        self.add_entry(&mut sync, shadow, range, entry.shadow)?;
        sync.guards.insert(shadow, Guard { range, access });
        self.start_exchange(&mut sync);
        Ok(shadow)
    }

    /// Looks at some guards for the last time, and ends them. A probe that has started may still read
    /// their ranges. It does not wait for those, since one may lie behind a kernel that polls.
    pub(crate) fn unguard(&self, shadows: &[DeviceAddr]) -> Result<(), Error> {
        self.check_guards()?;
        let Some(mut sync) = self.lock_if_used()? else { return Ok(()) };
        for &shadow in shadows {
            sync.guards.remove(&shadow);
            self.remove_entries(&mut sync, shadow)?;
        }
        let state = self.channel.state()?;
        let is_scanning = sync.has_scans();
        let unused = sync.workspace.take_if(|workspace| {
            !is_scanning && workspace.probes().into_iter().all(|it| state.order.is_settled(it))
        });
        drop(state);
        let mut allocations = shadows.to_vec();
        if let Some(mut workspace) = unused {
            allocations.extend(workspace.take_spare().into_iter().chain(workspace.allocations()));
        }
        for allocation in allocations {
            self.append(&mut sync, Op::Free(allocation))?;
        }
        let last = sync.last;
        drop(sync);
        self.channel.settle(last.as_slice())
    }

    /// Fails if work that has ended wrote to a guarded range.
    pub(crate) fn check_guards(&self) -> Result<(), Error> {
        let has_any = self.lock_if_used()?.is_some_and(|sync| !sync.guards.is_empty());
        if has_any { self.pull() } else { Ok(()) }
    }

    /// Fails the process if a kernel has changed host memory that was registered as read-only.
    pub(super) fn check_writable(&self, mirrors: &Mirrors, patches: &[Patch]) -> Result<(), Error> {
        let blocks = lock(&self.host.blocks);
        if blocks.read_only.is_empty() {
            return Ok(());
        }
        let mut written = patches.iter().filter_map(|patch| Some(mirrors.of(patch)?.addr()));
        let found = written.find(|block| blocks.read_only.contains(block));
        drop(blocks);
        found.map_or(Ok(()), |block| {
            let why = format!("the GPU wrote to the memory at {block:?}, registered as read-only");
            Err(self.channel.fail(Failure::Access(why)))
        })
    }

    /// Fails the process for a change that a scan has found in no mirror.
    pub(super) fn fail_for_change(&self, guards: &Guards, patch: &Patch) -> Error {
        let before = guards.range(..=patch.shadow).next_back().map(|(_, guard)| guard);
        let found = before.filter(|it| it.range.contains(Extent { addr: patch.to, len: 1 }));
        self.channel.fail(match found {
            Some(Guard { access, .. }) => Failure::Access(format!(
                "the GPU wrote within {} KiB after {:?}, to memory {access}",
                ScanEntry::TILE >> 10,
                patch.to
            )),
            None => Violation::UnexpectedChange.into(),
        })
    }
}

impl SyncState {
    /// Whether a scan has anything to compare.
    pub(super) fn has_scans(&self) -> bool {
        !self.mirrors.is_empty() || !self.guards.is_empty()
    }
}
