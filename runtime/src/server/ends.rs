//! Where the server's records come from and go to: the rings of each worker in turn.

use std::sync::mpsc::{Receiver, Sender};
use std::time::Instant;

use evenbeat_core::failure::{Failure, Violation};
use evenbeat_core::flow::Arrival;
use evenbeat_core::params::{Connection, Flow};
use evenbeat_core::record::{HEAD_BYTES, Header};
use evenbeat_core::restart::Generation;
use evenbeat_core::worker::enters_ring;
use evenbeat_ipc::{Closed, Closer, Consumer, Producer, SharedBytesMut};

use super::process::DeathNotice;
use crate::link::{Sink, Source};

/// What an end tells the thread that supervises the workers.
pub(super) enum RingEvent {
    /// Cover on the connection with this index has named a later generation.
    Named(usize, Generation),
    /// A ring that an end is done with, to be dropped. Unmapping it there would make that end late.
    Spent(Closer),
}

/// A generation's ring. There is none if its worker did not start.
pub(super) struct GenerationRing<Ring> {
    pub(super) generation: Generation,
    pub(super) ring: Option<Ring>,
}

/// Takes records down from the worker's ring, and makes cover whenever that has none.
pub(super) struct ServerSource {
    flow: Flow,
    current: GenerationRing<Consumer>,
    /// What to send if the worker dies. Only the flow of reports has one, until it is sent.
    death: Option<DeathNotice>,
    new_rings: Receiver<(GenerationRing<Consumer>, DeathNotice)>,
    events: Sender<RingEvent>,
    /// For the records that this process makes itself.
    own: Vec<u8>,
}

impl ServerSource {
    pub(super) fn new(
        flow: Flow,
        ring: Consumer,
        death: DeathNotice,
        new_rings: Receiver<(GenerationRing<Consumer>, DeathNotice)>,
        events: Sender<RingEvent>,
    ) -> Self {
        let current = GenerationRing { generation: Generation::default(), ring: Some(ring) };
        let death = (flow.connection == Connection::Commands).then_some(death);
        Self { flow, current, death, new_rings, events, own: vec![0; flow.record_bytes()] }
    }

    fn take_new_ring(&mut self) {
        let Ok((new, death)) = self.new_rings.try_recv() else { return };
        self.death = (self.flow.connection == Connection::Commands).then_some(death);
        if let Some(spent) = std::mem::replace(&mut self.current, new).ring.map(|it| it.closer()) {
            let _ = self.events.send(RingEvent::Spent(spent));
        }
    }
}

impl Source for ServerSource {
    fn wait(&mut self, deadline: Instant) {
        let is_dead = self.current.ring.as_mut().is_none_or(|it| it.peek(Some(deadline)).is_err());
        if is_dead && self.death.is_none() {
            std::thread::sleep(deadline.saturating_duration_since(Instant::now()));
        }
    }

    #[expect(unsafe_code, reason = "a record is sealed and sent where it lies")]
    fn next(&mut self, _: Instant) -> (Header, &mut [u8]) {
        self.take_new_ring();
        let generation = self.current.generation;
        let closer = self.current.ring.as_ref().map(Consumer::closer);
        let mut own = Header::default();
        match self.current.ring.as_mut().map_or(Err(Closed), |it| it.peek_mut(Some(Instant::now())))
        {
            Ok(Some(record)) => {
                let mut head = [0; HEAD_BYTES];
                match Header::read(record.as_shared().read_prefix(&mut head), self.flow.capacity) {
                    Ok(header) if record.len() == self.own.len() => {
                        // SAFETY: the worker has handed the record over until `sent`. The sender
                        // acts on the header that was copied out, and only copies, seals and sends
                        // the rest.
                        return (Header { generation, ..header }, unsafe { record.into_slice() });
                    }
                    _ => closer.iter().for_each(Closer::close),
                }
            }
            Ok(None) => {}
            Err(Closed) => {
                if let Some(death) = self.death.take() {
                    own = Header::for_failure(&death.failure(), &mut self.own);
                }
            }
        }
        (Header { generation, ..own }, &mut self.own)
    }

    fn sent(&mut self) {
        self.current.ring.iter_mut().for_each(Consumer::pop);
    }
}

/// Puts records up in the worker's ring.
pub(super) struct ServerSink {
    flow: Flow,
    /// Its place among the link's connections.
    index: usize,
    current: GenerationRing<Producer>,
    /// The latest that the client's cover has named.
    named: Generation,
    new_rings: Receiver<GenerationRing<Producer>>,
    events: Sender<RingEvent>,
    /// Takes the records that the ring cannot. They are still verified.
    own: Vec<u8>,
    room: Room,
    /// Whether each record is received in `own` and copied on, and not received in the ring.
    ///
    /// Cover for commands never joins the ring. Received there, it would leave that room in the cache,
    /// and the next record would be read and acknowledged sooner than one that follows content.
    copies: bool,
}

/// Where the record in hand could be put.
enum Room {
    Ring,
    RingFull,
    NoWorker,
}

impl ServerSink {
    pub(super) fn new(
        flow: Flow,
        index: usize,
        ring: Producer,
        new_rings: Receiver<GenerationRing<Producer>>,
        events: Sender<RingEvent>,
    ) -> Self {
        let copies = flow.mode.is_padded() && flow.connection == Connection::Commands;
        let named = Generation::default();
        let current = GenerationRing { generation: named, ring: Some(ring) };
        let own = vec![0; flow.record_bytes()];
        Self { flow, index, current, named, new_rings, events, own, room: Room::Ring, copies }
    }

    /// Closes the ring, which ends its worker.
    fn give_up_ring(&mut self) {
        self.room = Room::NoWorker;
        if let Some(spent) = self.current.ring.take().map(|ring| ring.closer()) {
            let _ = self.events.send(RingEvent::Spent(spent));
        }
    }

    fn reserve(&mut self) -> (Option<SharedBytesMut<'_>>, &mut [u8]) {
        let reserve = |ring| Producer::reserve(ring, self.own.len(), Some(Instant::now()));
        let reserved = self.current.ring.as_mut().map_or(Err(Closed), reserve);
        self.room = match reserved {
            Ok(Some(_)) => Room::Ring,
            Ok(None) => Room::RingFull,
            Err(Closed) => Room::NoWorker,
        };
        (reserved.ok().flatten(), &mut self.own)
    }
}

impl Sink for ServerSink {
    #[expect(unsafe_code, reason = "a record is read and opened where it will lie")]
    fn room(&mut self) -> &mut [u8] {
        if self.copies {
            return &mut self.own;
        }
        let (reserved, own) = self.reserve();
        // SAFETY: the worker has no right to this room before it is committed. The receiver reads
        // the socket into it and opens it in place, and acts only on copies of what it holds.
        reserved.map_or(own, |room| unsafe { room.into_slice() })
    }

    fn accept(&mut self, Arrival { header, .. }: Arrival, len: usize) -> Result<(), Failure> {
        let had_no_ring = self.current.ring.is_none();
        if had_no_ring && let Some(new) = self.new_rings.try_iter().last() {
            self.current = new;
        }
        if header.generation > self.current.generation {
            self.give_up_ring();
        }
        if (self.copies || had_no_ring)
            && let (Some(mut reserved), own) = self.reserve()
        {
            reserved.copy_from_nontemporal(&*own);
        }
        if header.is_cover() && header.generation > self.named {
            self.named = header.generation;
            let _ = self.events.send(RingEvent::Named(self.index, self.named));
        }
        match (&self.room, &mut self.current.ring) {
            (Room::Ring, Some(ring)) if enters_ring(&self.flow, &header, ring.backlog() > 0) => {
                ring.commit(len);
                Ok(())
            }
            (Room::RingFull, _) => Err(Violation::RecordsBeyondCredit.into()),
            _ => Ok(()),
        }
    }
}
