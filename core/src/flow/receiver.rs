//! The end of a flow that verifies.

use std::time::Duration;

use super::{GpuKeys, Keys, bound_to_header, carries_commands, record_len, swap_macs};
use crate::codec;
use crate::device::Direction;
use crate::failure::{Failure, ensure};
use crate::keys::{Cipher, FlowSecrets};
use crate::params::{Connection, Flow};
use crate::record::{HEAD_BYTES, Header};
use crate::restart::Generation;

/// Verifies the records of a flow.
pub struct Receiver<C> {
    flow: Flow,
    keys: Keys<C>,
    gpu: Option<GpuKeys<C>>,
    generation: Generation,
    /// The lowest counter that the GPU's key has not been seen with.
    gpu_counter: u64,
    received: u64,
    receipt: u64,
}

/// A record that has been verified.
#[derive(Clone, Debug)]
pub struct Arrival {
    /// Its header.
    pub header: Header,
    /// When it was due, on the sender's clock, if the mode is padded.
    pub due: Duration,
    /// The failure that it carries.
    pub failure: Option<Failure>,
}

impl<C: Cipher> Receiver<C> {
    /// The server's end of a flow up, or the client's end of a flow down.
    pub fn new(flow: Flow, secrets: &FlowSecrets) -> Self {
        let gpu = GpuKeys::new(&flow, secrets, flow.direction == Direction::Down);
        Self {
            flow,
            keys: Keys::new(&flow, secrets),
            gpu,
            generation: Generation::default(),
            gpu_counter: 0,
            received: 0,
            receipt: 0,
        }
    }

    /// Its flow.
    pub fn flow(&self) -> &Flow {
        &self.flow
    }

    /// The records with content that it has verified, on all of the flow's connections. This
    /// depends on the program, so its size on the wire must not.
    pub fn received(&self) -> u64 {
        self.received
    }

    /// The reports that the client has given a receipt for, if this is the flow of commands.
    pub fn receipt(&self) -> u64 {
        self.receipt
    }

    /// Whether any record has come on this connection.
    pub fn has_heard(&self) -> bool {
        self.keys.index > 0
    }

    /// The size of the next record, given its first [`HEAD_BYTES`].
    pub fn record_len(&mut self, head: &[u8; HEAD_BYTES]) -> Result<usize, Failure> {
        if self.flow.mode.is_padded() {
            return Ok(self.flow.record_bytes());
        }
        let mut head = *head;
        if !self.keys.header.open(self.keys.index, &[], &mut head) {
            return Err(self.forged());
        }
        Ok(record_len(&self.flow, &Header::read(&head, self.flow.capacity)?))
    }

    /// Opens the next record in place. The server leaves sealed a body that is for the GPU.
    pub fn open(&mut self, record: &mut [u8]) -> Result<Arrival, Failure> {
        let header = self.open_header(record)?;
        self.enter(header.generation)?;
        let flow = &self.flow;
        let counter = header.gpu_counter;
        ensure(record.len() == record_len(flow, &header), "a record of the wrong size")?;
        let right_key = match counter {
            Some(counter) => flow.reaches_gpu() && counter >= self.gpu_counter,
            None => !flow.reaches_gpu() || flow.direction == Direction::Down,
        };
        ensure(right_key, "a body under the wrong key or counter")?;
        let body = &mut record[HEAD_BYTES..];
        let intact = match (counter, &mut self.gpu) {
            (None, _) => self.keys.host.open(self.keys.index, &[], body),
            (Some(counter), Some(gpu)) => gpu.chain.open(counter, &[], body),
            (Some(_), None) => true,
        };
        if !intact {
            return Err(self.forged());
        }
        let for_commands = flow.connection == Connection::Commands;
        ensure(for_commands || !(header.failure || header.closing), "a signal on a data lane")?;
        // Decoded from a copy, since the record may lie in memory that another process shares.
        let failure = header.failure.then(|| header.content(record).to_vec());
        let failure = failure.as_deref().map(codec::decode).transpose()?;
        self.gpu_counter = counter.map_or(self.gpu_counter, |counter| counter.saturating_add(1));
        self.received += u64::from(!header.is_cover());
        self.receipt = if carries_commands(flow) { header.offset } else { 0 };
        self.keys.advance();
        let due = flow.sends().tick(header.tick);
        Ok(Arrival { header, due, failure: failure.map(Failure::printable) })
    }

    /// Moves to a new connection, with its secrets.
    pub fn resume(&mut self, secrets: &FlowSecrets) {
        self.keys = Keys::resumed(&self.flow, secrets);
    }

    fn enter(&mut self, generation: Generation) -> Result<(), Failure> {
        ensure(generation >= self.generation, "a record of a worker that has been replaced")?;
        if generation > self.generation {
            self.generation = generation;
            self.gpu_counter = 0;
            self.gpu.iter_mut().for_each(|gpu| gpu.restart(&self.flow, generation));
        }
        Ok(())
    }

    fn open_header(&mut self, record: &mut [u8]) -> Result<Header, Failure> {
        let index = self.keys.index;
        let is_whole = record.len() == self.flow.record_bytes();
        let intact = if self.keys.wraps() {
            let intact = is_whole && self.keys.header.open(index, &[], record);
            intact.then(|| swap_macs(record)).is_some()
        } else {
            record.split_at_mut_checked(HEAD_BYTES).is_some_and(|(head, body)| {
                self.keys.header.open(index, bound_to_header(&self.flow, body), head)
            })
        };
        if intact { Header::read(record, self.flow.capacity) } else { Err(self.forged()) }
    }

    fn forged(&self) -> Failure {
        let lane = if self.flow.connection == Connection::Commands { "command" } else { "data" };
        let to = if self.flow.direction == Direction::Up { "server" } else { "client" };
        let index = self.keys.index;
        Failure::Integrity(format!(
            "{lane} record {index} to the {to} was altered, dropped, repeated or reordered"
        ))
    }
}
