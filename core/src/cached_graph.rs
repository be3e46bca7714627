//! Cached graphs: the work of a graph that a server keeps, so that running it again is one small command.
//!
//! A cached graph's steps lie strand after strand, and the arguments of its launches in one pool. It is
//! written by commands in stream order, so a change never touches a replay that came before it.

use serde::{Deserialize, Serialize};

use crate::codec::encoded_len;
pub use crate::gpu_op::CachedGraphId;
use crate::gpu_op::GpuOp;
use crate::graph::Spread;
use crate::limits::{ARGUMENT_BYTES, STRANDS};

/// What a server needs for each step, and for the rest of a cached graph's last pages.
const STEP_BYTES: u64 = 160;
const SHAPE_BYTES: u64 = 32 << 10;
/// A part is closed once it has this much. With one more step, it still fits a queue's own credit.
const PART_BYTES: usize = ARGUMENT_BYTES / 2;

/// The room that a cached graph takes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shape {
    /// The steps in each strand.
    pub strands: [u32; STRANDS],
    /// The size of its pool of arguments.
    pub pool_bytes: u64,
    /// As in [`Spread::adds_order`].
    pub adds_order: bool,
}

/// One step of a strand.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Step {
    /// Work, and where in the pool any arguments belong.
    Work(GpuOp, u64),
    /// Work that is switched off.
    Skip,
    /// Lets other strands know that this one has come so far.
    Signal,
    /// Holds the strand until another has passed its signal of this number, counted from zero.
    Wait(u8, u32),
}

/// Some steps, each with its position. It replaces the step that is there, or comes just after the last.
pub type Part = Vec<(u32, Step)>;

/// Where a node's work lies in its cached graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StepLocation {
    step: u32,
    pool_start: u64,
    pool_bytes: usize,
}

/// A cached graph that has yet to be sent.
pub struct Draft {
    /// The room that it takes.
    pub shape: Shape,
    /// All its steps.
    pub steps: Part,
    /// For each node that has work, where that is.
    pub locations: Vec<Option<StepLocation>>,
}

impl Shape {
    /// The steps of all strands.
    pub fn steps(&self) -> u64 {
        self.strands.iter().map(|&steps| u64::from(steps)).sum()
    }

    /// About what it costs a server to keep.
    pub fn cost(&self) -> u64 {
        self.pool_bytes.saturating_add(SHAPE_BYTES + STEP_BYTES * self.steps())
    }

    /// Whether a step can go at a position, when the cached graph has `written` steps so far.
    pub(crate) fn admits(&self, written: u64, position: u32, step: &Step) -> bool {
        let sound = match step {
            Step::Work(GpuOp::Replay { .. }, _) => false,
            Step::Work(op, start) => {
                start.saturating_add(arguments(op).len() as u64) <= self.pool_bytes
            }
            Step::Skip | Step::Signal => true,
            Step::Wait(strand, _) => usize::from(*strand) < STRANDS,
        };
        sound && u64::from(position) <= written && u64::from(position) < self.steps()
    }
}

impl StepLocation {
    /// The step that puts other work here, or none, unless its arguments need more room.
    pub fn change(&self, op: Option<GpuOp>) -> Option<(u32, Step)> {
        let fits = op.as_ref().is_none_or(|op| arguments(op).len() <= self.pool_bytes);
        fits.then(|| (self.step, op.map_or(Step::Skip, |op| Step::Work(op, self.pool_start))))
    }
}

impl Draft {
    /// Takes each node's work, if it has any, and whether that is switched on.
    pub fn new(spread: &Spread, nodes: impl Iterator<Item = Option<(GpuOp, bool)>>) -> Self {
        let mut strands = <[Vec<Step>; STRANDS]>::default();
        let mut signals = [0; STRANDS];
        let mut locations = Vec::new();
        let mut signal_of = Vec::new();
        let mut pool_bytes = 0;
        for (placement, work) in spread.nodes.iter().zip(nodes) {
            let strand = &mut strands[placement.strand];
            let waits = (0..).zip(placement.waits).filter_map(|(other, node)| Some((other, node?)));
            strand.extend(waits.map(|(other, node)| Step::Wait(other, signal_of[node as usize])));
            locations.push(work.map(|(op, enabled)| {
                let location = StepLocation {
                    step: strand.len() as u32,
                    pool_start: pool_bytes,
                    pool_bytes: arguments(&op).len(),
                };
                strand.push(if enabled { Step::Work(op, pool_bytes) } else { Step::Skip });
                pool_bytes += location.pool_bytes as u64;
                location
            }));
            signal_of.push(signals[placement.strand]);
            if placement.awaited {
                strand.push(Step::Signal);
                signals[placement.strand] += 1;
            }
        }
        let shape = Shape {
            strands: strands.each_ref().map(|strand| strand.len() as u32),
            pool_bytes,
            adds_order: spread.adds_order,
        };
        for (location, placement) in locations.iter_mut().zip(&spread.nodes) {
            if let Some(location) = location {
                location.step += shape.strands[..placement.strand].iter().sum::<u32>();
            }
        }
        Self { shape, steps: (0..).zip(strands.into_iter().flatten()).collect(), locations }
    }
}

/// Cuts steps into parts that each fit one command.
pub fn parts(steps: Part) -> impl Iterator<Item = Part> {
    let mut steps = steps.into_iter().peekable();
    std::iter::from_fn(move || {
        let mut part = Vec::new();
        let mut bytes = 0;
        while let Some(step) = steps.next_if(|_| bytes < PART_BYTES) {
            bytes += part_cost(std::slice::from_ref(&step)) as usize;
            part.push(step);
        }
        (!part.is_empty()).then_some(part)
    })
}

/// About what holding a part costs a server.
pub(crate) fn part_cost(part: &[(u32, Step)]) -> u64 {
    part.iter().map(|step| STEP_BYTES + encoded_len(step) as u64).sum()
}

pub(crate) fn work_in(part: &[(u32, Step)]) -> impl Iterator<Item = &GpuOp> {
    part.iter().filter_map(|(_, step)| if let Step::Work(op, _) = step { Some(op) } else { None })
}

pub(crate) fn work_in_mut(part: &mut [(u32, Step)]) -> impl Iterator<Item = &mut GpuOp> {
    part.iter_mut().filter_map(|(_, it)| if let Step::Work(op, _) = it { Some(op) } else { None })
}

fn arguments(op: &GpuOp) -> &[u8] {
    if let GpuOp::Launch(launch) = op { &launch.args } else { &[] }
}
