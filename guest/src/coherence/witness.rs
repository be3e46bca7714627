//! Spares an event that has happened the round trip of a pull, if the work before it changed nothing.
//!
//! cuDNN maps four bytes, and PyTorch's allocator asks about events while it runs ahead of the GPU.
//! Without this, each answer would stop it for a round trip.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use evenbeat_core::device::{DeviceAddr, Region};
use evenbeat_core::order::EventId;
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

/// Of the events that have had one, each just before its event.
#[derive(Default)]
pub(crate) struct Witnesses(Mutex<HashMap<EventId, Watched>>);

#[derive(Default)]
struct Watched {
    witness: Option<Arc<Witness>>,
    was_asked_for: bool,
}

impl Witnesses {
    /// False for an event whose witness went unused. cuDNN records many that only streams wait for,
    /// and each download takes a place in a batch.
    pub(crate) fn is_worth_one(&self, event: EventId) -> bool {
        lock(&self.0).get(&event).is_none_or(|watched| watched.was_asked_for)
    }

    /// For an event that has just been recorded at a point.
    pub(crate) fn set(&self, event: EventId, point: Option<Point>, witness: Option<Witness>) {
        let witness = witness.filter(|witness| witness.speaks_for(point));
        let mut all = lock(&self.0);
        if witness.is_some() || all.contains_key(&event) {
            all.entry(event).or_default().witness = witness.map(Arc::new);
        }
    }

    /// The witness of an event that the host has found to have happened at a point.
    pub(crate) fn ask_for(&self, event: EventId, point: Option<Point>) -> Option<Arc<Witness>> {
        let mut all = lock(&self.0);
        let watched = all.get_mut(&event)?;
        watched.was_asked_for = true;
        watched.witness.clone().filter(|witness| witness.speaks_for(point))
    }

    pub(crate) fn forget(&self, event: EventId) {
        lock(&self.0).remove(&event);
    }
}

impl Witness {
    /// Whether nothing but an event's own stamp lies between it and that event's point.
    fn speaks_for(&self, event: Option<Point>) -> bool {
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
