//! The moments at which the rest of the crate has a GPU's memory brought up to date.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering;
use std::sync::{Arc, MutexGuard};

use evenbeat_core::device::{DeviceAddr, Extent};
use evenbeat_core::order::StreamKind;
use evenbeat_core::program::{GpuOp, Op, Point, StreamId};

use super::sharing::Contents;
use super::state::{Coherence, SyncState, extend_to};
use crate::error::Error;
use crate::host::Look;
use crate::os::lock;

/// Whether an operation on the GPU may write shared memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Writes {
    None,
    Any,
}

impl Coherence {
    /// Starts to keep the block at an address coherent, unless that is so already or there is none.
    /// So too for every block that it points to, if the GPU has room.
    pub(crate) fn share(
        self: &Arc<Self>,
        addr: DeviceAddr,
        contents: Contents,
    ) -> Result<(), Error> {
        let mut sync = self.start_using()?;
        let mut referenced = BTreeSet::new();
        self.add(&mut sync, addr, contents, &mut referenced)?;
        self.share_referenced(&mut sync, referenced)?;
        self.start_exchange(&mut sync);
        Ok(())
    }

    /// The state, which every launch keeps up to date from now on.
    pub(super) fn start_using(&self) -> Result<MutexGuard<'_, SyncState>, Error> {
        let is_first = !self.used.swap(true, Ordering::AcqRel);
        let mut sync = self.lock_if_used()?.ok_or(Error::NoBuffer)?;
        if is_first {
            // A kernel that is running already may yet be given the address.
            let running = self.channel.state()?.order.gpu_frontier(self.gpu);
            running.into_iter().for_each(|point| extend_to(&mut sync.writers, point));
        }
        Ok(sync)
    }

    /// Shares memory that has just been registered, if the GPU has pages at any of its addresses: a
    /// kernel would not fault there.
    pub(crate) fn share_if_mapped(self: &Arc<Self>, extent: Extent) -> Result<(), Error> {
        if self.has_pages_at(extent) { self.share(extent.addr, Contents::Any) } else { Ok(()) }
    }

    /// Sends the host's changes, and enqueues an operation that waits for them.
    pub(crate) fn enqueue(
        self: &Arc<Self>,
        stream: StreamId,
        op: GpuOp,
        writes: Writes,
    ) -> Result<Point, Error> {
        self.enqueue_op(stream, Op::Gpu(op), writes)
    }

    /// The same, for any operation that works on the GPU's memory.
    pub(crate) fn enqueue_op(
        self: &Arc<Self>,
        stream: StreamId,
        op: Op,
        writes: Writes,
    ) -> Result<Point, Error> {
        let arrived = self.push_after_downloads(stream)?;
        let append = |pushed: Option<Point>, held: Option<Point>| {
            for point in [arrived, pushed, held].into_iter().flatten() {
                drop(self.channel.order(|order, emit| order.wait(stream, point, emit))?);
            }
            Ok(self.channel.admit(stream)?.append(op))
        };
        let Some(mut sync) = self.lock_if_used()? else { return append(None, None) };
        let may_wait = writes == Writes::None || self.may_hold(&mut sync, stream)?;
        let look = self.push(&mut sync, if may_wait { Look::Quick } else { Look::Thorough })?;
        if writes == Writes::None {
            let last = sync.last;
            drop(sync);
            return append(last, None);
        }
        let held = if look == Look::Quick { self.hold(&mut sync)? } else { None };
        let last = sync.last;
        // A full stream may be waiting for a host function, which needs the lock.
        sync.enqueuing += 1;
        sync.enqueued += 1;
        drop(sync);
        let appended = append(last, held);
        let mut sync = lock(&self.sync);
        sync.enqueuing -= 1;
        if let Ok(point) = appended {
            if !sync.has_scans() {
                // With no mirrors no pull forgets settled writers, and each stream would leave one.
                let state = self.channel.state()?;
                sync.writers
                    .retain(|&stream, &mut count| !state.order.is_settled(Point { stream, count }));
            }
            extend_to(&mut sync.writers, point);
            self.start_exchange(&mut sync);
        }
        appended
    }

    /// Sends the host's changes to kernels that have been launched already, if there are any.
    pub(crate) fn push_to_running(&self) -> Result<(), Error> {
        let Some(mut sync) = self.lock_if_used()?.filter(|it| it.has_writers()) else {
            return Ok(());
        };
        self.push(&mut sync, Look::Quick).map(drop)
    }

    /// Sends the host's changes, and waits for them to arrive.
    pub(crate) fn flush(&self) -> Result<(), Error> {
        let Some(mut sync) = self.lock_if_used()? else { return Ok(()) };
        self.push(&mut sync, Look::Thorough)?;
        let last = sync.last;
        drop(sync);
        self.channel.settle(last.as_slice())
    }

    /// Arranges a push after any [pending downloads](super::state::PendingDownloads), without
    /// waiting for them. Gives the point by which they are on the GPU, if a stream's next operation
    /// may depend on one.
    fn push_after_downloads(self: &Arc<Self>, stream: StreamId) -> Result<Option<Point>, Error> {
        if self.lock_if_used()?.is_none() {
            return Ok(None);
        }
        let mut pending = lock(&self.pending_downloads);
        let sync = lock(&self.sync);
        let state = self.channel.state()?;
        let late = state.downloads.iter().filter(|&(&host, _)| sync.mirrors.at(host).is_some());
        let ends = late.flat_map(|(_, downloads)| &downloads.ends);
        let new = ends.filter(|&(stream, count)| pending.awaited.get(stream) < Some(count));
        let points: Vec<_> = new.map(|(&stream, &count)| Point { stream, count }).collect();
        let pushes = sync.own_streams();
        drop((sync, state));
        if !points.is_empty() {
            let this = self.clone();
            let awaited = points.clone();
            let push = move |_| drop(this.channel.settle(&awaited).and_then(|()| this.flush()));
            let stream = match pending.last {
                Some(last) => last.stream,
                None => {
                    self.channel.state()?.order.create_stream(self.gpu, StreamKind::NonBlocking)?
                }
            };
            pending.last = Some(self.channel.admit(stream)?.call(Box::new(push)));
            points.into_iter().for_each(|point| extend_to(&mut pending.awaited, point));
        }
        let state = self.channel.state()?;
        let Some(last) = pending.last.filter(|&last| !state.order.is_settled(last)) else {
            return Ok(None);
        };
        let own = pending.awaited.get(&stream).map(|&count| Point { stream, count });
        let follows = own.is_some_and(|own| !state.order.is_settled(own))
            || state.order.leaders(stream)?.into_iter().any(|it| !pushes.contains(&Some(it)));
        Ok(follows.then_some(last))
    }
}
