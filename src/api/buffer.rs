//! Arrays in GPU memory, and the arguments of kernels.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use bytemuck::Pod;
use evenbeat_core::device::{DeviceAddr, Region};
use evenbeat_guest::{self as guest, Note};

use super::{Error, ErrorKind, Gpu, Kernel};

/// An array in one GPU's memory. It is freed once it and every graph that names it are dropped.
/// That waits for all the GPU's streams, since any of them may be using it.
pub struct Buffer<T> {
    pub(super) memory: Memory,
    len: usize,
    values: PhantomData<T>,
}

/// A share in an allocation. It is public only because [`Arg`] names it.
#[derive(Clone)]
pub struct Memory(Arc<Allocation>);

struct Allocation {
    gpu: Gpu,
    addr: u64,
    /// The node that allocates it, if a graph's does.
    node: Option<guest::Work>,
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

    pub(super) fn allocate(gpu: &Gpu, len: usize) -> Result<Self, Error> {
        let addr = gpu.process.allocate(gpu.id, Self::bytes(len), 0).map_err(Error::guest)?;
        Ok(Self::at(gpu, addr, len, None))
    }

    /// Also gives the work of the node that allocates it.
    pub(super) fn in_graph(gpu: &Gpu, len: usize) -> Result<(Self, guest::Work), Error> {
        let (work, addr) =
            gpu.process.allocate_work(gpu.id, Self::bytes(len)).map_err(Error::guest)?;
        Ok((Self::at(gpu, addr, len, Some(work.clone())), work))
    }

    pub(super) fn gpu(&self) -> &Gpu {
        &self.memory.0.gpu
    }

    pub(super) fn addr(&self) -> DeviceAddr {
        DeviceAddr(self.memory.0.addr)
    }

    pub(super) fn region(&self) -> Region {
        self.part(0..self.len)
    }

    pub(super) fn part(&self, values: Range<usize>) -> Region {
        Region::linear(self.addr().offset(Self::bytes(values.start)), Self::bytes(values.len()))
    }

    /// Fails unless it can be one end of a copy of some values, in a GPU's session.
    pub(super) fn check(&self, gpu: &Gpu, len: usize) -> Result<(), Error> {
        if self.len != len {
            let why = format!("a copy of {len} values with a buffer of {}", self.len);
            return Err(Error::new(ErrorKind::Invalid, why));
        }
        gpu.check_session(self.gpu())
    }

    fn at(gpu: &Gpu, DeviceAddr(addr): DeviceAddr, len: usize, node: Option<guest::Work>) -> Self {
        let memory = Memory(Arc::new(Allocation { gpu: gpu.clone(), addr, node }));
        Self { memory, len, values: PhantomData }
    }

    fn bytes(len: usize) -> u64 {
        len.saturating_mul(size_of::<T>()) as u64
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let (process, addr) = (&self.gpu.process, DeviceAddr(self.addr));
        let _ = match self.node.take() {
            Some(node) => {
                let _ = process.free_from_graph(addr);
                drop(node);
                process.reap()
            }
            // A host function would wait for itself.
            None if guest::in_host_function() => process.free_soon(addr),
            None => process.free(addr),
        };
    }
}

/// An argument of a kernel: a plain value, or a [`Buffer`], which the kernel gets as a pointer.
pub trait Arg {
    /// What the kernel receives.
    fn bytes(&self) -> &[u8];

    #[doc(hidden)]
    fn memory(&self) -> Option<&Memory> {
        None
    }
}

impl<T: Pod> Arg for T {
    fn bytes(&self) -> &[u8] {
        bytemuck::bytes_of(self)
    }
}

impl<T> Arg for Buffer<T> {
    fn bytes(&self) -> &[u8] {
        self.memory.0.addr.bytes()
    }

    fn memory(&self) -> Option<&Memory> {
        Some(&self.memory)
    }
}

/// Checks a kernel's arguments, and lays them out.
pub(super) fn pack(kernel: &Kernel, args: &[&dyn Arg]) -> Result<Vec<u8>, Error> {
    for (place, Memory(allocation)) in
        (1..).zip(args).filter_map(|(place, arg)| Some((place, arg.memory()?)))
    {
        kernel.gpu.check_session(&allocation.gpu)?;
        if allocation.gpu.id != kernel.gpu.id {
            return Err(Error::new(
                ErrorKind::Invalid,
                format!("argument {place} is on another GPU than the kernel"),
            ));
        }
    }
    let packed = kernel.kernel.info().pack(args.iter().map(|arg| arg.bytes()));
    packed.map_err(|why| Error::new(ErrorKind::Invalid, why))
}

/// What a node holds, so that the buffers among its arguments last as long as it does.
pub(super) fn keep(args: &[&dyn Arg]) -> Note {
    Arc::new(args.iter().filter_map(|arg| arg.memory().cloned()).collect::<Vec<_>>())
}
