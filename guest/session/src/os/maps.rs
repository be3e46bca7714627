//! A process's mappings, as proc_pid_maps(5) lists them.

use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use evenbeat_core::device::{DeviceAddr, Extent};

use super::address_space::page_bytes;

/// A part of a file, or of other memory that processes can share.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct FilePages {
    device: String,
    inode: u64,
    offsets: Range<u64>,
}

struct Mapping {
    addresses: Range<u64>,
    is_private_and_writable: bool,
    is_shared: bool,
    file: Option<FilePages>,
}

impl FilePages {
    pub(crate) fn len(&self) -> u64 {
        self.offsets.end - self.offsets.start
    }

    /// The bytes that both have.
    pub(crate) fn common(&self, other: &Self) -> u64 {
        let is_same_file = (self.inode, &self.device) == (other.inode, &other.device);
        let end = self.offsets.end.min(other.offsets.end);
        u64::from(is_same_file) * end.saturating_sub(self.offsets.start.max(other.offsets.start))
    }

    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        self.common(other) > 0
    }
}

/// The whole pages within a range, if there are any and all are writable and this process's alone.
pub(crate) fn private_pages_within(extent: Extent) -> Option<Extent> {
    let start = extent.addr.0.next_multiple_of(page_bytes());
    let end = (extent.addr.0 + extent.len) / page_bytes() * page_bytes();
    let len = end.checked_sub(start).filter(|&len| len > 0)?;
    let is_fit =
        |it: &Mapping| it.is_private_and_writable || !overlap(&it.addresses, &(start..end));
    list("self")?.iter().all(is_fit).then_some(Extent { addr: DeviceAddr(start), len })
}

/// What lies behind a range of this process, as far as others could map it too.
pub(crate) fn shared_within(extent: Extent) -> Vec<FilePages> {
    let wanted = extent.addr.0..extent.addr.0 + extent.len;
    let part = |Mapping { addresses, is_shared, file, .. }| {
        let shared = file.filter(|_| is_shared && overlap(&addresses, &wanted))?;
        let offset = |addr: u64| {
            addr.clamp(addresses.start, addresses.end) - addresses.start + shared.offsets.start
        };
        Some(FilePages { offsets: offset(wanted.start)..offset(wanted.end), ..shared })
    };
    list("self").into_iter().flatten().filter_map(part).collect()
}

/// All that a process maps of files, if we may know. A private mapping sees others' writes too.
pub(crate) fn files_of(process: libc::pid_t) -> Vec<FilePages> {
    list(process).into_iter().flatten().filter_map(|mapping| mapping.file).collect()
}

/// Whether any shared page of some ranges has been touched through another mapping, of any process.
pub(crate) fn are_mapped_again(ranges: &[Extent]) -> bool {
    // From proc_pid_pagemap(5).
    const PRESENT: u64 = 1 << 63;
    const SHARED: u64 = 1 << 61;
    const EXCLUSIVE: u64 = 1 << 56;
    let Ok(file) = File::open("/proc/thread-self/pagemap") else { return false };
    let is_again = |it| u64::from_ne_bytes(it) & (PRESENT | SHARED | EXCLUSIVE) == PRESENT | SHARED;
    ranges.iter().any(|pages| {
        let mut entries = vec![[0; 8]; (pages.len / page_bytes()) as usize];
        let read = file.read_exact_at(entries.as_flattened_mut(), pages.addr.0 / page_bytes() * 8);
        read.is_ok() && entries.into_iter().any(is_again)
    })
}

fn list(process: impl std::fmt::Display) -> Option<Vec<Mapping>> {
    let text = fs::read(format!("/proc/{process}/maps")).ok()?;
    String::from_utf8_lossy(&text).lines().map(parse).collect()
}

fn parse(line: &str) -> Option<Mapping> {
    let hex = |digits| u64::from_str_radix(digits, 16).ok();
    let mut fields = line.split(' ');
    let [addresses, access, offset, device, inode] = [(); 5].map(|()| fields.next());
    let (start, end) = addresses?.split_once('-')?;
    let (addresses, offset, inode) = (hex(start)?..hex(end)?, hex(offset?)?, inode?.parse().ok()?);
    let offsets = offset..offset.saturating_add(addresses.end - addresses.start);
    let is_shared = access?.ends_with('s');
    let device = device.filter(|_| is_shared || inode != 0);
    Some(Mapping {
        addresses,
        is_private_and_writable: access? == "rw-p",
        is_shared,
        file: device.map(|device| FilePages { device: device.into(), inode, offsets }),
    })
}

fn overlap(one: &Range<u64>, other: &Range<u64>) -> bool {
    one.start < other.end && other.start < one.end
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mappings_share_only_where_their_parts_of_one_file_meet() {
        let pages = |line| parse(line).unwrap().file;
        let ours = pages("7000-9000 rw-s 00002000 00:1a 17      /dev/shm/a b").unwrap();
        for (line, shares) in [
            ("1000-2000 r--s 00003000 00:1a 17 /dev/shm/a b (deleted)", true),
            ("7000-9000 rw-s 00004000 00:1a 17 /dev/shm/a b", false),
            ("7000-9000 rw-s 00002000 00:1b 17 /other", false),
            ("7000-9000 rw-s 00002000 00:1a 18 /dev/shm/c", false),
            ("7000-9000 rw-p 00002000 00:1a 17 /dev/shm/a b", true),
        ] {
            assert_eq!(pages(line).is_some_and(|its| its.overlaps(&ours)), shares, "{line}");
        }
    }
}
