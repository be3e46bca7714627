//! A queue of messages from one producer to one consumer.
//!
//! The two processes belong to one user and trust each other not to write a message that they
//! have handed over. Counters and lengths are still checked, so that a process that scribbles on
//! the ring as it crashes closes it rather than send the other out of bounds.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;
use std::{io, slice};

use crate::bell::Bell;
use crate::mapping::Mapping;
use crate::sync::{AtomicU32, AtomicU64, fence};

/// Each message follows a word with its length, and is padded to a multiple of this.
const FRAME: usize = 16;

/// Makes the file of a ring that holds at least `count` messages of `len` bytes. Each end opens it
/// once.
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
    /// Maps a file made by [`ring`].
    pub fn open(file: impl AsFd) -> io::Result<Self> {
        Ok(Self { shared: Closer::open(file)?, written: 0, reserved: 0 })
    }

    /// Room for the next message, or `None` if there is none by the deadline. With no deadline
    /// it waits for good. A message larger than the whole ring closes it.
    pub fn reserve(
        &mut self,
        len: usize,
        deadline: Option<Instant>,
    ) -> Result<Option<&mut [u8]>, Closed> {
        let counters = self.shared.counters();
        let capacity = self.shared.0.capacity();
        if len > capacity - FRAME {
            self.shared.close();
        }
        let fits = || self.backlog() <= capacity - framed(len);
        let ready = counters.room.wait(deadline, || self.shared.is_closed() || fits());
        if self.shared.is_closed() {
            return Err(Closed);
        }
        self.reserved = if ready { len } else { 0 };
        let start = ready.then(|| self.shared.0.data(self.written + FRAME as u64, len));
        // SAFETY: the consumer has released these bytes, and will not look at them before `commit`,
        // which ends this borrow.
        Ok(start.map(|start| unsafe { slice::from_raw_parts_mut(start, len) }))
    }

    /// Hands over the first `len` bytes of the room that [`reserve`](Self::reserve) just gave.
    pub fn commit(&mut self, len: usize) {
        assert!(
            len <= self.reserved && len > 0,
            "a message is not empty, and fits its reservation"
        );
        self.reserved = 0;
        // SAFETY: the word is mapped, aligned as every position is, and part of the reservation.
        unsafe { self.shared.0.data(self.written, FRAME).cast::<u64>().write(len as u64) };
        self.written += framed(len) as u64;
        let counters = self.shared.counters();
        counters.written.0.store(self.written, Ordering::Release);
        counters.messages.ring();
    }

    /// Bytes of the ring that the consumer has yet to release.
    pub fn backlog(&self) -> usize {
        self.written.wrapping_sub(self.shared.counters().read.0.load(Ordering::Acquire)) as usize
    }

    /// Where the messages so far end.
    pub fn position(&self) -> u64 {
        self.written
    }

    /// Whether the consumer has released all before a [`position`](Self::position), by a deadline.
    pub fn is_read(&self, position: u64, deadline: Option<Instant>) -> Result<bool, Closed> {
        let is_read = || self.backlog() as u64 <= self.written - position;
        let ready =
            self.shared.counters().room.wait(deadline, || self.shared.is_closed() || is_read());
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
    /// Maps a file made by [`ring`].
    pub fn open(file: impl AsFd) -> io::Result<Self> {
        Ok(Self { shared: Closer::open(file)?, read: 0, peeked: 0 })
    }

    /// The oldest message, or `None` if there is none by the deadline. With no deadline it waits
    /// for good. The message stays in the ring until [`pop`](Self::pop).
    pub fn peek(&mut self, deadline: Option<Instant>) -> Result<Option<&mut [u8]>, Closed> {
        let counters = self.shared.counters();
        let unread = || counters.written.0.load(Ordering::Acquire).wrapping_sub(self.read) as usize;
        if !counters.messages.wait(deadline, || self.shared.is_closed() || unread() > 0) {
            return Ok(None);
        }
        let unread = unread();
        if unread == 0 {
            return Err(Closed);
        }
        // SAFETY: the word is mapped, and aligned as every position is.
        let len =
            unsafe { self.shared.0.data(self.read, FRAME).cast::<u64>().read_volatile() } as usize;
        if unread > self.shared.0.capacity() || len > unread || framed(len) > unread {
            self.shared.close();
            return Err(Closed);
        }
        self.peeked = framed(len);
        let start = self.shared.0.data(self.read + FRAME as u64, len);
        // SAFETY: the producer leaves the message alone until `pop`, which ends this borrow.
        Ok(Some(unsafe { slice::from_raw_parts_mut(start, len) }))
    }

    /// Whether [`peek`](Self::peek) would return at once.
    pub fn is_ready(&self) -> bool {
        self.shared.is_closed()
            || self.shared.counters().written.0.load(Ordering::Acquire) != self.read
    }

    /// Whether the producer may have stopped keeping what its messages refer to.
    pub fn is_closed(&self) -> bool {
        // What was read before must not be read after.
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
        counters.room.ring();
    }

    /// A handle that can close the ring from another thread.
    pub fn closer(&self) -> Closer {
        self.shared.clone()
    }
}

/// Closes a ring from any thread.
#[derive(Clone)]
pub struct Closer(Arc<Mapping>);

impl Closer {
    /// Wakes both ends. The producer can write no more; the consumer reads what is left.
    pub fn close(&self) {
        let counters = self.counters();
        counters.closed.store(1, Ordering::Release);
        counters.messages.ring();
        counters.room.ring();
    }

    /// Gives this end all the memory for messages of up to `len` bytes now. Otherwise the first to
    /// reach each page takes a fault, and its time shows that it was not cover.
    pub fn populate(&self, len: usize) {
        self.0.populate(framed(len));
    }

    /// Whether the consumer has released every message.
    pub fn is_empty(&self) -> bool {
        let counters = self.counters();
        counters.read.0.load(Ordering::Acquire) == counters.written.0.load(Ordering::Acquire)
    }

    fn open(file: impl AsFd) -> io::Result<Self> {
        Ok(Self(Arc::new(Mapping::map(file.as_fd())?)))
    }

    fn is_closed(&self) -> bool {
        self.counters().closed.load(Ordering::Acquire) != 0
    }

    fn counters(&self) -> &Counters {
        // SAFETY: the page is mapped while `self` lives, is larger and more aligned than
        // `Counters`, and any bytes are valid for its atomics.
        unsafe { &*self.0.counters().cast() }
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

#[derive(Default)]
#[repr(C)]
pub(crate) struct Counters {
    written: OwnCacheLine,
    read: OwnCacheLine,
    messages: Bell,
    room: Bell,
    closed: AtomicU32,
}

#[derive(Default)]
#[repr(C, align(128))]
struct OwnCacheLine(AtomicU64);

fn framed(len: usize) -> usize {
    FRAME + len.next_multiple_of(FRAME)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pair(count: usize, len: usize) -> (Producer, Consumer) {
        let file = ring(count, len).unwrap();
        (Producer::open(&file).unwrap(), Consumer::open(&file).unwrap())
    }

    fn try_push(producer: &mut Producer, len: usize) -> Result<bool, Closed> {
        let fits = producer.reserve(len, Some(Instant::now()))?.is_some();
        fits.then(|| producer.commit(len));
        Ok(fits)
    }

    #[test]
    fn messages_of_every_size_wrap_round_whole_and_in_order() {
        let (mut producer, mut consumer) = pair(1, 3000);
        let message = |index: usize| (0..=index * 37 % 3000).map(move |at| (at + index) as u8);
        std::thread::spawn(move || {
            for bytes in (0..5000).map(|index| message(index).collect::<Vec<_>>()) {
                producer.reserve(3000, None).unwrap().unwrap()[..bytes.len()]
                    .copy_from_slice(&bytes);
                producer.commit(bytes.len());
            }
        });
        for index in 0..5000 {
            assert!(
                consumer.peek(None).unwrap().unwrap().iter().copied().eq(message(index)),
                "{index}"
            );
            consumer.pop();
        }
        assert_eq!(consumer.peek(None), Err(Closed));
    }

    #[test]
    fn it_holds_what_was_asked_and_no_more() {
        let len = rustix::param::page_size() - FRAME;
        let (mut producer, mut consumer) = pair(3, len);
        assert_eq!(consumer.peek(Some(Instant::now())), Ok(None));
        assert_eq!(
            [len, len, len, 1].map(|len| try_push(&mut producer, len)),
            [true, true, true, false].map(Ok)
        );
        assert!(consumer.peek(None).is_ok());
        consumer.pop();
        assert_eq!(try_push(&mut producer, len), Ok(true));
        assert_eq!(try_push(&mut producer, 4 * len), Err(Closed));
    }

    #[test]
    fn a_message_that_is_passed_counts_as_read_only_once_released() {
        let (mut producer, mut consumer) = pair(3, 100);
        let ends =
            [10, 20].map(|len| try_push(&mut producer, len).map(|_| producer.position()).unwrap());
        let read = || ends.map(|end| producer.is_read(end, Some(Instant::now())).unwrap());
        assert_eq!(consumer.peek(None).unwrap().unwrap().len(), 10);
        consumer.pass();
        assert_eq!(read(), [false, false]);
        assert_eq!(consumer.peek(None).unwrap().unwrap().len(), 20);
        consumer.release();
        assert_eq!(read(), [true, false]);
    }

    #[test]
    fn closing_wakes_a_producer_that_waits_for_room() {
        let (mut producer, consumer) = pair(1, 100);
        while try_push(&mut producer, 100) == Ok(true) {}
        let waiting = std::thread::spawn(move || producer.reserve(100, None).map(drop));
        drop(consumer);
        assert_eq!(waiting.join().unwrap(), Err(Closed));
    }

    #[test]
    fn a_scribbled_counter_closes_the_ring() {
        for written in [1, FRAME as u64, u64::MAX] {
            let (mut producer, mut consumer) = pair(1, 100);
            try_push(&mut producer, 100).unwrap();
            producer.shared.counters().written.0.store(written, Ordering::Release);
            assert_eq!(consumer.peek(None), Err(Closed), "{written}");
        }
    }
}
