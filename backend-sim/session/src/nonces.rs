//! Notes each seal of a test, on any CPU or on the GPU, and fails on a key and nonce used twice.

use std::cell::RefCell;
use std::collections::HashSet;

use evenbeat_core::device::{Key, MAC_BYTES, Nonce};
use evenbeat_core::keys::Cipher;
use evenbeat_runtime::HostCipher;

thread_local! {
    static USED: RefCell<HashSet<([u8; 32], Nonce)>> = RefCell::default();
}

pub fn forget() {
    USED.take();
}

pub fn note(key: &Key, nonce: Nonce) {
    assert!(USED.with_borrow_mut(|used| used.insert((key.0, nonce))), "a nonce was used twice");
}

/// The most seals under any one key, and the number of keys.
pub fn census() -> (usize, usize) {
    let mut keys: Vec<_> = USED.with_borrow(|used| used.iter().map(|(key, _)| *key).collect());
    keys.sort_unstable();
    let runs = keys.chunk_by(|a, b| a == b);
    (runs.clone().map(<[_]>::len).max().unwrap(), runs.count())
}

pub struct Watched(HostCipher, Key);

impl Cipher for Watched {
    fn derive(secret: &Key, label: &[u8]) -> Key {
        HostCipher::derive(secret, label)
    }

    fn new(key: &Key) -> Self {
        Self(HostCipher::new(key), key.clone())
    }

    fn seal(&self, nonce: Nonce, associated: &[u8], data: &mut [u8]) -> [u8; MAC_BYTES] {
        note(&self.1, nonce);
        self.0.seal(nonce, associated, data)
    }

    /// This is no seal: both ends make the same one, to mask and unmask a packet's number.
    fn keystream(&self, sample: [u8; MAC_BYTES]) -> [u8; 8] {
        self.0.keystream(sample)
    }

    fn open(
        &self,
        nonce: Nonce,
        associated: &[u8],
        data: &mut [u8],
        mac: &[u8; MAC_BYTES],
    ) -> bool {
        self.0.open(nonce, associated, data, mac)
    }
}
