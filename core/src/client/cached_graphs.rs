//! The cached graphs that one GPU's worker keeps, and the room that is left for more.

use std::collections::BTreeMap;

use super::processes::ProcessId;
use super::queues::Queues;
use crate::cached_graph::{CachedGraphId, Part, Shape, work_in};
use crate::failure::{Failure, Violation, ensure};
use crate::limits::CACHED_GRAPH_BYTES;
use crate::message::Instruction;
use crate::program::GpuOp;

#[derive(Default)]
pub(super) struct CachedGraphs {
    all: BTreeMap<CachedGraphId, CachedGraph>,
    bytes: u64,
    last_id: u64,
}

struct CachedGraph {
    owner: ProcessId,
    shape: Shape,
    /// The steps that have been enqueued.
    written: u64,
    /// The worker hears of a cached graph only with its first part, when there is room to send that.
    announced: bool,
    /// Its end has been enqueued.
    closed: bool,
    /// It was with a worker that has gone.
    lost: bool,
    /// One of its launches is, or has been, cooperative.
    cooperates: bool,
}

impl CachedGraphs {
    pub(super) fn reserve(&mut self, owner: ProcessId, shape: Shape) -> Option<CachedGraphId> {
        (shape.steps() > 0 && shape.cost() <= CACHED_GRAPH_BYTES - self.bytes).then(|| {
            self.bytes += shape.cost();
            self.last_id += 1;
            let cached_graph = CachedGraph {
                owner,
                shape,
                written: 0,
                announced: false,
                closed: false,
                lost: false,
                cooperates: false,
            };
            self.all.insert(CachedGraphId(self.last_id), cached_graph);
            CachedGraphId(self.last_id)
        })
    }

    pub(super) fn check_part(
        &mut self,
        process: ProcessId,
        id: CachedGraphId,
        part: &Part,
    ) -> Result<(), Failure> {
        let cached_graph = self.open(process, id)?;
        cached_graph.cooperates |=
            work_in(part).any(|op| matches!(op, GpuOp::Launch(it) if it.cooperative));
        part.iter().try_for_each(|(position, step)| {
            ensure(
                cached_graph.shape.admits(cached_graph.written, *position, step),
                Violation::MisplacedStep,
            )?;
            cached_graph.written = cached_graph.written.max(u64::from(*position) + 1);
            Ok(())
        })
    }

    pub(super) fn check_replay(
        &mut self,
        process: ProcessId,
        id: CachedGraphId,
    ) -> Result<(), Failure> {
        let cached_graph = self.open(process, id)?;
        ensure(cached_graph.written == cached_graph.shape.steps(), Violation::UnfinishedCachedGraph)
    }

    pub(super) fn close(&mut self, process: ProcessId, id: CachedGraphId) -> Result<(), Failure> {
        self.open(process, id).map(|cached_graph| cached_graph.closed = true)
    }

    /// Called before each part is sent.
    pub(super) fn announce(&mut self, id: CachedGraphId, queues: &mut Queues) {
        if let Some(cached_graph) =
            self.all.get_mut(&id).filter(|cached_graph| !cached_graph.announced)
        {
            cached_graph.announced = true;
            queues.instruct(&Instruction::Keep(id, cached_graph.shape));
        }
    }

    pub(super) fn steps(&self, id: CachedGraphId) -> u64 {
        self.all.get(&id).map_or(0, |cached_graph| cached_graph.shape.steps())
    }

    pub(super) fn cooperates(&self, id: CachedGraphId) -> bool {
        self.all.get(&id).is_some_and(|cached_graph| cached_graph.cooperates)
    }

    /// The strands of a cached graph that have steps.
    pub(super) fn strands(&self, id: CachedGraphId) -> usize {
        let last = self.all.get(&id).and_then(|cached_graph| {
            cached_graph.shape.strands.iter().rposition(|&steps| steps > 0)
        });
        last.map_or(1, |last| last + 1)
    }

    /// Whether, on so many queues, it holds a node behind one that its graph does not put first.
    pub(super) fn adds_order(&self, id: CachedGraphId, queues: usize) -> bool {
        queues < self.strands(id) || self.all.get(&id).is_some_and(|it| it.shape.adds_order)
    }

    pub(super) fn forget(&mut self, id: CachedGraphId, queues: &mut Queues) {
        let Some(cached_graph) = self.all.remove(&id) else { return };
        self.bytes -= cached_graph.shape.cost();
        if cached_graph.announced {
            queues.instruct(&Instruction::Forget(id));
        }
    }

    pub(super) fn forget_all(&mut self, process: ProcessId, queues: &mut Queues) {
        let owned = self.all.iter().filter(|(_, cached_graph)| cached_graph.owner == process);
        owned
            .map(|(&id, _)| id)
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|id| self.forget(id, queues));
    }

    /// The worker has gone, with all that it kept.
    pub(super) fn reset(&mut self) {
        for cached_graph in self.all.values_mut() {
            cached_graph.lost |= std::mem::take(&mut cached_graph.announced);
        }
    }

    pub(super) fn has_lost(&self, process: ProcessId) -> bool {
        self.all.values().any(|cached_graph| {
            cached_graph.owner == process && cached_graph.lost && !cached_graph.closed
        })
    }

    fn open(&mut self, process: ProcessId, id: CachedGraphId) -> Result<&mut CachedGraph, Failure> {
        let cached_graph = self
            .all
            .get_mut(&id)
            .filter(|cached_graph| cached_graph.owner == process && !cached_graph.closed);
        cached_graph.ok_or_else(|| Failure::from(Violation::NoSuchCachedGraph))
    }
}
