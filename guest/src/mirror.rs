//! One buffer that both sides touch, and the search for what the host has changed in it.

use std::ops::Range;
use std::{ptr, slice};

use evenbeat_core::device::{DeviceAddr, Extent, Patch};
use evenbeat_core::program::Point;

use crate::Error;
use crate::address_space::{self, pointer};
use crate::changes::{Look, Word};

/// The host's memory is compared in aligned blocks of this size.
const BLOCK: usize = 4096;
/// Changes at most this far apart are sent as one, where rewriting what lies between is harmless.
const GAP: usize = 64 << 10;

pub(crate) struct Mirror {
    pub(crate) host: Extent,
    /// It has the same place in a 64-bit word as the host's address.
    pub(crate) on_gpu: DeviceAddr,
    pub(crate) twin: Extent,
    /// Whether the GPU's copy may differ from the twin.
    pub(crate) written: bool,
    /// The last upload that reads the twin in place.
    pub(crate) lent: Option<Point>,
}

impl Mirror {
    pub(crate) fn new(host: Extent, on_gpu: DeviceAddr, written: bool) -> Result<Self, Error> {
        Ok(Self { host, on_gpu, twin: address_space::map(host.len)?, written, lent: None })
    }

    pub(crate) fn twin(&self) -> &[u8] {
        // SAFETY: only a pull writes the twin without `&mut self`, and it holds the mirror's lock.
        unsafe { slice::from_raw_parts(pointer(self.twin.addr), self.twin.len as usize) }
    }

    /// Brings the twin up to date, and gives ranges that cover where it was not.
    pub(crate) fn take_runs(&mut self) -> Vec<Range<usize>> {
        let (mut runs, twin) = (Vec::<Range<usize>>::new(), pointer(self.twin.addr));
        self.each_changed_block(|start, new| {
            // SAFETY: the block lies within the twin, and the mirror is borrowed exclusively.
            let old = unsafe { slice::from_raw_parts_mut(twin.add(start), new.len()) };
            let mut changed = (0..new.len()).filter(|&at| new[at] != old[at]).map(|at| start + at);
            if let Some(first) = changed.next() {
                let end = changed.next_back().unwrap_or(first) + 1;
                match runs.last_mut() {
                    Some(last) if first - last.end <= GAP => last.end = end,
                    _ => runs.push(first..end),
                }
            }
            old.copy_from_slice(new);
        });
        runs
    }

    /// Adds exactly the bytes that the host has changed, and leaves the twin as it is.
    pub(crate) fn look(&self, look: &mut Look) {
        self.each_changed_block(|start, new| {
            let old = &self.twin()[start..][..new.len()];
            look.compare(self.host.addr, self.on_gpu.offset(start as u64), new, old);
        });
    }

    /// Notes that both sides have the bytes of a patch for this buffer, or are about to.
    pub(crate) fn agree(&mut self, patch: &Patch) {
        for word in Word::all(patch) {
            let at = pointer(self.moved(word, self.twin).addr).cast::<[u8; 8]>();
            // SAFETY: the word overlaps the twin, which has a spare page on each side.
            unsafe { *at = word.over(u64::from_le_bytes(*at)).to_le_bytes() };
        }
    }

    /// Gives the host what the GPU has changed in this buffer.
    pub(crate) fn take_from_gpu(&mut self, patch: &Patch) {
        // SAFETY: the patch has only bytes of this buffer.
        Word::all(patch).for_each(|word| unsafe { self.moved(word, self.host).store() });
        self.agree(patch);
    }

    /// A word of the GPU's copy, at its place in another.
    fn moved(&self, word: Word, copy: Extent) -> Word {
        let offset = word.addr.0.wrapping_sub(self.on_gpu.0);
        Word { addr: DeviceAddr(copy.addr.0.wrapping_add(offset)), ..word }
    }

    /// Visits a copy of each block of the host's that differs from the twin, with its offset.
    fn each_changed_block(&self, mut visit: impl FnMut(usize, &[u8])) {
        let (mut copy, mut start) = ([0; BLOCK], 0);
        while start < self.host.len as usize {
            let [host, twin] =
                [self.host, self.twin].map(|it| pointer(it.addr).wrapping_add(start));
            let len = (BLOCK - host.addr() % BLOCK).min(self.host.len as usize - start);
            // SAFETY: both blocks are valid. The program may be writing its own, so that is only
            // compared and copied.
            if unsafe { libc::memcmp(host.cast(), twin.cast(), len) } != 0 {
                // SAFETY: as above.
                unsafe { ptr::copy_nonoverlapping(host, copy.as_mut_ptr(), len) };
                visit(start, &copy[..len]);
            }
            start += len;
        }
    }
}

impl Drop for Mirror {
    fn drop(&mut self) {
        // SAFETY: a mirror goes only after its transfers have settled or the session has failed.
        unsafe { address_space::unmap(self.twin) };
    }
}
