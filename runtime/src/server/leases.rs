//! Which session has each GPU, and what became of the latest sessions.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use evenbeat_core::failure::Failure;
use evenbeat_core::link::LinkError;
use parking_lot::{Condvar, Mutex};

use super::error::Refusal;
use super::handoff::SessionHandle;
use crate::handshake::SessionId;
use crate::identity::PublicKey;

/// How long a client waits for a GPU, so that it can follow a session that is just closing.
const BUSY_TIME: Duration = Duration::from_secs(3);
/// How much longer it waits for a session that has ended, and may be writing its stores.
const CLOSING_TIME: Duration = Duration::from_secs(14);
/// Sessions whose outcome is kept, for a client that missed it and tries to resume.
const REMEMBERED: usize = 256;

pub(super) struct GpuLeases {
    state: Mutex<State>,
    freed: Condvar,
}

struct State {
    gpus: Vec<Option<Arc<SessionHandle>>>,
    past: VecDeque<(SessionId, Option<PublicKey>, Result<(), Failure>)>,
    phase: Phase,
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

impl GpuLeases {
    pub(super) fn new(gpus: u32) -> Self {
        let gpus = vec![None; gpus as usize];
        let state = State { gpus, past: VecDeque::new(), phase: Phase::Serving };
        Self { state: Mutex::new(state), freed: Condvar::new() }
    }

    /// Takes GPUs for a new session, or says why not.
    pub(super) fn lease(
        &self,
        wanted: usize,
        session: &Arc<SessionHandle>,
    ) -> Result<Lease<'_>, Refusal> {
        let mut state = self.state.lock();
        let waits =
            |state: &mut State| state.phase == Phase::Serving && state.free().count() < wanted;
        self.freed.wait_while_for(&mut state, waits, BUSY_TIME);
        let is_closing = |state: &mut State| waits(state) && state.closing() > 0;
        self.freed.wait_while_for(&mut state, is_closing, CLOSING_TIME);
        if state.phase != Phase::Serving {
            return Err(Refusal::ShuttingDown);
        }
        let gpus: Vec<_> = state.free().take(wanted).collect();
        if gpus.len() < wanted {
            return Err(state.why_busy());
        }
        gpus.iter().for_each(|&gpu| state.gpus[gpu] = Some(Arc::clone(session)));
        Ok(Lease { leases: self, session: Arc::clone(session), gpus })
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

    /// The GPUs whose sessions have ended.
    fn closing(&self) -> usize {
        self.sessions().filter(|it| self.past.iter().any(|past| past.0 == it.id)).count()
    }

    fn why_busy(&self) -> Refusal {
        match self.sessions().filter_map(|session| session.grace_left()).min() {
            Some(left) => Refusal::HeldForCutLink { seconds: left.as_secs() + 1 },
            None if self.closing() > 0 => Refusal::Closing,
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

impl Lease<'_> {
    /// Call once the session has its link. The server may have been stopped meanwhile.
    pub(super) fn begin(&self) {
        self.leases.state.lock().stop_links_if_stopping();
    }

    /// Records how the session ended.
    pub(super) fn conclude(&self, outcome: Result<(), Failure>) {
        *self.session.grace_ends.lock() = None;
        let past = &mut self.leases.state.lock().past;
        past.truncate(REMEMBERED - 1);
        past.push_front((self.session.id, self.session.client, outcome));
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        let mut state = self.leases.state.lock();
        self.gpus.iter().for_each(|&gpu| state.gpus[gpu] = None);
        self.leases.freed.notify_all();
    }
}
