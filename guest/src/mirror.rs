//! One buffer that both sides touch, and the search for what the host has changed in it.

use std::ops::Range;
use std::{mem, ptr, slice};

use evenbeat_core::device::{DeviceAddr, Extent};

use crate::Error;
use crate::address_space::{self, pointer};

/// The host's memory is compared in blocks of this size.
const BLOCK: usize = 4096;
/// While the GPU may be writing a buffer, this many changed runs are sent exactly.
const EXACT_RUNS: usize = 256;
/// Beyond them, runs closer than this are joined, which rewrites the bytes between.
const NEAR: usize = 64;
/// The same distance while the GPU's copy is known to equal the twin, and joining is harmless.
const FAR: usize = 64 << 10;

pub(crate) struct Mirror {
    pub(crate) host: Extent,
    pub(crate) on_gpu: DeviceAddr,
    pub(crate) twin: Extent,
    /// Whether the GPU's copy may differ from the twin.
    pub(crate) written: bool,
    /// Whether the GPU has yet to be sent the first contents.
    fresh: bool,
}

impl Mirror {
    pub(crate) fn new(host: Extent, on_gpu: DeviceAddr, written: bool) -> Result<Self, Error> {
        Ok(Self { host, on_gpu, twin: address_space::map(host.len)?, written, fresh: true })
    }

    /// Brings the twin up to date, and says where it was not.
    pub(crate) fn take_changes(&mut self) -> Vec<Range<usize>> {
        let untouched = mem::take(&mut self.fresh) || !self.written;
        let mut runs = Runs { all: Vec::new(), gap: if untouched { FAR } else { 0 } };
        let mut copy = [0; BLOCK];
        for start in (0..self.host.len as usize).step_by(BLOCK) {
            let len = BLOCK.min(self.host.len as usize - start);
            let [host, twin] =
                [self.host, self.twin].map(|it| pointer(it.addr).wrapping_add(start));
            // SAFETY: both blocks are valid. The program may be writing its own, so that is only
            // compared and copied; only this thread writes the twin, under the lock.
            unsafe {
                if libc::memcmp(host.cast(), twin.cast(), len) != 0 {
                    ptr::copy_nonoverlapping(host, copy.as_mut_ptr(), len);
                    runs.compare(start, &copy[..len], slice::from_raw_parts(twin, len));
                    ptr::copy_nonoverlapping(copy.as_ptr(), twin, len);
                }
            }
        }
        runs.all
    }
}

impl Drop for Mirror {
    fn drop(&mut self) {
        // SAFETY: a mirror goes only after its transfers have settled or the session has failed.
        unsafe { address_space::unmap(self.twin) };
    }
}

/// Changed bytes in order, with those at most `gap` apart joined.
struct Runs {
    all: Vec<Range<usize>>,
    gap: usize,
}

impl Runs {
    fn compare(&mut self, start: usize, new: &[u8], old: &[u8]) {
        let mut changed = (0..new.len()).filter(|&at| new[at] != old[at]).map(|at| start + at);
        if self.gap < new.len() {
            changed.for_each(|at| self.add(at..at + 1));
        } else if let Some(first) = changed.next() {
            self.add(first..changed.next_back().unwrap_or(first) + 1);
        }
    }

    fn add(&mut self, run: Range<usize>) {
        match self.all.last_mut() {
            Some(last) if run.start - last.end <= self.gap => last.end = run.end,
            _ => self.all.push(run),
        }
        if self.gap == 0 && self.all.len() > EXACT_RUNS {
            self.gap = NEAR;
            mem::take(&mut self.all).into_iter().for_each(|run| self.add(run));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn every_other_byte(count: usize) -> Vec<Range<usize>> {
        let mut runs = Runs { all: Vec::new(), gap: 0 };
        runs.compare(0, &[1, 0].repeat(count), &[0, 0].repeat(count));
        runs.all
    }

    #[test]
    fn runs_are_exact_up_to_their_limit() {
        let exact: Vec<_> = (0..EXACT_RUNS).map(|i| 2 * i..2 * i + 1).collect();
        assert_eq!(every_other_byte(EXACT_RUNS), exact);
        let joined = 0..2 * EXACT_RUNS + 1;
        assert_eq!(every_other_byte(EXACT_RUNS + 1), [joined]);
    }
}
