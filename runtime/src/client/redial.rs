//! Makes the client's attempts to resume a cut link, when and for as long as [`Redial`] says.
//!
//! No message says what has been sent or received, so none shows what the program did.

use std::io;
use std::net::{SocketAddr, TcpStream};

use evenbeat_core::failure::Failure;
use evenbeat_core::link::{
    AttemptFailure, AttemptStage, LinkError, Outage, Recovery, Redial, RedialStep,
};
use evenbeat_core::params::SessionParams;
use tracing::{debug, info, warn};

use super::dial::Dialler;
use crate::handshake::{Attempt, HandshakeError, Hello, ResumeAnswer, Start};
use crate::link::{Link, PathEnd};

/// It lasts for all of a link's outages, so that each attempt has a higher number than any before.
pub(super) struct Redialler<'a> {
    dialler: Dialler,
    params: &'a SessionParams,
    link: &'a Link,
    attempt: Attempt,
}

impl<'a> Redialler<'a> {
    pub(super) fn new(dialler: Dialler, params: &'a SessionParams, link: &'a Link) -> Self {
        Self { dialler, params, link, attempt: Attempt::FIRST }
    }

    pub(super) fn recover(
        &mut self,
        outage: Outage,
        paths: &mut [PathEnd],
    ) -> Result<Recovery, Failure> {
        let link = self.link;
        let address = self.dialler.address;
        let began = link.uptime();
        let left = outage.deadline.saturating_sub(began);
        let reason = &outage.reason;
        warn!("the link to {address} is cut ({reason}); trying to resume it for {left:.0?}");
        let mut redial = Redial::new(outage, address.to_string());
        let others = self.dialler.others.clone();
        let mut targets = others.into_iter().flat_map(|other| [address, other]).cycle();
        loop {
            let step = redial.poll(&link.state.lock(), link.uptime())?;
            match step {
                RedialStep::Sleep(time) => std::thread::sleep(time),
                RedialStep::Attempt => {
                    let target = targets.next().unwrap_or(address);
                    match self.try_once(target, &redial, paths) {
                        Ok(Ok(Recovery::Resumed)) => {
                            let took = link.uptime() - began;
                            info!("the link to {target} has resumed after {took:.1?}");
                            return Ok(Recovery::Resumed);
                        }
                        Ok(outcome) => return outcome,
                        Err(error) => {
                            debug!("cannot resume the link to {target}: {error}");
                            // Another address may be another server's, whose refusal means nothing.
                            if target == address {
                                redial.on_failure(self.classify(error)?, link.uptime())?;
                            }
                        }
                    }
                }
            }
        }
    }

    /// The outer error is this attempt's. The inner one is the link's, which is then lost.
    fn try_once(
        &mut self,
        target: SocketAddr,
        redial: &Redial,
        paths: &mut [PathEnd],
    ) -> Result<Result<Recovery, Failure>, HandshakeError> {
        self.attempt = self.attempt.next();
        let dialler = &self.dialler;
        let timeout = |stage| redial.timeout(stage, self.link.uptime());
        let socket = TcpStream::connect_timeout(&target, timeout(AttemptStage::Connect))?;
        let hello = Hello::Resume(dialler.session, self.attempt);
        let mut channel = dialler.keys.greet(socket, &hello, timeout(AttemptStage::Greet))?;
        if let ResumeAnswer::Over(outcome) = channel.answer(timeout(AttemptStage::Answer))? {
            return Ok(outcome.map(|()| Recovery::Ended).map_err(Failure::printable));
        }
        let count = Some(paths.len() as u8);
        let connected = dialler.connect(&mut channel, self.params, self.attempt, count)?;
        channel.send(&Start)?;
        PathEnd::resume(paths, connected, self.link.clock.now());
        Ok(Ok(Recovery::Resumed))
    }

    /// Fails if the server is known to be gone for good.
    fn classify(&self, error: HandshakeError) -> Result<AttemptFailure, LinkError> {
        Ok(match error {
            HandshakeError::Refused(why) => AttemptFailure::Rejected(why),
            HandshakeError::Io(error) if error.kind() == io::ErrorKind::ConnectionRefused => {
                if let Some(how) = self.dialler.command_ended.get() {
                    return Err(LinkError::CommandEnded(how.clone()));
                }
                AttemptFailure::NothingListens(error.to_string())
            }
            error => AttemptFailure::Other(error.to_string()),
        })
    }
}
