//! The client's half of the seal that a record of data keeps all the way to the GPU, or from it.
//!
//! A body's nonce is its counter, which rises with each seal and travels in the header. The GPU's own
//! seals get theirs in `worker/download.rs`. Each generation of workers has new keys, and counts from zero.

use std::sync::Arc;

use super::header::{HEAD_BYTES, Header};
use crate::failure::{Failure, Violation, ensure};
use crate::keys::{Agreements, Chain, Cipher, FlowSecrets, RestartSecrets, bind};
use crate::params::Flow;
use crate::restart::Generation;

/// Seals the bodies of one flow up, or opens those of one flow down. It leaves alone the bodies of a
/// flow that does not [reach the GPU](Flow::reaches_gpu).
pub struct BodyCipher<C> {
    flow: Flow,
    chain: Chain<C>,
    restarts: RestartSecrets,
    agreements: Option<Arc<dyn Agreements>>,
    /// The lowest counter that is unused in this generation.
    counter: u64,
}

impl<C: Cipher> BodyCipher<C> {
    /// At the session's start, for workers that take these secrets as they are.
    pub fn new(flow: Flow, secrets: &FlowSecrets) -> Self {
        let chain = Chain::new(&secrets.gpu, &flow);
        Self { flow, chain, restarts: secrets.restarts.clone(), agreements: None, counter: 0 }
    }

    /// The same, for workers that [`bind`] them.
    pub fn with_agreements(
        flow: Flow,
        secrets: &FlowSecrets,
        agreements: Arc<dyn Agreements>,
    ) -> Self {
        let secret = bind::<C>(&secrets.gpu, &agreements.agreed(Generation::default()));
        let chain = Chain::new(&secret, &flow);
        Self {
            flow,
            chain,
            restarts: secrets.restarts.clone(),
            agreements: Some(agreements),
            counter: 0,
        }
    }

    /// Seals a record's content in place, and returns its header, which it also writes.
    pub fn seal(&mut self, mut header: Header, record: &mut [u8]) -> Header {
        if self.flow.reaches_gpu() && !header.is_cover() {
            self.enter(header.generation);
            header.sealed = header.used;
            header.gpu_counter = Some(self.counter);
            self.chain.seal(self.counter, &[], &mut record[HEAD_BYTES..][..header.body_bytes()]);
            self.counter += 1;
        }
        header.write(record);
        header
    }

    /// Takes in a new worker's public key, if a record holds that. Returns the header for the client,
    /// to which such a record only names a generation, as cover does.
    pub fn take_share(&self, header: Header, record: &[u8]) -> Header {
        let Some(agreements) = self.agreements.as_ref().filter(|_| header.is_share) else {
            return header;
        };
        agreements.on_share(header.generation, header.content(record));
        Header { generation: header.generation, ..Header::default() }
    }

    /// Opens a record's content in place.
    pub fn open(&mut self, header: &Header, record: &mut [u8]) -> Result<(), Failure> {
        let Some(counter) = header.gpu_counter else { return Ok(()) };
        self.enter(header.generation);
        ensure(counter >= self.counter, Violation::WrongBodyKey)?;
        if !self.chain.open(counter, &[], &mut record[HEAD_BYTES..][..header.body_bytes()]) {
            let what = "data was altered between the GPU and its server";
            return Err(Failure::Integrity(what.into()));
        }
        self.counter = counter.saturating_add(1);
        Ok(())
    }

    fn enter(&mut self, generation: Generation) {
        if let Some(secret) = self.restarts.advance::<C>(generation) {
            let bound =
                self.agreements.as_ref().map(|it| bind::<C>(&secret, &it.agreed(generation)));
            self.chain = Chain::new(&bound.unwrap_or(secret), &self.flow);
            self.counter = 0;
        }
    }
}
