//! Launching an instance of a graph.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use evenbeat_core::cached_graph::parts;
use evenbeat_core::graph::{Flat, Task};
use evenbeat_core::order::StreamKind;
use evenbeat_core::program::{GpuOp, Op, Point, StreamId};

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
            let mut branches = vec![stream];
            let ran = self
                .fork(&mut branches, compiled.plan.spread.strands)
                .and_then(|()| self.run(instance, compiled, &branches));
            let joined = branches[1..].iter().map(|&branch| {
                self.streams
                    .end(branch)
                    .and_then(|end| self.streams.follow(stream, end))
                    .and(self.streams.destroy(branch))
            });
            joined.fold(ran, Result::and)?;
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

    fn fork(&self, branches: &mut Vec<StreamId>, count: usize) -> Result<(), Error> {
        let Some(start) = (count > 1).then(|| self.mark(branches[0])).transpose()? else {
            return Ok(());
        };
        for _ in 1..count {
            let branch = self.streams.create(branches[0].gpu(), StreamKind::NonBlocking)?;
            branches.push(branch);
            self.streams.follow(branch, start)?;
        }
        Ok(())
    }

    /// The end of a stream, for others to wait for. With no stamp there, they would wait for the kernels
    /// that follow it too.
    fn mark(&self, stream: StreamId) -> Result<Point, Error> {
        let end = self.streams.end(stream)?;
        if self.channel.state()?.order.looks_done(end) {
            return Ok(end);
        }
        Ok(self.channel.admit(stream)?.append(Op::Stamp))
    }

    fn run(
        &self,
        instance: &Instance,
        compiled: &mut Compiled,
        branches: &[StreamId],
    ) -> Result<(), Error> {
        let Compiled { plan, cached_graphs, .. } = compiled;
        let mut ends = Vec::with_capacity(plan.tasks.len());
        for ((task, placement), cached_graph) in
            plan.tasks.iter().zip(&plan.spread.nodes).zip(cached_graphs)
        {
            let branch = branches[placement.strand];
            let mut awaited =
                placement.waits.iter().flatten().filter_map(|&earlier| ends[earlier as usize]);
            awaited.try_for_each(|end| self.streams.follow(branch, end))?;
            match cached_graph {
                Some(cached_graph) => self.streams.run_on(cached_graph.gpu, branch, |stream| {
                    self.replay_cached_graph(stream, cached_graph)
                })?,
                None => self.run_one_by_one(branch, task, &instance.graph, &instance.enabled)?,
            }
            ends.push(placement.awaited.then(|| self.mark(branch)).transpose()?);
        }
        Ok(())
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

    fn run_one_by_one(
        &self,
        branch: StreamId,
        task: &Task,
        graph: &Flat<Work>,
        enabled: &[bool],
    ) -> Result<(), Error> {
        let nodes = task.nodes.iter().map(|&index| index as usize).filter(|&index| enabled[index]);
        let mut all = nodes.filter_map(|index| graph.nodes[index].work.as_ref());
        if let Some(gpu) = task.gpu {
            let mut ops = all.filter_map(Work::op).peekable();
            return match ops.peek() {
                Some(_) => self.streams.run_on(gpu, branch, |stream| {
                    ops.try_for_each(|op| self.enqueue(stream, op.clone()))
                }),
                None => Ok(()),
            };
        }
        all.try_for_each(|work| match work.action.clone() {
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
        })
    }

    fn enqueue(&self, stream: StreamId, op: GpuOp) -> Result<(), Error> {
        self.coherence.of(stream.gpu()).enqueue(stream, op, Writes::Any).map(drop)
    }
}
