//! Lets a client prove that it receives at an address, before the server sends a stream there.
//!
//! When a packet of a session comes from an unknown address, the server sends a *challenge* there, which
//! is far smaller than the packet. Only the client can turn that into the *response*, and that counts
//! only from the same address. This serves the first datagram, and every change of address.
//!
//! ```text
//! | counter: 8 bytes | cookie: 16 | tag: 16 |
//! ```
//!
//! The cookie ties the counter to the address, under a secret that the client does not have. The tag is
//! under a key of the path, and differs between a challenge and its response.

use std::time::Duration;

use subtle::ConstantTimeEq;

use super::protection::{PathSecret, number_of};
use crate::device::{Direction, Key};
use crate::keys::Cipher;

/// The size of a challenge, and of a response.
pub const PROOF_BYTES: usize = SIGNED_BYTES + TAG_BYTES;

const SIGNED_BYTES: usize = 8 + TAG_BYTES;
const TAG_BYTES: usize = 16;
/// The least time between a path's challenges.
const CHALLENGE_GAP: Duration = Duration::from_millis(20);

/// The server's side, for one path.
pub struct AddressChecker<C> {
    mask: C,
    keys: TagKeys,
    secret: Box<Key>,
    /// The counters of the latest challenge, and of the latest that was answered.
    issued: u64,
    proved: u64,
    not_before: Duration,
}

/// What the server must do about a datagram from an unknown address.
#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Send this there.
    Challenge([u8; PROOF_BYTES]),
    /// Send the stream there from now on.
    Proved,
}

/// The client's side.
pub struct AddressProver {
    keys: TagKeys,
    answered: u64,
}

/// For challenges, which go down, and for responses.
struct TagKeys([Box<Key>; 2]);

impl<C: Cipher> AddressChecker<C> {
    /// `random` must be the server's own.
    pub fn new(secret: &PathSecret, random: Key) -> Self {
        Self {
            mask: secret.mask(Direction::Up),
            keys: TagKeys::new::<C>(secret),
            secret: Box::new(random),
            issued: 0,
            proved: 0,
            not_before: Duration::ZERO,
        }
    }

    /// Looks at a datagram, which may be anyone's. `from` is its address, in any fixed form.
    pub fn on_datagram(&mut self, datagram: &[u8], from: &[u8], now: Duration) -> Option<Verdict> {
        if datagram.len() > PROOF_BYTES {
            if now < self.not_before || number_of(&self.mask, datagram).is_none() {
                return None;
            }
            self.not_before = now + CHALLENGE_GAP;
            self.issued += 1;
            let challenge = self.keys.sign::<C>(Direction::Down, self.cookie(self.issued, from));
            return Some(Verdict::Challenge(challenge));
        }
        let (counter, signed) = self.keys.verify::<C>(Direction::Up, datagram)?;
        let is_right = counter > self.proved && signed.ct_eq(&self.cookie(counter, from)).into();
        is_right.then(|| {
            self.proved = counter;
            Verdict::Proved
        })
    }

    /// A counter, with its cookie for an address.
    fn cookie(&self, counter: u64, address: &[u8]) -> [u8; SIGNED_BYTES] {
        let counter = counter.to_le_bytes();
        let cookie = C::derive(&self.secret, &[&counter, address].concat());
        std::array::from_fn(|at| if at < 8 { counter[at] } else { cookie.0[at - 8] })
    }
}

impl AddressProver {
    /// For one path.
    pub fn new<C: Cipher>(secret: &PathSecret) -> Self {
        Self { keys: TagKeys::new::<C>(secret), answered: 0 }
    }

    /// The response to a datagram, if that is a new challenge from the server.
    pub fn respond<C: Cipher>(&mut self, datagram: &[u8]) -> Option<[u8; PROOF_BYTES]> {
        let (counter, signed) = self.keys.verify::<C>(Direction::Down, datagram)?;
        (counter > self.answered).then(|| {
            self.answered = counter;
            self.keys.sign::<C>(Direction::Up, signed)
        })
    }
}

impl TagKeys {
    fn new<C: Cipher>(secret: &PathSecret) -> Self {
        Self([Direction::Up, Direction::Down].map(|way| secret.derive::<C>(b"address", way)))
    }

    fn sign<C: Cipher>(&self, way: Direction, signed: [u8; SIGNED_BYTES]) -> [u8; PROOF_BYTES] {
        let tag = C::derive(&self.0[way as usize], &signed);
        std::array::from_fn(
            |at| if at < SIGNED_BYTES { signed[at] } else { tag.0[at - SIGNED_BYTES] },
        )
    }

    fn verify<C: Cipher>(&self, way: Direction, proof: &[u8]) -> Option<(u64, [u8; SIGNED_BYTES])> {
        let signed = *proof.first_chunk()?;
        let is_right: bool = self.sign::<C>(way, signed).ct_eq(proof).into();
        is_right.then_some((u64::from_le_bytes(*signed.first_chunk()?), signed))
    }
}
