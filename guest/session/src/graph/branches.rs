//! Runs the branches of a graph in streams of their own, and tells the client where they had to share one.

use std::collections::HashMap;
use std::sync::Arc;

use evenbeat_core::graph::Spread;
use evenbeat_core::order::StreamKind;
use evenbeat_core::program::{Op, Point, Request, StreamId};

use crate::channel::Channel;
use crate::error::Error;
use crate::order::Streams;

pub(crate) struct Branches {
    pub(crate) channel: Arc<Channel>,
    pub(crate) streams: Arc<Streams>,
}

impl Branches {
    /// Has `enqueue` put each node of a spread in its strand's stream. The first strand is `stream`, which
    /// the others are forked from and joined to.
    pub(super) fn run(
        &self,
        stream: StreamId,
        spread: &Spread,
        enqueue: impl FnMut(usize, StreamId) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut branches = vec![stream];
        let forked = self.fork(&mut branches, spread.strands);
        let ran = forked.and_then(|()| self.run_in(&branches, spread, enqueue));
        let joined = branches[1..].iter().map(|&branch| {
            self.streams
                .end(branch)
                .and_then(|end| self.streams.follow(stream, end))
                .and(self.streams.destroy(branch))
        });
        joined.fold(ran, Result::and)
    }

    /// The same, where any node may hold up another that does not depend on it. The client hears of each at
    /// once, since the next may find its stream full.
    pub(super) fn run_holding(
        &self,
        stream: StreamId,
        spread: &Spread,
        mut enqueue: impl FnMut(usize, StreamId) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut starts = HashMap::new();
        self.run(stream, spread, |index, branch| {
            let start = starts.get(&branch).copied().map_or_else(|| self.mark(branch), Ok)?;
            starts.insert(branch, start);
            enqueue(index, branch).and_then(|()| self.tell_since(start))
        })?;
        self.mark(stream).map(drop)
    }

    /// Lets `enqueue` add one node to a stream. If it `holds` others up, the client limits its time.
    pub(super) fn holding(
        &self,
        stream: StreamId,
        holds: bool,
        enqueue: impl FnOnce() -> Result<(), Error>,
    ) -> Result<(), Error> {
        if !holds {
            return enqueue();
        }
        let start = self.mark(stream)?;
        enqueue().and_then(|()| self.tell_since(start))?;
        self.mark(stream).map(drop)
    }

    fn tell_since(&self, start: Point) -> Result<(), Error> {
        let end = self.streams.end(start.stream)?;
        self.channel.send(&Request::HoldsBranches(start, end.count));
        Ok(())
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

    fn run_in(
        &self,
        branches: &[StreamId],
        spread: &Spread,
        mut enqueue: impl FnMut(usize, StreamId) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut ends = Vec::with_capacity(spread.nodes.len());
        for (index, placement) in spread.nodes.iter().enumerate() {
            let branch = branches[placement.strand];
            let mut awaited =
                placement.waits.iter().flatten().filter_map(|&earlier| ends[earlier as usize]);
            awaited.try_for_each(|end| self.streams.follow(branch, end))?;
            enqueue(index, branch)?;
            ends.push(placement.awaited.then(|| self.mark(branch)).transpose()?);
        }
        Ok(())
    }

    /// The end of a stream, for others to wait for. With no stamp there, it would be seen to be reached only
    /// after the kernels that follow it.
    fn mark(&self, stream: StreamId) -> Result<Point, Error> {
        let end = self.streams.end(stream)?;
        if self.channel.state()?.order.looks_done(end) {
            return Ok(end);
        }
        Ok(self.channel.admit(stream)?.append(Op::Stamp))
    }
}
