//! Where the client's records come from and go to. Bulk bytes are copied outside its lock.

use std::time::Instant;

use bytes::Bytes;
use evenbeat_core::client::Load;
use evenbeat_core::failure::Failure;
use evenbeat_core::flow::Arrival;
use evenbeat_core::record::Header;
use evenbeat_core::terms::{Connection, Flow};

use super::Shared;
use crate::link::{Sink, Source};

pub(super) struct ClientSource<'a> {
    shared: &'a Shared,
    connection: Connection,
    record: Vec<u8>,
}

impl<'a> ClientSource<'a> {
    pub(super) fn new(shared: &'a Shared, flow: Flow) -> Self {
        Self { shared, connection: flow.connection, record: vec![0; flow.record_bytes()] }
    }
}

impl Source for ClientSource<'_> {
    fn wait(&mut self, deadline: Instant) {
        let Some(content) = &self.shared.content else { return };
        let mut client = self.shared.client.lock();
        content.wait_while_until(
            &mut client,
            |client| !client.has_content(self.connection),
            deadline,
        );
    }

    fn next(&mut self, deadline: Instant) -> (Header, &mut [u8]) {
        // A flood of requests can hold the lock. It then costs a record's content, not its time.
        let load =
            self.shared.client.try_lock_until(deadline).map_or_else(Load::default, |mut client| {
                let load = client.load(self.connection);
                if !load.is_empty() {
                    self.shared.wake(&client);
                }
                load
            });
        (load.write(&mut self.record), &mut self.record)
    }
}

pub(super) struct ClientSink<'a> {
    shared: &'a Shared,
    connection: Connection,
    record: Vec<u8>,
}

impl<'a> ClientSink<'a> {
    pub(super) fn new(shared: &'a Shared, flow: Flow) -> Self {
        Self { shared, connection: flow.connection, record: vec![0; flow.record_bytes()] }
    }
}

impl Sink for ClientSink<'_> {
    fn room(&mut self) -> &mut [u8] {
        &mut self.record
    }

    fn accept(
        &mut self,
        Arrival { header, failure, .. }: Arrival,
        _: usize,
    ) -> Result<(), Failure> {
        let content = Bytes::copy_from_slice(header.content(&self.record));
        self.shared.update(|client| match failure {
            Some(failure) => client.fail(failure),
            None => client.receive(self.connection, &header, content),
        });
        Ok(())
    }
}
