//! What one end knows of its link: whether it is cut or broken, and when it ends.

use std::time::Duration;

use super::error::{CutReason, LinkError, PathFault};
use crate::device::Direction;
use crate::ending::{EndSignal, Ending};
use crate::failure::Failure;
use crate::params::SessionParams;

/// How long a link stays open for the other end's last packets, and the same once it has broken.
const LINGER: Duration = Duration::from_secs(5);
const LINGER_WHEN_BROKEN: Duration = Duration::from_secs(1);

/// One end of a link. All of that end's senders and receivers share it.
#[derive(Debug)]
pub struct LinkState {
    pub(super) ending: Ending,
    grace: Duration,
    /// Why the present connections have been given up, if they have.
    cut: Option<CutReason>,
    /// The end of the latest grace period.
    grace_ends: Option<Duration>,
}

/// What the driver of a link must do about a fault.
#[derive(Debug, PartialEq, Eq)]
#[must_use]
pub enum Reaction {
    /// Nothing.
    Ignore,
    /// Close all of the link's connections.
    CloseConnections,
    /// Tell whoever uses the link that it has broken. Its paths end by themselves, at their next ticks.
    Report(Failure),
}

/// A link that is cut, and may yet resume.
///
/// Its times need not be the session's: any steady clock will do, if all calls that concern the
/// outage use the same one.
#[derive(Clone, Debug)]
pub struct Outage {
    /// Why it was cut.
    pub reason: CutReason,
    /// When its grace period ends.
    pub deadline: Duration,
    pub(super) grace: Duration,
}

impl LinkState {
    /// At the session's start, for the end that sends one way.
    pub fn new(params: &SessionParams, sends: Direction) -> Self {
        Self {
            ending: Ending::new(params, sends),
            grace: params.grace,
            cut: None,
            grace_ends: None,
        }
    }

    /// Why the link has broken, if it has.
    pub fn broken(&self) -> Option<&Failure> {
        self.ending.broken()
    }

    /// Ends every path at its next tick. Only what the observer did or can see may lead here.
    pub fn break_off(&mut self, failure: impl Into<Failure>) {
        self.ending.break_off(failure.into());
    }

    /// This end may send the ticks before this time.
    pub fn horizon(&self) -> Duration {
        self.ending.horizon()
    }

    /// When the session ends, if that is settled.
    pub fn end(&self) -> Option<Duration> {
        self.ending.end()
    }

    pub(crate) fn end_signal(&mut self, due: Duration) -> EndSignal {
        self.ending.signal(due)
    }

    pub(crate) fn on_signal(
        &mut self,
        signal: EndSignal,
        failure: Option<&Failure>,
        arrived: Duration,
    ) {
        self.ending.on_signal(signal, failure, arrived);
    }

    /// Call when a set of connections is about to carry packets, the first or a later one.
    pub fn on_connected(&mut self) {
        self.cut = None;
    }

    /// Call when a sender or a receiver stops before its path's last packet.
    pub fn on_fault(&mut self, fault: PathFault) -> Reaction {
        match fault {
            // A broken link still has its reason to deliver, on the connections that it has left.
            PathFault::Cut(_) if self.broken().is_some() => Reaction::Ignore,
            PathFault::Cut(reason) => self.cut(reason),
            PathFault::Break(failure) => {
                self.break_off(failure.clone());
                Reaction::Report(failure)
            }
        }
    }

    /// For the server: call when the client starts an attempt to resume. This end may not have
    /// noticed yet that the old connections are dead.
    pub fn on_redial(&mut self) -> Reaction {
        self.cut(CutReason::Redialled)
    }

    /// Once all senders have stopped: how long the receivers may go on before the connections are
    /// closed.
    pub fn linger(&self) -> Duration {
        if self.broken().is_some() { LINGER_WHEN_BROKEN } else { LINGER }
    }

    /// Call when all senders and receivers have stopped, and say whether packets got through on all of
    /// these connections. Returns `None` if the session has reached its end.
    pub fn on_closed(
        &mut self,
        now: Duration,
        all_carried: bool,
    ) -> Result<Option<Outage>, Failure> {
        self.check()?;
        let Some(reason) = self.cut.take() else { return Ok(None) };
        if self.grace.is_zero() {
            return Err(LinkError::Cut(reason).into());
        }
        // A link that resumes but carries nothing must not hold the GPU forever.
        self.grace_ends.take_if(|_| all_carried);
        let deadline = *self.grace_ends.get_or_insert(now + self.grace);
        Ok(Some(Outage { reason, deadline, grace: self.grace }))
    }

    pub(super) fn check(&self) -> Result<(), Failure> {
        self.broken().cloned().map_or(Ok(()), Err)
    }

    fn cut(&mut self, reason: CutReason) -> Reaction {
        self.cut.get_or_insert(reason);
        Reaction::CloseConnections
    }
}
