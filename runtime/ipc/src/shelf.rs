//! Shared memory for bulk data, so that a ring need only say where a piece lies.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::Arc;

use rustix::param::page_size;

use crate::mapping::Mapping;

/// One process's view of a shelf.
#[derive(Clone)]
pub struct Shelf(Arc<Mapping>);

/// A part of a shelf that no other in this process overlaps.
pub struct Place {
    shelf: Shelf,
    offset: usize,
    len: usize,
}

impl Shelf {
    /// Makes one, with its file and a place of each size. They take memory once touched.
    pub fn create(sizes: &[usize]) -> io::Result<(Self, OwnedFd, Vec<Place>)> {
        let pitch = |len: &usize| len.next_multiple_of(page_size());
        let file = Mapping::create_file(sizes.iter().map(pitch).sum())?;
        let shelf = Self::open(&file)?;
        let mut end = 0;
        let place = |&len| {
            end += pitch(&len);
            Place { shelf: shelf.clone(), offset: end - pitch(&len), len }
        };
        let places = sizes.iter().map(place).collect();
        Ok((shelf, file, places))
    }

    pub(crate) fn open(file: impl AsFd) -> io::Result<Self> {
        Ok(Self(Arc::new(Mapping::map(file.as_fd())?)))
    }

    /// A stray write then ends its own process, and spoils no record of the session's.
    pub(crate) fn open_to_read(file: impl AsFd) -> io::Result<Self> {
        let shelf = Self::open(file)?;
        shelf.0.forbid_writes().map(|()| shelf)
    }

    /// Where some bytes start on it, if they lie there.
    pub fn offset_of(&self, bytes: &[u8]) -> Option<usize> {
        let offset = bytes.as_ptr().addr().checked_sub(self.0.data(0, 0).addr());
        offset.filter(|&offset| offset < self.0.capacity())
    }

    /// A range, if it has one there. The pointer lasts as long as the shelf.
    pub fn range(&self, offset: usize, len: usize) -> Option<NonNull<[u8]>> {
        offset.checked_add(len).filter(|&end| end <= self.0.capacity())?;
        Some(NonNull::slice_from_raw_parts(NonNull::new(self.0.data(offset as u64, len))?, len))
    }
}

impl Place {
    /// The bytes of the shelf before it.
    pub fn offset(&self) -> usize {
        self.offset
    }

    /// Gives it its memory now, so that its first user meets no page fault.
    #[must_use]
    pub fn touched(mut self) -> Self {
        self.as_mut().iter_mut().step_by(page_size()).for_each(|byte| *byte = 1);
        self
    }

    fn memory(&self) -> NonNull<[u8]> {
        self.shelf.range(self.offset, self.len).expect("a place is on its shelf")
    }
}

impl AsRef<[u8]> for Place {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the place keeps its shelf mapped, and another process writes it only when asked.
        unsafe { self.memory().as_ref() }
    }
}

impl AsMut<[u8]> for Place {
    fn as_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above, and no other place overlaps it.
        unsafe { self.memory().as_mut() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_view_finds_a_place_by_its_offset_and_nothing_past_the_end() {
        let (shelf, file, mut places) = Shelf::create(&[5000; 3]).unwrap();
        places.iter_mut().zip(1..).for_each(|(place, byte)| place.as_mut().fill(byte));
        let theirs = Shelf::open_to_read(file).unwrap();
        let offset = places[1].offset() + 10;
        assert_eq!(shelf.offset_of(&places[1].as_ref()[10..]), Some(offset));
        assert_eq!(shelf.offset_of(&[0; 8]), None);
        // SAFETY: nothing writes the shelf any more.
        assert_eq!(unsafe { theirs.range(offset, 4990).unwrap().as_ref() }, [2; 4990]);
        let end = 3 * places[1].offset();
        let found = [(end - 1, 1), (end - 1, 2), (usize::MAX, 2)];
        assert_eq!(found.map(|(at, len)| theirs.range(at, len).is_some()), [true, false, false]);
    }
}
