//! The process's own mappings: pinned memory, and the ranges that stand for the arenas.

use std::ops::Range;
use std::sync::OnceLock;
use std::{io, ptr};

use evenbeat_core::device::{DeviceAddr, Extent};

use super::thread;
use crate::error::{AttachError, Error};

const ANONYMOUS: i32 = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
const READ_WRITE: i32 = libc::PROT_READ | libc::PROT_WRITE;
/// The search for what is in the arena's way stops at ranges of this size.
const GRANULE: u64 = 1 << 20;

static RESERVED: OnceLock<io::Result<Reservation>> = OnceLock::new();

/// The arenas' addresses, kept free of host memory so that a pointer says which side it is on.
pub(crate) struct Reservation {
    arenas: Vec<Extent>,
    /// Where the process had something already, in order. No allocation may lie here.
    taken: Vec<Range<u64>>,
}

impl Reservation {
    /// Reserves the ranges for the life of the process. A forked child inherits them.
    pub(crate) fn of(mut arenas: Vec<Extent>) -> Result<&'static Self, Error> {
        arenas.sort_by_key(|arena| arena.addr);
        let problem = match RESERVED.get_or_init(|| Self::new(&arenas)) {
            Ok(reserved) if reserved.arenas == arenas => return Ok(reserved),
            Ok(_) => AttachError::AddressesTaken,
            Err(_) if arenas.last().is_some_and(|it| is_too_high(it.addr.offset(it.len))) => {
                AttachError::AddressesTooHigh
            }
            Err(error) => AttachError::Reserve(error.into()),
        };
        Err(problem.into())
    }

    /// The one that the process has made, if any.
    pub(crate) fn current() -> Option<&'static Self> {
        RESERVED.get()?.as_ref().ok()
    }

    /// Whether this is part of an arena, and no host memory shares an address with it.
    pub(crate) fn is_clear(&self, extent: Extent) -> bool {
        self.arenas.iter().any(|arena| arena.contains(extent)) && self.collision(extent).is_none()
    }

    /// The first range of host memory that shares an address with this one.
    pub(crate) fn collision(&self, extent: Extent) -> Option<&Range<u64>> {
        let next = self.taken.partition_point(|taken| taken.end <= extent.addr.0);
        self.taken.get(next).filter(|taken| taken.start < extent.addr.0 + extent.len)
    }

    /// Puts zeroed host memory at the whole pages that start at `extent`, or takes it away.
    ///
    /// # Safety
    ///
    /// Nothing uses what is at those pages now.
    pub(crate) unsafe fn back(&self, extent: Extent, backed: bool) -> Result<(), Error> {
        if !self.is_clear(extent) {
            return Err(Error::NoBuffer);
        }
        let (access, flags) =
            if backed { (READ_WRITE, 0) } else { (libc::PROT_NONE, libc::MAP_NORESERVE) };
        // SAFETY: the pages are part of the reservation, and unused.
        unsafe { mmap(extent, access, flags | libc::MAP_FIXED) }.map_err(|_| Error::OutOfMemory)?;
        Ok(())
    }

    fn new(arenas: &[Extent]) -> io::Result<Self> {
        let mut reservation = Self { arenas: arenas.into(), taken: Vec::new() };
        arenas.iter().try_for_each(|&arena| reservation.claim(arena))?;
        Ok(reservation)
    }

    fn claim(&mut self, extent: Extent) -> io::Result<()> {
        let flags = libc::MAP_NORESERVE | libc::MAP_FIXED_NOREPLACE;
        // SAFETY: this mapping replaces nothing.
        match unsafe { mmap(extent, libc::PROT_NONE, flags) } {
            Ok(addr) if addr == extent.addr => return Ok(()),
            // SAFETY: an old kernel took the address for a hint, and nothing knows the new one.
            Ok(addr) => unsafe { unmap_at(Extent { addr, ..extent }) },
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            Err(error) => return Err(error),
        }
        if extent.len <= GRANULE {
            let joined = self.taken.pop_if(|last| last.end == extent.addr.0);
            let start = joined.map_or(extent.addr.0, |last| last.start);
            self.taken.push(start..extent.addr.0 + extent.len);
            return Ok(());
        }
        let half = (extent.len / 2).next_multiple_of(page_bytes());
        self.claim(Extent { len: half, ..extent })?;
        self.claim(Extent { addr: extent.addr.offset(half), len: extent.len - half })
    }
}

pub(crate) fn page_bytes() -> u64 {
    // SAFETY: this reads a constant of the system.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as u64 }
}

/// New zeroed memory. A spare page on each side keeps its ends from being another buffer's too.
pub(crate) fn map(len: u64) -> Result<Extent, Error> {
    let whole = Extent { addr: DeviceAddr(0), len: len.saturating_add(2 * page_bytes()) };
    // SAFETY: a mapping at an address of the kernel's choice disturbs nothing.
    let addr = unsafe { mmap(whole, READ_WRITE, 0) }.map_err(|_| Error::OutOfMemory)?;
    Ok(Extent { addr: addr.offset(page_bytes()), len })
}

/// # Safety
///
/// The extent came from [`map`], and nothing uses it any more.
pub(crate) unsafe fn unmap(extent: Extent) {
    let page = page_bytes();
    // SAFETY: the caller's promise.
    unsafe {
        unmap_at(Extent { addr: DeviceAddr(extent.addr.0 - page), len: extent.len + 2 * page })
    }
}

/// Puts new zeroed memory at a range, and says whether the process had nothing there.
pub(crate) fn map_at(extent: Extent) -> Result<bool, Error> {
    // SAFETY: this mapping replaces nothing.
    match unsafe { mmap(extent, READ_WRITE, libc::MAP_FIXED_NOREPLACE) } {
        Ok(addr) if addr == extent.addr => return Ok(true),
        // SAFETY: an old kernel took the address for a hint, and nothing knows the new one.
        Ok(addr) => unsafe { unmap_at(Extent { addr, ..extent }) },
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
        Err(_) => return Err(Error::OutOfMemory),
    }
    Ok(false)
}

/// Whether the system has no such address, as opposed to no room.
fn is_too_high(addr: DeviceAddr) -> bool {
    let can_map = |addr| {
        let page = pages_around(Extent { addr, len: 1 });
        // SAFETY: nothing knows the new page.
        map_at(page).map(|is_new| is_new.then(|| unsafe { unmap_at(page) })).is_ok()
    };
    !can_map(addr) && can_map(DeviceAddr(1 << 32))
}

/// The whole pages that a range touches.
pub(crate) fn pages_around(extent: Extent) -> Extent {
    let skipped = extent.addr.0 % page_bytes();
    let len = extent.len.saturating_add(skipped + page_bytes() - 1) / page_bytes() * page_bytes();
    Extent { addr: DeviceAddr(extent.addr.0 - skipped), len }
}

/// Reads memory that the program may have unmapped, as far as it is there. Says whether all was.
pub(crate) fn read_if_mapped(from: DeviceAddr, into: &mut [u8]) -> bool {
    let local = libc::iovec { iov_base: into.as_mut_ptr().cast(), iov_len: into.len() };
    let remote = libc::iovec { iov_base: pointer(from).cast(), ..local };
    // The calling thread names the process, since the first thread may have ended.
    // SAFETY: the system checks the source, and `into` has room.
    let read = unsafe { libc::process_vm_readv(thread::id(), &local, 1, &remote, 1, 0) };
    if read >= 0 || io::Error::last_os_error().raw_os_error() == Some(libc::EFAULT) {
        return read == into.len() as isize;
    }
    // A sandbox forbids the call.
    let is_there = is_mapped(Extent { addr: from, len: into.len() as u64 });
    if is_there {
        // SAFETY: the memory was there just now.
        unsafe { pointer(from).copy_to_nonoverlapping(into.as_mut_ptr(), into.len()) };
    }
    is_there
}

/// Whether whole pages are mapped, and the first can be read.
pub(crate) fn is_readable(pages: Extent) -> bool {
    is_mapped(pages) && read_if_mapped(pages.addr, &mut [0])
}

/// Whether the process has memory at every page of a range.
pub(crate) fn is_mapped(extent: Extent) -> bool {
    let Extent { addr: start, len } = pages_around(extent);
    // SAFETY: an asynchronous `msync` changes nothing, and fails on a range with holes.
    unsafe { libc::msync(pointer(start).cast(), len as usize, libc::MS_ASYNC) == 0 }
}

/// Host and GPU memory share one space of addresses, so one type serves for both.
pub(crate) fn pointer(addr: DeviceAddr) -> *mut u8 {
    ptr::with_exposed_provenance_mut(addr.0 as usize)
}

pub(crate) fn address(pointer: *const u8) -> DeviceAddr {
    DeviceAddr(pointer.expose_provenance() as u64)
}

unsafe fn mmap(extent: Extent, access: i32, flags: i32) -> io::Result<DeviceAddr> {
    let at = pointer(extent.addr).cast();
    let len = extent.len as usize;
    // SAFETY: the caller answers for whatever the flags let this replace.
    match unsafe { libc::mmap(at, len, access, flags | ANONYMOUS, -1, 0) } {
        libc::MAP_FAILED => Err(io::Error::last_os_error()),
        mapped => Ok(address(mapped.cast())),
    }
}

/// # Safety
///
/// Nothing uses the pages any more.
pub(crate) unsafe fn unmap_at(extent: Extent) {
    // SAFETY: the caller answers for nothing using the pages.
    unsafe { libc::munmap(pointer(extent.addr).cast(), extent.len as usize) };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_mapping_ends_where_another_starts() {
        let all = [(); 8].map(|()| map(GRANULE).unwrap());
        assert!(
            all.iter().all(|one| all.iter().all(|other| one.addr.offset(one.len) != other.addr))
        );
    }

    #[test]
    fn only_an_address_that_no_process_can_have_is_too_high() {
        let own = map(GRANULE).unwrap().addr;
        let all = [own, DeviceAddr(0x2c00_0000_0000), DeviceAddr(1 << 60)];
        assert_eq!(all.map(is_too_high), [false, false, true]);
    }

    #[test]
    fn a_reservation_goes_round_what_the_process_has() {
        let arena = Extent { addr: DeviceAddr(0x2b00_0000_0000), len: 64 * GRANULE };
        let part = |start, len| Extent { addr: arena.addr.offset(start), len };
        let own = part(10 * GRANULE, page_bytes());
        // SAFETY: this replaces nothing, and the byte is within it.
        unsafe { pointer(mmap(own, READ_WRITE, libc::MAP_FIXED_NOREPLACE).unwrap()).write(7) };
        let reservation = Reservation::new(&[arena]).unwrap();
        assert!(is_mapped(part(11 * GRANULE, 53 * GRANULE)));
        assert!(reservation.is_clear(part(0, 10 * GRANULE)));
        assert!(!reservation.is_clear(part(0, 10 * GRANULE + 1)));
        assert!(reservation.is_clear(part(11 * GRANULE, GRANULE)));
        // SAFETY: the first is refused, and the second reads the byte written above.
        unsafe {
            assert_eq!(reservation.back(own, true), Err(Error::NoBuffer));
            assert_eq!(pointer(own.addr).read(), 7);
        }
    }
}
