//! A record of all that could decide how long a kernel takes.

use super::lanes::active;

/// One thing that a wave did.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TraceEvent {
    /// It began an instruction. That instruction's accesses follow.
    Instruction {
        /// The instruction's address.
        pc: u64,
        /// The lanes that were on.
        exec: u64,
    },
    /// It read, wrote or updated memory. A scalar load counts as one of lane 0.
    Access {
        /// Which memory.
        space: AddressSpace,
        /// What each lane moved.
        bytes: u8,
        /// Each lane that took part, with its address.
        lanes: Vec<(usize, u64)>,
    },
}

impl TraceEvent {
    #[cold]
    pub(super) fn access(space: AddressSpace, bytes: u8, addrs: &[u64], lanes: u64) -> Self {
        Self::Access { space, bytes, lanes: active(lanes).map(|it| (it, addrs[it])).collect() }
    }
}

/// The kinds of memory that a thread has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AddressSpace {
    /// The GPU's memory.
    Global,
    /// The shared memory of its block.
    Shared,
    /// Its own.
    Private,
}
