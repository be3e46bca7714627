//! Copies large records between a ring and pinned memory, on a thread for each flow.
//!
//! The worker's thread then only trades one host buffer for another, and keeps to its timetable
//! however large the records are. Cover takes the same way as data.

use std::collections::VecDeque;
use std::ptr::NonNull;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread::{Builder, Scope};

use evenbeat_core::device::{Device, HostBuffer};
use evenbeat_core::params::Flow;
use evenbeat_core::record::{HEAD_BYTES, Header};
use evenbeat_ipc::{Closer, Consumer, Producer, SharedBytesMut};

/// The host buffers that a ferry has, beside those of the worker's bays.
pub(super) const BUFFERS: usize = 3;
/// A smaller record is copied sooner than a thread wakes.
const LEAST_BYTES: usize = 128 << 10;

pub(super) fn is_worthwhile(flow: &Flow) -> bool {
    flow.mode.is_padded() && flow.capacity >= LEAST_BYTES
}

/// A host buffer that the worker has given up, and the head of the record whose body it holds.
struct Cargo {
    buffer: HostBuffer,
    memory: NonNull<[u8]>,
    head: [u8; HEAD_BYTES],
}

// SAFETY: only the holder of a cargo touches its memory.
unsafe impl Send for Cargo {}

impl Cargo {
    fn of(device: &mut dyn Device, buffer: HostBuffer) -> Self {
        Self { buffer, memory: device.host_buffer(buffer).into(), head: [0; HEAD_BYTES] }
    }

    fn body(&mut self) -> &mut [u8] {
        // SAFETY: no DMA uses a buffer that the worker has given up, and the device outlives the
        // scope of the ferries.
        unsafe { self.memory.as_mut() }
    }
}

/// Dropping it ends its thread.
pub(super) struct Ferry {
    ring: Closer,
    to_thread: SyncSender<Cargo>,
    from_thread: Receiver<Cargo>,
    /// Those that are back: up, full ones in order; down, empty ones.
    landed: VecDeque<Cargo>,
    capacity: usize,
}

impl Ferry {
    /// For a flow up.
    pub(super) fn from_ring<'a>(
        scope: &'a Scope<'a, '_>,
        flow: &Flow,
        mut ring: Consumer,
        buffers: impl Iterator<Item = HostBuffer>,
        device: &mut dyn Device,
    ) -> std::io::Result<Self> {
        let ferry = Self::start(scope, flow, ring.closer(), move |cargo| {
            let mut body = ring.peek(None).ok()??;
            cargo.head = body.split_off_front(HEAD_BYTES)?.read_array()?;
            SharedBytesMut::from(cargo.body().get_mut(..body.len())?).copy_from_nontemporal(body);
            ring.pop();
            Some(())
        })?;
        buffers.for_each(|buffer| ferry.send(Cargo::of(device, buffer)));
        Ok(ferry)
    }

    /// For a flow down.
    pub(super) fn to_ring<'a>(
        scope: &'a Scope<'a, '_>,
        flow: &Flow,
        mut ring: Producer,
        buffers: impl Iterator<Item = HostBuffer>,
        device: &mut dyn Device,
    ) -> std::io::Result<Self> {
        let len = flow.record_bytes();
        let mut ferry = Self::start(scope, flow, ring.closer(), move |cargo| {
            // If the ring is closed, the flow has sent its last record and this one is not wanted.
            if let Ok(Some(mut room)) = ring.reserve(len, None) {
                room.split_off_front(HEAD_BYTES)?.copy_from(&cargo.head[..]);
                room.copy_from_nontemporal(&cargo.body()[..len - HEAD_BYTES]);
                ring.commit(len);
            }
            Some(())
        })?;
        ferry.landed.extend(buffers.map(|buffer| Cargo::of(device, buffer)));
        Ok(ferry)
    }

    /// The head of the oldest record up. Cover gives way to any record behind it, so that a backlog
    /// clears here as it does in a ring.
    pub(super) fn peek(&mut self) -> Option<&[u8]> {
        self.landed.extend(self.from_thread.try_iter());
        let is_cover =
            |cargo: &Cargo| Header::read(&cargo.head, self.capacity).is_ok_and(|it| it.is_cover());
        if self.landed.len() > 1 && is_cover(&self.landed[0]) {
            self.pop();
        }
        self.landed.front().map(|cargo| &cargo.head[..])
    }

    /// Trades an empty buffer for the one with that record's body.
    pub(super) fn unload(
        &mut self,
        device: &mut dyn Device,
        empty: HostBuffer,
    ) -> Option<HostBuffer> {
        let oldest = self.landed.front_mut()?;
        Some(std::mem::replace(oldest, Cargo::of(device, empty)).buffer)
    }

    pub(super) fn pop(&mut self) {
        if let Some(cargo) = self.landed.pop_front() {
            self.send(cargo);
        }
    }

    pub(super) fn has_backlog(&mut self) -> bool {
        self.landed.extend(self.from_thread.try_iter());
        self.landed.len() < BUFFERS || !self.ring.is_empty()
    }

    pub(super) fn can_load(&mut self) -> bool {
        self.landed.extend(self.from_thread.try_iter());
        !self.landed.is_empty()
    }

    /// Trades a buffer with the body of a record down for an empty one.
    pub(super) fn load(
        &mut self,
        device: &mut dyn Device,
        header: &Header,
        full: HostBuffer,
    ) -> Option<HostBuffer> {
        let empty = self.landed.pop_front()?;
        let mut cargo = Cargo::of(device, full);
        header.write(&mut cargo.head);
        self.send(cargo);
        Some(empty.buffer)
    }

    fn start<'a>(
        scope: &'a Scope<'a, '_>,
        flow: &Flow,
        ring: Closer,
        mut copy: impl FnMut(&mut Cargo) -> Option<()> + Send + 'a,
    ) -> std::io::Result<Self> {
        let (to_thread, given) = sync_channel(BUFFERS);
        let (done, from_thread) = sync_channel(BUFFERS);
        let work = move || {
            given
                .into_iter()
                .try_for_each(|mut cargo| copy(&mut cargo).and_then(|()| done.send(cargo).ok()))
        };
        Builder::new().name("ferry".into()).spawn_scoped(scope, work)?;
        Ok(Self {
            ring,
            to_thread,
            from_thread,
            landed: VecDeque::with_capacity(BUFFERS),
            capacity: flow.capacity,
        })
    }

    /// There is room for every buffer. The thread has gone only if its ring has closed.
    fn send(&self, cargo: Cargo) {
        let _ = self.to_thread.try_send(cargo);
    }
}

impl Drop for Ferry {
    fn drop(&mut self) {
        self.ring.close();
    }
}
