//! Streams and events.

use std::sync::Arc;

use bytemuck::Pod;
use evenbeat_guest::{self as guest, EventId, Note, StreamId, StreamKind, Until};

use super::buffer::{keep, pack};
use super::{Arg, Buffer, Error, Gpu, Kernel, Window};

/// Work that runs in order. Only [`wait`](Self::wait) and downloads wait for the GPU, and they
/// report any earlier fault. Dropping a stream does not drop its work.
pub struct Stream {
    pub(super) gpu: Gpu,
    pub(super) id: StreamId,
}

impl Gpu {
    /// Makes a stream, which is independent of all others.
    pub fn stream(&self) -> Result<Stream, Error> {
        Stream::new(self.clone())
    }
}

impl Stream {
    /// The GPU that it is on.
    pub fn gpu(&self) -> &Gpu {
        &self.gpu
    }

    /// Allocates a buffer of `len` zeros.
    pub fn zeros<T: Pod>(&self, len: usize) -> Result<Buffer<T>, Error> {
        let buffer = Buffer::allocate(&self.gpu, len)?;
        self.gpu
            .process
            .copies()
            .fill(self.id, buffer.region(), [0; 4], Until::Enqueued)
            .map_err(Error::guest)?;
        self.keep(&[&buffer]).map(|()| buffer)
    }

    /// Allocates a buffer that holds `values`.
    pub fn upload<T: Pod>(&self, values: &[T]) -> Result<Buffer<T>, Error> {
        let buffer = Buffer::allocate(&self.gpu, values.len())?;
        self.write(&buffer, values).map(|()| buffer)
    }

    /// Reads a whole buffer.
    pub fn download<T: Pod>(&self, buffer: &Buffer<T>) -> Result<Vec<T>, Error> {
        let mut values = vec![T::zeroed(); buffer.len()];
        self.read(buffer, &mut values).map(|()| values)
    }

    /// Copies `values` to a buffer of the same length.
    pub fn write<T: Pod>(&self, buffer: &Buffer<T>, values: &[T]) -> Result<(), Error> {
        buffer.check(&self.gpu, values.len())?;
        self.gpu
            .process
            .copies()
            .upload(self.id, buffer.addr(), bytemuck::cast_slice(values))
            .map_err(Error::guest)
    }

    /// Copies a buffer to `values` of the same length.
    pub fn read<T: Pod>(&self, buffer: &Buffer<T>, values: &mut [T]) -> Result<(), Error> {
        buffer.check(&self.gpu, values.len())?;
        self.gpu
            .process
            .copies()
            .download(self.id, bytemuck::cast_slice_mut(values), buffer.addr())
            .map_err(Error::guest)
    }

    /// Copies one buffer to another of the same length. Each may be on any GPU.
    pub fn copy<T: Pod>(&self, from: &Buffer<T>, to: &Buffer<T>) -> Result<(), Error> {
        from.check(&self.gpu, to.len())?;
        self.copy_part((from, 0), (to, 0), to.len())
    }

    /// Copies one box of values to another of the same size. Each may be on any GPU.
    pub fn copy_window<T: Pod>(
        &self,
        from: &Window<'_, T>,
        to: &Window<'_, T>,
    ) -> Result<(), Error> {
        self.gpu.check_session(from.buffer.gpu()).and(self.gpu.check_session(to.buffer.gpu()))?;
        self.gpu
            .process
            .copies()
            .copy_on_gpu(self.id, to.region, from.region)
            .map_err(Error::guest)?;
        self.keep(&[from.buffer, to.buffer])
    }

    /// Launches a kernel. The number and sizes of the arguments must be those that it declares.
    pub fn launch(
        &self,
        kernel: &Kernel,
        Grid(grid): Grid,
        args: &[&dyn Arg],
    ) -> Result<(), Error> {
        self.gpu.check_session(&kernel.gpu)?;
        self.gpu
            .process
            .launches()
            .launch(self.id, &kernel.kernel, grid, pack(kernel, args)?)
            .map_err(Error::guest)?;
        self.keep(args)
    }

    /// Marks the end of the work so far.
    pub fn record(&self) -> Result<Event, Error> {
        let event = Event::new(&self.gpu)?;
        self.mark(&event).map(|()| event)
    }

    /// Holds later work until an event, on any GPU, has happened.
    pub fn follow(&self, event: &Event) -> Result<(), Error> {
        self.gpu.check_session(event.gpu())?;
        self.gpu.process.events().enqueue_wait(self.id, event.id()).map_err(Error::guest)
    }

    /// Waits until the work so far is done.
    pub fn wait(&self) -> Result<(), Error> {
        self.gpu.process.streams().synchronize(self.id).map_err(Error::guest)
    }

    pub(super) fn new(gpu: Gpu) -> Result<Self, Error> {
        Ok(Self {
            id: gpu
                .process
                .streams()
                .create(gpu.id, StreamKind::NonBlocking)
                .map_err(Error::guest)?,
            gpu,
        })
    }

    pub(super) fn mark(&self, event: &Event) -> Result<(), Error> {
        self.gpu.process.events().record(event.id(), self.id).map_err(Error::guest)
    }

    /// Copies some values that both buffers have, from and to an index of each.
    pub(super) fn copy_part<T: Pod>(
        &self,
        (from, source): (&Buffer<T>, usize),
        (to, target): (&Buffer<T>, usize),
        len: usize,
    ) -> Result<(), Error> {
        self.copy_window(&from.part(source..source + len), &to.part(target..target + len))
    }

    /// If the last call was captured, has its node keep the buffers among some arguments.
    fn keep(&self, args: &[&dyn Arg]) -> Result<(), Error> {
        self.gpu.process.captures().note_captured(self.id, || keep(args)).map_err(Error::guest)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let _ = self.gpu.process.streams().destroy(self.id);
    }
}

/// A place in a stream.
pub struct Event(Arc<Mark>);

struct Mark {
    gpu: Gpu,
    id: EventId,
}

impl Event {
    /// Waits until the work before it is done.
    pub fn wait(&self) -> Result<(), Error> {
        self.gpu().process.events().synchronize(self.id()).map_err(Error::guest)
    }

    pub(super) fn new(gpu: &Gpu) -> Result<Self, Error> {
        let id = gpu.process.events().create(false).map_err(Error::guest)?;
        Ok(Self(Arc::new(Mark { gpu: gpu.clone(), id })))
    }

    pub(super) fn gpu(&self) -> &Gpu {
        &self.0.gpu
    }

    pub(super) fn id(&self) -> EventId {
        self.0.id
    }

    /// What a node holds, so that the event lasts as long as it does.
    pub(super) fn keep(&self) -> Note {
        self.0.clone()
    }
}

impl Drop for Mark {
    fn drop(&mut self) {
        let _ = self.gpu.process.events().destroy(self.id);
    }
}

/// The shape of a launch.
#[derive(Clone, Copy, Debug)]
pub struct Grid(pub(super) guest::Grid);

impl Grid {
    /// A row of blocks, each a row of threads.
    pub fn new(blocks: u32, threads: u32) -> Self {
        Self::new_3d([blocks, 1, 1], [threads, 1, 1])
    }

    /// Blocks and threads in three dimensions.
    pub fn new_3d(blocks: [u32; 3], threads: [u32; 3]) -> Self {
        Self(guest::Grid { blocks, block: threads, ..guest::Grid::default() })
    }

    /// Gives each block this much shared memory beyond what the kernel declares.
    #[must_use]
    pub fn shared_bytes(self, shared_bytes: u32) -> Self {
        Self(guest::Grid { shared_bytes, ..self.0 })
    }
}
