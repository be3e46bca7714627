//! Copies records between their rings and the pinned memory from which they cross the bus.
//!
//! The worker copies small records itself. A large one would make it late for its next task, so
//! those flows have a *copy thread*, with a few host buffers of its own. The worker then only swaps
//! one buffer for another. It never waits for the thread: only a record with content would make it
//! wait, and the bus would show that. Cover takes the same path as data, but gives way to any
//! backlog.

use std::collections::VecDeque;

use super::rings::{CopyJob, Rings};
use crate::device::{Device, HostBuffer};
use crate::failure::{Failure, Violation};
use crate::params::Flow;
use crate::record::{HEAD_BYTES, Header};

/// The host buffers of each copy thread, and so the most jobs that it can have.
pub const COPY_BUFFERS: usize = 3;

pub(super) type CopyBuffers = [HostBuffer; COPY_BUFFERS];

/// Takes the records of one flow up.
pub(super) struct RingReader {
    flow: Flow,
    /// With a copy thread, the records that it has copied, oldest first.
    copied: Option<VecDeque<CopyJob>>,
}

/// Passes on the records of one flow down.
pub(super) struct RingWriter {
    flow: Flow,
    /// With a copy thread, the buffers that it is not working on.
    idle: Option<VecDeque<CopyJob>>,
}

impl RingReader {
    /// Starts the flow's copy thread on its buffers, if it has any.
    pub(super) fn new(
        flow: Flow,
        buffers: Option<CopyBuffers>,
        device: &mut dyn Device,
        rings: &mut dyn Rings,
    ) -> Self {
        for &buffer in buffers.iter().flatten() {
            rings.start_copy(&flow, new_job(device, buffer));
        }
        Self { flow, copied: buffers.map(|_| VecDeque::with_capacity(COPY_BUFFERS)) }
    }

    /// The head of the oldest record. Cover is dropped if another record is behind it, so that a
    /// backlog clears here as it does in the ring.
    pub(super) fn peek(&mut self, rings: &mut dyn Rings) -> Option<[u8; HEAD_BYTES]> {
        let Some(copied) = &mut self.copied else { return read_head(&self.flow, rings) };
        collect_jobs(copied, &self.flow, rings);
        let is_cover = |job: &CopyJob| {
            Header::read(&job.head, self.flow.capacity).is_ok_and(|header| header.is_cover())
        };
        let has_backlog = copied.len() > 1;
        if let Some(cover) = copied.pop_front_if(|job| has_backlog && is_cover(job)) {
            rings.start_copy(&self.flow, cover);
        }
        copied.front().map(|job| job.head)
    }

    /// Takes an empty host buffer, and returns one that holds `len` bytes of the oldest record's
    /// body, and then the rest of `filler`. With a copy thread, the rest is whatever that left.
    pub(super) fn take_body(
        &mut self,
        device: &mut dyn Device,
        rings: &mut dyn Rings,
        empty: HostBuffer,
        len: usize,
        filler: &[u8],
    ) -> Result<HostBuffer, Failure> {
        let Some(copied) = &mut self.copied else {
            let (body, tail) = device.host_buffer(empty)[..filler.len()].split_at_mut(len);
            read_body(&self.flow, rings, body)?;
            tail.copy_from_slice(&filler[len..]);
            return Ok(empty);
        };
        let oldest = copied.front_mut().ok_or_else(cut_short)?;
        let full = std::mem::replace(&mut oldest.body, device.lend(empty));
        Ok(device.take_back(full))
    }

    /// Copies as much as [`take_body`](Self::take_body) does, when no record has come. With a copy
    /// thread that is nothing, and whatever the buffer holds serves as filler.
    pub(super) fn fill(&self, device: &mut dyn Device, buffer: HostBuffer, filler: &[u8]) {
        if self.copied.is_none() {
            device.host_buffer(buffer)[..filler.len()].copy_from_slice(filler);
        }
    }

    /// Drops the oldest record.
    pub(super) fn pop(&mut self, rings: &mut dyn Rings) {
        let Some(copied) = &mut self.copied else { return rings.pop(self.flow.connection) };
        if let Some(job) = copied.pop_front() {
            rings.start_copy(&self.flow, job);
        }
    }
}

impl RingWriter {
    pub(super) fn new(flow: Flow, buffers: Option<CopyBuffers>, device: &mut dyn Device) -> Self {
        let idle = buffers.map(|buffers| buffers.map(|buffer| new_job(device, buffer)).into());
        Self { flow, idle }
    }

    /// Whether [`send`](Self::send) has a buffer to give in exchange. If not, the record stays
    /// where it is until a later tick.
    pub(super) fn can_send(&mut self, rings: &mut dyn Rings) -> bool {
        let Some(idle) = &mut self.idle else { return true };
        collect_jobs(idle, &self.flow, rings);
        !idle.is_empty()
    }

    /// Passes on a record whose body is the first `len` bytes of a host buffer, and returns an
    /// empty buffer to use in its place. Cover is dropped if an earlier record is still on its way.
    pub(super) fn send(
        &mut self,
        device: &mut dyn Device,
        rings: &mut dyn Rings,
        header: &Header,
        full: HostBuffer,
        len: usize,
    ) -> Result<HostBuffer, Failure> {
        if header.is_cover() && self.backlog(rings) > 0 {
            return Ok(full);
        }
        let no_room = || Failure::from(Violation::CreditForUndelivered);
        let mut head = [0; HEAD_BYTES];
        header.write(&mut head);
        let Some(idle) = &mut self.idle else {
            let pushed = rings.push(self.flow.connection, &head, &device.host_buffer(full)[..len]);
            return pushed.then_some(full).ok_or_else(no_room);
        };
        let empty = idle.pop_front().ok_or_else(no_room)?;
        rings.start_copy(&self.flow, CopyJob { head, body: device.lend(full) });
        Ok(device.take_back(empty.body))
    }

    /// The records that have been passed on, and are still with the copy thread or in the ring.
    pub(super) fn backlog(&mut self, rings: &mut dyn Rings) -> usize {
        let copying = self.idle.as_mut().map_or(0, |idle| {
            collect_jobs(idle, &self.flow, rings);
            COPY_BUFFERS - idle.len()
        });
        copying + rings.backlog(self.flow.connection)
    }
}

/// The head of the oldest record in a flow's ring. A record that is shorter than a head gives
/// bytes that no header can have, and so fails as malformed.
pub(super) fn read_head(flow: &Flow, rings: &mut dyn Rings) -> Option<[u8; HEAD_BYTES]> {
    let mut head = [0; HEAD_BYTES];
    let len = rings.read(flow.connection, 0, &mut head)?;
    Some(if len == HEAD_BYTES { head } else { [0xff; HEAD_BYTES] })
}

/// Fills a buffer from the body of the oldest record in a flow's ring.
pub(super) fn read_body(
    flow: &Flow,
    rings: &mut dyn Rings,
    into: &mut [u8],
) -> Result<(), Failure> {
    let len = rings.read(flow.connection, HEAD_BYTES, into);
    if len == Some(into.len()) { Ok(()) } else { Err(cut_short()) }
}

fn new_job(device: &mut dyn Device, buffer: HostBuffer) -> CopyJob {
    CopyJob { head: [0; HEAD_BYTES], body: device.lend(buffer) }
}

fn collect_jobs(jobs: &mut VecDeque<CopyJob>, flow: &Flow, rings: &mut dyn Rings) {
    jobs.extend(std::iter::from_fn(|| rings.finished_copy(flow)));
}

fn cut_short() -> Failure {
    Failure::from(Violation::ShortRecord)
}
