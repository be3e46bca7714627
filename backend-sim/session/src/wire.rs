//! The wire observer: one direction of one connection, with a delay, a log and a way to tamper.

use std::collections::VecDeque;
use std::time::Duration;

use evenbeat_core::ending::Ending;
use evenbeat_core::failure::Failure;
use evenbeat_core::flow::{Arrival, Receiver, Sender};
use evenbeat_core::keys::FlowSecrets;
use evenbeat_core::params::Flow;
use evenbeat_core::record::Header;

use crate::nonces::Watched;

#[derive(Clone, Copy, Debug)]
pub enum Attack {
    /// Flips a bit of the byte this far through the record, in thousandths.
    Flip(usize),
    Replay,
    Drop,
    Swap,
    /// Leaves out the record's last byte.
    Shorten,
    /// Closes the connection this far through the record, in thousandths.
    Cut(usize),
}

pub struct Wire {
    pub flow: Flow,
    pub sender: Sender<Watched>,
    pub receiver: Receiver<Watched>,
    /// Until an error or the last record.
    listening: bool,
    /// All that is sent is lost.
    pub(crate) severed: bool,
    /// When each record was sent, and its bytes.
    pub log: Vec<(Duration, Vec<u8>)>,
    /// Strikes the first record that is sent at or after a time.
    pub attack: Option<(Duration, Attack)>,
    /// Records sent in this time are held back until its end.
    pub stall: std::ops::Range<Duration>,
    delay: Duration,
    held: Option<Vec<u8>>,
    in_flight: VecDeque<(Duration, Vec<u8>)>,
    arrived: Vec<u8>,
    /// Nothing will follow what is in flight.
    closed: bool,
    /// Whether the relay has changed the stream at or before its last record, and whether the
    /// receiver has failed.
    tampered: bool,
    failed: bool,
}

impl Wire {
    pub fn new(flow: Flow, secrets: &FlowSecrets, delay: Duration) -> Self {
        let sender = Sender::new(flow, secrets).unwrap();
        let receiver = Receiver::new(flow, secrets);
        let (log, attack, stall, held, in_flight, arrived) = Default::default();
        let (closed, tampered, failed) = Default::default();
        Self {
            flow,
            sender,
            receiver,
            listening: true,
            severed: false,
            log,
            attack,
            stall,
            delay,
            held,
            in_flight,
            arrived,
            closed,
            tampered,
            failed,
        }
    }

    /// Sends a record if one is due. `fill` puts its content in place.
    pub fn send(
        &mut self,
        now: Duration,
        ending: &mut Ending,
        fill: impl FnOnce(&mut [u8]) -> Header,
    ) {
        if self.sender.due(now) != Some(now) {
            return;
        }
        // Not zeros, so that padding which is left as it was found would show.
        let mut room = vec![0xa5; self.flow.record_bytes()];
        self.sender.prepare();
        let header = if self.sender.takes_content() { fill(&mut room) } else { Header::default() };
        let mut record =
            self.sender.finish(now, header, ending.decide(&self.flow, now), &mut room).to_vec();
        if record.is_empty() {
            return;
        }
        self.log.push((now, record.clone()));
        let attack = self.attack.take_if(|(from, _)| now >= *from).map(|(_, attack)| attack);
        let is_last = self.sender.due(now).is_none();
        let place = |place| (record.len() - 1) * place / 1000;
        match attack {
            Some(Attack::Flip(at)) => {
                let at = place(at);
                record[at] ^= 4;
            }
            Some(Attack::Cut(at)) => record.truncate(place(at)),
            Some(Attack::Shorten) => record.truncate(record.len() - 1),
            Some(Attack::Replay) => record.extend_from_within(..),
            Some(Attack::Drop) => record.clear(),
            Some(Attack::Swap) => self.held = Some(std::mem::take(&mut record)),
            None => record.extend(self.held.take().unwrap_or_default()),
        }
        // Nobody reads what follows the last record.
        self.tampered |=
            attack.is_some_and(|attack| !(is_last && matches!(attack, Attack::Replay)));
        self.carry(now, record);
        self.closed |= is_last || matches!(attack, Some(Attack::Cut(_)));
    }

    /// The relay sends bytes of its own choosing.
    pub fn slip_in(&mut self, now: Duration, bytes: Vec<u8>) {
        self.tampered |= !self.closed;
        self.carry(now, bytes);
    }

    /// Loses what is in flight, but for half of the first record.
    pub(crate) fn sever(&mut self) {
        if let Some((_, bytes)) = self.in_flight.pop_front().filter(|_| self.arrived.is_empty()) {
            self.arrived.extend(&bytes[..bytes.len() / 2]);
        }
        self.in_flight.clear();
        self.severed = true;
    }

    /// Moves both ends to a new connection.
    pub(crate) fn resume(&mut self, secrets: &FlowSecrets, now: Duration) {
        self.sender.resume(secrets, self.receiver.received(), now).unwrap();
        self.receiver.resume(secrets);
        (self.held, self.arrived, self.closed, self.severed) = Default::default();
        // What was tampered with and never read is sent again.
        (self.listening, self.tampered) = (true, false);
    }

    /// Closes a connection that will not resume.
    pub(crate) fn close(&mut self) {
        (self.closed, self.severed) = (true, false);
    }

    /// Whether the receiver has failed, if anything was done to its records.
    pub fn has_noticed_all(&self) -> bool {
        self.failed || !self.tampered
    }

    pub(crate) fn next_arrival(&self) -> Option<Duration> {
        self.in_flight.front().map(|(time, _)| *time)
    }

    /// The next record that has arrived, opened. After an error or the last record, the rest are
    /// thrown away.
    pub fn receive(&mut self, now: Duration) -> Option<Result<(Arrival, Vec<u8>), Failure>> {
        while let Some((_, bytes)) = self.in_flight.pop_front_if(|(time, _)| *time <= now) {
            self.arrived.extend(bytes);
        }
        let receiver = (self.listening && !self.severed).then_some(&mut self.receiver)?;
        let outcome = match self.arrived.first_chunk().map(|head| receiver.record_len(head)) {
            Some(Ok(len)) if len <= self.arrived.len() => {
                let mut record: Vec<_> = self.arrived.drain(..len).collect();
                receiver.open(&mut record).map(|arrival| (arrival, record))
            }
            Some(Err(failure)) => Err(failure),
            _ if self.closed && self.in_flight.is_empty() => {
                Err(Failure::Link("a connection closed before the session's last record".into()))
            }
            _ => return None,
        };
        self.failed = outcome.is_err();
        self.listening = outcome.as_ref().is_ok_and(|(arrival, _)| !arrival.header.last);
        Some(outcome)
    }

    fn carry(&mut self, now: Duration, bytes: Vec<u8>) {
        let leaves = if self.stall.contains(&now) { self.stall.end } else { now };
        let passes = !self.closed && !self.severed;
        self.in_flight.extend(passes.then_some((leaves + self.delay, bytes)));
    }
}
