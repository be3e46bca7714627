//! What the engines work on.

use evenbeat_core::device::HostBuffers;

use super::hostcall::HostcallServer;
use crate::Machine;

pub struct Hardware {
    pub machine: Machine,
    pub host: HostcallServer,
    pub buffers: HostBuffers,
    /// When each timed fence was last reached, by the GPU's timer.
    pub fence_times: Vec<u64>,
}
