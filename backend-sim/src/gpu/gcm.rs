//! AES-256-GCM a piece at a time.
//!
//! It joins the same `aes`, `ctr` and `ghash` crates as `aes-gcm` does. That crate takes a message
//! only whole, and a large record would then hold up the caller's clock.

use aes::Aes256Enc;
use aes::cipher::{BlockEncrypt, InnerIvInit, KeyInit, StreamCipher};
use ctr::{Ctr32BE, CtrCore};
use evenbeat_core::device::{MAC_BYTES, Nonce};
use ghash::GHash;
use ghash::universal_hash::UniversalHash;

/// One message. Every piece but the last must be a multiple of 16 bytes.
pub struct Gcm {
    stream: Ctr32BE<Aes256Enc>,
    hash: GHash,
    mask: [u8; MAC_BYTES],
}

impl Gcm {
    pub fn new(key: &[u8; 32], nonce: &Nonce) -> Self {
        let cipher = Aes256Enc::new(key.into());
        let mut hash_key = [0; 16].into();
        cipher.encrypt_block(&mut hash_key);
        let mut counter = 1u128.to_be_bytes();
        counter[..nonce.len()].copy_from_slice(nonce);
        let mut stream = Ctr32BE::from_core(CtrCore::inner_iv_init(cipher, &counter.into()));
        let mut mask = [0; MAC_BYTES];
        stream.apply_keystream(&mut mask);
        Self { stream, hash: GHash::new(&hash_key), mask }
    }

    /// Enciphers the first `used` bytes of a piece, and leaves the key stream in the rest.
    pub fn seal(&mut self, piece: &mut [u8], used: usize) {
        piece[used..].fill(0);
        self.stream.apply_keystream(piece);
        self.hash.update_padded(&piece[..used]);
    }

    /// Deciphers the first `used` bytes of a piece, and zeroes the rest.
    pub fn open(&mut self, piece: &mut [u8], used: usize) {
        self.hash.update_padded(&piece[..used]);
        self.stream.apply_keystream(&mut piece[..used]);
        piece[used..].fill(0);
    }

    /// The MAC of the `len` used bytes that have passed.
    pub fn mac(&self, len: u32) -> [u8; MAC_BYTES] {
        let mut hash = self.hash.clone();
        hash.update_padded(&(u128::from(len) * 8).to_be_bytes());
        let sum = hash.finalize();
        std::array::from_fn(|i| sum[i] ^ self.mask[i])
    }
}
