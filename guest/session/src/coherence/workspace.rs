//! The GPU memory that pushes and pulls work in, and the table of what a scan compares.

use evenbeat_core::device::{ChangeList, DeviceAddr, Extent, Patch, Region, Scan, ScanEntry};
use evenbeat_core::program::{GpuOp, Op, Point, Request};

use super::peek::PeekList;
use super::{Coherence, Shared};
use crate::Error;
use crate::copy::STAGED_BYTES;
use crate::memory::{ask_arena, take_from_arena};
use crate::transfer::Transfer;

/// Two lists of this many patches are always there, so that a full arena stops nothing.
const SPARE_LINES: u32 = ChangeList::SNAPSHOT_LINES;
const SPARE_BYTES: u64 = ChangeList::bytes_for(SPARE_LINES);
const LEAST_ENTRIES: usize = 32;
const ENTRY_BYTES: u64 = ScanEntry::BYTES as u64;

pub(super) struct Workspace {
    /// The two spare lists, and then the word for conflicts.
    memory: DeviceAddr,
    /// Peeks that are still in the program's streams read it, so an entry is only added or emptied.
    table: DeviceAddr,
    room: usize,
    /// Each with its block, until that is unshared.
    entries: Vec<(Option<DeviceAddr>, ScanEntry)>,
    /// Earlier tables, which such peeks may still read.
    old_tables: Vec<DeviceAddr>,
    pub(super) peek_lists: Vec<PeekList>,
    /// The last uses of lists that have been given up, until they settle.
    other_peeks: Vec<Point>,
}

impl Workspace {
    pub(super) fn conflict(&self) -> DeviceAddr {
        self.memory.offset(2 * SPARE_BYTES)
    }

    /// Of all that is shared now.
    pub(super) fn scan(&self, to: ChangeList, updates_twins: bool) -> Op {
        let entries = self.entries.len() as u32;
        let tiles = self.tiles() as u32;
        let conflict = self.conflict();
        Op::Gpu(GpuOp::Scan(Scan {
            table: self.table,
            entries,
            tiles,
            conflict,
            to,
            updates_twins,
        }))
    }

    /// About the bytes that a scan compares.
    pub(super) fn scanned_bytes(&self) -> u64 {
        self.tiles() * ScanEntry::TILE
    }

    /// The most lines that a scan can find.
    pub(super) fn lines(&self) -> u32 {
        (self.scanned_bytes() / Patch::LINE as u64).try_into().unwrap_or(u32::MAX)
    }

    /// The points by which every peek so far is over.
    pub(super) fn peeks(&self) -> Vec<Point> {
        self.peek_lists
            .iter()
            .filter_map(|list| list.last_use)
            .chain(self.other_peeks.iter().copied())
            .collect()
    }

    /// Gives up the GPU memory that nothing needs once the [`peeks`](Self::peeks) are over.
    pub(super) fn take_spare(&mut self) -> Vec<DeviceAddr> {
        let mut spare = std::mem::take(&mut self.old_tables);
        for list in self.peek_lists.extract_if(.., |list| !list.is_held()) {
            self.other_peeks.extend(list.last_use);
            spare.push(list.addr);
        }
        spare
    }

    /// The rest of its GPU memory.
    pub(super) fn allocations(&self) -> impl Iterator<Item = DeviceAddr> {
        self.peek_lists.iter().map(|list| list.addr).chain([self.memory, self.table])
    }

    fn tiles(&self) -> u64 {
        self.entries.last().map_or(0, |(_, last)| last.first_tile + last.tiles())
    }
}

impl Coherence {
    /// Makes sure of a workspace with room for another entry.
    pub(super) fn prepare_workspace(&self, shared: &mut Shared) -> Result<(), Error> {
        let take_table =
            |room: usize| take_from_arena(&self.link, self.gpu, room as u64 * ENTRY_BYTES);
        let Some(workspace) = &mut shared.workspace else {
            let table = take_table(LEAST_ENTRIES)?;
            let memory = take_from_arena(&self.link, self.gpu, 2 * SPARE_BYTES + 8)
                .inspect_err(|_| self.link.send(&Request::Free(table)))?;
            let workspace = shared.workspace.insert(Workspace {
                memory,
                table,
                room: LEAST_ENTRIES,
                entries: Vec::new(),
                old_tables: Vec::new(),
                peek_lists: Vec::new(),
                other_peeks: Vec::new(),
            });
            let conflict = workspace.conflict();
            return self.clear(shared, conflict, 8);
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
        let state = self.link.state()?;
        let is_unread = workspace.peeks().into_iter().all(|peek| state.order.is_settled(peek));
        drop(state);
        let unread = if is_unread { std::mem::take(&mut workspace.old_tables) } else { Vec::new() };
        unread.into_iter().try_for_each(|old| self.append(shared, Op::Free(old)).map(drop))?;
        self.upload(shared, table, entries.into_iter())
    }

    /// Has scans compare part of a block. Call it after [`prepare_workspace`](Self::prepare_workspace).
    pub(super) fn add_entry(
        &self,
        shared: &mut Shared,
        block: DeviceAddr,
        extent: Extent,
        twin: DeviceAddr,
    ) -> Result<(), Error> {
        let workspace = shared.workspace.as_mut().ok_or(Error::NoBuffer)?;
        let entry = ScanEntry { extent, twin, first_tile: workspace.tiles() };
        let place = workspace.table.offset(workspace.entries.len() as u64 * ENTRY_BYTES);
        workspace.entries.push((Some(block), entry));
        self.upload(shared, place, [entry.encode()].into_iter())
    }

    /// Takes a block out of the table.
    pub(super) fn remove_entries(
        &self,
        shared: &mut Shared,
        block: DeviceAddr,
    ) -> Result<(), Error> {
        let workspace = shared.workspace.as_mut().ok_or(Error::NoBuffer)?;
        let state = self.link.state()?;
        workspace.other_peeks.retain(|&peek| !state.order.is_settled(peek));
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
        lengths.into_iter().try_for_each(|len| self.clear(shared, len, 8))
    }

    /// Lends `work` a list for up to so many patches, which it uses in pushes and
    /// pulls. `spare` says which of the two spare lists stands in if that is enough, or is all there is.
    pub(super) fn with_list<T>(
        &self,
        shared: &mut Shared,
        mut capacity: u32,
        spare: u64,
        work: impl FnOnce(&mut Shared, ChangeList) -> Result<T, Error>,
    ) -> Result<T, Error> {
        while capacity > SPARE_LINES {
            if let Some(addr) = ask_arena(&self.link, self.gpu, ChangeList::bytes_for(capacity))? {
                let outcome = work(shared, ChangeList { addr, capacity });
                return self.append(shared, Op::Free(addr)).and(outcome);
            }
            capacity /= 2;
        }
        let memory = shared.workspace.as_ref().ok_or(Error::NoBuffer)?.memory;
        work(shared, ChangeList { addr: memory.offset(spare * SPARE_BYTES), capacity: SPARE_LINES })
    }

    pub(super) fn clear(
        &self,
        shared: &mut Shared,
        addr: DeviceAddr,
        len: u64,
    ) -> Result<(), Error> {
        let fill = GpuOp::Fill { to: Region::linear(addr, len), pattern: [0; 4] };
        self.append(shared, Op::Gpu(fill)).map(drop)
    }

    pub(super) fn upload<const N: usize>(
        &self,
        shared: &mut Shared,
        to: DeviceAddr,
        items: impl ExactSizeIterator<Item = [u8; N]>,
    ) -> Result<(), Error> {
        let len = items.len() * N;
        if len == 0 {
            return Ok(());
        }
        if self.link.state()?.staged > STAGED_BYTES {
            self.link.settle(shared.last.as_slice())?;
        }
        let mut block = self.link.state()?.spares.take(len);
        block.as_chunks_mut().0.iter_mut().zip(items).for_each(|(place, item)| *place = item);
        let mut admitted = self.admit(shared, false)?;
        let to = Region::linear(to, len as u64);
        shared.last = Some(admitted.upload(to, Transfer::of(block, len), false));
        Ok(())
    }
}
