//! Streams, and the host functions in them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use evenbeat_core::device::GpuId;
use evenbeat_core::order::{Order, OrderError, StreamKind};
use evenbeat_core::program::{Point, StreamId, TransferId};

use super::waiter::Waiter;
use crate::capture::Captures;
use crate::channel::Channel;
use crate::coherence::CoherenceSet;
use crate::error::Error;

/// Makes streams, waits for them, and orders them with each other.
pub struct Streams {
    pub(crate) channel: Arc<Channel>,
    pub(crate) coherence: Arc<CoherenceSet>,
    pub(crate) waiter: Arc<Waiter>,
    pub(crate) captures: Arc<Captures>,
}

impl Streams {
    /// Makes a stream. At the limit, it waits for the work of destroyed ones.
    pub fn create(&self, gpu: GpuId, kind: StreamKind) -> Result<StreamId, Error> {
        self.make(|order| order.create_stream(gpu, kind))
    }

    /// The same, for the null stream of a new [context](Order::create_context).
    pub fn create_context(&self, gpu: GpuId) -> Result<StreamId, Error> {
        self.make(|order| order.create_context(gpu))
    }

    /// The same, for a stream in the context of a null stream.
    pub fn create_in(&self, null: StreamId, kind: StreamKind) -> Result<StreamId, Error> {
        self.make(|order| order.create_in(null, kind))
    }

    fn make(
        &self,
        make: impl Fn(&mut Order) -> Result<StreamId, OrderError>,
    ) -> Result<StreamId, Error> {
        let made = self.channel.wait_for(|state| match make(&mut state.order) {
            Err(OrderError::TooManyStreams) if state.order.has_lingering_streams() => None,
            made => Some(made),
        });
        Ok(made?.0?)
    }

    /// Closes a stream to new work, without waiting. What it holds still runs.
    pub fn destroy(&self, stream: StreamId) -> Result<(), Error> {
        self.captures.leave(stream);
        self.channel.order(|order, emit| order.destroy_stream(stream, emit)).map(drop)
    }

    /// Waits for a stream's work, and for the null stream that of all blocking streams too.
    pub fn synchronize(&self, stream: StreamId) -> Result<(), Error> {
        self.captures.refuse(stream)?;
        let points = self.channel.state()?.order.frontier(stream)?;
        self.waiter.wait(&points)
    }

    /// Whether a wait for a stream can be [spared](evenbeat_core::order::Order::spare). If so, the stream
    /// looks finished from now on.
    pub fn spare_wait(&self, stream: StreamId) -> Result<bool, Error> {
        self.captures.refuse(stream)?;
        let mut state = self.channel.state()?;
        let points = state.order.ahead(stream)?;
        let is_spared = state.order.spare(&points);
        drop(state);
        if is_spared {
            self.coherence.push_to_running().and_then(|()| self.coherence.pull())?;
        }
        Ok(is_spared)
    }

    /// Whether the work that [`synchronize`](Self::synchronize) waits for is done.
    pub fn is_idle(&self, stream: StreamId) -> Result<bool, Error> {
        self.captures.refuse(stream)?;
        let points = self.channel.state()?.order.frontier(stream)?;
        self.waiter.poll(&points, || self.coherence.pull())
    }

    /// Waits for all that a stream's next operation would, which for a blocking stream includes
    /// the null stream's work.
    pub fn wait_for_turn(&self, stream: StreamId) -> Result<(), Error> {
        self.captures.refuse(stream)?;
        let points = self.channel.state()?.order.ahead(stream)?;
        self.waiter.wait(&points)
    }

    /// Whether the work that [`wait_for_turn`](Self::wait_for_turn) waits for is done.
    pub fn has_turn(&self, stream: StreamId) -> Result<bool, Error> {
        self.captures.refuse(stream)?;
        let points = self.channel.state()?.order.ahead(stream)?;
        self.waiter.poll(&points, || self.coherence.pull())
    }

    /// Waits for the work of all streams, destroyed ones too.
    pub fn synchronize_all(&self) -> Result<(), Error> {
        let points = self.channel.state()?.order.whole_frontier();
        self.waiter.wait(&points)
    }

    /// The same, for the streams of one GPU.
    pub fn synchronize_gpu(&self, gpu: GpuId) -> Result<(), Error> {
        let points = self.channel.state()?.order.gpu_frontier(gpu);
        self.waiter.wait(&points)
    }

    /// The same, for those in the context of a null stream.
    pub fn synchronize_context(&self, null: StreamId) -> Result<(), Error> {
        let points = self.channel.state()?.order.context_frontier(null);
        self.waiter.wait(&points)
    }

    /// Holds a stream until all that another's next operation would wait for is over.
    pub fn put_after(&self, stream: StreamId, other: StreamId) -> Result<(), Error> {
        let points = self.channel.state()?.order.ahead(other)?;
        points.into_iter().try_for_each(|point| self.follow(stream, point))
    }

    /// Waits for the work that is outstanding, and gives up once none has ended or moved data for `idle_limit`.
    pub fn drain(&self, idle_limit: Duration) -> Result<(), Error> {
        let points = self.channel.state()?.order.whole_frontier();
        self.drain_up_to(&points, idle_limit).map(drop)
    }

    /// The same for one GPU, and says whether all has ended. What the program takes for done is waited for
    /// however long it takes.
    pub fn drain_gpu(&self, gpu: GpuId, idle_limit: Duration) -> Result<bool, Error> {
        let state = self.channel.state()?;
        let (promised, points) = (state.order.promised(), state.order.gpu_frontier(gpu));
        drop(state);
        self.channel.settle(promised.as_slice())?;
        self.drain_up_to(&points, idle_limit)
    }

    fn drain_up_to(&self, points: &[Point], idle_limit: Duration) -> Result<bool, Error> {
        // Other threads may start new transfers for ever.
        let newer = TransferId(self.channel.state()?.next_number());
        let mut before = None;
        let mut deadline = Instant::now();
        loop {
            let state = self.channel.state()?;
            let left: u64 = points.iter().map(|&point| state.order.left(point)).sum();
            let transfers = state.transfers.iter().filter(|&(&id, _)| id < newer);
            let bytes: u64 = transfers.map(|(_, transfer)| transfer.left()).sum();
            drop(state);
            if before.replace((left, bytes)) != Some((left, bytes)) {
                deadline = Instant::now() + idle_limit;
            }
            if left == 0 {
                return self.coherence.iter().try_for_each(|gpu| gpu.check_guards()).map(|()| true);
            }
            if Instant::now() > deadline {
                return Ok(false);
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    /// Runs a function, on a thread of its own, once a stream's earlier work is done, and holds
    /// the stream until it returns. If the session fails first, it is dropped without running.
    pub fn call(
        &self,
        stream: StreamId,
        function: impl FnOnce() + Send + 'static,
    ) -> Result<(), Error> {
        self.call_with_outcome(stream, |outcome| outcome.map_or((), |()| function()))
    }

    /// The same, for a function that runs after a failure too, and is told of it.
    pub fn call_with_outcome(
        &self,
        stream: StreamId,
        function: impl FnOnce(Result<(), Error>) + Send + 'static,
    ) -> Result<(), Error> {
        self.captures.refuse(stream)?;
        let coherence = self.coherence.clone();
        let coherent = move |outcome: Result<(), Error>| {
            let worked = outcome.is_ok();
            function(outcome.and_then(|()| coherence.iter().try_for_each(|gpu| gpu.pull())));
            if worked {
                let _ = coherence.iter().try_for_each(|gpu| gpu.flush());
            }
        };
        self.channel.admit(stream)?.call(Box::new(coherent));
        Ok(())
    }

    /// Holds a stream until a point of any other.
    pub(crate) fn follow(&self, stream: StreamId, point: Point) -> Result<(), Error> {
        drop(self.channel.order(|order, emit| order.wait(stream, point, emit))?);
        // What one GPU has written to shared memory reaches another by way of the host.
        let source = point.stream.gpu();
        if source != stream.gpu() && self.coherence.of(source).may_have_changes()? {
            self.call(stream, || ())?;
        }
        Ok(())
    }

    /// Has `work` enqueue on a GPU, in order with `stream`. If `stream` is on another GPU, `work`
    /// is given a temporary stream that is forked from it and joined to it again.
    pub fn run_on<T>(
        &self,
        gpu: GpuId,
        stream: StreamId,
        work: impl FnOnce(StreamId) -> Result<T, Error>,
    ) -> Result<T, Error> {
        if gpu == stream.gpu() {
            return work(stream);
        }
        let branch = self.create(gpu, StreamKind::NonBlocking)?;
        let outcome = self
            .end(stream)
            .and_then(|start| self.follow(branch, start))
            .and_then(|()| work(branch));
        let joined = self.end(branch).and_then(|end| self.follow(stream, end));
        self.destroy(branch).and(joined).and(outcome)
    }

    /// The end of a stream's work so far.
    pub(crate) fn end(&self, stream: StreamId) -> Result<Point, Error> {
        Ok(self.channel.admit(stream)?.state.order.end(stream))
    }
}
