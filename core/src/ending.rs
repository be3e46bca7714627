//! How each end decides that a record is its flow's last.
//!
//! A session of fixed length ends at that time. Any other ends at a step of the public
//! [ladder](crate::length::ladder), which the client announces in a record of commands.

use std::time::Duration;

use crate::device::Direction;
use crate::failure::Failure;
use crate::flow::{Arrival, EndSignal};
use crate::length::{Length, step_from};
use crate::params::{Connection, Flow, SessionParams, TickSchedule};

/// The client announces the end this long before the step of the ladder at which it falls.
///
/// It never says so earlier. If it did, an attacker could hold records back and see from the
/// server's stopping whether the program had ended before he began.
const NOTICE: Duration = Duration::from_millis(200);

/// What one end knows of when the session ends. All its flows share it, so they end together.
#[derive(Debug)]
pub struct Ending {
    /// Whether the end waits for a step of the ladder. Without padding it comes at once.
    waits_for_step: bool,
    /// When the records of commands are sent.
    commands: TickSchedule,
    end: Option<Duration>,
    program_ended: Option<Duration>,
    broken: Option<Failure>,
}

impl Ending {
    /// At the session's start.
    pub fn new(params: &SessionParams) -> Self {
        let end = match params.length {
            Length::Ladder => None,
            Length::Fixed(length) => Some(length),
        };
        let commands = params.flow(Connection::Commands, Direction::Up).sends();
        Self {
            waits_for_step: params.mode.is_padded(),
            commands,
            end,
            program_ended: None,
            broken: None,
        }
    }

    /// Tells the client's end that the session is not needed any more. Returns when it will end.
    pub fn program_ended(&mut self, now: Duration) -> Duration {
        self.program_ended.get_or_insert(now);
        let next_record = self.commands.tick_from(now);
        self.end.unwrap_or_else(|| self.step_announced_at(next_record).max(now))
    }

    /// Ends every flow at its next tick. Only what the observer did or can see may lead here.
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
        self.end
    }

    /// What the record of a flow that is due at `due` must say.
    pub fn signal(&mut self, flow: &Flow, due: Duration) -> EndSignal {
        let for_commands = flow.connection == Connection::Commands;
        let mut closing = false;
        // A record that was held up must not speak of an end that came after its tick. Whoever held
        // it up would learn whether the program had ended by a time of his own choosing.
        let program_ended = self.program_ended.is_some_and(|time| time <= due);
        if for_commands && program_ended && self.end.is_none() {
            let step = self.step_announced_at(due);
            // The notice goes in the last record that can still announce this step.
            closing =
                !self.waits_for_step || step != self.step_announced_at(due + self.commands.period);
            self.end = closing.then_some(step);
        }
        let last = self.end.is_some_and(|end| due >= end);
        EndSignal { closing, last, failure: for_commands.then(|| self.broken.clone()).flatten() }
    }

    /// For the client, whose records go on from `time` after a cut. Returns when the session ends,
    /// if a record before then said so or would have. The server is told with
    /// [`learn`](Self::learn), so a cut moves no end.
    pub fn resume(&mut self, time: Duration) -> Option<Duration> {
        let step = |time| self.step_announced_at(self.commands.tick_from(time));
        let missed = self.program_ended.map(step).filter(|&missed| missed < step(time));
        self.end = self.end.or(missed);
        self.end
    }

    /// For the server: takes what [`resume`](Self::resume) gave the client.
    pub fn learn(&mut self, end: Option<Duration>) {
        self.end = self.end.or(end);
    }

    /// Takes note of what a record from the other end says.
    pub fn on_record(&mut self, arrival: &Arrival) {
        if arrival.header.closing && self.end.is_none() {
            self.end = Some(self.step_announced_at(arrival.due));
        }
        if let Some(failure) = arrival.failure.as_ref().filter(|_| arrival.header.last) {
            // The other end's reason explains any closed socket that we may have noticed first.
            self.broken.take_if(|ours| matches!(ours, Failure::Link(_)));
            self.break_off(failure.clone());
        }
    }

    /// The end that a notice means, if its record is due then.
    fn step_announced_at(&self, due: Duration) -> Duration {
        if self.waits_for_step { step_from(due + NOTICE) } else { Duration::ZERO }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// When the notice and the last record are due, for a program that ends at `ended_ms`.
    fn notice_and_last(ended_ms: u64) -> (u128, u128) {
        let params = SessionParams::default();
        let flow = params.flow(Connection::Commands, Direction::Up);
        let mut ending = Ending::new(&params);
        let mut notice = 0;
        let mut promised = None;
        for due in (0..).map(|index| flow.sends().tick(index)) {
            if due >= Duration::from_millis(ended_ms) && promised.is_none() {
                promised = Some(ending.program_ended(Duration::from_millis(ended_ms)));
            }
            let end = ending.signal(&flow, due);
            notice = if end.closing { due.as_millis() } else { notice };
            if end.last {
                assert_eq!(ending.end(), promised);
                return (notice, due.as_millis());
            }
        }
        unreachable!()
    }

    #[test]
    fn a_late_record_says_only_what_it_would_have_said_on_time() {
        let params = SessionParams::default();
        let flow = params.flow(Connection::Commands, Direction::Up);
        let mut ending = Ending::new(&params);
        ending.program_ended(Duration::from_millis(900));
        let closes = |ms| ending.signal(&flow, Duration::from_millis(ms)).closing;
        assert_eq!([800, 1048].map(closes), [false, true]);
    }

    #[test]
    fn a_resumption_tells_of_the_end_no_sooner_than_its_notice_would_have() {
        let told = |ended_ms, resumed_ms| {
            let mut ending = Ending::new(&SessionParams::default());
            ending.program_ended(Duration::from_millis(ended_ms));
            ending.resume(Duration::from_millis(resumed_ms)).map(|end| end.as_millis())
        };
        assert_eq!([told(801, 1048), told(1048, 1048), told(1049, 1049)], [None; 3]);
        assert_eq!([told(801, 1049), told(1048, 1049), told(801, 9000)], [Some(1250); 3]);
    }

    #[test]
    fn the_notice_shows_no_more_than_the_step() {
        assert_eq!([0, 1, 500, 800].map(notice_and_last), [(800, 1000); 4]);
        assert_eq!([801, 900, 1048].map(notice_and_last), [(1048, 1252); 3]);
        assert_eq!(notice_and_last(1049), (1360, 1564));
    }
}
