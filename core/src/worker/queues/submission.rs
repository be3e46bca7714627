//! What a batch is made of.

use crate::device::{Builtin, DeviceAddr, Launch, Queue};
use crate::program::GpuOp;

/// One launch of a batch.
pub(in crate::worker) enum Submission {
    Launch(Queue, Launch),
    Builtin(Queue, Builtin),
}

impl Submission {
    /// The launch that does an operation. A replay has none, since it takes many.
    pub(in crate::worker) fn of(queue: Queue, op: GpuOp, scratch: DeviceAddr) -> Option<Self> {
        Some(match op {
            GpuOp::Launch(launch) => Self::Launch(queue, launch),
            GpuOp::Copy { from, to } => Self::Builtin(queue, Builtin::Copy { from, to }),
            GpuOp::Fill { to, pattern } => Self::Builtin(queue, Builtin::Fill { to, pattern }),
            GpuOp::Patch(patches) => Self::Builtin(queue, Builtin::Patch(patches)),
            GpuOp::Scan(scan) => Self::Builtin(queue, Builtin::Scan { scan, scratch }),
            GpuOp::Snapshot(list) => Self::Builtin(queue, Builtin::Snapshot(list)),
            GpuOp::Reduce(reduce) => Self::Builtin(queue, Builtin::Reduce(reduce)),
            GpuOp::Replay { .. } => return None,
        })
    }
}
