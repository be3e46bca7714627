//! A ring's memory, no larger than was asked for, and with each touch of it shown to loom.

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::{Arc, Weak};

use loom::cell::UnsafeCell;

use crate::ring::Counters;

/// Loom watches the memory in parts of this size.
const PART: usize = size_of::<u128>();

thread_local! {
    /// The size and memory of the latest ring. A model opens both ends before it makes another.
    static LATEST: RefCell<(usize, Weak<Memory>)> = RefCell::default();
}

pub struct Mapping(Arc<Memory>);

struct Memory {
    counters: Counters,
    /// Twice the capacity, so that a message that wraps round has somewhere to go.
    data: Vec<Cell<u128>>,
    parts: Vec<UnsafeCell<()>>,
}

// SAFETY: loom runs all threads of a model in turn, on one thread of the system.
unsafe impl Sync for Memory {}

impl Mapping {
    pub fn create_file(capacity: usize) -> io::Result<OwnedFd> {
        LATEST.set((capacity / PART, Weak::new()));
        File::open("/dev/null").map(OwnedFd::from)
    }

    pub fn map(_: BorrowedFd<'_>) -> io::Result<Self> {
        Ok(Self(LATEST.with_borrow_mut(|(len, latest)| {
            let memory = latest.upgrade().unwrap_or_else(|| {
                let parts = (0..*len).map(|_| UnsafeCell::new(())).collect();
                let data = vec![Cell::new(0); 2 * *len];
                Arc::new(Memory { counters: Counters::default(), data, parts })
            });
            *latest = Arc::downgrade(&memory);
            memory
        })))
    }

    pub fn populate(&self, _: usize) {}

    pub fn capacity(&self) -> usize {
        self.0.parts.len() * PART
    }

    pub fn counters(&self) -> *const Counters {
        &self.0.counters
    }

    /// Either end may write what it is given, so each touch counts as a write.
    pub fn data(&self, position: u64, len: usize) -> *mut u8 {
        let first = position as usize % self.capacity() / PART;
        let touched = self.0.parts.iter().cycle().skip(first).take(len.div_ceil(PART));
        touched.for_each(|part| part.with_mut(drop));
        self.0.data[first..].as_ptr().cast_mut().cast()
    }
}
