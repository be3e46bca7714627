//! Hands a session's later connections to its thread: at its start, and whenever it resumes.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use evenbeat_attest::GpuEvidence;
use evenbeat_core::failure::Failure;
use evenbeat_core::link::{LinkState, Outage, Recovery, ResumeWait, STEP_TIME};
use evenbeat_core::params::SessionParams;
use parking_lot::Mutex;
use tracing::debug;

use crate::datagram::Port;
use crate::handshake::route::{self, Routed};
use crate::handshake::{
    Attempt, Bond, HandshakeError, HandshakeFault, ResumeAnswer, SessionId, Start, TlsChannel,
};
use crate::identity::PublicKey;
use crate::link::{Connected, Link, PathEnd};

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
    /// If the client has had the server attested.
    pub(super) bond: Option<Bond>,
    /// What it was then shown of each GPU.
    pub(super) attested: Vec<GpuEvidence>,
    incoming: mpsc::Receiver<Incoming>,
    /// An attempt that overtook the one in hand.
    newer: Option<Incoming>,
    port: Option<Arc<Port>>,
}

/// A connection that has named the session.
pub(super) struct Incoming {
    pub(super) attempt: Attempt,
    /// Which path it is for, or `None` for the one that starts an attempt to resume.
    pub(super) joins_as: Option<u8>,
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
    pub(super) fn new(client: Option<PublicKey>, port: Option<Arc<Port>>) -> Self {
        let (sender, incoming) = mpsc::sync_channel(WAITING);
        let session = SessionHandle {
            id: SessionId(crate::random()),
            client,
            link: OnceLock::new(),
            grace_ends: Mutex::default(),
            latest: Mutex::new(Attempt::FIRST),
            incoming: sender,
        };
        Self {
            session: Arc::new(session),
            bond: None,
            attested: Vec::new(),
            incoming,
            newer: None,
            port,
        }
    }

    /// Finds a route with the client, and takes its connections, of which `channel` is the first.
    pub(super) fn connect(
        &mut self,
        channel: &mut TlsChannel,
        params: &SessionParams,
        attempt: Attempt,
    ) -> Result<Connected, HandshakeError> {
        let session = (self.session.id, self.bond.as_ref());
        let first = channel.export_path(params, session, 0)?;
        let Routed { route, datagrams } = route::answer(channel, &first.1, self.port.as_deref())?;
        if !route.fits(params) {
            return Err(HandshakeFault::BadRoute.into());
        }
        let mut paths = vec![first];
        for path in 1..route.paths {
            match self.incoming.recv_timeout(2 * STEP_TIME).ok() {
                Some(mut next) if next.attempt == attempt && next.joins_as == Some(path) => {
                    next.channel.accept(&())?;
                    paths.push(next.channel.export_path(params, session, path)?);
                }
                other => {
                    self.newer = other;
                    return Err(HandshakeFault::MissingConnection.into());
                }
            }
        }
        Ok(Connected { route, datagrams, paths })
    }

    /// Waits for the client to resume a cut link, for as long as [`ResumeWait`] says.
    pub(super) fn recover(
        &mut self,
        link: &Link,
        params: &SessionParams,
        outage: Outage,
        paths: &mut [PathEnd],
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
            match self.try_once(first, params, paths.len()) {
                Ok(connected) => {
                    *self.session.grace_ends.lock() = None;
                    PathEnd::resume(paths, connected, link.clock.now());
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
        paths: usize,
    ) -> Result<Connected, HandshakeError> {
        channel.accept(&ResumeAnswer::Waiting)?;
        let connected = self.connect(&mut channel, params, attempt)?;
        if connected.paths.len() != paths {
            return Err(HandshakeFault::BadRoute.into());
        }
        let Start = channel.receive(Instant::now() + STEP_TIME)?;
        Ok(connected)
    }
}
