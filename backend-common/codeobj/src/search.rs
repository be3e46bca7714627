//! Finds NVIDIA's code among a library's data, which is too large to hold in memory.

use evenbeat_core::limits::MODULE_BYTES;
use memchr::memmem::find_iter;

use crate::fields::{Source, copy, field, part};
use crate::length::len_of;
use crate::{nvidia, zstd};

/// The bytes that are searched at once.
const WINDOW: u64 = 1 << 20;

#[derive(Debug, PartialEq)]
pub(crate) enum Found<'a> {
    FatBinary(&'a [u8]),
    /// A Zstandard frame outside any of those, and the length that it says it expands to.
    Frame(&'a [u8], u64),
}

/// Gives each object in `len` bytes, in their order. It stops where they cannot be read.
pub(crate) fn search(section: Source, len: u64, mut visit: impl FnMut(Found)) {
    let fat_magic = [nvidia::MAGIC, nvidia::VERSION_AND_SIZE].concat();
    let overlap = fat_magic.len() as u64 - 1;
    let mut next = 0;
    while next < len {
        let start = next;
        let Ok(window) = copy(section, start, (len - start).min(WINDOW + overlap)) else { return };
        let fat_binaries = find_iter(&window, &fat_magic).map(|at| (at as u64, true));
        let frames = find_iter(&window, zstd::MAGIC).map(|at| (at as u64, false));
        let mut hits: Vec<_> = fat_binaries.chain(frames).filter(|it| it.0 < WINDOW).collect();
        hits.sort_unstable();
        for (offset, is_fat_binary) in hits {
            let at = start + offset;
            if at >= next {
                let take = if is_fat_binary { fat_binary } else { frame };
                next = at + take(&part(section, at, len - at), &mut visit).unwrap_or(0);
            }
        }
        next = next.max(start.saturating_add(WINDOW));
    }
}

/// Visits the one at the start of some bytes, if it is whole, and gives its length.
fn fat_binary(rest: Source, visit: &mut dyn FnMut(Found)) -> Option<u64> {
    let image = whole(rest, len_of(rest).ok()?)?;
    visit(Found::FatBinary(&image));
    Some(image.len() as u64)
}

fn frame(rest: Source, visit: &mut dyn FnMut(Found)) -> Option<u64> {
    // Most chance occurrences of the magic end here, before a walk through what follows them.
    zstd::stated_len(&copy(rest, 0, zstd::LEAST_BYTES).ok()?)?;
    let bytes = whole(rest, zstd::frame_end(&part(rest, 0, MODULE_BYTES as u64), 0).ok()?)?;
    let (frame, len) = zstd::frame(&bytes)?;
    visit(Found::Frame(frame, len));
    Some(frame.len() as u64)
}

/// It reads the last byte first, so that a false length takes no memory.
fn whole(rest: Source, len: u64) -> Option<Vec<u8>> {
    field(rest, len.checked_sub(1)?, 1).and_then(|_| copy(rest, 0, len)).ok()
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;
    use crate::fields::in_memory;

    fn fat(content: &[u8]) -> Vec<u8> {
        let len = (content.len() as u64).to_le_bytes();
        [nvidia::MAGIC, nvidia::VERSION_AND_SIZE, &len, content].concat()
    }

    #[test]
    fn a_magic_before_zeros_costs_few_reads() {
        let bytes = [zstd::MAGIC, &[0; 100_000]].concat();
        let reads = Cell::new(0);
        let source = |at, into: &mut [u8]| {
            reads.set(reads.get() + 1);
            in_memory(&bytes)(at, into)
        };
        search(&source, bytes.len() as u64, |found| panic!("{found:?}"));
        assert_eq!(reads.get(), 2);
    }

    #[test]
    fn objects_are_found_once_wherever_a_window_ends_and_no_read_is_much_larger() {
        let frame = zstd::compress(b"some kernels");
        let outer = fat(&frame);
        let cut_short = &fat(&[1; 99])[..20];
        for gap in WINDOW as usize - 60..WINDOW as usize + 2 {
            let zeros = vec![0; gap];
            let bytes = [&zeros[..], &outer, &frame, &zeros, &frame, cut_short].concat();
            let largest = Cell::new(0);
            let source = |at, into: &mut [u8]| {
                largest.set(largest.get().max(into.len() as u64));
                in_memory(&bytes)(at, into)
            };
            let mut wanted =
                vec![Found::Frame(&frame, 12), Found::Frame(&frame, 12), Found::FatBinary(&outer)];
            search(&source, bytes.len() as u64, |found| assert_eq!(Some(found), wanted.pop()));
            assert!(wanted.is_empty() && largest.get() < WINDOW + 8, "{gap}");
        }
    }
}
