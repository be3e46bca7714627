//! Hands a session's later connections to its thread: at its start, and whenever it resumes.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use evenbeat_core::failure::Failure;
use evenbeat_core::link::{LinkState, Outage, Recovery, ResumeWait, STEP_TIME};
use evenbeat_core::params::SessionParams;
use parking_lot::Mutex;
use tracing::debug;

use crate::handshake::{
    Attempt, ConnectionId, HandshakeError, HandshakeFault, KeyedSocket, ResumeAnswer, ResumeStart,
    SessionId, TlsChannel,
};
use crate::identity::PublicKey;
use crate::link::{ConnectionEnd, Link};

/// Connections that may wait for a session's thread. A client makes one at a time.
const WAITING: usize = 8;

/// A session, as the server's other threads see it.
pub(super) struct SessionHandle {
    pub(super) id: SessionId,
    pub(super) client: Option<PublicKey>,
    /// Once the session has begun.
    pub(super) link: OnceLock<Link>,
    /// While the link is cut: the end of its grace period, by its [uptime](Link::uptime).
    pub(super) grace_ends: Mutex<Option<Duration>>,
    latest: Mutex<Attempt>,
    incoming: mpsc::SyncSender<Incoming>,
}

/// The session's own thread takes its connections from this.
pub(super) struct Handoff {
    pub(super) session: Arc<SessionHandle>,
    incoming: mpsc::Receiver<Incoming>,
    /// An attempt that overtook the one in hand.
    newer: Option<Incoming>,
}

/// A connection that has named the session.
pub(super) struct Incoming {
    pub(super) attempt: Attempt,
    /// Which connection it is to be, or `None` for the one that starts an attempt to resume.
    pub(super) joins_as: Option<ConnectionId>,
    pub(super) channel: TlsChannel,
}

impl SessionHandle {
    /// Passes a connection to the session's thread, unless its attempt is out of date.
    pub(super) fn hand_over(&self, incoming: Incoming) -> Result<(), HandshakeFault> {
        let mut latest = self.latest.lock();
        let starts = incoming.joins_as.is_none();
        let is_current =
            if starts { incoming.attempt > *latest } else { incoming.attempt == *latest };
        if !is_current {
            return Err(HandshakeFault::StaleConnection);
        }
        *latest = incoming.attempt;
        if let Some(link) = self.link.get().filter(|_| starts) {
            link.react(LinkState::on_redial);
        }
        self.incoming.try_send(incoming).map_err(|_| HandshakeFault::ExtraConnection)
    }

    /// What is left of the grace period, while the link is cut.
    pub(super) fn grace_left(&self) -> Option<Duration> {
        let ends = (*self.grace_ends.lock())?;
        Some(ends.saturating_sub(self.link.get()?.uptime()))
    }
}

impl Handoff {
    pub(super) fn new(client: Option<PublicKey>) -> Self {
        let (sender, incoming) = mpsc::sync_channel(WAITING);
        let session = SessionHandle {
            id: SessionId(crate::random()),
            client,
            link: OnceLock::new(),
            grace_ends: Mutex::default(),
            latest: Mutex::new(Attempt::FIRST),
            incoming: sender,
        };
        Self { session: Arc::new(session), incoming, newer: None }
    }

    /// Takes the connections of one attempt, of which `channel` is the first.
    pub(super) fn gather(
        &mut self,
        channel: &TlsChannel,
        params: &SessionParams,
        attempt: Attempt,
        ids: impl Iterator<Item = ConnectionId>,
    ) -> Result<Vec<KeyedSocket>, HandshakeError> {
        let session = self.session.id;
        let mut sockets = Vec::new();
        for id in ids {
            if sockets.is_empty() {
                sockets.push(channel.export(params, session, id)?);
                continue;
            }
            match self.incoming.recv_timeout(2 * STEP_TIME).ok() {
                Some(mut next) if next.attempt == attempt && next.joins_as == Some(id) => {
                    next.channel.accept(&())?;
                    sockets.push(next.channel.export(params, session, id)?);
                }
                other => {
                    self.newer = other;
                    return Err(HandshakeFault::MissingConnection.into());
                }
            }
        }
        Ok(sockets)
    }

    /// Waits for the client to resume a cut link, for as long as [`ResumeWait`] says.
    pub(super) fn recover(
        &mut self,
        link: &Link,
        params: &SessionParams,
        outage: Outage,
        connections: &mut [ConnectionEnd],
    ) -> Result<Recovery, Failure> {
        *self.session.grace_ends.lock() = Some(outage.deadline);
        let wait = ResumeWait::new(outage);
        loop {
            let timeout = wait.poll(&link.state.lock(), link.uptime())?;
            let next = self.newer.take().map_or_else(|| self.incoming.recv_timeout(timeout), Ok);
            let first = match next {
                Ok(first) if first.joins_as.is_none() => first,
                Err(RecvTimeoutError::Timeout) => {
                    match wait.on_quiet(&link.state.lock(), link.clock.now()) {
                        Some(recovery) => return Ok(recovery),
                        None => continue,
                    }
                }
                _ => continue,
            };
            match self.try_once(first, params, connections) {
                Ok((sockets, start)) => {
                    *self.session.grace_ends.lock() = None;
                    link.state.lock().on_end_announced(start.end());
                    ConnectionEnd::resume(connections, sockets, &start.counts, link.clock.now())?;
                    return Ok(Recovery::Resumed);
                }
                Err(error) => debug!("an attempt to resume came to nothing: {error}"),
            }
        }
    }

    fn try_once(
        &mut self,
        Incoming { attempt, mut channel, .. }: Incoming,
        params: &SessionParams,
        connections: &[ConnectionEnd],
    ) -> Result<(Vec<KeyedSocket>, ResumeStart), HandshakeError> {
        channel.accept(&ResumeAnswer::Waiting(ConnectionEnd::counts(connections)))?;
        let ids = connections.iter().map(|end| end.id);
        let sockets = self.gather(&channel, params, attempt, ids)?;
        Ok((sockets, channel.receive(Instant::now() + STEP_TIME)?))
    }
}
