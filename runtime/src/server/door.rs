//! How a session's later connections reach its thread: at its start, and whenever it resumes.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use evenbeat_core::failure::Failure;
use evenbeat_core::params::SessionParams;
use parking_lot::Mutex;
use tracing::debug;

use crate::handshake::{
    Attempt, Channel, HandshakeError, Line, Restart, STEP_TIME, SessionId, Standing, Wire,
};
use crate::identity::PublicKey;
use crate::link::{Cut, Duplex, Link, Mended};

/// Connections that may wait for a session's thread. A client makes one at a time.
const WAITING: usize = 8;
/// How often a cut link looks for a reason to stop waiting.
const GLANCE: Duration = Duration::from_millis(100);

/// The side that the server's other threads see.
pub(super) struct Door {
    pub(super) id: SessionId,
    pub(super) client: Option<PublicKey>,
    /// Once the session has begun.
    pub(super) link: OnceLock<Link>,
    /// When the session gives up its link, while that is cut.
    pub(super) held_until: Mutex<Option<Instant>>,
    latest: Mutex<Attempt>,
    knocks: mpsc::SyncSender<Knock>,
}

/// The side that the session's thread has.
pub(super) struct Porter {
    pub(super) door: Arc<Door>,
    knocks: mpsc::Receiver<Knock>,
    /// An attempt that overtook the one in hand.
    newer: Option<Knock>,
}

pub(super) struct Knock {
    pub(super) attempt: Attempt,
    /// `None` for the connection that starts an attempt to resume.
    pub(super) line: Option<Line>,
    pub(super) channel: Channel,
}

impl Door {
    /// Passes a connection in. An attempt to resume ends the link's present connections, which
    /// this end may still think sound.
    pub(super) fn knock(&self, knock: Knock) -> Result<(), HandshakeError> {
        let mut latest = self.latest.lock();
        let starts = knock.line.is_none();
        if if starts { knock.attempt <= *latest } else { knock.attempt != *latest } {
            return Err(HandshakeError::Broken("a connection that its client has given up".into()));
        }
        *latest = knock.attempt;
        if let Some(link) = self.link.get().filter(|_| starts) {
            link.cut("the client has lost its connections".into());
        }
        self.knocks
            .try_send(knock)
            .map_err(|_| HandshakeError::Broken("a connection too many".into()))
    }
}

impl Porter {
    pub(super) fn new(client: Option<PublicKey>) -> Self {
        let (sender, knocks) = mpsc::sync_channel(WAITING);
        let door = Door {
            id: SessionId(crate::random()),
            client,
            link: OnceLock::new(),
            held_until: Mutex::default(),
            latest: Mutex::new(Attempt::FIRST),
            knocks: sender,
        };
        Self { door: Arc::new(door), knocks, newer: None }
    }

    /// Takes the connections of one attempt, of which `channel` is the first.
    pub(super) fn gather(
        &mut self,
        channel: &Channel,
        params: &SessionParams,
        attempt: Attempt,
        lines: impl Iterator<Item = Line>,
    ) -> Result<Vec<Wire>, HandshakeError> {
        let id = self.door.id;
        let mut wires = Vec::new();
        for line in lines {
            if wires.is_empty() {
                wires.push(channel.wire(params, id, line)?);
                continue;
            }
            match self.knocks.recv_timeout(2 * STEP_TIME).ok() {
                Some(mut knock) if (knock.attempt, knock.line) == (attempt, Some(line)) => {
                    knock.channel.send(&Ok::<_, String>(()))?;
                    wires.push(knock.channel.wire(params, id, line)?);
                }
                other => {
                    self.newer = other;
                    return Err(HandshakeError::Broken("a connection did not arrive".into()));
                }
            }
        }
        Ok(wires)
    }

    /// Waits for the client to resume a cut link.
    pub(super) fn mend(
        &mut self,
        link: &Link,
        params: &SessionParams,
        cut: &Cut,
        duplexes: &mut [Duplex],
    ) -> Result<Mended, Failure> {
        *self.door.held_until.lock() = Some(cut.deadline);
        while Instant::now() < cut.deadline {
            link.broken().map_or(Ok(()), Err)?;
            let knock = match self.newer.take().map_or_else(|| self.knocks.recv_timeout(GLANCE), Ok)
            {
                Ok(knock) if knock.line.is_none() => knock,
                Err(RecvTimeoutError::Timeout) if has_ended(link) => return Ok(Mended::Ended),
                _ => continue,
            };
            match self.try_once(knock, params, duplexes) {
                Ok((wires, restart)) => {
                    *self.door.held_until.lock() = None;
                    link.ending.lock().learn(restart.end());
                    Duplex::resume(duplexes, wires, &restart.counts, link.clock.now())?;
                    return Ok(Mended::Resumed);
                }
                Err(error) => debug!("an attempt to resume came to nothing: {error}"),
            }
        }
        Err(Failure::Link(link.expired(cut)))
    }

    fn try_once(
        &mut self,
        Knock { attempt, mut channel, .. }: Knock,
        params: &SessionParams,
        duplexes: &[Duplex],
    ) -> Result<(Vec<Wire>, Restart), HandshakeError> {
        channel.send(&Ok::<_, String>(Standing::Waiting(Duplex::counts(duplexes))))?;
        let lines = duplexes.iter().map(|duplex| duplex.line);
        let wires = self.gather(&channel, params, attempt, lines)?;
        Ok((wires, channel.receive(Instant::now() + STEP_TIME)?))
    }
}

fn has_ended(link: &Link) -> bool {
    let ending = link.ending.lock();
    ending.broken().is_none() && ending.end().is_some_and(|end| end <= link.clock.now())
}
