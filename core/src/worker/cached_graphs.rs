//! The cached graphs that a worker keeps.
//!
//! Their steps and arguments lie in pages, which are allocated as they are written and then reused,
//! but never freed. Freeing a large graph would delay a batch, at a time of the program's choosing.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::cached_graph::{CachedGraphId, Part, Shape, Step};
use crate::failure::{Failure, Violation, ensure};
use crate::limits::CACHED_GRAPH_BYTES;
use crate::program::GpuOp;

const PAGE_STEPS: usize = 64;
const PAGE_BYTES: usize = 16 << 10;

/// Steps, each with the length of its arguments. Those are not in the step, but in its graph's
/// pool.
type StepPage = Vec<(Step, usize)>;

#[derive(Default)]
pub(super) struct CachedGraphs {
    all: BTreeMap<CachedGraphId, CachedGraph>,
    bytes: u64,
    spare_steps: Vec<StepPage>,
    spare_bytes: Vec<Box<[u8]>>,
}

pub(super) struct CachedGraph {
    shape: Shape,
    written: usize,
    steps: Vec<StepPage>,
    pool: BTreeMap<usize, Box<[u8]>>,
}

impl CachedGraphs {
    pub(super) fn keep(&mut self, id: CachedGraphId, shape: Shape) -> Result<(), Failure> {
        let fits = shape.cost() <= CACHED_GRAPH_BYTES - self.bytes && !self.all.contains_key(&id);
        ensure(fits, Violation::TooManyCachedGraphs)?;
        self.bytes += shape.cost();
        self.all.insert(
            id,
            CachedGraph { shape, written: 0, steps: Vec::new(), pool: BTreeMap::new() },
        );
        Ok(())
    }

    pub(super) fn forget(&mut self, id: CachedGraphId) -> Result<(), Failure> {
        let CachedGraph { shape, steps, pool, .. } = self.all.remove(&id).ok_or_else(unknown)?;
        self.bytes -= shape.cost();
        self.spare_steps.extend(steps);
        self.spare_bytes.extend(pool.into_values());
        Ok(())
    }

    pub(super) fn write(&mut self, id: CachedGraphId, part: Part) -> Result<(), Failure> {
        let CachedGraph { shape, written, steps, pool } =
            self.all.get_mut(&id).ok_or_else(unknown)?;
        for (index, mut step) in part {
            ensure(shape.admits(*written as u64, index, &step), Violation::MisplacedStep)?;
            let index = index as usize;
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
            if index / PAGE_STEPS == steps.len() {
                steps.push(
                    self.spare_steps.pop().unwrap_or_else(|| vec![(Step::Skip, 0); PAGE_STEPS]),
                );
            }
            steps[index / PAGE_STEPS][index % PAGE_STEPS] = (step, len);
            *written = (index + 1).max(*written);
        }
        Ok(())
    }

    /// A graph whose steps have all arrived.
    pub(super) fn finished(&self, id: CachedGraphId) -> Result<&CachedGraph, Failure> {
        self.all
            .get(&id)
            .filter(|graph| graph.written as u64 == graph.shape.steps())
            .ok_or_else(unknown)
    }
}

impl CachedGraph {
    pub(super) fn strand(&self, strand: usize) -> Range<usize> {
        let start = self.shape.strands[..strand].iter().map(|&steps| steps as usize).sum();
        start..start + self.shape.strands[strand] as usize
    }

    /// A step, with its arguments.
    pub(super) fn step(&self, index: usize) -> Step {
        let (mut step, len) = self.steps[index / PAGE_STEPS][index % PAGE_STEPS].clone();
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
    Failure::from(Violation::NoSuchCachedGraph)
}
