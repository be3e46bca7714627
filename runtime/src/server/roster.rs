//! Which session has each GPU, and what became of the latest sessions.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use evenbeat_core::failure::Failure;
use parking_lot::{Condvar, Mutex};

use super::door::Door;
use crate::handshake::SessionId;
use crate::identity::PublicKey;

/// How long a client waits for a GPU, so that it can follow a session that is just closing.
const BUSY_TIME: Duration = Duration::from_secs(3);
/// Sessions whose outcome is kept, for a client that missed it and tries to resume.
const REMEMBERED: usize = 256;

pub(super) struct Roster {
    state: Mutex<State>,
    freed: Condvar,
}

struct State {
    gpus: Vec<Option<Arc<Door>>>,
    past: VecDeque<(SessionId, Option<PublicKey>, Result<(), Failure>)>,
    phase: Phase,
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum Phase {
    Serving,
    /// No session may start.
    Draining,
    /// Nor go on.
    Stopping,
}

pub(super) enum Found {
    Running(Arc<Door>),
    Over(Result<(), Failure>),
}

/// GPUs, held for a session.
pub(super) struct Lease<'a> {
    roster: &'a Roster,
    door: Arc<Door>,
    pub(super) gpus: Vec<usize>,
}

impl Roster {
    pub(super) fn new(gpus: u32) -> Self {
        let gpus = vec![None; gpus as usize];
        let state = State { gpus, past: VecDeque::new(), phase: Phase::Serving };
        Self { state: Mutex::new(state), freed: Condvar::new() }
    }

    /// Takes GPUs for a new session, or says why not.
    pub(super) fn lease(&self, wanted: usize, door: &Arc<Door>) -> Result<Lease<'_>, String> {
        let mut state = self.state.lock();
        let waits =
            |state: &mut State| state.phase == Phase::Serving && state.free().count() < wanted;
        self.freed.wait_while_for(&mut state, waits, BUSY_TIME);
        if state.phase != Phase::Serving {
            return Err("it is shutting down, and takes no new session".into());
        }
        let gpus: Vec<_> = state.free().take(wanted).collect();
        if gpus.len() < wanted {
            return Err(state.why_busy());
        }
        gpus.iter().for_each(|&gpu| state.gpus[gpu] = Some(Arc::clone(door)));
        Ok(Lease { roster: self, door: Arc::clone(door), gpus })
    }

    /// A session of this client's.
    pub(super) fn find(&self, id: SessionId, client: Option<PublicKey>) -> Option<Found> {
        let state = self.state.lock();
        let past = state.past.iter().find(|past| (past.0, past.1) == (id, client));
        past.map(|past| Found::Over(past.2.clone())).or_else(|| {
            let door = state.doors().find(|door| (door.id, door.client) == (id, client));
            door.cloned().map(Found::Running)
        })
    }

    /// The GPUs that have a session.
    pub(super) fn busy(&self) -> usize {
        self.state.lock().doors().count()
    }

    pub(super) fn enter(&self, phase: Phase) {
        let mut state = self.state.lock();
        state.phase = if phase > state.phase { phase } else { state.phase };
        state.stop_if_due();
        self.freed.notify_all();
    }

    pub(super) fn wait_until_idle(&self) {
        self.freed.wait_while(&mut self.state.lock(), |state| state.doors().next().is_some());
    }
}

impl State {
    fn doors(&self) -> impl Iterator<Item = &Arc<Door>> {
        self.gpus.iter().flatten()
    }

    fn free(&self) -> impl Iterator<Item = usize> {
        (0..self.gpus.len()).filter(|&gpu| self.gpus[gpu].is_none())
    }

    fn why_busy(&self) -> String {
        let held = self.doors().filter_map(|door| *door.held_until.lock()).min();
        let held = held.map(|until| {
            let left = until.saturating_duration_since(Instant::now()).as_secs() + 1;
            format!(", and one is held for up to {left} s more for a link that was cut")
        });
        format!("it is busy: each GPU serves one session at a time{}", held.unwrap_or_default())
    }

    fn stop_if_due(&self) {
        let links = self.doors().filter_map(|door| door.link.get());
        for link in links.filter(|_| self.phase == Phase::Stopping) {
            link.ending.lock().break_off(Failure::Link("the server was stopped".into()));
        }
    }
}

impl Lease<'_> {
    /// Call once the session has its link. The server may have been stopped meanwhile.
    pub(super) fn begin(&self) {
        self.roster.state.lock().stop_if_due();
    }

    pub(super) fn conclude(&self, outcome: Result<(), Failure>) {
        *self.door.held_until.lock() = None;
        let past = &mut self.roster.state.lock().past;
        past.truncate(REMEMBERED - 1);
        past.push_front((self.door.id, self.door.client, outcome));
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        let mut state = self.roster.state.lock();
        self.gpus.iter().for_each(|&gpu| state.gpus[gpu] = None);
        self.roster.freed.notify_all();
    }
}
