//! Where the client's records come from and go to. Bulk bytes are copied outside its lock.

use std::iter;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use evenbeat_core::bulk::Bulk;
use evenbeat_core::client::Load;
use evenbeat_core::device::GpuId;
use evenbeat_core::failure::Failure;
use evenbeat_core::flow::Arrival;
use evenbeat_core::record::{HEAD_BYTES, Header};
use evenbeat_core::terms::{Connection, Flow};

use super::shared::Shared;
use super::shelves::Records;
use super::sync::{AtomicBool, Receiver, SyncSender, sync_channel};
use crate::link::{Sink, Source};

/// Records that may wait for the client, beyond a window of data for each GPU. One more fails the program, and
/// the schedule goes on.
const INTAKE_RECORDS: usize = 16_384;
/// Records taken in under one holding of the lock.
const INTAKE_BATCH: usize = 256;
/// A sender spins for the lock when its deadline is this near, since it could wake too late.
const NEAR: Duration = Duration::from_micros(60);

pub(super) struct ClientSource<'a> {
    shared: &'a Shared,
    gpu: GpuId,
    connection: Connection,
    load: Load,
    record: Vec<u8>,
}

impl<'a> ClientSource<'a> {
    pub(super) fn new(shared: &'a Shared, gpu: GpuId, flow: Flow) -> Self {
        let (load, record) = (Load::default(), vec![0; flow.record_bytes()]);
        Self { shared, gpu, connection: flow.connection, load, record }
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
        // A flood of requests can hold the lock. It then costs a record's content, not its time.
        let lock = &self.shared.client;
        let near = deadline.checked_sub(NEAR).filter(|&near| near > Instant::now());
        let mut client = near.map_or_else(|| lock.try_lock(), |near| lock.try_lock_until(near));
        while client.is_none() && Instant::now() < deadline {
            std::hint::spin_loop();
            client = lock.try_lock();
        }
        if let Some(mut client) = client {
            client.load(self.gpu, self.connection, &mut self.load);
            if !self.load.is_empty() {
                self.shared.wake(&client);
            }
        }
        (self.load.write(&mut self.record), &mut self.record)
    }
}

/// Hands records to [`take_in`]. Taking the client's lock here would let a busy program keep the
/// socket from draining.
pub(super) struct ClientSink<'a> {
    intake: &'a Intake,
    gpu: GpuId,
    connection: Connection,
    records: Records,
}

/// Verified records that the client has yet to see.
#[derive(Clone)]
pub(super) struct Intake {
    records: SyncSender<Received>,
    overflowed: Arc<AtomicBool>,
}

type Received = (GpuId, Connection, Arrival, Bulk);

impl Intake {
    /// Also returns the work of the thread that empties it, which ends once every clone is dropped.
    pub(super) fn new<'a>(shared: &'a Shared) -> (Self, impl FnOnce() + Send + use<'a>) {
        let gpus = shared.servers.len() * usize::from(shared.terms.gpus);
        let (records, received) =
            sync_channel(INTAKE_RECORDS + gpus * shared.terms.schedule.down.window as usize);
        let intake = Self { records, overflowed: Arc::default() };
        let overflowed = Arc::clone(&intake.overflowed);
        (intake, move || take_in(shared, &received, &overflowed))
    }
}

impl<'a> ClientSink<'a> {
    pub(super) fn new(
        shared: &Shared,
        intake: &'a Intake,
        gpu: GpuId,
        connection: Connection,
    ) -> Self {
        Self { intake, gpu, connection, records: shared.shelves.records(gpu, connection) }
    }
}

impl Sink for ClientSink<'_> {
    fn room(&mut self) -> &mut [u8] {
        self.records.room()
    }

    fn accept(&mut self, arrival: Arrival, _: usize) -> Result<(), Failure> {
        let content = self.records.lend(HEAD_BYTES, arrival.header.used as usize);
        if self.intake.records.try_send((self.gpu, self.connection, arrival, content)).is_err() {
            self.intake.overflowed.store(true, Ordering::SeqCst);
        }
        Ok(())
    }
}

fn take_in(shared: &Shared, received: &Receiver<Received>, overflowed: &AtomicBool) {
    for first in received.iter() {
        shared.update(|client| {
            for (gpu, connection, arrival, content) in
                iter::once(first).chain(received.try_iter().take(INTAKE_BATCH))
            {
                match arrival.failure {
                    _ if overflowed.load(Ordering::SeqCst) => {
                        client.fail(Failure::Link(
                            "the client cannot keep up with the schedule".into(),
                        ));
                    }
                    Some(failure) => client.fail(shared.at_gpu(gpu, failure, arrival.header.last)),
                    None => client.receive(gpu, connection, &arrival.header, content),
                }
            }
            client.advance();
        });
    }
}
