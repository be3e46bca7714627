//! Keeps memory that both the host and kernels touch coherent.
//!
//! Each such buffer has a copy on the GPU, and a *twin* on the host that holds what the two last
//! agreed on. A push sends what the host has changed since, before GPU work that could read it. A
//! pull takes what the GPU has changed, after a wait. So the two sides may write different bytes
//! of one buffer at the same time.
//!
//! Both go through one stream of their own, which orders them, and which waits for none of the
//! program's. While kernels run for long, an [`exchange`] does both unasked.

mod escort;
mod exchange;
mod push;
mod witness;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use evenbeat_core::device::{DeviceAddr, Extent, GpuId, Region};
use evenbeat_core::order::StreamKind;
use evenbeat_core::program::{GpuOp, Op, Point, StreamId};

pub(crate) use self::witness::Witnesses;
use crate::link::Link;
use crate::mirror::Mirror;
use crate::transfer::{Role, Transfer};
use crate::{Error, lock};

/// Each GPU has one.
pub(crate) struct Coherence {
    gpu: GpuId,
    link: Arc<Link>,
    /// Spares a program with no such memory the lock.
    used: AtomicBool,
    /// Taken before the link's state, and held through a pull.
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
    /// The end of the stream that pushes and pulls go through.
    last: Option<Point>,
    mirrors: BTreeMap<DeviceAddr, Mirror>,
    /// The last operation in each stream whose writes no pull is sure to have seen.
    writers: BTreeMap<StreamId, u64>,
    /// Such operations that have had their push, and have yet to be given their place.
    entering: usize,
    /// All that there have been.
    entered: u64,
    /// Whether the exchange's thread is there.
    exchanging: bool,
    /// Grows whenever what the exchange has found so far becomes stale.
    epoch: u64,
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
    pub(crate) fn new(link: Arc<Link>, gpu: GpuId) -> Self {
        Self {
            gpu,
            link,
            used: AtomicBool::new(false),
            shared: Mutex::default(),
            arrivals: Mutex::default(),
        }
    }

    /// Starts to keep host memory and an unused range of GPU memory the same.
    ///
    /// # Safety
    ///
    /// The host memory stays valid until it is [unshared](Self::unshare).
    pub(crate) unsafe fn share(
        self: &Arc<Self>,
        host: Extent,
        on_gpu: DeviceAddr,
    ) -> Result<(), Error> {
        self.used.store(true, Ordering::Release);
        let Some(mut shared) = self.shared()? else { return Ok(()) };
        let stream = self.stream_or_new(shared.last)?;
        let mirror = Mirror::new(host, on_gpu, shared.has_writers())?;
        let zeros = GpuOp::Fill { to: Region::linear(on_gpu, host.len), pattern: [0; 4] };
        shared.last = Some(self.link.admit(stream)?.append(Op::Gpu(zeros)));
        shared.mirrors.insert(host.addr, mirror);
        self.start_exchange(&mut shared);
        Ok(())
    }

    pub(crate) fn unshare(&self, host: DeviceAddr) -> Result<(), Error> {
        let Some(mut shared) = self.shared()? else { return Ok(()) };
        shared.epoch += 1;
        let _mirror = shared.mirrors.remove(&host);
        self.link.settle(shared.last.as_slice())
    }

    /// Lets go of all host memory, once the session has failed.
    pub(crate) fn abandon(&self) {
        let mut shared = lock(&self.shared);
        shared.epoch += 1;
        shared.mirrors.clear();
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
        shared.entered += 1;
        drop(shared);
        let appended = append(last);
        let mut shared = lock(&self.shared);
        shared.entering -= 1;
        if let Ok(point) = appended {
            extend_to(&mut shared.writers, point);
            self.start_exchange(&mut shared);
        }
        appended
    }

    /// Sends the host's changes to kernels that have been launched already, if there are any.
    pub(crate) fn push_to_running(&self) -> Result<(), Error> {
        let Some(mut shared) = self.shared()?.filter(|it| it.has_writers()) else { return Ok(()) };
        self.push(&mut shared).map(drop)
    }

    /// Sends the host's changes, and waits for them to arrive.
    pub(crate) fn flush(&self) -> Result<(), Error> {
        let last = self.shared()?.map(|mut shared| self.push(&mut shared)).transpose()?;
        self.link.settle(last.flatten().as_slice())
    }

    /// Whether the GPU may have changes that the host has yet to take.
    pub(crate) fn may_have_changes(&self) -> Result<bool, Error> {
        Ok(self.shared()?.is_some_and(|shared| shared.has_writers()))
    }

    /// Takes the GPU's changes. It costs nothing if no work could have made any.
    pub(crate) fn pull(&self) -> Result<(), Error> {
        let Some(mut shared) = self.shared()?.filter(|it| it.has_writers()) else { return Ok(()) };
        let state = self.link.state()?;
        shared
            .writers
            .retain(|&stream, &mut count| !state.order.is_settled(Point { stream, count }));
        drop(state);
        shared.epoch += 1;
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
            None => {
                Ok(self.link.state()?.order.create_stream(self.gpu, StreamKind::NonBlocking)?)
            }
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

    fn is_written(&self) -> bool {
        self.mirrors.values().any(|mirror| mirror.written)
    }
}

fn extend_to(ends: &mut BTreeMap<StreamId, u64>, point: Point) {
    let count = ends.entry(point.stream).or_default();
    *count = point.count.max(*count);
}
