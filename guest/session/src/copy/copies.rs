//! Copies and fills of every shape, in stream order.

use std::ptr;
use std::sync::Arc;

use bytes::Bytes;
use evenbeat_core::device::{DeviceAddr, GpuId, Region};
use evenbeat_core::program::{GpuOp, Op, Point, StreamId};
use evenbeat_ipc::sync::MutexGuard;

use super::side::{Side, is_empty};
use crate::access::Access;
use crate::capture::Captures;
use crate::channel::{Channel, Role, STAGED_BYTES, State, Transfer};
use crate::coherence::{CoherenceSet, Writes};
use crate::error::{CaptureError, Error};
use crate::host::HostState;
use crate::memory::{AddressMap, PointerSharing};
use crate::order::{Streams, Waiter};
use crate::os::address_space::{address, pointer};
use crate::os::lock;
use crate::trace::Cause;
use crate::work::{Action, Receiver, Work};

/// An upload of up to this size is staged: it is copied aside, so that its call need not wait for
/// the GPU.
const MOST_STAGED_UPLOAD: u64 = 4 << 20;

/// When a call returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Until {
    /// As soon as it is done with any memory that is not pinned.
    Enqueued,
    /// Once nothing that the program can do would show the work unfinished.
    Done,
}

/// Enqueues copies and fills, or makes the [`Work`] of a graph's nodes from them.
pub struct Copies {
    pub(crate) channel: Arc<Channel>,
    pub(crate) coherence: Arc<CoherenceSet>,
    pub(crate) waiter: Arc<Waiter>,
    pub(crate) streams: Arc<Streams>,
    pub(crate) addresses: Arc<AddressMap>,
    pub(crate) pointers: Arc<PointerSharing>,
    pub(crate) captures: Arc<Captures>,
    pub(crate) host: Arc<HostState>,
    /// The most bytes in one copy between GPUs.
    pub(crate) peer_copy_bytes: u64,
}

impl Copies {
    /// Copies to GPU memory. The bytes are consumed before it returns.
    pub fn upload(&self, stream: StreamId, to: DeviceAddr, bytes: &[u8]) -> Result<(), Error> {
        if bytes.is_empty() {
            return self.channel.check();
        }
        self.captures.refuse(stream)?;
        let len = bytes.len() as u64;
        let to = Region::linear(to, len);
        let from = Region::linear(address(bytes.as_ptr()), len);
        // SAFETY: the slice is readable, and pageable memory is not used after the call.
        unsafe {
            self.transfer(
                stream,
                self.addresses.gpu_side(to)?,
                Side::pageable(from),
                Until::Enqueued,
            )
        }
    }

    /// Copies from GPU memory, and waits for the bytes.
    pub fn download(&self, stream: StreamId, to: &mut [u8], from: DeviceAddr) -> Result<(), Error> {
        if to.is_empty() {
            return self.channel.check();
        }
        self.captures.refuse(stream)?;
        let len = to.len() as u64;
        let to = Region::linear(address(to.as_mut_ptr()), len);
        let from = Region::linear(from, len);
        // SAFETY: the slice is writable, and pageable memory is not used after the call.
        unsafe {
            self.transfer(stream, Side::pageable(to), self.addresses.gpu_side(from)?, Until::Done)
        }
    }

    /// Copies within GPU memory, or from one GPU to another, without waiting.
    pub fn copy_on_gpu(&self, stream: StreamId, to: Region, from: Region) -> Result<(), Error> {
        if self.captures.capture(stream, || self.gpu_copy_work(to, from))? || is_empty(to, from)? {
            return self.channel.check();
        }
        // SAFETY: neither side is host memory.
        unsafe {
            self.transfer(
                stream,
                self.addresses.gpu_side(to)?,
                self.addresses.gpu_side(from)?,
                Until::Enqueued,
            )
        }
    }

    /// Copies between two regions of the same width, height and depth, on whichever side their
    /// addresses say. Pinned memory is read and written in stream order.
    ///
    /// # Safety
    ///
    /// A region outside every [`Buffer`](crate::Buffer) is host memory that is valid for the call,
    /// or for every launch of the graph if the stream is being captured.
    pub unsafe fn copy(
        &self,
        stream: StreamId,
        to: Region,
        from: Region,
        until: Until,
    ) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        let work = || unsafe { self.copy_work(to, from) };
        if is_empty(to, from)? || self.capture_unless_waiting(stream, until, work)? {
            return self.channel.check();
        }
        // SAFETY: the caller's promise.
        unsafe {
            self.transfer(stream, self.addresses.side(to)?, self.addresses.side(from)?, until)
        }
    }

    /// The same without waiting, which reads and writes all host memory in stream order.
    ///
    /// # Safety
    ///
    /// Host memory that either region names is valid until the copy is done.
    pub(crate) unsafe fn copy_in_order(
        &self,
        stream: StreamId,
        to: Region,
        from: Region,
    ) -> Result<(), Error> {
        if is_empty(to, from)? {
            return self.channel.check();
        }
        let side =
            |region| self.addresses.side(region).map(|side| Side { outlives_call: true, ..side });
        // SAFETY: the caller's promise.
        unsafe { self.transfer(stream, side(to)?, side(from)?, Until::Enqueued) }
    }

    /// Sets byte `i` of each row of a region of any buffer to byte `i % 4` of a pattern.
    pub fn fill(
        &self,
        stream: StreamId,
        to: Region,
        pattern: [u8; 4],
        until: Until,
    ) -> Result<(), Error> {
        if self.capture_unless_waiting(stream, until, || self.fill_work(to, pattern))?
            || to.bytes() == 0
        {
            return self.channel.check();
        }
        let to = self.addresses.side(to)?;
        to.pos.ok_or(Error::NoBuffer)?;
        self.addresses.check_access(to.region, Access::Write)?;
        if let Some(gpu) = to.gpu() {
            return self.streams.run_on(gpu, stream, |stream| {
                let mut admitted = self.channel.admit(stream)?;
                let point = admitted.append(Op::Gpu(GpuOp::Fill { to: to.region, pattern }));
                self.finish(admitted.state, point, until)
            });
        }
        self.on_host(stream, until, move || {
            for row in to.region.runs(0, to.region.bytes()) {
                for at in 0..row.len as usize {
                    // SAFETY: the row is in a buffer, and freeing that waits for this stream.
                    unsafe { pointer(row.addr).add(at).write(pattern[at % 4]) };
                }
            }
        })
    }

    /// A node's copy within GPU memory, or from one GPU to another.
    pub fn gpu_copy_work(&self, to: Region, from: Region) -> Result<Work, Error> {
        self.addresses.home_of(to).and(self.addresses.home_of(from))?;
        // SAFETY: neither region is host memory.
        unsafe { self.copy_work(to, from) }
    }

    /// A node's copy between any two regions. Host memory of every kind is read and written in the
    /// graph's order.
    ///
    /// # Safety
    ///
    /// Host memory that either names is valid whenever the work runs.
    pub unsafe fn copy_work(&self, to: Region, from: Region) -> Result<Work, Error> {
        let action = Action::Copy(to, from);
        if !to.same_shape(&from) {
            return Err(Error::BadRegion);
        }
        if to.bytes() == 0 {
            return Ok(Work::in_process(action));
        }
        self.check_access(to, from)?;
        Ok(match (self.addresses.gpu_of(to)?, self.addresses.gpu_of(from)?) {
            (Some(gpu), Some(other)) if gpu == other => {
                Work::on_gpu(action, gpu, Some(GpuOp::Copy { from, to }))
            }
            _ => Work::in_process(action),
        })
    }

    /// A node's copy of some bytes to GPU memory.
    pub fn upload_work(&self, to: DeviceAddr, bytes: &[u8]) -> Result<Work, Error> {
        let to = Region::linear(to, bytes.len() as u64);
        self.addresses.home_of(to)?;
        Ok(Work::in_process(Action::Upload(to, Bytes::copy_from_slice(bytes))))
    }

    /// A node's copy from GPU memory, which a host function is then given.
    pub fn download_work(&self, to: Receiver, from: Region) -> Result<Work, Error> {
        self.addresses.home_of(from).map(|_| Work::in_process(Action::Download(to, from)))
    }

    /// A node's [`fill`](Self::fill).
    pub fn fill_work(&self, to: Region, pattern: [u8; 4]) -> Result<Work, Error> {
        let action = Action::Fill(to, pattern);
        if to.bytes() == 0 {
            return Ok(Work::in_process(action));
        }
        self.addresses.locate(to.addr).ok_or(Error::NoBuffer)?;
        self.addresses.check_access(to, Access::Write)?;
        Ok(match self.addresses.gpu_of(to)? {
            Some(gpu) => Work::on_gpu(action, gpu, Some(GpuOp::Fill { to, pattern })),
            None => Work::in_process(action),
        })
    }

    /// Uploads bytes that a graph's node keeps, without waiting.
    pub(crate) fn upload_shared(
        &self,
        stream: StreamId,
        to: Region,
        bytes: Bytes,
    ) -> Result<(), Error> {
        let Some(gpu) = self.addresses.home_of(to)? else { return Ok(()) };
        self.streams.run_on(gpu, stream, |stream| {
            self.channel
                .admit(stream)
                .map(|mut it| _ = it.upload(to, Transfer::sharing(bytes), false))
        })
    }

    /// Downloads to a host function, without waiting.
    pub(crate) fn download_to(
        &self,
        stream: StreamId,
        to: Receiver,
        from: Region,
    ) -> Result<(), Error> {
        let bytes = Arc::default();
        if let Some(gpu) = self.addresses.home_of(from)? {
            let sink = Transfer::collect(Arc::clone(&bytes), from.bytes());
            self.streams.run_on(gpu, stream, |stream| {
                self.channel.admit(stream).map(|mut it| _ = it.download(sink, from))
            })?;
        }
        self.streams.call(stream, move || to(&lock(&bytes)))
    }

    /// If the stream is being captured, adds a node and says so. A call that waits cannot be a
    /// node.
    fn capture_unless_waiting(
        &self,
        stream: StreamId,
        until: Until,
        work: impl FnOnce() -> Result<Work, Error>,
    ) -> Result<bool, Error> {
        self.captures.capture(stream, || {
            if until == Until::Done { Err(CaptureError::Unsupported.into()) } else { work() }
        })
    }

    /// # Safety
    ///
    /// Each side has a span. It is valid for the call, or until the copy is done if it
    /// `outlives_call`.
    unsafe fn transfer(
        &self,
        stream: StreamId,
        to: Side,
        from: Side,
        until: Until,
    ) -> Result<(), Error> {
        if !(to.is_host() && from.is_host()) {
            self.check_access(to.region, from.region)?;
        }
        let pageable = !to.outlives_call || !from.outlives_call;
        match (to.gpu(), from.gpu()) {
            (None, None) => {
                self.on_host(stream, if pageable { Until::Done } else { until }, move || {
                    let rows = |side: Side| side.region.runs(0, side.region.bytes());
                    for (to, from) in rows(to).zip(rows(from)) {
                        // SAFETY: pageable rows last as long as the call, and others until a free,
                        // which waits for this stream.
                        unsafe { ptr::copy(pointer(from.addr), pointer(to.addr), to.len as usize) };
                    }
                })
            }
            (Some(target), Some(source)) if target != source => self.wait_if(
                until,
                self.copy_to_peer(stream, (target, to.region), (source, from.region))?,
            ),
            (Some(gpu), _) | (_, Some(gpu)) => self.streams.run_on(gpu, stream, |stream| {
                // SAFETY: the caller's promise.
                unsafe { self.transfer_on_gpu(stream, to, from, until) }
            }),
        }
    }

    /// The same, where one side is on the stream's GPU, and the other is there too or on the host.
    unsafe fn transfer_on_gpu(
        &self,
        stream: StreamId,
        to: Side,
        from: Side,
        until: Until,
    ) -> Result<(), Error> {
        let on_gpu = |side: Side| {
            Some(Region { addr: self.addresses.on_gpu(&side.pos?, stream.gpu())?, ..side.region })
        };
        match (on_gpu(to), on_gpu(from)) {
            (Some(gpu_to), Some(gpu_from)) => {
                let copy = GpuOp::Copy { from: gpu_from, to: gpu_to };
                if !to.is_host() && !from.is_host() {
                    let mut admitted = self.channel.admit(stream)?;
                    let point = admitted.append(Op::Gpu(copy));
                    return self.finish(admitted.state, point, until);
                }
                if let Some(span) = from.region.span().filter(|_| from.is_host()) {
                    self.host.note_read(span);
                }
                let writes = if to.is_host() { Writes::Any } else { Writes::None };
                self.wait_if(until, self.coherence.of(stream.gpu()).enqueue(stream, copy, writes)?)
            }
            // SAFETY: the caller's promise.
            (Some(to), None) => unsafe { self.send(stream, to, from, until) },
            (None, gpu_from) => {
                let role = Role::Sink(to.outlives_call.then(|| to.buffer()));
                // SAFETY: the call waits for a pageable region, and a free waits for a pinned one.
                let sink = unsafe { Transfer::new(to.region, role) };
                let from = gpu_from.ok_or(Error::NoBuffer)?;
                let point = self.channel.admit(stream)?.download(sink, from);
                self.wait_if(if to.outlives_call { until } else { Until::Done }, point)
            }
        }
    }

    /// Uploads from the host.
    ///
    /// # Safety
    ///
    /// As for [`transfer`](Self::transfer).
    unsafe fn send(
        &self,
        stream: StreamId,
        to: Region,
        from: Side,
        until: Until,
    ) -> Result<(), Error> {
        // SAFETY: a pageable region is copied or waited for, and a free waits for a pinned one.
        let source = unsafe { Transfer::new(from.region, Role::Source) };
        let len = source.left();
        // SAFETY: the region is valid for the call.
        let search = || unsafe { self.pointers.share_uploaded(stream.gpu(), to, from.region) };
        // A large upload is searched while it travels.
        let is_large = len > MOST_STAGED_UPLOAD;
        if !is_large {
            search()?;
        }
        let mut admitted = self.channel.admit(stream)?;
        let state = &admitted.state;
        let may_be_written =
            !state.calls.is_empty() || state.downloads.contains_key(&from.buffer());
        let is_async = from.outlives_call && until == Until::Enqueued;
        if !is_async && !may_be_written && !is_large && state.staged + len <= STAGED_BYTES {
            let staged = source.stage(&mut admitted.state.staging_cache);
            let point = admitted.upload(to, staged, false);
            return self.finish_upload(admitted.state, point, until);
        }
        let point = admitted.upload(to, source, may_be_written);
        let transfer = admitted.state.latest_transfer();
        // Nothing can hold such an upload up, so its call need only wait until the bytes have been read.
        let is_first = !from.outlives_call && admitted.state.order.is_first_unfinished(point);
        admitted.state.unread.extend(is_first.then_some(transfer));
        drop(admitted);
        let searched = if is_large { search() } else { Ok(()) };
        if is_async {
            return searched;
        }
        if !is_first {
            return self.waiter.wait(&[point]).and(searched);
        }
        let is_read = |state: &mut State| (!state.unread.contains(&transfer)).then_some(());
        let cause = Cause::Other("the bytes of a copy to the GPU to be sent");
        let ((), state) = self.host.waiting(|| self.channel.wait_because(cause, is_read))?;
        self.finish_upload(state, point, until).and(searched)
    }

    /// Returns from an upload whose bytes have left the program's memory.
    fn finish_upload(
        &self,
        mut state: MutexGuard<'_, State>,
        point: Point,
        until: Until,
    ) -> Result<(), Error> {
        if until == Until::Enqueued {
            state.order.offer(point);
        }
        self.finish(state, point, until)
    }

    /// Returns from a call whose operation touches only GPU memory from here on.
    fn finish(
        &self,
        mut state: MutexGuard<'_, State>,
        point: Point,
        until: Until,
    ) -> Result<(), Error> {
        let promised = until == Until::Done && state.order.promise(point);
        drop(state);
        if promised { self.coherence.pull() } else { self.wait_if(until, point) }
    }

    fn check_access(&self, to: Region, from: Region) -> Result<(), Error> {
        self.addresses.check_access(to, Access::Write)?;
        self.addresses.check_access(from, Access::Read)
    }

    fn wait_if(&self, until: Until, point: Point) -> Result<(), Error> {
        if until == Until::Done { self.waiter.wait(&[point]) } else { Ok(()) }
    }

    /// Does some work on host memory in stream order.
    fn on_host(
        &self,
        stream: StreamId,
        until: Until,
        work: impl FnOnce() + Send + 'static,
    ) -> Result<(), Error> {
        if until == Until::Enqueued {
            return self.streams.call(stream, work);
        }
        let before = self.channel.admit(stream)?.state.order.frontier(stream)?;
        self.waiter.wait(&before)?;
        work();
        Ok(())
    }

    /// Copies between regions of one shape on two GPUs, and gives the point where that is done.
    fn copy_to_peer(
        &self,
        stream: StreamId,
        (target, to): (GpuId, Region),
        (source, from): (GpuId, Region),
    ) -> Result<Point, Error> {
        let most = self.peer_copy_bytes;
        self.streams.run_on(target, stream, |receiver| {
            self.streams.run_on(source, stream, |sender| {
                from.pieces(most).zip(to.pieces(most)).try_for_each(|(from, to)| {
                    let from = (sender, from);
                    let to = (receiver, to);
                    self.channel
                        .order(|order, emit| order.copy_to_peer(from, to, emit).map(drop))
                        .map(drop)
                })
            })
        })?;
        self.streams.end(stream)
    }
}
