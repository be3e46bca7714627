//! Where a flow's records come from and go to. The client and the server each implement both.

use std::time::Instant;

use evenbeat_core::failure::Failure;
use evenbeat_core::flow::Arrival;
use evenbeat_core::record::Header;

/// Where a flow's records come from.
pub(crate) trait Source: Send {
    /// In a mode without padding, returns once there is content, or at the deadline.
    fn wait(&mut self, deadline: Instant);

    /// The next record, not yet sealed. If none can be had by the deadline, it is cover.
    fn next(&mut self, deadline: Instant) -> (Header, &mut [u8]);

    /// That record is no longer needed.
    fn sent(&mut self) {}
}

/// Where a flow's records go. It never waits for the program or the GPU.
pub(crate) trait Sink: Send {
    /// Room for the flow's largest record.
    fn room(&mut self) -> &mut [u8];

    /// The front of that room holds a verified record.
    fn accept(&mut self, arrival: Arrival, len: usize) -> Result<(), Failure>;
}
