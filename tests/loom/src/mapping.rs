//! Stands in for the shared memory of a ring or a pool, and shows each access to loom.
//!
//! The bytes are ordinary memory. Beside them lie loom's cells, one for each part of the data. A
//! read or write of the bytes touches those cells, and loom fails the model if two touches race.

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::ptr::{self, NonNull};
use std::sync::{Arc, Weak};

use loom::cell::UnsafeCell;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

use crate::ring::Counters;

/// Loom watches a ring in parts of this size, and a pool by pages.
const RING_PART: usize = size_of::<u128>();
/// A pool's buffers start on pages. Large ones keep the number of cells down.
const PAGE: usize = 64 << 10;

thread_local! {
    /// The files of the current run of a model, latest last. Each has its capacity, and its memory
    /// while that is mapped.
    static FILES: RefCell<Vec<(RawFd, usize, Weak<Memory>)>> = RefCell::default();
    static WATCHES_POOLS: Cell<bool> = const { Cell::new(true) };
}

pub struct Mapping(Arc<Memory>);

struct Memory {
    counters: Counters,
    capacity: usize,
    /// Twice the capacity, so that a message that wraps round has somewhere to go.
    data: NonNull<u8>,
    parts: Vec<UnsafeCell<()>>,
}

// SAFETY: loom runs all threads of a model in turn, on one thread of the system.
unsafe impl Send for Memory {}
// SAFETY: as above.
unsafe impl Sync for Memory {}

#[derive(Clone, Copy)]
enum Access {
    Read,
    Write,
}

/// Forgets the last run of a model.
pub fn reset() {
    FILES.take();
    WATCHES_POOLS.set(true);
}

/// For a model in which a read of a pool may race with a write, if its result is then thrown away.
pub fn allow_races_in_pools() {
    WATCHES_POOLS.set(false);
}

pub fn page_size() -> usize {
    PAGE
}

/// Copies, and shows loom whichever sides lie in a ring or a pool.
///
/// # Safety
///
/// As for [`ptr::copy`].
pub unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    let mapped: Vec<_> =
        FILES.with_borrow(|files| files.iter().filter_map(|file| file.2.upgrade()).collect());
    for memory in mapped {
        memory.touch(from, len, Access::Read);
        memory.touch(to, len, Access::Write);
    }
    // SAFETY: the caller's promise.
    unsafe { ptr::copy(from, to, len) };
}

impl Mapping {
    pub fn create_file(capacity: usize) -> io::Result<OwnedFd> {
        let file = File::open("/dev/null")?;
        FILES.with_borrow_mut(|files| files.push((file.as_raw_fd(), capacity, Weak::new())));
        Ok(file.into())
    }

    pub fn create_exclusive(capacity: usize) -> io::Result<(Self, OwnedFd)> {
        let file = Self::create_file(capacity)?;
        Ok((Self::map(file.as_fd())?, file))
    }

    pub fn map(file: BorrowedFd<'_>) -> io::Result<Self> {
        FILES.with_borrow_mut(|files| {
            let (_, capacity, mapped) =
                files.iter_mut().rfind(|known| known.0 == file.as_raw_fd()).unwrap();
            let memory = mapped.upgrade().unwrap_or_else(|| Arc::new(Memory::new(*capacity)));
            *mapped = Arc::downgrade(&memory);
            Ok(Self(memory))
        })
    }

    pub fn map_read_only(file: BorrowedFd<'_>) -> io::Result<Self> {
        Self::map(file)
    }

    pub fn populate(&self, _: usize) {}

    pub fn capacity(&self) -> usize {
        self.0.capacity
    }

    pub fn counters(&self) -> *const Counters {
        &self.0.counters
    }

    pub fn data(&self, position: u64, len: usize) -> NonNull<[u8]> {
        assert!(len <= self.capacity());
        // SAFETY: the offset lies within the data.
        let start = unsafe { self.0.data.add(position as usize % self.capacity()) };
        NonNull::slice_from_raw_parts(start, len)
    }

    pub fn data_to_read(&self, position: u64, len: usize) -> NonNull<[u8]> {
        let data = self.data(position, len);
        self.0.touch(data.as_ptr().cast(), len, Access::Read);
        data
    }

    pub fn data_to_write(&self, position: u64, len: usize) -> NonNull<[u8]> {
        let data = self.data(position, len);
        self.0.touch(data.as_ptr().cast(), len, Access::Write);
        data
    }
}

impl Memory {
    fn new(capacity: usize) -> Self {
        let part = if capacity < PAGE { RING_PART } else { PAGE };
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping disturbs nothing. Unlike the heap's, its pages are free until used.
        let data =
            unsafe { mmap_anonymous(ptr::null_mut(), 2 * capacity, access, MapFlags::PRIVATE) };
        Self {
            counters: Counters::default(),
            capacity,
            data: NonNull::new(data.unwrap().cast()).unwrap(),
            parts: (0..capacity / part).map(|_| UnsafeCell::new(())).collect(),
        }
    }

    /// Does nothing unless the bytes lie in this memory.
    fn touch(&self, start: *const u8, len: usize, access: Access) {
        let offset = start.addr().wrapping_sub(self.data.addr().get());
        let part = self.capacity / self.parts.len();
        if offset >= 2 * self.capacity || len == 0 || part == PAGE && !WATCHES_POOLS.get() {
            return;
        }
        for index in offset / part..(offset + len).div_ceil(part) {
            let cell = &self.parts[index % self.parts.len()];
            match access {
                Access::Read => cell.with(drop),
                Access::Write => cell.with_mut(drop),
            }
        }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: `new` mapped this range, and nothing uses it any more.
        unsafe { munmap(self.data.as_ptr().cast(), 2 * self.capacity) }.unwrap();
    }
}
