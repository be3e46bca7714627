//! What the engines work on.

use evenbeat_core::device::HostBuffers;

use super::hostcall::HostcallServer;
use crate::Machine;

pub struct Hardware {
    pub machine: Machine,
    pub host: HostcallServer,
    pub buffers: HostBuffers,
}
