//! Where things lie in the GPU's address space. Unmapped gaps keep them apart.

use std::io;
use std::ops::Range;

use evenbeat_core::device::{Extent, GpuId, Queue};

use crate::Memory;

pub const PAGE: u64 = 4096;
pub const GAP: u64 = 2 << 20;

/// The memory of all modules together, their variables included.
pub const MODULE_BYTES: u64 = 8 << 30;

/// Above the room of every arena, and below the addresses that programs reserve. Linux puts nothing of a process here unless it is asked to.
const BASE: u64 = 0x4000_0000_0000;

pub const PRIVATE: Range<u64> = area(2);
/// What kernels get from `malloc`.
pub const HEAP: Range<u64> = area(3);
/// What kernels call their host through.
pub const HOSTCALL: Range<u64> = area(4);
const LAUNCHES: Range<u64> = area(5);

/// Where a GPU's modules start. No two GPUs of a session have a variable at one address.
pub fn modules(gpu: GpuId) -> u64 {
    area(6).start + (u64::from(gpu.0) << 36)
}

/// The memory in which a queue's running kernel finds its packet and arguments.
pub fn launch_area(queue: usize) -> u64 {
    LAUNCHES.start + queue as u64 * GAP
}

/// Maps what a GPU has from the start.
pub fn map(
    memory: &mut Memory,
    gpu: GpuId,
    arena_bytes: u64,
    private_bytes: u64,
) -> io::Result<()> {
    let Extent { addr, len } = gpu.arena_room();
    let launches = (0..Queue::COUNT).map(|queue| (launch_area(queue)..LAUNCHES.end, 64 << 10));
    let fixed =
        [(addr.0..addr.0 + len - GAP, arena_bytes), (PRIVATE, private_bytes), (HOSTCALL, 64 << 20)];
    for (area, len) in fixed.into_iter().chain(launches).filter(|(_, len)| *len > 0) {
        if len > area.end - area.start {
            return Err(io::Error::other(format!("it cannot have {len} bytes of memory")));
        }
        memory.map(area.start, len.next_multiple_of(PAGE))?;
    }
    Ok(())
}

const fn area(index: u64) -> Range<u64> {
    BASE + (index << 37)..BASE + ((index + 1) << 37) - GAP
}
