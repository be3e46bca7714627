//! Notes each seal of a test, on any CPU or on the GPU, and fails on a key and nonce used twice.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use evenbeat_core::device::{Key, MAC_BYTES, Nonce};
use evenbeat_core::keys::Cipher;
use evenbeat_runtime::HostCipher;

thread_local! {
    static USED: RefCell<BTreeMap<[u8; 32], Used>> = RefCell::default();
}

/// The nonces of one key.
enum Used {
    Bodies(BTreeSet<Nonce>),
    /// Those of packets must rise, so the latest stands for all, however long the session.
    Packets {
        latest: Nonce,
        count: usize,
    },
}

/// The most seals under any one key, and the number of keys.
pub type Census = (usize, usize);

/// The host's cipher, watched.
pub struct Noting<const FOR_PACKETS: bool>(HostCipher, Key);
pub type Watched = Noting<false>;
pub type WatchedPackets = Noting<true>;

pub fn forget() {
    USED.take();
}

pub fn note(key: &Key, nonce: Nonce) {
    let is_new = USED.with_borrow_mut(|used| {
        match used.entry(key.0).or_insert_with(|| Used::Bodies(BTreeSet::new())) {
            Used::Bodies(nonces) => nonces.insert(nonce),
            Used::Packets { .. } => false,
        }
    });
    assert!(is_new, "a nonce was used twice");
}

/// Every key and nonce so far, but those of packets.
pub fn seals() -> BTreeSet<([u8; 32], Nonce)> {
    let mut seals = BTreeSet::new();
    USED.with_borrow(|all| {
        for (key, used) in all {
            if let Used::Bodies(nonces) = used {
                seals.extend(nonces.iter().map(|nonce| (*key, *nonce)));
            }
        }
    });
    seals
}

/// For the keys of records' bodies.
pub fn census() -> Census {
    census_of(|used| if let Used::Bodies(nonces) = used { Some(nonces.len()) } else { None })
}

pub fn packet_census() -> Census {
    census_of(|used| if let Used::Packets { count, .. } = used { Some(*count) } else { None })
}

fn census_of(seals: fn(&Used) -> Option<usize>) -> Census {
    let counts: Vec<_> = USED.with_borrow(|used| used.values().filter_map(seals).collect());
    (counts.iter().copied().max().unwrap_or(0), counts.len())
}

fn note_packet(key: &Key, nonce: Nonce) {
    let is_new = USED.with_borrow_mut(|used| {
        match used.entry(key.0).or_insert(Used::Packets { latest: nonce, count: 0 }) {
            Used::Packets { latest, count } => {
                *count += 1;
                std::mem::replace(latest, nonce) < nonce || *count == 1
            }
            Used::Bodies(_) => false,
        }
    });
    assert!(is_new, "a nonce was used twice");
}

impl<const FOR_PACKETS: bool> Cipher for Noting<FOR_PACKETS> {
    fn derive(secret: &Key, label: &[u8]) -> Key {
        HostCipher::derive(secret, label)
    }

    fn new(key: &Key) -> Self {
        Self(HostCipher::new(key), key.clone())
    }

    fn seal(&self, nonce: Nonce, associated: &[u8], data: &mut [u8]) -> [u8; MAC_BYTES] {
        let note = if FOR_PACKETS { note_packet } else { note };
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
