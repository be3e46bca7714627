//! Keeps a client's links to several servers in step, so that they all end together.
//!
//! A link is taken as anything that leads to its state, so that the runtime can pass locks.

use std::ops::DerefMut;
use std::sync::OnceLock;
use std::time::Duration;

use super::error::LinkError;
use super::state::LinkState;

/// Tells all of a client's links that the session is not needed any more. Returns when it will end.
pub fn program_ended(links: &mut [impl DerefMut<Target = LinkState>], now: Duration) -> Duration {
    let end = links.iter().map(|link| link.ending.earliest_end(now)).max().unwrap_or_default();
    links.iter_mut().for_each(|link| link.ending.end_at(end));
    end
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
