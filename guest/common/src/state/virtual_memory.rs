//! The addresses that the program has reserved, and what it has mapped at them.

use std::collections::{BTreeMap, HashMap};

use evenbeat_core::device::{DeviceAddr, Extent};
use evenbeat_guest::{Access, GpuId};

use crate::ffi::{Handle, Ptr, require};
use crate::status::{Error, Result};

#[derive(Default)]
pub struct VirtualMemory {
    pub(crate) reserved: BTreeMap<DeviceAddr, Reservation>,
    pub(crate) mappings: BTreeMap<DeviceAddr, Mapping>,
    pub(crate) backings: HashMap<Handle, Backing>,
    /// The handles whose bytes lie at reserved addresses, mapped or not.
    pub(crate) residents: BTreeMap<DeviceAddr, Handle>,
    /// No two overlap.
    pub(crate) guards: BTreeMap<DeviceAddr, Guard>,
    /// For each GPU, the bytes of the handles that have no place yet.
    pub(crate) unplaced: HashMap<GpuId, u64>,
}

#[derive(Clone, Copy)]
pub(crate) struct Reservation {
    pub(crate) extent: Extent,
    /// The allocation that it lies in, unless pages are moved to it.
    pub(crate) allocation: Option<(GpuId, DeviceAddr)>,
}

pub(crate) struct Mapping {
    pub(crate) len: u64,
    pub(crate) backing: Handle,
    pub(crate) access: Access,
    /// Whether its handle's bytes are there, and are to stay.
    pub(crate) is_ready: bool,
}

/// Reserved addresses at which a kernel's write is found.
pub(crate) struct Guard {
    pub(crate) gpu: GpuId,
    pub(crate) range: Extent,
    pub(crate) shadow: DeviceAddr,
}

/// What a handle from `hipMemCreate` names.
#[derive(Clone, Copy)]
pub(crate) struct Backing {
    pub(crate) gpu: GpuId,
    pub(crate) len: u64,
    pub(crate) properties: Properties,
    /// The program's references, its mapping left out.
    pub(crate) references: u64,
    pub(crate) mapped: bool,
    /// Whether it has ever had access, so that the program may know what it holds.
    pub(crate) has_bytes: bool,
    pub(crate) place: Place,
}

/// Where a handle's bytes are.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Place {
    /// It has none yet.
    Nowhere,
    /// Where it is mapped, or was last.
    Reserved(DeviceAddr),
    /// In an allocation of their own, since that place was needed.
    Kept(DeviceAddr),
}

/// `CUmemAllocationProp`, and `hipMemAllocationProp`, whose fields had another order before ROCm
/// 5.3.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Properties(pub(crate) [u32; 8]);

impl VirtualMemory {
    /// Whether a pointer lies in a reservation, which only
    /// [`address_free`](crate::virtual_memory::address_free) may free.
    pub fn holds(&self, ptr: Ptr) -> bool {
        ptr.addr().is_ok_and(|addr| self.reservation_at(addr).is_some())
    }

    /// The mapping that a pointer lies in.
    pub fn range_of(&self, ptr: Ptr) -> Option<Extent> {
        let (&addr, mapping) = self.mappings.range(..=ptr.addr().ok()?).next_back()?;
        (ptr.0 as u64 - addr.0 < mapping.len).then_some(Extent { addr, len: mapping.len })
    }

    pub(crate) fn reservation_at(&self, addr: DeviceAddr) -> Option<Reservation> {
        let (_, &before) = self.reserved.range(..=addr).next_back()?;
        before.extent.contains(Extent { addr, len: 1 }).then_some(before)
    }

    /// Whether pages are moved to an address.
    pub(crate) fn is_paged(&self, addr: DeviceAddr) -> bool {
        self.reservation_at(addr).is_some_and(|it| it.allocation.is_none())
    }

    pub(crate) fn backing(&mut self, handle: Handle) -> Result<&mut Backing> {
        self.backings.get_mut(&handle).filter(|it| it.references > 0).ok_or(Error::InvalidValue)
    }

    pub(crate) fn mapping_at(&self, ptr: Ptr) -> Result<&Mapping> {
        Ok(&self.mappings[&self.range_of(ptr).ok_or(Error::InvalidValue)?.addr])
    }

    pub(crate) fn is_vacant(&self, extent: Extent) -> bool {
        let last = self.mappings.range(..extent.addr.offset(extent.len)).next_back();
        last.is_none_or(|(start, mapping)| start.offset(mapping.len) <= extent.addr)
    }

    /// The handles with bytes in a range.
    pub(crate) fn residents_in(&self, extent: Extent) -> Vec<Handle> {
        let before_end = self.residents.range(..extent.addr.offset(extent.len)).rev();
        let inside =
            before_end.take_while(|(at, it)| at.offset(self.backings[it].len) > extent.addr);
        inside.map(|(_, &handle)| handle).collect()
    }

    /// Notes where a handle's bytes are now.
    pub(crate) fn set_place(&mut self, handle: Handle, place: Place) {
        let Some(backing) = self.backings.get_mut(&handle) else { return };
        let unplaced = self.unplaced.entry(backing.gpu).or_default();
        match std::mem::replace(&mut backing.place, place) {
            Place::Nowhere => *unplaced -= backing.len,
            Place::Reserved(addr) => _ = self.residents.remove(&addr),
            Place::Kept(_) => {}
        }
        match place {
            Place::Nowhere => *unplaced += backing.len,
            Place::Reserved(addr) => _ = self.residents.insert(addr, handle),
            Place::Kept(_) => {}
        }
    }

    /// The starts of the mappings that cover a range exactly.
    pub(crate) fn covering(&self, ptr: Ptr, len: u64) -> Result<Vec<DeviceAddr>> {
        let start = ptr.addr()?;
        let mut covered = 0;
        let mut starts = Vec::new();
        while covered < len {
            starts.push(start.offset(covered));
            covered += self.mappings.get(&start.offset(covered)).ok_or(Error::InvalidValue)?.len;
        }
        require(len > 0 && covered == len).map(|()| starts)
    }
}
