//! Tells the session's other workers on this server how far each queue has come, and hears the same
//! from them. An event thus passes between GPUs with no call on either, and nothing on the wire.

use super::rings::Rings;
use crate::limits::QUEUES;
use crate::params::{Connection, PROGRESS_BYTES, PeerChannel, SessionParams};
use crate::record::QueueId;

pub(super) struct PeerProgress(Vec<Peer>);

struct Peer {
    connection: Connection,
    /// The completed commands of each queue that it was last told of.
    told: [u64; QUEUES],
    /// Those of its own that it has told of.
    heard: [u64; QUEUES],
}

impl PeerProgress {
    pub(super) fn new(params: &SessionParams) -> Self {
        let peer = |channel| Peer {
            connection: Connection::PeerProgress(channel),
            told: [0; QUEUES],
            heard: [0; QUEUES],
        };
        Self(params.peer_channels().map(peer).collect())
    }

    /// Whether any peer has yet to be told of some progress.
    pub(super) fn has_news(&self, completed: [u64; QUEUES]) -> bool {
        self.0.iter().any(|peer| peer.told != completed)
    }

    /// Whether a queue of the GPU that is this far back is known to have completed so many commands.
    pub(super) fn has_completed(&self, channel: PeerChannel, queue: QueueId, count: u64) -> bool {
        count <= self.0[channel.index()].heard[queue.index()]
    }

    pub(super) fn exchange(&mut self, completed: [u64; QUEUES], rings: &mut dyn Rings) {
        for Peer { connection, told, heard } in &mut self.0 {
            let mut words = [[0; size_of::<u64>()]; QUEUES];
            while let Some(len) = rings.read(*connection, 0, words.as_flattened_mut()) {
                if len == PROGRESS_BYTES {
                    *heard = words.map(u64::from_le_bytes);
                }
                rings.pop(*connection);
            }
            let words = completed.map(u64::to_le_bytes);
            if *told != completed && rings.push(*connection, words.as_flattened(), &[]) {
                *told = completed;
            }
        }
    }
}
