//! Streams, and the buffers and events that they work on.

use std::marker::PhantomData;
use std::sync::Arc;

use bytemuck::Pod;
use evenbeat_core::device::{DeviceAddr, Region};
use evenbeat_guest::{self as guest, EventId, StreamId, StreamKind, Until};

use super::{Error, ErrorKind, Gpu, Kernel};

/// Work that runs in order. Only [`wait`](Self::wait) and downloads wait for the GPU, and they
/// report any earlier fault. Dropping a stream does not drop its work.
pub struct Stream {
    gpu: Gpu,
    id: StreamId,
}

impl Stream {
    /// Allocates a buffer of `len` zeros.
    pub fn zeros<T: Pod>(&self, len: usize) -> Result<Buffer<T>, Error> {
        let buffer = Buffer::allocate(&self.gpu, len)?;
        self.gpu
            .process
            .fill(self.id, buffer.region(), [0; 4], Until::Enqueued)
            .map_err(Error::guest)?;
        Ok(buffer)
    }

    /// Allocates a buffer that holds `values`.
    pub fn upload<T: Pod>(&self, values: &[T]) -> Result<Buffer<T>, Error> {
        let buffer = Buffer::allocate(&self.gpu, values.len())?;
        self.write(&buffer, values).map(|()| buffer)
    }

    /// Reads a whole buffer.
    pub fn download<T: Pod>(&self, buffer: &Buffer<T>) -> Result<Vec<T>, Error> {
        let mut values = vec![T::zeroed(); buffer.len];
        self.read(buffer, &mut values).map(|()| values)
    }

    /// Copies `values` to a buffer of the same length.
    pub fn write<T: Pod>(&self, buffer: &Buffer<T>, values: &[T]) -> Result<(), Error> {
        self.check(buffer, values.len())?;
        self.gpu
            .process
            .upload(self.id, buffer.addr(), bytemuck::cast_slice(values))
            .map_err(Error::guest)
    }

    /// Copies a buffer to `values` of the same length.
    pub fn read<T: Pod>(&self, buffer: &Buffer<T>, values: &mut [T]) -> Result<(), Error> {
        self.check(buffer, values.len())?;
        self.gpu
            .process
            .download(self.id, bytemuck::cast_slice_mut(values), buffer.addr())
            .map_err(Error::guest)
    }

    /// Copies one buffer to another of the same length.
    pub fn copy<T: Pod>(&self, from: &Buffer<T>, to: &Buffer<T>) -> Result<(), Error> {
        self.check(from, to.len).and(self.check(to, from.len))?;
        self.gpu.process.copy_on_gpu(self.id, to.region(), from.region()).map_err(Error::guest)
    }

    /// Launches a kernel. The number and sizes of the arguments must be those that it declares.
    pub fn launch(
        &self,
        kernel: &Kernel,
        Grid(grid): Grid,
        args: &[&dyn Arg],
    ) -> Result<(), Error> {
        self.check_gpu(&kernel.gpu)?;
        let packed = kernel.kernel.info().pack(args.iter().map(|arg| arg.bytes()));
        let packed = packed.map_err(|why| Error::new(ErrorKind::Invalid, why))?;
        self.gpu.process.launch(self.id, &kernel.kernel, grid, packed).map_err(Error::guest)
    }

    /// Marks the end of the work so far.
    pub fn record(&self) -> Result<Event, Error> {
        let event = Event {
            id: self.gpu.process.create_event(false).map_err(Error::guest)?,
            gpu: self.gpu.clone(),
        };
        self.gpu.process.record(event.id, self.id).map(|()| event).map_err(Error::guest)
    }

    /// Holds later work until an event has happened.
    pub fn follow(&self, event: &Event) -> Result<(), Error> {
        self.check_gpu(&event.gpu)?;
        self.gpu.process.wait_event(self.id, event.id).map_err(Error::guest)
    }

    /// Waits until the work so far is done.
    pub fn wait(&self) -> Result<(), Error> {
        self.gpu.process.synchronize_stream(self.id).map_err(Error::guest)
    }

    pub(super) fn new(gpu: Gpu) -> Result<Self, Error> {
        Ok(Self {
            id: gpu.process.create_stream(gpu.id, StreamKind::NonBlocking).map_err(Error::guest)?,
            gpu,
        })
    }

    fn check<T>(&self, buffer: &Buffer<T>, len: usize) -> Result<(), Error> {
        if buffer.len != len {
            return Err(Error::new(
                ErrorKind::Invalid,
                format!("a copy of {len} values with a buffer of {}", buffer.len),
            ));
        }
        self.check_gpu(&buffer.gpu)
    }

    fn check_gpu(&self, gpu: &Gpu) -> Result<(), Error> {
        let same = Arc::ptr_eq(&self.gpu.process, &gpu.process);
        same.then_some(())
            .ok_or_else(|| Error::new(ErrorKind::Invalid, "it belongs to another session"))
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let _ = self.gpu.process.destroy_stream(self.id);
    }
}

/// A place in a stream.
pub struct Event {
    gpu: Gpu,
    id: EventId,
}

impl Event {
    /// Waits until the work before it is done.
    pub fn wait(&self) -> Result<(), Error> {
        self.gpu.process.synchronize_event(self.id).map_err(Error::guest)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        let _ = self.gpu.process.destroy_event(self.id);
    }
}

/// An array in GPU memory. Dropping it waits for all streams, since any of them may be using it.
pub struct Buffer<T> {
    gpu: Gpu,
    addr: u64,
    len: usize,
    values: PhantomData<T>,
}

impl<T> Buffer<T> {
    /// The number of values.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    fn allocate(gpu: &Gpu, len: usize) -> Result<Self, Error> {
        let addr = gpu
            .process
            .allocate(gpu.id, len.saturating_mul(size_of::<T>()) as u64, 0)
            .map_err(Error::guest)?;
        Ok(Self { gpu: gpu.clone(), addr: addr.0, len, values: PhantomData })
    }

    fn addr(&self) -> DeviceAddr {
        DeviceAddr(self.addr)
    }

    fn region(&self) -> Region {
        Region::linear(self.addr(), (self.len * size_of::<T>()) as u64)
    }
}

impl<T> Drop for Buffer<T> {
    fn drop(&mut self) {
        let _ = self.gpu.process.free(self.addr());
    }
}

/// An argument of a kernel: a plain value, or a [`Buffer`], which the kernel gets as a pointer.
pub trait Arg {
    /// What the kernel receives.
    fn bytes(&self) -> &[u8];
}

impl<T: Pod> Arg for T {
    fn bytes(&self) -> &[u8] {
        bytemuck::bytes_of(self)
    }
}

impl<T> Arg for Buffer<T> {
    fn bytes(&self) -> &[u8] {
        self.addr.bytes()
    }
}

/// The shape of a launch.
#[derive(Clone, Copy, Debug)]
pub struct Grid(guest::Grid);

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
