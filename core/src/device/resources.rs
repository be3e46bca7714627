//! What a device is opened with, and the handles by which later calls name those things.

use serde::{Deserialize, Serialize};

use super::region::{DeviceAddr, Extent, Region};
use crate::limits::QUEUES;

/// All that a back end must take from its driver when it opens.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Setup {
    /// Which of its session's GPUs this is. That decides where its arena belongs.
    pub gpu: GpuId,
    /// The size of the arena, or `None` for nearly all free memory.
    pub arena_bytes: Option<u64>,
    /// Whether all of the program's code is to be loaded, so that a default arena must leave room.
    pub preloads: bool,
    /// GPU memory outside the arena, for keys, slots and the status block.
    pub private_bytes: u64,
    /// Whether that begins with the [console](crate::console), unless the device is direct and keeps it
    /// elsewhere. With none, kernels' text is not wanted.
    pub has_console: bool,
    /// Compute units that only the pipeline's queues use, rounded up to what the GPU can split off.
    /// `None` leaves the number to the back end. With zero, all queues share the whole GPU.
    pub reserved_units: Option<u32>,
    /// Whether it is to run a program as a local GPU does, with no reserved units. Copies and fills may
    /// then be the driver's own, and [`Queue::TIME_SLICED`] gets past the program's kernels.
    pub is_direct: bool,
    /// The size of each [`HostBuffer`].
    pub host_buffers: Vec<usize>,
    /// The number of [`Fence`]s.
    pub fences: u32,
    /// How many of those, from the first, keep the time at which they are reached.
    pub timed_fences: u32,
}

/// One of a session's GPUs. They are numbered from zero, server by server.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize,
)]
pub struct GpuId(pub u8);

impl GpuId {
    /// The first `count` of them.
    pub fn all(count: usize) -> impl Iterator<Item = Self> + Clone {
        (0..count as u8).map(Self)
    }

    /// Its number.
    pub fn index(self) -> usize {
        self.0.into()
    }

    /// The addresses at which a back end puts this GPU's arena, if it can choose.
    ///
    /// The ranges of a session's GPUs do not overlap. Neither Linux nor a driver maps anything
    /// there unasked, so the same addresses are free in the program's process. The low 32 bits of
    /// the first addresses are not small numbers, so ordinary data is seldom mistaken for a
    /// pointer.
    pub const fn arena_room(self) -> Extent {
        Extent { addr: DeviceAddr(0x2000_8000_0000 + ((self.0 as u64) << 39)), len: 1 << 39 }
    }
}

/// An in-order queue of the GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Queue {
    /// One of [`QUEUES`] on the compute units that the program has.
    Program(u8),
    /// One of [`Queue::PIPELINES`] on the reserved compute units.
    Pipeline(u8),
}

impl Queue {
    /// The one program queue that has the reserved units too, so that a copy can run beside a
    /// kernel that fills the rest. Our kernels are kept small there, so that the pipeline always
    /// finds room.
    pub const COPIES: Self = Self::Program(QUEUES as u8 - 1);
    /// On a [direct](Setup::is_direct) device, our kernels here take turns with all others, and so run
    /// even beside one that fills the GPU. That interrupts it, and can take milliseconds. An AMD GPU
    /// cannot do so, and there this is a queue like any other.
    pub const TIME_SLICED: Self = Self::Pipeline(0);
    /// The number of pipeline queues.
    pub const PIPELINES: usize = 6;
    /// The number of queues of both kinds.
    pub const COUNT: usize = QUEUES + Self::PIPELINES;

    /// A number below [`COUNT`](Self::COUNT). The program's queues come first.
    pub fn index(self) -> usize {
        match self {
            Self::Program(index) => index.into(),
            Self::Pipeline(index) => QUEUES + usize::from(index),
        }
    }
}

/// An index into [`Setup::host_buffers`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HostBuffer(pub u32);

/// A marker in a queue that can be polled without waiting; an index below [`Setup::fences`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fence(pub u32);

/// A copy between a host buffer and GPU memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dma {
    /// Which way the bytes go.
    pub direction: Direction,
    /// The host's side.
    pub buffer: HostBuffer,
    /// Where in that the bytes start. They lie end to end there.
    pub offset: usize,
    /// The GPU's side: one layer, within one of the arena's pages unless it lies in the arena.
    pub region: Region,
}

impl Dma {
    /// One of the first `len` bytes of a host buffer.
    pub fn new(direction: Direction, buffer: HostBuffer, addr: DeviceAddr, len: usize) -> Self {
        Self { direction, buffer, offset: 0, region: Region::linear(addr, len as u64) }
    }

    /// The bytes that it uses of its host buffer.
    pub fn host_bytes(&self) -> std::ops::Range<usize> {
        self.offset..self.offset.saturating_add(self.region.bytes() as usize)
    }

    /// As much of a region as one DMA can take, from its byte `start` on and up to `most` bytes. It
    /// must have a span, and that byte.
    pub fn rows_of(whole: Region, start: u64, most: u64, page_bytes: u64) -> Region {
        // A driver also limits a pitch, to 2 GiB.
        let page_bytes = if page_bytes == 0 { 1 << 30 } else { page_bytes };
        let whole = whole.without_gaps();
        let run = whole.runs(start, whole.bytes() - start).next().expect("the region has the byte");
        let left_in_page = page_bytes - run.addr.0 % page_bytes;
        let row = Region::linear(run.addr, run.len.min(most).min(left_in_page));
        if row.width < whole.width || whole.height == 1 {
            return row;
        }
        let left_in_layer = whole.height - start / whole.width % whole.height;
        let in_page = (left_in_page - row.width) / whole.row_pitch + 1;
        let height = left_in_layer.min(in_page).min(most / row.width);
        Region { height, row_pitch: whole.row_pitch, ..row }
    }
}

/// A change of the addresses at which a page of GPU memory is mapped. Both are aligned to its size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PageMove {
    /// Where it is.
    pub from: DeviceAddr,
    /// Where it goes.
    pub to: DeviceAddr,
}

impl PageMove {
    /// No GPU has an address with this bit.
    const NOWHERE: u64 = 1 << 63;

    /// Unmaps a page from the arena without mapping it anywhere else. Such a move needs no new
    /// addresses, so a driver cannot refuse it for lack of them.
    pub fn out_of_reach(home: DeviceAddr) -> Self {
        Self { from: home, to: DeviceAddr(home.0 | Self::NOWHERE) }
    }

    /// Whether a page at this address is mapped.
    pub fn is_in_reach(addr: DeviceAddr) -> bool {
        addr.0 & Self::NOWHERE == 0
    }
}

/// Which way bytes travel, on the wire or on the bus.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Direction {
    /// Toward the GPU.
    Up,
    /// Toward the program.
    Down,
}

impl Direction {
    /// The other one.
    #[must_use]
    pub fn opposite(self) -> Self {
        if self == Self::Up { Self::Down } else { Self::Up }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dmas_cover_a_region_in_order_and_keep_within_pages() {
        let addr = DeviceAddr(1000);
        let shapes =
            [(300, 1, 1, 300, 300), (7, 9, 4, 7, 63), (7, 9, 4, 10, 90), (7, 9, 4, 10, 500)];
        for (width, height, depth, row_pitch, layer_pitch) in shapes {
            let whole = Region { addr, width, height, depth, row_pitch, layer_pitch };
            let bytes = |region: Region| {
                region.runs(0, region.bytes()).flat_map(|run| run.addr.0..run.addr.0 + run.len)
            };
            for most in [1, 5, 16, 1000] {
                let mut covered = Vec::new();
                while (covered.len() as u64) < whole.bytes() {
                    let part = Dma::rows_of(whole, covered.len() as u64, most, 128);
                    assert!(part.depth == 1 && (1..=most).contains(&part.bytes()), "{part:?}");
                    assert!(bytes(part).all(|at| at / 128 == part.addr.0 / 128), "{part:?}");
                    covered.extend(bytes(part));
                }
                assert!(bytes(whole).eq(covered), "{whole:?} in {most}");
            }
        }
        let dense = Region { addr, width: 7, height: 9, depth: 4, row_pitch: 7, layer_pitch: 63 };
        assert_eq!(Dma::rows_of(dense, 0, 1000, 0), Region::linear(addr, 252));
    }
}
