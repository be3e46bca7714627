//! A GPU on the test bench, under virtual time.

use std::time::Duration;

use evenbeat_backend_sim::{SimConfig, SimGpu};
use evenbeat_core::device::{Device, DeviceAddr, Direction, Dma, Fence, HostBuffer, Queue, Setup};

pub const PROGRAM: Queue = Queue::Program(0);
pub const PUMP: Queue = Queue::Pump(0);
const BUFFER: HostBuffer = HostBuffer(0);

pub struct Bench {
    pub gpu: SimGpu,
    pub now: Duration,
    next: DeviceAddr,
}

impl Bench {
    pub fn new(config: &SimConfig, reserved_units: Option<u32>) -> Self {
        let host_buffers = vec![1 << 20];
        let setup = Setup { host_buffers, fences: 1, reserved_units, ..Setup::default() };
        let gpu = SimGpu::open(config, &setup).unwrap();
        Self { next: gpu.info().arena.addr, gpu, now: Duration::ZERO }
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
    pub fn finish(&mut self, queue: Queue) -> Duration {
        let start = self.now;
        self.gpu.signal(queue, Fence(0)).unwrap();
        loop {
            let next = self.gpu.advance(self.now);
            if self.gpu.reached(Fence(0)).unwrap() {
                return self.now - start;
            }
            self.now = self.now.max(next.expect("work is pending"));
        }
    }

    fn dma(&mut self, direction: Direction, addr: DeviceAddr, len: usize) {
        self.gpu.dma(PUMP, Dma { direction, buffer: BUFFER, addr, len }).unwrap();
        self.finish(PUMP);
    }
}
