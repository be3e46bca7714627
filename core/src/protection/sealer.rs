//! Seals the records of one flow, and chooses their nonces.

use super::framing::{Framing, bound_to_header, swap_macs};
use super::key_sets::{ConnectionKeys, GpuKeys};
use crate::device::{Direction, MAC_BYTES};
use crate::keys::{Cipher, FlowSecrets};
use crate::params::Flow;
use crate::record::{HEAD_BYTES, Header};
use crate::restart::Generation;

/// The keys and counters of a flow's sending end.
pub struct Sealer<C> {
    flow: Flow,
    framing: Framing,
    keys: ConnectionKeys<C>,
    gpu: Option<GpuKeys<C>>,
    /// The counter of the next body that is sealed for the GPU. It goes on across connections.
    gpu_counter: u64,
    generation: Generation,
    /// Where the GPU seals the bodies: a record of cover whose body the CPU has sealed in advance.
    standby: Option<Vec<u8>>,
}

impl<C: Cipher> Sealer<C> {
    /// The client's end of a flow up, or the server's end of a flow down.
    pub fn new(flow: Flow, secrets: &FlowSecrets) -> Self {
        Self {
            framing: Framing::of(&flow),
            keys: ConnectionKeys::new(&flow, secrets),
            gpu: GpuKeys::new(&flow, secrets, flow.direction == Direction::Up),
            gpu_counter: 0,
            generation: Generation::default(),
            standby: None,
            flow,
        }
    }

    /// Takes the secrets of a new connection, which must never have been used. Only the header and
    /// host keys change: the GPU's key and its counter go on.
    pub fn rekey(&mut self, secrets: &FlowSecrets) {
        self.keys = ConnectionKeys::resumed(&self.flow, secrets);
    }

    /// The latest generation of workers that it has entered.
    pub fn generation(&self) -> Generation {
        self.generation
    }

    /// Moves on to the keys of a generation of workers, if that is a later one.
    pub fn enter(&mut self, generation: Generation) {
        if generation > self.generation {
            self.generation = generation;
            self.gpu_counter = 0;
            self.gpu.iter_mut().for_each(|gpu| gpu.restart(&self.flow, generation));
        }
    }

    /// Whether the next record is sealed whole, which is more work than sealing its header.
    pub fn wraps(&self) -> bool {
        self.keys.wraps()
    }

    /// Call once before each record. Where the GPU seals the bodies, this seals standby cover for the
    /// case that the GPU is late or dead. It always does, so that the CPU's work shows neither.
    pub fn prepare(&mut self) {
        if self.flow.reaches_gpu() && self.gpu.is_none() {
            let standby = self.standby.get_or_insert_default();
            standby.clear();
            standby.resize(self.flow.record_bytes(), 0);
            self.keys.host.seal(self.keys.index, &[], &mut standby[HEAD_BYTES..]);
        }
    }

    /// Whether a record's body should have come from the GPU and has not. [`seal`](Self::seal) then
    /// uses the standby cover, and must be given a header that says so.
    pub fn uses_standby(&self, header: &Header) -> bool {
        self.standby.is_some() && header.gpu_counter.is_none()
    }

    /// Pads and seals a record in place, and returns the bytes to send. A body that the GPU has
    /// sealed is left as it is.
    pub fn seal<'a>(&'a mut self, mut header: Header, record: &'a mut [u8]) -> &'a [u8] {
        let counter = self.keys.index;
        let standby = self.standby.as_deref_mut().filter(|_| header.gpu_counter.is_none());
        let is_body_sealed = header.gpu_counter.is_some() || standby.is_some();
        let record = &mut standby.unwrap_or(record)[..self.framing.record_len(&header)];
        let (head, body) = record.split_at_mut(HEAD_BYTES);
        if !is_body_sealed {
            let padding = header.used as usize..body.len() - MAC_BYTES;
            body[padding].fill(0);
            match &mut self.gpu {
                Some(gpu) => {
                    header.gpu_counter = Some(self.gpu_counter);
                    header.sealed = header.used;
                    let (sealed, tail) = body.split_at_mut(header.used as usize + MAC_BYTES);
                    gpu.chain.seal(self.gpu_counter, &[], sealed);
                    if tail.len() >= MAC_BYTES {
                        self.keys.host.seal(counter, &[], tail);
                    }
                    self.gpu_counter += 1;
                }
                None => self.keys.host.seal(counter, &[], body),
            }
        }
        header.write(head);
        if self.keys.wraps() {
            swap_macs(record);
            self.keys.header.seal(counter, &[], record);
        } else {
            self.keys.header.seal(counter, bound_to_header(&self.flow, body), head);
        }
        self.keys.advance();
        record
    }
}
