//! The scripts that a worker keeps.

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::Bytes;

use crate::failure::{Failure, ensure};
use crate::limits::SCRIPT_BYTES;
use crate::program::GpuOp;
use crate::script::{Part, ScriptId, Shape, Step};

#[derive(Default)]
pub(super) struct Scripts {
    all: BTreeMap<ScriptId, Script>,
    bytes: u64,
}

pub(super) struct Script {
    shape: Shape,
    /// A launch here has no arguments, and the number of bytes that it has in the pool.
    steps: Vec<(Step, usize)>,
    pool: Vec<u8>,
}

impl Scripts {
    /// Touches none of the memory that it takes, so a large script costs no time here.
    pub(super) fn keep(&mut self, id: ScriptId, shape: Shape) -> Result<(), Failure> {
        let fits = shape.cost() <= SCRIPT_BYTES - self.bytes && !self.all.contains_key(&id);
        ensure(fits, "more scripts than the server keeps")?;
        self.bytes += shape.cost();
        let (steps, pool) =
            (Vec::with_capacity(shape.steps() as usize), vec![0; shape.pool_bytes as usize]);
        self.all.insert(id, Script { shape, steps, pool });
        Ok(())
    }

    pub(super) fn forget(&mut self, id: ScriptId) -> Result<(), Failure> {
        self.bytes -= self.all.remove(&id).ok_or_else(unknown)?.shape.cost();
        Ok(())
    }

    pub(super) fn write(&mut self, id: ScriptId, part: Part) -> Result<(), Failure> {
        let Script { shape, steps, pool } = self.all.get_mut(&id).ok_or_else(unknown)?;
        for (place, mut step) in part {
            ensure(shape.admits(steps.len() as u64, place, &step), "a misplaced step of a script")?;
            let mut len = 0;
            if let Step::Work(GpuOp::Launch(launch), start) = &mut step {
                let args = std::mem::take(&mut launch.args);
                len = args.len();
                pool[*start as usize..][..len].copy_from_slice(&args);
            }
            match steps.get_mut(place as usize) {
                Some(old) => *old = (step, len),
                None => steps.push((step, len)),
            }
        }
        Ok(())
    }

    /// One that has all its steps.
    pub(super) fn finished(&self, id: ScriptId) -> Result<&Script, Failure> {
        let script =
            self.all.get(&id).filter(|script| script.steps.len() as u64 == script.shape.steps());
        script.ok_or_else(unknown)
    }
}

impl Script {
    pub(super) fn lane(&self, lane: usize) -> Range<usize> {
        let start = self.shape.lanes[..lane].iter().map(|&steps| steps as usize).sum();
        start..start + self.shape.lanes[lane] as usize
    }

    /// A step, with its arguments.
    pub(super) fn step(&self, place: usize) -> Step {
        let (mut step, len) = self.steps[place].clone();
        if let Step::Work(GpuOp::Launch(launch), start) = &mut step {
            launch.args = Bytes::copy_from_slice(&self.pool[*start as usize..][..len]);
        }
        step
    }
}

fn unknown() -> Failure {
    Failure::Protocol("no such script".into())
}
