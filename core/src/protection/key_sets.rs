//! The keys that one end of a flow holds, grouped by how long they last.

use crate::device::Direction;
use crate::keys::{Chain, Cipher, FlowSecrets, RestartSecrets};
use crate::params::Flow;
use crate::restart::Generation;

/// The keys that last as long as one connection.
pub(super) struct ConnectionKeys<C> {
    pub(super) header: Chain<C>,
    pub(super) host: Chain<C>,
    /// The records so far. It is the next record's counter in both chains.
    pub(super) index: u64,
    /// This many records at the start are *wrapped*: sealed whole, under the header's key.
    ///
    /// The server's CPU never has the plaintext of a body that the GPU has sealed, to seal it afresh.
    /// If it sent a lost one again as
    /// it was, an observer would recognise it, and learn which of the lost records had content.
    wrapped: u64,
}

impl<C: Cipher> ConnectionKeys<C> {
    /// For a flow's first connection.
    pub(super) fn new(flow: &Flow, secrets: &FlowSecrets) -> Self {
        let header = Chain::new(&secrets.header, flow);
        let host = Chain::new(&secrets.host, flow);
        Self { header, host, index: 0, wrapped: 0 }
    }

    /// For a later one, which may start by repeating up to a window of records.
    pub(super) fn resumed(flow: &Flow, secrets: &FlowSecrets) -> Self {
        let wraps = flow.reaches_gpu() && flow.direction == Direction::Down;
        Self { wrapped: if wraps { flow.window } else { 0 }, ..Self::new(flow, secrets) }
    }

    /// Whether the next record is wrapped.
    pub(super) fn wraps(&self) -> bool {
        self.index < self.wrapped
    }

    /// Moves to the next record. Both chains move on, so that one which is seldom used still wipes
    /// the keys of earlier epochs.
    pub(super) fn advance(&mut self) {
        self.index += 1;
        for chain in [&mut self.header, &mut self.host] {
            chain.advance(self.index).expect("the index rises by one");
        }
    }
}

/// The keys that the client shares with the GPU. They last as long as one generation of workers.
pub(super) struct GpuKeys<C> {
    pub(super) chain: Chain<C>,
    restarts: RestartSecrets,
}

impl<C: Cipher> GpuKeys<C> {
    /// Only the client's end of a flow has them.
    pub(super) fn new(flow: &Flow, secrets: &FlowSecrets, on_client: bool) -> Option<Self> {
        (on_client && flow.reaches_gpu()).then(|| Self {
            chain: Chain::new(&secrets.gpu, flow),
            restarts: secrets.restarts.clone(),
        })
    }

    /// Starts the chain of a later generation, whose counters start from zero.
    pub(super) fn restart(&mut self, flow: &Flow, generation: Generation) {
        if let Some(secret) = self.restarts.advance::<C>(generation) {
            self.chain = Chain::new(&secret, flow);
        }
    }
}
