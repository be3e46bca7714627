//! The client's secret for its stores on one server, and the keys that it gives that server.
//!
//! A manifest's key comes from the secret and a salt, which is new in each version. The server gets
//! the keys of the version that it has and of the one that it may write, and keeps neither. All that
//! is new comes from the client's randomness, so a server that is rolled back repeats no nonce.

use serde::{Deserialize, Serialize};

use super::version::Summary;
use crate::device::{Key, MAC_BYTES};
use crate::keys::{Cipher, nonce};

/// Tells the versions of a manifest apart. It is public.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Salt(pub [u8; 32]);

/// It never leaves the client.
pub struct StoreSecret(Key);

/// What a server needs for one store in one session.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StoreKeys {
    /// Opens the manifest that it has.
    pub(super) present: Key,
    /// Seals the next, which has this salt.
    pub(super) next: Key,
    pub(super) next_salt: Salt,
    /// Seals the pack of what the session adds.
    pub(super) pack: Key,
    /// Makes the MACs by which a GPU checks new pieces before it seals them.
    pub(super) check: Key,
}

/// What a client needs for one store in one session.
#[derive(Clone)]
pub struct Access {
    /// What the server found.
    pub summary: Summary,
    pub(crate) naming: Key,
    check: Key,
    seal: fn(&Key, u32, &mut [u8]) -> [u8; MAC_BYTES],
}

impl StoreSecret {
    /// From the client's secret key and the server's public one. So one server cannot have the client
    /// open a manifest that it has taken from another.
    pub fn new<C: Cipher>(client: &Key, server: &[u8; 32]) -> Self {
        Self(C::derive(client, &[&b"evenbeat store 1"[..], server].concat()))
    }

    /// The same for an attested server that runs this image. The host may have the server's key, so
    /// what it learns under another image, or with none, must not open or forge this one's stores.
    #[must_use]
    pub fn for_image<C: Cipher>(&self, image: &[u8]) -> Self {
        Self(C::derive(&self.0, &[b"image", image].concat()))
    }

    /// The keys for the store with this name, whose manifest has this salt. `fresh` is random.
    pub fn keys<C: Cipher>(&self, store: &str, salt: Salt, fresh: &Key) -> StoreKeys {
        let manifest =
            |salt: Salt| C::derive(&self.0, &[b"manifest", &salt.0[..], store.as_bytes()].concat());
        let next_salt = Salt(C::derive(fresh, b"salt").0);
        StoreKeys {
            present: manifest(salt),
            next: manifest(next_salt),
            next_salt,
            pack: C::derive(fresh, b"pack"),
            check: C::derive(fresh, b"check"),
        }
    }

    /// For a store that a server has opened with these keys.
    pub fn access<C: Cipher>(&self, keys: &StoreKeys, summary: Summary) -> Access {
        Access {
            summary,
            naming: C::derive(&self.0, b"naming"),
            check: keys.check.clone(),
            seal: |key, slot, bytes| C::new(key).seal(nonce(slot.into()), &[], bytes),
        }
    }
}

impl StoreKeys {
    /// Hides them from all but one worker, or shows them again. What the client has `agreed` with
    /// that worker must mask no other keys.
    #[must_use]
    pub fn masked<C: Cipher>(mut self, agreed: &Key) -> Self {
        let keys = [&mut self.present, &mut self.next, &mut self.pack, &mut self.check];
        for (key, place) in keys.into_iter().zip(0_u8..) {
            let mask = C::derive(agreed, &[&b"store"[..], &[place]].concat());
            key.0.iter_mut().zip(&mask.0).for_each(|(byte, mask)| *byte ^= mask);
        }
        self
    }
}

impl Access {
    /// The MAC that a GPU must find for the piece in a slot. The ciphertext is thrown away, here and
    /// there.
    pub(crate) fn check(&self, slot: u32, piece: &[u8]) -> [u8; MAC_BYTES] {
        (self.seal)(&self.check, slot, &mut piece.to_vec())
    }
}
