//! The buffers in which one channel's records wait for a process. Their content is lent on, not copied.

use evenbeat_core::bulk::{Bulk, Slab};
use evenbeat_ipc::OutgoingBuffer;

use super::sync::{BufferArc, lend};

pub(super) struct ReceivePool {
    buffers: Vec<BufferArc<OutgoingBuffer>>,
    /// For a few bytes, which must not hold a whole buffer, and for any that find none free.
    copies: Slab,
}

impl ReceivePool {
    pub(super) fn new(buffers: Vec<OutgoingBuffer>) -> Self {
        Self { buffers: buffers.into_iter().map(BufferArc::new).collect(), copies: Slab::default() }
    }

    /// Keeps a record's content.
    pub(super) fn copy(&mut self, content: &[u8]) -> Bulk {
        let buffers = self.buffers.iter_mut().filter(|_| content.len() > Slab::SMALL);
        for buffer in buffers {
            if let Some(free) = BufferArc::get_mut(buffer) {
                free.as_mut()[..content.len()].copy_from_slice(content);
                return lend(buffer.clone(), 0..content.len());
            }
        }
        self.copies.copy(content).into()
    }
}
