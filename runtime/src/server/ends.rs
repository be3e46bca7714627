//! Where the server's records come from and go to: the worker's rings, for as long as it lives.

use std::time::Instant;

use evenbeat_core::failure::Failure;
use evenbeat_core::flow::Arrival;
use evenbeat_core::record::Header;
use evenbeat_core::terms::{Connection, Flow};
use evenbeat_core::worker::joins_port;
use evenbeat_ipc::{Closed, Consumer, Producer, stow};

use super::child::Child;
use crate::link::{Sink, Source};

pub(super) struct ServerSource<'a> {
    flow: Flow,
    ring: Consumer,
    /// Until its death has been reported.
    child: Option<&'a Child>,
    /// For the records that this process makes itself.
    own: Vec<u8>,
}

impl<'a> ServerSource<'a> {
    pub(super) fn new(flow: Flow, ring: Consumer, child: &'a Child) -> Self {
        let child = (flow.connection == Connection::COMMANDS).then_some(child);
        Self { flow, ring, child, own: vec![0; flow.record_bytes()] }
    }
}

impl Source for ServerSource<'_> {
    fn wait(&mut self, deadline: Instant) {
        if self.ring.peek(Some(deadline)).is_err() && self.child.is_none() {
            std::thread::sleep(deadline.saturating_duration_since(Instant::now()));
        }
    }

    fn next(&mut self, _: Instant) -> (Header, &mut [u8]) {
        let closer = self.ring.closer();
        match self.ring.peek(Some(Instant::now())) {
            Ok(Some(record)) => match Header::read(record, self.flow.capacity) {
                Ok(header) if record.len() == self.own.len() => return (header, record),
                _ => closer.close(),
            },
            Ok(None) => {}
            Err(Closed) => {
                if let Some(child) = self.child.take() {
                    return (Header::for_failure(&child.death(), &mut self.own), &mut self.own);
                }
            }
        }
        (Header::default(), &mut self.own)
    }

    fn sent(&mut self) {
        self.ring.pop();
    }
}

pub(super) struct ServerSink {
    flow: Flow,
    ring: Producer,
    /// Takes the records that the ring cannot. They are still verified.
    own: Vec<u8>,
    room: Room,
}

enum Room {
    Ring,
    RingFull,
    WorkerDead,
}

impl ServerSink {
    pub(super) fn new(flow: Flow, ring: Producer) -> Self {
        Self { flow, ring, own: vec![0; flow.record_bytes()], room: Room::Ring }
    }

    /// Cover for commands does not join the ring, so the next record would find that room in the
    /// cache, and be read and acknowledged sooner. They all arrive in one buffer, and are copied on.
    fn copies(&self) -> bool {
        self.flow.mode.is_padded() && self.flow.connection == Connection::COMMANDS
    }

    fn reserve(&mut self) -> (Option<&mut [u8]>, &mut [u8]) {
        let reserved = self.ring.reserve(self.own.len(), Some(Instant::now()));
        self.room = match reserved {
            Ok(Some(_)) => Room::Ring,
            Ok(None) => Room::RingFull,
            Err(Closed) => Room::WorkerDead,
        };
        (reserved.ok().flatten(), &mut self.own)
    }
}

impl Sink for ServerSink {
    fn room(&mut self) -> &mut [u8] {
        if self.copies() {
            return &mut self.own;
        }
        let (reserved, own) = self.reserve();
        reserved.unwrap_or(own)
    }

    fn accept(&mut self, Arrival { header, .. }: Arrival, len: usize) -> Result<(), Failure> {
        if self.copies()
            && let (Some(reserved), own) = self.reserve()
        {
            stow(reserved, own);
        }
        match self.room {
            Room::Ring if joins_port(&self.flow, &header, self.ring.backlog() > 0) => {
                self.ring.commit(len);
                Ok(())
            }
            Room::RingFull => Err(Failure::Protocol("records beyond their credit".into())),
            Room::Ring | Room::WorkerDead => Ok(()),
        }
    }
}
