//! Arrays in GPU memory, and the arguments of kernels.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use bytemuck::Pod;
use evenbeat_core::device::{DeviceAddr, Region};
use evenbeat_guest::{self as guest, Args, Note};

use super::{Error, ErrorKind, Gpu, Kernel, Module};

/// An array in one GPU's memory. It is freed once it and every graph that names it are dropped.
/// That waits for all the GPU's streams, since any of them may be using it.
pub struct Buffer<T> {
    pub(super) memory: Memory,
    len: usize,
    values: PhantomData<T>,
}

/// A box of values within a [`Buffer`], from [`Buffer::window`].
pub struct Window<'a, T> {
    pub(super) buffer: &'a Buffer<T>,
    pub(super) region: Region,
}

/// A share in an allocation. It is public only because [`Arg`] names it.
#[derive(Clone)]
pub struct Memory(Arc<Allocation>);

struct Allocation {
    gpu: Gpu,
    addr: u64,
    origin: Origin,
}

enum Origin {
    Arena,
    /// With the node that allocates it.
    Graph(Box<guest::Work>),
    /// A variable, which keeps its module loaded.
    Module(guest::Module),
    Freed,
}

impl Module {
    /// A `__device__` or `__constant__` variable, by its symbol. Dropping the buffer frees nothing.
    pub fn variable<T: Pod>(&self, name: &str) -> Result<Buffer<T>, Error> {
        Buffer::variable(&self.gpu, &self.module, name)
    }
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

    /// Sees it as layers of `height` rows of `width` values, and takes these columns, rows and
    /// layers.
    pub fn window(
        &self,
        [width, height]: [usize; 2],
        [columns, rows, layers]: [Range<usize>; 3],
    ) -> Result<Window<'_, T>, Error> {
        let layer = width.saturating_mul(height);
        let depth = self.len.checked_div(layer).unwrap_or(0);
        let within = |range: &Range<usize>, most| range.start <= range.end && range.end <= most;
        if !(within(&columns, width) && within(&rows, height) && within(&layers, depth)) {
            let why = format!(
                "{columns:?} x {rows:?} x {layers:?} is not within {width} x {height} x {depth} values"
            );
            return Err(Error::new(ErrorKind::Invalid, why));
        }
        let mut region = Region {
            addr: self.addr(),
            width: Self::bytes(columns.len()),
            height: rows.len() as u64,
            depth: layers.len() as u64,
            row_pitch: Self::bytes(width),
            layer_pitch: Self::bytes(layer),
        };
        if region.bytes() > 0 {
            let first = layers.start * layer + rows.start * width + columns.start;
            region.addr = region.addr.offset(Self::bytes(first));
        }
        Ok(Window { buffer: self, region })
    }

    pub(super) fn variable(gpu: &Gpu, module: &guest::Module, name: &str) -> Result<Self, Error> {
        let extent = gpu.process.modules().global(module, name).map_err(Error::guest)?;
        let bytes = extent.len as usize;
        let each = size_of::<T>();
        if bytes.checked_rem(each) != Some(0) {
            let why = format!("{name:?} has {bytes} bytes, which do not make values of {each}");
            return Err(Error::new(ErrorKind::Invalid, why));
        }
        Ok(Self::at(gpu, extent.addr, bytes / each, Origin::Module(module.clone())))
    }

    pub(super) fn allocate(gpu: &Gpu, len: usize) -> Result<Self, Error> {
        let addr =
            gpu.process.memory().allocate(gpu.id, Self::bytes(len), 0).map_err(Error::guest)?;
        Ok(Self::at(gpu, addr, len, Origin::Arena))
    }

    /// Also gives the work of the node that allocates it.
    pub(super) fn in_graph(gpu: &Gpu, len: usize) -> Result<(Self, guest::Work), Error> {
        let (work, addr) = gpu
            .process
            .graph_memory()
            .allocate_work(gpu.id, Self::bytes(len))
            .map_err(Error::guest)?;
        Ok((Self::at(gpu, addr, len, Origin::Graph(Box::new(work.clone()))), work))
    }

    pub(super) fn gpu(&self) -> &Gpu {
        &self.memory.0.gpu
    }

    pub(super) fn addr(&self) -> DeviceAddr {
        DeviceAddr(self.memory.0.addr)
    }

    pub(super) fn region(&self) -> Region {
        self.part(0..self.len).region
    }

    pub(super) fn part(&self, values: Range<usize>) -> Window<'_, T> {
        let first = self.addr().offset(Self::bytes(values.start));
        Window { buffer: self, region: Region::linear(first, Self::bytes(values.len())) }
    }

    /// Fails unless it can be one end of a copy of some values, in a GPU's session.
    pub(super) fn check(&self, gpu: &Gpu, len: usize) -> Result<(), Error> {
        if self.len != len {
            let why = format!("a copy of {len} values with a buffer of {}", self.len);
            return Err(Error::new(ErrorKind::Invalid, why));
        }
        gpu.check_session(self.gpu())
    }

    fn at(gpu: &Gpu, DeviceAddr(addr): DeviceAddr, len: usize, origin: Origin) -> Self {
        let memory = Memory(Arc::new(Allocation { gpu: gpu.clone(), addr, origin }));
        Self { memory, len, values: PhantomData }
    }

    fn bytes(len: usize) -> u64 {
        len.saturating_mul(size_of::<T>()) as u64
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let process = &self.gpu.process;
        let addr = DeviceAddr(self.addr);
        let _ = match std::mem::replace(&mut self.origin, Origin::Freed) {
            Origin::Module(module) => {
                drop(module);
                Ok(())
            }
            Origin::Freed => Ok(()),
            Origin::Graph(node) => {
                let _ = process.graph_memory().free_live(addr);
                drop(node);
                process.graph_memory().free_unused()
            }
            // A host function would wait for itself.
            Origin::Arena if guest::in_host_function() => process.memory().free_soon(addr),
            Origin::Arena => process.memory().free(addr),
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
pub(super) fn pack(kernel: &Kernel, args: &[&dyn Arg]) -> Result<Args, Error> {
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
    let packed = kernel.kernel.info().pack_in(args.iter().map(|arg| arg.bytes()), Args::zeroed);
    packed.map_err(|why| Error::new(ErrorKind::Invalid, why))
}

/// What a node holds, so that the buffers among its arguments last as long as it does.
pub(super) fn keep(args: &[&dyn Arg]) -> Note {
    Arc::new(args.iter().filter_map(|arg| arg.memory().cloned()).collect::<Vec<_>>())
}
