//! Which session has each GPU, who waits for one, and what became of the latest sessions.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use evenbeat_core::failure::Failure;
use evenbeat_core::link::LinkError;
use parking_lot::{Condvar, Mutex};

use super::error::Refusal;
use super::figures::{Figures, Tally};
use super::handoff::SessionHandle;
use crate::handshake::SessionId;
use crate::identity::PublicKey;

/// The clients that may wait for GPUs, unless the operator says otherwise.
pub const DEFAULT_QUEUE: u16 = 64;
/// The most that he can allow. Each has a thread.
pub const LONGEST_QUEUE: u16 = 1024;
/// One key may have a quarter of the places, or this many if that is more.
const LEAST_SHARE: usize = 16;

/// How long a client that joins no queue waits for a GPU, so that it can follow a session that is just closing.
const BUSY_TIME: Duration = Duration::from_secs(3);
/// How much longer it waits for a session that has ended, and may be writing its stores.
const CLOSING_TIME: Duration = Duration::from_secs(14);
/// Sessions whose outcome is kept, for a client that missed it and tries to resume.
const REMEMBERED: usize = 256;

pub(super) struct GpuLeases {
    state: Mutex<State>,
    freed: Condvar,
    pub(super) tally: Tally,
}

struct State {
    gpus: Vec<Option<Arc<SessionHandle>>>,
    past: VecDeque<(SessionId, Option<PublicKey>, Result<(), Failure>)>,
    phase: Phase,
    /// Only the first may take GPUs, or a session that needs several would never get them.
    queue: VecDeque<Arc<SessionHandle>>,
    queue_places: usize,
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum Phase {
    Serving,
    /// No session may start.
    Draining,
    /// Running sessions are broken off too.
    Stopping,
}

pub(super) enum Found {
    Running(Arc<SessionHandle>),
    Over(Result<(), Failure>),
}

/// GPUs, held for a session.
pub(super) struct Lease<'a> {
    leases: &'a GpuLeases,
    session: Arc<SessionHandle>,
    pub(super) gpus: Vec<usize>,
}

/// A place in the queue. Dropping it gives that up.
pub(super) struct Waiter<'a> {
    leases: &'a GpuLeases,
    session: Arc<SessionHandle>,
    wanted: usize,
}

impl GpuLeases {
    pub(super) fn new(gpus: u32) -> Self {
        let gpus = vec![None; gpus as usize];
        let (past, queue) = Default::default();
        let queue_places = DEFAULT_QUEUE.into();
        let state = State { gpus, past, phase: Phase::Serving, queue, queue_places };
        Self { state: Mutex::new(state), freed: Condvar::new(), tally: Tally::default() }
    }

    pub(super) fn set_queue(&self, places: u16) {
        self.state.lock().queue_places = places.min(LONGEST_QUEUE).into();
    }

    /// Gives a session the last place in the queue, or says why not.
    pub(super) fn join(
        &self,
        wanted: usize,
        session: &Arc<SessionHandle>,
    ) -> Result<Waiter<'_>, Refusal> {
        let mut state = self.state.lock();
        let places = state.queue_places;
        let share = (places / 4).max(LEAST_SHARE);
        if state.phase != Phase::Serving {
            return Err(Refusal::ShuttingDown);
        } else if state.queue.len() >= places && !state.has_room(wanted) {
            return Err(if places == 0 { Refusal::NoQueue } else { Refusal::QueueFull(places) });
        } else if state.queue.iter().filter(|it| it.client == session.client).count() >= share {
            return Err(Refusal::ShareOfQueue(share));
        }
        state.queue.push_back(Arc::clone(session));
        Ok(Waiter { leases: self, session: Arc::clone(session), wanted })
    }

    pub(super) fn is_serving(&self) -> bool {
        self.state.lock().phase == Phase::Serving
    }

    pub(super) fn figures(&self) -> Figures {
        let state = self.state.lock();
        Figures {
            is_serving: state.phase == Phase::Serving,
            gpus: state.gpus.len() as u64,
            waiting: state.queue.len() as u64,
            queue_places: state.queue_places as u64,
            ..self.tally.read()
        }
    }

    /// Takes GPUs for a new session, or says why not.
    pub(super) fn lease(
        &self,
        wanted: usize,
        session: &Arc<SessionHandle>,
    ) -> Result<Lease<'_>, Refusal> {
        let mut state = self.state.lock();
        let waits = |state: &mut State| state.phase == Phase::Serving && !state.has_room(wanted);
        self.freed.wait_while_for(&mut state, waits, BUSY_TIME);
        let is_closing =
            |state: &mut State| waits(state) && state.queue.is_empty() && state.closing() > 0;
        self.freed.wait_while_for(&mut state, is_closing, CLOSING_TIME);
        if state.phase != Phase::Serving {
            return Err(Refusal::ShuttingDown);
        }
        if !state.has_room(wanted) {
            return Err(state.why_busy());
        }
        Ok(Lease { leases: self, session: Arc::clone(session), gpus: state.take(wanted, session) })
    }

    /// Finds a session, if it is this client's.
    pub(super) fn find(&self, id: SessionId, client: Option<PublicKey>) -> Option<Found> {
        let state = self.state.lock();
        let past = state.past.iter().find(|past| (past.0, past.1) == (id, client));
        past.map(|past| Found::Over(past.2.clone())).or_else(|| {
            let session =
                state.sessions().find(|session| (session.id, session.client) == (id, client));
            session.cloned().map(Found::Running)
        })
    }

    /// The GPUs that have a session.
    pub(super) fn busy(&self) -> usize {
        self.state.lock().sessions().count()
    }

    pub(super) fn has_cut_link(&self) -> bool {
        self.state.lock().sessions().any(|session| session.grace_left().is_some())
    }

    /// Moves to a phase, unless the server is already past it.
    pub(super) fn enter(&self, phase: Phase) {
        let mut state = self.state.lock();
        state.phase = if phase > state.phase { phase } else { state.phase };
        state.stop_links_if_stopping();
        self.freed.notify_all();
    }

    pub(super) fn wait_until_idle(&self) {
        self.freed.wait_while(&mut self.state.lock(), |state| state.sessions().next().is_some());
    }
}

impl State {
    fn sessions(&self) -> impl Iterator<Item = &Arc<SessionHandle>> {
        self.gpus.iter().flatten()
    }

    fn free(&self) -> impl Iterator<Item = usize> {
        (0..self.gpus.len()).filter(|&gpu| self.gpus[gpu].is_none())
    }

    /// Whether a newcomer can have so many GPUs at once.
    fn has_room(&self, wanted: usize) -> bool {
        self.queue.is_empty() && self.free().count() >= wanted
    }

    fn take(&mut self, wanted: usize, session: &Arc<SessionHandle>) -> Vec<usize> {
        let gpus: Vec<_> = self.free().take(wanted).collect();
        gpus.iter().for_each(|&gpu| self.gpus[gpu] = Some(Arc::clone(session)));
        gpus
    }

    /// The GPUs whose sessions have ended.
    fn closing(&self) -> usize {
        self.sessions().filter(|it| self.past.iter().any(|past| past.0 == it.id)).count()
    }

    fn why_busy(&self) -> Refusal {
        match self.sessions().filter_map(|session| session.grace_left()).min() {
            Some(left) => Refusal::HeldForCutLink { seconds: left.as_secs() + 1 },
            None if self.closing() > 0 && self.queue.is_empty() => Refusal::Closing,
            None if self.queue_places > 0 => Refusal::BusyWithQueue(self.queue.len()),
            None => Refusal::Busy,
        }
    }

    fn stop_links_if_stopping(&self) {
        let links = self.sessions().filter_map(|session| session.link.get());
        for link in links.filter(|_| self.phase == Phase::Stopping) {
            link.state.lock().break_off(LinkError::ServerStopped);
        }
    }
}

impl<'a> Waiter<'a> {
    /// Leaves the queue with its GPUs, or gives its place, which counts from 1.
    pub(super) fn take_turn(&self) -> Result<Lease<'a>, u16> {
        let Self { leases, session, wanted } = self;
        let mut state = leases.state.lock();
        let ahead = state.queue.iter().take_while(|other| other.id != session.id).count();
        if ahead > 0 || state.free().count() < *wanted || state.phase != Phase::Serving {
            return Err(ahead as u16 + 1);
        }
        state.queue.retain(|other| other.id != session.id);
        leases.freed.notify_all();
        Ok(Lease { leases, session: Arc::clone(session), gpus: state.take(*wanted, session) })
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        self.leases.state.lock().queue.retain(|other| other.id != self.session.id);
        self.leases.freed.notify_all();
    }
}

impl Lease<'_> {
    pub(super) fn count(&self, change: impl FnOnce(&mut Figures)) {
        self.leases.tally.count(change);
    }

    /// Call once the session has its link. The server may have been stopped meanwhile.
    pub(super) fn begin(&self) {
        self.leases.tally.begin(&self.session, self.gpus.len());
        self.leases.state.lock().stop_links_if_stopping();
    }

    /// Records how the session ended.
    pub(super) fn conclude(&self, outcome: Result<(), Failure>) {
        *self.session.grace_ends.lock() = None;
        self.leases.tally.end(&self.session, outcome.is_ok());
        let past = &mut self.leases.state.lock().past;
        past.truncate(REMEMBERED - 1);
        past.push_front((self.session.id, self.session.client, outcome));
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        self.leases.tally.end(&self.session, false);
        let mut state = self.leases.state.lock();
        self.gpus.iter().for_each(|&gpu| state.gpus[gpu] = None);
        self.leases.freed.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::server::handoff::Handoff;

    fn session(client: u8) -> Arc<SessionHandle> {
        Handoff::new(Some(PublicKey([client; 32])), None).session
    }

    #[test]
    fn turns_come_in_order_and_a_small_session_does_not_overtake_a_large_one() {
        let leases = GpuLeases::new(2);
        let running = leases.lease(1, &session(0)).unwrap();
        let [large, leaving, small] = [2, 1, 1].map(|gpus| leases.join(gpus, &session(1)).unwrap());
        assert_eq!([&large, &leaving, &small].map(|it| it.take_turn().err()), [1, 2, 3].map(Some));
        assert!(!leases.state.lock().has_room(1));
        drop((leaving, running));
        assert_eq!(small.take_turn().err(), Some(2));
        let held = large.take_turn().unwrap();
        assert_eq!((held.gpus.len(), small.take_turn().err()), (2, Some(1)));
        drop(held);
        assert!(small.take_turn().is_ok() && leases.figures().waiting == 0);
    }

    #[test]
    fn one_key_gets_only_its_share_of_the_places_and_none_is_given_past_the_last() {
        let leases = GpuLeases::new(1);
        let join = |client| leases.join(1, &session(client));
        let mut waiters = Vec::from_iter((0..16).map(|_| join(0).unwrap()));
        assert!(matches!(join(0), Err(Refusal::ShareOfQueue(16))));
        waiters.extend((0..48).map(|index| join(1 + index / 16).unwrap()));
        assert!(matches!(join(9), Err(Refusal::QueueFull(64))));
        waiters.pop();
        assert!(join(9).is_ok());

        waiters.clear();
        leases.set_queue(0);
        let _running = join(0).unwrap().take_turn().unwrap();
        assert!(matches!(join(0), Err(Refusal::NoQueue)));
    }
}
