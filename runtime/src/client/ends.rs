//! Where the client's paths take their records from, and put those that come.
//!
//! A sender takes commands straight from the client. All else passes through rings, to and from a
//! [sealer](super::sealer) and a [dispatcher](super::dispatcher) for each path. Those do the work that
//! depends on the program, on the program's cores.

use std::time::{Duration, Instant};

use evenbeat_core::client::RecordContent;
use evenbeat_core::device::GpuId;
use evenbeat_core::params::{Connection, Flow};
use evenbeat_core::record::{HEAD_BYTES, Header};
use evenbeat_core::wire::{Sink, Source};
use evenbeat_ipc::{Consumer, Producer};

use super::shared::Shared;
use super::sync::SyncSender;
use crate::link::{PathSink, PathSource, rings};

/// A sender spins for the lock when its deadline is this near, since it could wake too late.
const NEAR: Duration = Duration::from_micros(60);

pub(super) struct ClientSource<'a> {
    shared: &'a Shared,
    channels: Vec<Outgoing>,
    deadline: Instant,
}

/// One channel up.
pub(super) enum Outgoing {
    Commands { gpu: GpuId, content: RecordContent, record: Vec<u8> },
    Data { flow: Flow, ring: Consumer },
}

/// Taking the client's lock here would let a busy program keep the socket from draining.
pub(super) struct ClientSink {
    pub(super) channels: Vec<(Flow, Producer)>,
    /// Wakes the dispatcher. Every packet does, so that the receiver's work shows nothing.
    pub(super) dispatcher: SyncSender<()>,
}

impl Outgoing {
    pub(super) fn commands(gpu: GpuId, flow: &Flow) -> Self {
        Self::Commands {
            gpu,
            content: RecordContent::default(),
            record: vec![1; flow.record_bytes()],
        }
    }
}

impl<'a> ClientSource<'a> {
    pub(super) fn new(shared: &'a Shared, channels: Vec<Outgoing>) -> Self {
        Self { shared, channels, deadline: Instant::now() }
    }
}

impl Source for ClientSource<'_> {
    fn begin(&mut self, channel: usize) -> Header {
        match &mut self.channels[channel] {
            Outgoing::Commands { gpu, content, record } => {
                // A flood of requests can hold the lock. The commands then wait, and the packet is not late.
                let lock = &self.shared.client;
                let near = self.deadline.checked_sub(NEAR).filter(|&near| near > Instant::now());
                let mut client =
                    near.map_or_else(|| lock.try_lock(), |near| lock.try_lock_until(near));
                while client.is_none() && Instant::now() < self.deadline {
                    std::hint::spin_loop();
                    client = lock.try_lock();
                }
                if let Some(mut client) = client {
                    client.take_content(*gpu, Connection::Commands, content);
                }
                content.write(record)
            }
            Outgoing::Data { flow, ring } => {
                let header = rings::front(ring, flow).ok().flatten();
                if header.is_some_and(|header| header.is_cover()) {
                    ring.pop();
                }
                header.unwrap_or_default()
            }
        }
    }

    fn read(&mut self, channel: usize, offset: usize, into: &mut [u8]) {
        match &mut self.channels[channel] {
            Outgoing::Commands { record, .. } => {
                into.copy_from_slice(&record[HEAD_BYTES + offset..][..into.len()]);
            }
            Outgoing::Data { ring, .. } => rings::read(ring, offset, into),
        }
    }

    fn end(&mut self, channel: usize) {
        if let Outgoing::Data { ring, .. } = &mut self.channels[channel] {
            ring.pop();
        }
    }
}

impl PathSource for ClientSource<'_> {
    fn start_tick(&mut self, deadline: Instant) {
        self.deadline = deadline;
    }
}

impl Sink for ClientSink {
    fn begin(&mut self, channel: usize, header: &Header) -> bool {
        let (flow, ring) = &mut self.channels[channel];
        rings::begin(ring, flow, header).unwrap_or(true)
    }

    fn write(&mut self, channel: usize, offset: usize, bytes: &[u8]) {
        let (flow, ring) = &mut self.channels[channel];
        rings::write(ring, flow, offset, bytes);
    }

    fn end(&mut self, channel: usize, header: &Header) {
        let (flow, ring) = &mut self.channels[channel];
        rings::end(ring, flow, header);
    }
}

impl PathSink for ClientSink {
    fn on_packet(&mut self) {
        let _ = self.dispatcher.try_send(());
    }
}
