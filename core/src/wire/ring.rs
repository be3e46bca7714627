//! Holds a stretch of a stream of bytes, each at its offset modulo the size.

use std::collections::TryReserveError;

pub(super) struct ByteRing(Vec<u8>);

impl ByteRing {
    pub(super) fn new(len: usize) -> Result<Self, TryReserveError> {
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(len)?;
        // Not zeros, which could leave each page to be faulted in by the first content to reach it.
        bytes.resize(len, 1);
        Ok(Self(bytes))
    }

    pub(super) fn write(&mut self, offset: u64, bytes: &[u8], copy: fn(&mut [u8], &[u8])) {
        let start = (offset % self.0.len() as u64) as usize;
        let (first, second) = bytes.split_at(bytes.len().min(self.0.len() - start));
        copy(&mut self.0[start..][..first.len()], first);
        copy(&mut self.0[..second.len()], second);
    }

    /// Up to `len` bytes from an offset, as far as they lie in one piece.
    pub(super) fn piece(&self, offset: u64, len: usize) -> &[u8] {
        let rest = &self.0[(offset % self.0.len() as u64) as usize..];
        &rest[..len.min(rest.len())]
    }

    pub(super) fn read(&self, offset: u64, into: &mut [u8]) {
        let first = self.piece(offset, into.len());
        let (front, back) = into.split_at_mut(first.len());
        front.copy_from_slice(first);
        back.copy_from_slice(&self.0[..back.len()]);
    }
}
