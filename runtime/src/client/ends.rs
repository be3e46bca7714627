//! Where the client's records come from and go to. Bulk bytes are copied outside its lock.
//!
//! A [`ClientSource`] fills a sender's records. A [`ClientSink`] passes a receiver's records to the
//! [`Dispatcher`], a thread that gives them to the client. In a padded mode both wake the same
//! threads for cover as for content, so that the time they take shows nothing.

use std::iter;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use evenbeat_core::bulk::{Bulk, Slab};
use evenbeat_core::client::RecordContent;
use evenbeat_core::device::GpuId;
use evenbeat_core::failure::Failure;
use evenbeat_core::flow::Arrival;
use evenbeat_core::params::{Connection, Flow, SessionParams};
use evenbeat_core::record::{HEAD_BYTES, Header};

use super::receive_pool::ReceivePool;
use super::shared::Shared;
use super::sync::{AtomicBool, Receiver, SyncSender, sync_channel};
use crate::link::{Sink, Source};

/// Records that may wait for the client, beyond a window of data for each GPU. One more fails the
/// program, and the schedule goes on.
const QUEUED_RECORDS: usize = 16_384;
/// The most records that the dispatcher gives the client before it lets go of the lock.
const DISPATCH_BATCH: usize = 256;
/// A sender spins for the lock when its deadline is this near, since it could wake too late.
const NEAR: Duration = Duration::from_micros(60);

pub(super) struct ClientSource<'a> {
    shared: &'a Shared,
    gpu: GpuId,
    connection: Connection,
    load: RecordContent,
    record: Vec<u8>,
    /// If set, it is woken after each record.
    dispatcher: Option<&'a Dispatcher>,
}

impl<'a> ClientSource<'a> {
    pub(super) fn new(shared: &'a Shared, gpu: GpuId, flow: Flow) -> Self {
        let load = RecordContent::default();
        let record = vec![0; flow.record_bytes()];
        Self { shared, gpu, connection: flow.connection, load, record, dispatcher: None }
    }

    /// Sending a record of data makes room for more, and the dispatcher asks the program for more
    /// when it next wakes. Records down normally wake it often enough. Where they are rarer than
    /// records up, this has every record up wake it too.
    pub(super) fn prompting(self, dispatcher: &'a Dispatcher) -> Self {
        let SessionParams { mode, schedule, .. } = &self.shared.params;
        let is_needed = mode.is_padded()
            && self.connection != Connection::Commands
            && schedule.up.interval < schedule.down.interval.min(schedule.commands.interval);
        Self { dispatcher: is_needed.then_some(dispatcher), ..self }
    }
}

impl Source for ClientSource<'_> {
    fn wait(&mut self, deadline: Instant) {
        let Some(content) = &self.shared.content else { return };
        let mut client = self.shared.client.lock();
        content.wait_while_until(
            &mut client,
            |client| !client.has_content(self.gpu, self.connection),
            deadline,
        );
    }

    fn next(&mut self, deadline: Instant) -> (Header, &mut [u8]) {
        // A flood of requests can hold the lock. The record then goes as cover, and is not late.
        let lock = &self.shared.client;
        let near = deadline.checked_sub(NEAR).filter(|&near| near > Instant::now());
        let mut client = near.map_or_else(|| lock.try_lock(), |near| lock.try_lock_until(near));
        while client.is_none() && Instant::now() < deadline {
            std::hint::spin_loop();
            client = lock.try_lock();
        }
        if let Some(mut client) = client {
            client.take_content(self.gpu, self.connection, &mut self.load);
            if self.shared.content.is_some() {
                self.shared.wake(&client);
            }
        }
        (self.load.write(&mut self.record), &mut self.record)
    }

    fn sent(&mut self) {
        if let Some(dispatcher) = self.dispatcher {
            dispatcher.pass(None);
        }
    }
}

/// Hands records to [`dispatch`]. Taking the client's lock here would let a busy program keep the
/// socket from draining.
pub(super) struct ClientSink<'a> {
    dispatcher: &'a Dispatcher,
    gpu: GpuId,
    connection: Connection,
    records: ReceivePool,
}

/// The queue of the thread that hands verified records to the client.
#[derive(Clone)]
pub(super) struct Dispatcher {
    /// `None` only wakes the thread.
    records: SyncSender<Option<Received>>,
    overflowed: Arc<AtomicBool>,
}

type Received = (GpuId, Connection, Arrival, Bulk);

impl Dispatcher {
    /// Also returns the work of the thread that empties it, which ends once every clone is dropped.
    pub(super) fn new<'a>(shared: &'a Shared) -> (Self, impl FnOnce() + Send + use<'a>) {
        let gpus = shared.servers.len() * usize::from(shared.params.gpus);
        let (records, received) =
            sync_channel(QUEUED_RECORDS + gpus * shared.params.schedule.down.window as usize);
        let dispatcher = Self { records, overflowed: Arc::default() };
        let overflowed = Arc::clone(&dispatcher.overflowed);
        (dispatcher, move || dispatch(shared, &received, &overflowed))
    }

    fn pass(&self, record: Option<Received>) {
        if self.records.try_send(record).is_err() {
            self.overflowed.store(true, Ordering::SeqCst);
        }
    }
}

impl<'a> ClientSink<'a> {
    pub(super) fn new(
        shared: &Shared,
        dispatcher: &'a Dispatcher,
        gpu: GpuId,
        connection: Connection,
    ) -> Self {
        Self { dispatcher, gpu, connection, records: shared.buffers.receive_pool(gpu, connection) }
    }
}

impl Sink for ClientSink<'_> {
    fn room(&mut self) -> &mut [u8] {
        self.records.room()
    }

    fn accept(&mut self, arrival: Arrival, _: usize) -> Result<(), Failure> {
        let content = self.records.lend(HEAD_BYTES, arrival.header.used as usize);
        self.dispatcher.pass(Some((self.gpu, self.connection, arrival, content)));
        Ok(())
    }
}

fn dispatch(shared: &Shared, received: &Receiver<Option<Received>>, overflowed: &AtomicBool) {
    let mut slab = Slab::default();
    let began = Instant::now();
    for first in received.iter() {
        shared.update(|client| {
            for (gpu, connection, arrival, content) in
                iter::once(first).chain(received.try_iter().take(DISPATCH_BATCH)).flatten()
            {
                // A few bytes must not hold a whole buffer until a process has read them.
                let is_few = connection != Connection::Commands && content.len() <= Slab::SMALL;
                let content = if is_few { slab.copy(&content).into() } else { content };
                match arrival.failure {
                    _ if overflowed.load(Ordering::SeqCst) => {
                        client.fail(Failure::Link(
                            "the client cannot keep up with the schedule".into(),
                        ));
                    }
                    Some(failure) if arrival.header.last => {
                        client.fail(shared.at_gpu(gpu, failure, true));
                    }
                    Some(failure) => {
                        let failure = shared.at_gpu(gpu, failure, false);
                        client.worker_failed(arrival.header.generation, failure);
                    }
                    None => client.receive(gpu, connection, &arrival.header, content),
                }
            }
            client.advance();
            client.poll(began.elapsed());
        });
    }
}
