//! The access that a program has given GPUs to its memory, which its copies and fills must keep to.

use std::collections::BTreeMap;
use std::fmt;

use evenbeat_core::device::{DeviceAddr, Extent, Region};

/// What may be done with some memory. Each allows all that the ones before it do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    /// Nothing.
    None,
    /// Reading.
    Read,
    /// Reading and writing.
    Write,
}

/// Each address at which the access changes. Where nothing has been set, all is allowed.
#[derive(Default)]
pub(crate) struct AccessMap(BTreeMap<DeviceAddr, Access>);

impl fmt::Display for Access {
    /// The words follow "memory".
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::None => {
                "that is not mapped, or has no access from hipMemSetAccess or cuMemSetAccess"
            }
            Self::Read => "that the program has made read-only",
            Self::Write => "that may be written",
        })
    }
}

impl AccessMap {
    pub(crate) fn set(&mut self, range: Extent, access: Access) {
        let end = range.addr.offset(range.len);
        let after = self.at(end);
        self.0.extract_if(range.addr..=end, |_, _| true).for_each(drop);
        for (addr, access) in [(range.addr, access), (end, after)] {
            if self.at(addr) != access {
                self.0.insert(addr, access);
            }
        }
    }

    pub(crate) fn at(&self, addr: DeviceAddr) -> Access {
        self.0.range(..=addr).next_back().map_or(Access::Write, |(_, &access)| access)
    }

    /// The first byte of a region that lacks some access, and what it has.
    pub(crate) fn lack(&self, region: Region, needed: Access) -> Option<(DeviceAddr, Access)> {
        let in_run = |Extent { addr, len }| {
            let changes = self.0.range(addr..addr.offset(len)).map(|(&at, &access)| (at, access));
            [(addr, self.at(addr))].into_iter().chain(changes).find(|it| it.1 < needed)
        };
        in_run(region.span().filter(|span| span.len > 0)?)?;
        region.runs(0, region.bytes()).find_map(in_run)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_pair_of_ranges_leaves_each_byte_its_latest_access() {
        let ranges = (0..6).flat_map(|start| (start + 1..7).map(move |end| start..end));
        let all = [Access::None, Access::Read, Access::Write];
        let steps: Vec<_> = ranges.flat_map(|range| all.map(|it| (range.clone(), it))).collect();
        for pair in steps.iter().flat_map(|first| steps.iter().map(move |next| [first, next])) {
            let mut map = AccessMap::default();
            let mut bytes = [Access::Write; 8];
            for (range, access) in pair {
                let addr = DeviceAddr(range.start as u64);
                map.set(Extent { addr, len: range.len() as u64 }, *access);
                bytes[range.clone()].fill(*access);
            }
            assert_eq!(std::array::from_fn(|at| map.at(DeviceAddr(at as u64))), bytes, "{pair:?}");
            assert_eq!(map.0.is_empty(), bytes == [Access::Write; 8], "{pair:?}");
            let rows = Region { height: 3, row_pitch: 2, ..Region::linear(DeviceAddr(1), 1) };
            let first = [1, 3, 5].into_iter().find(|&at| bytes[at] < Access::Write);
            let wanted = first.map(|at| (DeviceAddr(at as u64), bytes[at]));
            assert_eq!(map.lack(rows, Access::Write), wanted, "{pair:?}");
        }
    }
}
