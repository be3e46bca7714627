//! What a GPU is said to be: the server's answers, less what a session does not offer.

use evenbeat_guest::GpuId;
use evenbeat_guest_common::ffi::{Out, require, require_or};
use evenbeat_guest_common::status::{Error, Result};

use crate::runtime::Runtime;

const MULTIPROCESSOR_COUNT: u32 = 16;
const PCI_BUS_ID: u32 = 33;
const COMPUTE_CAPABILITY_MAJOR: u32 = 75;
const COMPUTE_CAPABILITY_MINOR: u32 = 76;
/// The attributes that are zero in a session, by their numbers in `CUdevice_attribute`.
const ZERO: [&[u32]; 6] = [
    // The server's machine: its compute mode, PCI place, MPS and NUMA node.
    &[20, 34, 50, 133, 134],
    // Kernels that use the host's pageable memory or its addresses, and atomics across the bus.
    &[86, 88, 91, 100, 101, 147],
    // Handles for other processes and devices.
    &[103, 110, 114, 116, 117, 119, 124, 128, 146],
    // Launches on several GPUs, multicast, and flushing peers' writes.
    &[96, 98, 132],
    // Compressed memory, arrays, and the engine that decompresses.
    &[107, 112, 121, 136, 137],
    // Pools and virtual memory on the host.
    &[141, 142, 143, 144, 145],
];

impl Runtime {
    pub fn attribute(&self, gpu: GpuId, attribute: u32) -> Result<i32> {
        let info = self.process.gpu(gpu);
        let servers = info.nvidia.attribute(attribute).ok_or(Error::InvalidValue)?;
        Ok(match attribute {
            MULTIPROCESSOR_COUNT => info.compute_units as i32,
            PCI_BUS_ID => gpu.0.into(),
            _ if ZERO.iter().any(|group| group.contains(&attribute)) => 0,
            _ => servers,
        })
    }

    pub fn capability(&self, gpu: GpuId) -> Result<[i32; 2]> {
        let major = self.attribute(gpu, COMPUTE_CAPABILITY_MAJOR)?;
        Ok([major, self.attribute(gpu, COMPUTE_CAPABILITY_MINOR)?])
    }
}

pub fn get_count(rt: &Runtime, count: Out<i32>) -> Result {
    count.set(rt.gpus().count() as i32)
}

pub fn get_attribute(rt: &Runtime, value: Out<i32>, attribute: u32, device: i32) -> Result {
    value.set(rt.attribute(rt.gpu(device)?, attribute)?)
}

pub fn get_capability(rt: &Runtime, major: Out<i32>, minor: Out<i32>, device: i32) -> Result {
    let capability = rt.capability(rt.gpu(device)?)?;
    major.set(capability[0]).and(minor.set(capability[1]))
}

/// Every attribute of a pair is zero, since no kernel reaches another GPU.
pub fn get_peer_attribute(
    rt: &Runtime,
    value: Out<i32>,
    attribute: u32,
    from: i32,
    to: i32,
) -> Result {
    require_or(rt.gpu(from)? != rt.gpu(to)?, Error::InvalidDevice)?;
    require((1..=5).contains(&attribute)).and_then(|()| value.set(0))
}

/// No context can be held to some of the units.
pub fn has_affinity(rt: &Runtime, has: Out<i32>, _kind: u32, device: i32) -> Result {
    rt.gpu(device).and_then(|_| has.set(0))
}
