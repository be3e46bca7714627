//! Spares an event that has happened the round trip of a pull, if the work before it changed nothing.
//!
//! cuDNN maps four bytes, and PyTorch's allocator asks about events while it runs ahead of the GPU.
//! Without this, each answer would stop it for a round trip.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use evenbeat_core::device::{DeviceAddr, Region};
use evenbeat_core::program::{Point, StreamId};

use super::Coherence;
use crate::lock;
use crate::transfer::Transfer;

/// The most that is downloaded with each event.
const MOST_BYTES: u64 = 256;
const MOST_BUFFERS: usize = 4;

/// Shared memory as the GPU has it at a point.
pub(crate) struct Witness {
    pub(crate) point: Point,
    /// By host address. Each is empty until that point has settled.
    copies: Vec<(DeviceAddr, Arc<Mutex<Vec<u8>>>)>,
    has_agreed: AtomicBool,
}

impl Witness {
    /// Whether nothing but an event's own stamp lies between it and that event's point.
    pub(crate) fn speaks_for(&self, event: Option<Point>) -> bool {
        event == Some(Point { count: self.point.count + 1, ..self.point })
    }
}

impl Coherence {
    /// Puts one at the end of a busy stream, if the GPU may change shared memory and that is small.
    pub(crate) fn witness(&self, stream: StreamId) -> Option<Witness> {
        self.shared().ok()?.filter(|shared| shared.has_writers()).map(drop)?;
        // The waits that the stream owes come first, and waiting for room must hold no lock.
        let admitted = self.link.admit(stream).ok()?;
        let order = &admitted.state.order;
        let mut point = Some(order.end(stream)).filter(|&end| !order.looks_done(end))?;
        drop(admitted);
        let shared = self.shared().ok()??;
        let written = || shared.mirrors.values().filter(|mirror| mirror.written);
        let is_small = written().count() <= MOST_BUFFERS
            && written().map(|mirror| mirror.host.len).sum::<u64>() <= MOST_BYTES;
        let mut admitted = self.link.admit_at(point, MOST_BUFFERS as u64).filter(|_| is_small)?;
        let mut copies = Vec::new();
        for mirror in written() {
            let (copy, len) = (Arc::default(), mirror.host.len);
            let sink = Transfer::onto(Arc::clone(&copy), len);
            point = admitted.download(sink, Region::linear(mirror.on_gpu, len));
            copies.push((mirror.host.addr, copy));
        }
        Some(Witness { point, copies, has_agreed: AtomicBool::new(false) })
    }

    /// Whether the host already has all that the GPU had at a witness's point.
    pub(crate) fn agrees_with(&self, witness: &Witness) -> bool {
        let Ok(Some(mut shared)) = self.shared() else { return false };
        let agrees = shared.mirrors.values().filter(|mirror| mirror.written).all(|mirror| {
            let copy = witness.copies.iter().find(|(host, _)| *host == mirror.host.addr);
            copy.is_some_and(|(_, copy)| *lock(copy) == mirror.twin())
        });
        // What the exchange is looking at may be older. Once is enough, and more would starve it.
        if agrees && !witness.has_agreed.swap(true, Ordering::Relaxed) {
            shared.epoch += 1;
        }
        agrees
    }
}
