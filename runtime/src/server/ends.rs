//! Where the server's records come from and go to: the rings of each worker in turn.

use std::sync::mpsc::{Receiver, Sender};

use evenbeat_core::params::{Connection, Flow};
use evenbeat_core::record::{HEAD_BYTES, Header};
use evenbeat_core::restart::Generation;
use evenbeat_core::wire::{Sink, Source};
use evenbeat_ipc::{Closed, Closer, Consumer, Producer};

use super::process::DeathNotice;
use crate::agreement::Share;
use crate::link::{PathSink, PathSource, rings};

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

/// What the flow of reports says of a later worker: first its public key, if it started, and last its death.
pub(super) type Notices = (Option<Share>, DeathNotice);

/// The channels of one path, in its order.
pub(super) struct Channels<End>(pub(super) Vec<End>);

/// Takes one channel's records down from the worker's ring.
pub(super) struct ServerSource {
    flow: Flow,
    current: GenerationRing<Consumer>,
    /// What to send if the worker dies. Only the flow of reports has one, until it is sent.
    death: Option<DeathNotice>,
    /// The same for a new worker's public key.
    share: Option<Share>,
    /// Either, while it is being sent.
    notice: Option<Vec<u8>>,
    new_rings: Receiver<(GenerationRing<Consumer>, Notices)>,
    events: Sender<RingEvent>,
}

/// Puts one channel's records up in the worker's ring.
pub(super) struct ServerSink {
    flow: Flow,
    /// Its place among the server's connections.
    index: usize,
    current: GenerationRing<Producer>,
    new_rings: Receiver<GenerationRing<Producer>>,
    events: Sender<RingEvent>,
}

impl ServerSource {
    pub(super) fn new(
        flow: Flow,
        ring: Consumer,
        death: DeathNotice,
        new_rings: Receiver<(GenerationRing<Consumer>, Notices)>,
        events: Sender<RingEvent>,
    ) -> Self {
        let current = GenerationRing { generation: Generation::default(), ring: Some(ring) };
        let death = (flow.connection == Connection::Commands).then_some(death);
        Self { flow, current, death, share: None, notice: None, new_rings, events }
    }

    fn take_new_ring(&mut self) {
        let Ok((new, (share, death))) = self.new_rings.try_recv() else { return };
        if self.flow.connection == Connection::Commands {
            self.share = share;
            self.death = Some(death);
        }
        if let Some(spent) = std::mem::replace(&mut self.current, new).ring.map(|it| it.closer()) {
            let _ = self.events.send(RingEvent::Spent(spent));
        }
    }

    /// The oldest record with content. The cover that the GPU has sealed goes no further.
    fn front(&mut self) -> Result<Option<Header>, Closed> {
        let ring = self.current.ring.as_mut().ok_or(Closed)?;
        loop {
            match rings::front(ring, &self.flow)? {
                Some(header) if header.is_cover() => ring.pop(),
                header => return Ok(header),
            }
        }
    }
}

impl Source for Channels<ServerSource> {
    fn begin(&mut self, channel: usize) -> Header {
        let source = &mut self.0[channel];
        source.take_new_ring();
        if let Some(Share(share)) = source.share.take() {
            let record = source.notice.insert(vec![0; HEAD_BYTES + share.len()]);
            let generation = source.current.generation;
            return Header { generation, ..Header::for_share(&share, record) };
        }
        let header = source.front().unwrap_or_else(|Closed| {
            let death = source.death.take()?;
            let record = source.notice.insert(vec![0; source.flow.record_bytes()]);
            Some(Header::for_failure(&death.failure(), record))
        });
        Header { generation: source.current.generation, ..header.unwrap_or_default() }
    }

    fn read(&mut self, channel: usize, offset: usize, into: &mut [u8]) {
        let source = &mut self.0[channel];
        match (&source.notice, &mut source.current.ring) {
            (Some(record), _) => into.copy_from_slice(&record[HEAD_BYTES + offset..][..into.len()]),
            (None, ring) => ring.iter_mut().for_each(|ring| rings::read(ring, offset, into)),
        }
    }

    fn end(&mut self, channel: usize) {
        let source = &mut self.0[channel];
        if source.notice.take().is_none() {
            source.current.ring.iter_mut().for_each(Consumer::pop);
        }
    }
}

impl PathSource for Channels<ServerSource> {}

impl ServerSink {
    pub(super) fn new(
        flow: Flow,
        index: usize,
        ring: Producer,
        new_rings: Receiver<GenerationRing<Producer>>,
        events: Sender<RingEvent>,
    ) -> Self {
        let current = GenerationRing { generation: Generation::default(), ring: Some(ring) };
        Self { flow, index, current, new_rings, events }
    }

    /// Leaves the ring of an earlier generation. That closes it, which ends its worker.
    fn enter(&mut self, generation: Generation) {
        if self.current.ring.is_none()
            && let Some(new) = self.new_rings.try_iter().last()
        {
            self.current = new;
        }
        let spent = self.current.ring.take_if(|_| generation > self.current.generation);
        if let Some(spent) = spent.map(|ring| ring.closer()) {
            let _ = self.events.send(RingEvent::Spent(spent));
        }
    }
}

impl Sink for Channels<ServerSink> {
    /// What is for a worker that has died is dropped.
    fn begin(&mut self, channel: usize, header: &Header) -> bool {
        let sink = &mut self.0[channel];
        sink.enter(header.generation);
        let ring = sink.current.ring.as_mut().filter(|_| !header.is_cover());
        ring.is_none_or(|ring| rings::begin(ring, &sink.flow, header).unwrap_or(true))
    }

    fn write(&mut self, channel: usize, offset: usize, bytes: &[u8]) {
        let sink = &mut self.0[channel];
        if let Some(ring) = &mut sink.current.ring {
            rings::write(ring, &sink.flow, offset, bytes);
        }
    }

    fn end(&mut self, channel: usize, header: &Header) {
        let sink = &mut self.0[channel];
        if header.is_cover() {
            let _ = sink.events.send(RingEvent::Named(sink.index, header.generation));
        } else if let Some(ring) = &mut sink.current.ring {
            rings::end(ring, &sink.flow, header);
        }
    }
}

impl PathSink for Channels<ServerSink> {}
