//! Copies between regions of any shape.

use evenbeat_core::device::Region;
use evenbeat_guest::{BufferPos, StreamId, Until};

use crate::runtime::Runtime;
use crate::status::Result;

impl Runtime {
    /// Copies between regions that the program has named.
    pub fn copy(&self, stream: StreamId, to: Region, from: Region, until: Until) -> Result {
        // Whatever the call, neither vendor waits for a copy within a GPU.
        let plain = |side: Region| {
            self.process
                .addresses()
                .locate(side.addr)
                .filter(|it| self.is_plain(it))
                .map(|it| it.buffer.gpu)
        };
        let within = plain(to).is_some_and(|gpu| plain(from) == Some(gpu) && gpu == stream.gpu());
        let until = if within { Until::Enqueued } else { until };
        // SAFETY: the program answers for memory that is in no buffer.
        Ok(unsafe { self.process.copies().copy(stream, to, from, until) }?)
    }

    /// Whether a place is in GPU memory that the program has not asked calls to wait for.
    pub fn is_plain(&self, pos: &BufferPos) -> bool {
        !pos.buffer.kind.is_host() && !self.syncs_memops(pos) && !(self.hooks.syncs_memops)()
    }
}
