//! What the program's threads share with the service thread, and their way to the client.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::net::Shutdown;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, PoisonError};
use std::time::Duration;

use evenbeat_core::codec;
use evenbeat_core::device::{DeviceAddr, GpuId, Region};
use evenbeat_core::failure::Failure;
use evenbeat_core::order::{Emit, Order, OrderError};
use evenbeat_core::program::{Notice, Op, Point, Question, Request, StreamId, TransferId};
use evenbeat_ipc::sync::{Condvar, Mutex, MutexGuard, spin_wait};
use evenbeat_ipc::{Closer, Producer};

use crate::fork::Unshared;
use crate::module::Loaded;
use crate::spares::Spares;
use crate::transfer::{Role, Transfer};
use crate::{Error, lock};

/// It is given the session's failure, if that comes before its turn.
pub(crate) type HostFunction = Box<dyn FnOnce(Result<(), Error>) + Send>;
pub(crate) type Loading = Arc<OnceLock<Result<Arc<Loaded>, String>>>;

pub(crate) struct Link {
    state: Mutex<State>,
    changed: Condvar,
    /// How often that has been signalled, for a thread that lingers before it sleeps.
    changes: AtomicU64,
    /// How long it lingers, once the client has said.
    pub(crate) patience: OnceLock<Duration>,
    /// Taken after `state`, where both are.
    requests: Mutex<Producer>,
    rings: [Closer; 2],
    pub(crate) socket: Unshared,
}

#[derive(Default)]
pub(crate) struct State {
    pub(crate) order: Order,
    /// Set only by the service thread as it ends, so whoever sees it has their memory back.
    pub(crate) failure: Option<Failure>,
    pub(crate) transfers: HashMap<TransferId, Transfer>,
    /// Bytes that snapshots hold.
    pub(crate) staged: u64,
    pub(crate) spares: Spares,
    /// The unfinished downloads into each pinned buffer that has any.
    pub(crate) downloads: HashMap<DeviceAddr, Downloads>,
    /// Host functions that have yet to return. One that has started is `None`.
    pub(crate) calls: HashMap<Point, Option<HostFunction>>,
    pub(crate) answers: HashMap<Question, Notice>,
    pub(crate) loads: HashMap<Question, Loading>,
    last_number: u64,
}

#[derive(Default)]
pub(crate) struct Downloads {
    count: u64,
    /// The last of them in each stream.
    pub(crate) ends: BTreeMap<StreamId, u64>,
}

/// A stream with room for one operation. It holds the state's lock.
pub(crate) struct Admitted<'a> {
    link: &'a Link,
    stream: StreamId,
    pub(crate) state: MutexGuard<'a, State>,
}

impl Link {
    pub(crate) fn new(requests: Producer, notices: Closer, socket: Unshared) -> Self {
        Self {
            state: Mutex::default(),
            changed: Condvar::new(),
            changes: AtomicU64::new(0),
            patience: OnceLock::new(),
            rings: [requests.closer(), notices],
            requests: Mutex::new(requests),
            socket,
        }
    }

    fn patience(&self) -> Duration {
        self.patience.get().copied().unwrap_or_default()
    }

    /// The state, if the session still works.
    pub(crate) fn state(&self) -> Result<MutexGuard<'_, State>, Error> {
        self.socket.get()?;
        working(lock(&self.state))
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
        mut ready: impl FnMut(&mut State) -> Option<T>,
    ) -> Result<(T, MutexGuard<'_, State>), Error> {
        let mut state = self.state()?;
        let mut lingered_at = None;
        loop {
            if let Some(value) = ready(&mut state) {
                return Ok((value, state));
            }
            let seen = self.changes.load(Ordering::Relaxed);
            let patience = self.patience();
            state = working(if !patience.is_zero() && lingered_at.replace(seen) != Some(seen) {
                drop(state);
                spin_wait(patience, || self.changes.load(Ordering::Relaxed) != seen);
                lock(&self.state)
            } else {
                self.changed.wait(state).unwrap_or_else(PoisonError::into_inner)
            })?;
        }
    }

    /// Waits for points to settle.
    pub(crate) fn settle(&self, mut points: &[Point]) -> Result<(), Error> {
        let settled = |state: &mut State| {
            while points.first().is_some_and(|&point| state.order.is_settled(point)) {
                points = &points[1..];
            }
            points.is_empty().then_some(())
        };
        self.wait_for(settled).map(drop)
    }

    /// Waits for a stream's running host function, if it has one, even if the session has failed.
    pub(crate) fn wait_for_call(&self, stream: StreamId) {
        let running = |state: &mut State| {
            state.calls.iter().any(|(point, function)| point.stream == stream && function.is_none())
        };
        drop(self.changed.wait_while(lock(&self.state), running));
    }

    /// Makes a call on the order, again and again while its stream is full.
    pub(crate) fn order(
        &self,
        mut call: impl FnMut(&mut Order, Emit<'_>) -> Result<(), OrderError>,
    ) -> Result<MutexGuard<'_, State>, Error> {
        let (result, state) = self.wait_for(|state| {
            let result = call(&mut state.order, &mut |request| self.send(&request));
            (result != Err(OrderError::Full)).then_some(result)
        })?;
        result?;
        Ok(state)
    }

    pub(crate) fn admit(&self, stream: StreamId) -> Result<Admitted<'_>, Error> {
        let state = self.order(|order, emit| order.admit(stream, emit))?;
        Ok(Admitted { link: self, stream, state })
    }

    /// A stream that ends at an unsettled point, if it has room for some more operations. They wait
    /// for nothing that the point does not.
    pub(crate) fn admit_at(&self, end: Point, operations: u64) -> Option<Admitted<'_>> {
        let state = self.state().ok().filter(|state| state.order.can_extend(end, operations))?;
        Some(Admitted { link: self, stream: end.stream, state })
    }

    /// Asks something that the client answers by itself.
    pub(crate) fn ask(&self, request: impl FnOnce(Question) -> Request) -> Result<Notice, Error> {
        let question = Question(self.state()?.number());
        self.send(&request(question));
        Ok(self.wait_for(|state| state.answers.remove(&question))?.0)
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

    /// Ends the attachment, and with it both of its threads.
    pub(crate) fn close(&self) {
        if let Ok(socket) = self.socket.get() {
            self.rings.iter().for_each(Closer::close);
            let _ = socket.shutdown(Shutdown::Both);
        }
    }
}

impl State {
    pub(crate) fn number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    /// Undoes what [`Admitted`] counted when the transfer started.
    pub(crate) fn retire(&mut self, transfer: Transfer) {
        let bytes = transfer.bytes();
        match transfer.role {
            Role::Snapshot(block) => {
                self.staged -= bytes;
                self.spares.keep(block);
            }
            Role::Sink(Some(buffer)) => {
                if let Entry::Occupied(mut downloads) = self.downloads.entry(buffer) {
                    downloads.get_mut().count -= 1;
                    if downloads.get().count == 0 {
                        downloads.remove();
                    }
                }
            }
            _ => {}
        }
    }
}

impl Admitted<'_> {
    pub(crate) fn append(&mut self, op: Op) -> Point {
        self.state.order.append(self.stream, op, &mut |request| self.link.send(&request))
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

    fn start(&mut self, transfer: Transfer) -> TransferId {
        if let Role::Snapshot(_) = transfer.role {
            self.state.staged += transfer.bytes();
        }
        let id = TransferId(self.state.number());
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
