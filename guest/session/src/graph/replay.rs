//! Launching an instance of a graph.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use evenbeat_core::cached_graph::parts;
use evenbeat_core::device::GpuId;
use evenbeat_core::graph::Task;
use evenbeat_core::program::{GpuOp, Op, Request, StreamId};

use super::branches::Branches;
use super::instance::{CachedGraph, Compiled, Instance, Instances};
use super::memory::GraphMemory;
use crate::capture::Captures;
use crate::channel::Channel;
use crate::coherence::{CoherenceSet, Writes};
use crate::collectives::Collectives;
use crate::copy::{Copies, Until};
use crate::error::{Error, Unsupported};
use crate::order::{Events, Streams};
use crate::os::lock;
use crate::work::{Action, Allocation, Work};

/// Enqueues [`Instance`]s.
pub struct Replays {
    pub(crate) channel: Arc<Channel>,
    pub(crate) coherence: Arc<CoherenceSet>,
    pub(crate) streams: Arc<Streams>,
    pub(crate) events: Arc<Events>,
    pub(crate) copies: Arc<Copies>,
    pub(crate) collectives: Arc<Collectives>,
    pub(crate) captures: Arc<Captures>,
    pub(crate) graph_memory: Arc<GraphMemory>,
    pub(crate) instances: Arc<Instances>,
    pub(crate) branches: Branches,
}

impl Replays {
    /// Enqueues an instance. Each node runs on its own GPU, whichever the stream is on.
    pub fn replay(&self, stream: StreamId, instance: &mut Instance) -> Result<(), Error> {
        self.with_compiled(stream, instance, |instance, compiled| {
            let memory = self.account_for_memory(instance, compiled)?;
            memory
                .iter()
                .filter_map(|it| *lock(&it.last))
                .try_for_each(|last| self.streams.follow(stream, last))?;
            self.run(stream, instance, compiled)?;
            let end = self.streams.end(stream)?;
            memory.iter().for_each(|it| *lock(&it.last) = Some(end));
            Ok(())
        })
    }

    /// Sends what the server is to keep of an instance, which its next launch would do otherwise.
    pub fn upload(&self, stream: StreamId, instance: &mut Instance) -> Result<(), Error> {
        self.with_compiled(stream, instance, |_, compiled| {
            let mut cached_graphs = compiled.cached_graphs.iter_mut().flatten();
            cached_graphs.try_for_each(|cached_graph| {
                self.streams.run_on(cached_graph.gpu, stream, |stream| {
                    self.send_cached_graph(stream, cached_graph)
                })
            })
        })
    }

    /// Lets `enqueue` use an instance's cached graphs, after their last use and before their next.
    fn with_compiled(
        &self,
        stream: StreamId,
        instance: &mut Instance,
        enqueue: impl FnOnce(&Instance, &mut Compiled) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.captures.refuse(stream)?;
        instance.last.map_or(Ok(()), |last| self.streams.follow(stream, last))?;
        let mut compiled = match instance.compiled.take() {
            Some(compiled) => compiled,
            None => self.instances.compile(&instance.graph, &instance.enabled)?,
        };
        let outcome = enqueue(instance, &mut compiled);
        instance.compiled = Some(compiled);
        instance.last = Some(self.streams.end(stream)?);
        outcome
    }

    /// Marks what a launch allocates and frees, unless it would do either twice.
    fn account_for_memory(
        &self,
        instance: &Instance,
        compiled: &Compiled,
    ) -> Result<Vec<Arc<Allocation>>, Error> {
        let steps = compiled.memory.iter().filter_map(|&index| {
            match &instance.graph.nodes[index].work.as_ref()?.action {
                Action::Allocate(allocation) => Some((allocation, true)),
                Action::Free(allocation) => Some((allocation, false)),
                _ => None,
            }
        });
        let mut changed = HashMap::new();
        let mut allocated = HashSet::new();
        for (allocation, live) in steps.clone() {
            if live && !allocated.insert(allocation.extent.addr) {
                return Err(Unsupported::RepeatedAllocation.into());
            }
            let was_live = changed
                .insert(allocation.extent.addr, live)
                .unwrap_or(allocation.live.load(Ordering::Relaxed));
            match (was_live, live) {
                (true, true) if !instance.frees_on_relaunch => return Err(Error::StillLive),
                (false, false) => return Err(Error::NoBuffer),
                _ => {}
            }
        }
        for (allocation, live) in steps.clone() {
            allocation.live.store(live, Ordering::Relaxed);
            self.graph_memory.usage(allocation.gpu, |_| ());
        }
        Ok(steps.map(|(allocation, _)| allocation.clone()).collect())
    }

    fn run(
        &self,
        stream: StreamId,
        instance: &Instance,
        compiled: &mut Compiled,
    ) -> Result<(), Error> {
        let may_fill = compiled.may_fill_a_branch();
        let Compiled { plan, cached_graphs, .. } = compiled;
        self.branches.run(stream, &plan.spread, |index, branch| {
            let task = &plan.tasks[index];
            let holds = task.holds_others || may_fill;
            match (&mut cached_graphs[index], task.gpu) {
                (Some(cached_graph), _) => self.branches.holding(branch, holds, || {
                    self.streams.run_on(cached_graph.gpu, branch, |stream| {
                        self.replay_cached_graph(stream, cached_graph)
                    })
                }),
                (None, Some(gpu)) => self.run_one_by_one((gpu, branch), task, instance, holds),
                (None, None) => instance.enabled_work(task.nodes[0]).map_or(Ok(()), |work| {
                    // A copy always ends, however long it takes.
                    let may_wait = matches!(
                        work.action,
                        Action::Call(_) | Action::Wait(_) | Action::Collectives(_)
                    );
                    self.branches.holding(branch, holds && may_wait, || self.run_here(branch, work))
                }),
            }
        })
    }

    fn send_cached_graph(
        &self,
        stream: StreamId,
        cached_graph: &mut CachedGraph,
    ) -> Result<(), Error> {
        for part in parts(std::mem::take(&mut cached_graph.unsent).into_iter().collect()) {
            self.channel.admit(stream)?.append(Op::Write(cached_graph.id, part));
        }
        Ok(())
    }

    fn replay_cached_graph(
        &self,
        stream: StreamId,
        cached_graph: &mut CachedGraph,
    ) -> Result<(), Error> {
        self.send_cached_graph(stream, cached_graph)?;
        self.enqueue(
            stream,
            GpuOp::Replay { cached_graph: cached_graph.id, lent: Default::default() },
        )
    }

    /// Enqueues the nodes of a task that has no cached graph, with the branches that one would have.
    fn run_one_by_one(
        &self,
        (gpu, branch): (GpuId, StreamId),
        task: &Task,
        instance: &Instance,
        holds: bool,
    ) -> Result<(), Error> {
        let op = |index: usize| instance.enabled_work(task.nodes[index])?.op();
        let mut ops = (0..task.nodes.len()).filter_map(op);
        let Some(first) = ops.next() else { return Ok(()) };
        self.streams.run_on(gpu, branch, |stream| {
            if ops.next().is_none() {
                return self
                    .branches
                    .holding(stream, holds, || self.enqueue(stream, first.clone()));
            }
            let enqueue =
                |index, stream| op(index).map_or(Ok(()), |op| self.enqueue(stream, op.clone()));
            match holds || task.spread.adds_order {
                true => self.branches.run_holding(stream, &task.spread, enqueue),
                false => self.branches.run(stream, &task.spread, enqueue),
            }
        })
    }

    /// Enqueues a node that needs the process.
    fn run_here(&self, branch: StreamId, work: &Work) -> Result<(), Error> {
        match work.action.clone() {
            // SAFETY: whoever made the work answered for its memory.
            Action::Copy(to, from) => unsafe { self.copies.copy_in_order(branch, to, from) },
            Action::Upload(to, bytes) => self.copies.upload_shared(branch, to, bytes),
            Action::Download(to, from) => self.copies.download_to(branch, to, from),
            Action::Fill(to, pattern) => self.copies.fill(branch, to, pattern, Until::Enqueued),
            Action::Call(function) => self.streams.call(branch, move || function()),
            Action::Record(event) => self.events.record(event, branch),
            Action::Wait(event) => self.events.enqueue_wait(branch, event),
            Action::Collectives(group) => self.collectives.replay(branch, &group),
            Action::Launch(..) | Action::Allocate(_) | Action::Free(_) | Action::Keep => Ok(()),
        }
    }

    fn enqueue(&self, stream: StreamId, op: GpuOp) -> Result<(), Error> {
        let point = self.coherence.of(stream.gpu()).enqueue(stream, op, Writes::Any)?;
        if self.captures.has_dependants.load(Ordering::Relaxed) {
            self.channel.send(&Request::HoldsDependants(point));
        }
        Ok(())
    }
}
