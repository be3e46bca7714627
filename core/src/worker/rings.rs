//! How records reach the worker and leave it.

use super::layout::BOUNCE_BUFFERS;
use crate::device::{Direction, LentBuffer};
use crate::params::{Connection, Flow, SessionParams};
use crate::record::HEAD_BYTES;

/// No content is sealed for the client while this many records of its connection are in their ring
/// or with a copy thread. The wire may be slower than the lane, and what has not been sealed can
/// still take turns: a small read then does not wait behind a whole window of another stream's data.
pub(super) const BACKLOG_DOWN: usize = 4;

/// The worker's view of the server's process and of the session's other workers. Each of
/// [`SessionParams::ring_connections`] has a ring of records each way, with their headers in the
/// clear.
///
/// Another process can write a ring's memory at any time. So the worker never holds a reference
/// into one: it copies bytes out, and only then checks them. No method may wait.
pub trait Rings {
    /// Copies bytes of the oldest record for the worker, from `offset` on. Returns how many it
    /// copied, which is less than was asked if the record ends, or `None` if the ring is empty.
    fn read(&mut self, connection: Connection, offset: usize, into: &mut [u8]) -> Option<usize>;

    /// Drops the record that [`read`](Self::read) has just found.
    fn pop(&mut self, connection: Connection);

    /// The records from the worker that are still in their ring.
    fn backlog(&mut self, connection: Connection) -> usize;

    /// Adds a record from the worker, and says whether there was room. The record has its flow's
    /// full size, and its bytes after the body mean nothing.
    fn push(&mut self, connection: Connection, head: &[u8], body: &[u8]) -> bool;

    /// Gives a job to a flow's [copy thread](super::has_copy_thread), which does its jobs in order.
    /// Up, it waits for a record and moves that from the ring into the job. Down, it waits for room
    /// and copies the job into the ring. The worker does not itself read or push such a flow's
    /// records.
    fn start_copy(&mut self, flow: &Flow, job: CopyJob);

    /// The oldest job that a flow's copy thread has finished.
    fn finished_copy(&mut self, flow: &Flow) -> Option<CopyJob>;
}

/// One record on its way to or from a copy thread.
pub struct CopyJob {
    /// Its header, in the clear.
    pub head: [u8; HEAD_BYTES],
    /// Holds the rest of it.
    pub body: LentBuffer,
}

/// The records that a flow's ring must have room for: the window, one of cover, and one being
/// written. Data down for the client needs only the backlog and what is then crossing the bus.
pub fn ring_records(flow: &Flow) -> usize {
    let window = flow.window as usize + 2;
    match (flow.connection, flow.direction) {
        (Connection::Data(_), Direction::Down) => window.min(BACKLOG_DOWN + BOUNCE_BUFFERS),
        _ => window,
    }
}

/// The connection of each data channel: the client's, and then those of the peer channels.
pub(super) fn data_channels(params: &SessionParams) -> impl Iterator<Item = Connection> {
    params.data_connections().chain(params.peer_channels().map(Connection::PeerData))
}
