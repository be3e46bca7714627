//! The memory of a ring or a pool: one page of counters, then the data. The data is mapped twice
//! in a row, so that a message that wraps round is still contiguous.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
pub(crate) use rustix::param::page_size;

use crate::ulimit::with_file_size;

pub(crate) struct Mapping {
    base: NonNull<u8>,
    capacity: usize,
}

// SAFETY: the mapping belongs to no thread, and this type hands out only raw pointers.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Makes a zeroed file with room for at least `capacity` bytes of data.
    pub(crate) fn create_file(capacity: usize) -> io::Result<OwnedFd> {
        let file = fixed_size_file(capacity)?;
        fs::fcntl_add_seals(&file, SealFlags::SEAL)?;
        Ok(file)
    }

    /// Makes and maps such a file, which can never be written except through this mapping.
    pub(crate) fn create_exclusive(capacity: usize) -> io::Result<(Self, OwnedFd)> {
        let file = fixed_size_file(capacity)?;
        let mapping = Self::map(file.as_fd())?;
        // Linux has this seal since 5.1. Before that, and in a sandbox that accepts it without
        // enforcing it, only `map_read_only` keeps writes out.
        let _ = fs::fcntl_add_seals(&file, SealFlags::FUTURE_WRITE);
        fs::fcntl_add_seals(&file, SealFlags::SEAL)?;
        Ok((mapping, file))
    }

    pub(crate) fn map(file: BorrowedFd<'_>) -> io::Result<Self> {
        Self::map_with(file, ProtFlags::READ | ProtFlags::WRITE)
    }

    pub(crate) fn map_read_only(file: BorrowedFd<'_>) -> io::Result<Self> {
        Self::map_with(file, ProtFlags::READ)
    }

    fn map_with(file: BorrowedFd<'_>, access: ProtFlags) -> io::Result<Self> {
        let page = page_size();
        let can_shrink = !fs::fcntl_get_seals(file).is_ok_and(|it| it.contains(SealFlags::SHRINK));
        let size = usize::try_from(fs::fstat(file)?.st_size).unwrap_or(0);
        let is_sized = size > page && size.is_multiple_of(page) && size <= isize::MAX as usize / 2;
        if can_shrink || !is_sized {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "the file is not a ring"));
        }
        let capacity = size - page;
        let none = ProtFlags::empty();
        let private = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
        let base = unsafe { mm::mmap_anonymous(ptr::null_mut(), size + capacity, none, private) }?;
        let mapping =
            Self { base: NonNull::new(base.cast()).ok_or(io::ErrorKind::OutOfMemory)?, capacity };
        let shared = MapFlags::SHARED | MapFlags::FIXED;
        // SAFETY: all three ranges lie within the reservation just made, which nothing uses yet.
        unsafe {
            mm::mmap(base, size, access, shared, file, 0)?;
            mm::mmap(base.byte_add(size), capacity, access, shared, file, page as u64)?;
            // Rings carry plaintext. Kernels without this advice still work.
            let _ = mm::madvise(base, size + capacity, Advice::LinuxDontDump);
        }
        Ok(mapping)
    }

    /// Maps all that messages of up to `len` bytes can touch. Kernels before 5.14 leave it for
    /// later.
    pub(crate) fn populate(&self, len: usize) {
        let len = page_size() + self.capacity + len.min(self.capacity);
        // SAFETY: the range lies within what `map` reserved, and its bytes do not change.
        let _ = unsafe { mm::madvise(self.counters().cast(), len, Advice::LinuxPopulateWrite) };
    }

    pub(crate) fn capacity(&self) -> usize {
        self.capacity
    }

    /// The page of counters.
    pub(crate) fn counters(&self) -> *mut u8 {
        self.base.as_ptr()
    }

    /// The bytes at a position of the data, which repeats endlessly.
    pub(crate) fn data(&self, position: u64, len: usize) -> NonNull<[u8]> {
        assert!(len <= self.capacity, "one capacity is mapped from any position");
        let offset = page_size() + (position % self.capacity as u64) as usize;
        // SAFETY: the offset lies within the mapping.
        NonNull::slice_from_raw_parts(unsafe { self.base.add(offset) }, len)
    }

    /// The same, for a caller that is about to read them through a reference or a pointer. Loom's
    /// stand-in for this type checks each such access for races.
    pub(crate) fn data_to_read(&self, position: u64, len: usize) -> NonNull<[u8]> {
        self.data(position, len)
    }

    /// The same, for a caller that is about to write them.
    pub(crate) fn data_to_write(&self, position: u64, len: usize) -> NonNull<[u8]> {
        self.data(position, len)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the range that `map` reserved, and every borrow of it has ended.
        let _ = unsafe { mm::munmap(self.counters().cast(), page_size() + 2 * self.capacity) };
    }
}

fn fixed_size_file(capacity: usize) -> io::Result<OwnedFd> {
    let file = fs::memfd_create("evenbeat", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    let size = page_size() + capacity.max(1).next_multiple_of(page_size());
    with_file_size(size as u64, || Ok(fs::ftruncate(&file, size as u64)?))?;
    // Shrinking it would turn the other process's next access into SIGBUS.
    fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW)?;
    Ok(file)
}
