//! Allocation within the arena. It happens on the client, so it costs no driver call.

use std::collections::{BTreeMap, BTreeSet};

use crate::device::{DeviceAddr, Extent};
use crate::limits::ALLOCATIONS;

const ALIGNMENT: u64 = 256;

/// A best-fit allocator that merges neighbouring gaps. Each allocation has an owner.
pub struct Arena<O> {
    gaps: BTreeMap<u64, u64>,
    gaps_by_len: BTreeSet<(u64, u64)>,
    allocations: BTreeMap<u64, (u64, O)>,
    free_bytes: u64,
}

impl<O: Copy + PartialEq> Arena<O> {
    /// With all of a range free.
    pub fn new(extent: Extent) -> Self {
        let (gaps, gaps_by_len, allocations) = Default::default();
        let mut arena = Self { gaps, gaps_by_len, allocations, free_bytes: 0 };
        let start = extent.addr.0.checked_next_multiple_of(ALIGNMENT).unwrap_or(u64::MAX);
        let end = extent.addr.0.saturating_add(extent.len) / ALIGNMENT * ALIGNMENT;
        arena.add_gap(start, end.saturating_sub(start));
        arena
    }

    /// The bytes in all gaps.
    pub fn free_bytes(&self) -> u64 {
        self.free_bytes
    }

    /// Takes memory that is aligned to 256 bytes.
    pub fn allocate(&mut self, len: u64, owner: O) -> Option<DeviceAddr> {
        self.allocate_aligned(len, ALIGNMENT, owner)
    }

    /// The same, with an alignment that is a multiple of that.
    pub fn allocate_aligned(&mut self, len: u64, alignment: u64, owner: O) -> Option<DeviceAddr> {
        let len = len.max(1).checked_next_multiple_of(ALIGNMENT)?;
        let fit = |&(gap, start): &(u64, u64)| {
            let addr = start.checked_next_multiple_of(alignment)?;
            (addr - start <= gap - len).then_some((gap, start, addr))
        };
        let found = self.gaps_by_len.range((len, 0)..).find_map(fit);
        let (gap, start, addr) = found.filter(|_| self.allocations.len() < ALLOCATIONS)?;
        self.remove_gap(start, gap);
        self.add_gap(start, addr - start);
        self.add_gap(addr + len, start + gap - addr - len);
        self.allocations.insert(addr, (len, owner));
        Some(DeviceAddr(addr))
    }

    /// Takes a range that is aligned to 256 bytes, if all of it is free.
    pub(crate) fn allocate_at(&mut self, Extent { addr, len }: Extent, owner: O) -> bool {
        let gap = self.gaps.range(..=addr.0).next_back().map(|(&start, &gap)| (start, gap));
        let Some((start, gap)) = gap.filter(|(start, gap)| addr.0 + len <= start + gap) else {
            return false;
        };
        self.remove_gap(start, gap);
        self.add_gap(start, addr.0 - start);
        self.add_gap(addr.0 + len, start + gap - addr.0 - len);
        self.allocations.insert(addr.0, (len, owner));
        true
    }

    /// The free bytes just below an address.
    pub(crate) fn gap_below(&self, DeviceAddr(addr): DeviceAddr) -> u64 {
        let gap = self.gaps.range(..addr).next_back();
        gap.filter(|&(start, len)| start + len == addr).map_or(0, |(_, &len)| len)
    }

    /// The owners of the allocations that touch a range.
    pub(crate) fn owners_in(&self, Extent { addr, len }: Extent) -> impl Iterator<Item = O> {
        let later = self.allocations.range(addr.0..addr.0 + len).map(|(_, &(_, owner))| owner);
        self.owner_at(addr).into_iter().chain(later)
    }

    /// Says whether the owner had an allocation there.
    pub fn free(&mut self, DeviceAddr(addr): DeviceAddr, owner: O) -> bool {
        let Some(&(len, _)) = self.allocations.get(&addr).filter(|(_, holder)| *holder == owner)
        else {
            return false;
        };
        self.allocations.remove(&addr);
        let mut start = addr;
        let mut end = addr + len;
        if let Some((&before, &gap)) =
            self.gaps.range(..addr).next_back().filter(|(at, gap)| *at + *gap == addr)
        {
            self.remove_gap(before, gap);
            start = before;
        }
        if let Some(&gap) = self.gaps.get(&end) {
            self.remove_gap(end, gap);
            end += gap;
        }
        self.add_gap(start, end - start);
        true
    }

    /// The owner and the size of the allocation that starts at an address.
    pub(crate) fn allocation(&self, addr: DeviceAddr) -> Option<(O, u64)> {
        self.allocations.get(&addr.0).map(|&(len, owner)| (owner, len))
    }

    /// Gives that allocation to another owner.
    pub(crate) fn hand_over(&mut self, addr: DeviceAddr, owner: O) {
        self.allocations.entry(addr.0).and_modify(|allocation| allocation.1 = owner);
    }

    pub(crate) fn free_all(&mut self, owner: O) {
        for extent in self.owned_by(owner).collect::<Vec<_>>() {
            self.free(extent.addr, owner);
        }
    }

    pub(crate) fn owned_by(&self, owner: O) -> impl Iterator<Item = Extent> {
        let owned = self.allocations.iter().filter(move |(_, (_, holder))| *holder == owner);
        owned.map(|(&addr, &(len, _))| Extent { addr: DeviceAddr(addr), len })
    }

    pub(crate) fn bytes_by_owner(&self) -> BTreeMap<O, u64>
    where
        O: Ord,
    {
        let mut sums = BTreeMap::new();
        self.allocations.values().for_each(|&(len, owner)| *sums.entry(owner).or_default() += len);
        sums
    }

    /// The owner of the allocation that holds a byte.
    pub(crate) fn owner_at(&self, DeviceAddr(addr): DeviceAddr) -> Option<O> {
        let (start, &(len, owner)) = self.allocations.range(..=addr).next_back()?;
        (addr - start < len).then_some(owner)
    }

    fn add_gap(&mut self, addr: u64, len: u64) {
        if len > 0 {
            self.gaps.insert(addr, len);
            self.gaps_by_len.insert((len, addr));
            self.free_bytes += len;
        }
    }

    fn remove_gap(&mut self, addr: u64, len: u64) {
        self.gaps.remove(&addr);
        self.gaps_by_len.remove(&(len, addr));
        self.free_bytes -= len;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const EXTENT: Extent = Extent { addr: DeviceAddr(1 << 40), len: 1 << 20 };

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: prop::test_runner::RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn allocations_never_overlap_and_gaps_merge(steps in prop::collection::vec((0..200_000u64, any::<bool>()), 1..100)) {
            let mut arena = Arena::new(EXTENT);
            let mut live = Vec::<Extent>::new();
            for (number, frees) in steps {
                if frees && !live.is_empty() {
                    let addr = live.swap_remove(number as usize % live.len()).addr;
                    prop_assert!(!arena.free(addr, 1) && arena.free(addr, 0) && !arena.free(addr, 0), "seed 1");
                } else if let Some(addr) = arena.allocate(number, 0) {
                    let new = Extent { addr, len: number.max(1) };
                    let apart = |old: &Extent| old.addr.0 + old.len <= addr.0 || addr.0 + new.len <= old.addr.0;
                    prop_assert!(EXTENT.contains(new) && addr.0 % ALIGNMENT == 0 && live.iter().all(apart), "seed 1");
                    live.push(new);
                }
            }
            arena.free_all(0);
            prop_assert_eq!(arena.allocate(EXTENT.len + 1, 0), None, "seed 1");
            prop_assert_eq!(arena.allocate(EXTENT.len, 0), Some(EXTENT.addr), "seed 1");
        }
    }

    #[test]
    fn the_count_of_allocations_has_a_ceiling() {
        let mut arena = Arena::new(Extent { len: 1 << 40, ..EXTENT });
        assert_eq!(arena.allocate(u64::MAX, ()), None);
        assert!((0..ALLOCATIONS).all(|_| arena.allocate(1, ()).is_some()));
        assert_eq!(arena.allocate(1, ()), None);
    }
}
