//! Changes to memory that both the host and kernels write, in the forms that the GPU takes and
//! gives.
//!
//! Such memory has a *shadow* in GPU memory, which holds what the host knows of it. A patch writes
//! to both, and a scan finds where kernels have made them differ.

use serde::{Deserialize, Serialize};

use super::region::{DeviceAddr, Extent};

/// New values for some bytes of a few 64-bit words.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Patch {
    /// The first word, aligned to 8 bytes. A word with an empty mask need not exist.
    pub to: DeviceAddr,
    /// That word's shadow.
    pub shadow: DeviceAddr,
    /// For each word, a bit for each byte that is to be written.
    pub masks: [u8; Self::WORDS],
    /// The values.
    pub words: [[u8; 8]; Self::WORDS],
}

/// The arguments of [`Builtin::Patch`](super::Builtin::Patch).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Patches {
    /// Encoded [`Patch`]es that share no word, aligned to 8 bytes.
    pub from: DeviceAddr,
    /// How many.
    pub count: u32,
    /// An aligned word. It takes the address of a word in which a patch wrote over a byte that
    /// differed from its shadow. With `None`, only the shadows are written.
    pub conflict: Option<DeviceAddr>,
    /// Whether kernels may run meanwhile.
    pub isolation: Isolation,
}

/// The arguments of [`Builtin::Scan`](super::Builtin::Scan).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Scan {
    /// Encoded [`ScanEntry`]s, aligned to 8 bytes.
    pub table: DeviceAddr,
    /// How many.
    pub entries: u32,
    /// The [tiles](ScanEntry::tiles) of them all.
    pub tiles: u32,
    /// The word of [`Patches::conflict`].
    pub conflict: DeviceAddr,
    /// Takes the changes.
    pub to: ChangeList,
    /// Whether the shadows take the changes that are listed, so that no later scan finds them.
    pub updates_shadows: bool,
    /// Whether kernels may run meanwhile.
    pub isolation: Isolation,
}

/// Whether a process's kernels may run during one of its patches or scans. The client sees to all but
/// the last, and a device treats those alike.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Isolation {
    /// They may.
    #[default]
    None,
    /// They have ended, and none starts until a later one that is [`Whole`](Self::Whole) is over.
    Part,
    /// They have ended, and none starts until it is over. The client may preempt them instead.
    Whole,
    /// The GPU interrupts every other kernel for it. Its traffic is at most
    /// [`preemption_bytes`](super::DeviceInfo::preemption_bytes).
    Preempting,
}

/// GPU memory for a [`ScanSummary`] and then some [`Patch`]es, in no order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ChangeList {
    /// Aligned to 8 bytes.
    pub addr: DeviceAddr,
    /// The patches that it has room for.
    pub capacity: u32,
}

/// What a scan found.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ScanSummary {
    /// The lines with changes, whether or not the list had room for them.
    pub count: u32,
    /// Whether a [snapshot](super::Builtin::Snapshot) has made the listed words those of one
    /// moment.
    pub is_snapshot: bool,
    /// The value of [`Scan::conflict`].
    pub conflict: u64,
}

/// A range that a scan compares with its shadow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ScanEntry {
    /// The whole lines around it can be read.
    pub extent: Extent,
    /// The shadow has the same offset within a line, and shares no line with anything else. But see
    /// [`with_digests`](Self::with_digests).
    pub shadow: DeviceAddr,
    /// The tiles of the entries before this one.
    pub first_tile: u64,
}

impl Patch {
    /// The words that one covers.
    pub const WORDS: usize = 16;
    /// The bytes that one covers. A *line* is an aligned range of this size.
    pub const LINE: usize = 8 * Self::WORDS;
    /// The size of one in GPU memory.
    pub const BYTES: usize = 16 + 9 * Self::WORDS;
    /// The most in a launch whose writes land too close together for a running kernel to see some
    /// without the rest. It is measured: no driver promises it.
    pub const AT_ONCE: usize = 8192;
    /// The memory traffic that is allowed for applying or listing one, since atomics are slow.
    pub const TRAFFIC: u64 = 16 * Self::LINE as u64;

    /// Its fields in order, with the addresses little-endian.
    pub fn encode(&self) -> [u8; Self::BYTES] {
        let mut bytes = [0; Self::BYTES];
        bytes[..8].copy_from_slice(&self.to.0.to_le_bytes());
        bytes[8..16].copy_from_slice(&self.shadow.0.to_le_bytes());
        bytes[16..][..Self::WORDS].copy_from_slice(&self.masks);
        bytes[16 + Self::WORDS..].copy_from_slice(self.words.as_flattened());
        bytes
    }

    /// The inverse of [`encode`](Self::encode).
    pub fn decode(bytes: &[u8; Self::BYTES]) -> Self {
        let words = bytes.as_chunks().0;
        Self {
            to: DeviceAddr(u64::from_le_bytes(words[0])),
            shadow: DeviceAddr(u64::from_le_bytes(words[1])),
            masks: std::array::from_fn(|i| bytes[16 + i]),
            words: std::array::from_fn(|i| words[2 + Self::WORDS / 8 + i]),
        }
    }

    /// The one that turns `old` into `new`.
    pub fn between(
        to: DeviceAddr,
        shadow: DeviceAddr,
        old: &[u8; Self::LINE],
        new: &[u8; Self::LINE],
    ) -> Self {
        let words: [[u8; 8]; Self::WORDS] = std::array::from_fn(|i| new.as_chunks().0[i]);
        let masks = std::array::from_fn(|i| differing_bytes(old.as_chunks().0[i], words[i]));
        Self { to, shadow, masks, words }
    }

    /// Whether it writes nothing.
    pub fn is_empty(&self) -> bool {
        self.masks == [0; Self::WORDS]
    }

    /// Leaves out the bytes that lie outside a range.
    pub fn clip(&mut self, extent: Extent) {
        if !extent.contains(Extent { addr: self.to, len: Self::LINE as u64 }) {
            for at in 0..Self::LINE {
                let is_inside = extent.contains(Extent { addr: self.to.offset(at as u64), len: 1 });
                self.masks[at / 8] &= !(u8::from(!is_inside) << (at % 8));
            }
        }
    }

    /// One of its words, written over an old value.
    pub fn word_over(&self, index: usize, old: [u8; 8]) -> [u8; 8] {
        // Byte `i` keeps bit `i` of the mask, and then becomes all ones if it has that.
        let spread = (u64::from(self.masks[index]) * LOW_BITS) & 0x8040_2010_0804_0201;
        let bits = (high_bits_of_nonzero(spread) >> 7) * 0xff;
        (u64::from_le_bytes(old) & !bits | u64::from_le_bytes(self.words[index]) & bits)
            .to_le_bytes()
    }

    /// The address and value of each byte that it writes.
    pub fn bytes(&self) -> impl Iterator<Item = (DeviceAddr, u8)> {
        let chosen = (0..Self::LINE).filter(|at| self.masks[at / 8] >> (at % 8) & 1 == 1);
        chosen.map(|at| (self.to.offset(at as u64), self.words[at / 8][at % 8]))
    }
}

impl Patches {
    /// Those that one small launch applies, from one of them on.
    pub(crate) fn part(self, first: u64) -> Self {
        let count = (u64::from(self.count) - first).min(Patch::AT_ONCE as u64) as u32;
        Self { from: self.from.offset(first * Patch::BYTES as u64), count, ..self }
    }
}

impl Scan {
    /// Its memory traffic, if it lists so many lines.
    pub fn traffic(&self, listed: u32) -> u64 {
        2 * u64::from(self.tiles) * ScanEntry::TILE + u64::from(listed) * Patch::TRAFFIC
    }
}

impl ChangeList {
    /// The most patches of which a [snapshot](super::Builtin::Snapshot) can be taken.
    pub const SNAPSHOT_LINES: u32 = 128;

    /// The bytes of a list with room for so many patches.
    pub const fn bytes_for(patches: u32) -> u64 {
        ScanSummary::BYTES as u64 + patches as u64 * Patch::BYTES as u64
    }

    /// Where a patch lies.
    pub fn patch(&self, index: u32) -> DeviceAddr {
        self.addr.offset(Self::bytes_for(index))
    }
}

impl ScanSummary {
    /// The size of one in GPU memory.
    pub const BYTES: usize = 16;

    /// Its fields in order, little-endian, with 32 bits for each of the first two.
    pub fn encode(&self) -> [u8; Self::BYTES] {
        let low = u128::from(self.count) | u128::from(self.is_snapshot) << 32;
        (low | u128::from(self.conflict) << 64).to_le_bytes()
    }

    /// The inverse of [`encode`](Self::encode).
    pub fn decode(bytes: &[u8; Self::BYTES]) -> Self {
        let all = u128::from_le_bytes(*bytes);
        Self {
            count: all as u32,
            is_snapshot: (all >> 32) as u32 != 0,
            conflict: (all >> 64) as u64,
        }
    }
}

impl ScanEntry {
    /// The size of one in GPU memory.
    pub const BYTES: usize = 32;
    /// Where its length lies. A zero there takes it out of its table.
    pub const LEN_AT: u64 = 8;
    /// A scan deals its work out in *tiles* of this size, counted from an entry's first line.
    pub const TILE: u64 = 16 << 10;

    /// Marks a shadow as digests. No GPU has an address with this bit.
    const DIGESTS: u64 = 1 << 63;

    /// For whole lines whose changes need only be noticed. In place of a shadow it has an aligned word for
    /// each tile, with its [`digest`](Self::digest). A changed tile is listed as one patch of that word. A
    /// scan that updates shadows, and has room to list nothing, updates all those words.
    pub fn with_digests(extent: Extent, digests: DeviceAddr, first_tile: u64) -> Self {
        Self { extent, shadow: DeviceAddr(digests.0 | Self::DIGESTS), first_tile }
    }

    /// Where those words lie, if it has them.
    pub fn digests(&self) -> Option<DeviceAddr> {
        (self.shadow.0 & Self::DIGESTS != 0).then_some(DeviceAddr(self.shadow.0 ^ Self::DIGESTS))
    }

    /// That of the bytes at an address. Any change to one word changes it, and so do all but about one
    /// in 2^64 of the others, unless they are chosen for that.
    pub fn digest(start: DeviceAddr, bytes: &[u8]) -> u64 {
        let mix = |(index, word): (usize, &[u8; 8])| {
            let place = start.offset(8 * index as u64).0.wrapping_mul(0x9e37_79b9_7f4a_7c15);
            let round = |word: u64| (word ^ word >> 32).wrapping_mul(0xd6e8_feb8_6659_fd93);
            let word = round(round(u64::from_le_bytes(*word).wrapping_add(place)));
            word ^ word >> 32
        };
        bytes.as_chunks().0.iter().enumerate().map(mix).fold(0, |all, it| all ^ it)
    }

    /// The tiles that it takes.
    pub fn tiles(&self) -> u64 {
        (self.extent.addr.0 % Patch::LINE as u64 + self.extent.len).div_ceil(Self::TILE)
    }

    /// Its fields in order, each in 64 bits, little-endian.
    pub fn encode(&self) -> [u8; Self::BYTES] {
        let fields = [self.extent.addr.0, self.extent.len, self.shadow.0, self.first_tile];
        std::array::from_fn(|at| fields[at / 8].to_le_bytes()[at % 8])
    }

    /// The inverse of [`encode`](Self::encode).
    pub fn decode(bytes: &[u8; Self::BYTES]) -> Self {
        let field = |index: usize| u64::from_le_bytes(bytes.as_chunks().0[index]);
        let extent = Extent { addr: DeviceAddr(field(0)), len: field(1) };
        Self { extent, shadow: DeviceAddr(field(2)), first_tile: field(3) }
    }
}

/// A bit for each byte in which two words differ.
pub fn differing_bytes(one: [u8; 8], other: [u8; 8]) -> u8 {
    let difference = u64::from_le_bytes(one) ^ u64::from_le_bytes(other);
    ((high_bits_of_nonzero(difference) >> 7).wrapping_mul(0x0102_0408_1020_4080) >> 56) as u8
}

const LOW_BITS: u64 = u64::MAX / 0xff;

/// The top bit of each byte that is not zero.
fn high_bits_of_nonzero(word: u64) -> u64 {
    let low = 0x7f * LOW_BITS;
    (((word & low) + low) | word) & !low
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_patch_has_exactly_the_bytes_that_differ() {
        for mask in 0..=u8::MAX {
            let new = std::array::from_fn(|at| 0x5a ^ (mask >> (at % 8) & 1) << (at % 7 + 1));
            let patch = Patch::between(DeviceAddr(0), DeviceAddr(0), &[0x5a; Patch::LINE], &new);
            assert_eq!(patch.masks, [mask; Patch::WORDS]);
            let expected = std::array::from_fn(|at| if mask >> at & 1 == 1 { new[at] } else { 7 });
            assert_eq!(patch.word_over(0, [7; 8]), expected);
        }
    }
}
