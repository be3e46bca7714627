//! The addresses that the program has reserved, and what it has mapped at them.

use std::collections::{BTreeMap, HashMap};

use evenbeat_core::device::{DeviceAddr, Extent};
use evenbeat_guest::{GpuId, Process};

use crate::ffi::{Handle, Ptr, require};
use crate::status::{Error, Result};

#[derive(Default)]
pub struct VirtualMemory {
    /// Each range, by its start, with the allocation that it lies in.
    pub(crate) reserved: BTreeMap<Ptr, (Extent, DeviceAddr)>,
    pub(crate) mappings: BTreeMap<DeviceAddr, Mapping>,
    pub(crate) backings: HashMap<Handle, Backing>,
}

pub(crate) struct Mapping {
    pub(crate) len: u64,
    pub(crate) backing: Handle,
    pub(crate) access: u32,
}

/// What a handle from `hipMemCreate` names.
pub(crate) struct Backing {
    pub(crate) gpu: GpuId,
    pub(crate) len: u64,
    pub(crate) properties: Properties,
    /// The program's references, its mapping left out.
    pub(crate) references: u64,
    pub(crate) mapped: bool,
    /// Where its bytes are kept while it is not mapped, once it has been.
    pub(crate) kept: Option<DeviceAddr>,
}

/// `CUmemAllocationProp`, and `hipMemAllocationProp`, whose fields had another order before ROCm
/// 5.3.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Properties(pub(crate) [u32; 8]);

impl VirtualMemory {
    /// Whether a pointer starts a reservation, which only
    /// [`address_free`](crate::virtual_memory::address_free) may free.
    pub fn holds(&self, ptr: Ptr) -> bool {
        self.reserved.contains_key(&ptr)
    }

    /// Whether a pointer lies in a reservation.
    pub(crate) fn is_reserved(&self, ptr: Ptr) -> bool {
        let before = self.reserved.range(..=ptr).next_back();
        before.is_some_and(|(start, (extent, _))| ((ptr.0 - start.0) as u64) < extent.len)
    }

    /// The mapping that a pointer lies in.
    pub fn range_of(&self, ptr: Ptr) -> Option<Extent> {
        let (&addr, mapping) = self.mappings.range(..=ptr.addr().ok()?).next_back()?;
        (ptr.0 as u64 - addr.0 < mapping.len).then_some(Extent { addr, len: mapping.len })
    }

    /// Forgets all that is on a GPU, whose memory the caller then frees.
    pub fn forget(&mut self, process: &Process, gpu: GpuId) {
        let elsewhere = |addr| !process.gpu(gpu).arena.contains(Extent { addr, len: 1 });
        self.reserved.retain(|_, (extent, _)| elsewhere(extent.addr));
        self.mappings.retain(|&addr, _| elsewhere(addr));
        self.backings.retain(|_, backing| backing.gpu != gpu);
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
