//! Copies and fills of every shape, in stream order.

use std::ptr;

use evenbeat_core::device::{DeviceAddr, GpuId, Region};
use evenbeat_core::program::{GpuOp, Op, Point, StreamId};

use crate::address_space::{address, pointer};
use crate::buffers::Place;
use crate::coherence::Writes;
use crate::link::Admitted;
use crate::transfer::{Role, Transfer};
use crate::{CaptureError, Error, Process, Work};

/// An upload of up to this size is copied aside, so that its call need not wait for the GPU.
const SNAPSHOT_BYTES: u64 = 4 << 20;
/// What all such copies may hold at once. Past it, the call waits.
pub(crate) const STAGED_BYTES: u64 = 32 << 20;

/// When a call returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Until {
    /// As soon as it is done with any memory that is not pinned.
    Enqueued,
    /// Once nothing that the program can do would show the work unfinished.
    Done,
}

impl Process {
    /// Copies to GPU memory. The bytes are consumed before it returns.
    pub fn upload(&self, stream: StreamId, to: DeviceAddr, bytes: &[u8]) -> Result<(), Error> {
        if bytes.is_empty() {
            return self.check();
        }
        self.refuse_capture(stream)?;
        let len = bytes.len() as u64;
        let to = Region::linear(to, len);
        let from = Region::linear(address(bytes.as_ptr()), len);
        // SAFETY: the slice is readable, and pageable memory is not used after the call.
        unsafe { self.transfer(stream, self.gpu_side(to)?, Side::pageable(from), Until::Enqueued) }
    }

    /// Copies from GPU memory, and waits for the bytes.
    pub fn download(&self, stream: StreamId, to: &mut [u8], from: DeviceAddr) -> Result<(), Error> {
        if to.is_empty() {
            return self.check();
        }
        self.refuse_capture(stream)?;
        let len = to.len() as u64;
        let to = Region::linear(address(to.as_mut_ptr()), len);
        let from = Region::linear(from, len);
        // SAFETY: the slice is writable, and pageable memory is not used after the call.
        unsafe { self.transfer(stream, Side::pageable(to), self.gpu_side(from)?, Until::Done) }
    }

    /// Copies within GPU memory, or from one GPU to another, without waiting.
    pub fn copy_on_gpu(&self, stream: StreamId, to: Region, from: Region) -> Result<(), Error> {
        if self.capture(stream, || self.gpu_copy_work(to, from))? || is_empty(to, from)? {
            return self.check();
        }
        // SAFETY: neither side is host memory.
        unsafe { self.transfer(stream, self.gpu_side(to)?, self.gpu_side(from)?, Until::Enqueued) }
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
            return self.check();
        }
        // SAFETY: the caller's promise.
        unsafe { self.transfer(stream, self.side(to)?, self.side(from)?, until) }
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
            return self.check();
        }
        let side = |region| self.side(region).map(|side| Side { lasts: true, ..side });
        // SAFETY: the caller's promise.
        unsafe { self.transfer(stream, side(to)?, side(from)?, Until::Enqueued) }
    }

    /// The GPU that a region is on, or `None` for host memory.
    pub(crate) fn gpu_of(&self, region: Region) -> Result<Option<GpuId>, Error> {
        Ok(self.side(region)?.gpu())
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
            return self.check();
        }
        let to = self.side(to)?;
        to.place.ok_or(Error::NoBuffer)?;
        if let Some(gpu) = to.gpu() {
            return self.on(gpu, stream, |stream| {
                let mut admitted = self.link.admit(stream)?;
                let point = admitted.append(Op::Gpu(GpuOp::Fill { to: to.region, pattern }));
                self.finish(admitted, point, until)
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

    fn capture_unless_waiting(
        &self,
        stream: StreamId,
        until: Until,
        work: impl FnOnce() -> Result<Work, Error>,
    ) -> Result<bool, Error> {
        self.capture(stream, || {
            if until == Until::Done { Err(CaptureError::Unsupported.into()) } else { work() }
        })
    }

    /// Each side has a span, and is valid for the call, or until the copy is done if it `lasts`.
    unsafe fn transfer(
        &self,
        stream: StreamId,
        to: Side,
        from: Side,
        until: Until,
    ) -> Result<(), Error> {
        let pageable = !to.lasts || !from.lasts;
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
            (Some(gpu), _) | (_, Some(gpu)) => self.on(gpu, stream, |stream| {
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
            Some(Region { addr: self.on_gpu(&side.place?, stream.gpu())?, ..side.region })
        };
        match (on_gpu(to), on_gpu(from)) {
            (Some(gpu_to), Some(gpu_from)) => {
                let copy = GpuOp::Copy { from: gpu_from, to: gpu_to };
                if !to.is_host() && !from.is_host() {
                    let mut admitted = self.link.admit(stream)?;
                    let point = admitted.append(Op::Gpu(copy));
                    return self.finish(admitted, point, until);
                }
                if let Some(span) = from.region.span().filter(|_| from.is_host()) {
                    self.host.note_read(span);
                }
                let writes = if to.is_host() { Writes::Any } else { Writes::None };
                self.wait_if(
                    until,
                    self.coherence[stream.gpu().index()].enqueue(stream, copy, writes)?,
                )
            }
            // SAFETY: the caller's promise.
            (Some(to), None) => unsafe { self.send(stream, to, from, until) },
            (None, gpu_from) => {
                let role = Role::Sink(to.lasts.then(|| to.buffer()));
                // SAFETY: the call waits for a pageable region, and a free waits for a pinned one.
                let sink = unsafe { Transfer::new(to.region, role) };
                let from = gpu_from.ok_or(Error::NoBuffer)?;
                let point = self.link.admit(stream)?.download(sink, from);
                self.wait_if(if to.lasts { until } else { Until::Done }, point)
            }
        }
    }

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
        let search = || unsafe { self.share_uploaded(stream.gpu(), to, from.region) };
        // A large upload is searched while it travels.
        let is_large = len > SNAPSHOT_BYTES;
        if !is_large {
            search()?;
        }
        let mut admitted = self.link.admit(stream)?;
        let state = &admitted.state;
        let unwritten = !state.calls.is_empty() || state.downloads.contains_key(&from.buffer());
        let is_async = from.lasts && until == Until::Enqueued;
        if !is_async && !unwritten && !is_large && state.staged + len <= STAGED_BYTES {
            let snapshot = source.snapshot(&mut admitted.state.spares);
            let point = admitted.upload(to, snapshot, false);
            return self.finish(admitted, point, until);
        }
        let point = admitted.upload(to, source, unwritten);
        drop(admitted);
        let searched = if is_large { search() } else { Ok(()) };
        if is_async { searched } else { self.wait(&[point]).and(searched) }
    }

    /// Returns from a call whose operation touches only GPU memory from here on.
    fn finish(&self, mut admitted: Admitted<'_>, point: Point, until: Until) -> Result<(), Error> {
        let promised = until == Until::Done && admitted.state.order.promise(point);
        drop(admitted);
        if promised { self.pull() } else { self.wait_if(until, point) }
    }

    fn wait_if(&self, until: Until, point: Point) -> Result<(), Error> {
        if until == Until::Done { self.wait(&[point]) } else { Ok(()) }
    }

    fn on_host(
        &self,
        stream: StreamId,
        until: Until,
        work: impl FnOnce() + Send + 'static,
    ) -> Result<(), Error> {
        if until == Until::Enqueued {
            return self.call(stream, work);
        }
        let before = self.link.admit(stream)?.state.order.frontier(stream)?;
        self.wait(&before)?;
        work();
        Ok(())
    }

    fn side(&self, region: Region) -> Result<Side, Error> {
        let span = region.span().ok_or(Error::BadRegion)?;
        self.link.socket.get()?;
        match self.locate(region.addr) {
            Some(place) if span.len > place.room() => Err(Error::BadRegion),
            Some(place) => Ok(Side {
                region: Region { addr: place.addr(), ..region },
                place: Some(place),
                lasts: true,
            }),
            None if region.addr.0 == 0 || self.is_on_gpu(region.addr) => Err(Error::NoBuffer),
            None => Ok(Side::pageable(region)),
        }
    }

    fn gpu_side(&self, region: Region) -> Result<Side, Error> {
        let on_gpu = |place: Place| self.on_gpu(&place, place.buffer.gpu).is_some();
        Some(self.side(region)?)
            .filter(|side| side.place.is_some_and(on_gpu))
            .ok_or(Error::NoBuffer)
    }
}

/// One end of a copy, at the addresses where the program has it.
#[derive(Clone, Copy)]
struct Side {
    region: Region,
    /// `None` for pageable memory.
    place: Option<Place>,
    /// Whether it may be used after the call.
    lasts: bool,
}

impl Side {
    fn pageable(region: Region) -> Self {
        Self { region, place: None, lasts: false }
    }

    /// Where its buffer starts. All pageable memory counts as one buffer, at no address.
    fn buffer(&self) -> DeviceAddr {
        self.place.map(|place| place.buffer.extent.addr).unwrap_or_default()
    }

    fn is_host(&self) -> bool {
        self.place.is_none_or(|place| place.buffer.kind.is_host())
    }

    /// `None` for host memory.
    fn gpu(&self) -> Option<GpuId> {
        self.place.filter(|_| !self.is_host()).map(|place| place.buffer.gpu)
    }
}

fn is_empty(to: Region, from: Region) -> Result<bool, Error> {
    let shape = |region: Region| [region.width, region.height, region.depth];
    if shape(to) == shape(from) { Ok(to.bytes() == 0) } else { Err(Error::BadRegion) }
}
