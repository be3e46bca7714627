//! The waves of one block, and what has finished and can be used again.

use std::collections::VecDeque;

use crate::isa::Wave;

#[derive(Default)]
pub(crate) struct Block {
    pub ready: VecDeque<Box<Wave>>,
    pub at_barrier: VecDeque<Box<Wave>>,
    pub shared: Vec<u8>,
}

impl Block {
    pub fn finished(&self) -> bool {
        self.ready.is_empty() && self.at_barrier.is_empty()
    }
}

/// What has finished, kept so that starting a block allocates nothing.
#[derive(Default)]
pub(super) struct FreeList {
    pub waves: VecDeque<Box<Wave>>,
    pub blocks: Vec<Block>,
}
