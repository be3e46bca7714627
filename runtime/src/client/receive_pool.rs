//! The buffers that one connection's records arrive in. Their content is lent on, not copied.
//!
//! Every record takes the next free buffer in turn, and cover does too. If cover reused one buffer,
//! that buffer would stay in the cache, so cover would be read sooner than content. The kernel
//! acknowledges a record once it has been read, and the wire would show the difference.

use evenbeat_core::bulk::{Bulk, Slab};
use evenbeat_ipc::OutgoingBuffer;

use super::sync::{BufferArc, lend};

pub(super) struct ReceivePool {
    buffers: Vec<BufferArc<OutgoingBuffer>>,
    /// The buffer that the next record goes in. It is never lent out.
    current: usize,
    copies: Slab,
}

impl ReceivePool {
    /// It needs at least one buffer.
    pub(super) fn new(buffers: Vec<OutgoingBuffer>) -> Self {
        let buffers = buffers.into_iter().map(BufferArc::new).collect();
        Self { buffers, current: 0, copies: Slab::default() }
    }

    /// The buffer to fill next.
    pub(super) fn room(&mut self) -> &mut [u8] {
        BufferArc::get_mut(&mut self.buffers[self.current]).expect("this one is not lent").as_mut()
    }

    /// Gives out the `len` bytes of that buffer from `start`, and moves on to the next free buffer.
    /// If there is none it gives a copy, and keeps this buffer for the next record.
    pub(super) fn lend(&mut self, start: usize, len: usize) -> Bulk {
        let full = self.current;
        let range = start..start + len;
        let mut others = (full + 1..self.buffers.len()).chain(0..full);
        let is_free = |&at: &usize| BufferArc::get_mut(&mut self.buffers[at]).is_some();
        let Some(next) = others.find(is_free) else {
            return self.copies.copy(&(*self.buffers[full]).as_ref()[range]).into();
        };
        self.current = next;
        lend(self.buffers[full].clone(), range)
    }
}
