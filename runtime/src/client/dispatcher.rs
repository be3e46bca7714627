//! The thread that opens the records which have come on a path, and gives them to the client.

use std::time::{Duration, Instant};

use evenbeat_core::bulk::Bulk;
use evenbeat_core::device::GpuId;
use evenbeat_core::failure::Failure;
use evenbeat_core::params::Flow;
use evenbeat_core::record::{BodyCipher, Header};
use evenbeat_ipc::Consumer;

use super::receive_pool::ReceivePool;
use super::shared::Shared;
use super::sync::{Receiver, RecvTimeoutError};
use crate::cipher::HostCipher;
use crate::link::rings;

/// The most records of one channel that the client is given before its lock is let go.
const BATCH: usize = 16;
/// It also readies more commands and code, so it runs this often even if packets down are rarer.
const LONGEST_SLEEP: Duration = Duration::from_millis(1);

/// One channel down.
pub(super) struct Incoming {
    pub(super) gpu: GpuId,
    pub(super) flow: Flow,
    pub(super) ring: Consumer,
    pub(super) cipher: BodyCipher<HostCipher>,
    pub(super) pool: ReceivePool,
}

/// Runs until the receiver has dropped its end of `packets`, which it signals after each packet.
pub(super) fn run(shared: &Shared, mut channels: Vec<Incoming>, packets: &Receiver<()>) {
    let mut batch = Vec::with_capacity(BATCH * channels.len());
    loop {
        let woken = packets.recv_timeout(LONGEST_SLEEP);
        let mut has_more = true;
        while std::mem::take(&mut has_more) {
            for channel in &mut channels {
                let to = (channel.gpu, channel.flow.connection);
                let records = std::iter::from_fn(|| channel.open_next()).take(BATCH);
                batch.extend(records.map(|record| (to, record)));
                has_more |= channel.ring.is_ready() && !channel.ring.is_closed();
            }
            shared.update(|client| {
                for ((gpu, connection), record) in batch.drain(..) {
                    match record {
                        Ok((header, content)) => match header.failure_in(&content) {
                            None => client.receive(gpu, connection, &header, content),
                            Some(failure) => {
                                client
                                    .worker_failed(header.generation, shared.at_gpu(gpu, failure));
                            }
                        },
                        Err(failure) => client.fail(shared.at_gpu(gpu, failure)),
                    }
                }
                client.advance();
                // The client's timeouts stand still while the link is cut.
                if woken.is_ok() {
                    client.poll(shared.began.elapsed());
                }
            });
        }
        if woken == Err(RecvTimeoutError::Disconnected) {
            return;
        }
    }
}

impl Incoming {
    #[expect(unsafe_code, reason = "a record is opened where it lies")]
    fn open_next(&mut self) -> Option<Result<(Header, Bulk), Failure>> {
        let header = rings::front(&mut self.ring, &self.flow).ok()??;
        let record = self.ring.peek_mut(Some(Instant::now())).ok()??;
        // SAFETY: both ends of this ring are in this process, and the receiver leaves a record alone
        // until it is popped.
        let record = unsafe { record.into_slice() };
        let header = self.cipher.take_share(header, record);
        let opened = self.cipher.open(&header, record);
        let opened = opened.map(|()| (header, self.pool.copy(header.content(record))));
        self.ring.pop();
        Some(opened)
    }
}
