//! Views of bytes that another process may write at any moment.
//!
//! A `&[u8]` tells the compiler that its bytes will not change, so a value that has been checked
//! may be loaded again for its use. These views promise nothing of the kind. They hold a pointer
//! and a length, and only copy bytes in or out. A racing write can garble a copy, and no more.

use std::io;
use std::marker::PhantomData;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::{Ordering, compiler_fence};

use bytes::BytesMut;

use crate::sync::{copy, copy_nontemporal};

/// Shared bytes that this process may read.
#[derive(Clone, Copy, Debug)]
pub struct SharedBytes<'a> {
    memory: NonNull<[u8]>,
    mapped: PhantomData<&'a [u8]>,
}

/// Shared bytes that this process may read and write. As an [`io::Write`] it fills from the front,
/// like a `&mut [u8]`.
#[derive(Debug)]
pub struct SharedBytesMut<'a> {
    memory: NonNull<[u8]>,
    mapped: PhantomData<&'a mut [u8]>,
}

// SAFETY: a view belongs to no thread, and already allows for writes that race with it.
unsafe impl Send for SharedBytes<'_> {}
// SAFETY: as above.
unsafe impl Send for SharedBytesMut<'_> {}

impl<'a> SharedBytes<'a> {
    /// A view of raw memory.
    ///
    /// # Safety
    ///
    /// The memory stays readable for `'a`, and no `&mut` refers to it meanwhile.
    #[inline]
    pub unsafe fn from_raw(memory: NonNull<[u8]>) -> Self {
        Self { memory, mapped: PhantomData }
    }

    /// Where the bytes lie.
    #[inline]
    pub fn as_raw(self) -> NonNull<[u8]> {
        self.memory
    }

    /// The number of bytes.
    #[inline]
    pub fn len(self) -> usize {
        self.memory.len()
    }

    /// Whether there are none.
    #[inline]
    pub fn is_empty(self) -> bool {
        self.len() == 0
    }

    /// A part of the view, or `None` if the range does not lie within it.
    #[inline]
    pub fn get(self, range: Range<usize>) -> Option<Self> {
        Some(Self { memory: part(self.memory, range)?, mapped: PhantomData })
    }

    /// Takes the first `len` bytes off the view, if it has that many.
    #[inline]
    pub fn split_off_front(&mut self, len: usize) -> Option<Self> {
        let front = self.get(0..len)?;
        *self = self.get(len..self.len())?;
        Some(front)
    }

    /// Copies as many of the first bytes as fit in `buffer`, and returns that copy.
    #[inline]
    pub fn read_prefix(self, buffer: &mut [u8]) -> &[u8] {
        let len = self.len().min(buffer.len());
        // SAFETY: `buffer` has room for `len` bytes, and the view has that many.
        unsafe { self.copy_out(buffer.as_mut_ptr(), len) };
        &buffer[..len]
    }

    /// A copy of the first `N` bytes, if the view has that many.
    #[inline]
    pub fn read_array<const N: usize>(self) -> Option<[u8; N]> {
        let mut array = [0; N];
        (self.read_prefix(&mut array).len() == N).then_some(array)
    }

    /// A copy of all the bytes.
    pub fn to_vec(self) -> Vec<u8> {
        let mut vec = Vec::new();
        self.append_to_vec(&mut vec);
        vec
    }

    /// Appends a copy of all the bytes to a vector.
    pub fn append_to_vec(self, vec: &mut Vec<u8>) {
        vec.reserve(self.len());
        // SAFETY: the room has just been reserved, and the copy initialises it.
        unsafe {
            self.copy_out(vec.spare_capacity_mut().as_mut_ptr().cast(), self.len());
            vec.set_len(vec.len() + self.len());
        }
    }

    /// Appends a copy of all the bytes to a buffer.
    #[inline]
    pub fn append_to(self, buffer: &mut BytesMut) {
        buffer.reserve(self.len());
        // SAFETY: the room has just been reserved, and the copy initialises it.
        unsafe {
            self.copy_out(buffer.spare_capacity_mut().as_mut_ptr().cast(), self.len());
            buffer.set_len(buffer.len() + self.len());
        }
    }

    /// The bytes as a slice, for a hot path that cannot afford a copy.
    ///
    /// # Safety
    ///
    /// By the protocol of the ring or pool, the other process must have no right to write these
    /// bytes while the slice lives. Since a broken process may write them anyway, the slice's users
    /// must also treat it as opaque: they may copy it, or pass it to the kernel or a cipher. A
    /// length, an index or any other value that they act on must be copied out once, and the copy
    /// checked.
    #[inline]
    pub unsafe fn as_slice(self) -> &'a [u8] {
        // SAFETY: the memory is readable for `'a`, and the caller answers for writes to it.
        unsafe { self.memory.as_ref() }
    }

    /// # Safety
    ///
    /// `to` is private memory with room for `len` bytes, and the view has that many.
    #[inline]
    unsafe fn copy_out(self, to: *mut u8, len: usize) {
        // SAFETY: the caller's promise.
        unsafe { copy(self.memory.as_ptr().cast(), to, len) };
        // The compiler must assume that the source changes here. So it cannot drop the copy and
        // read the source in its place.
        compiler_fence(Ordering::SeqCst);
    }
}

impl<'a> SharedBytesMut<'a> {
    /// A view of raw memory.
    ///
    /// # Safety
    ///
    /// The memory stays readable and writable for `'a`, and no reference refers to it meanwhile.
    #[inline]
    pub unsafe fn from_raw(memory: NonNull<[u8]>) -> Self {
        Self { memory, mapped: PhantomData }
    }

    /// The same bytes, for reading.
    #[inline]
    pub fn as_shared(&self) -> SharedBytes<'_> {
        SharedBytes { memory: self.memory, mapped: PhantomData }
    }

    /// The number of bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.memory.len()
    }

    /// Whether there are none.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Takes the first `len` bytes off the view, if it has that many.
    #[inline]
    pub fn split_off_front(&mut self, len: usize) -> Option<Self> {
        let front = part(self.memory, 0..len)?;
        self.memory = part(self.memory, len..self.len())?;
        Some(Self { memory: front, mapped: PhantomData })
    }

    /// Fills the view from a source of the same length.
    #[inline]
    pub fn copy_from<'b>(&mut self, from: impl Into<SharedBytes<'b>>) {
        let from = self.source(from.into());
        // SAFETY: both views are valid for this many bytes, and `copy` allows them to overlap.
        unsafe { copy(from, self.memory.as_ptr().cast(), self.len()) };
    }

    /// The same, with stores that bypass the caches, for bytes that this core will not read again.
    pub fn copy_from_nontemporal<'b>(&mut self, from: impl Into<SharedBytes<'b>>) {
        let from = self.source(from.into());
        // SAFETY: both views are valid for this many bytes, and may overlap here too.
        unsafe { copy_nontemporal(from, self.memory.as_ptr().cast(), self.len()) };
    }

    /// The bytes as a slice, for a hot path such as a read from a socket or a cipher that works in
    /// place.
    ///
    /// # Safety
    ///
    /// As for [`SharedBytes::as_slice`]. Nothing else in this process may use the bytes meanwhile.
    #[inline]
    pub unsafe fn into_slice(mut self) -> &'a mut [u8] {
        // SAFETY: the memory is writable for `'a`, and the caller answers for other uses of it.
        unsafe { self.memory.as_mut() }
    }

    #[inline]
    fn source(&self, from: SharedBytes<'_>) -> *const u8 {
        assert_eq!(self.len(), from.len(), "both sides of a copy have one length");
        from.memory.as_ptr().cast()
    }
}

impl<'a> From<&'a [u8]> for SharedBytes<'a> {
    #[inline]
    fn from(bytes: &'a [u8]) -> Self {
        Self { memory: bytes.into(), mapped: PhantomData }
    }
}

impl<'a> From<&'a mut [u8]> for SharedBytesMut<'a> {
    #[inline]
    fn from(bytes: &'a mut [u8]) -> Self {
        Self { memory: bytes.into(), mapped: PhantomData }
    }
}

impl io::Write for SharedBytesMut<'_> {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let len = bytes.len().min(self.len());
        self.write_all(&bytes[..len]).map(|()| len)
    }

    #[inline]
    fn write_all(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.split_off_front(bytes.len()).ok_or(io::ErrorKind::WriteZero)?.copy_from(bytes);
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[inline]
fn part(memory: NonNull<[u8]>, range: Range<usize>) -> Option<NonNull<[u8]>> {
    let len = range.end.checked_sub(range.start).filter(|_| range.end <= memory.len())?;
    // SAFETY: the range has just been found to lie within the memory.
    Some(NonNull::slice_from_raw_parts(unsafe { memory.cast::<u8>().add(range.start) }, len))
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn a_view_reads_nothing_beyond_its_end() {
        let mut view = SharedBytes::from(&[1, 2, 3, 4][..]);
        let reversed = Range { start: 3, end: 2 };
        let parts = [1..4, 4..4, 1..5, reversed].map(|range| Some(view.get(range)?.to_vec()));
        assert_eq!(parts, [Some(vec![2, 3, 4]), Some(vec![]), None, None]);
        assert_eq!(view.read_prefix(&mut [0; 9]), [1, 2, 3, 4]);
        assert_eq!(view.read_array::<5>(), None);
        assert!(view.split_off_front(5).is_none());
        assert_eq!(view.split_off_front(1).unwrap().to_vec(), [1]);
        assert_eq!(view.read_array(), Some([2, 3]));
    }

    #[test]
    fn a_view_writes_nothing_beyond_its_end() {
        let mut bytes = [0; 5];
        let mut view = SharedBytesMut::from(&mut bytes[..4]);
        view.write_all(&[1, 2]).unwrap();
        assert!(view.write_all(&[9; 3]).is_err());
        assert_eq!(view.write(&[3, 4, 5]).unwrap(), 2);
        assert_eq!(bytes, [1, 2, 3, 4, 0]);
    }
}
