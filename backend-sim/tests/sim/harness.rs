//! A GPU under virtual time.

use std::time::Duration;

use evenbeat_backend_sim::{SimConfig, SimGpu};
use evenbeat_core::device::{
    Device, DeviceAddr, DeviceError, Direction, Dma, Fence, HostBuffer, Launch, ModuleId,
    ModuleInfo, Queue, Setup,
};

pub const PROGRAM: Queue = Queue::Program(0);
pub const PIPELINE: Queue = Queue::Pipeline(0);
const BUFFER: HostBuffer = HostBuffer(0);

pub struct Harness {
    pub gpu: SimGpu,
    pub now: Duration,
    pub module: ModuleInfo,
    next: DeviceAddr,
}

impl Harness {
    pub fn new(config: &SimConfig, reserved_units: Option<u32>) -> Self {
        let host_buffers = vec![1 << 20];
        let setup = Setup { host_buffers, fences: 1, reserved_units, ..Setup::default() };
        let gpu = SimGpu::open(config, &setup).unwrap();
        Self {
            next: gpu.info().arena.addr,
            gpu,
            now: Duration::ZERO,
            module: ModuleInfo::default(),
        }
    }

    /// A GPU that has loaded a module, and is ready for work.
    pub fn with_code(config: &SimConfig, reserved_units: Option<u32>, image: &[u8]) -> Self {
        let mut harness = Self::new(config, reserved_units);
        harness.module = harness.gpu.load(ModuleId(0), image).unwrap();
        harness.now = harness.gpu.blocked();
        harness
    }

    pub fn kernel(&self, name: &str, blocks: u32, threads: u32, args: &[u64]) -> Launch {
        let kernel = self.module.kernels.iter().position(|k| k.name == name).unwrap() as u32;
        let args = args.iter().flat_map(|arg| arg.to_le_bytes()).collect();
        Launch::plain(ModuleId(0), kernel, [blocks, 1, 1], [threads, 1, 1], args)
    }

    /// Gives the time that it took.
    pub fn run(&mut self, launch: &Launch) -> Result<Duration, DeviceError> {
        self.gpu.launch(PROGRAM, launch)?;
        self.finish(PROGRAM)
    }

    pub fn words(&mut self, addr: DeviceAddr, count: usize) -> Vec<u64> {
        self.download(addr, 8 * count)
            .as_chunks()
            .0
            .iter()
            .map(|b| u64::from_le_bytes(*b))
            .collect()
    }

    pub fn alloc(&mut self, len: u64) -> DeviceAddr {
        let addr = self.next;
        self.next = addr.offset(len.next_multiple_of(256));
        addr
    }

    pub fn upload(&mut self, bytes: &[u8]) -> DeviceAddr {
        let addr = self.alloc(bytes.len() as u64);
        self.gpu.host_buffer(BUFFER)[..bytes.len()].copy_from_slice(bytes);
        self.dma(Direction::Up, addr, bytes.len());
        addr
    }

    pub fn download(&mut self, addr: DeviceAddr, len: usize) -> Vec<u8> {
        self.dma(Direction::Down, addr, len);
        self.gpu.host_buffer(BUFFER)[..len].to_vec()
    }

    /// Runs until a queue is empty, and gives the time that took.
    pub fn finish(&mut self, queue: Queue) -> Result<Duration, DeviceError> {
        let start = self.now;
        self.gpu.signal(queue, Fence(0))?;
        loop {
            let next = self.gpu.advance(self.now);
            if self.gpu.reached(Fence(0))? {
                return Ok(self.now - start);
            }
            self.now = self.now.max(next.expect("work is pending"));
        }
    }

    fn dma(&mut self, direction: Direction, addr: DeviceAddr, len: usize) {
        self.gpu.dma(PIPELINE, Dma::new(direction, BUFFER, addr, len)).unwrap();
        self.finish(PIPELINE).unwrap();
    }
}
