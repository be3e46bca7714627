//! The client's primitives, built on loom's. No time passes in a model, so a deadline has either
//! passed already or never comes, and a lost wake-up is a deadlock.

use std::collections::VecDeque;
use std::io;
use std::net::Shutdown;
use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;
pub use std::sync::mpsc::RecvTimeoutError;
use std::time::{Duration, Instant};

use evenbeat_core::bulk::Bulk;
use evenbeat_loom::{Consumer, Pools, Producer, sync};
pub use loom::sync::Arc as BufferArc;

pub fn poll_wait(_: Duration, _: Duration, _: impl FnMut() -> bool) {}

/// Lends part of a buffer. With the flaw `lends without holding`, its pool takes it for free at
/// once.
pub fn lend<Buffer>(buffer: BufferArc<Buffer>, range: Range<usize>) -> Bulk
where
    Buffer: AsRef<[u8]> + Send + Sync + 'static,
{
    let held = Some(buffer.clone()).filter(|_| !sync::has_flaw("lends without holding"));
    Bulk::lent(Arc::new(Loan { buffer: BufferArc::as_ptr(&buffer), held }), range)
}

struct Loan<Buffer> {
    buffer: *const Buffer,
    held: Option<BufferArc<Buffer>>,
}

// SAFETY: loom runs all threads of a model in turn, on one thread of the system.
unsafe impl<Buffer> Send for Loan<Buffer> {}
// SAFETY: as above.
unsafe impl<Buffer> Sync for Loan<Buffer> {}

impl<Buffer: AsRef<[u8]>> AsRef<[u8]> for Loan<Buffer> {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: `held` keeps the buffer. The models that are run with the flaw keep its pool.
        unsafe { &*self.buffer }.as_ref()
    }
}

#[derive(Default)]
pub struct Mutex<T>(sync::Mutex<T>);

/// It is empty while its thread waits.
pub struct Guard<'a, T>(Option<sync::MutexGuard<'a, T>>);

impl<T> Mutex<T> {
    pub fn new(value: T) -> Self {
        Self(sync::Mutex::new(value))
    }

    pub fn lock(&self) -> Guard<'_, T> {
        Guard(self.0.lock().ok())
    }

    pub fn try_lock(&self) -> Option<Guard<'_, T>> {
        self.0.try_lock().ok().map(|guard| Guard(Some(guard)))
    }

    pub fn try_lock_until(&self, deadline: Instant) -> Option<Guard<'_, T>> {
        if deadline > Instant::now() { Some(self.lock()) } else { self.try_lock() }
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().unwrap()
    }
}

impl<T> DerefMut for Guard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        self.0.as_mut().unwrap()
    }
}

#[derive(Default)]
pub struct Condvar(sync::Condvar);

impl Condvar {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn wait<T>(&self, guard: &mut Guard<'_, T>) {
        guard.0 = self.0.wait(guard.0.take().unwrap()).ok();
    }

    pub fn notify_all(&self) {
        self.0.notify_all();
    }
}

/// A value, and a signal that it has changed.
#[derive(Default)]
struct Watched<T>(Mutex<T>, loom::sync::Condvar);

impl<T> Watched<T> {
    fn change(&self, change: impl FnOnce(&mut T)) {
        change(&mut self.0.lock());
        self.1.notify_all();
    }

    fn when(&self, is_ready: impl Fn(&T) -> bool) -> Guard<'_, T> {
        let mut guard = self.0.lock();
        while !is_ready(&guard) {
            guard.0 = self.1.wait(guard.0.take().unwrap()).ok();
        }
        guard
    }
}

/// Loom's own channel never tells its receiver that the senders have gone.
pub fn sync_channel<T>(_: usize) -> (SyncSender<T>, Receiver<T>) {
    let queue = Arc::new(Watched::default());
    (SyncSender(Arc::new(Closing(queue.clone()))), Receiver(queue))
}

/// `None` marks the end.
type Queue<T> = Arc<Watched<VecDeque<Option<T>>>>;

#[derive(Clone)]
pub struct SyncSender<T>(Arc<Closing<T>>);
pub struct Receiver<T>(Queue<T>);
struct Closing<T>(Queue<T>);

impl<T> SyncSender<T> {
    /// No model fills it.
    pub fn try_send(&self, item: T) -> Result<(), T> {
        self.0.0.change(|queue| queue.push_back(Some(item)));
        Ok(())
    }
}

impl<T> Drop for Closing<T> {
    fn drop(&mut self) {
        self.0.change(|queue| queue.push_back(None));
    }
}

impl<T> Receiver<T> {
    pub fn try_recv(&self) -> Result<T, ()> {
        self.0.0.lock().pop_front_if(|item| item.is_some()).flatten().ok_or(())
    }

    pub fn recv_timeout(&self, _: Duration) -> Result<T, RecvTimeoutError> {
        let next = self.0.when(|queue| !queue.is_empty()).pop_front();
        next.flatten().ok_or(RecvTimeoutError::Disconnected)
    }
}

/// Both ends of a socket.
#[derive(Clone, Default)]
pub struct UnixStream {
    is_closed: Arc<Watched<bool>>,
    /// The ring of notices that is offered on it holds this many short ones, if that is set.
    pub room_for_notices: Option<usize>,
    /// What the client has offered on it.
    pub offered: Arc<std::sync::Mutex<Option<Offer>>>,
}

/// A process's ends of its rings and pools.
pub struct Offer {
    pub requests: Producer,
    pub notices: Consumer,
    pub pools: Pools,
}

impl UnixStream {
    pub fn with_room_for_notices(count: usize) -> Self {
        Self { room_for_notices: Some(count), ..Self::default() }
    }

    pub fn try_clone(&self) -> io::Result<Self> {
        Ok(self.clone())
    }

    pub fn shutdown(&self, _: Shutdown) -> io::Result<()> {
        self.is_closed.change(|is_closed| *is_closed = true);
        Ok(())
    }
}

pub fn wait_for_close(socket: &UnixStream) {
    socket.is_closed.when(|is_closed| *is_closed);
}
