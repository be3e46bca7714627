//! The GPUs of a session.

use evenbeat_core::device::{DeviceInfo, GpuId};

/// What the client said of each GPU when the process attached.
pub(crate) struct Gpus(pub(crate) Vec<DeviceInfo>);

impl Gpus {
    pub(crate) fn all(&self) -> &[DeviceInfo] {
        &self.0
    }

    /// The GPU must be one of the session's.
    pub(crate) fn get(&self, gpu: GpuId) -> &DeviceInfo {
        &self.0[gpu.index()]
    }
}
