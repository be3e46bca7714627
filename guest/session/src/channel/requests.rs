//! Sending requests to the client, and waiting for what comes of them.

use std::convert::Infallible;
use std::net::Shutdown;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{OnceLock, PoisonError};
use std::time::Duration;

use evenbeat_core::codec;
use evenbeat_core::device::{GpuId, Region};
use evenbeat_core::failure::{Failure, Violation};
use evenbeat_core::order::{Emit, Order, OrderError};
use evenbeat_core::program::{Notice, Op, Point, Question, Request, StreamId, TransferId};
use evenbeat_core::share::{ShareAnswer, ShareRequest};
use evenbeat_ipc::sync::{Condvar, Mutex, MutexGuard, spin_wait};
use evenbeat_ipc::{Closer, Producer};

use super::state::{HostFunction, State};
use super::transfer::{Role, Transfer};
use crate::error::{Error, wrong_answer};
use crate::os::fork::ForkSafeSocket;
use crate::os::lock;
use crate::trace::{Cause, Trace};

/// The sending side of the channel, and the state that its users wait on.
pub(crate) struct Channel {
    state: Mutex<State>,
    changed: Condvar,
    /// Counts the signals of `changed`, so that a waiting thread can spin on it before it sleeps.
    changes: AtomicU64,
    /// How long such a thread spins. The client says so in its greeting.
    pub(crate) spin_budget: OnceLock<Duration>,
    /// A thread that needs both locks takes `state` first.
    requests: Mutex<Producer>,
    rings: [Closer; 2],
    pub(super) socket: ForkSafeSocket,
    pub(crate) trace: Trace,
}

/// A stream with room for one operation. It holds the state's lock.
pub(crate) struct Admitted<'a> {
    channel: &'a Channel,
    stream: StreamId,
    pub(crate) state: MutexGuard<'a, State>,
}

impl Channel {
    pub(crate) fn new(requests: Producer, notices: Closer, socket: ForkSafeSocket) -> Self {
        Self {
            state: Mutex::default(),
            changed: Condvar::new(),
            changes: AtomicU64::new(0),
            spin_budget: OnceLock::new(),
            rings: [requests.closer(), notices],
            requests: Mutex::new(requests),
            socket,
            trace: Trace::from_environment(),
        }
    }

    fn spin_budget(&self) -> Duration {
        self.spin_budget.get().copied().unwrap_or_default()
    }

    /// The state, if the session still works.
    pub(crate) fn state(&self) -> Result<MutexGuard<'_, State>, Error> {
        self.socket.get()?;
        working(lock(&self.state))
    }

    /// Fails if the session has.
    pub(crate) fn check(&self) -> Result<(), Error> {
        self.state().map(drop)
    }

    /// Fails in a forked child, which must touch none of its parent's locks and rings.
    pub(crate) fn check_not_forked(&self) -> Result<(), Error> {
        self.socket.get().map(drop)
    }

    /// Changes the state, and wakes whoever waits on it.
    pub(crate) fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let result = change(&mut lock(&self.state));
        self.changes.fetch_add(1, Ordering::Relaxed);
        self.changed.notify_all();
        result
    }

    /// Waits until `ready` gives something.
    pub(crate) fn wait_for<T>(
        &self,
        ready: impl FnMut(&mut State) -> Option<T>,
    ) -> Result<(T, MutexGuard<'_, State>), Error> {
        self.wait_because(Cause::Other("the session's client"), ready)
    }

    /// The same, where a trace is to say what the wait was for.
    pub(crate) fn wait_because<T>(
        &self,
        cause: Cause<'_>,
        mut ready: impl FnMut(&mut State) -> Option<T>,
    ) -> Result<(T, MutexGuard<'_, State>), Error> {
        let mut state = self.state()?;
        let mut spun_at = None;
        let mut traced = None;
        loop {
            if let Some(value) = ready(&mut state) {
                return Ok((value, state));
            }
            traced.get_or_insert_with(|| self.trace.wait(cause));
            let seen = self.changes.load(Ordering::Relaxed);
            let spin_budget = self.spin_budget();
            state = working(if !spin_budget.is_zero() && spun_at.replace(seen) != Some(seen) {
                drop(state);
                spin_wait(spin_budget, || self.changes.load(Ordering::Relaxed) != seen);
                lock(&self.state)
            } else {
                self.changed.wait(state).unwrap_or_else(PoisonError::into_inner)
            })?;
        }
    }

    /// Waits for points to settle: for the GPU to reach them, and for their downloads to arrive.
    pub(crate) fn settle(&self, mut points: &[Point]) -> Result<(), Error> {
        let cause = Cause::Points(points);
        let settled = |state: &mut State| {
            while points.first().is_some_and(|&point| state.order.is_settled(point)) {
                points = &points[1..];
            }
            points.is_empty().then_some(())
        };
        self.wait_because(cause, settled).map(drop)
    }

    /// Waits for a stream's running host function, if it has one, even if the session has failed.
    pub(crate) fn wait_for_call(&self, stream: StreamId) {
        let running = |state: &mut State| {
            state.calls.iter().any(|(point, function)| point.stream == stream && function.is_none())
        };
        drop(self.changed.wait_while(lock(&self.state), running));
    }

    /// Lets a stream go on past a [hold](Admitted::hold), once it has got there.
    pub(crate) fn release(&self, hold: Point) -> Result<(), Error> {
        let is_reached = |state: &mut State| state.holds.get(&hold).copied().filter(|&it| it);
        self.wait_for(is_reached)?.1.holds.remove(&hold);
        self.send(&Request::Returned(hold.stream));
        Ok(())
    }

    /// Makes a call on the order. While the call finds its stream full, this waits and tries again.
    pub(crate) fn order(
        &self,
        mut call: impl FnMut(&mut Order, Emit<'_>) -> Result<(), OrderError>,
    ) -> Result<MutexGuard<'_, State>, Error> {
        let (result, state) = self.wait_because(Cause::Other("room in a stream"), |state| {
            let result = call(&mut state.order, &mut |request| self.send(&request));
            (result != Err(OrderError::Full)).then_some(result)
        })?;
        result?;
        Ok(state)
    }

    /// Waits until a stream has room for one more operation.
    pub(crate) fn admit(&self, stream: StreamId) -> Result<Admitted<'_>, Error> {
        let state = self.order(|order, emit| order.admit(stream, emit))?;
        Ok(Admitted { channel: self, stream, state })
    }

    /// The same without waiting, for several operations. It gives the stream only if that still
    /// ends at `end`, an unsettled point, and they would wait for nothing that `end` does not.
    pub(crate) fn admit_at(&self, end: Point, operations: u64) -> Option<Admitted<'_>> {
        let state = self.state().ok().filter(|state| state.order.can_extend(end, operations))?;
        Some(Admitted { channel: self, stream: end.stream, state })
    }

    /// Asks something that the client can answer without the GPU, and waits for the answer.
    pub(crate) fn ask(&self, request: impl FnOnce(Question) -> Request) -> Result<Notice, Error> {
        self.answer(self.begin_asking(request)?)
    }

    /// The first half of that. Its [answer](Self::answer) is kept until it is collected.
    pub(crate) fn begin_asking(
        &self,
        request: impl FnOnce(Question) -> Request,
    ) -> Result<Question, Error> {
        let question = Question(self.state()?.next_number());
        self.send(&request(question));
        Ok(question)
    }

    pub(crate) fn answer(&self, question: Question) -> Result<Notice, Error> {
        Ok(self.wait_for(|state| state.answers.remove(&question))?.0)
    }

    /// Asks about memory or an event that processes share. Once it returns, the client has read all
    /// earlier requests, so whatever another process is then told comes after them.
    pub(crate) fn share(&self, request: ShareRequest) -> Result<ShareAnswer, Error> {
        match self.ask(|question| Request::Share(question, request))? {
            Notice::Shared(_, ShareAnswer::Gone) => Err(Error::NotShared),
            Notice::Shared(_, ShareAnswer::Full) => Err(Error::TooManySharedEvents),
            Notice::Shared(_, answer) => Ok(answer),
            _ => Err(wrong_answer()),
        }
    }

    /// Fails this process for good, and returns the error that this call and every later one gives.
    /// The user is told the cause, and it counts for the exit status of `evenbeat run`.
    ///
    /// It waits for the service thread, so the caller must not hold the state. That thread itself
    /// fails the process by returning a [`Failure`].
    pub(crate) fn fail(&self, cause: Failure) -> Error {
        if self.socket.get().is_ok() {
            self.send(&Request::Fail(cause));
        }
        let Err(error) = self.wait_for(|_| None::<Infallible>);
        error
    }

    /// Writes a request. If the ring is closed, the service thread is about to report why.
    pub(crate) fn send(&self, request: &Request) {
        self.trace.sending(request);
        let len = codec::encoded_len(request);
        let mut requests = lock(&self.requests);
        if let Ok(Some(room)) = requests.reserve(len, None) {
            codec::encode_to(request, room);
            requests.commit(len);
        }
    }

    /// Writes the next `len` bytes of an upload, or gives `None` if it has not that many.
    pub(crate) fn send_piece(&self, gpu: GpuId, source: &mut Transfer, len: usize) -> Option<()> {
        let head = Request::piece_head(gpu, len);
        let head_len = codec::encoded_len(&head);
        let mut requests = lock(&self.requests);
        if let Ok(Some(mut room)) = requests.reserve(head_len + len, None) {
            codec::encode_to(&head, &mut room);
            source.read(room)?;
            requests.commit(head_len + len);
        }
        Some(())
    }

    /// Moves some bytes of a transfer. It is taken out of the state meanwhile, so that a long copy
    /// holds up none of the program's threads.
    pub(super) fn advance(
        &self,
        id: TransferId,
        step: impl FnOnce(&mut Transfer) -> Option<()>,
    ) -> Result<(), Failure> {
        let transfer = self.state().ok().and_then(|mut state| state.transfers.remove(&id));
        let mut transfer = transfer.ok_or_else(|| Failure::from(Violation::UnexpectedTransfer))?;
        step(&mut transfer).ok_or_else(|| Failure::from(Violation::UnexpectedPiece))?;
        if transfer.left() == 0 {
            self.update(|state| state.retire(id, transfer));
        } else if let Ok(mut state) = self.state() {
            state.transfers.insert(id, transfer);
        }
        Ok(())
    }

    /// Ends the attachment, and with it both of its threads.
    pub(crate) fn close(&self) {
        if let Ok(socket) = self.socket.get() {
            self.rings.iter().for_each(Closer::close);
            let _ = socket.shutdown(Shutdown::Both);
        }
    }
}

impl Admitted<'_> {
    pub(crate) fn append(&mut self, op: Op) -> Point {
        self.state.order.append(self.stream, op, &mut |request| self.channel.send(&request))
    }

    pub(crate) fn upload(&mut self, to: Region, source: Transfer, after_downloads: bool) -> Point {
        let transfer = self.start(source);
        self.append(Op::Upload { transfer, to, after_downloads })
    }

    pub(crate) fn download(&mut self, sink: Transfer, from: Region) -> Point {
        let pinned = if let Role::Sink(buffer) = sink.role { buffer } else { None };
        let transfer = self.start(sink);
        let point = self.append(Op::Download { transfer, from });
        if let Some(buffer) = pinned {
            let downloads = self.state.downloads.entry(buffer).or_default();
            downloads.count += 1;
            downloads.ends.insert(point.stream, point.count);
        }
        point
    }

    pub(crate) fn call(&mut self, function: HostFunction) -> Point {
        let point = self.append(Op::Call);
        self.state.calls.insert(point, Some(function));
        point
    }

    /// Stops the stream until it is [released](Channel::release). The client sees a host function.
    pub(crate) fn hold(&mut self) -> Point {
        let point = self.append(Op::Call);
        self.state.holds.insert(point, false);
        point
    }

    fn start(&mut self, transfer: Transfer) -> TransferId {
        if let Role::Staged(_) = transfer.role {
            self.state.staged += transfer.bytes();
        }
        let id = TransferId(self.state.next_number());
        self.state.transfers.insert(id, transfer);
        id
    }
}

fn working(state: MutexGuard<'_, State>) -> Result<MutexGuard<'_, State>, Error> {
    match &state.failure {
        Some(failure) => Err(failure.clone().into()),
        None => Ok(state),
    }
}
