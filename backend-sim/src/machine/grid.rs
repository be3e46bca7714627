//! A kernel's blocks.

use std::sync::Arc;

use evenbeat_core::failure::FaultKind;

use super::Machine;
use crate::Fault;

/// A launch, as an AQL dispatch packet describes it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Dispatch {
    /// The address of the kernel's descriptor.
    pub descriptor: u64,
    /// The address of its arguments, the hidden ones filled in.
    pub kernarg: u64,
    /// Threads, not blocks, in the grid.
    pub grid: [u32; 3],
    /// Threads in a block.
    pub block: [u16; 3],
    /// All the shared memory of a block, what the kernel declares included.
    pub shared_bytes: u32,
    /// The address of the packet, from which kernels read their geometry.
    pub packet: u64,
    /// The address of the `amd_queue_t`.
    pub queue: u64,
    /// The index of the packet in its queue.
    pub id: u64,
}

pub(crate) struct Grid {
    name: Arc<str>,
    dispatch: Dispatch,
    started: bool,
}

pub(crate) struct Block;

/// What a turn of a block used.
#[derive(Clone, Copy, Default)]
pub(crate) struct Usage {
    pub instructions: u32,
    pub memory_accesses: u32,
    pub shared_accesses: u32,
    pub sleep_cycles: u32,
}

impl Grid {
    pub fn new(machine: &Machine, dispatch: &Dispatch) -> Result<Self, Fault> {
        let name = machine.code.kernel_name(dispatch.descriptor);
        let name = name.ok_or_else(|| Fault::unmapped(dispatch.descriptor, 64))?;
        Ok(Self { name, dispatch: *dispatch, started: false })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn executed(&self) -> u64 {
        0
    }

    pub fn has_blocks(&self) -> bool {
        !self.started
    }

    pub fn block_waves(&self) -> usize {
        self.dispatch.block.iter().map(|&n| usize::from(n)).product::<usize>().div_ceil(64)
    }

    pub fn shared_bytes(&self) -> u32 {
        self.dispatch.shared_bytes
    }
}

impl Block {
    pub fn finished(&self) -> bool {
        false
    }
}

impl Machine {
    pub(crate) fn next_block(&mut self, grid: &mut Grid) -> Block {
        grid.started = true;
        Block
    }

    pub(crate) fn run_block(
        &mut self,
        grid: &mut Grid,
        _: &mut Block,
        _: u32,
        _: u64,
    ) -> Result<Usage, Fault> {
        Err(Fault::new(FaultKind::Instruction, "unknown instruction").within(&grid.name))
    }

    pub(crate) fn recycle(&mut self, _: Block) {}
}
