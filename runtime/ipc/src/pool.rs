//! Shared buffers for bulk data, so that a message in a ring need only say where the data lies.
//!
//! One process makes a [`BufferPool`] and owns its buffers. It sends the pool's file to the other
//! process, and then names ranges for it to read or fill. Who may use a range, and when, is for
//! their messages to settle.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::Arc;

use crate::mapping::{Mapping, page_size};
use crate::view::{SharedBytes, SharedBytesMut};

/// A pool, in the process that made it. Its buffers take memory only once they are touched.
#[derive(Clone)]
pub struct BufferPool(Arc<Mapping>);

/// A buffer that only this process can write, so it is safe to use as a slice.
pub struct OutgoingBuffer(Buffer);

/// A buffer that the other process fills.
pub struct IncomingBuffer(Buffer);

/// The other process's view of a pool of [`OutgoingBuffer`]s.
pub struct PoolReader(Mapping);

/// The other process's view of a pool of [`IncomingBuffer`]s.
pub struct PoolWriter(Mapping);

/// A part of a pool that no other buffer overlaps.
struct Buffer {
    mapping: Arc<Mapping>,
    offset: usize,
    len: usize,
}

impl BufferPool {
    /// Makes a pool with a buffer of each size, and its file for a [`PoolReader`].
    pub fn outgoing(sizes: &[usize]) -> io::Result<(Self, OwnedFd, Vec<OutgoingBuffer>)> {
        let (mapping, file) = Mapping::create_exclusive(total_size(sizes))?;
        let pool = Self(Arc::new(mapping));
        let buffers = pool.divide(sizes).map(OutgoingBuffer).collect();
        Ok((pool, file, buffers))
    }

    /// Makes a pool with a buffer of each size, and its file for a [`PoolWriter`].
    pub fn incoming(sizes: &[usize]) -> io::Result<(OwnedFd, Vec<IncomingBuffer>)> {
        let file = Mapping::create_file(total_size(sizes))?;
        let pool = Self(Arc::new(Mapping::map(file.as_fd())?));
        Ok((file, pool.divide(sizes).map(IncomingBuffer).collect()))
    }

    /// Where some bytes start in the pool, if they lie in it.
    pub fn offset_of(&self, bytes: &[u8]) -> Option<usize> {
        let offset = bytes.as_ptr().addr().checked_sub(self.0.data(0, 0).addr().get());
        offset.filter(|&offset| offset < self.0.capacity())
    }

    fn divide(&self, sizes: &[usize]) -> impl Iterator<Item = Buffer> {
        sizes.iter().scan(0, |end, &len| {
            let offset = *end;
            *end += len.next_multiple_of(page_size());
            Some(Buffer { mapping: self.0.clone(), offset, len })
        })
    }
}

impl OutgoingBuffer {
    /// Gives it its memory now, so that its first user meets no page fault.
    #[must_use]
    pub fn prefaulted(mut self) -> Self {
        self.0.prefault();
        self
    }
}

impl AsRef<[u8]> for OutgoingBuffer {
    fn as_ref(&self) -> &[u8] {
        let Buffer { mapping, offset, len } = &self.0;
        // SAFETY: the buffer keeps its pool mapped. No other mapping of the file is writable, and
        // no other buffer overlaps this one.
        unsafe { mapping.data_to_read(*offset as u64, *len).as_ref() }
    }
}

impl AsMut<[u8]> for OutgoingBuffer {
    fn as_mut(&mut self) -> &mut [u8] {
        let Buffer { mapping, offset, len } = &self.0;
        // SAFETY: as above. Readers use their own mappings, and expect the bytes to change.
        unsafe { mapping.data_to_write(*offset as u64, *len).as_mut() }
    }
}

impl IncomingBuffer {
    /// Where it starts in its pool.
    pub fn offset(&self) -> usize {
        self.0.offset
    }

    /// Gives it its memory now, so that its first user meets no page fault.
    #[must_use]
    pub fn prefaulted(mut self) -> Self {
        self.0.prefault();
        self
    }

    /// Its bytes, for a caller that is about to read them.
    pub fn bytes(&self) -> SharedBytes<'_> {
        let Buffer { mapping, offset, len } = &self.0;
        // SAFETY: the buffer keeps its pool mapped, and gives out no `&mut`.
        unsafe { SharedBytes::from_raw(mapping.data_to_read(*offset as u64, *len)) }
    }
}

impl PoolReader {
    /// Maps a pool's file read-only, so a stray write ends this process and spoils no other's data.
    pub fn open(file: impl AsFd) -> io::Result<Self> {
        Mapping::map_read_only(file.as_fd()).map(Self)
    }

    /// A range of the pool, or `None` if it does not lie within it.
    pub fn range(&self, offset: usize, len: usize) -> Option<SharedBytes<'_>> {
        // SAFETY: the view borrows `self`, which keeps the memory mapped.
        range(&self.0, offset, len).map(|memory| unsafe { SharedBytes::from_raw(memory) })
    }
}

impl PoolWriter {
    /// Maps a pool's file.
    pub fn open(file: impl AsFd) -> io::Result<Self> {
        Mapping::map(file.as_fd()).map(Self)
    }

    /// A range of the pool, or `None` if it does not lie within it. Ranges may overlap, since a
    /// view is no reference.
    pub fn range(&self, offset: usize, len: usize) -> Option<SharedBytesMut<'_>> {
        // SAFETY: the view borrows `self`, which keeps the memory mapped.
        range(&self.0, offset, len).map(|memory| unsafe { SharedBytesMut::from_raw(memory) })
    }
}

impl Buffer {
    fn prefault(&mut self) {
        let start = self.mapping.data_to_write(self.offset as u64, self.len).cast::<u8>();
        for at in (0..self.len).step_by(page_size()) {
            // SAFETY: the byte lies in the buffer, which is not borrowed.
            unsafe { start.add(at).write_volatile(1) };
        }
    }
}

/// Each buffer starts on a page of its own.
fn total_size(sizes: &[usize]) -> usize {
    sizes.iter().map(|len| len.next_multiple_of(page_size())).sum()
}

fn range(mapping: &Mapping, offset: usize, len: usize) -> Option<NonNull<[u8]>> {
    offset.checked_add(len).filter(|&end| end <= mapping.capacity())?;
    Some(mapping.data(offset as u64, len))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reader_finds_a_buffer_by_its_offset_and_nothing_past_the_end() {
        let (pool, file, mut buffers) = BufferPool::outgoing(&[5000; 3]).unwrap();
        let reader = PoolReader::open(file).unwrap();
        buffers.iter_mut().zip(1..).for_each(|(buffer, byte)| buffer.as_mut().fill(byte));
        let pitch = 5000_usize.next_multiple_of(page_size());
        assert_eq!(pool.offset_of(&buffers[1].as_ref()[10..]), Some(pitch + 10));
        assert_eq!(pool.offset_of(&[0; 8]), None);
        assert_eq!(reader.range(pitch + 10, 4990).unwrap().to_vec(), [2; 4990]);
        let ranges = [(3 * pitch - 1, 1), (3 * pitch - 1, 2), (usize::MAX, 2)];
        assert_eq!(ranges.map(|(at, len)| reader.range(at, len).is_some()), [true, false, false]);
    }

    #[test]
    fn only_incoming_buffers_can_be_written_by_the_other_process() {
        let (file, buffers) = BufferPool::incoming(&[3; 2]).unwrap();
        let writer = PoolWriter::open(file).unwrap();
        writer.range(buffers[1].offset(), 3).unwrap().copy_from(&[1, 2, 3][..]);
        assert_eq!(buffers[1].bytes().to_vec(), [1, 2, 3]);

        let (_pool, file, _) = BufferPool::outgoing(&[3; 2]).unwrap();
        let seals = rustix::fs::fcntl_get_seals(&file).unwrap();
        let is_sealed = seals.contains(rustix::fs::SealFlags::FUTURE_WRITE);
        assert_eq!(PoolWriter::open(file).is_err(), is_sealed);
    }
}
