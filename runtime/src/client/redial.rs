//! The client's side of resuming a cut link.
//!
//! Nothing here looks at the program: the attempts follow from the network alone, and every message
//! has a size that follows from the parameters.

use std::io;
use std::time::{Duration, Instant};

use evenbeat_core::failure::Failure;
use evenbeat_core::params::SessionParams;
use tracing::{debug, info, warn};

use super::dial::Ticket;
use crate::handshake::{Attempt, HandshakeError, Hello, Restart, STEP_TIME, Standing};
use crate::link::{Cut, Duplex, Link, Mended};

/// From one attempt to the next.
const PAUSE: Duration = Duration::from_millis(250);
/// The longest wait for TCP's handshake, whose own retries grow far apart.
const CONNECT_TIME: Duration = Duration::from_secs(3);
/// Where nothing listens, the server has most likely died, so the client waits only this part of
/// the grace period. It does wait, since a relay or a tunnel may be restarting.
const REFUSED_SHARE: u32 = 6;

pub(super) struct Redial<'a> {
    ticket: Ticket,
    params: &'a SessionParams,
    link: &'a Link,
    attempt: Attempt,
}

impl<'a> Redial<'a> {
    pub(super) fn new(ticket: Ticket, params: &'a SessionParams, link: &'a Link) -> Self {
        Self { ticket, params, link, attempt: Attempt::FIRST }
    }

    pub(super) fn mend(&mut self, cut: &Cut, duplexes: &mut [Duplex]) -> Result<Mended, Failure> {
        let address = self.ticket.address;
        let began = Instant::now();
        let mut refused_since = None;
        let left = cut.deadline.saturating_duration_since(began);
        warn!("the link to {address} is cut ({}); trying to resume it for {left:.0?}", cut.reason);
        let mut obstacle = None;
        while Instant::now() < cut.deadline {
            self.link.broken().map_or(Ok(()), Err)?;
            let error = match self.try_once(cut.deadline, duplexes) {
                Ok(Ok(Mended::Resumed)) => {
                    info!("the link to {address} has resumed after {:.1?}", began.elapsed());
                    return Ok(Mended::Resumed);
                }
                Ok(outcome) => return outcome,
                Err(HandshakeError::Refused(why)) => {
                    return Err(Failure::Link(format!("the server will not resume it: {why}")));
                }
                Err(error) => error,
            };
            debug!("cannot resume the link to {address}: {error}");
            let is_refused = matches!(&error, HandshakeError::Io(error)
                if error.kind() == io::ErrorKind::ConnectionRefused);
            refused_since = is_refused.then(|| refused_since.unwrap_or_else(Instant::now));
            if refused_since.is_some_and(|time| time.elapsed() > self.params.grace / REFUSED_SHARE)
            {
                return Err(Failure::Link(format!(
                    "nothing listens at {address} any more: the server, or a relay or tunnel to it, has died"
                )));
            }
            obstacle = Some(error);
            std::thread::sleep(PAUSE);
        }
        let obstacle = obstacle.map(|error| format!(" (at the last attempt, {error})"));
        Err(Failure::Link(self.link.expired(cut) + &obstacle.unwrap_or_default()))
    }

    /// The outer error leaves room for another attempt, and the inner one does not.
    fn try_once(
        &mut self,
        deadline: Instant,
        duplexes: &mut [Duplex],
    ) -> Result<Result<Mended, Failure>, HandshakeError> {
        self.attempt = self.attempt.next();
        let ticket = &self.ticket;
        let attempt = self.attempt;
        let left = || deadline.saturating_duration_since(Instant::now()).max(PAUSE);
        let socket =
            std::net::TcpStream::connect_timeout(&ticket.address, left().min(CONNECT_TIME))?;
        let hello = Hello::Resume(ticket.id, attempt);
        let mut channel = ticket.caller.greet(socket, &hello, left().min(STEP_TIME))?;
        let theirs = match channel.answer(left().clamp(CONNECT_TIME, 2 * STEP_TIME))? {
            Standing::Waiting(counts) => counts,
            Standing::Over(outcome) => {
                return Ok(outcome.map(|()| Mended::Ended).map_err(Failure::printable));
            }
        };
        let lines = duplexes.iter().map(|duplex| duplex.line);
        let wires = ticket.join(&channel, self.params, attempt, lines)?;
        let now = self.link.clock.now();
        let end = {
            let mut ending = self.link.ending.lock();
            ending.resume(now).filter(|_| ending.broken().is_none())
        };
        channel.send(&Restart::new(Duplex::counts(duplexes), end))?;
        Ok(Duplex::resume(duplexes, wires, &theirs, now).map(|()| Mended::Resumed))
    }
}
