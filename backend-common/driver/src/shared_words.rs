//! Pinned memory that kernels write as it is read.

use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};

use evenbeat_core::console::Words;
use evenbeat_core::device::DeviceAddr;

/// Its words, which only atomics touch on the host.
pub struct SharedWords(NonNull<[AtomicU64]>);

impl SharedWords {
    /// Fills the memory with zeros.
    ///
    /// # Safety
    ///
    /// It is a new allocation of that many bytes from [`Driver::pin`](crate::Driver::pin). It is used for
    /// nothing else, and outlasts all use of this.
    pub unsafe fn new(start: NonNull<u8>, bytes: usize) -> Self {
        // SAFETY: the caller says that the memory is that long, and unshared.
        unsafe { start.write_bytes(0, bytes) };
        Self(NonNull::slice_from_raw_parts(start.cast(), bytes / size_of::<u64>()))
    }

    /// Kernels find it at the host's address.
    pub fn addr(&self) -> DeviceAddr {
        DeviceAddr(self.0.addr().get() as u64)
    }

    /// One word.
    pub fn word(&self, index: u64) -> &AtomicU64 {
        // SAFETY: the memory is valid and initialised, and no other reference to it is made.
        unsafe { &self.0.as_ref()[index as usize] }
    }
}

impl Words for SharedWords {
    fn load(&mut self, index: u64) -> u64 {
        self.word(index).load(Ordering::Acquire)
    }

    fn store(&mut self, index: u64, word: u64) {
        self.word(index).store(word, Ordering::Release);
    }
}
