//! Has Linux 6.7 mark the pages that are written.
//!
//! It write-protects pages so that a write, by the program or by a system call, only marks them. One
//! request then lists the marked pages and protects them again, by a walk of the page tables.

use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use evenbeat_core::device::{DeviceAddr, Extent};

// From `linux/userfaultfd.h` and `linux/fs.h`. Each request takes an array of 64-bit fields.
const UFFD_USER_MODE_ONLY: i32 = 1;
const UFFD_API: u64 = 0xaa;
const UFFD_FEATURE_WP_UNPOPULATED: u64 = 1 << 13;
const UFFD_FEATURE_WP_ASYNC: u64 = 1 << 15;
const UFFDIO_REGISTER_MODE_WP: u64 = 2;
const UFFDIO_API: libc::Ioctl = libc::_IOWR::<[u64; 3]>(0xaa, 0x3f);
const UFFDIO_REGISTER: libc::Ioctl = libc::_IOWR::<[u64; 4]>(0xaa, 0);
const UFFDIO_UNREGISTER: libc::Ioctl = libc::_IOR::<[u64; 2]>(0xaa, 1);
const PAGEMAP_SCAN: libc::Ioctl = libc::_IOWR::<[u64; 12]>(b'f' as u32, 16);
const PM_SCAN_WP_MATCHING: u64 = 1;
const PM_SCAN_CHECK_WPASYNC: u64 = 2;
const PAGE_IS_WRITTEN: u64 = 2;

/// The runs of pages that one request can list.
const RUNS: usize = 256;

pub(crate) struct WriteMarks {
    faults: OwnedFd,
    pagemap: File,
}

impl WriteMarks {
    /// `None` where the system has no such thing, or forbids it.
    pub(crate) fn open() -> Option<Self> {
        // The flag is what lets any user have one. No fault is ever reported to it anyway.
        // SAFETY: the call takes only flags.
        let fd =
            unsafe { libc::syscall(libc::SYS_userfaultfd, libc::O_CLOEXEC | UFFD_USER_MODE_ONLY) };
        // SAFETY: the descriptor is new, and so ours.
        let faults = (fd >= 0).then(|| unsafe { OwnedFd::from_raw_fd(fd as i32) })?;
        let features = UFFD_FEATURE_WP_ASYNC | UFFD_FEATURE_WP_UNPOPULATED;
        request(&faults, UFFDIO_API, &mut [UFFD_API, features, 0])?;
        Some(Self { faults, pagemap: File::open("/proc/self/pagemap").ok()? })
    }

    /// Starts to mark the writes to whole pages of private memory.
    pub(crate) fn watch(&self, pages: Extent) -> Option<()> {
        let mut register = [pages.addr.0, pages.len, UFFDIO_REGISTER_MODE_WP, 0];
        request(&self.faults, UFFDIO_REGISTER, &mut register)?;
        self.scan(pages, drop)
    }

    pub(crate) fn forget(&self, pages: Extent) {
        request(&self.faults, UFFDIO_UNREGISTER, &mut [pages.addr.0, pages.len]);
    }

    /// Visits the runs of written pages, and protects them again.
    pub(crate) fn scan(&self, pages: Extent, mut visit: impl FnMut(Extent)) -> Option<()> {
        let mut runs = [[0_u64; 3]; RUNS];
        let mut start = pages.addr.0;
        let end = start + pages.len;
        while start < end {
            let flags = PM_SCAN_WP_MATCHING | PM_SCAN_CHECK_WPASYNC;
            let list = runs.as_mut_ptr().expose_provenance() as u64;
            let written = PAGE_IS_WRITTEN;
            let mut scan = [96, flags, start, end, 0, list, RUNS as u64, 0, 0, written, 0, written];
            let count = request(&self.pagemap, PAGEMAP_SCAN, &mut scan)?;
            for &[first, last, _] in &runs[..count] {
                visit(Extent { addr: DeviceAddr(first), len: last - first });
            }
            // Where the walk stopped.
            start = scan[4];
        }
        Some(())
    }
}

fn request(file: &impl AsRawFd, request: libc::Ioctl, fields: &mut [u64]) -> Option<usize> {
    // SAFETY: each caller passes the fields that its request takes, and room where one points.
    usize::try_from(unsafe { libc::ioctl(file.as_raw_fd(), request, fields.as_mut_ptr()) }).ok()
}
