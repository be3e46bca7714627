//! Runs machine code, with no notion of queues or of how long anything takes.

mod block;
mod code;
mod grid;

use std::collections::VecDeque;
use std::time::Duration;

use evenbeat_codeobj::{CodeObject, RelocationValue};
use evenbeat_core::failure::FaultKind;

pub(crate) use self::block::Block;
use self::block::Spares;
use self::code::Code;
pub use self::grid::Dispatch;
pub(crate) use self::grid::Grid;
use crate::isa::Workspace;
use crate::{Arch, Fault, Memory, Step};

/// An address space, the code that is loaded in it, and the means to run that code.
pub struct Machine {
    /// All that kernels can reach.
    pub memory: Memory,
    /// While there is one, it takes each step of every wave. It grows without limit.
    pub trace: Option<Vec<Step>>,
    code: Code,
    spares: Spares,
    workspace: Box<Workspace>,
}

/// A kernel that has been started on a [`Machine`].
pub struct Run {
    grid: Grid,
    resident: VecDeque<Block>,
}

impl Machine {
    /// Where flat addresses reach a block's shared memory.
    pub const SHARED_APERTURE: u64 = 1 << 48;
    /// Where flat addresses reach a thread's private memory.
    pub const PRIVATE_APERTURE: u64 = 2 << 48;
    /// The shared memory of a compute unit, and the most that a block can have.
    pub const SHARED_BYTES: u32 = 64 << 10;
    /// The rate of `s_memtime`, which `clock()` reads.
    pub const CLOCK_KHZ: u32 = 1_000_000;
    /// The rate of `s_memrealtime`, which `wall_clock64()` reads.
    pub const TIMER_KHZ: u32 = 100_000;
    /// The waves that a [`Run`] keeps resident. A cooperative launch must have no more.
    const RUN_WAVES: usize = 1024;

    /// A machine with no memory.
    pub fn new(arch: Arch) -> Self {
        Self {
            memory: Memory::default(),
            trace: None,
            code: Code::new(arch),
            spares: Spares::default(),
            workspace: Box::default(),
        }
    }

    /// Copies a code object to `base` and relocates it. Its
    /// [`memory_bytes`](CodeObject::memory_bytes) there must be mapped and hold zeros.
    pub fn load(&mut self, object: &CodeObject, base: u64) -> Result<(), Fault> {
        let refuse = |why: String| Err(Fault::new(FaultKind::Other, why));
        if !object.target.runs_on(&self.code.arch.target()) {
            return refuse(format!(
                "code for {} does not run on {}",
                object.target, self.code.arch
            ));
        }
        self.memory.check(base, object.memory_bytes as usize)?;
        for segment in &object.segments {
            self.memory.write(base + segment.addr, segment.bytes)?;
        }
        for relocation in &object.relocations {
            let value = match &relocation.value {
                RelocationValue::Address(addr) => base.wrapping_add(*addr),
                RelocationValue::Absolute(value) => *value,
                RelocationValue::Undefined(name) => return refuse(format!("{name} is undefined")),
            };
            let bytes = &value.to_le_bytes()[relocation.bytes.clone()];
            self.memory.write(base + relocation.addr, bytes)?;
        }
        self.code.add(object, base);
        Ok(())
    }

    /// Forgets the code that was loaded at `base`. Its memory stays mapped.
    pub fn unload(&mut self, base: u64) {
        self.code.remove(base);
    }

    /// Starts a kernel of a loaded code object. Nothing executes before [`run`](Self::run).
    pub fn start(&self, dispatch: &Dispatch) -> Result<Run, Fault> {
        Ok(Run { grid: Grid::new(self, dispatch)?, resident: VecDeque::new() })
    }

    /// Runs about `instructions` more of a kernel, each for a whole wave, while its clocks read
    /// `now`. Returns whether it has finished.
    pub fn run(&mut self, run: &mut Run, instructions: u64, now: Duration) -> Result<bool, Fault> {
        const TURN: u32 = 2048;
        let until = run.grid.executed.saturating_add(instructions);
        while run.grid.executed < until {
            let room = run.resident.len() * run.grid.block_waves() < Self::RUN_WAVES;
            if room && run.grid.has_blocks() {
                run.resident.push_back(self.next_block(&mut run.grid));
            }
            let Some(mut block) = run.resident.pop_front() else { break };
            self.run_block(&mut run.grid, &mut block, TURN, now.as_nanos() as u64)?;
            if block.finished() {
                self.recycle(block);
            } else {
                run.resident.push_back(block);
            }
        }
        Ok(run.resident.is_empty() && !run.grid.has_blocks())
    }
}

impl Run {
    /// The instructions executed so far, each counted once for a whole wave.
    pub fn instructions(&self) -> u64 {
        self.grid.executed
    }
}
