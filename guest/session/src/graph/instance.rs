//! A graph that is ready to launch, and changes to one.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;

use evenbeat_core::cached_graph::{CachedGraphId, Draft, Step, StepLocation};
use evenbeat_core::device::GpuId;
use evenbeat_core::graph::{Flat, GraphError, GraphId, NodeId, Plan, Task};
use evenbeat_core::limits::STREAM_OPS;
use evenbeat_core::order::StreamKind;
use evenbeat_core::program::{Notice, Op, Point, Request};

use super::memory::GraphMemory;
use crate::capture::GraphStore;
use crate::channel::Channel;
use crate::error::Error;
use crate::gpus::Gpus;
use crate::order::Streams;
use crate::work::{Action, Work};

/// A copy of a graph as it was. Give it to [`Instances::destroy`] when it is done with.
pub struct Instance {
    pub(super) graph: Flat<Work>,
    pub(super) enabled: Vec<bool>,
    /// Whether a launch first frees what the one before left live.
    pub frees_on_relaunch: bool,
    /// Made anew after a change that its cached graphs have no room for.
    pub(super) compiled: Option<Compiled>,
    /// The end of its last launch. The next one waits for that, in whatever stream.
    pub(super) last: Option<Point>,
    /// Where each node of the original graph lies in `graph`.
    indices: HashMap<NodeId, usize>,
}

pub(super) struct Compiled {
    pub(super) plan: Plan,
    /// One for each task. Without it, the task's nodes are enqueued one by one.
    pub(super) cached_graphs: Vec<Option<CachedGraph>>,
    /// The nodes that allocate or free.
    pub(super) memory: Vec<usize>,
    /// For each node in a cached graph, its task and its location.
    locations: Vec<Option<(usize, StepLocation)>>,
}

pub(super) struct CachedGraph {
    pub(super) id: CachedGraphId,
    pub(super) gpu: GpuId,
    /// The steps that the server has yet to be sent. They go with the next launch.
    pub(super) unsent: BTreeMap<u32, Step>,
}

impl Instance {
    /// The work that it has for a node of the graph that it was made from.
    pub fn work(&self, node: NodeId) -> Result<&Work, Error> {
        Ok(self.graph.nodes[self.index_of(node)?].work.as_ref().ok_or(GraphError::WrongKind)?)
    }

    /// Whether a kernel, copy or fill is switched on.
    pub fn is_enabled(&self, node: NodeId) -> Result<bool, Error> {
        match self.work(node)?.action {
            Action::Launch(..)
            | Action::Copy(..)
            | Action::Upload(..)
            | Action::Download(..)
            | Action::Fill(..) => Ok(self.enabled[self.index_of(node)?]),
            _ => Err(GraphError::WrongKind.into()),
        }
    }

    /// The work at a position of its graph, unless that is switched off.
    pub(super) fn enabled_work(&self, index: u32) -> Option<&Work> {
        self.graph.nodes[index as usize].work.as_ref().filter(|_| self.enabled[index as usize])
    }

    fn index_of(&self, node: NodeId) -> Result<usize, Error> {
        Ok(*self.indices.get(&node).ok_or(GraphError::NoNode)?)
    }
}

impl Compiled {
    /// Whether a launch may have to wait for room in one branch's stream, before it has enqueued another.
    pub(super) fn may_fill_a_branch(&self) -> bool {
        /// The operations that a node may need, with its waits and stamps, and the steps that one may write.
        const NODE_OPS: usize = 8;
        const PART_STEPS: usize = 64;
        let mut has_branches = self.plan.spread.strands > 1;
        let mut ops = 0;
        for (task, cached_graph) in self.plan.tasks.iter().zip(&self.cached_graphs) {
            has_branches |= cached_graph.is_none() && task.spread.strands > 1;
            ops += match cached_graph {
                Some(cached_graph) => NODE_OPS + cached_graph.unsent.len() / PART_STEPS,
                None => NODE_OPS * task.nodes.len(),
            };
        }
        has_branches && ops as u64 >= STREAM_OPS
    }
}

/// Makes, changes and destroys [`Instance`]s.
pub struct Instances {
    pub(crate) channel: Arc<Channel>,
    pub(crate) gpus: Arc<Gpus>,
    pub(crate) streams: Arc<Streams>,
    pub(crate) graphs: Arc<GraphStore>,
    pub(crate) graph_memory: Arc<GraphMemory>,
}

impl Instances {
    /// Sorts a graph, spreads it over queues and encodes it. This does not wait for the GPU.
    pub fn instantiate(&self, graph: GraphId) -> Result<Instance, Error> {
        let graph = self.graphs.lock().flatten(graph)?;
        // A child's ID is on two nodes, and names the first.
        let indices =
            graph.nodes.iter().enumerate().rev().map(|(index, node)| (node.id, index)).collect();
        let enabled = vec![true; graph.nodes.len()];
        let compiled = Some(self.compile(&graph, &enabled)?);
        Ok(Instance { graph, enabled, frees_on_relaunch: false, compiled, last: None, indices })
    }

    /// Gives a node other work of its kind. Like every change, it leaves earlier launches alone.
    pub fn set_work(&self, instance: &mut Instance, node: NodeId, work: Work) -> Result<(), Error> {
        if !instance.work(node)?.is_like(&work) {
            return Err(GraphError::WrongKind.into());
        }
        self.change(instance, instance.index_of(node)?, Some(work), None)
    }

    /// Switches a kernel, copy or fill on or off. One that is off still joins its edges.
    pub fn set_enabled(
        &self,
        instance: &mut Instance,
        node: NodeId,
        enabled: bool,
    ) -> Result<(), Error> {
        instance.is_enabled(node)?;
        self.change(instance, instance.index_of(node)?, None, Some(enabled))
    }

    /// Takes the work of every node from a graph of the same shape, or changes nothing.
    pub fn update(&self, instance: &mut Instance, graph: GraphId) -> Result<(), Error> {
        let old = self.update_part(instance, 0..instance.graph.nodes.len(), graph)?;
        let old = std::mem::replace(&mut instance.graph.kept, old);
        self.after_last(instance, Vec::new(), old)
    }

    /// The same, for the graph of a child node.
    pub fn update_child(
        &self,
        instance: &mut Instance,
        node: NodeId,
        graph: GraphId,
    ) -> Result<(), Error> {
        let part = instance.graph.within(instance.index_of(node)?).ok_or(GraphError::WrongKind)?;
        let kept = self.update_part(instance, part, graph)?;
        instance.graph.kept.extend(kept);
        Ok(())
    }

    /// Does not wait. What the instance holds is let go when its last launch has ended.
    pub fn destroy(&self, mut instance: Instance) -> Result<(), Error> {
        self.decompile(&mut instance)?;
        let kept = std::mem::take(&mut instance.graph.kept);
        self.after_last(&instance, Vec::new(), kept)?;
        drop(instance);
        self.graph_memory.free_unused()
    }

    pub(super) fn compile(&self, graph: &Flat<Work>, enabled: &[bool]) -> Result<Compiled, Error> {
        let plan = Plan::new(graph, Work::gpu);
        let work = |index: u32| graph.nodes[index as usize].work.as_ref();
        let mut cached_graphs = Vec::new();
        let mut locations = vec![None; graph.nodes.len()];
        for (task, Task { gpu, nodes, spread, .. }) in plan.tasks.iter().enumerate() {
            let ops =
                nodes.iter().map(|&index| Some((work(index)?.op()?, enabled[index as usize])));
            // One operation gains nothing by being cached.
            cached_graphs.push(match *gpu {
                Some(gpu) if ops.clone().flatten().count() > 1 => {
                    let draft =
                        Draft::new(spread, ops.map(|op| op.map(|(op, on)| (op.clone(), on))));
                    let answer = self
                        .channel
                        .ask(|question| Request::Reserve(question, gpu, draft.shape))?;
                    let id = if let Notice::Reserved(_, id) = answer { id } else { None };
                    for (&index, location) in
                        nodes.iter().zip(draft.locations).filter(|_| id.is_some())
                    {
                        locations[index as usize] = location.map(|location| (task, location));
                    }
                    id.map(|id| CachedGraph { id, gpu, unsent: draft.steps.into_iter().collect() })
                }
                _ => None,
            });
        }
        let is_memory = |&index: &usize| {
            work(index as u32)
                .is_some_and(|work| matches!(work.action, Action::Allocate(_) | Action::Free(_)))
        };
        Ok(Compiled {
            memory: (0..graph.nodes.len()).filter(is_memory).collect(),
            plan,
            cached_graphs,
            locations,
        })
    }

    /// Returns what the new graph keeps.
    fn update_part(
        &self,
        instance: &mut Instance,
        part: Range<usize>,
        graph: GraphId,
    ) -> Result<Vec<Work>, Error> {
        let new = self.graphs.lock().flatten(graph)?;
        instance.graph.compare(part.clone(), &new, Work::is_like).map_err(Error::Mismatch)?;
        for (index, node) in part.zip(new.nodes) {
            self.change(instance, index, node.work, None)?;
        }
        Ok(new.kept)
    }

    fn change(
        &self,
        instance: &mut Instance,
        index: usize,
        work: Option<Work>,
        enabled: Option<bool>,
    ) -> Result<(), Error> {
        let Some(current) = &mut instance.graph.nodes[index].work else { return Ok(()) };
        let old = work.map(|work| std::mem::replace(current, work));
        let was_on = instance.enabled[index];
        let on = enabled.unwrap_or(was_on);
        let old = old.as_ref().unwrap_or(current);
        instance.enabled[index] = on;
        let Some(compiled) =
            instance.compiled.as_mut().filter(|_| on != was_on || old.alone != current.alone)
        else {
            return Ok(());
        };
        let patched = old.gpu() == current.gpu()
            && compiled.locations[index].is_none_or(|(task, location)| {
                let step = location.change(current.op().filter(|_| on).cloned());
                let cached_graph = compiled.cached_graphs[task].as_mut();
                cached_graph
                    .zip(step)
                    .map(|(cached_graph, (at, step))| cached_graph.unsent.insert(at, step))
                    .is_some()
            });
        if patched { Ok(()) } else { self.decompile(instance) }
    }

    fn decompile(&self, instance: &mut Instance) -> Result<(), Error> {
        let cached_graphs =
            instance.compiled.take().into_iter().flat_map(|compiled| compiled.cached_graphs);
        self.after_last(instance, cached_graphs.flatten().collect(), Vec::new())
    }

    /// Gives up some cached graphs and drops some work, once the last launch so far has ended.
    fn after_last(
        &self,
        instance: &Instance,
        cached_graphs: Vec<CachedGraph>,
        kept: Vec<Work>,
    ) -> Result<(), Error> {
        let state = self.channel.state()?;
        let last = instance.last.filter(|&last| !state.order.is_settled(last));
        drop(state);
        let later = |gpu, enqueue: &mut dyn FnMut(_) -> Result<(), Error>| {
            let stream = self.streams.create(gpu, StreamKind::NonBlocking)?;
            let waited = last.map_or(Ok(()), |last| self.streams.follow(stream, last));
            waited.and_then(|()| enqueue(stream)).and(self.streams.destroy(stream))
        };
        for gpu in GpuId::all(self.gpus.all().len())
            .filter(|&gpu| cached_graphs.iter().any(|it| it.gpu == gpu))
        {
            later(gpu, &mut |stream| {
                let mut own = cached_graphs.iter().filter(|cached_graph| cached_graph.gpu == gpu);
                own.try_for_each(|cached_graph| {
                    self.channel
                        .admit(stream)
                        .map(|mut it| _ = it.append(Op::Forget(cached_graph.id)))
                })
            })?;
        }
        let mut kept = Some(kept).filter(|kept| !kept.is_empty());
        match last.filter(|_| kept.is_some()) {
            Some(last) => later(last.stream.gpu(), &mut |stream| {
                let kept = kept.take();
                self.streams.call(stream, move || drop(kept))
            }),
            None => Ok(()),
        }
    }
}
