//! An open device, a clock for it, and seeded inputs.

use std::time::{Duration, Instant};

use evenbeat_core::device::{
    Builtin, Device, DeviceAddr, DeviceError, Direction, Dma, Extent, Fence, HostBuffer, Launch,
    ModuleId, Queue, Setup, Tag, TagAt,
};
use evenbeat_core::limits::QUEUES;
use rand_xoshiro::Xoshiro256PlusPlus;
use rand_xoshiro::rand_core::{RngCore, SeedableRng};

use crate::{Probe, Size};

pub const PROGRAM: Queue = Queue::Program(0);
pub const PIPELINE: Queue = Queue::Pipeline(0);
/// The queue of [`Harness::read`] and [`Harness::write`], which no check holds up.
pub const TRANSFERS: Queue = Queue::Pipeline(Queue::PIPELINES as u8 - 1);
/// A fence and a host buffer that the harness leaves to the checks.
pub const SPARE_FENCE: Fence = Fence(1);
pub const SPARE_BUFFER: HostBuffer = HostBuffer(1);

/// Only a device that hangs comes near this.
const TIMEOUT: Duration = Duration::from_secs(120);
const POLL: Duration = Duration::from_micros(50);

type Open<'a> = &'a dyn Fn(&Setup) -> Box<dyn Device>;

pub struct Harness<'a> {
    pub setup: Setup,
    pub size: Size,
    open: Open<'a>,
    device: Option<Box<dyn Device>>,
    now: Duration,
    allocated: u64,
    random: Xoshiro256PlusPlus,
}

/// Every queue, the program's first.
pub fn queues() -> impl Iterator<Item = Queue> {
    (0..QUEUES as u8).map(Queue::Program).chain((0..Queue::PIPELINES as u8).map(Queue::Pipeline))
}

/// Like `assert_eq`, but it shows only the first difference.
#[track_caller]
pub fn assert_same(found: &[u8], expected: &[u8], what: impl std::fmt::Debug) {
    assert_eq!(found.len(), expected.len(), "the length of {what:?}");
    if found != expected {
        let at = found.iter().zip(expected).take_while(|(a, b)| a == b).count();
        panic!("byte {at} is {:#04x}, not {:#04x}, in {what:?}", found[at], expected[at]);
    }
}

impl<'a> Harness<'a> {
    pub fn new(open: Open<'a>, size: Size, seed: u64) -> Self {
        let setup = Setup {
            has_console: false,
            preloads: false,
            gpu: Default::default(),
            arena_bytes: Some(size.pick(1 << 20, 16 << 20, 256 << 20)),
            private_bytes: 512 << 10,
            reserved_units: None,
            is_direct: false,
            timed_fences: 0,
            host_buffers: vec![size.bytes() as usize, 4099],
            fences: 2 + QUEUES as u32 + Queue::PIPELINES as u32,
        };
        let random = Xoshiro256PlusPlus::seed_from_u64(seed);
        Self { setup, size, open, device: None, now: Duration::ZERO, allocated: 0, random }
    }

    /// The device, which the first call opens with the setup as it then is.
    pub fn device(&mut self) -> &mut dyn Device {
        self.device.get_or_insert_with(|| (self.open)(&self.setup)).as_mut()
    }

    pub fn close(&mut self) {
        self.device = None;
        self.now = Duration::ZERO;
        self.allocated = 0;
    }

    pub fn probe(&mut self) -> Probe {
        Probe::load(self.device(), ModuleId(0))
    }

    /// Takes zeros from the arena, aligned to 256 bytes.
    pub fn allocate(&mut self, len: u64) -> DeviceAddr {
        let arena = self.device().info().arena;
        let addr = arena.addr.offset(self.allocated);
        assert!(arena.contains(Extent { addr, len }), "the check's arena is too small");
        self.allocated += len.next_multiple_of(256);
        addr
    }

    /// A tag whose word is still zero.
    pub fn tag(&mut self) -> TagAt {
        TagAt { word: self.allocate(8), tag: Tag(1 << 40 | self.below(1 << 40)) }
    }

    pub fn submit(&mut self, queue: Queue, builtin: &Builtin) {
        self.device().builtin(queue, builtin).expect("submitting a builtin");
    }

    pub fn launch(&mut self, queue: Queue, launch: &Launch) {
        self.device().launch(queue, launch).expect("launching");
    }

    /// Submits a builtin and waits for it.
    pub fn run(&mut self, queue: Queue, builtin: &Builtin) {
        self.submit(queue, builtin);
        self.finish(queue);
    }

    pub fn finish(&mut self, queue: Queue) {
        self.try_finish(queue).expect("waiting for a queue");
    }

    pub fn try_finish(&mut self, queue: Queue) -> Result<(), DeviceError> {
        self.device().signal(queue, Fence(0))?;
        self.poll(queue, |harness| harness.device().reached(Fence(0)))
    }

    /// Waits for a tag and for nothing else, as the server does.
    pub fn await_tag(&mut self, at: TagAt) {
        self.poll(at, |harness| Ok(harness.read_word(at.word) == at.tag.0))
            .expect("waiting for a tag");
    }

    pub fn poll(
        &mut self,
        what: impl std::fmt::Debug,
        mut done: impl FnMut(&mut Self) -> Result<bool, DeviceError>,
    ) -> Result<(), DeviceError> {
        let start = Instant::now();
        while !done(self)? {
            assert!(start.elapsed() < TIMEOUT, "still waiting for {what:?}");
            let now = self.now;
            let next = self.device().advance(now);
            self.now = next.unwrap_or_default().max(now + POLL);
            if next.is_none() {
                std::thread::sleep(POLL);
            }
        }
        Ok(())
    }

    pub fn write(&mut self, mut addr: DeviceAddr, bytes: &[u8]) {
        for piece in bytes.chunks(self.setup.host_buffers[0]) {
            self.device().host_buffer(HostBuffer(0))[..piece.len()].copy_from_slice(piece);
            addr = self.transfer(Direction::Up, addr, piece.len());
        }
    }

    pub fn read(&mut self, mut addr: DeviceAddr, len: u64) -> Vec<u8> {
        let mut bytes = vec![0; len as usize];
        for piece in bytes.chunks_mut(self.setup.host_buffers[0]) {
            addr = self.transfer(Direction::Down, addr, piece.len());
            piece.copy_from_slice(&self.device().host_buffer(HostBuffer(0))[..piece.len()]);
        }
        bytes
    }

    pub fn read_word(&mut self, addr: DeviceAddr) -> u64 {
        u64::from_le_bytes(self.read(addr, 8).try_into().unwrap())
    }

    /// Writes random bytes, and returns them.
    pub fn write_random(&mut self, addr: DeviceAddr, len: u64) -> Vec<u8> {
        let bytes = self.bytes(len);
        self.write(addr, &bytes);
        bytes
    }

    #[track_caller]
    pub fn expect(&mut self, addr: DeviceAddr, expected: &[u8], what: impl std::fmt::Debug) {
        assert_same(&self.read(addr, expected.len() as u64), expected, what);
    }

    pub fn below(&mut self, end: u64) -> u64 {
        self.random.next_u64() % end
    }

    /// A number up to `most`, each order of magnitude about as likely as another.
    pub fn length(&mut self, most: u64) -> u64 {
        let shift = self.below(most.max(1).ilog2() as u64 + 1);
        self.below((most >> shift) + 1)
    }

    pub fn bytes(&mut self, len: u64) -> Vec<u8> {
        let mut bytes = vec![0; len as usize];
        self.random.fill_bytes(&mut bytes);
        bytes
    }

    pub fn array<const N: usize>(&mut self) -> [u8; N] {
        self.bytes(N as u64).try_into().unwrap()
    }

    /// One queue on each set of compute units, in turn, since their launches differ in shape.
    pub fn either_queue(case: usize) -> Queue {
        [PIPELINE, PROGRAM][case % 2]
    }

    /// Returns the address after the bytes.
    fn transfer(&mut self, direction: Direction, addr: DeviceAddr, len: usize) -> DeviceAddr {
        let dma = Dma::new(direction, HostBuffer(0), addr, len);
        self.device().dma(TRANSFERS, dma).expect("starting a DMA");
        self.finish(TRANSFERS);
        addr.offset(len as u64)
    }
}
