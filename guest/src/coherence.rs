//! Keeps memory that both the host and kernels touch coherent at synchronisation points.
//!
//! Each such buffer has a copy on the GPU, and a *twin* on the host that holds what the two last
//! agreed on. A push sends what the host has changed since, before GPU work that could read it. A
//! pull takes what the GPU has changed, after a wait. So the two sides may write different bytes
//! of one buffer at the same time.
//!
//! Both go through one stream of their own, which orders them, and which waits for none of the
//! program's.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use evenbeat_core::device::{DeviceAddr, Extent, Region};
use evenbeat_core::order::StreamKind;
use evenbeat_core::program::{GpuOp, Op, Point, StreamId};

use crate::dormant::Dormant;
use crate::link::Link;
use crate::mirror::Mirror;
use crate::transfer::{Role, Transfer};
use crate::{Error, lock};

/// After a host function, unfinished uploads of up to this size are searched for pointers again.
pub(crate) const SEARCHED_AGAIN: u64 = 64 << 10;

pub(crate) struct Coherence {
    link: Arc<Link>,
    /// Spares a program with no such memory the lock.
    used: AtomicBool,
    /// Taken before the link's state, and held through a pull.
    shared: Mutex<Shared>,
    /// Taken before `shared`.
    arrivals: Mutex<Arrivals>,
    /// A buffer leaves it only under the lock of `shared`.
    pub(crate) dormant: Dormant,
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
    /// The end of the stream that pushes and pulls go through.
    last: Option<Point>,
    mirrors: BTreeMap<DeviceAddr, Mirror>,
    /// The last operation in each stream whose writes no pull is sure to have seen.
    writers: BTreeMap<StreamId, u64>,
    /// Such operations that have had their push, and have yet to be given their place.
    entering: usize,
}

/// The shared buffers that an operation on the GPU may write.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Writes {
    None,
    /// The one at this host address.
    One(DeviceAddr),
    Any,
}

impl Coherence {
    pub(crate) fn new(link: Arc<Link>) -> Self {
        Self {
            link,
            used: AtomicBool::new(false),
            shared: Mutex::default(),
            arrivals: Mutex::default(),
            dormant: Dormant::default(),
        }
    }

    /// Starts to keep host memory and an unused range of GPU memory the same.
    ///
    /// # Safety
    ///
    /// The host memory stays valid until it is [unshared](Self::unshare).
    pub(crate) unsafe fn share(&self, host: Extent, on_gpu: DeviceAddr) -> Result<(), Error> {
        self.used.store(true, Ordering::Release);
        let Some(mut shared) = self.shared()? else { return Ok(()) };
        self.start(&mut shared, host, on_gpu)
    }

    /// Shares memory that has one address on both sides once it is [woken](Self::wake).
    ///
    /// # Safety
    ///
    /// As for [`share`](Self::share).
    pub(crate) unsafe fn share_later(&self, extent: Extent) {
        self.used.store(true, Ordering::Release);
        self.dormant.insert(extent);
    }

    /// Shares whichever of the buffers at these addresses are dormant.
    pub(crate) fn wake(&self, buffers: &[DeviceAddr]) -> Result<(), Error> {
        if buffers.is_empty() {
            return Ok(());
        }
        let Some(mut shared) = self.shared()? else { return Ok(()) };
        buffers.iter().try_for_each(|&addr| self.wake_one(&mut shared, addr).map(drop))
    }

    /// Wakes the buffers that an upload points to, in time for kernels that are running already.
    ///
    /// # Safety
    ///
    /// The region is readable host memory.
    pub(crate) unsafe fn wake_for_upload(&self, source: Region) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        let named = unsafe { self.dormant.named_in_region(source) };
        self.wake(&named)?;
        let running = !named.is_empty() && self.shared()?.is_some_and(|it| it.has_writers());
        if running { self.flush() } else { Ok(()) }
    }

    /// Sends what a host function has changed. It may have put pointers into an upload's source.
    pub(crate) fn after_host_function(&self) -> Result<(), Error> {
        if !self.dormant.is_empty() {
            let state = self.link.state()?;
            let sources = state.transfers.values().filter_map(Transfer::source);
            let small = sources.filter(|source| source.bytes() <= SEARCHED_AGAIN);
            // SAFETY: a transfer's memory is valid while the state holds it.
            let named = small.flat_map(|source| unsafe { self.dormant.named_in_region(source) });
            let named: Vec<_> = named.collect();
            drop(state);
            self.wake(&named)?;
        }
        self.flush()
    }

    pub(crate) fn unshare(&self, host: DeviceAddr) -> Result<(), Error> {
        let Some(mut shared) = self.shared()? else { return Ok(()) };
        self.dormant.remove(host);
        let _mirror = shared.mirrors.remove(&host);
        self.link.settle(shared.last.as_slice())
    }

    /// Sends the host's changes, and enqueues an operation that waits for them.
    pub(crate) fn enqueue(
        self: &Arc<Self>,
        stream: StreamId,
        op: GpuOp,
        writes: Writes,
    ) -> Result<Point, Error> {
        let arrived = self.push_after_downloads()?;
        let append = |pushed: Option<Point>| {
            for point in [arrived, pushed].into_iter().flatten() {
                drop(self.link.order(|order, emit| order.wait(stream, point, emit))?);
            }
            Ok(self.link.admit(stream)?.append(Op::Gpu(op)))
        };
        let Some(mut shared) = self.shared()? else { return append(None) };
        let last = self.push(&mut shared)?;
        if writes == Writes::None {
            drop(shared);
            return append(last);
        }
        for (&host, mirror) in &mut shared.mirrors {
            mirror.written |= [Writes::Any, Writes::One(host)].contains(&writes);
        }
        // A full stream may be waiting for a host function, which needs the lock.
        shared.entering += 1;
        drop(shared);
        let appended = append(last);
        let mut shared = lock(&self.shared);
        shared.entering -= 1;
        if let Ok(point) = appended {
            extend_to(&mut shared.writers, point);
        }
        appended
    }

    /// Sends the host's changes to kernels that have been launched already, if there are any.
    pub(crate) fn push_to_running(&self) -> Result<(), Error> {
        let Some(mut shared) = self.shared()?.filter(|it| it.has_writers()) else { return Ok(()) };
        self.push(&mut shared).map(drop)
    }

    /// Sends the host's changes, and waits for them to arrive.
    fn flush(&self) -> Result<(), Error> {
        let last = self.shared()?.map(|mut shared| self.push(&mut shared)).transpose()?;
        self.link.settle(last.flatten().as_slice())
    }

    /// Takes the GPU's changes. It costs nothing if no work could have made any.
    pub(crate) fn pull(&self) -> Result<(), Error> {
        let Some(mut shared) = self.shared()?.filter(|it| it.has_writers()) else { return Ok(()) };
        let state = self.link.state()?;
        shared
            .writers
            .retain(|&stream, &mut count| !state.order.is_settled(Point { stream, count }));
        drop(state);
        let unfinished = shared.has_writers();
        let Shared { last: Some(last), mirrors, .. } = &mut *shared else { return Ok(()) };
        for mirror in mirrors.values_mut().filter(|mirror| mirror.written) {
            mirror.written = unfinished;
            let Mirror { host, on_gpu, twin, .. } = *mirror;
            let (to, from) =
                (Region::linear(host.addr, host.len), Region::linear(on_gpu, host.len));
            // SAFETY: the lock keeps the mirror, and its twin, for this until it has settled.
            let sink = unsafe { Transfer::new(to, Role::Merge(twin.addr)) };
            *last = self.link.admit(last.stream)?.download(sink, from);
        }
        self.link.settle(&[*last])
    }

    fn start(&self, shared: &mut Shared, host: Extent, on_gpu: DeviceAddr) -> Result<(), Error> {
        let stream = self.stream_or_new(shared.last)?;
        let mirror = Mirror::new(host, on_gpu, shared.has_writers())?;
        let zeros = GpuOp::Fill { to: Region::linear(on_gpu, host.len), pattern: [0; 4] };
        shared.last = Some(self.link.admit(stream)?.append(Op::Gpu(zeros)));
        shared.mirrors.insert(host.addr, mirror);
        Ok(())
    }

    fn wake_one(&self, shared: &mut Shared, addr: DeviceAddr) -> Result<bool, Error> {
        let Some(extent) = self.dormant.get(addr) else { return Ok(false) };
        self.start(shared, extent, addr)?;
        self.dormant.remove(addr);
        Ok(true)
    }

    fn push(&self, shared: &mut Shared) -> Result<Option<Point>, Error> {
        let mut unread: Vec<_> = shared.mirrors.keys().copied().collect();
        let mut changed = Vec::new();
        let mut woken = Ok(());
        while let Some(mirror) = unread.pop().and_then(|host| shared.mirrors.get_mut(&host)) {
            let (runs, twin) = (mirror.take_changes(), mirror.twin);
            let on_gpu = mirror.on_gpu;
            for run in &runs {
                // A run may hold only the bytes of a pointer that differ from the last one's.
                let start = run.start.saturating_sub(7) as u64;
                let around = Region::linear(
                    twin.addr.offset(start),
                    twin.len.min(run.end as u64 + 7) - start,
                );
                // SAFETY: the region is part of the twin.
                for addr in unsafe { self.dormant.named_in_region(around) } {
                    match self.wake_one(shared, addr) {
                        Ok(new) => unread.extend(new.then_some(addr)),
                        // The twins are ahead of the GPU by now, so their changes must still go.
                        Err(error) => woken = Err(error),
                    }
                }
            }
            changed.push((twin.addr, on_gpu, runs));
        }
        // In reverse, so that a buffer is on the GPU before the pointer that woke it.
        for (twin, on_gpu, runs) in changed.into_iter().rev() {
            let stream = self.stream_or_new(shared.last)?;
            for run in runs {
                let at = |base: DeviceAddr| {
                    Region::linear(base.offset(run.start as u64), run.len() as u64)
                };
                // SAFETY: the twin lives until `unshare` has seen this settle. A later push may
                // change it first, but then sends those bytes again.
                let source = unsafe { Transfer::new(at(twin), Role::Source) };
                shared.last = Some(self.link.admit(stream)?.upload(at(on_gpu), source, false));
            }
        }
        woken.map(|()| shared.last)
    }

    /// A point by which all [`Arrivals`] are on the GPU. It does not wait for them.
    fn push_after_downloads(self: &Arc<Self>) -> Result<Option<Point>, Error> {
        if self.shared()?.is_none() {
            return Ok(None);
        }
        let mut arrivals = lock(&self.arrivals);
        let (shared, state) = (lock(&self.shared), self.link.state()?);
        let late = state.downloads.iter().filter(|(host, _)| shared.mirrors.contains_key(host));
        let ends = late.flat_map(|(_, downloads)| &downloads.ends);
        let new = ends.filter(|&(stream, count)| arrivals.awaited.get(stream) < Some(count));
        let points: Vec<_> = new.map(|(&stream, &count)| Point { stream, count }).collect();
        drop((shared, state));
        if !points.is_empty() {
            let (this, awaited) = (self.clone(), points.clone());
            let push = move |_| drop(this.link.settle(&awaited).and_then(|()| this.flush()));
            let stream = self.stream_or_new(arrivals.last)?;
            arrivals.last = Some(self.link.admit(stream)?.call(Box::new(push)));
            points.into_iter().for_each(|point| extend_to(&mut arrivals.awaited, point));
        }
        Ok(arrivals.last)
    }

    fn stream_or_new(&self, last: Option<Point>) -> Result<StreamId, Error> {
        match last {
            Some(last) => Ok(last.stream),
            None => Ok(self.link.state()?.order.create_stream(StreamKind::NonBlocking)?),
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
}

fn extend_to(ends: &mut BTreeMap<StreamId, u64>, point: Point) {
    let count = ends.entry(point.stream).or_default();
    *count = point.count.max(*count);
}
