//! What each end does while its link is cut: the client redials, and the server waits.
//!
//! Nothing here looks at the program, so the attempts follow from the network alone.

use std::time::Duration;

use super::error::LinkError;
use super::state::{LinkState, Outage};
use crate::failure::Failure;

/// The time allowed for each step of a handshake, and for TLS and the greeting together.
pub const STEP_TIME: Duration = Duration::from_secs(10);

/// The time from a failed attempt to the next.
const REDIAL_PAUSE: Duration = Duration::from_millis(250);
/// The longest wait for TCP's handshake, whose own retries grow far apart.
const CONNECT_TIME: Duration = Duration::from_secs(3);
/// Where nothing listens, the server has most likely died, so the client waits for only one part in
/// this many of the grace period. It does wait, since a relay or a tunnel may be restarting.
const REFUSED_SHARE: u32 = 6;
/// How often a waiting server looks for a reason to stop.
const RECHECK_EVERY: Duration = Duration::from_millis(100);

/// How an outage ended, if the link was not lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recovery {
    /// Every path goes on, on a new connection.
    Resumed,
    /// The session had reached its end anyway.
    Ended,
}

/// The client's attempts to resume, during one outage.
pub struct Redial {
    outage: Outage,
    server: String,
    /// Since when every attempt has found that nothing listens.
    refused_since: Option<Duration>,
    /// Why the latest attempt failed.
    obstacle: Option<String>,
    must_pause: bool,
}

/// What the driver of a [`Redial`] must do next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RedialStep {
    /// Try to resume. If that fails, call [`Redial::on_failure`] and poll again.
    Attempt,
    /// Sleep for this long, and poll again.
    Sleep(Duration),
}

/// The parts of an attempt, each of which has a [timeout](Redial::timeout).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AttemptStage {
    /// TCP's handshake.
    Connect,
    /// TLS, and sending the request.
    Greet,
    /// The server's answer.
    Answer,
}

/// Why an attempt failed, each with the words to tell the user.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum AttemptFailure {
    /// The server answered, with a reason for refusing.
    Rejected(String),
    /// The connection was refused.
    NothingListens(String),
    /// Anything else.
    Other(String),
}

/// The server's wait for its client, during one outage.
pub struct ResumeWait(Outage);

impl Redial {
    /// `server` is the address that errors name.
    pub fn new(outage: Outage, server: String) -> Self {
        Self { outage, server, refused_since: None, obstacle: None, must_pause: false }
    }

    /// Says what to do next, or why the link is lost.
    pub fn poll(&mut self, link: &LinkState, now: Duration) -> Result<RedialStep, Failure> {
        if std::mem::take(&mut self.must_pause) {
            return Ok(RedialStep::Sleep(REDIAL_PAUSE));
        }
        check(&self.outage, link, now, self.obstacle.as_deref()).map(|()| RedialStep::Attempt)
    }

    /// The time allowed for a stage that starts now. It keeps to the grace period as far as it can,
    /// but an attempt that has begun gets a fair chance.
    pub fn timeout(&self, stage: AttemptStage, now: Duration) -> Duration {
        let left = self.outage.deadline.saturating_sub(now);
        match stage {
            AttemptStage::Connect => left.clamp(REDIAL_PAUSE, CONNECT_TIME),
            AttemptStage::Greet => left.clamp(REDIAL_PAUSE, STEP_TIME),
            AttemptStage::Answer => left.clamp(CONNECT_TIME, 2 * STEP_TIME),
        }
    }

    /// Takes note of a failed attempt. An error means that no other is worth making.
    pub fn on_failure(&mut self, failure: AttemptFailure, now: Duration) -> Result<(), Failure> {
        let (obstacle, refused_since) = match failure {
            AttemptFailure::Rejected(why) => return Err(LinkError::ResumeRefused(why).into()),
            AttemptFailure::NothingListens(why) => (why, self.refused_since.or(Some(now))),
            AttemptFailure::Other(why) => (why, None),
        };
        if refused_since.is_some_and(|since| now > since + self.outage.grace / REFUSED_SHARE) {
            return Err(LinkError::NothingListens(self.server.clone()).into());
        }
        self.refused_since = refused_since;
        self.obstacle = Some(obstacle);
        self.must_pause = true;
        Ok(())
    }
}

impl ResumeWait {
    /// At the start of an outage.
    pub fn new(outage: Outage) -> Self {
        Self(outage)
    }

    /// Says how long to listen for an attempt before polling again, or why the link is lost.
    pub fn poll(&self, link: &LinkState, now: Duration) -> Result<Duration, Failure> {
        check(&self.0, link, now, None).map(|()| RECHECK_EVERY)
    }

    /// Call when no attempt has come in that time. Says whether the session has reached its end
    /// meanwhile, so that there is nothing left to resume.
    pub fn on_quiet(&self, link: &LinkState, session_time: Duration) -> Option<Recovery> {
        let has_ended = link.ending.end().is_some_and(|end| end <= session_time);
        (has_ended && link.broken().is_none()).then_some(Recovery::Ended)
    }
}

/// Fails once the grace period is over, or this end has broken the link off.
fn check(
    outage: &Outage,
    link: &LinkState,
    now: Duration,
    obstacle: Option<&str>,
) -> Result<(), Failure> {
    if now < outage.deadline {
        return link.check();
    }
    let reason = outage.reason.clone();
    let obstacle = obstacle.map(String::from);
    Err(LinkError::GraceExpired { reason, grace: outage.grace, obstacle }.into())
}
