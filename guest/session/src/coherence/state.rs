//! The state of one GPU's coherence, and the streams that its pushes and pulls go in.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use evenbeat_core::device::{DeviceAddr, DeviceInfo, GpuId, Patch};
use evenbeat_core::failure::Failure;
use evenbeat_core::order::StreamKind;
use evenbeat_core::program::{Op, Point, StreamId};

use super::holds::Holds;
use super::mirror::Mirrors;
use super::workspace::Workspace;
use crate::channel::{Admitted, Channel};
use crate::error::Error;
use crate::host::HostState;
use crate::os::lock;

/// A kernel that never pauses in its writing is left alone until this much time and this many
/// rounds have both passed.
const UNSTABLE_LIMIT: (Duration, u32) = (Duration::from_secs(3), 4);
const LONGEST_ROUND: Duration = Duration::from_secs(60);

/// Keeps the shared blocks of one GPU coherent. Its methods lie in this module's siblings, by job.
pub(crate) struct Coherence {
    pub(super) gpu: GpuId,
    /// The size of the GPU's pages, or zero if they cannot move.
    pub(super) page_bytes: u64,
    /// The memory traffic that it can preempt its kernels for.
    pub(super) preemption_bytes: u64,
    pub(super) channel: Arc<Channel>,
    pub(super) host: Arc<HostState>,
    /// Whether any block has been shared. Until then, no call needs to take a lock here.
    pub(super) used: AtomicBool,
    /// Taken before the channel's state. It is held through each round trip of a pull.
    pub(super) sync: Mutex<SyncState>,
    /// Taken before `sync`.
    pub(super) pending_downloads: Mutex<PendingDownloads>,
}

/// Who may have seen or made a part of a change.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Intruder {
    Thread,
    Writer,
    Hidden,
}

/// Downloads that were enqueued before their buffer was shared, and so go to the host's copy.
#[derive(Default)]
pub(super) struct PendingDownloads {
    /// The last host function that waits for some and then pushes.
    pub(super) last: Option<Point>,
    /// How far into each stream those functions wait.
    pub(super) awaited: BTreeMap<StreamId, u64>,
}

/// All that a push or a pull reads and changes.
#[derive(Default)]
pub(super) struct SyncState {
    /// The ordinary stream of pushes and pulls, and the urgent one.
    pub(super) streams: [Option<StreamId>; 2],
    /// The last operation in those streams that changed anything on the GPU.
    pub(super) last: Option<Point>,
    pub(super) holds: Holds,
    pub(super) mirrors: Mirrors,
    pub(super) guards: super::guards::Guards,
    /// There is one while there are mirrors or guards.
    pub(super) workspace: Option<Workspace>,
    /// The last upload that reads a shadow in place.
    pub(super) shadow_upload: Option<Point>,
    pub(super) fetched: Fetched,
    /// The *writers*: in each stream, the last operation whose writes the host may still lack.
    pub(super) writers: BTreeMap<StreamId, u64>,
    /// Writers that have had their push, and are not yet in their streams.
    pub(super) enqueuing: usize,
    /// How many writers there have ever been.
    pub(super) enqueued: u64,
    /// Whether the thread of the background exchange is running.
    pub(super) exchanging: bool,
    /// How often the host has been brought up to date.
    pub(super) pulls: u64,
}

/// Changes that the GPU's shadows have, and that the host has yet to be shown.
#[derive(Default)]
pub(super) struct Fetched {
    /// Normalized. Each differs from the host's shadow in just the bytes of its masks.
    pub(super) patches: Vec<Patch>,
    /// About how many lines the next first and second scans will find.
    pub(super) expected: [u32; 2],
    pub(super) unstable: Option<Unstable>,
    /// The lines that have been fetched since a first scan last had room for all.
    pub(super) overflowed: u64,
}

/// The rounds in a row that have not seen memory at one moment.
#[derive(Clone, Copy)]
pub(super) struct Unstable {
    latest: Instant,
    rounds: u32,
    /// What they took, without long gaps in which nobody looked.
    time: Duration,
}

impl Fetched {
    /// Counts such a round, and gives the time of them all.
    pub(super) fn note_unstable(&mut self) -> Duration {
        let latest = Instant::now();
        let (rounds, time) = self.unstable.map_or((1, Duration::ZERO), |so_far| {
            (
                so_far.rounds.saturating_add(1),
                so_far.time + (latest - so_far.latest).min(LONGEST_ROUND),
            )
        });
        self.unstable = Some(Unstable { latest, rounds, time });
        time
    }

    /// Their time, if it is now worth holding kernels still.
    pub(super) fn overdue(&self) -> Option<Duration> {
        let (time, rounds) = UNSTABLE_LIMIT;
        self.unstable.filter(|it| it.time >= time && it.rounds >= rounds).map(|it| it.time)
    }
}

impl Coherence {
    pub(crate) fn new(
        channel: Arc<Channel>,
        host: Arc<HostState>,
        gpu: GpuId,
        info: &DeviceInfo,
    ) -> Self {
        Self {
            gpu,
            page_bytes: info.page_bytes,
            preemption_bytes: info.preemption_bytes,
            channel,
            host,
            used: AtomicBool::new(false),
            sync: Mutex::default(),
            pending_downloads: Mutex::default(),
        }
    }

    /// Lets go of all host memory, once the session has failed.
    pub(crate) fn abandon(&self) {
        lock(&self.sync).mirrors = Mirrors::default();
    }

    /// Whether the GPU may have changes that the host has yet to take.
    pub(crate) fn may_have_changes(&self) -> Result<bool, Error> {
        Ok(self.lock_if_used()?.is_some_and(|sync| sync.may_have_changes()))
    }

    /// Appends an operation after all pushes and pulls so far.
    pub(super) fn append(&self, sync: &mut SyncState, op: Op) -> Result<Point, Error> {
        let point = self.admit(sync, false)?.append(op);
        Ok(*sync.last.insert(point))
    }

    /// Gives the stream for the next push or pull, ordered after all earlier ones. That is the
    /// urgent stream if `is_urgent` or while kernels run, since it gets past them. Otherwise it is
    /// the ordinary one, which is faster.
    pub(super) fn admit(
        &self,
        sync: &mut SyncState,
        is_urgent: bool,
    ) -> Result<Admitted<'_>, Error> {
        let mut state = self.channel.state()?;
        let is_urgent =
            is_urgent || sync.enqueuing > 0 || sync.writers().any(|it| !state.order.is_settled(it));
        let stream = match &mut sync.streams[usize::from(is_urgent)] {
            Some(stream) => *stream,
            none if is_urgent => *none.insert(state.order.create_urgent_stream(self.gpu)?),
            none => *none.insert(state.order.create_stream(self.gpu, StreamKind::NonBlocking)?),
        };
        drop(state);
        if let Some(last) = sync.last.filter(|last| last.stream != stream) {
            drop(self.channel.order(|order, emit| order.wait(stream, last, emit))?);
        }
        self.channel.admit(stream)
    }

    /// Fails the process, since both sides have changed the word at a host address.
    pub(super) fn fail_for_conflict(&self, word: DeviceAddr) -> Error {
        self.channel.fail(Failure::HostMemory(format!(
            "a kernel changed the word at {word:?} while the host or another GPU changed it too, so an \
             update would be lost. A remote GPU has no atomics in common with its host: give each side \
             a word of its own, or wait for the kernel first"
        )))
    }

    /// Fails the process, since somebody could not be kept out of memory while something happened.
    pub(super) fn fail_for_intruder(&self, intruder: Intruder, happened: &str) -> Error {
        let (who, advice) = match intruder {
            Intruder::Thread => (
                "a thread ran",
                "It could not be stopped, since a debugger is attached or the system refuses ptrace. \
                 Use pinned memory or whole pages of private memory, and let no thread block SIGSEGV \
                 or SIGURG. If another process maps that memory, have it call prctl(PR_SET_PTRACER, \
                 PR_SET_PTRACER_ANY)",
            ),
            Intruder::Writer => (
                "another process or a device kept writing",
                "Let it pause, or have it write memory that no kernel reaches and copy that",
            ),
            Intruder::Hidden => (
                "a process that /proc does not show had the memory mapped",
                "Run it as this user and in this PID namespace, or have kernels write GPU memory and \
                 copy that",
            ),
        };
        self.channel.fail(Failure::HostMemory(format!(
            "{who} while {happened}, so a flag might come before its data. {advice}"
        )))
    }

    /// The state, or `None` if no block has ever been shared.
    pub(super) fn lock_if_used(&self) -> Result<Option<MutexGuard<'_, SyncState>>, Error> {
        self.channel.check_not_forked()?;
        Ok(self.used.load(Ordering::Acquire).then(|| lock(&self.sync)))
    }
}

impl SyncState {
    /// The streams that are not the program's.
    pub(super) fn own_streams(&self) -> [Option<StreamId>; 3] {
        [self.streams[0], self.streams[1], self.holds.stream()]
    }

    pub(super) fn has_writers(&self) -> bool {
        self.enqueuing > 0 || !self.writers.is_empty()
    }

    pub(super) fn may_have_changes(&self) -> bool {
        self.has_writers() && self.has_scans()
    }

    pub(super) fn writers(&self) -> impl Iterator<Item = Point> {
        self.writers.iter().map(|(&stream, &count)| Point { stream, count })
    }

    /// Notes that the host has all that was written up to these points.
    pub(super) fn forget_writers(&mut self, seen: &[Point]) {
        self.writers.retain(|&stream, &mut count| !seen.contains(&Point { stream, count }));
    }
}

pub(super) fn extend_to(ends: &mut BTreeMap<StreamId, u64>, point: Point) {
    let count = ends.entry(point.stream).or_default();
    *count = point.count.max(*count);
}
