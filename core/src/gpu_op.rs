//! Work that involves only the GPU. Requests, commands and cached graphs all carry it unchanged.

use serde::{Deserialize, Serialize};

use crate::device::{ChangeList, Isolation, Launch, Patch, Patches, Reduce, Region, Scan};
use crate::record::QueueSet;

/// Work that involves only the GPU. It travels to the server as it is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum GpuOp {
    /// One of the program's kernels.
    Launch(Launch),
    /// A copy between two regions of the same width, height and depth.
    Copy {
        /// The source.
        from: Region,
        /// The destination.
        to: Region,
    },
    /// Sets byte `i` of each row to byte `i % 4` of a pattern.
    Fill {
        /// The destination.
        to: Region,
        /// The pattern.
        pattern: [u8; 4],
    },
    /// Runs a cached graph.
    Replay {
        /// The cached graph.
        cached_graph: CachedGraphId,
        /// Takes its strands after the first. The client chooses these, whatever the process says.
        lent: QueueSet,
    },
    /// A [`Builtin::Patch`](crate::device::Builtin::Patch).
    Patch(Patches),
    /// A [`Builtin::Scan`](crate::device::Builtin::Scan).
    Scan(Scan),
    /// A [`Builtin::Snapshot`](crate::device::Builtin::Snapshot).
    Snapshot(ChangeList),
    /// A [`Builtin::Reduce`](crate::device::Builtin::Reduce). Only the client makes these.
    Reduce(Reduce),
}

impl GpuOp {
    /// For a patch or a scan that asks for isolation: which, and its least memory traffic.
    pub(crate) fn isolation(&self) -> Option<(Isolation, u64)> {
        let asked = match self {
            Self::Patch(it) => (it.isolation, u64::from(it.count) * Patch::TRAFFIC),
            Self::Scan(it) => (it.isolation, it.traffic(0)),
            _ => return None,
        };
        (asked.0 != Isolation::None).then_some(asked)
    }

    pub(crate) fn with_isolation(&self, isolation: Isolation) -> Self {
        match *self {
            Self::Patch(patches) => Self::Patch(Patches { isolation, ..patches }),
            Self::Scan(scan) => Self::Scan(Scan { isolation, ..scan }),
            _ => self.clone(),
        }
    }
}

/// A cached graph on one GPU. The client numbers them, and no number is used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct CachedGraphId(pub u64);
