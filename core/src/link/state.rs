//! What one end knows of its link: whether it is cut or broken, and when it ends.

use std::time::Duration;

use super::error::{CutReason, FlowFault, LinkError};
use super::watchdog::LAG_LIMIT;
use crate::ending::Ending;
use crate::failure::Failure;
use crate::flow::{Arrival, EndSignal};
use crate::params::{Flow, SessionParams};

/// How long a broken link stays open for the other end's last records.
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
    /// Tell whoever uses the link that it has broken. Its flows end by themselves, at their next ticks.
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
    /// At the session's start.
    pub fn new(params: &SessionParams) -> Self {
        Self { ending: Ending::new(params), grace: params.grace, cut: None, grace_ends: None }
    }

    /// Why the link has broken, if it has.
    pub fn broken(&self) -> Option<&Failure> {
        self.ending.broken()
    }

    /// Ends every flow at its next tick. Only what the observer did or can see may lead here.
    pub fn break_off(&mut self, failure: impl Into<Failure>) {
        self.ending.break_off(failure.into());
    }

    /// What the record of a flow that is due at `due` must say about the session's end.
    pub fn end_signal(&mut self, flow: &Flow, due: Duration) -> EndSignal {
        self.ending.signal(flow, due)
    }

    /// Call when a set of connections is about to carry records, the first or a later one.
    pub fn on_connected(&mut self) {
        self.cut = None;
    }

    /// Call for each record that arrives.
    pub fn on_record(&mut self, arrival: &Arrival) {
        self.ending.on_record(arrival);
    }

    /// Call when a sender or a receiver stops before its flow's last record.
    pub fn on_fault(&mut self, fault: FlowFault) -> Reaction {
        match fault {
            // A broken link still has its reason to deliver, on the connections that it has left.
            FlowFault::Cut(_) if self.broken().is_some() => Reaction::Ignore,
            FlowFault::Cut(reason) => self.cut(reason),
            FlowFault::Break(failure) => {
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
    /// closed. On a sound link, the other end and the network may each be behind by the lag limit.
    pub fn linger(&self) -> Duration {
        if self.broken().is_some() { LINGER_WHEN_BROKEN } else { 2 * LAG_LIMIT }
    }

    /// Call when all senders and receivers have stopped, and say whether every receiver had a record
    /// on these connections. Returns `None` if the session has reached its end.
    pub fn on_closed(
        &mut self,
        now: Duration,
        all_received: bool,
    ) -> Result<Option<Outage>, Failure> {
        self.check()?;
        let Some(reason) = self.cut.take() else { return Ok(None) };
        if self.grace.is_zero() {
            return Err(LinkError::Cut(reason).into());
        }
        // A link that resumes but carries nothing must not hold the GPU forever.
        self.grace_ends.take_if(|_| all_received);
        let deadline = *self.grace_ends.get_or_insert(now + self.grace);
        Ok(Some(Outage { reason, deadline, grace: self.grace }))
    }

    /// For the client, as it resumes at the session's time `now`: when the session ends, if a lost
    /// record has said so or would have. It tells the server, so that a cut moves no end.
    pub fn end_to_announce(&mut self, now: Duration) -> Option<Duration> {
        self.ending.resume(now).filter(|_| self.broken().is_none())
    }

    /// For the server: takes what the client [announced](Self::end_to_announce) as it resumed.
    pub fn on_end_announced(&mut self, end: Option<Duration>) {
        self.ending.learn(end);
    }

    pub(super) fn check(&self) -> Result<(), Failure> {
        self.broken().cloned().map_or(Ok(()), Err)
    }

    fn cut(&mut self, reason: CutReason) -> Reaction {
        self.cut.get_or_insert(reason);
        Reaction::CloseConnections
    }
}
