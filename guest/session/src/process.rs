//! Attaching to a session, and its streams and events.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use evenbeat_core::device::{DeviceInfo, GpuId};
use evenbeat_core::failure::Failure;
use evenbeat_core::order::{EventId, Order, OrderError, StreamKind};
use evenbeat_core::program::{Notice, Point, Request, Session, StreamId, VERSION};
use evenbeat_ipc::{Attachment, SESSION_VARIABLE};

use crate::address_space::Reservation;
use crate::buffers::Buffers;
use crate::coherence::{Coherence, EventPeeks};
use crate::fork::{self, Unshared};
use crate::graph::GraphState;
use crate::host::Host;
use crate::host::sighting::explain_fault;
use crate::link::Link;
use crate::shelved::Mover;
use crate::thread::Thread;
use crate::{Error, lock, service};

/// One process's attachment to a session. Any number of threads may use it at once.
///
/// Dropping it abandons unfinished work, and the client frees its GPU memory. In a forked child,
/// every call that needs the session fails with [`Error::Forked`]; the child may attach anew.
pub struct Process {
    pub(crate) link: Arc<Link>,
    /// One for each GPU.
    pub(crate) coherence: Arc<[Arc<Coherence>]>,
    peeks: EventPeeks,
    pub(crate) host: Arc<Host>,
    pub(crate) buffers: Arc<Mutex<Buffers>>,
    pub(crate) graph_state: GraphState,
    /// Keeps the parts of one module together.
    pub(crate) loading: Mutex<()>,

    pub(crate) reservation: Option<&'static Reservation>,
    pub(crate) session: Session,
    service: Option<Thread>,
}

impl Process {
    /// Attaches to the session that `evenbeat run` started this program in, and
    /// [reserves](Self::reserve_addresses) its addresses.
    pub fn from_environment() -> Result<Self, Error> {
        Self::attach_from_environment()?.reserve_addresses()
    }

    /// The same, and reserves nothing.
    pub fn attach_from_environment() -> Result<Self, Error> {
        let name = std::env::var(SESSION_VARIABLE).map_err(|_| Error::NoSession)?;
        let process = Self::attach(Attachment::connect(&name).map_err(cannot_attach)?)?;
        let ancestors = fork::join_lineage(process.session.process);
        if !ancestors.is_empty() {
            process.link.send(&Request::Forked(ancestors));
        }
        Ok(process)
    }

    /// Attaches through rings that a client has offered.
    pub fn attach(attachment: Attachment) -> Result<Self, Error> {
        let Attachment { producer, mut consumer, socket, pools } = attachment;
        let link = Arc::new(Link::new(producer, consumer.closer(), Unshared::new(socket)?));
        let start = || {
            service::watch(link.clone()).map_err(cannot_attach)?;
            let session = match service::next(&mut consumer)? {
                Notice::Attached(VERSION, session) => session,
                Notice::Failed(failure) => return Err(failure.into()),
                _ => return Err(cannot_attach("it is of another version of evenbeat")),
            };
            let count = session.gpus.len();
            link.state()?.order = Order::new(count);
            link.patience.get_or_init(|| session.patience);
            let host = Arc::new(Host::new(count));
            let buffers = Arc::<Mutex<Buffers>>::default();
            let coherence = |(gpu, info): (_, &DeviceInfo)| {
                Arc::new(Coherence::new(link.clone(), host.clone(), gpu, info.page_bytes))
            };
            let explain = {
                let host = host.clone();
                let buffers = buffers.clone();
                move |failure: &_| {
                    explain_fault(failure, &lock(&buffers), &lock(&host.blocks), count)
                }
            };
            Ok(Self {
                coherence: GpuId::all(count).zip(&session.gpus).map(coherence).collect(),
                peeks: EventPeeks::default(),
                host,
                buffers,
                graph_state: GraphState::default(),
                loading: Mutex::default(),

                reservation: None,
                session,
                service: Some(
                    service::serve(link.clone(), consumer, Mover::new(pools), explain)
                        .map_err(cannot_attach)?,
                ),
                link: link.clone(),
            })
        };
        start().inspect_err(|_| link.close())
    }

    /// Keeps host memory away from the arenas' addresses, for the life of the process. Managed
    /// memory and [`copy`](Self::copy) need this. Only one session's can be reserved.
    pub fn reserve_addresses(mut self) -> Result<Self, Error> {
        self.reservation =
            Some(Reservation::of(self.gpus().iter().map(|gpu| gpu.arena).collect())?);
        Ok(self)
    }

    /// The session's GPUs.
    pub fn gpus(&self) -> &[DeviceInfo] {
        &self.session.gpus
    }

    /// One of them. Every call here that takes a GPU needs it to be one of them.
    pub fn gpu(&self, gpu: GpuId) -> &DeviceInfo {
        &self.session.gpus[gpu.index()]
    }

    /// Fails if the session has.
    pub fn check(&self) -> Result<(), Error> {
        self.link.state().map(drop)
    }

    /// Fails this process for good, and returns the error that every later call gives. The user is
    /// told the cause, and it counts for the exit status of `evenbeat run`.
    pub fn fail(&self, cause: Failure) -> Error {
        self.link.fail(cause)
    }

    /// Has an error count for the exit status of `evenbeat run`. The process goes on.
    pub fn count_error(&self, error: Failure) {
        if self.check().is_ok() {
            self.link.send(&Request::Erred(error));
        }
    }

    /// Waits for the work that is outstanding, for as long as some of it ends in each `patience`.
    pub fn wind_down(&self, patience: Duration) -> Result<(), Error> {
        let points = self.link.state()?.order.whole_frontier();
        let mut least = u64::MAX;
        let mut deadline = Instant::now();
        loop {
            let state = self.link.state()?;
            let left = points.iter().map(|&point| state.order.left(point)).sum();
            drop(state);
            if std::mem::replace(&mut least, left) > left {
                deadline = Instant::now() + patience;
            }
            if left == 0 || Instant::now() > deadline {
                return Ok(());
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    /// Makes a stream. At the limit, it waits for the work of destroyed ones.
    pub fn create_stream(&self, gpu: GpuId, kind: StreamKind) -> Result<StreamId, Error> {
        let made = self.link.wait_for(|state| match state.order.create_stream(gpu, kind) {
            Err(OrderError::TooManyStreams) if state.order.has_lingering_streams() => None,
            made => Some(made),
        });
        Ok(made?.0?)
    }

    /// Closes a stream to new work, without waiting. What it holds still runs.
    pub fn destroy_stream(&self, stream: StreamId) -> Result<(), Error> {
        self.leave_capture(stream);
        self.link.order(|order, emit| order.destroy_stream(stream, emit)).map(drop)
    }

    /// Waits for a stream's work, and for the null stream that of all blocking streams too.
    pub fn synchronize_stream(&self, stream: StreamId) -> Result<(), Error> {
        self.refuse_capture(stream)?;
        let points = self.link.state()?.order.frontier(stream)?;
        self.wait(&points)
    }

    /// Whether the work that [`synchronize_stream`](Self::synchronize_stream) waits for is done.
    pub fn is_idle(&self, stream: StreamId) -> Result<bool, Error> {
        self.refuse_capture(stream)?;
        let points = self.link.state()?.order.frontier(stream)?;
        self.poll(&points, || self.pull())
    }

    /// Waits for all that a stream's next operation would, which for a blocking stream includes
    /// the null stream's work.
    pub fn wait_for_turn(&self, stream: StreamId) -> Result<(), Error> {
        self.refuse_capture(stream)?;
        let points = self.link.state()?.order.ahead(stream)?;
        self.wait(&points)
    }

    /// Whether the work that [`wait_for_turn`](Self::wait_for_turn) waits for is done.
    pub fn has_turn(&self, stream: StreamId) -> Result<bool, Error> {
        self.refuse_capture(stream)?;
        let points = self.link.state()?.order.ahead(stream)?;
        self.poll(&points, || self.pull())
    }

    /// Waits for the work of all streams, destroyed ones too.
    pub fn synchronize(&self) -> Result<(), Error> {
        let points = self.link.state()?.order.whole_frontier();
        self.wait(&points)
    }

    /// The same, for the streams of one GPU.
    pub fn synchronize_gpu(&self, gpu: GpuId) -> Result<(), Error> {
        let points = self.link.state()?.order.gpu_frontier(gpu);
        self.wait(&points)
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
        self.refuse_capture(stream)?;
        let coherence = self.coherence.clone();
        let coherent = move |outcome: Result<(), Error>| {
            let worked = outcome.is_ok();
            function(outcome.and_then(|()| coherence.iter().try_for_each(|gpu| gpu.pull())));
            if worked {
                let _ = coherence.iter().try_for_each(|gpu| gpu.flush());
            }
        };
        self.link.admit(stream)?.call(Box::new(coherent));
        Ok(())
    }

    /// Makes an event.
    pub fn create_event(&self, timed: bool) -> Result<EventId, Error> {
        Ok(self.link.state()?.order.create_event(timed)?)
    }

    /// Forgets an event, without waiting.
    pub fn destroy_event(&self, event: EventId) -> Result<(), Error> {
        self.link.state()?.order.destroy_event(event)?;
        self.peeks.forget(event);
        Ok(())
    }

    /// Fails unless the event exists.
    pub fn check_event(&self, event: EventId) -> Result<(), Error> {
        self.point_of(event).map(drop)
    }

    /// Moves an event to the end of a stream.
    pub fn record(&self, event: EventId, stream: StreamId) -> Result<(), Error> {
        if self.capture_record(event, stream)? {
            return Ok(());
        }
        // A peek would add to the time between timed events.
        let timed = self.link.state()?.order.event(event)?.timed;
        let is_wanted = !timed && self.peeks.is_worth_one(event);
        let coherence = self.coherence.get(stream.gpu().index()).filter(|_| is_wanted);
        let peek = coherence.and_then(|coherence| coherence.peek_for_event(stream));
        let state = self.link.order(|order, emit| order.record(event, stream, emit))?;
        let point = state.order.event(event)?.point;
        drop(state);
        self.peeks.set(event, point, peek);
        Ok(())
    }

    /// Holds a stream until the place where an event is now. One never recorded holds nothing.
    pub fn wait_event(&self, stream: StreamId, event: EventId) -> Result<(), Error> {
        if self.capture_wait(stream, event)? {
            return Ok(());
        }
        let point = self.point_of(event)?.unwrap_or(Point { stream, count: 0 });
        self.follow(stream, point)
    }

    /// Whether an event is in a stream, or the stream is known to be waiting for it.
    pub fn follows(&self, stream: StreamId, event: EventId) -> Result<bool, Error> {
        let Some(point) = self.point_of(event)? else { return Ok(true) };
        Ok(self.link.state()?.order.follows(stream, point)?)
    }

    /// Waits for an event.
    pub fn synchronize_event(&self, event: EventId) -> Result<(), Error> {
        self.refuse_captured_event(event)?;
        let point = self.point_of(event)?;
        let current = self.settle(point.as_slice())?;
        self.pull_for(event, point, current)
    }

    /// Whether an event has happened. True of one never recorded.
    pub fn has_happened(&self, event: EventId) -> Result<bool, Error> {
        self.refuse_captured_event(event)?;
        let point = self.point_of(event)?;
        self.poll(point.as_slice(), || self.pull_for(event, point, None))
    }

    /// Milliseconds from one event to another by the GPU's timer; negative if `stop` came first.
    pub fn elapsed_ms(&self, start: EventId, stop: EventId) -> Result<f64, Error> {
        let state = self.link.state()?;
        let events = [state.order.event(start)?, state.order.event(stop)?];
        let [Some(gpu), Some(other)] = events.map(|event| Some(event.point?.stream.gpu())) else {
            return Err(Error::Untimed);
        };
        if gpu != other || events.iter().any(|event| !event.timed) {
            return Err(Error::Untimed);
        }
        let [Some(start), Some(stop)] = events.map(|event| event.stamp) else {
            drop(state);
            return self.push_to_running().and(Err(Error::NotReady));
        };
        Ok(stop.wrapping_sub(start) as i64 as f64 / f64::from(self.gpu(gpu).timer_khz))
    }

    /// A synchronisation point: shared memory is made coherent on both sides of the wait.
    pub(crate) fn wait(&self, points: &[Point]) -> Result<(), Error> {
        let current = self.settle(points)?;
        self.pull_but(current)
    }

    pub(crate) fn pull(&self) -> Result<(), Error> {
        self.pull_but(None)
    }

    fn pull_but(&self, current: Option<GpuId>) -> Result<(), Error> {
        let all = GpuId::all(self.coherence.len()).zip(self.coherence.iter());
        all.filter(|&(gpu, _)| Some(gpu) != current).try_for_each(|(_, coherence)| coherence.pull())
    }

    /// A wait without its pull. Gives a GPU that needs none after it.
    fn settle(&self, points: &[Point]) -> Result<Option<GpuId>, Error> {
        let Some(gpu) = points.first().map(|point| point.stream.gpu()) else {
            return self.check().map(|()| None);
        };
        self.push_to_running()?;
        self.count_wait(points)?;
        if points.iter().any(|point| point.stream.gpu() != gpu) {
            return self.link.settle(points).map(|()| None);
        }
        Ok(self.coherence[gpu.index()].settle_with_changes(points)?.then_some(gpu))
    }

    /// A wait with more work behind it leaves the GPU busy, so it costs nothing and is not counted.
    fn count_wait(&self, points: &[Point]) -> Result<(), Error> {
        let state = self.link.state()?;
        if let Some(end) = points.iter().find(|&&point| state.order.is_unsettled_end(point)) {
            self.link.send(&Request::Waiting(end.stream.gpu()));
        }
        Ok(())
    }

    /// Takes the changes of the work before an event that has happened at a point.
    fn pull_for(
        &self,
        event: EventId,
        point: Option<Point>,
        mut current: Option<GpuId>,
    ) -> Result<(), Error> {
        if let Some(peek) = self.peeks.ask_for(event, point).filter(|_| current.is_none()) {
            let gpu = peek.point().stream.gpu();
            current = self.coherence[gpu.index()].agrees_with(&peek)?.then_some(gpu);
        }
        self.pull_but(current)
    }

    fn push_to_running(&self) -> Result<(), Error> {
        self.coherence.iter().try_for_each(|gpu| gpu.push_to_running())
    }

    fn poll(
        &self,
        points: &[Point],
        pull: impl FnOnce() -> Result<(), Error>,
    ) -> Result<bool, Error> {
        let state = self.link.state()?;
        let done = points.iter().all(|&point| state.order.looks_done(point));
        drop(state);
        if done {
            pull()?;
        } else {
            // The work may be waiting for something that the host has written.
            self.push_to_running()?;
        }
        Ok(done)
    }

    fn point_of(&self, event: EventId) -> Result<Option<Point>, Error> {
        Ok(self.link.state()?.order.event(event)?.point)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let service = self.service.take();
        if self.link.socket.get().is_err() {
            // The thread is the parent's. Its share of the link keeps the rings open here.
            return std::mem::forget(service);
        }
        self.link.close();
        if let Some(service) = service {
            service.join();
        }
        self.coherence.iter().for_each(|coherence| coherence.abandon());
    }
}

fn cannot_attach(why: impl ToString) -> Error {
    Error::Attach(why.to_string())
}
