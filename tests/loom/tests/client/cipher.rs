//! A cipher for models that seal nothing.

use evenbeat_core::device::{Key, MAC_BYTES, Nonce};
use evenbeat_core::keys::Cipher;

/// The models carry only commands and reports, which have no seal of their own.
pub struct HostCipher;

impl Cipher for HostCipher {
    fn derive(secret: &Key, _: &[u8]) -> Key {
        secret.clone()
    }

    fn new(_: &Key) -> Self {
        Self
    }

    fn seal(&self, _: Nonce, _: &[u8], _: &mut [u8]) -> [u8; MAC_BYTES] {
        unreachable!()
    }

    fn open(&self, _: Nonce, _: &[u8], _: &mut [u8], _: &[u8; MAC_BYTES]) -> bool {
        unreachable!()
    }
}
