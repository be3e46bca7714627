//! The two ends of a [`Flow`]: one seals records on its beat, the other verifies every one.
//!
//! A flow outlives its connection. When it resumes on a new one, its headers and the bodies that a
//! CPU seals have new keys, its beat goes on from the present, and the content that was lost takes
//! the first records. The GPU's chain goes on, with counters that it has never had.

mod copies;
mod receiver;
mod sender;

use std::time::Duration;

pub use self::receiver::{Arrival, Receiver};
pub use self::sender::{EndSignal, Sender};
use crate::device::{Direction, MAC_BYTES};
use crate::keys::{Chain, Cipher, FlowSecrets, RestartSecrets};
use crate::params::{Connection, Flow};
use crate::record::{HEAD_BYTES, Header, OVERHEAD_BYTES};
use crate::restart::Generation;

/// A mode without padding sends an empty record after this much silence, so that a dead link or a
/// dropped record is noticed.
const HEARTBEAT: Duration = Duration::from_secs(1);

/// The keys of one flow on one connection.
struct Keys<C> {
    header: Chain<C>,
    host: Chain<C>,
    /// Records so far, and so the next one's counter.
    index: u64,
    /// This many records at the start are sealed whole, as one message under the header's key.
    ///
    /// The server cannot seal a body of the GPU's afresh. Sent again as it is, it would be
    /// recognised, and so show which of the lost records had content.
    wrapped: u64,
}

impl<C: Cipher> Keys<C> {
    fn new(flow: &Flow, secrets: &FlowSecrets) -> Self {
        let [header, host] = [&secrets.header, &secrets.host].map(|key| Chain::new(key, flow));
        Self { header, host, index: 0, wrapped: 0 }
    }

    fn resumed(flow: &Flow, secrets: &FlowSecrets) -> Self {
        let wraps = flow.reaches_gpu() && flow.direction == Direction::Down;
        Self { wrapped: if wraps { flow.window } else { 0 }, ..Self::new(flow, secrets) }
    }

    fn wraps(&self) -> bool {
        self.index < self.wrapped
    }

    /// Moves to the next record, and wipes the keys of earlier epochs even if it will not use them.
    fn advance(&mut self) {
        self.index += 1;
        for chain in [&mut self.header, &mut self.host] {
            chain.advance(self.index).expect("the index rises by one");
        }
    }
}

/// The keys of the bodies that the GPU seals or opens.
struct GpuKeys<C> {
    chain: Chain<C>,
    restarts: RestartSecrets,
}

impl<C: Cipher> GpuKeys<C> {
    /// Only the client's end of a flow has them.
    fn new(flow: &Flow, secrets: &FlowSecrets, on_client: bool) -> Option<Self> {
        (on_client && flow.reaches_gpu()).then(|| Self {
            chain: Chain::new(&secrets.gpu, flow),
            restarts: secrets.restarts.clone(),
        })
    }

    /// Starts the chain of a later generation, whose counters start from zero.
    fn restart(&mut self, flow: &Flow, generation: Generation) {
        if let Some(secret) = self.restarts.advance::<C>(generation) {
            self.chain = Chain::new(&secret, flow);
        }
    }
}

/// Whether a flow is the one for which the worker needs no credit. Its sender waits for receipts.
fn carries_reports(flow: &Flow) -> bool {
    flow.connection == Connection::Commands && flow.direction == Direction::Down
}

fn carries_commands(flow: &Flow) -> bool {
    flow.connection == Connection::Commands && flow.direction == Direction::Up
}

fn record_len(flow: &Flow, header: &Header) -> usize {
    if flow.mode.is_padded() { flow.record_bytes() } else { OVERHEAD_BYTES + header.used as usize }
}

/// A body that only the GPU can open is also under its header's MAC. So the wire's process can
/// verify every record at once, and a tampered one looks the same whether the GPU is busy or dead.
fn bound_to_header<'a>(flow: &Flow, body: &'a [u8]) -> &'a [u8] {
    if flow.reaches_gpu() && flow.direction == Direction::Up { body } else { &[] }
}

/// In a wrapped record the body's MAC lies in the place of the header's, to leave the end free.
fn swap_macs(record: &mut [u8]) {
    let (head, body) = record.split_at_mut(HEAD_BYTES);
    let at = body.len() - MAC_BYTES;
    head[HEAD_BYTES - MAC_BYTES..].swap_with_slice(&mut body[at..]);
}
