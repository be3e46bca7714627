//! GPU memory and pinned memory.

use std::ffi::c_void;
use std::ptr::{NonNull, null_mut};

use evenbeat_core::device::{DeviceAddr, DeviceError};

use crate::runtime::{Runtime, call};
use crate::{info, sys};

/// Memory of either kind, which is freed when this is dropped.
pub struct Memory {
    hip: &'static Runtime,
    addr: *mut c_void,
    kind: Kind,
}

enum Kind {
    Pinned,
    Gpu,
    /// A range of addresses, and how far we have come in putting memory behind it.
    AtAddress {
        len: usize,
        allocation: Option<sys::Allocation>,
        mapped: bool,
    },
}

impl Memory {
    pub fn pinned(hip: &'static Runtime, len: usize) -> Result<Self, DeviceError> {
        let mut addr = null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { call!(hip, hipHostMalloc(&mut addr, len, 0)) }?;
        Ok(Self { hip, addr, kind: Kind::Pinned })
    }

    pub fn on_gpu(hip: &'static Runtime, len: usize) -> Result<Self, DeviceError> {
        let mut addr = null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { call!(hip, hipMalloc(&mut addr, len)) }?;
        Ok(Self { hip, addr, kind: Kind::Gpu })
    }

    /// GPU memory at an address, if the runtime can choose addresses and that one is free.
    pub fn at_address(
        hip: &'static Runtime,
        gpu: i32,
        wanted: DeviceAddr,
        len: usize,
    ) -> Option<Self> {
        info::attribute(hip, gpu, sys::VIRTUAL_MEMORY).ok().filter(|&has| has != 0)?;
        let location = sys::Location { kind: sys::ON_DEVICE, id: gpu };
        let kind =
            sys::AllocationKind { kind: sys::PINNED, shareable_as: 0, location, unused: [0; 2] };
        let access = sys::Access { location, flags: sys::READ_WRITE };
        let hint = wanted.0 as *mut c_void;
        let mut granule = 0;
        let mut addr = null_mut();
        let mut allocation = sys::Allocation::default();
        let done = |status| (status == sys::SUCCESS).then_some(());
        // SAFETY: the pointers are to locals, and we map only the range that we reserved.
        unsafe {
            done((hip.hipMemGetAllocationGranularity)(&mut granule, &kind, sys::LEAST_GRANULE))?;
            let len = len.checked_next_multiple_of(granule)?;
            let reserved = |allocation, mapped| Kind::AtAddress { len, allocation, mapped };
            done((hip.hipMemAddressReserve)(&mut addr, len, 0, hint, 0))?;
            let mut memory = Self { hip, addr, kind: reserved(None, false) };
            (addr == hint).then_some(())?;
            done((hip.hipMemCreate)(&mut allocation, len, &kind, 0))?;
            memory.kind = reserved(Some(allocation), false);
            done((hip.hipMemMap)(addr, len, 0, allocation, 0))?;
            // The runtime does not report a mapping that failed, and crashes on unmapping it.
            done((hip.hipMemSetAccess)(addr, len, &access, 1))?;
            memory.kind = reserved(Some(allocation), true);
            Some(memory)
        }
    }

    pub fn gpu_addr(&self) -> DeviceAddr {
        DeviceAddr(self.addr as u64)
    }

    pub fn host_addr(&self) -> Option<NonNull<u8>> {
        NonNull::new(self.addr.cast())
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        let Self { hip, addr, .. } = *self;
        // SAFETY: each call undoes one that succeeded, and nothing uses the memory any more.
        unsafe {
            match self.kind {
                Kind::Pinned => (hip.hipHostFree)(addr),
                Kind::Gpu => (hip.hipFree)(addr),
                Kind::AtAddress { len, allocation, mapped } => {
                    if mapped {
                        (hip.hipMemUnmap)(addr, len);
                    }
                    if let Some(allocation) = allocation {
                        (hip.hipMemRelease)(allocation);
                    }
                    (hip.hipMemAddressFree)(addr, len)
                }
            };
        }
    }
}
