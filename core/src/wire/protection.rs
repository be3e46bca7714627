//! Seals and opens packets. This is where every packet gets its key and its nonce.
//!
//! ```text
//! | number: 8 bytes, masked | sealed contents | MAC: 16 |
//! ```
//!
//! The number is the nonce, and rises by one for each packet, repeats of content too. It is masked as
//! in QUIC, with a keystream that the MAC selects, so every byte of a packet looks random.

use crate::device::{Direction, Key, MAC_BYTES};
use crate::keys::{Chain, Cipher};

pub(super) const NUMBER_BYTES: usize = 8;
/// What sealing adds.
pub(super) const SEAL_BYTES: usize = NUMBER_BYTES + MAC_BYTES;
/// Numbers stay below this: a year at twice the most packets that are ever sent. The bits above tell a
/// packet from a stranger's bytes.
const NUMBERS: u64 = 1 << 44;
/// A key seals at least this many packets.
const LEAST_EPOCH: u64 = 1024;
/// A packet may be this many epochs ahead. Each costs a derivation before the packet is verified.
const LONGEST_SKIP: u64 = 16;

/// The secret that a connection's handshake has exported. All keys of its path come from it.
pub struct PathSecret(pub Box<Key>);

/// The keys of one direction of a path, at either end.
pub struct PacketKeys<C> {
    mask: C,
    chain: Chain<C>,
    /// On the receiving end, the epoch before, for packets that were overtaken.
    previous: Option<Chain<C>>,
    /// On the sending end, the packets so far.
    sealed: u64,
}

impl PathSecret {
    pub(super) fn derive<C: Cipher>(&self, purpose: &[u8], direction: Direction) -> Box<Key> {
        Box::new(C::derive(&self.0, &[b"evenbeat ", purpose, &[direction as u8]].concat()))
    }

    pub(super) fn mask<C: Cipher>(&self, direction: Direction) -> C {
        C::new(&self.derive::<C>(b"mask", direction))
    }
}

impl<C: Cipher> PacketKeys<C> {
    /// For the trains of a handshake, which never fill an epoch.
    pub fn for_survey(secret: &PathSecret, direction: Direction) -> Self {
        Self::new(secret, b"survey", direction, u64::MAX)
    }

    /// For a session's packets, of which a key seals `epoch`.
    pub(super) fn for_stream(secret: &PathSecret, direction: Direction, epoch: u64) -> Self {
        Self::new(secret, b"packets", direction, epoch.max(LEAST_EPOCH))
    }

    /// The part of a packet that holds its contents.
    pub fn contents(packet: &mut [u8]) -> &mut [u8] {
        let end = packet.len() - MAC_BYTES;
        &mut packet[NUMBER_BYTES..end]
    }

    /// Seals a packet in place, under the next number.
    pub fn seal(&mut self, packet: &mut [u8]) {
        self.chain.seal(self.sealed, &[], &mut packet[NUMBER_BYTES..]);
        let mask = mask_of(&self.mask, packet).expect("the caller leaves room");
        packet[..NUMBER_BYTES].copy_from_slice(&(self.sealed ^ mask).to_le_bytes());
        self.sealed += 1;
    }

    /// Opens a packet in place, and returns its number and its contents. One that fails to verify
    /// changes nothing.
    pub fn open<'a>(&mut self, packet: &'a mut [u8]) -> Option<(u64, &'a [u8])> {
        let number = number_of(&self.mask, packet)?;
        let sealed = &mut packet[NUMBER_BYTES..];
        let is_intact = if self.chain.covers(number) {
            self.chain.open(number, &[], sealed)
        } else if let Some(previous) = self.previous.as_mut().filter(|it| it.covers(number)) {
            previous.open(number, &[], sealed)
        } else {
            let mut later = self.chain.ahead(number, LONGEST_SKIP)?;
            let is_intact = later.open(number, &[], sealed);
            if is_intact {
                self.previous = Some(std::mem::replace(&mut self.chain, later));
            }
            is_intact
        };
        is_intact.then(|| (number, &*Self::contents(packet)))
    }

    fn new(secret: &PathSecret, purpose: &[u8], direction: Direction, epoch: u64) -> Self {
        Self {
            mask: secret.mask(direction),
            chain: Chain::with_epoch(&secret.derive::<C>(purpose, direction), epoch),
            previous: None,
            sealed: 0,
        }
    }
}

/// The number that a packet claims, if one could have it. A stranger's bytes pass once in a million.
pub(super) fn number_of(mask: &impl Cipher, packet: &[u8]) -> Option<u64> {
    let masked = u64::from_le_bytes(*packet.first_chunk()?);
    Some(masked ^ mask_of(mask, packet)?).filter(|&number| number < NUMBERS)
}

fn mask_of(mask: &impl Cipher, packet: &[u8]) -> Option<u64> {
    let sample = packet.last_chunk().filter(|_| packet.len() >= SEAL_BYTES)?;
    Some(u64::from_le_bytes(mask.keystream(*sample)))
}
