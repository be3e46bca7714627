//! A process's mappings, as proc_pid_maps(5) lists them.

use std::fs;
use std::ops::Range;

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
    shared: Option<FilePages>,
}

impl FilePages {
    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        (self.inode, &self.device) == (other.inode, &other.device)
            && overlap(&self.offsets, &other.offsets)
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
    let part = |Mapping { addresses, shared, .. }| {
        let shared = shared.filter(|_| overlap(&addresses, &wanted))?;
        let offset = |addr: u64| {
            addr.clamp(addresses.start, addresses.end) - addresses.start + shared.offsets.start
        };
        Some(FilePages { offsets: offset(wanted.start)..offset(wanted.end), ..shared })
    };
    list("self").into_iter().flatten().filter_map(part).collect()
}

/// All that a process shares, if we may know.
pub(crate) fn shared_by(process: libc::pid_t) -> Vec<FilePages> {
    list(process).into_iter().flatten().filter_map(|mapping| mapping.shared).collect()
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
    let shared = device.filter(|_| access.is_some_and(|it| it.ends_with('s')));
    Some(Mapping {
        addresses,
        is_private_and_writable: access? == "rw-p",
        shared: shared.map(|device| FilePages { device: device.into(), inode, offsets }),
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
        let pages = |line| parse(line).unwrap().shared;
        let ours = pages("7000-9000 rw-s 00002000 00:1a 17      /dev/shm/a b").unwrap();
        for (line, shares) in [
            ("1000-2000 r--s 00003000 00:1a 17 /dev/shm/a b (deleted)", true),
            ("7000-9000 rw-s 00004000 00:1a 17 /dev/shm/a b", false),
            ("7000-9000 rw-s 00002000 00:1b 17 /other", false),
            ("7000-9000 rw-s 00002000 00:1a 18 /dev/shm/c", false),
            ("7000-9000 rw-p 00002000 00:1a 17 /dev/shm/a b", false),
        ] {
            assert_eq!(pages(line).is_some_and(|its| its.overlaps(&ours)), shares, "{line}");
        }
    }
}
