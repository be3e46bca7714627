//! Pinned memory that has an address on the GPU, but that no kernel has been told of.
//!
//! Most pinned memory only ever serves copies, and coherence would make those slow. So whatever goes
//! to the GPU is searched for pointers into such buffers, and only one that is named is woken.

use std::collections::{BTreeMap, BTreeSet};
use std::slice;
use std::sync::Mutex;

use evenbeat_core::device::{DeviceAddr, Extent, Region};
use memchr::memmem::Finder;

use crate::address_space::pointer;
use crate::lock;

/// The length of each buffer. No other lock is taken under this one.
#[derive(Default)]
pub(crate) struct Dormant(Mutex<BTreeMap<DeviceAddr, u64>>);

impl Dormant {
    pub(crate) fn insert(&self, extent: Extent) {
        lock(&self.0).insert(extent.addr, extent.len);
    }

    pub(crate) fn remove(&self, addr: DeviceAddr) {
        lock(&self.0).remove(&addr);
    }

    pub(crate) fn get(&self, addr: DeviceAddr) -> Option<Extent> {
        lock(&self.0).get(&addr).map(|&len| Extent { addr, len })
    }

    pub(crate) fn is_empty(&self) -> bool {
        lock(&self.0).is_empty()
    }

    /// The buffers that any eight bytes in a row point to the start of, or that aligned ones point
    /// into or to the end of. Arrays of small integers are full of unaligned look-alikes.
    pub(crate) fn named_in(&self, bytes: &[u8]) -> Vec<DeviceAddr> {
        let all = lock(&self.0);
        let (Some((first, _)), Some((last, len))) = (all.first_key_value(), all.last_key_value())
        else {
            return Vec::new();
        };
        let mut named = BTreeSet::new();
        // The pointers have few upper halves, and a search for one is fast.
        for upper in first.0 >> 32..=(last.0 + len) >> 32 {
            let needle = (upper as u32).to_le_bytes();
            let (finder, mut rest) = (Finder::new(&needle), bytes);
            while let Some(at) = rest.get(4..).and_then(|uppers| finder.find(uppers)) {
                let lower = u32::from_le_bytes([0, 1, 2, 3].map(|i| rest[at + i]));
                let addr = DeviceAddr(upper << 32 | u64::from(lower));
                let aligned = rest[at..].as_ptr().addr().is_multiple_of(4);
                if (first.0..=last.0 + len).contains(&addr.0)
                    && let Some((&start, &len)) = all.range(..=addr).next_back()
                    && addr.0 - start.0 <= if aligned { len } else { 0 }
                {
                    named.insert(start);
                }
                rest = &rest[at + 1..];
            }
        }
        named.into_iter().collect()
    }

    /// # Safety
    ///
    /// The region is readable host memory.
    pub(crate) unsafe fn named_in_region(&self, region: Region) -> Vec<DeviceAddr> {
        if self.is_empty() {
            return Vec::new();
        }
        let rows = region.runs(0, region.bytes());
        // SAFETY: the caller's promise.
        let rows =
            rows.map(|row| unsafe { slice::from_raw_parts(pointer(row.addr), row.len as usize) });
        rows.flat_map(|row| self.named_in(row)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[repr(align(8))]
    struct Aligned([u8; 20]);

    #[test]
    fn a_start_is_found_at_any_offset_and_the_rest_of_a_buffer_at_aligned_ones() {
        // The buffer straddles two upper halves.
        let (dormant, addr) = (Dormant::default(), DeviceAddr((0x7f01 << 32) - 100));
        dormant.insert(Extent { addr, len: 200 });
        for at in 0..=12 {
            let inner = at % 4 == 0;
            for (offset, found) in
                [(-1, false), (0, true), (150, inner), (200, inner), (201, false)]
            {
                let mut bytes = Aligned([0; 20]);
                bytes.0[at..at + 8]
                    .copy_from_slice(&addr.0.wrapping_add_signed(offset).to_le_bytes());
                assert_eq!(
                    dormant.named_in(&bytes.0),
                    found.then_some(addr).as_slice(),
                    "{at} {offset}"
                );
            }
        }
    }
}
