//! Keeps a client's links to several servers in step, so that they all end together.
//!
//! A link is taken as anything that leads to its state, so that the runtime can pass locks.

use std::ops::DerefMut;
use std::sync::OnceLock;
use std::time::Duration;

use super::error::LinkError;
use super::state::LinkState;
use crate::params::SessionParams;

/// Tells all of a client's links that the session is not needed any more. Returns when it will end.
pub fn program_ended(
    params: &SessionParams,
    links: &mut [impl DerefMut<Target = LinkState>],
    now: Duration,
) -> Duration {
    // A record is sealed ahead of its tick, so one link may have sealed the record in which another
    // would announce the end. They agree if the program is taken to end one tick later.
    let must_agree = links.len() > 1 && params.mode.is_padded();
    let ended = if must_agree { now + params.schedule.commands.interval } else { now };
    links.iter_mut().map(|link| link.ending.program_ended(ended)).max().unwrap_or_default()
}

/// Which of a client's links broke first. Its failure is the session's.
#[derive(Debug, Default)]
pub struct FirstBreak(OnceLock<usize>);

impl FirstBreak {
    /// The index of its server.
    pub fn server(&self) -> Option<usize> {
        self.0.get().copied()
    }

    /// Notes that the link to a server has broken, and says whether it is the first. If so, this breaks
    /// off the others: were they to go on, their length would show how soon the program noticed.
    pub fn on_break(
        &self,
        server: usize,
        links: impl Iterator<Item = impl DerefMut<Target = LinkState>>,
    ) -> bool {
        let is_first = *self.0.get_or_init(|| server) == server;
        if is_first {
            for (_, mut link) in links.enumerate().filter(|(other, _)| *other != server) {
                link.break_off(LinkError::OtherServerLost);
            }
        }
        is_first
    }
}
