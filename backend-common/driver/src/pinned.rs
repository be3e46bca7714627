//! Pinned host memory, as a value that can move between threads.

use std::ptr::NonNull;

/// Owns the right to touch one allocation from [`Driver::pin`](crate::Driver::pin), and wipes it
/// when dropped.
pub(crate) struct Pinned(NonNull<[u8]>);

// SAFETY: it is the only way to a reference to its memory, which belongs to no thread.
unsafe impl Send for Pinned {}

impl Pinned {
    /// Fills the memory with zeros.
    ///
    /// # Safety
    ///
    /// The memory stays valid until this is dropped, and no other reference to it is made. No DMA
    /// uses it while a borrow from [`as_mut`](AsMut::as_mut) lasts.
    pub(crate) unsafe fn new(memory: NonNull<[u8]>) -> Self {
        // SAFETY: the caller says that the memory is valid and unshared.
        unsafe { memory.cast::<u8>().write_bytes(0, memory.len()) };
        Self(memory)
    }
}

impl AsMut<[u8]> for Pinned {
    fn as_mut(&mut self) -> &mut [u8] {
        // SAFETY: `new` initialised the memory, and its caller keeps everything else away from it.
        unsafe { self.0.as_mut() }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // A GPU that has hung may never be seen to finish its DMA, so this makes no reference.
        for offset in 0..self.0.len() {
            // SAFETY: the byte is within the memory, which is still valid.
            unsafe { self.0.cast::<u8>().add(offset).write_volatile(0) };
        }
    }
}
