//! What a device is opened with, and the handles by which later calls name those things.

use serde::{Deserialize, Serialize};

use super::region::{DeviceAddr, Extent};
use crate::limits::QUEUES;

/// All that a back end must take from its driver when it opens.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Setup {
    /// Which of its session's GPUs this is. That decides where its arena belongs.
    pub gpu: GpuId,
    /// The size of the arena, or `None` for nearly all free memory.
    pub arena_bytes: Option<u64>,
    /// GPU memory outside the arena, for keys, slots and the status block.
    pub private_bytes: u64,
    /// Compute units that only the pipeline's queues use, rounded up to what the GPU can split off.
    /// `None` leaves the number to the back end. With zero, all queues share the whole GPU.
    pub reserved_units: Option<u32>,
    /// The size of each [`HostBuffer`].
    pub host_buffers: Vec<usize>,
    /// The number of [`Fence`]s.
    pub fences: u32,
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
    /// The GPU's side.
    pub addr: DeviceAddr,
    /// The number of bytes.
    pub len: usize,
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
