//! Joins each of the client's paths to its sealer and its dispatcher.

use std::io;
use std::sync::Arc;

use evenbeat_core::device::{Direction, GpuId, Key};
use evenbeat_core::keys::FlowSecrets;
use evenbeat_core::params::{Connection, Flow, SessionParams};
use evenbeat_core::record::BodyCipher;
use evenbeat_core::wire::Path;
use evenbeat_ipc::{Consumer, Producer, ring};

use super::buffers::SessionBuffers;
use super::dispatcher::Incoming;
use super::ends::{ClientSink, Outgoing};
use super::sealer::Upload;
use super::sync::{Receiver, sync_channel};
use crate::agreement::WorkerKeys;
use crate::cipher::HostCipher;

/// A ring up holds this many records, or this many bytes if that is more. It is short, since a small
/// upload waits for all that is in it.
const AHEAD: (usize, usize) = (4, 64 << 10);
/// The same for a ring down. What finds that full waits in the path's window.
const BEHIND: (usize, usize) = (8, 1 << 20);

/// The parts of one path, for its four threads.
pub(super) struct PathParts {
    pub(super) outgoing: Vec<Outgoing>,
    pub(super) uploads: Vec<Upload>,
    pub(super) sink: ClientSink,
    pub(super) incoming: Vec<Incoming>,
    pub(super) packets: Receiver<()>,
}

impl PathParts {
    /// For a path up to the server whose GPUs start at `first`. It takes and touches the rings' memory.
    pub(super) fn new(
        params: &SessionParams,
        path: &Path,
        (first, secret, workers): (GpuId, &Key, &[Arc<WorkerKeys>]),
        buffers: &SessionBuffers,
    ) -> io::Result<Self> {
        let (dispatcher, packets) = sync_channel(1);
        let sink = ClientSink { channels: Vec::new(), dispatcher };
        let mut parts = Self { outgoing: vec![], uploads: vec![], sink, incoming: vec![], packets };
        for &(place, up) in &path.channels {
            let gpu = GpuId(first.0 + place);
            let cipher = |flow: Flow| {
                let secrets = FlowSecrets::derive::<HostCipher>(
                    secret,
                    gpu.0,
                    flow.connection,
                    flow.direction,
                );
                BodyCipher::with_agreements(flow, &secrets, workers[usize::from(place)].clone())
            };
            if up.connection == Connection::Commands {
                parts.outgoing.push(Outgoing::commands(gpu, &up));
            } else {
                let (producer, ring) = open_ring(&up, AHEAD)?;
                parts.uploads.push(Upload::new(gpu, up, producer, cipher(up)));
                parts.outgoing.push(Outgoing::Data { flow: up, ring });
            }
            let flow = params.flow(up.connection, Direction::Down);
            let (producer, ring) = open_ring(&flow, BEHIND)?;
            let pool = buffers.receive_pool(gpu, flow.connection);
            parts.sink.channels.push((flow, producer));
            parts.incoming.push(Incoming { gpu, flow, ring, cipher: cipher(flow), pool });
        }
        Ok(parts)
    }
}

fn open_ring(flow: &Flow, (records, bytes): (usize, usize)) -> io::Result<(Producer, Consumer)> {
    let file = ring(records.max(bytes / flow.capacity), flow.record_bytes())?;
    let ends = (Producer::open(&file)?, Consumer::open(&file)?);
    ends.0.closer().populate(flow.record_bytes());
    ends.1.closer().populate(flow.record_bytes());
    Ok(ends)
}
