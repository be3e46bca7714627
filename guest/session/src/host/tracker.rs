//! Finds the pages that the host has written, without reading them.
//!
//! A scan of their [marks](crate::os::write_marks) costs by what is watched. So for much memory a
//! [quick](Look::Quick) look mostly makes none, unless the process has had a page fault.
//!
//! Another process can write with `process_vm_writev`, as MPI's ranks do to each other. That is no
//! fault of ours, so only a thorough look is sure to find it. That scans unless no process on the
//! machine has had a fault.
//!
//! A device that writes to memory passes the page tables by. So tracking ends for good in a process
//! that has pinned pages for one, or reads files with `O_DIRECT`.

use std::collections::BTreeMap;
use std::fs;
use std::mem::MaybeUninit;
use std::time::{Duration, Instant};

use evenbeat_core::device::{DeviceAddr, Extent, GpuId};

use crate::os::address_space::page_bytes;
use crate::os::write_marks::WriteMarks;

/// Scanning this many bytes takes about as long as comparing one.
const SCAN_SPEEDUP: u64 = 256;
/// A look that costs no more than comparing this much is always thorough.
const CHEAP_BYTES: u64 = 128 << 10;
/// The bytes of cost that a microsecond pays for, which keeps thorough looks to a tenth of the time.
const BYTES_A_MICROSECOND: u64 = 1024;
/// Another process's write marks its pages first, and may fill them after they are protected again. So
/// they count as written for this long.
const FILLING_TIME: Duration = Duration::from_secs(10);
/// That would slow a program which writes much itself. So if a block has more than this much, and our
/// own faults account for all of it, its pages count for only this long.
const OWN_FILLING: (u64, Duration) = (64 << 10, Duration::from_millis(20));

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
    /// Opened when first needed. It holds `None` if there is to be no tracking.
    marks: Option<Option<WriteMarks>>,
    /// As it was before the last look.
    usage: Usage,
    all_faults: AllFaults,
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

/// The machine's count of page faults. Linux counts one before the write that caused it goes on.
#[derive(Default)]
struct AllFaults {
    last: Option<u64>,
    /// Whether it has been seen to change. A container may show a copy that never does.
    is_live: bool,
}

struct Watched {
    pages: Extent,
    /// For each GPU that has the block, the written pages that it has yet to be told of.
    unreported: BTreeMap<GpuId, Vec<Extent>>,
    /// The runs that another process may still be filling, by start and length.
    filling: BTreeMap<(DeviceAddr, u64), Filling>,
}

struct Filling {
    found: Instant,
    /// Whether more pages were marked than we had faults.
    is_foreign: bool,
}

impl Tracker {
    /// Starts to note, for a GPU, the writes to whole pages of private memory, if it can.
    pub(crate) fn watch(&mut self, block: DeviceAddr, pages: Extent, gpu: GpuId) {
        let open = || WriteMarks::open().filter(|_| !has_pinned_pages() && !reads_directly());
        let Some(marks) = self.marks.get_or_insert_with(open) else { return };
        if !self.watched.contains_key(&block) && marks.watch(pages).is_none() {
            return;
        }
        let new = Watched { pages, unreported: BTreeMap::new(), filling: BTreeMap::new() };
        self.watched.entry(block).or_insert(new).unreported.insert(gpu, Vec::new());
    }

    pub(crate) fn forget(&mut self, block: DeviceAddr) {
        if let (Some(watched), Some(Some(marks))) = (self.watched.remove(&block), &self.marks) {
            marks.forget(watched.pages);
        }
    }

    /// Catches up with the writes so far. Gives the look that it took, which may be more than was
    /// asked.
    pub(crate) fn refresh(&mut self, least: Look) -> Look {
        if self.watched.is_empty() {
            return Look::Thorough;
        }
        let usage = Usage::now();
        let before = std::mem::replace(&mut self.usage, usage);
        let has_faulted = usage.page_faults != before.page_faults;
        let is_due = least == Look::Thorough
            || has_faulted
            || self.due.is_none_or(|due| due <= Instant::now());
        let is_written = is_due && self.look_thoroughly(before);
        // Pinning a page for a device counts as writing it.
        if is_written && has_pinned_pages()
            || usage.blocks_read != before.blocks_read && reads_directly()
        {
            self.watched.clear();
            self.marks = Some(None);
        }
        if is_due { Look::Thorough } else { Look::Quick }
    }

    /// Says whether any page has been marked since the last look, which came after `before`.
    fn look_thoroughly(&mut self, before: Usage) -> bool {
        let Some(Some(marks)) = &self.marks else { return false };
        let now = Instant::now();
        let scanned = self.watched.values().map(|it| it.pages.len).sum::<u64>();
        let is_cheap = scanned / SCAN_SPEEDUP <= CHEAP_BYTES;
        let has_faulted = self.usage.page_faults != before.page_faults;
        let may_be_marked = is_cheap || self.all_faults.may_have_risen() || has_faulted;
        let own_faults = || (Usage::now().page_faults - before.page_faults) as u64;
        let mut is_written = false;
        self.watched.retain(|_, watched| {
            let mut found = Vec::new();
            // A scan fails once the program has put other memory there.
            if may_be_marked && marks.scan(watched.pages, |run| found.push(run)).is_none() {
                return false;
            }
            is_written |= !found.is_empty();
            let pages = found.iter().map(|run| run.len).sum::<u64>() / page_bytes();
            watched.add(&found, now, pages > 0 && pages > own_faults());
            true
        });
        let cost = self.watched.values().map(Watched::cost).sum::<u64>();
        let rest = Duration::from_micros(cost / BYTES_A_MICROSECOND);
        self.due = (cost > CHEAP_BYTES).then(|| Instant::now() + rest);
        is_written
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
    fn add(&mut self, found: &[Extent], now: Instant, is_foreign: bool) {
        let mut filling = std::mem::take(&mut self.filling);
        for run in found {
            let known = filling.entry((run.addr, run.len));
            let known = known.or_insert(Filling { found: now, is_foreign });
            known.is_foreign |= is_foreign;
            known.found = now;
        }
        let is_much = filling.keys().map(|&(_, len)| len).sum::<u64>() > OWN_FILLING.0;
        let is_own = filling.values().all(|it| !it.is_foreign);
        let time = if is_much && is_own { OWN_FILLING.1 } else { FILLING_TIME };
        filling.retain(|&(addr, len), it| {
            self.note(Extent { addr, len });
            now - it.found < time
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

impl AllFaults {
    /// Since the last call.
    fn may_have_risen(&mut self) -> bool {
        let count = |text: String| {
            text.lines().find_map(|line| line.strip_prefix("pgfault "))?.parse::<u64>().ok()
        };
        let now = fs::read_to_string("/proc/vmstat").ok().and_then(count);
        let before = std::mem::replace(&mut self.last, now);
        self.is_live |= before.zip(now).is_some_and(|(before, now)| before != now);
        !self.is_live || now.is_none() || now != before
    }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_marked_page_is_compared_for_long_unless_it_is_one_of_many_of_our_own() {
        let gpu = GpuId(0);
        for (len, is_foreign, lasts) in
            [(4096, false, true), (1 << 20, true, true), (1 << 20, false, false)]
        {
            let pages = Extent { addr: DeviceAddr(1 << 30), len: 1 << 30 };
            let run = Extent { len, ..pages };
            let mut watched = Watched { pages, unreported: [].into(), filling: [].into() };
            let start = Instant::now();
            watched.add(&[run], start, is_foreign);
            let reported = [10, 30, 9_000, 11_000, 11_001].map(|millis| {
                watched.unreported.insert(gpu, Vec::new());
                watched.add(&[], start + Duration::from_millis(millis), false);
                watched.unreported[&gpu] == [run]
            });
            assert_eq!(reported, [true, true, lasts, lasts, false], "{len} {is_foreign}");
        }
    }
}
