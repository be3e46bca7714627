//! Memory of the program's that loom watches.

use evenbeat_core::device::Region;
use evenbeat_loom::{BufferPool, OutgoingBuffer};

use crate::channel::{Role, Transfer};
use crate::os::address_space::address;

/// It lies in a pool of its own, since loom is shown every access to one of those.
pub struct ProgramMemory(OutgoingBuffer);

impl ProgramMemory {
    pub fn new(len: usize) -> Self {
        Self(BufferPool::outgoing(&[len]).unwrap().2.remove(0))
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        self.0.as_mut()
    }

    /// A transfer of all of it. The model must keep the memory until the service thread has ended.
    pub fn transfer(&mut self, role: Role) -> Transfer {
        let bytes = self.bytes();
        let region = Region::linear(address(bytes.as_mut_ptr()), bytes.len() as u64);
        // SAFETY: see above. Loom fails a model that touches the memory while the transfer does.
        unsafe { Transfer::new(region, role) }
    }
}
