//! Runs the waves of one block in turn.

use std::collections::VecDeque;

use super::{Code, Grid, Machine};
use crate::isa::{Context, Flow, Usage, Wave};
use crate::{Fault, Step};

/// Shared memory is given out in pieces of this size.
const SHARED_GRANULE: usize = 512;

#[derive(Default)]
pub(crate) struct Block {
    ready: VecDeque<Box<Wave>>,
    at_barrier: VecDeque<Box<Wave>>,
    shared: Vec<u8>,
}

impl Block {
    pub fn finished(&self) -> bool {
        self.ready.is_empty() && self.at_barrier.is_empty()
    }
}

/// What has finished, kept so that starting a block allocates nothing.
#[derive(Default)]
pub(super) struct Spares {
    waves: VecDeque<Box<Wave>>,
    blocks: Vec<Block>,
}

impl Machine {
    pub(crate) fn next_block(&mut self, grid: &mut Grid) -> Block {
        let mut block = self.spares.blocks.pop().unwrap_or_default();
        block.shared.resize((grid.shared_bytes() as usize).next_multiple_of(SHARED_GRANULE), 0);
        let spare = || self.spares.waves.pop_back().unwrap_or_default();
        block.ready.extend(grid.start_block(self.code.arch, spare));
        block
    }

    /// Runs a block until it ends, all its waves sleep, or it has taken `effort`.
    pub(crate) fn run_block(
        &mut self,
        grid: &mut Grid,
        block: &mut Block,
        effort: u32,
        now: u64,
    ) -> Result<Usage, Fault> {
        let mut context = Context {
            memory: &mut self.memory,
            shared: &mut block.shared,
            grid_barrier: &mut grid.barrier,
            workspace: &mut self.workspace,
            now: now.max(grid.clock),
            usage: Usage::default(),
            trace: self.trace.as_mut(),
        };
        let mut asleep = 0;
        while context.usage.effort() < effort && asleep < block.ready.len() {
            let Some(mut wave) = block.ready.pop_front() else { break };
            match run_wave(&mut self.code, &mut wave, &mut context, effort) {
                Ok(Flow::Next | Flow::Yield) => {
                    block.ready.push_back(wave);
                    asleep += 1;
                }
                Ok(Flow::Barrier) => block.at_barrier.push_back(wave),
                Ok(Flow::End) => self.spares.waves.push_back(wave),
                Err(fault) => {
                    let place = self.code.locate(wave.pc, &self.memory);
                    return Err(fault.within(format_args!("kernel {}, {place}", grid.name())));
                }
            }
            if block.ready.is_empty() {
                std::mem::swap(&mut block.ready, &mut block.at_barrier);
            }
        }
        let usage = context.usage;
        grid.clock = context.clock();
        grid.executed += u64::from(usage.instructions);
        Ok(usage)
    }

    /// Takes back a block that has finished.
    pub(crate) fn recycle(&mut self, block: Block) {
        self.spares.blocks.push(block);
    }
}

/// After a fault, the wave's program counter is at the instruction that caused it.
fn run_wave(
    code: &mut Code,
    wave: &mut Wave,
    context: &mut Context,
    effort: u32,
) -> Result<Flow, Fault> {
    while context.usage.effort() < effort {
        if let Some(trace) = &mut context.trace {
            std::hint::cold_path();
            trace.push(Step::Instruction { pc: wave.pc, exec: wave.exec() });
        }
        match code.fetch(wave.pc, context)?.execute(wave, context)? {
            Flow::Next => {}
            other => return Ok(other),
        }
    }
    Ok(Flow::Next)
}
