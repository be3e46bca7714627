//! Our kernels for memory that has a shadow, as native code.

use evenbeat_core::device::{
    ChangeList, DeviceAddr, Extent, Patch, Patches, Scan, ScanEntry, ScanSummary, differing_bytes,
};

use crate::{Fault, Memory};

const LINE: u64 = Patch::LINE as u64;

pub fn patch(memory: &mut Memory, patches: Patches, index: u64) -> Result<(), Fault> {
    let patch = Patch::decode(&memory.array(patches.from.0 + index * Patch::BYTES as u64)?);
    for at in (0..Patch::WORDS).filter(|&at| patch.masks[at] != 0) {
        let [to, shadow] = [patch.to, patch.shadow].map(|first| first.offset(8 * at as u64).0);
        let known = memory.array(shadow)?;
        if let Some(conflict) = patches.conflict {
            let old = memory.array(to)?;
            memory.write(to, &patch.word_over(at, old))?;
            if differing_bytes(old, known) & patch.masks[at] != 0 {
                memory.set_word(conflict.0, to)?;
            }
        }
        memory.write(shadow, &patch.word_over(at, known))?;
    }
    Ok(())
}

/// Compares one tile, and adds to the count of changed lines.
pub fn scan_tile(
    memory: &mut Memory,
    scan: &Scan,
    tile: u64,
    count: &mut u32,
) -> Result<(), Fault> {
    let entry = entry_of(memory, scan, tile)?;
    let first = entry.extent.addr.0 / LINE * LINE;
    let start =
        first.wrapping_add(tile.wrapping_sub(entry.first_tile).wrapping_mul(ScanEntry::TILE));
    let end = entry.extent.addr.offset(entry.extent.len).0;
    let len = end.saturating_sub(start).min(ScanEntry::TILE).next_multiple_of(LINE);
    if entry.extent.len == 0 || len == 0 {
        return Ok(());
    }
    if let Some(digests) = entry.digests() {
        let known = digests.offset(tile.wrapping_sub(entry.first_tile).wrapping_mul(8));
        return check_digest(memory, scan, Extent { addr: DeviceAddr(start), len }, known, count);
    }
    let shadow = entry.shadow.offset(start.wrapping_sub(entry.extent.addr.0));
    if memory.are_equal(start, shadow.0, len as usize)? {
        return Ok(());
    }
    for at in (0..len).step_by(Patch::LINE) {
        let to = DeviceAddr(start).offset(at);
        let shadow = shadow.offset(at);
        let new = memory.array(to.0)?;
        let mut patch = Patch::between(to, shadow, &memory.array(shadow.0)?, &new);
        patch.clip(entry.extent);
        if !patch.is_empty() && *count < scan.to.capacity {
            memory.write(scan.to.patch(*count).0, &patch.encode())?;
            if scan.updates_shadows {
                memory.write(shadow.0, &new)?;
            }
        }
        *count = count.saturating_add((!patch.is_empty()).into());
    }
    Ok(())
}

pub fn finish_scan(memory: &mut Memory, scan: &Scan, count: u32) -> Result<(), Fault> {
    let conflict = memory.word(scan.conflict.0)?;
    memory.write(scan.to.addr.0, &ScanSummary { count, is_snapshot: false, conflict }.encode())
}

/// No kernel runs during a turn, so the first pass succeeds.
pub fn snapshot(memory: &mut Memory, list: ChangeList) -> Result<(), Fault> {
    let summary = ScanSummary::decode(&memory.array(list.addr.0)?);
    if summary.count > list.capacity.min(ChangeList::SNAPSHOT_LINES) {
        return Ok(());
    }
    for at in (0..summary.count).map(|index| list.patch(index).0) {
        let mut patch = Patch::decode(&memory.array(at)?);
        for at in 0..Patch::WORDS {
            if patch.masks[at] != 0 {
                let word = memory.array(patch.to.offset(8 * at as u64).0)?;
                patch.masks[at] |= differing_bytes(word, patch.words[at]);
                patch.words[at] = word;
                memory.write(patch.shadow.offset(8 * at as u64).0, &word)?;
            }
        }
        memory.write(at, &patch.encode())?;
    }
    memory.write(list.addr.0, &ScanSummary { is_snapshot: true, ..summary }.encode())
}

fn check_digest(
    memory: &mut Memory,
    scan: &Scan,
    tile: Extent,
    known: DeviceAddr,
    count: &mut u32,
) -> Result<(), Fault> {
    let bytes = &mut [0; ScanEntry::TILE as usize][..tile.len as usize];
    memory.read(tile.addr.0, bytes)?;
    let digest = ScanEntry::digest(tile.addr, bytes);
    if digest == memory.word(known.0)? {
        return Ok(());
    }
    let is_listed = *count < scan.to.capacity;
    if is_listed {
        let mut patch = Patch { to: tile.addr, shadow: known, ..Patch::default() };
        patch.masks[0] = 0xff;
        patch.words[0] = digest.to_le_bytes();
        memory.write(scan.to.patch(*count).0, &patch.encode())?;
    }
    if scan.updates_shadows && (is_listed || scan.to.capacity == 0) {
        memory.set_word(known.0, digest)?;
    }
    *count = count.saturating_add(1);
    Ok(())
}

fn entry_of(memory: &Memory, scan: &Scan, tile: u64) -> Result<ScanEntry, Fault> {
    let entry = |index: u32| {
        let at = scan.table.offset(u64::from(index) * ScanEntry::BYTES as u64);
        memory.array(at.0).map(|bytes| ScanEntry::decode(&bytes))
    };
    let mut range = 0..scan.entries;
    while range.len() > 1 {
        let middle = range.start.midpoint(range.end);
        range =
            if entry(middle)?.first_tile <= tile { middle..range.end } else { range.start..middle };
    }
    entry(range.start)
}
