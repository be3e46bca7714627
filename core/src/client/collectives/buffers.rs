//! Buffers for the inputs of calls that need nothing from other ranks.
//!
//! NCCL lets a small send end before its receive has begun, and programs rely on that. So the input of
//! such a call that has waited for a while is downloaded. If its partners have still not come by then, its
//! group goes on, and they later get the data as an upload. The client holds it, so it outlives its sender.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use bytes::Bytes;

use super::groups::GroupId;
use super::plan::{Flow, Step};
use crate::collective::{Call, Kind, Position};
use crate::device::{Extent, Region};
use crate::limits::BUFFERED_BYTES;
use crate::schedule::Schedule;

/// The least that a call waits before it is buffered.
pub(super) const LEAST_WAIT: Duration = Duration::from_millis(10);
/// It also waits this many times as long as its data would take at the schedule's rate. On a link that keeps
/// that rate, this bounds what the detour costs a rank that is only slow.
const PATIENCE: f64 = 4.0;
/// What the smallest counts as, which limits their number.
const LEAST_COST: u64 = 4 << 10;

/// The bytes that all of a session's buffers count as.
#[derive(Default)]
pub(super) struct Budget(Arc<AtomicU64>);

/// What a call that needs nothing from other ranks gives them.
#[derive(Clone, Copy)]
pub(super) struct Input {
    data: Extent,
    factor: Option<Extent>,
}

/// Takes the downloads of an input.
#[derive(Clone)]
pub(in crate::client) struct Buffer(Arc<Mutex<Contents>>);

/// An input that has arrived.
#[derive(Clone)]
pub(super) struct Buffered {
    input: Input,
    bytes: Bytes,
}

/// It counts against the budget until its last upload has been sent.
#[derive(Default)]
struct Contents {
    bytes: Vec<u8>,
    cost: u64,
    budget: Budget,
}

impl Budget {
    pub(super) fn has_room(&self, input: Input) -> bool {
        input.cost() <= BUFFERED_BYTES - self.0.load(Ordering::Relaxed)
    }

    pub(super) fn take(&self, input: Input) -> Option<Buffer> {
        self.has_room(input).then(|| {
            self.0.fetch_add(input.cost(), Ordering::Relaxed);
            let bytes = Vec::with_capacity(input.len() as usize);
            let contents = Contents { bytes, cost: input.cost(), budget: Self(self.0.clone()) };
            Buffer(Arc::new(Mutex::new(contents)))
        })
    }
}

impl Input {
    /// Gives `None` for a call that needs data from any rank.
    pub(super) fn of(call: &Call, position: Position) -> Option<Self> {
        let only_gives = match call.kind {
            Kind::Send(other) | Kind::Reduce(_, other) | Kind::Gather(other) => {
                other != position.rank
            }
            Kind::Broadcast(root) | Kind::Scatter(root) => root == position.rank,
            _ => false,
        };
        let [len, _] = call.lengths(position).filter(|_| only_gives)?;
        Some(Self { data: Extent { addr: call.from, len }, factor: call.factor_extent() })
    }

    /// In the order in which a buffer holds them.
    pub(super) fn regions(self) -> impl Iterator<Item = Region> {
        [self.data].into_iter().chain(self.factor).map(|it| Region::linear(it.addr, it.len))
    }

    fn len(self) -> u64 {
        self.regions().map(|region| region.bytes()).sum()
    }

    fn cost(self) -> u64 {
        self.len().max(LEAST_COST)
    }
}

impl Buffer {
    pub(in crate::client) fn extend(&self, bytes: &[u8]) {
        self.contents().bytes.extend_from_slice(bytes);
    }

    pub(super) fn take_if_full(&self, input: Input) -> Option<Buffered> {
        let mut contents = self.contents();
        let is_full = contents.bytes.len() as u64 == input.len();
        is_full
            .then(|| Buffered { input, bytes: Bytes::from_owner(std::mem::take(&mut *contents)) })
    }

    fn contents(&self) -> MutexGuard<'_, Contents> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Buffered {
    /// A piece of its data, or else its factor.
    fn piece(&self, from: Region) -> Bytes {
        let data = self.input.data;
        let is_data = data.contains(Extent { addr: from.addr, len: from.bytes() });
        let start = if is_data { from.addr.0 - data.addr.0 } else { data.len };
        self.bytes.slice(start as usize..(start + from.bytes()) as usize)
    }
}

impl AsRef<[u8]> for Contents {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for Contents {
    fn drop(&mut self) {
        self.budget.0.fetch_sub(self.cost, Ordering::Relaxed);
    }
}

/// How long calls wait before they are buffered, if so many bytes would then cross the wire each way.
pub(super) fn wait(bytes: u64, schedule: &Schedule) -> Duration {
    let times = [schedule.up, schedule.down]
        .map(|lane| lane.interval.mul_f64(PATIENCE * bytes as f64 / f64::from(lane.record)));
    LEAST_WAIT + times[0].max(times[1])
}

/// Has a flow upload the pieces of those groups whose inputs are buffered.
pub(super) fn redirect(mut flow: Flow, buffered: &BTreeMap<GroupId, Buffered>) -> Flow {
    if buffered.is_empty() {
        return flow;
    }
    flow.sources.retain(|source| !buffered.contains_key(source));
    let buffered = buffered.clone();
    let steps = flow.steps.map(move |step| match step {
        Step::Piece { source, from, to, .. } if buffered.contains_key(&source) => {
            Step::Upload(Region { addr: to, ..from }, buffered[&source].piece(from))
        }
        other => other,
    });
    Flow { steps: Box::new(steps), ..flow }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::DeviceAddr;

    #[test]
    fn buffers_take_only_so_much_and_give_it_back_with_their_last_piece() {
        let input = |len| Input { data: Extent { addr: DeviceAddr(0), len }, factor: None };
        let budget = Budget::default();
        assert!(budget.take(input(BUFFERED_BYTES + 1)).is_none());
        let _most = budget.take(input(BUFFERED_BYTES - LEAST_COST)).unwrap();
        let last = budget.take(input(2)).unwrap();
        last.extend(&[5, 6]);
        let piece = last.take_if_full(input(2)).unwrap().piece(Region::linear(DeviceAddr(1), 1));
        drop(last);
        assert_eq!((&piece[..], budget.has_room(input(1))), (&[6][..], false));
        drop(piece);
        assert!(budget.has_room(input(1)));
    }
}
