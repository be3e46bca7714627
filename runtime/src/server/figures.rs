//! What a server counts for its operator. An observer of the wire could count all of it.
//!
//! So a session counts from its first packet to its last. How long its GPUs stay taken after that, and
//! whether its workers live, depend on the program and are left out. So are lost packets, among which are
//! those that a busy client drops in its own socket.

use std::sync::Arc;

use parking_lot::Mutex;

use super::handoff::SessionHandle;

/// A server's state at one moment, and its totals since it started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Figures {
    /// Whether it takes new sessions, at once or in its queue.
    pub is_serving: bool,
    /// The GPUs that it offers.
    pub gpus: u64,
    /// Those of sessions that are running.
    pub gpus_in_session: u64,
    /// Those sessions.
    pub sessions: u64,
    /// The clients in its queue.
    pub waiting: u64,
    /// The most that it has room for.
    pub queue_places: u64,
    /// Sessions that have begun.
    pub begun: u64,
    /// Those that have reached their end.
    pub ended: u64,
    /// Those that have broken off.
    pub broken: u64,
    /// How often a link has been cut.
    pub cuts: u64,
    /// How often one has resumed.
    pub resumptions: u64,
    /// The bytes that sessions have sent, with the network's headers.
    pub sent_bytes: u64,
    /// The datagrams that came to them and failed to verify.
    pub damaged: u64,
    /// Allowed clients that were turned away since it was busy, or shutting down.
    pub refused_busy: u64,
    /// Those that asked for what it does not do.
    pub refused_terms: u64,
    /// Those for which it could not start a session.
    pub refused_failed: u64,
}

#[derive(Default)]
pub(super) struct Tally(Mutex<State>);

#[derive(Default)]
struct State {
    /// Without the traffic of running sessions.
    totals: Figures,
    running: Vec<(Arc<SessionHandle>, usize)>,
}

impl Tally {
    pub(super) fn count(&self, change: impl FnOnce(&mut Figures)) {
        change(&mut self.0.lock().totals);
    }

    pub(super) fn begin(&self, session: &Arc<SessionHandle>, gpus: usize) {
        let mut state = self.0.lock();
        state.totals.begun += 1;
        state.running.push((Arc::clone(session), gpus));
    }

    /// It counts a session once, and only if that has begun.
    pub(super) fn end(&self, session: &SessionHandle, reached_end: bool) {
        let State { totals, running } = &mut *self.0.lock();
        for _ in running.extract_if(.., |(other, _)| other.id == session.id) {
            totals.add_traffic(session);
            *if reached_end { &mut totals.ended } else { &mut totals.broken } += 1;
        }
    }

    pub(super) fn read(&self) -> Figures {
        let state = self.0.lock();
        let mut figures = state.totals;
        for (session, gpus) in &state.running {
            figures.add_traffic(session);
            figures.sessions += 1;
            figures.gpus_in_session += *gpus as u64;
        }
        figures
    }
}

impl Figures {
    fn add_traffic(&mut self, session: &SessionHandle) {
        if let Some(status) = session.link.get().and_then(|link| link.status()) {
            self.sent_bytes += status.sent_bytes;
            self.damaged += status.damaged;
        }
    }
}
