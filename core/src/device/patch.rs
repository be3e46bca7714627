//! Writes to chosen bytes of GPU memory, in the form that the GPU is given them.

use super::DeviceAddr;

/// New values for some bytes of a few 64-bit words.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Patch {
    /// The first word, aligned to 8 bytes. A word with an empty mask need not exist.
    pub to: DeviceAddr,
    /// For each word, a bit for each byte that is to be written.
    pub masks: [u8; Self::WORDS],
    /// The values.
    pub words: [[u8; 8]; Self::WORDS],
}

impl Patch {
    /// The words that one covers.
    pub const WORDS: usize = 16;
    /// The size of one in GPU memory.
    pub const BYTES: usize = 8 + 9 * Self::WORDS;

    /// Its fields in order, with the address little-endian.
    pub fn encode(&self) -> [u8; Self::BYTES] {
        let mut bytes = [0; Self::BYTES];
        bytes[..8].copy_from_slice(&self.to.0.to_le_bytes());
        bytes[8..][..Self::WORDS].copy_from_slice(&self.masks);
        bytes[8 + Self::WORDS..].copy_from_slice(self.words.as_flattened());
        bytes
    }

    /// The inverse of [`encode`](Self::encode).
    pub fn decode(bytes: &[u8; Self::BYTES]) -> Self {
        let words = bytes.as_chunks().0;
        Self {
            to: DeviceAddr(u64::from_le_bytes(words[0])),
            masks: std::array::from_fn(|i| bytes[8 + i]),
            words: std::array::from_fn(|i| words[1 + Self::WORDS / 8 + i]),
        }
    }

    /// The address and value of each byte that it writes.
    pub fn bytes(&self) -> impl Iterator<Item = (DeviceAddr, u8)> {
        let chosen = (0..8 * Self::WORDS).filter(|at| self.masks[at / 8] >> (at % 8) & 1 == 1);
        chosen.map(|at| (self.to.offset(at as u64), self.words[at / 8][at % 8]))
    }
}
