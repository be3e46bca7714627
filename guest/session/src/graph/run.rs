//! Launching an instance of a graph.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytes::Bytes;
use evenbeat_core::cached_graph::parts;
use evenbeat_core::device::Region;
use evenbeat_core::graph::{Flat, Task};
use evenbeat_core::order::StreamKind;
use evenbeat_core::program::{GpuOp, Op, StreamId};

use super::instance::{CachedGraph, Compiled};
use super::{Action, Allocation, Instance, Receiver, Work};
use crate::coherence::Writes;
use crate::transfer::Transfer;
use crate::{Error, Process, Until, lock};

impl Process {
    /// Enqueues an instance. Each node runs on its own GPU, whichever the stream is on.
    pub fn replay(&self, stream: StreamId, instance: &mut Instance) -> Result<(), Error> {
        self.with_compiled(stream, instance, |instance, compiled| {
            let memory = self.account_for_memory(instance, compiled)?;
            memory
                .iter()
                .filter_map(|it| *lock(&it.last))
                .try_for_each(|last| self.follow(stream, last))?;
            let mut lanes = vec![stream];
            let ran = self
                .fork(&mut lanes, compiled.plan.spread.lanes)
                .and_then(|()| self.run(instance, compiled, &lanes));
            let joined = lanes[1..].iter().map(|&lane| {
                self.mark(lane)
                    .and_then(|end| self.follow(stream, end))
                    .and(self.destroy_stream(lane))
            });
            joined.fold(ran, Result::and)?;
            let end = self.mark(stream)?;
            memory.iter().for_each(|it| *lock(&it.last) = Some(end));
            Ok(())
        })
    }

    /// Sends what the server is to keep of an instance, which its next launch would do otherwise.
    pub fn upload_instance(&self, stream: StreamId, instance: &mut Instance) -> Result<(), Error> {
        self.with_compiled(stream, instance, |_, compiled| {
            let mut cached_graphs = compiled.cached_graphs.iter_mut().flatten();
            cached_graphs.try_for_each(|cached_graph| {
                self.on(cached_graph.gpu, stream, |stream| {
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
        self.refuse_capture(stream)?;
        instance.last.map_or(Ok(()), |last| self.follow(stream, last))?;
        let mut compiled = match instance.compiled.take() {
            Some(compiled) => compiled,
            None => self.compile(&instance.graph, &instance.enabled)?,
        };
        let outcome = enqueue(instance, &mut compiled);
        instance.compiled = Some(compiled);
        instance.last = Some(self.mark(stream)?);
        outcome
    }

    /// Marks what a launch allocates and frees, unless it would do either twice.
    fn account_for_memory(
        &self,
        instance: &Instance,
        compiled: &Compiled,
    ) -> Result<Vec<Arc<Allocation>>, Error> {
        let steps = compiled.memory.iter().filter_map(|&place| {
            match &instance.graph.nodes[place].work.as_ref()?.action {
                Action::Allocate(allocation) => Some((allocation, true)),
                Action::Free(allocation) => Some((allocation, false)),
                _ => None,
            }
        });
        let mut changed = HashMap::new();
        let mut allocated = HashSet::new();
        for (allocation, live) in steps.clone() {
            if live && !allocated.insert(allocation.extent.addr) {
                return Err(Error::Unsupported("a graph with two copies of a node that allocates"));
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
            self.graph_memory(allocation.gpu, |_| ());
        }
        Ok(steps.map(|(allocation, _)| allocation.clone()).collect())
    }

    fn fork(&self, lanes: &mut Vec<StreamId>, count: usize) -> Result<(), Error> {
        for _ in 1..count {
            let start = self.mark(lanes[0])?;
            let lane = self.create_stream(lanes[0].gpu(), StreamKind::NonBlocking)?;
            lanes.push(lane);
            self.follow(lane, start)?;
        }
        Ok(())
    }

    fn run(
        &self,
        instance: &Instance,
        compiled: &mut Compiled,
        lanes: &[StreamId],
    ) -> Result<(), Error> {
        let Compiled { plan, cached_graphs, .. } = compiled;
        let mut ends = Vec::with_capacity(plan.tasks.len());
        for ((task, placement), cached_graph) in
            plan.tasks.iter().zip(&plan.spread.nodes).zip(cached_graphs)
        {
            let lane = lanes[placement.lane];
            let mut awaited =
                placement.waits.iter().flatten().filter_map(|&earlier| ends[earlier as usize]);
            awaited.try_for_each(|end| self.follow(lane, end))?;
            match cached_graph {
                Some(cached_graph) => self.on(cached_graph.gpu, lane, |stream| {
                    self.replay_cached_graph(stream, cached_graph)
                })?,
                None => self.run_one_by_one(lane, task, &instance.graph, &instance.enabled)?,
            }
            ends.push(placement.awaited.then(|| self.mark(lane)).transpose()?);
        }
        Ok(())
    }

    fn send_cached_graph(
        &self,
        stream: StreamId,
        cached_graph: &mut CachedGraph,
    ) -> Result<(), Error> {
        for part in parts(std::mem::take(&mut cached_graph.unsent).into_iter().collect()) {
            self.link.admit(stream)?.append(Op::Write(cached_graph.id, part));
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
        lane: StreamId,
        task: &Task,
        graph: &Flat<Work>,
        enabled: &[bool],
    ) -> Result<(), Error> {
        let nodes = task.nodes.iter().map(|&place| place as usize).filter(|&place| enabled[place]);
        let mut all = nodes.filter_map(|place| graph.nodes[place].work.as_ref());
        if let Some(gpu) = task.gpu {
            let mut ops = all.filter_map(Work::op).peekable();
            return match ops.peek() {
                Some(_) => self.on(gpu, lane, |stream| {
                    ops.try_for_each(|op| self.enqueue(stream, op.clone()))
                }),
                None => Ok(()),
            };
        }
        all.try_for_each(|work| match work.action.clone() {
            // SAFETY: whoever made the work answered for its memory.
            Action::Copy(to, from) => unsafe { self.copy_in_order(lane, to, from) },
            Action::Upload(to, bytes) => self.upload_shared(lane, to, bytes),
            Action::Download(to, from) => self.download_to(lane, to, from),
            Action::Fill(to, pattern) => self.fill(lane, to, pattern, Until::Enqueued),
            Action::Call(function) => self.call(lane, move || function()),
            Action::Record(event) => self.record(event, lane),
            Action::Wait(event) => self.wait_event(lane, event),
            Action::Launch(..) | Action::Allocate(_) | Action::Free(_) | Action::Keep => Ok(()),
        })
    }

    fn upload_shared(&self, lane: StreamId, to: Region, bytes: Bytes) -> Result<(), Error> {
        let Some(gpu) = self.home_of(to)? else { return Ok(()) };
        self.on(gpu, lane, |stream| {
            self.link.admit(stream).map(|mut it| _ = it.upload(to, Transfer::sharing(bytes), false))
        })
    }

    fn download_to(&self, lane: StreamId, to: Receiver, from: Region) -> Result<(), Error> {
        let pile = Arc::default();
        if let Some(gpu) = self.home_of(from)? {
            let sink = Transfer::onto(Arc::clone(&pile), from.bytes());
            self.on(gpu, lane, |stream| {
                self.link.admit(stream).map(|mut it| _ = it.download(sink, from))
            })?;
        }
        self.call(lane, move || to(&lock(&pile)))
    }

    fn enqueue(&self, stream: StreamId, op: GpuOp) -> Result<(), Error> {
        self.coherence[stream.gpu().index()].enqueue(stream, op, Writes::Any).map(drop)
    }
}
