//! Verifies and decrypts the records of one flow.

use super::framing::{Framing, bound_to_header, swap_macs};
use super::key_sets::{ConnectionKeys, GpuKeys};
use crate::device::{Direction, MAC_BYTES};
use crate::failure::{Failure, Violation, ensure};
use crate::keys::{Cipher, FlowSecrets};
use crate::params::{Connection, Flow};
use crate::record::{HEAD_BYTES, Header};
use crate::restart::Generation;

/// The keys and counters of a flow's receiving end.
///
/// A header's counter is not sent: it is the number of records opened before. So a record that is
/// dropped, repeated or reordered fails to verify, just as an altered one does.
pub struct Opener<C> {
    flow: Flow,
    framing: Framing,
    keys: ConnectionKeys<C>,
    gpu: Option<GpuKeys<C>>,
    /// The lowest counter that the GPU's key has not been seen with.
    gpu_counter: u64,
    generation: Generation,
}

impl<C: Cipher> Opener<C> {
    /// The server's end of a flow up, or the client's end of a flow down.
    pub fn new(flow: Flow, secrets: &FlowSecrets) -> Self {
        Self {
            framing: Framing::of(&flow),
            keys: ConnectionKeys::new(&flow, secrets),
            gpu: GpuKeys::new(&flow, secrets, flow.direction == Direction::Down),
            gpu_counter: 0,
            generation: Generation::default(),
            flow,
        }
    }

    /// Takes the secrets of a new connection.
    pub fn rekey(&mut self, secrets: &FlowSecrets) {
        self.keys = ConnectionKeys::resumed(&self.flow, secrets);
    }

    /// The records that it has opened on this connection.
    pub fn opened(&self) -> u64 {
        self.keys.index
    }

    /// The size of the next record, given its first [`HEAD_BYTES`].
    pub fn record_len(&mut self, head: &[u8; HEAD_BYTES]) -> Result<usize, Failure> {
        if let Framing::Padded(len) = self.framing {
            return Ok(len);
        }
        let mut head = *head;
        if !self.keys.header.open(self.keys.index, &[], &mut head) {
            return Err(self.forged());
        }
        Ok(self.framing.record_len(&Header::read(&head, self.flow.capacity)?))
    }

    /// Opens the next record in place. The server leaves sealed a body that is for the GPU.
    pub fn open(&mut self, record: &mut [u8]) -> Result<Header, Failure> {
        let header = self.open_header(record)?;
        self.enter(header.generation)?;
        ensure(record.len() == self.framing.record_len(&header), Violation::WrongRecordSize)?;
        self.open_body(&header, &mut record[HEAD_BYTES..])?;
        self.keys.advance();
        Ok(header)
    }

    fn open_header(&mut self, record: &mut [u8]) -> Result<Header, Failure> {
        let counter = self.keys.index;
        if self.keys.wraps() {
            let is_whole = record.len() == self.flow.record_bytes();
            if !(is_whole && self.keys.header.open(counter, &[], record)) {
                return Err(self.forged());
            }
            swap_macs(record);
            return Header::read(record, self.flow.capacity);
        }
        let Some((in_place, body)) = record.split_first_chunk_mut::<HEAD_BYTES>() else {
            return Err(self.forged());
        };
        // The server's records lie in memory that its worker can write, so a copy is verified and read.
        let mut head = *in_place;
        if !self.keys.header.open(counter, bound_to_header(&self.flow, body), &mut head) {
            return Err(self.forged());
        }
        *in_place = head;
        Header::read(&head, self.flow.capacity)
    }

    fn enter(&mut self, generation: Generation) -> Result<(), Failure> {
        ensure(generation >= self.generation, Violation::StaleGeneration)?;
        if generation > self.generation {
            self.generation = generation;
            self.gpu_counter = 0;
            self.gpu.iter_mut().for_each(|gpu| gpu.restart(&self.flow, generation));
        }
        Ok(())
    }

    fn open_body(&mut self, header: &Header, body: &mut [u8]) -> Result<(), Failure> {
        let gpu_counter = header.gpu_counter;
        let flow = &self.flow;
        let is_right_key = match gpu_counter {
            Some(counter) => flow.reaches_gpu() && counter >= self.gpu_counter,
            // The server's standby cover is the one body of such a flow that a CPU seals.
            None => !flow.reaches_gpu() || flow.direction == Direction::Down,
        };
        ensure(is_right_key, Violation::WrongBodyKey)?;
        let intact = match (gpu_counter, &mut self.gpu) {
            (None, _) => self.keys.host.open(self.keys.index, &[], body),
            (Some(counter), Some(gpu)) => body
                .get_mut(..header.sealed as usize + MAC_BYTES)
                .is_some_and(|sealed| gpu.chain.open(counter, &[], sealed)),
            // The header's MAC has covered it, and the GPU will check the body's own.
            (Some(_), None) => true,
        };
        if !intact {
            return Err(self.forged());
        }
        if let Some(counter) = gpu_counter {
            self.gpu_counter = counter.saturating_add(1);
        }
        Ok(())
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
