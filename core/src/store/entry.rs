//! One object of a store: its name, and where it lies.

use serde::{Deserialize, Serialize};

use crate::limits::{CODE_OBJECTS, KEPT_BYTES, KEPT_OBJECTS, STORED_CODE_BYTES};

/// The size of an [`Entry`] in a table. It is fixed, so that a table's size says nothing of what
/// its entries hold.
pub const ENTRY_BYTES: usize = 64;

/// What a store holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    /// The code of all of a client's programs.
    Code,
    /// Pieces of the uploads to one GPU, under one name.
    Uploads,
}

/// The BLAKE3 hash of some content, under a key that only the client has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Digest(pub [u8; 32]);

/// Where an object lies among a store's bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place {
    /// The bytes before it.
    pub at: u64,
    /// Its size.
    pub len: u32,
}

/// One slot of a table. The default is an empty slot.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    /// The object's name.
    pub digest: Digest,
    /// Its place.
    pub place: Place,
    /// For code, the programs that have used it. For a new piece of an upload, a MAC by which the
    /// GPU checks it.
    pub extra: [u8; 20],
}

impl Kind {
    /// The most slots and bytes in such a store.
    pub(crate) fn most(self) -> (u32, u64) {
        match self {
            Self::Code => (CODE_OBJECTS, STORED_CODE_BYTES),
            Self::Uploads => (KEPT_OBJECTS, KEPT_BYTES),
        }
    }
}

impl Place {
    /// The offset after its last byte.
    pub fn end(self) -> u64 {
        self.at.saturating_add(self.len.into())
    }
}

impl Entry {
    /// Whether the slot has no object.
    pub fn is_empty(&self) -> bool {
        self.place.len == 0
    }

    /// Its form in a table.
    pub fn to_bytes(&self) -> [u8; ENTRY_BYTES] {
        let mut bytes = [0; ENTRY_BYTES];
        bytes[..32].copy_from_slice(&self.digest.0);
        bytes[32..40].copy_from_slice(&self.place.at.to_le_bytes());
        bytes[40..44].copy_from_slice(&self.place.len.to_le_bytes());
        bytes[44..].copy_from_slice(&self.extra);
        bytes
    }

    /// The inverse of that.
    pub fn from_bytes(bytes: &[u8; ENTRY_BYTES]) -> Self {
        fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
            std::array::from_fn(|index| bytes[at + index])
        }
        let at = u64::from_le_bytes(field(bytes, 32));
        let len = u32::from_le_bytes(field(bytes, 40));
        Self { digest: Digest(field(bytes, 0)), place: Place { at, len }, extra: field(bytes, 44) }
    }
}
