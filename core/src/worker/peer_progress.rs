//! Tells the session's other workers on this server how far each queue has come, and hears the same
//! from them. An event thus passes between GPUs with no call on either, and nothing on the wire.

use super::queues::Queues;
use super::rings::Rings;
use crate::limits::QUEUES;
use crate::params::{Connection, PROGRESS_BYTES, PeerChannel, SessionParams};

pub(super) struct PeerProgress(Vec<Peer>);

struct Peer {
    channel: PeerChannel,
    connection: Connection,
    /// The completed commands of each queue that it was last told of.
    told: [u64; QUEUES],
}

impl PeerProgress {
    pub(super) fn new(params: &SessionParams) -> Self {
        let peer = |channel| Peer {
            channel,
            connection: Connection::PeerProgress(channel),
            told: [0; QUEUES],
        };
        Self(params.peer_channels().map(peer).collect())
    }

    /// Whether any peer has yet to be told of some progress.
    pub(super) fn has_news(&self, queues: &Queues) -> bool {
        self.0.iter().any(|peer| peer.told != queues.completed())
    }

    pub(super) fn exchange(&mut self, queues: &mut Queues, rings: &mut dyn Rings) {
        let completed = queues.completed();
        for Peer { channel, connection, told } in &mut self.0 {
            let mut words = [[0; size_of::<u64>()]; QUEUES];
            while let Some(len) = rings.read(*connection, 0, words.as_flattened_mut()) {
                if len == PROGRESS_BYTES {
                    queues.set_peer_progress(*channel, words.map(u64::from_le_bytes));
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
