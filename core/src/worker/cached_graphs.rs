//! The scripts that a worker keeps.
//!
//! They lie in pages, which are taken as they are written and are never given back to the system.
//! Freeing a large script would take long enough to delay a batch, at a time of the program's choosing.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::failure::{Failure, ensure};
use crate::limits::SCRIPT_BYTES;
use crate::program::GpuOp;
use crate::script::{Part, ScriptId, Shape, Step};

const PAGE_STEPS: usize = 64;
const PAGE_BYTES: usize = 16 << 10;

/// A launch here has no arguments, and the number of bytes that it has in the pool.
type StepPage = Vec<(Step, usize)>;

#[derive(Default)]
pub(super) struct Scripts {
    all: BTreeMap<ScriptId, Script>,
    bytes: u64,
    spare_steps: Vec<StepPage>,
    spare_bytes: Vec<Box<[u8]>>,
}

pub(super) struct Script {
    shape: Shape,
    written: usize,
    steps: Vec<StepPage>,
    pool: BTreeMap<usize, Box<[u8]>>,
}

impl Scripts {
    pub(super) fn keep(&mut self, id: ScriptId, shape: Shape) -> Result<(), Failure> {
        let fits = shape.cost() <= SCRIPT_BYTES - self.bytes && !self.all.contains_key(&id);
        ensure(fits, "more scripts than the server keeps")?;
        self.bytes += shape.cost();
        self.all.insert(id, Script { shape, written: 0, steps: Vec::new(), pool: BTreeMap::new() });
        Ok(())
    }

    pub(super) fn forget(&mut self, id: ScriptId) -> Result<(), Failure> {
        let Script { shape, steps, pool, .. } = self.all.remove(&id).ok_or_else(unknown)?;
        self.bytes -= shape.cost();
        self.spare_steps.extend(steps);
        self.spare_bytes.extend(pool.into_values());
        Ok(())
    }

    pub(super) fn write(&mut self, id: ScriptId, part: Part) -> Result<(), Failure> {
        let Script { shape, written, steps, pool } = self.all.get_mut(&id).ok_or_else(unknown)?;
        for (place, mut step) in part {
            ensure(shape.admits(*written as u64, place, &step), "a misplaced step of a script")?;
            let place = place as usize;
            let mut len = 0;
            if let Step::Work(GpuOp::Launch(launch), start) = &mut step {
                let mut args = std::mem::take(&mut launch.args);
                len = args.len();
                for (page, within) in pages(*start as usize, len) {
                    let new =
                        || self.spare_bytes.pop().unwrap_or_else(|| vec![0; PAGE_BYTES].into());
                    pool.entry(page).or_insert_with(new)[within.clone()]
                        .copy_from_slice(&args.split_to(within.len()));
                }
            }
            if place / PAGE_STEPS == steps.len() {
                steps.push(
                    self.spare_steps.pop().unwrap_or_else(|| vec![(Step::Skip, 0); PAGE_STEPS]),
                );
            }
            steps[place / PAGE_STEPS][place % PAGE_STEPS] = (step, len);
            *written = (place + 1).max(*written);
        }
        Ok(())
    }

    /// One that has all its steps.
    pub(super) fn finished(&self, id: ScriptId) -> Result<&Script, Failure> {
        self.all
            .get(&id)
            .filter(|script| script.written as u64 == script.shape.steps())
            .ok_or_else(unknown)
    }
}

impl Script {
    pub(super) fn lane(&self, lane: usize) -> Range<usize> {
        let start = self.shape.lanes[..lane].iter().map(|&steps| steps as usize).sum();
        start..start + self.shape.lanes[lane] as usize
    }

    /// A step, with its arguments.
    pub(super) fn step(&self, place: usize) -> Step {
        let (mut step, len) = self.steps[place / PAGE_STEPS][place % PAGE_STEPS].clone();
        if let Step::Work(GpuOp::Launch(launch), start) = &mut step {
            let mut args = Vec::with_capacity(len);
            pages(*start as usize, len)
                .for_each(|(page, within)| args.extend_from_slice(&self.pool[&page][within]));
            launch.args = args.into();
        }
        step
    }
}

/// The pages that some bytes of a pool lie in, and where in each.
fn pages(start: usize, len: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
    let all = (start / PAGE_BYTES..(start + len).div_ceil(PAGE_BYTES)).filter(move |_| len > 0);
    all.map(move |page| {
        let first = page * PAGE_BYTES;
        (page, start.saturating_sub(first)..(start + len - first).min(PAGE_BYTES))
    })
}

fn unknown() -> Failure {
    Failure::Protocol("no such script".into())
}
