//! The memory through which kernels call their host, and the code of the kernel that answers them.

use evenbeat_core::device::{DeviceAddr, DeviceInfo};
use evenbeat_core::limits::QUEUES;

pub const SOURCE: &str = concat!(include_str!("length.h"), include_str!("hostcalls.hip"));
pub const PREPARE: &str = "evenbeat_prepare_hostcalls";
pub const ANSWER: &str = "evenbeat_answer_hostcalls";
pub const PREPARE_THREADS: u32 = 256;

/// The built code for a target, if any is shipped.
pub fn shipped(arch: &str) -> Option<&'static [u8]> {
    Some(match arch.split(':').next()? {
        "gfx90a" => include_bytes!("../../code/hostcalls.gfx90a.hsaco"),
        "gfx942" => include_bytes!("../../code/hostcalls.gfx942.hsaco"),
        "gfx950" => include_bytes!("../../code/hostcalls.gfx950.hsaco"),
        "gfx1100" => include_bytes!("../../code/hostcalls.gfx1100.hsaco"),
        "gfx1201" => include_bytes!("../../code/hostcalls.gfx1201.hsaco"),
        _ => return None,
    })
}

/// What `malloc` may hold at once.
pub const HEAP_BYTES: u64 = 128 << 20;
/// These are as in the source.
const BUFFER_BYTES: u64 = 48;
const COUNTER_BYTES: u64 = 4 << 20;
const PAGE_BYTES: u64 = 4096;
const SLAB_BYTES: u64 = 2 << 20;
const HEADER_BYTES: u64 = 24;
const PAYLOAD_BYTES: u64 = 4096;

/// From the start of the memory, where the server lies with its buffers first.
const PRINT_BUFFER: u64 = 0x400;
const DOORBELL: u64 = 0x500;
const HEAP_STATE: u64 = 0x1000;
const COUNTER: u64 = 256 << 10;
const CLEARED: u64 = COUNTER + 0x100;
const BLOCKS: u64 = COUNTER + COUNTER_BYTES;
const HEADERS: u64 = BLOCKS + HEAP_BYTES / PAGE_BYTES * 4;

/// Where the parts of that memory lie.
#[derive(Clone, Copy, Default)]
pub struct Layout {
    pub server: DeviceAddr,
    /// Those of each queue.
    packets: u64,
}

impl Layout {
    /// Has the memory allocated, with a packet in each of the program's queues for each wave that the
    /// GPU holds.
    pub fn new<E>(
        gpu: &DeviceInfo,
        allocate: impl FnOnce(u64) -> Result<DeviceAddr, E>,
    ) -> Result<Self, E> {
        let packets = u64::from(gpu.cus()) * u64::from(gpu.cu_waves());
        let bytes = Self::payloads(packets).1 + SLAB_BYTES + HEAP_BYTES;
        Ok(Self { server: allocate(bytes)?, packets })
    }

    /// What the kernels of one of the program's queues are given.
    pub fn buffer(self, queue: usize) -> DeviceAddr {
        self.server.offset(queue as u64 * BUFFER_BYTES)
    }

    /// For kernels that print into a buffer instead. It has no room, so they print nothing.
    pub fn print_buffer(self) -> DeviceAddr {
        self.server.offset(PRINT_BUFFER)
    }

    /// The zeros in which `malloc` keeps its records.
    pub fn heap_state(self) -> DeviceAddr {
        self.server.offset(HEAP_STATE)
    }

    /// The arguments of [`PREPARE`].
    pub fn preparation(self) -> Vec<u8> {
        let Self { server: DeviceAddr(start), packets } = self;
        let (payloads, end) = Self::payloads(packets);
        let words = [
            start,
            CLEARED / 8,
            start + DOORBELL,
            start + COUNTER,
            start + HEADERS,
            start + payloads,
            packets,
            (QUEUES as u64 * packets + 1).next_power_of_two() - 1,
            start + BLOCKS,
            (start + end).next_multiple_of(SLAB_BYTES),
            HEAP_BYTES,
        ];
        words.map(u64::to_le_bytes).concat()
    }

    /// Where the payloads start and end.
    fn payloads(packets: u64) -> (u64, u64) {
        let entries = QUEUES as u64 * packets + 1;
        let start = (HEADERS + entries * HEADER_BYTES).next_multiple_of(PAYLOAD_BYTES);
        (start, start + entries * PAYLOAD_BYTES)
    }
}
