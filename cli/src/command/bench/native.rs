//! A GPU, straight through its back end, with no session in between.

use std::cell::{Cell, RefCell, RefMut};
use std::rc::Rc;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use evenbeat::{Arg, Pod};
use evenbeat_core::device::{
    Builtin, Device, DeviceAddr, DeviceInfo, Direction, Dma, Fence, HostBuffer, Launch, ModuleId,
    ModuleInfo, Queue, Region, Setup,
};
use evenbeat_graph_workload::{Runner, code_for};

use crate::command::backend::GpuArgs;

pub const QUEUE: Queue = Queue::Program(0);

/// Pageable memory crosses through two pinned buffers of this size in turn, as in a vendor's runtime.
const BOUNCE_BYTES: usize = 4 << 20;
const MODULE: ModuleId = ModuleId(0);

pub struct Native {
    device: RefCell<Box<dyn Device>>,
    info: DeviceInfo,
    module: ModuleInfo,
    opened: Instant,
    /// The buffers that exist, as a stack: the room of one is reused once all above it are gone.
    buffers: RefCell<Vec<(u64, Rc<Cell<bool>>)>>,
}

pub struct NativeBuffer {
    addr: u64,
    bytes: usize,
    live: Rc<Cell<bool>>,
}

impl Native {
    /// The whole GPU.
    pub fn open(gpu: &GpuArgs) -> Result<Self> {
        Self::reserving(gpu, Some(0))
    }

    pub fn reserving(gpu: &GpuArgs, reserved_units: Option<u32>) -> Result<Self> {
        let setup = Setup {
            gpu: Default::default(),
            reserved_units,
            host_buffers: vec![BOUNCE_BYTES; 2],
            fences: 1,
            ..Setup::default()
        };
        let mut device = gpu.open(0, setup)?;
        let info = device.info().clone();
        let module =
            device.load(MODULE, code_for(info.arch.split(':').next().unwrap_or_default())?)?;
        Ok(Self {
            device: RefCell::new(device),
            info,
            module,
            opened: Instant::now(),
            buffers: RefCell::default(),
        })
    }

    pub fn info(&self) -> &DeviceInfo {
        &self.info
    }

    pub fn device(&self) -> RefMut<'_, Box<dyn Device>> {
        self.device.borrow_mut()
    }

    /// Spins on the one queue, as a vendor's runtime does by default.
    fn wait(&self, device: &mut dyn Device) -> Result<()> {
        device.signal(QUEUE, Fence(0))?;
        while !device.reached(Fence(0))? {
            device.advance(self.opened.elapsed());
        }
        Ok(())
    }

    fn allocate(&self, bytes: usize) -> Result<NativeBuffer> {
        let mut buffers = self.buffers.borrow_mut();
        let arena = self.info.arena;
        while buffers.pop_if(|(_, live)| !live.get()).is_some() {}
        let start = buffers.last().map_or(0, |&(end, _)| end);
        let end = (start + bytes as u64).next_multiple_of(256);
        let live = Rc::new(Cell::new(true));
        ensure!(end <= arena.len, "the GPU is out of memory");
        buffers.push((end, Rc::clone(&live)));
        Ok(NativeBuffer { addr: arena.addr.0 + start, bytes, live })
    }
}

impl Runner for Native {
    type Buffer<T: Pod> = NativeBuffer;

    fn compute_units(&self) -> u32 {
        self.info.compute_units
    }

    fn zeros<T: Pod>(&self, len: usize) -> Result<NativeBuffer> {
        let buffer = self.allocate(len * size_of::<T>())?;
        if len > 0 {
            self.device()
                .builtin(QUEUE, &Builtin::Fill { to: buffer.region(), pattern: [0; 4] })?;
        }
        Ok(buffer)
    }

    fn upload<T: Pod>(&self, values: &[T]) -> Result<NativeBuffer> {
        let buffer = self.allocate(size_of_val(values))?;
        let mut device = self.device();
        for (index, part) in bytemuck::cast_slice::<T, u8>(values).chunks(BOUNCE_BYTES).enumerate()
        {
            let dma = buffer.dma(Direction::Up, index);
            device.host_buffer(dma.buffer)[dma.host_bytes()].copy_from_slice(part);
            self.wait(&mut **device)?;
            device.dma(QUEUE, dma)?;
        }
        self.wait(&mut **device)?;
        Ok(buffer)
    }

    fn len<T: Pod>(buffer: &NativeBuffer) -> usize {
        buffer.bytes / size_of::<T>()
    }

    fn read<T: Pod>(&self, buffer: &NativeBuffer, values: &mut [T]) -> Result<()> {
        let mut device = self.device();
        let mut dmas = (0..buffer.bytes.div_ceil(BOUNCE_BYTES))
            .map(|index| buffer.dma(Direction::Down, index));
        dmas.next().map_or(Ok(()), |first| device.dma(QUEUE, first))?;
        for (index, part) in
            bytemuck::cast_slice_mut::<T, u8>(values).chunks_mut(BOUNCE_BYTES).enumerate()
        {
            self.wait(&mut **device)?;
            dmas.next().map_or(Ok(()), |next| device.dma(QUEUE, next))?;
            part.copy_from_slice(&device.host_buffer(HostBuffer(index as u32 % 2))[..part.len()]);
        }
        Ok(())
    }

    fn launch(&self, name: &str, blocks: u32, threads: u32, args: &[&dyn Arg]) -> Result<()> {
        let (info, kernel) = self
            .module
            .kernels
            .iter()
            .zip(0..)
            .find(|(info, _)| info.name == name)
            .context("no such kernel")?;
        let args = info.pack(args.iter().map(|arg| arg.bytes()))?.into();
        let launch = Launch::plain(MODULE, kernel, [blocks, 1, 1], [threads, 1, 1], args);
        Ok(self.device().launch(QUEUE, &launch)?)
    }
}

impl NativeBuffer {
    pub fn addr(&self) -> DeviceAddr {
        DeviceAddr(self.addr)
    }

    pub fn region(&self) -> Region {
        Region::linear(self.addr(), self.bytes as u64)
    }

    fn dma(&self, direction: Direction, index: usize) -> Dma {
        let start = index * BOUNCE_BYTES;
        let addr = self.addr().offset(start as u64);
        let len = BOUNCE_BYTES.min(self.bytes - start);
        Dma::new(direction, HostBuffer(index as u32 % 2), addr, len)
    }
}

impl Arg for NativeBuffer {
    fn bytes(&self) -> &[u8] {
        self.addr.bytes()
    }
}

impl Drop for NativeBuffer {
    fn drop(&mut self) {
        self.live.set(false);
    }
}
