//! Keeps the [`Workspace`] up to date on the GPU, and lends out its lists.

use evenbeat_core::device::{ChangeList, DeviceAddr, Extent, Region, ScanEntry};
use evenbeat_core::program::{GpuOp, Op, Request};

use super::state::{Coherence, SyncState};
use super::workspace::{ENTRY_BYTES, LEAST_ENTRIES, SPARE_BYTES, SPARE_LINES, Workspace};
use crate::arena::{ask_arena, take_from_arena};
use crate::channel::{STAGED_BYTES, Transfer};
use crate::error::Error;

impl Coherence {
    /// Makes sure of a workspace with room for another entry.
    pub(super) fn prepare_workspace(&self, sync: &mut SyncState) -> Result<(), Error> {
        let take_table =
            |room: usize| take_from_arena(&self.channel, self.gpu, room as u64 * ENTRY_BYTES);
        let Some(workspace) = &mut sync.workspace else {
            let table = take_table(LEAST_ENTRIES)?;
            let memory = take_from_arena(&self.channel, self.gpu, 2 * SPARE_BYTES + 8)
                .inspect_err(|_| self.channel.send(&Request::Free(table)))?;
            let workspace = sync.workspace.insert(Workspace {
                memory,
                table,
                room: LEAST_ENTRIES,
                entries: Vec::new(),
                old_tables: Vec::new(),
                probe_lists: Vec::new(),
                other_probes: Vec::new(),
            });
            let conflict = workspace.conflict();
            return self.clear(sync, conflict, 8);
        };
        if workspace.entries.len() < workspace.room {
            return Ok(());
        }
        let live = workspace.entries.iter().filter(|(block, _)| block.is_some()).count();
        let room = (2 * live).max(LEAST_ENTRIES);
        let table = take_table(room)?;
        workspace.old_tables.push(std::mem::replace(&mut workspace.table, table));
        workspace.room = room;
        for (block, entry) in std::mem::take(&mut workspace.entries) {
            let first_tile = workspace.tiles();
            workspace.entries.extend(block.map(|_| (block, ScanEntry { first_tile, ..entry })));
        }
        let entries: Vec<_> = workspace.entries.iter().map(|(_, entry)| entry.encode()).collect();
        let state = self.channel.state()?;
        let is_unread = workspace.probes().into_iter().all(|probe| state.order.is_settled(probe));
        drop(state);
        let unread = if is_unread { std::mem::take(&mut workspace.old_tables) } else { Vec::new() };
        unread.into_iter().try_for_each(|old| self.append(sync, Op::Free(old)).map(drop))?;
        self.upload(sync, table, entries.into_iter())
    }

    /// Has scans compare part of a block. Call it after
    /// [`prepare_workspace`](Self::prepare_workspace).
    pub(super) fn add_entry(
        &self,
        sync: &mut SyncState,
        block: DeviceAddr,
        extent: Extent,
        shadow: DeviceAddr,
    ) -> Result<(), Error> {
        let workspace = sync.workspace.as_mut().ok_or(Error::NoBuffer)?;
        let entry = ScanEntry { extent, shadow, first_tile: workspace.tiles() };
        let entry_addr = workspace.table.offset(workspace.entries.len() as u64 * ENTRY_BYTES);
        workspace.entries.push((Some(block), entry));
        self.upload(sync, entry_addr, [entry.encode()].into_iter())
    }

    /// Takes a block out of the table.
    pub(super) fn remove_entries(
        &self,
        sync: &mut SyncState,
        block: DeviceAddr,
    ) -> Result<(), Error> {
        let workspace = sync.workspace.as_mut().ok_or(Error::NoBuffer)?;
        let state = self.channel.state()?;
        workspace.other_probes.retain(|&probe| !state.order.is_settled(probe));
        drop(state);
        let mut lengths = Vec::new();
        for (index, (owner, _)) in (0..).zip(&mut workspace.entries) {
            if owner.take_if(|owner| *owner == block).is_some() {
                lengths.push(workspace.table.offset(index * ENTRY_BYTES + ScanEntry::LEN_AT));
            }
        }
        // Its tiles would still cost every scan some time, so the next entry gets a new table.
        let live = workspace.entries.iter().filter(|(owner, _)| owner.is_some());
        if 2 * live.map(|(_, entry)| entry.tiles()).sum::<u64>() < workspace.tiles() {
            workspace.room = 0;
        }
        lengths.into_iter().try_for_each(|len| self.clear(sync, len, 8))
    }

    /// Lends `work` a list in GPU memory for up to `capacity` patches. If the arena has no room,
    /// the list is smaller. `spare` says which of the two spare lists to use if no larger one is
    /// needed or can be had.
    pub(super) fn with_list<T>(
        &self,
        sync: &mut SyncState,
        mut capacity: u32,
        spare: u64,
        work: impl FnOnce(&mut SyncState, ChangeList) -> Result<T, Error>,
    ) -> Result<T, Error> {
        while capacity > SPARE_LINES {
            if let Some(addr) = ask_arena(&self.channel, self.gpu, ChangeList::bytes_for(capacity))?
            {
                let outcome = work(sync, ChangeList { addr, capacity });
                return self.append(sync, Op::Free(addr)).and(outcome);
            }
            capacity /= 2;
        }
        let memory = sync.workspace.as_ref().ok_or(Error::NoBuffer)?.memory;
        work(sync, ChangeList { addr: memory.offset(spare * SPARE_BYTES), capacity: SPARE_LINES })
    }

    pub(super) fn clear(
        &self,
        sync: &mut SyncState,
        addr: DeviceAddr,
        len: u64,
    ) -> Result<(), Error> {
        let fill = GpuOp::Fill { to: Region::linear(addr, len), pattern: [0; 4] };
        self.append(sync, Op::Gpu(fill)).map(drop)
    }

    pub(super) fn upload<const N: usize>(
        &self,
        sync: &mut SyncState,
        to: DeviceAddr,
        items: impl ExactSizeIterator<Item = [u8; N]>,
    ) -> Result<(), Error> {
        let len = items.len() * N;
        if len == 0 {
            return Ok(());
        }
        if self.channel.state()?.staged > STAGED_BYTES {
            self.channel.settle(sync.last.as_slice())?;
        }
        let mut block = self.channel.state()?.staging_cache.take(len);
        block.as_chunks_mut().0.iter_mut().zip(items).for_each(|(slot, item)| *slot = item);
        let mut admitted = self.admit(sync, false)?;
        let to = Region::linear(to, len as u64);
        sync.last = Some(admitted.upload(to, Transfer::staged(block, len), false));
        Ok(())
    }
}
