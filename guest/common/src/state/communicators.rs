//! What NCCL's calls keep for each communicator.

use std::collections::HashMap;

use evenbeat_core::collective::{Factor, MemberId};
use evenbeat_core::device::Element;
use evenbeat_guest::GpuId;

/// The operators of its own that a process may have at once.
pub(crate) const OPERATORS: usize = 4096;

#[derive(Default)]
pub(crate) struct Communicators {
    pub(crate) all: HashMap<MemberId, Communicator>,
    pub(crate) operators: HashMap<u32, Operator>,
}

#[derive(Clone, Copy)]
pub(crate) struct Communicator {
    pub(crate) gpu: GpuId,
    /// Whether making it waits for the other ranks.
    pub(crate) blocks: bool,
}

/// A sum of inputs that are multiplied first.
#[derive(Clone, Copy)]
pub(crate) struct Operator {
    pub(crate) member: MemberId,
    pub(crate) element: Element,
    pub(crate) factor: Factor,
}

impl Communicators {
    pub(crate) fn remove(&mut self, member: MemberId) {
        self.all.remove(&member);
        self.operators.retain(|_, operator| operator.member != member);
    }
}
