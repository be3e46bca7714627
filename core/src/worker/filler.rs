//! The bytes that cross the bus toward the GPU where there is no ciphertext: in a tick with no
//! record, and behind a short one.

use crate::device::{Key, MAC_BYTES};
use crate::keys::{Chain, Cipher};
use crate::params::Flow;

/// As many bytes as a flow's largest body and its MAC, which no key of the GPU's opens.
pub(super) struct Filler<C> {
    bytes: Vec<u8>,
    chain: Chain<C>,
    counter: u64,
}

impl<C: Cipher> Filler<C> {
    pub(super) fn new(flow: &Flow, secret: &Key) -> Self {
        let chain = Chain::new(&C::derive(secret, b"filler"), flow);
        let mut filler = Self { bytes: vec![0; flow.capacity + MAC_BYTES], chain, counter: 0 };
        filler.renew();
        filler
    }

    pub(super) fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Makes every byte new, since a repeat would tell filler from ciphertext.
    pub(super) fn renew(&mut self) {
        self.chain.seal(self.counter, &[], &mut self.bytes);
        self.counter += 1;
    }
}
