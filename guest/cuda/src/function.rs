//! The calls on functions and kernels, and their attributes.

use evenbeat_guest::lock;
use evenbeat_guest_common::ffi::{Handle, Out, Ptr, require};
use evenbeat_guest_common::status::{Error, Result};

use crate::runtime::Runtime;
use crate::state::function::Function;

const MAX_DYNAMIC_SHARED_SIZE_BYTES: u32 = 8;
const PREFERRED_SHARED_MEMORY_CARVEOUT: u32 = 9;
const REQUIRED_CLUSTER_WIDTH: u32 = 11;
const REQUIRED_CLUSTER_DEPTH: u32 = 13;
const NON_PORTABLE_CLUSTER_SIZE_ALLOWED: u32 = 14;
const CLUSTER_SCHEDULING_POLICY_PREFERENCE: u32 = 15;

impl Function {
    /// By the numbers of `CUfunction_attribute`.
    fn attribute(&self, attribute: u32) -> Result<i32> {
        let info = self.kernel.info();
        let settings = self.settings();
        Ok(match attribute {
            0 => info.max_block_threads as i32,
            1 => info.shared_bytes as i32,
            2 => info.nvidia.constant_bytes as i32,
            3 => info.private_bytes as i32,
            4 => info.registers as i32,
            5 | 6 => info.nvidia.versions[attribute as usize - 5] as i32,
            7 => info.nvidia.caches_loads.into(),
            MAX_DYNAMIC_SHARED_SIZE_BYTES => settings.most_shared_bytes as i32,
            PREFERRED_SHARED_MEMORY_CARVEOUT => settings.carveout,
            10 => info.nvidia.needs_cluster.into(),
            REQUIRED_CLUSTER_WIDTH..=REQUIRED_CLUSTER_DEPTH => {
                settings.cluster[(attribute - REQUIRED_CLUSTER_WIDTH) as usize].into()
            }
            NON_PORTABLE_CLUSTER_SIZE_ALLOWED => settings.allows_large_clusters.into(),
            CLUSTER_SCHEDULING_POLICY_PREFERENCE => settings.scheduling,
            _ => return Err(Error::InvalidValue),
        })
    }

    fn set(&self, rt: &Runtime, attribute: u32, value: i32) -> Result {
        let info = self.kernel.info();
        let mut settings = lock(&self.settings);
        let room =
            rt.process.gpu(self.kernel.gpu()).block_shared_bytes.saturating_sub(info.shared_bytes);
        match (attribute, value) {
            (MAX_DYNAMIC_SHARED_SIZE_BYTES, 0..) if value as u32 <= room => {
                settings.most_shared_bytes = value as u32
            }
            (PREFERRED_SHARED_MEMORY_CARVEOUT, -1..=100) => settings.carveout = value,
            (REQUIRED_CLUSTER_WIDTH..=REQUIRED_CLUSTER_DEPTH, 0..=255)
                if info.nvidia.cluster == [0; 3] =>
            {
                settings.cluster[(attribute - REQUIRED_CLUSTER_WIDTH) as usize] = value as u8
            }
            (NON_PORTABLE_CLUSTER_SIZE_ALLOWED, _) => settings.allows_large_clusters = value != 0,
            (CLUSTER_SCHEDULING_POLICY_PREFERENCE, 0..=2) => settings.scheduling = value,
            _ => return Err(Error::InvalidValue),
        }
        Ok(())
    }
}

pub fn get_attribute(rt: &Runtime, value: Out<i32>, attribute: u32, function: Handle) -> Result {
    value.set(rt.function(function, rt.current())?.attribute(attribute)?)
}

pub fn set_attribute(rt: &Runtime, function: Handle, attribute: u32, value: i32) -> Result {
    rt.function(function, rt.current())?.set(rt, attribute, value)
}

pub fn get_kernel_attribute(
    rt: &Runtime,
    value: Out<i32>,
    attribute: u32,
    kernel: Handle,
    device: i32,
) -> Result {
    value.set(rt.function(kernel, rt.gpu(device)?)?.attribute(attribute)?)
}

pub fn set_kernel_attribute(
    rt: &Runtime,
    attribute: u32,
    value: i32,
    kernel: Handle,
    device: i32,
) -> Result {
    rt.function(kernel, rt.gpu(device)?)?.set(rt, attribute, value)
}

/// A preference for the layout of cache or of shared memory, which the server's driver chooses.
pub fn prefer(rt: &Runtime, function: Handle, preference: u32) -> Result {
    load(rt, function).and(require(preference <= 3))
}

pub fn of_kernel(rt: &Runtime, function: Out<Handle>, kernel: Handle) -> Result {
    function.set(rt.function(kernel, rt.current())?.handle)
}

pub fn get_module(rt: &Runtime, module: Out<Handle>, function: Handle) -> Result {
    module.set(rt.function(function, rt.current())?.module)
}

pub fn get_name(rt: &Runtime, name: Out<Ptr>, function: Handle) -> Result {
    name.set(Ptr::of(match rt.library_kernel(function) {
        Ok(named) => named.name.as_ptr(),
        Err(_) => rt.function(function, rt.current())?.name.as_ptr(),
    }))
}

pub fn get_param_info(
    rt: &Runtime,
    function: Handle,
    index: usize,
    offset: Out<u64>,
    size: Out<u64>,
) -> Result {
    let function = rt.function(function, rt.current())?;
    let param = function.kernel.info().params.get(index).ok_or(Error::InvalidValue)?;
    size.set_optional(param.size.into());
    offset.set(param.offset.into())
}

/// A function that has a handle is loaded.
pub fn load(rt: &Runtime, function: Handle) -> Result {
    rt.function(function, rt.current()).map(drop)
}

pub fn is_loaded(rt: &Runtime, state: Out<u32>, function: Handle) -> Result {
    load(rt, function).and_then(|()| state.set(1))
}
