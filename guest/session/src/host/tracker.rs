//! Finds the pages that the host has written, without reading them.
//!
//! Linux 6.7 can write-protect pages so that a write, by the program or by a system call, only
//! clears a mark. One request then lists the pages without the mark and protects them again. It
//! walks the page tables, so for much memory a [quick](Look::Quick) look mostly makes it only if the
//! process has had a page fault.
//!
//! Another process can write with `process_vm_writev`, as MPI's ranks do to each other. That is no
//! fault of ours, so only a thorough look is sure to find it.
//!
//! A device that writes to memory passes the page tables by. So tracking ends for good in a process
//! that has pinned pages for one, or reads files with `O_DIRECT`.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::time::{Duration, Instant};

use evenbeat_core::device::{DeviceAddr, Extent, GpuId};

use crate::os::address_space::page_bytes;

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
/// Scanning this many bytes takes about as long as comparing one.
const SCAN_SPEEDUP: u64 = 256;
/// A look that costs no more than comparing this much is always thorough.
const CHEAP_BYTES: u64 = 128 << 10;
/// The bytes of cost that a microsecond pays for, which keeps thorough looks to a tenth of the time.
const BYTES_A_MICROSECOND: u64 = 1024;
/// Another process's write marks its pages first, and may fill them after they are protected again. So
/// they count as written for this long.
const FILLING_TIME: Duration = Duration::from_millis(20);
/// The same, where no fault of ours can have marked them.
const FOREIGN_FILLING_TIME: Duration = Duration::from_secs(10);

/// What a look at the host's memory must find.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Look {
    /// All that this process has written.
    Quick,
    /// All that any has.
    Thorough,
}

#[derive(Default)]
pub(crate) struct Tracker {
    /// Opened when first needed. It holds `None` where the system has no such thing, or forbids it.
    files: Option<Option<Files>>,
    /// As it was before the last scan.
    usage: Usage,
    /// When the next look is to be thorough, whatever is asked.
    due: Option<Instant>,
    /// By the address of their blocks.
    watched: BTreeMap<DeviceAddr, Watched>,
}

/// The process's counts so far.
#[derive(Clone, Copy, Default)]
struct Usage {
    page_faults: i64,
    blocks_read: i64,
}

struct Files {
    faults: OwnedFd,
    pagemap: File,
}

struct Watched {
    pages: Extent,
    /// For each GPU that has the block, the written pages that it has yet to be told of.
    unreported: BTreeMap<GpuId, Vec<Extent>>,
    /// The runs that another process may still be filling, by start and length, and until when.
    filling: BTreeMap<(DeviceAddr, u64), Instant>,
}

impl Tracker {
    /// Starts to note, for a GPU, the writes to whole pages of private memory, if it can.
    pub(crate) fn watch(&mut self, block: DeviceAddr, pages: Extent, gpu: GpuId) {
        let open = || Files::open().filter(|_| !has_pinned_pages() && !reads_directly());
        let Some(files) = self.files.get_or_insert_with(open) else { return };
        if !self.watched.contains_key(&block) {
            let mut register = [pages.addr.0, pages.len, UFFDIO_REGISTER_MODE_WP, 0];
            if request(&files.faults, UFFDIO_REGISTER, &mut register).is_none()
                || files.scan(pages, drop).is_none()
            {
                return;
            }
        }
        let new = Watched { pages, unreported: BTreeMap::new(), filling: BTreeMap::new() };
        self.watched.entry(block).or_insert(new).unreported.insert(gpu, Vec::new());
    }

    pub(crate) fn forget(&mut self, block: DeviceAddr) {
        if let (Some(Watched { pages, .. }), Some(Some(files))) =
            (self.watched.remove(&block), &self.files)
        {
            request(&files.faults, UFFDIO_UNREGISTER, &mut [pages.addr.0, pages.len]);
        }
    }

    /// Catches up with the writes so far. Gives the look that it took, which may be more than was
    /// asked.
    pub(crate) fn refresh(&mut self, least: Look) -> Look {
        let Some(Some(files)) = self.files.as_ref().filter(|_| !self.watched.is_empty()) else {
            return Look::Thorough;
        };
        let usage = Usage::now();
        let before = std::mem::replace(&mut self.usage, usage);
        let has_faulted = usage.page_faults != before.page_faults;
        let now = Instant::now();
        let is_due =
            least == Look::Thorough || has_faulted || self.due.is_none_or(|due| due <= now);
        let mut is_written = false;
        if is_due {
            // A scan fails once the program has put other memory there.
            self.watched.retain(|_, watched| {
                let mut found = Vec::new();
                let is_there = files.scan(watched.pages, |run| found.push(run)).is_some();
                is_written |= !found.is_empty();
                let is_ours = || has_faulted || Usage::now().page_faults != before.page_faults;
                let is_foreign = !found.is_empty() && !is_ours();
                watched.add(
                    &found,
                    now,
                    if is_foreign { FOREIGN_FILLING_TIME } else { FILLING_TIME },
                );
                is_there
            });
            let cost = self.watched.values().map(Watched::cost).sum::<u64>();
            let rest = Duration::from_micros(cost / BYTES_A_MICROSECOND);
            self.due = (cost > CHEAP_BYTES).then(|| now + rest);
        }
        // Pinning a page for a device counts as writing it.
        if is_written && has_pinned_pages()
            || usage.blocks_read != before.blocks_read && reads_directly()
        {
            self.watched.clear();
            self.files = Some(None);
        }
        if is_due { Look::Thorough } else { Look::Quick }
    }

    /// When the next look is to be thorough.
    pub(crate) fn due(&self) -> Instant {
        self.due.unwrap_or_else(Instant::now)
    }

    /// Has some bytes count as written.
    pub(crate) fn note(&mut self, block: DeviceAddr, pages: Extent) {
        self.watched.entry(block).and_modify(|watched| watched.note(pages));
    }

    /// The pages of a block that are watched for a GPU, and those of them that have been written
    /// since it last asked.
    pub(crate) fn take(&mut self, block: DeviceAddr, gpu: GpuId) -> Option<(Extent, Vec<Extent>)> {
        let watched = self.watched.get_mut(&block)?;
        Some((watched.pages, std::mem::take(watched.unreported.get_mut(&gpu)?)))
    }
}

impl Watched {
    /// Notes the runs that a scan has found, and those that may have been filled since the last.
    fn add(&mut self, found: &[Extent], now: Instant, filling_time: Duration) {
        let mut filling = std::mem::take(&mut self.filling);
        for run in found {
            let until = filling.entry((run.addr, run.len)).or_insert(now);
            *until = (now + filling_time).max(*until);
        }
        filling.retain(|&(addr, len), until| {
            self.note(Extent { addr, len });
            now < *until
        });
        self.filling = filling;
    }

    /// What a thorough look costs, in bytes compared.
    fn cost(&self) -> u64 {
        self.pages.len / SCAN_SPEEDUP + self.filling.keys().map(|&(_, len)| len).sum::<u64>()
    }

    fn note(&mut self, run: Extent) {
        for runs in self.unreported.values_mut() {
            // A GPU that is not in use must not collect them for ever.
            if runs.len() as u64 > self.pages.len / page_bytes() {
                *runs = vec![self.pages];
            }
            if runs.last().is_none_or(|last| !last.contains(run)) {
                runs.push(run);
            }
        }
    }
}

impl Files {
    fn open() -> Option<Self> {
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

    /// Visits the runs of written pages, and protects them again.
    fn scan(&self, pages: Extent, mut visit: impl FnMut(Extent)) -> Option<()> {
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

impl Usage {
    fn now() -> Self {
        let mut usage = MaybeUninit::<libc::rusage>::zeroed();
        // SAFETY: the call fills the structure, and zeros are valid in it too.
        let usage = unsafe {
            libc::getrusage(libc::RUSAGE_SELF, usage.as_mut_ptr());
            usage.assume_init()
        };
        Self { page_faults: usage.ru_minflt + usage.ru_majflt, blocks_read: usage.ru_inblock }
    }
}

/// As RDMA and `io_uring` do.
fn has_pinned_pages() -> bool {
    let status = fs::read("/proc/self/status").unwrap_or_default();
    let is_pinned =
        |line: &str| line.strip_prefix("VmPin:").is_some_and(|size| size.trim() != "0 kB");
    String::from_utf8_lossy(&status).lines().any(is_pinned)
}

fn reads_directly() -> bool {
    let names = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    names.filter_map(|name| name.file_name().to_str()?.parse().ok()).any(|fd| {
        // SAFETY: the call only reads flags, and fails if the descriptor has been closed.
        let flags = unsafe { libc::fcntl(fd, libc::F_GETFL) };
        flags >= 0 && flags & libc::O_DIRECT != 0
    })
}
