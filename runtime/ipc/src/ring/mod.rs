//! A queue of messages from one producer to one consumer.
//!
//! Each end keeps its own position in private memory, and only publishes it in the ring. It reads
//! the other end's position and each message's length once, and closes the ring if they are
//! impossible. So nothing that the other process writes can send this one out of bounds.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use crate::mapping::Mapping;
use crate::notifier::Notifier;
use crate::sync::{AtomicU32, AtomicU64, fence};
use crate::view::{SharedBytes, SharedBytesMut};

/// Each message follows a word with its length, and is padded to a multiple of this.
const FRAME: usize = 16;

/// The bits of [`Counters::opened`].
const PRODUCER: u32 = 1;
const CONSUMER: u32 = 2;

/// Makes the file of a ring that holds at least `count` messages of `len` bytes. Each end can be
/// opened once.
pub fn ring(count: usize, len: usize) -> io::Result<OwnedFd> {
    Mapping::create_file(count * framed(len))
}

/// The ring was closed, and any messages in it have been read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Closed;

/// The writing end of a ring. Dropping it closes the ring.
pub struct Producer {
    shared: Closer,
    written: u64,
    reserved: usize,
}

impl Producer {
    /// Maps a file made by [`ring`]. It fails if the ring has had a producer.
    pub fn open(file: impl AsFd) -> io::Result<Self> {
        Ok(Self { shared: Closer::open(file, PRODUCER)?, written: 0, reserved: 0 })
    }

    /// Room for the next message, or `None` if there is none by the deadline. With no deadline
    /// it waits for good. A message larger than the whole ring closes it.
    pub fn reserve(
        &mut self,
        len: usize,
        deadline: Option<Instant>,
    ) -> Result<Option<SharedBytesMut<'_>>, Closed> {
        let counters = self.shared.counters();
        let capacity = self.shared.mapping().capacity();
        if len > capacity - FRAME {
            return Err(self.shared.give_up());
        }
        let fits = || self.backlog() <= capacity - framed(len);
        let ready = counters.room.wait(deadline, || fits() || self.shared.is_closed());
        if self.shared.is_closed() {
            return Err(Closed);
        }
        self.reserved = if ready { len } else { 0 };
        let room = ready.then(|| self.shared.mapping().data(self.written + FRAME as u64, len));
        // SAFETY: the view borrows `self`, which keeps the memory mapped and gives out no other.
        Ok(room.map(|room| unsafe { SharedBytesMut::from_raw(room) }))
    }

    /// Hands over the first `len` bytes of the room that [`reserve`](Self::reserve) just gave.
    pub fn commit(&mut self, len: usize) {
        assert!(
            len <= self.reserved && len > 0,
            "a message is not empty, and fits its reservation"
        );
        self.reserved = 0;
        let word = self.shared.mapping().data_to_write(self.written, FRAME).cast::<u64>();
        // SAFETY: the word is mapped, and aligned as every position is.
        unsafe { word.write_volatile(len as u64) };
        self.written += framed(len) as u64;
        let counters = self.shared.counters();
        counters.written.0.store(self.written, Ordering::Release);
        counters.messages.notify();
    }

    /// Bytes of the ring that the consumer has yet to release.
    pub fn backlog(&self) -> usize {
        let read = self.shared.counters().read.0.load(Ordering::Acquire);
        let backlog = self.written.wrapping_sub(read) as usize;
        if backlog > self.shared.mapping().capacity() {
            // No consumer can be there, so waiting for it to move on would never end.
            self.shared.give_up();
        }
        backlog
    }

    /// Where the messages so far end.
    pub fn position(&self) -> u64 {
        self.written
    }

    /// Whether the consumer has released all before a [`position`](Self::position), by a deadline.
    pub fn is_read(&self, position: u64, deadline: Option<Instant>) -> Result<bool, Closed> {
        let is_read = || self.backlog() as u64 <= self.written - position;
        let ready =
            self.shared.counters().room.wait(deadline, || is_read() || self.shared.is_closed());
        if self.shared.is_closed() { Err(Closed) } else { Ok(ready) }
    }

    /// A handle that can close the ring from another thread.
    pub fn closer(&self) -> Closer {
        self.shared.clone()
    }
}

/// The reading end of a ring. Dropping it closes the ring.
pub struct Consumer {
    shared: Closer,
    read: u64,
    peeked: usize,
}

impl Consumer {
    /// Maps a file made by [`ring`]. It fails if the ring has had a consumer.
    pub fn open(file: impl AsFd) -> io::Result<Self> {
        Ok(Self { shared: Closer::open(file, CONSUMER)?, read: 0, peeked: 0 })
    }

    /// The oldest message, or `None` if there is none by the deadline. With no deadline it waits
    /// for good. The message stays in the ring until [`pop`](Self::pop).
    pub fn peek(&mut self, deadline: Option<Instant>) -> Result<Option<SharedBytes<'_>>, Closed> {
        let message = self.front(deadline)?;
        // SAFETY: the view borrows `self`, which keeps the memory mapped and gives out no other.
        Ok(message.map(|message| unsafe { SharedBytes::from_raw(message) }))
    }

    /// The same, for a caller that changes the message where it lies.
    pub fn peek_mut(
        &mut self,
        deadline: Option<Instant>,
    ) -> Result<Option<SharedBytesMut<'_>>, Closed> {
        let message = self.front(deadline)?;
        // SAFETY: as in `peek`.
        Ok(message.map(|message| unsafe { SharedBytesMut::from_raw(message) }))
    }

    fn front(&mut self, deadline: Option<Instant>) -> Result<Option<NonNull<[u8]>>, Closed> {
        let counters = self.shared.counters();
        let unread = || counters.written.0.load(Ordering::Acquire).wrapping_sub(self.read) as usize;
        if !counters.messages.wait(deadline, || self.shared.is_closed() || unread() > 0) {
            return Ok(None);
        }
        let unread = unread();
        if unread == 0 {
            return Err(Closed);
        }
        let mapping = self.shared.mapping();
        let word = mapping.data_to_read(self.read, FRAME).cast::<u64>();
        // SAFETY: the word is mapped, and aligned as every position is.
        let len = unsafe { word.read_volatile() } as usize;
        if unread > mapping.capacity() || len == 0 || len > unread || framed(len) > unread {
            return Err(self.shared.give_up());
        }
        self.peeked = framed(len);
        Ok(Some(mapping.data(self.read + FRAME as u64, len)))
    }

    /// Whether [`peek`](Self::peek) would return at once.
    pub fn is_ready(&self) -> bool {
        self.shared.is_closed()
            || self.shared.counters().written.0.load(Ordering::Acquire) != self.read
    }

    /// Whether the producer may have stopped keeping what its messages refer to.
    pub fn is_closed(&self) -> bool {
        // Reads of the data that messages refer to must come before this check.
        fence(Ordering::SeqCst);
        self.shared.is_closed()
    }

    /// Moves past the message that [`peek`](Self::peek) last gave, without releasing it.
    pub fn pass(&mut self) {
        self.read += std::mem::take(&mut self.peeked) as u64;
    }

    /// Releases the message that [`peek`](Self::peek) last gave, and all before it.
    pub fn pop(&mut self) {
        self.pass();
        self.release();
    }

    /// Releases the messages that it has [passed](Self::pass).
    pub fn release(&mut self) {
        let counters = self.shared.counters();
        counters.read.0.store(self.read, Ordering::Release);
        counters.room.notify();
    }

    /// A handle that can close the ring from another thread.
    pub fn closer(&self) -> Closer {
        self.shared.clone()
    }
}

/// Closes a ring from any thread.
#[derive(Clone)]
pub struct Closer(Arc<End>);

/// The private state of one end of a ring.
struct End {
    mapping: Mapping,
    /// Whether this end has closed the ring. The other process could clear the shared flag.
    closed: AtomicU32,
}

impl Closer {
    /// Wakes both ends. The producer can write no more; the consumer reads what is left.
    pub fn close(&self) {
        let counters = self.counters();
        counters.closed.store(1, Ordering::Release);
        self.0.closed.store(1, Ordering::Release);
        counters.messages.notify_surely();
        counters.room.notify_surely();
    }

    /// Gives this end all the memory for messages of up to `len` bytes now. Otherwise the first to
    /// reach each page takes a fault, and its time shows that it was not cover.
    pub fn populate(&self, len: usize) {
        self.mapping().populate(framed(len));
    }

    /// Whether the consumer has released every message.
    pub fn is_empty(&self) -> bool {
        let counters = self.counters();
        counters.read.0.load(Ordering::Acquire) == counters.written.0.load(Ordering::Acquire)
    }

    /// The messages that the consumer has yet to release, in a ring where all have `len` bytes.
    pub fn messages(&self, len: usize) -> usize {
        let counters = self.counters();
        let read = counters.read.0.load(Ordering::Acquire);
        counters.written.0.load(Ordering::Acquire).wrapping_sub(read) as usize / framed(len)
    }

    fn open(file: impl AsFd, end: u32) -> io::Result<Self> {
        let mapping = Mapping::map(file.as_fd())?;
        let closer = Self(Arc::new(End { mapping, closed: AtomicU32::new(0) }));
        if closer.counters().opened.fetch_or(end, Ordering::Relaxed) & end != 0 {
            let why = "this end of the ring has been opened before";
            return Err(io::Error::new(io::ErrorKind::AlreadyExists, why));
        }
        Ok(closer)
    }

    /// Closes a ring that cannot be used. A caller that polls pays for the system calls only once.
    fn give_up(&self) -> Closed {
        if self.0.closed.load(Ordering::Relaxed) == 0 {
            self.close();
        }
        Closed
    }

    fn is_closed(&self) -> bool {
        self.counters().closed.load(Ordering::Acquire) != 0
            || self.0.closed.load(Ordering::Acquire) != 0
    }

    fn mapping(&self) -> &Mapping {
        &self.0.mapping
    }

    fn counters(&self) -> &Counters {
        // SAFETY: the page is mapped while `self` lives, is larger and more aligned than
        // `Counters`, and any bytes are valid for its atomics.
        unsafe { &*self.mapping().counters().cast() }
    }
}

impl Drop for Producer {
    fn drop(&mut self) {
        self.shared.close();
    }
}

impl Drop for Consumer {
    fn drop(&mut self) {
        self.shared.close();
    }
}

/// The first page of a ring.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Counters {
    /// The position up to which the producer has committed messages.
    written: OwnCacheLine,
    /// The position up to which the consumer has released them.
    read: OwnCacheLine,
    /// The consumer sleeps here.
    messages: Notifier,
    /// The producer sleeps here.
    room: Notifier,
    closed: AtomicU32,
    /// A bit for each end that has been opened.
    opened: AtomicU32,
}

#[derive(Default)]
#[repr(C, align(128))]
struct OwnCacheLine(AtomicU64);

fn framed(len: usize) -> usize {
    FRAME + len.next_multiple_of(FRAME)
}

#[cfg(test)]
mod tests;
