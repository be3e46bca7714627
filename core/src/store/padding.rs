//! The sizes that a pack can have, and what the choice of one leaks.

use std::iter::successors;

/// A pack is sealed in blocks of this size, each with its number as its nonce.
pub const BLOCK_BYTES: u64 = 1 << 20;
const FEWEST_SLOTS: u32 = 64;

/// The public size of a pack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Padded {
    pub(super) bytes: u64,
    pub(super) slots: u32,
}

/// What a session has added to its stores, as their servers' disks will show it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Growth {
    /// The padded sizes of its packs.
    pub bytes: u64,
    /// The most that those sizes can have leaked.
    pub bits: f64,
    /// Whether a store that grew had nothing before.
    pub was_cold: bool,
}

impl Padded {
    /// For some objects, unless there are none.
    pub(super) fn of(bytes: u64, objects: u32) -> Option<Self> {
        let bytes = byte_steps().find(|&step| step >= bytes).filter(|_| objects > 0)?;
        Some(Self { bytes, slots: objects.max(FEWEST_SLOTS).checked_next_power_of_two()? })
    }
}

impl Growth {
    /// For a store that gets some objects. The bound counts every smaller pack, and none at all.
    pub(crate) fn of(bytes: u64, objects: u32, was_cold: bool) -> Self {
        Padded::of(bytes, objects).map_or_else(Self::default, |Padded { bytes, slots }| {
            let sizes = byte_steps().take_while(|&step| step <= bytes).count() as u32;
            let counts = (slots / FEWEST_SLOTS).ilog2() + 1;
            Self { bytes, bits: f64::from(sizes * counts + 1).log2(), was_cold }
        })
    }

    /// That of two stores.
    pub(crate) fn plus(self, other: Self) -> Self {
        Self {
            bytes: self.bytes + other.bytes,
            bits: self.bits + other.bits,
            was_cold: self.was_cold || other.was_cold,
        }
    }
}

/// The largest size of a pack that is within some bytes, or zero.
pub(super) fn largest_within(bytes: u64) -> u64 {
    byte_steps().take_while(|&step| step <= bytes).last().unwrap_or(0)
}

/// Whole blocks, in four steps to a doubling. So padding adds at most a block or a quarter.
fn byte_steps() -> impl Iterator<Item = u64> {
    successors(Some(BLOCK_BYTES), |step| {
        step.checked_add(((1 << step.ilog2()) / 4).max(BLOCK_BYTES))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_rise_by_quarters_and_the_bound_counts_them() {
        let steps: Vec<_> = byte_steps().take(13).map(|bytes| bytes >> 20).collect();
        assert_eq!(steps, [1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20]);
        assert_eq!(Padded::of((4 << 30) + 1, 65), Some(Padded { bytes: 5 << 30, slots: 128 }));
        assert_eq!([Padded::of(5, 0), Padded::of(u64::MAX, 1), Padded::of(5, u32::MAX)], [None; 3]);
        assert_eq!([largest_within(9 << 20), largest_within(5)], [8 << 20, 0]);
        let bits = |bytes, objects| Growth::of(bytes, objects, false).bits;
        assert_eq!([bits(0, 0), bits(1, 1), bits(5 << 20, 200)], [0.0, 1.0, 4.0]);
    }
}
