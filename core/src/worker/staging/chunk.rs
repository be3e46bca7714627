//! What one record down carries.

use crate::record::Header;
use crate::worker::layout::Slot;

/// A stretch of a slot on its way to the client or to another GPU. The default is cover.
#[derive(Clone, Copy, Default)]
pub(in crate::worker) struct DownloadChunk {
    pub(in crate::worker) header: Header,
    /// The slot, if this is the last of it.
    pub(super) empties: Option<Slot>,
    /// If it is speculative, the number of the last copy of the status block that was sealed before
    /// it.
    pub(in crate::worker) speculated_after: Option<u64>,
}
