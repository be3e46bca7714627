//! How each end decides that a packet is its path's last.
//!
//! A session of fixed length ends at that time. Any other ends at a step of the public
//! [ladder], or at its longest length if that comes first. Every packet from the client names the step up to which the session
//! lasts, and says whether it ends there. The server sends beyond the latest step that it has
//! heard of only while packets keep coming, so losing the notice of the end cannot make it go on.

use std::time::Duration;

use crate::device::Direction;
use crate::failure::Failure;
use crate::length::{Length, ladder, step_from};
use crate::params::SessionParams;

/// The client says this long before each step whether the session ends there.
///
/// It never says so earlier. If it did, an attacker could hold packets back and see from the
/// server's stopping whether the program had ended before he began.
const NOTICE: Duration = Duration::from_millis(200);

/// A server goes on for this long after each packet. One that is only held up in a queue then finds the
/// server still sending, and its client goes on hearing of that queue. It is less than [`NOTICE`].
const TRUST: Duration = Duration::from_millis(120);

/// What a packet says about the session's end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct EndSignal {
    /// The session lasts at least until the step of the ladder with this index.
    pub step: u8,
    /// It ends at that step.
    pub closing: bool,
    /// No packet follows on this path.
    pub last: bool,
}

/// What one end knows of when the session ends. All its paths share it, so they end together.
#[derive(Debug)]
pub struct Ending {
    is_client: bool,
    /// Whether the end waits for a step of the ladder.
    is_on_ladder: bool,
    /// The latest step that the client has named, with its index.
    promised: (u8, Duration),
    /// When the latest packet from the other end arrived.
    heard: Duration,
    end: Option<Duration>,
    /// Both ends stop here at the latest, with no notice.
    longest: Duration,
    broken: Option<Failure>,
}

impl Ending {
    /// At the session's start, for the end that sends one way.
    pub fn new(params: &SessionParams, sends: Direction) -> Self {
        let end = match params.length {
            Length::Ladder | Length::LadderUpTo(_) => None,
            Length::Fixed(length) => Some(length),
        };
        Self {
            is_client: sends == Direction::Up,
            is_on_ladder: params.mode.pads_wire() && end.is_none(),
            promised: step(0),
            heard: Duration::ZERO,
            end,
            longest: params.length.longest().unwrap_or(Duration::MAX),
            broken: None,
        }
    }

    /// For the client: the earliest end, if the session is not needed from now on.
    pub fn earliest_end(&self, now: Duration) -> Duration {
        let soonest = || match self.is_on_ladder {
            // A packet is sealed ahead of its tick, and may have named a later step already.
            true => step_from(now + NOTICE).max(self.promised.1),
            false => now,
        };
        self.end.unwrap_or_else(soonest).min(self.longest)
    }

    /// Settles the end, unless it is settled.
    pub fn end_at(&mut self, end: Duration) {
        self.end.get_or_insert(end.min(self.longest));
    }

    /// Ends every path at its next tick. Only what the observer did or can see may lead here.
    pub fn break_off(&mut self, failure: Failure) {
        self.end = Some(Duration::ZERO);
        self.broken.get_or_insert(failure);
    }

    /// Why the link closed early, if it did.
    pub fn broken(&self) -> Option<&Failure> {
        self.broken.as_ref()
    }

    /// When the session ends, if that is settled.
    pub fn end(&self) -> Option<Duration> {
        self.end.or((self.promised.1 >= self.longest).then_some(self.longest))
    }

    /// This end may send the ticks before this time.
    pub fn horizon(&self) -> Duration {
        let waits = !self.is_client && self.is_on_ladder && self.end.is_none();
        if waits { self.promised.1.max(self.heard + TRUST) } else { Duration::MAX }
    }

    /// What the packets that are due at `due` must say. Those that were held up say only what they
    /// would have said on time.
    pub fn signal(&mut self, due: Duration) -> EndSignal {
        if due >= self.longest {
            self.end_at(self.longest);
        }
        let last = self.end.is_some_and(|end| due >= end);
        if !(self.is_client && self.is_on_ladder) || self.broken.is_some() {
            return EndSignal { last, ..EndSignal::default() };
        }
        while self.promised.1 <= due + NOTICE && self.end != Some(self.promised.1) {
            self.promised = step(self.promised.0.saturating_add(1));
        }
        let (step, time) = self.promised;
        EndSignal { step, closing: time <= due + NOTICE, last }
    }

    /// Takes note of what a packet from the other end says.
    pub fn on_signal(&mut self, signal: EndSignal, failure: Option<&Failure>, arrived: Duration) {
        self.heard = self.heard.max(arrived);
        if let Some(failure) = failure {
            // The other end's reason explains any closed socket that we may have noticed first.
            self.broken.take_if(|ours| matches!(ours, Failure::Link(_)));
            return self.break_off(failure.clone());
        }
        if self.is_client {
            return;
        }
        if signal.step > self.promised.0 {
            self.promised = step(signal.step);
        }
        if signal.closing {
            self.end_at(self.promised.1);
        } else if signal.last {
            self.end_at(Duration::ZERO);
        }
    }
}

fn step(index: u8) -> (u8, Duration) {
    (index, ladder().nth(index.into()).unwrap_or(Duration::MAX))
}

#[cfg(test)]
mod tests {
    use super::*;

    const fn ms(count: u64) -> Duration {
        Duration::from_millis(count)
    }

    fn ending(sends: Direction) -> Ending {
        Ending::new(&SessionParams::default(), sends)
    }

    /// When the first notice and the last packet are due, for a program that ends at `ended`.
    fn notice_and_last(ended: u64) -> (u64, u64) {
        let mut client = ending(Direction::Up);
        let mut notice = None;
        for due in 0.. {
            if due == ended {
                client.end_at(client.earliest_end(ms(ended)));
            }
            let signal = client.signal(ms(due));
            notice = notice.or(signal.closing.then_some(due));
            if signal.last {
                return (notice.unwrap(), due);
            }
        }
        unreachable!()
    }

    #[test]
    fn the_notice_shows_no_more_than_the_step() {
        assert_eq!([0, 1, 500, 800].map(notice_and_last), [(800, 1000); 4]);
        assert_eq!([801, 900, 1050].map(notice_and_last), [(1050, 1250); 3]);
        assert_eq!(notice_and_last(1051), (1362, 1562));
    }

    #[test]
    fn a_late_packet_says_only_what_it_would_have_said_on_time() {
        let mut client = ending(Direction::Up);
        client.end_at(client.earliest_end(ms(900)));
        let said = [799, 800, 1049, 1050, 9000].map(|due| client.signal(ms(due)));
        let expected = [(0, false), (1, false), (1, false), (1, true), (1, true)];
        assert_eq!(said.map(|it| (it.step, it.closing)), expected);
    }

    #[test]
    fn a_step_that_a_sealed_packet_has_passed_is_not_the_end() {
        let mut client = ending(Direction::Up);
        client.signal(ms(800));
        assert_eq!(client.earliest_end(ms(799)), ms(1250));
    }

    #[test]
    fn a_server_goes_only_as_far_as_its_client_has_said() {
        let mut server = ending(Direction::Down);
        let mut hear = |step, closing| {
            server.on_signal(EndSignal { step, closing, last: false }, None, Duration::ZERO);
            (server.horizon(), server.end())
        };
        assert_eq!([hear(0, false), hear(2, false)], [(ms(1000), None), (ms(1562), None)]);
        assert_eq!(hear(1, false), (ms(1562), None));
        assert_eq!(hear(2, true), (Duration::MAX, Some(ms(1562))));
    }

    #[test]
    fn a_server_goes_past_a_step_while_packets_from_before_it_keep_coming() {
        let mut server = ending(Direction::Down);
        let mut hear = |arrived| {
            server.on_signal(EndSignal::default(), None, ms(arrived));
            server.horizon()
        };
        assert_eq!([hear(800), hear(950), hear(3000)], [ms(1000), ms(1070), ms(3120)]);
    }
}
