//! Keeps memory that both the host and one GPU's kernels touch coherent.
//!
//! Each such block has a [`mirror`]: a copy on the GPU, and on each side a *twin* that holds what the
//! two last agreed on. So each side finds its own changes, and only those travel. A [`push`] sends
//! the host's, before GPU work that could read them. A [`pull`] fetches the GPU's, after a wait, and
//! [`publish`]es them. Each takes what memory held at one moment and shows it all at once, which keeps
//! the order of writes. A byte that both sides have changed fails the process.
//!
//! Both go in one order through streams of their own, which wait for none of the
//! program's. A [`peek`] in the program's own stream spares most waits that second round trip. While
//! kernels run for long, an [`exchange`] pushes and pulls unasked.

mod exchange;
mod mirror;
mod patches;
mod peek;
mod publish;
mod pull;
mod push;
mod sharing;
mod workspace;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use evenbeat_core::device::{DeviceAddr, GpuId};
use evenbeat_core::failure::Failure;
use evenbeat_core::order::StreamKind;
use evenbeat_core::program::{GpuOp, Op, Point, StreamId};

use self::mirror::Mirrors;
pub(crate) use self::peek::EventPeeks;
use self::pull::Fetched;
pub(crate) use self::sharing::Contents;
use self::workspace::Workspace;
use crate::host::Host;
use crate::link::{Admitted, Link};
use crate::service::say;
use crate::{Error, lock};

/// Each GPU has one.
pub(crate) struct Coherence {
    gpu: GpuId,
    /// The size of the GPU's pages, or zero if they cannot move.
    page_bytes: u64,
    link: Arc<Link>,
    host: Arc<Host>,
    /// Spares a program with no such memory the lock.
    used: AtomicBool,
    /// Whether the user has been told of each way in which the order of writes may not hold.
    warned: [AtomicBool; 2],
    /// Taken before the link's state, and held through each round trip of a pull.
    shared: Mutex<Shared>,
    /// Taken before `shared`.
    arrivals: Mutex<Arrivals>,
}

/// Downloads that were enqueued before their buffer was shared, and so go to the host's copy.
#[derive(Default)]
struct Arrivals {
    /// The last host function that waits for some and then pushes.
    last: Option<Point>,
    /// How far into each stream those functions wait.
    awaited: BTreeMap<StreamId, u64>,
}

#[derive(Default)]
struct Shared {
    /// The ordinary stream of pushes and pulls, and the urgent one.
    streams: [Option<StreamId>; 2],
    /// The last of their operations that changed anything on the GPU.
    last: Option<Point>,
    mirrors: Mirrors,
    /// There is one while there are mirrors.
    workspace: Option<Workspace>,
    /// The last upload that reads a twin in place.
    lent: Option<Point>,
    fetched: Fetched,
    /// The last operation in each stream whose writes the host is not sure to have.
    writers: BTreeMap<StreamId, u64>,
    /// Such operations that have had their push, and have yet to be given their place.
    entering: usize,
    /// All that there have been.
    entered: u64,
    /// Whether the exchange's thread is there.
    exchanging: bool,
    /// How often the host has been brought up to date.
    pulls: u64,
}

/// Whether an operation on the GPU may write shared memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Writes {
    None,
    Any,
}

/// A case in which nothing can tell or keep the order of writes.
#[derive(Clone, Copy)]
enum Disorder {
    RestlessKernel,
    LargeChange,
}

impl Coherence {
    pub(crate) fn new(link: Arc<Link>, host: Arc<Host>, gpu: GpuId, page_bytes: u64) -> Self {
        Self {
            gpu,
            page_bytes,
            link,
            host,
            used: AtomicBool::new(false),
            warned: Default::default(),
            shared: Mutex::default(),
            arrivals: Mutex::default(),
        }
    }

    /// Lets go of all host memory, once the session has failed.
    pub(crate) fn abandon(&self) {
        lock(&self.shared).mirrors = Mirrors::default();
    }

    /// Sends the host's changes, and enqueues an operation that waits for them.
    pub(crate) fn enqueue(
        self: &Arc<Self>,
        stream: StreamId,
        op: GpuOp,
        writes: Writes,
    ) -> Result<Point, Error> {
        let arrived = self.push_after_downloads(stream)?;
        let append = |pushed: Option<Point>| {
            for point in [arrived, pushed].into_iter().flatten() {
                drop(self.link.order(|order, emit| order.wait(stream, point, emit))?);
            }
            Ok(self.link.admit(stream)?.append(Op::Gpu(op)))
        };
        let Some(mut shared) = self.shared()? else { return append(None) };
        self.push(&mut shared)?;
        let last = shared.last;
        if writes == Writes::None {
            drop(shared);
            return append(last);
        }
        // A full stream may be waiting for a host function, which needs the lock.
        shared.entering += 1;
        shared.entered += 1;
        drop(shared);
        let appended = append(last);
        let mut shared = lock(&self.shared);
        shared.entering -= 1;
        if let Ok(point) = appended {
            if shared.mirrors.is_empty() {
                // No pull will, and there is one for each stream that there has ever been.
                let state = self.link.state()?;
                shared
                    .writers
                    .retain(|&stream, &mut count| !state.order.is_settled(Point { stream, count }));
            }
            extend_to(&mut shared.writers, point);
            self.start_exchange(&mut shared);
        }
        appended
    }

    /// Sends the host's changes to kernels that have been launched already, if there are any.
    pub(crate) fn push_to_running(&self) -> Result<(), Error> {
        let Some(mut shared) = self.shared()?.filter(|it| it.has_writers()) else { return Ok(()) };
        self.push(&mut shared)
    }

    /// Sends the host's changes, and waits for them to arrive.
    pub(crate) fn flush(&self) -> Result<(), Error> {
        let Some(mut shared) = self.shared()? else { return Ok(()) };
        self.push(&mut shared)?;
        let last = shared.last;
        drop(shared);
        self.link.settle(last.as_slice())
    }

    /// Whether the GPU may have changes that the host has yet to take.
    pub(crate) fn may_have_changes(&self) -> Result<bool, Error> {
        Ok(self.shared()?.is_some_and(|shared| shared.may_have_changes()))
    }

    /// A point by which all [`Arrivals`] are on the GPU, if a stream's next operation may follow any.
    /// It does not wait for them.
    fn push_after_downloads(self: &Arc<Self>, stream: StreamId) -> Result<Option<Point>, Error> {
        if self.shared()?.is_none() {
            return Ok(None);
        }
        let mut arrivals = lock(&self.arrivals);
        let shared = lock(&self.shared);
        let state = self.link.state()?;
        let late = state.downloads.iter().filter(|&(&host, _)| shared.mirrors.at(host).is_some());
        let ends = late.flat_map(|(_, downloads)| &downloads.ends);
        let new = ends.filter(|&(stream, count)| arrivals.awaited.get(stream) < Some(count));
        let points: Vec<_> = new.map(|(&stream, &count)| Point { stream, count }).collect();
        let pushes = shared.streams;
        drop((shared, state));
        if !points.is_empty() {
            let this = self.clone();
            let awaited = points.clone();
            let push = move |_| drop(this.link.settle(&awaited).and_then(|()| this.flush()));
            let stream = match arrivals.last {
                Some(last) => last.stream,
                None => {
                    self.link.state()?.order.create_stream(self.gpu, StreamKind::NonBlocking)?
                }
            };
            arrivals.last = Some(self.link.admit(stream)?.call(Box::new(push)));
            points.into_iter().for_each(|point| extend_to(&mut arrivals.awaited, point));
        }
        let state = self.link.state()?;
        let Some(last) = arrivals.last.filter(|&last| !state.order.is_settled(last)) else {
            return Ok(None);
        };
        let own = arrivals.awaited.get(&stream).map(|&count| Point { stream, count });
        let follows = own.is_some_and(|own| !state.order.is_settled(own))
            || state.order.leaders(stream)?.into_iter().any(|it| !pushes.contains(&Some(it)));
        Ok(follows.then_some(last))
    }

    /// Appends to the pushes and pulls.
    fn append(&self, shared: &mut Shared, op: Op) -> Result<Point, Error> {
        let point = self.admit(shared, false)?.append(op);
        Ok(*shared.last.insert(point))
    }

    /// The stream for the next push or pull, which follows all so far. While kernels run it is the
    /// urgent one, and if `is_urgent`. The other is faster where there is room for it.
    fn admit(&self, shared: &mut Shared, is_urgent: bool) -> Result<Admitted<'_>, Error> {
        let mut state = self.link.state()?;
        let is_urgent = is_urgent
            || shared.entering > 0
            || shared.writers().any(|it| !state.order.is_settled(it));
        let stream = match &mut shared.streams[usize::from(is_urgent)] {
            Some(stream) => *stream,
            none if is_urgent => *none.insert(state.order.create_urgent_stream(self.gpu)?),
            none => *none.insert(state.order.create_stream(self.gpu, StreamKind::NonBlocking)?),
        };
        drop(state);
        if let Some(last) = shared.last.filter(|last| last.stream != stream) {
            drop(self.link.order(|order, emit| order.wait(stream, last, emit))?);
        }
        self.link.admit(stream)
    }

    /// Fails the process, since both sides have changed the word at a host address.
    fn fail_for_conflict(&self, word: DeviceAddr) -> Error {
        self.link.fail(Failure::HostMemory(format!(
            "a kernel changed the word at {word:?} while the host or another GPU changed it too, so an \
             update would be lost. A remote GPU has no atomics in common with its host: give each side \
             a word of its own, or wait for the kernel first"
        )))
    }

    fn warn(&self, disorder: Disorder) {
        if !self.warned[disorder as usize].swap(true, Ordering::Relaxed) {
            say(match disorder {
                Disorder::RestlessKernel => {
                    "warning: kernels have written host memory for seconds without a pause. Until \
                     they pause, a thread that polls it may see a flag before the flag's data"
                }
                Disorder::LargeChange => {
                    "warning: more host memory changed while a kernel ran than can reach it at once. \
                     If it polls a flag in the midst of those bytes, it may see that before the rest"
                }
            });
        }
    }

    fn shared(&self) -> Result<Option<MutexGuard<'_, Shared>>, Error> {
        self.link.socket.get()?;
        Ok(self.used.load(Ordering::Acquire).then(|| lock(&self.shared)))
    }
}

impl Shared {
    fn has_writers(&self) -> bool {
        self.entering > 0 || !self.writers.is_empty()
    }

    fn may_have_changes(&self) -> bool {
        self.has_writers() && !self.mirrors.is_empty()
    }

    fn writers(&self) -> impl Iterator<Item = Point> {
        self.writers.iter().map(|(&stream, &count)| Point { stream, count })
    }

    /// Notes that the host has all that was written up to these points.
    fn forget_writers(&mut self, seen: &[Point]) {
        self.writers.retain(|&stream, &mut count| !seen.contains(&Point { stream, count }));
    }
}

fn extend_to(ends: &mut BTreeMap<StreamId, u64>, point: Point) {
    let count = ends.entry(point.stream).or_default();
    *count = point.count.max(*count);
}
