//! Our own kernels, as the core asks for them. Every back end gives them this meaning.

use std::fmt;

use serde::{Deserialize, Serialize};
use zeroize::Zeroize;

use super::patch::{ChangeList, Isolation, Patches, Scan};
use super::reduction::Reduce;
use super::region::{DeviceAddr, Region};
use crate::console::Owner;

/// The size of AES-GCM's authenticator.
pub const MAC_BYTES: usize = 16;
/// The GPU memory that [`Builtin::InstallKey`] may fill, aligned to 256 bytes.
pub const KEY_CELL_BYTES: u64 = 256 << 10;
/// The GPU memory in which the blocks of one launch meet, aligned to 256 bytes. It starts as
/// zeros, belongs to one queue, and is left ready for that queue's next launch of any kind.
pub const SCRATCH_BYTES: u64 = 4 << 10;

/// One launch of one of our kernels.
#[derive(Clone, Debug)]
pub enum Builtin {
    /// Does nothing.
    NoOp,
    /// Writes the GPU's timer to `stamp`, if given, and then publishes a tag. The timer is never
    /// zero.
    Progress {
        /// What to publish.
        tag: TagAt,
        /// An aligned 64-bit word.
        stamp: Option<DeviceAddr>,
    },
    /// Expands a key for [`Seal`](Self::Seal) and [`Open`](Self::Open), leaving nothing of the
    /// key that the cell held before.
    InstallKey {
        /// [`KEY_CELL_BYTES`] of memory, in a layout of the kernels' own.
        cell: DeviceAddr,
        /// The key.
        key: Key,
    },
    /// AES-256-GCM over the first `used` bytes, with no associated data. Its work depends on `len`
    /// alone.
    ///
    /// Each aligned 64-bit word of the plaintext is read once and whole, so memory that other
    /// kernels are writing still seals to a valid record.
    Seal {
        /// An installed key.
        cell: DeviceAddr,
        /// The nonce.
        nonce: Nonce,
        /// [`SCRATCH_BYTES`].
        scratch: DeviceAddr,
        /// Read before the data. The kernel traps if the word is below the tag.
        after: TagAt,
        /// The plaintext, aligned to 16 bytes and readable up to `len` rounded up to 16.
        from: DeviceAddr,
        /// Bytes to seal. At most `len`.
        used: u32,
        /// Bytes to work through.
        len: u32,
        /// Takes `used` bytes of ciphertext and then the MAC. The rest of `len` rounded up to 16,
        /// and of 16 bytes more, takes the key stream for its place. Aligned to 16 bytes.
        to: DeviceAddr,
    },
    /// The inverse of [`Seal`](Self::Seal). Its work depends on `len` alone.
    Open {
        /// An installed key.
        cell: DeviceAddr,
        /// The nonce.
        nonce: Nonce,
        /// [`SCRATCH_BYTES`].
        scratch: DeviceAddr,
        /// `used` bytes of ciphertext, the MAC, and then anything up to `len` and 16 bytes more.
        /// Aligned to 16 bytes.
        from: DeviceAddr,
        /// Bytes to open. At most `len`.
        used: u32,
        /// Bytes to work through.
        len: u32,
        /// Takes `used` bytes, and then zeros up to `len` rounded up to 16. They mean nothing until
        /// the tag is there. Aligned to 16 bytes.
        to: DeviceAddr,
        /// Published after the data, and only if the MAC is right. Otherwise the word is written
        /// back as it was, so nothing else may change it meanwhile.
        tag: TagAt,
        /// An aligned 64-bit word that grows by one if the MAC is wrong.
        failures: DeviceAddr,
    },
    /// Moves `len` bytes from a slot to bytes `start..start + len` of a region.
    CopyIn {
        /// Read before the data. The kernel traps, having moved nothing, unless the word equals
        /// the tag.
        tag: TagAt,
        /// An address in the slot.
        from: DeviceAddr,
        /// The destination.
        to: Region,
        /// The first byte of the region to write.
        start: u64,
        /// Bytes to move.
        len: u64,
    },
    /// Moves bytes `start..start + len` of a region to a slot, and then tags it.
    CopyOut {
        /// The source.
        from: Region,
        /// The first byte of the region to read.
        start: u64,
        /// Bytes to move.
        len: u64,
        /// An address in the slot, aligned to 16 bytes. Zeros follow the data up to the next 16.
        to: DeviceAddr,
        /// Published after the data.
        tag: TagAt,
        /// [`SCRATCH_BYTES`].
        scratch: DeviceAddr,
    },
    /// Copies between two regions of the same width, height and depth.
    Copy {
        /// The source.
        from: Region,
        /// The destination.
        to: Region,
    },
    /// Sets byte `i` of each row to byte `i % 4` of a pattern.
    Fill {
        /// The destination.
        to: Region,
        /// The pattern.
        pattern: [u8; 4],
    },
    /// Applies patches, while other kernels may use the bytes beside them.
    ///
    /// Those kernels see each word change at once, unless they keep changing its other bytes.
    Patch(Patches),
    /// Lists the lines that differ from their shadows, while other kernels may write them. It reads
    /// each word whole, in no order.
    Scan {
        /// What to compare.
        scan: Scan,
        /// [`SCRATCH_BYTES`].
        scratch: DeviceAddr,
    },
    /// Reads the changed words of a scan's list again, into the list and their shadows, until they
    /// are those of one moment. It says in the summary if it succeeds, which it does if at most one
    /// keeps changing and the list is whole and has at most [`ChangeList::SNAPSHOT_LINES`].
    Snapshot(ChangeList),
    /// Combines arrays, element by element.
    Reduce(Reduce),
    /// Says whose the kernels after it are, for the [console](crate::console).
    Announce {
        /// An aligned 64-bit word. Its lowest 16 bits take the owner. On NVIDIA the rest take the
        /// number of this launch, which grows with each that a program's queue is given.
        word: DeviceAddr,
        /// The owner.
        owner: Owner,
    },
}

impl Builtin {
    /// Its [`SCRATCH_BYTES`], if it has any.
    pub fn scratch(&self) -> Option<DeviceAddr> {
        match *self {
            Self::Seal { scratch, .. }
            | Self::Open { scratch, .. }
            | Self::CopyOut { scratch, .. }
            | Self::Scan { scratch, .. } => Some(scratch),
            _ => None,
        }
    }

    /// Whether the GPU interrupts every other kernel for it.
    pub fn preempts(&self) -> bool {
        matches!(
            self,
            Self::Patch(Patches { isolation: Isolation::Preempting, .. })
                | Self::Scan { scan: Scan { isolation: Isolation::Preempting, .. }, .. }
        )
    }
}

/// A counter that says what a slot holds, or how far a queue has come. It never repeats.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tag(pub u64);

/// A tag and the aligned 64-bit word of GPU memory where it belongs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TagAt {
    /// The word.
    pub word: DeviceAddr,
    /// The tag.
    pub tag: Tag,
}

/// AES-GCM's 96-bit nonce.
pub type Nonce = [u8; 12];

/// A 256-bit secret, wiped when dropped.
#[derive(Clone, Serialize, Deserialize)]
pub struct Key(pub [u8; 32]);

impl Drop for Key {
    fn drop(&mut self) {
        self.0.zeroize();
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Key(..)")
    }
}
