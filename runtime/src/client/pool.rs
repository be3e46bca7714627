//! Buffers for bulk data that are used again. Fresh memory costs a page fault for every 4 KiB.

use std::collections::VecDeque;

use bytes::{Bytes, BytesMut};

/// What one pool keeps. A buffer beyond it is freed when its borrowers have done.
const KEPT_BYTES: usize = 16 << 20;

pub(super) struct Pool {
    current: BytesMut,
    /// Oldest first, which is the order in which they mostly come back.
    lent: VecDeque<Bytes>,
}

impl Pool {
    pub(super) fn new(buffer_bytes: usize) -> Self {
        Self { current: BytesMut::zeroed(buffer_bytes), lent: VecDeque::new() }
    }

    /// The buffer to fill next.
    pub(super) fn room(&mut self) -> &mut [u8] {
        &mut self.current
    }

    /// Gives out the `len` bytes of that buffer from `start`.
    pub(super) fn lend(&mut self, start: usize, len: usize) -> Bytes {
        if !self.is_worthwhile(len) {
            return Bytes::copy_from_slice(&self.current[start..][..len]);
        }
        let size = self.current.len();
        let back = self.lent.pop_front_if(|oldest| oldest.is_unique());
        let next = back.map_or_else(|| BytesMut::zeroed(size), BytesMut::from);
        let full = std::mem::replace(&mut self.current, next).freeze();
        let part = full.slice(start..start + len);
        if self.lent.len() * size >= KEPT_BYTES {
            self.lent.pop_front();
        }
        self.lent.push_back(full);
        part
    }

    /// Gives out a copy of some bytes.
    pub(super) fn copy(&mut self, bytes: &[u8]) -> Bytes {
        if !self.is_worthwhile(bytes.len()) {
            return Bytes::copy_from_slice(bytes);
        }
        self.current[..bytes.len()].copy_from_slice(bytes);
        self.lend(0, bytes.len())
    }

    /// Limits count the bytes that wait, so a few must not hold a whole buffer.
    fn is_worthwhile(&self, len: usize) -> bool {
        (self.current.len() / 2..=self.current.len()).contains(&len)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_is_used_again_only_once_it_is_back() {
        let mut pool = Pool::new(100);
        let [first, second, third] = [1, 2, 3].map(|byte| pool.copy(&[byte; 80]));
        let place = first.as_ptr();
        drop(first);
        let [fourth, fifth] = [4, 5].map(|byte| pool.copy(&[byte; 100]));
        assert_eq!(fifth.as_ptr(), place);
        assert_eq!([second[79], third[79], fourth[99], fifth[99]], [2, 3, 4, 5]);
        assert_eq!([pool.copy(&[6; 3]).len(), pool.copy(&[7; 101]).len()], [3, 101]);
    }

    #[test]
    fn it_keeps_no_more_than_its_limit() {
        let mut pool = Pool::new(KEPT_BYTES / 4);
        let held: Vec<_> = (0..6).map(|_| pool.lend(0, KEPT_BYTES / 4)).collect();
        assert_eq!((pool.lent.len(), held[1].is_unique(), held[2].is_unique()), (4, true, false));
    }
}
