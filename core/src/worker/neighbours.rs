//! Tells the session's other workers on this server how far each queue has come, and hears the same
//! from them. An event thus passes between GPUs with no call on either, and nothing on the wire.

use super::Port;
use super::queues::Queues;
use crate::limits::QUEUES;
use crate::params::{Connection, PROGRESS_BYTES, PeerChannel, SessionParams};

pub(super) struct Neighbours(Vec<Neighbour>);

struct Neighbour {
    peer_channel: PeerChannel,
    connection: Connection,
    told: [u64; QUEUES],
}

impl Neighbours {
    pub(super) fn new(params: &SessionParams) -> Self {
        let neighbour = |peer_channel| Neighbour {
            peer_channel,
            connection: Connection::PeerProgress(peer_channel),
            told: [0; QUEUES],
        };
        Self(params.peer_channels().map(neighbour).collect())
    }

    /// Whether any has yet to be told of some progress.
    pub(super) fn lack(&self, queues: &Queues) -> bool {
        self.0.iter().any(|neighbour| neighbour.told != queues.completed())
    }

    pub(super) fn exchange(&mut self, queues: &mut Queues, port: &mut dyn Port) {
        let completed = queues.completed();
        for Neighbour { peer_channel, connection, told } in &mut self.0 {
            while let Some(report) = port.peek(*connection) {
                if let Some(report) = report.first_chunk::<PROGRESS_BYTES>() {
                    let words = report.as_chunks().0;
                    queues
                        .hear(*peer_channel, std::array::from_fn(|i| u64::from_le_bytes(words[i])));
                }
                port.pop(*connection);
            }
            let mut write = |room: &mut [u8]| {
                room[..PROGRESS_BYTES]
                    .copy_from_slice(completed.map(u64::to_le_bytes).as_flattened());
            };
            if *told != completed && port.push(*connection, &mut write) {
                *told = completed;
            }
        }
    }
}
