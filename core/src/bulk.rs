//! Bytes that pass from thread to thread with no allocation for each.

use std::collections::VecDeque;
use std::fmt;
use std::ops::{Deref, Range};
use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Part of a copy's data. Clones and parts share their memory.
#[derive(Clone)]
pub struct Bulk {
    whole: Whole,
    range: Range<usize>,
}

#[derive(Clone)]
enum Whole {
    Owned(Bytes),
    Lent(Arc<dyn AsRef<[u8]> + Send + Sync>),
}

impl Bulk {
    /// Part of a buffer, which its owner can use again once it has the only reference.
    pub fn lent(buffer: Arc<dyn AsRef<[u8]> + Send + Sync>, range: Range<usize>) -> Self {
        Self { whole: Whole::Lent(buffer), range }
    }

    /// Takes off the first `len` bytes, which it must have.
    pub(crate) fn split_to(&mut self, len: usize) -> Self {
        assert!(len <= self.range.len(), "a part is no longer than the whole");
        let start = self.range.start;
        self.range.start += len;
        Self { whole: self.whole.clone(), range: start..start + len }
    }
}

impl Deref for Bulk {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match &self.whole {
            Whole::Owned(bytes) => &bytes[self.range.clone()],
            Whole::Lent(buffer) => &(**buffer).as_ref()[self.range.clone()],
        }
    }
}

impl<T: Into<Bytes>> From<T> for Bulk {
    fn from(bytes: T) -> Self {
        let bytes = bytes.into();
        Self { range: 0..bytes.len(), whole: Whole::Owned(bytes) }
    }
}

impl Default for Bulk {
    fn default() -> Self {
        Bytes::new().into()
    }
}

impl PartialEq for Bulk {
    fn eq(&self, other: &Self) -> bool {
        **self == **other
    }
}

impl Eq for Bulk {}

impl fmt::Debug for Bulk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}

impl Serialize for Bulk {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self)
    }
}

impl<'de> Deserialize<'de> for Bulk {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Bytes::deserialize(deserializer).map(Self::from)
    }
}

/// Makes small copies in chunks that it uses again.
///
/// One copy holds its whole chunk. So it has at most 8 MiB of them, and while the oldest is in use
/// each copy gets memory of its own.
#[derive(Default)]
pub struct Slab {
    /// What is left of each. The last is being filled.
    chunks: VecDeque<BytesMut>,
}

impl Slab {
    /// The most bytes that it is meant for.
    pub const SMALL: usize = 32 << 10;
    const CHUNK_BYTES: usize = 2 * Self::SMALL;
    const CHUNKS: usize = 128;

    /// One with no chunk yet.
    pub const fn new() -> Self {
        Self { chunks: VecDeque::new() }
    }

    /// So many zeros.
    pub fn zeroed(&mut self, len: usize) -> BytesMut {
        let Some(chunk) = self.room(len) else { return BytesMut::zeroed(len) };
        chunk.resize(len, 0);
        chunk.split()
    }

    /// A copy of some bytes.
    pub fn copy(&mut self, bytes: &[u8]) -> Bytes {
        let Some(chunk) = self.room(bytes.len()) else { return Bytes::copy_from_slice(bytes) };
        chunk.extend_from_slice(bytes);
        chunk.split().freeze()
    }

    /// The same, for `len` bytes that are no slice. `append` must add them to the buffer it is given.
    pub fn copy_with(&mut self, len: usize, append: impl FnOnce(&mut BytesMut)) -> Bytes {
        let Some(chunk) = self.room(len) else {
            let mut own = BytesMut::with_capacity(len);
            append(&mut own);
            return own.freeze();
        };
        append(chunk);
        chunk.split().freeze()
    }

    fn room(&mut self, len: usize) -> Option<&mut BytesMut> {
        if !(1..=Self::SMALL).contains(&len) {
            return None;
        }
        if self.chunks.back().is_none_or(|chunk| chunk.capacity() < len) {
            let is_free = |oldest: &mut BytesMut| oldest.try_reclaim(Self::CHUNK_BYTES);
            if self.chunks.front_mut().is_some_and(is_free) || self.chunks.len() == Self::CHUNKS {
                self.chunks.rotate_left(1);
            } else {
                self.chunks.push_back(BytesMut::with_capacity(Self::CHUNK_BYTES));
            }
        }
        self.chunks.back_mut().filter(|chunk| chunk.capacity() >= len)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slab_uses_a_chunk_again_only_once_it_is_back() {
        let mut slab = Slab::default();
        let mut copy = |byte| slab.copy(&[byte; Slab::SMALL]);
        let [first, second, third, fourth] = [1, 2, 3, 4].map(&mut copy);
        let place = first.as_ptr();
        drop(first);
        let [fifth, sixth] = [5, 6].map(&mut copy);
        assert_eq!([&second, &third, &fourth, &fifth, &sixth].map(|it| it[0]), [2, 3, 4, 5, 6]);
        drop(second);
        assert_eq!(copy(7).as_ptr(), place);
    }

    #[test]
    fn zeros_keep_nothing_of_what_their_chunk_held() {
        let mut slab = Slab::new();
        let [place, _] = [(); 2].map(|()| slab.copy(&[7; Slab::SMALL]).as_ptr());
        let zeros = slab.zeroed(100);
        assert_eq!((zeros.as_ptr(), &zeros[..]), (place, &[0; 100][..]));
    }

    #[test]
    fn a_slab_whose_chunks_are_all_held_takes_no_more() {
        let mut slab = Slab::default();
        let held: Vec<_> =
            (0..=u8::MAX).chain(0..9).map(|byte| (byte, slab.copy(&[byte; 30_000]))).collect();
        assert_eq!(slab.chunks.len(), Slab::CHUNKS);
        assert!(held.iter().all(|(byte, copy)| copy[..] == [*byte; 30_000]));
    }
}
