//! GPU memory that can be freed while kernels run. HIP would wait for them.

use std::collections::HashSet;
use std::ffi::c_void;
use std::ptr::null_mut;

use evenbeat_core::device::DeviceError;

use super::runtime::Agents;
use super::sys;
use crate::runtime::Runtime;

/// What it still has is freed when it is dropped.
pub struct GpuPool {
    hsa: Agents,
    pool: sys::Pool,
    blocks: HashSet<u64>,
}

impl GpuPool {
    /// For the GPU that this thread has selected in HIP.
    pub fn new(hip: &'static Runtime) -> Result<Self, DeviceError> {
        let hsa = Agents::find(hip)?;
        Ok(Self { hsa, pool: hsa.gpu_pool()?, blocks: HashSet::new() })
    }

    pub fn allocate(&mut self, bytes: u64) -> Option<u64> {
        let mut addr = null_mut();
        // SAFETY: the pointer is to a local.
        let status = unsafe {
            (self.hsa.hsa_amd_memory_pool_allocate)(self.pool, bytes as usize, 0, &mut addr)
        };
        let addr = Some(addr as u64).filter(|_| status == sys::SUCCESS)?;
        self.blocks.insert(addr);
        Some(addr)
    }

    /// Says whether it had a block there.
    pub fn free(&mut self, addr: u64) -> bool {
        // SAFETY: the block is from this pool, and the host has no reference to it.
        let free = |addr| unsafe { (self.hsa.hsa_amd_memory_pool_free)(addr as *mut c_void) };
        self.blocks.take(&addr).map(free).is_some()
    }
}

impl Drop for GpuPool {
    fn drop(&mut self) {
        for addr in self.blocks.clone() {
            self.free(addr);
        }
    }
}
