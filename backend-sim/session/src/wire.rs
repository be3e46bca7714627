//! One direction of one connection: a network with a delay, an observer's log and a way to tamper,
//! between the thread that sends and the one that receives.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use evenbeat_core::device::Key;
use evenbeat_core::flow::{Arrival, Feedback};
use evenbeat_core::keys::{Cipher, FlowSecrets};
use evenbeat_core::link::{FlowFault, LinkState};
use evenbeat_core::params::Flow;
use evenbeat_core::record::Header;

use crate::nonces::Watched;
use crate::threads::{Output, ReceiveThread, SendThread};

/// What a hostile relay does to one record.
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
    pub sending: SendThread,
    pub receiving: ReceiveThread,
    /// When each record was sent, and its bytes.
    pub log: Vec<(Duration, Vec<u8>)>,
    /// Strikes the first record that is sent at or after a time.
    pub attack: Option<(Duration, Attack)>,
    /// Records sent in this time are held back until its end.
    pub stall: Range<Duration>,
    /// How long a record takes to arrive. It never overtakes another.
    pub delay: Duration,
    stream: Stream,
    /// The secrets of the next connection are derived from this.
    next_secret: Key,
}

/// The bytes of the present connection.
#[derive(Default)]
struct Stream {
    /// A record that the relay will send after the next.
    held: Option<Vec<u8>>,
    in_flight: VecDeque<(Duration, Vec<u8>)>,
    arrived: Vec<u8>,
    /// Nothing will follow what is in flight.
    is_closed: bool,
    /// All that is sent is lost, and so is the news that it has closed.
    is_severed: bool,
    /// Whether the relay has changed it at or before its last record.
    is_tampered: bool,
}

impl Wire {
    pub fn new(flow: Flow, secrets: &FlowSecrets, delay: Duration) -> Self {
        Self {
            flow,
            sending: SendThread::new(flow, secrets),
            receiving: ReceiveThread::new(flow, secrets),
            log: Vec::new(),
            attack: None,
            stall: Range::default(),
            delay,
            stream: Stream::default(),
            next_secret: Watched::derive(&secrets.header, b"resumed"),
        }
    }

    /// The relay sends bytes of its own choosing.
    pub fn slip_in(&mut self, now: Duration, bytes: Vec<u8>) {
        self.stream.is_tampered |= !self.stream.is_closed;
        self.transmit(now, bytes);
    }

    /// Whether the receiver has failed, if anything was done to its records.
    pub fn has_noticed_all(&self) -> bool {
        self.receiving.has_failed || !self.stream.is_tampered
    }

    /// What its receiver has for the sender of the opposite wire.
    pub(crate) fn feedback(&self) -> Feedback {
        self.receiving.receiver.feedback()
    }

    /// Runs the sending thread until it must wait, and then returns `None`. Call again otherwise.
    pub(crate) fn send(
        &mut self,
        now: Duration,
        link: &mut LinkState,
        feedback: Feedback,
        has_content: bool,
        fill: impl FnMut(&mut [u8]) -> Header,
    ) -> Option<Result<(), FlowFault>> {
        Some(match self.sending.run(now, link, feedback, has_content, fill)? {
            Output::Record { bytes, is_last } => {
                self.relay(now, bytes, is_last);
                Ok(())
            }
            Output::Close(outcome) => {
                self.close(now);
                outcome
            }
        })
    }

    /// The next record that has arrived, opened. After a fault or the last record, the rest are
    /// thrown away.
    pub(crate) fn receive(
        &mut self,
        now: Duration,
    ) -> Option<Result<(Arrival, Vec<u8>), FlowFault>> {
        let stream = &mut self.stream;
        while let Some((_, bytes)) = stream.in_flight.pop_front_if(|(time, _)| *time <= now) {
            stream.arrived.extend(bytes);
        }
        let is_closed = stream.is_closed && stream.in_flight.is_empty() && !stream.is_severed;
        self.receiving.run(now, &mut stream.arrived, is_closed)
    }

    /// When anything next happens on it.
    pub(crate) fn next_event(&self, now: Duration, idle: Duration) -> Option<Duration> {
        let arrival = self.stream.in_flight.front().map(|(time, _)| *time);
        let threads = [self.sending.next_wake(now, idle), self.receiving.next_wake(now)];
        threads.into_iter().flatten().chain(arrival).min()
    }

    /// The sending end closes the connection. The other learns of it after all that is in flight.
    pub(crate) fn close(&mut self, now: Duration) {
        self.sending.stop();
        self.transmit(now, Vec::new());
        self.stream.is_closed = true;
    }

    /// Loses what is in flight, but for half of the first record, and all that follows.
    pub(crate) fn sever(&mut self) {
        let stream = &mut self.stream;
        let first = stream.in_flight.pop_front().filter(|_| stream.arrived.is_empty());
        stream.arrived.extend(first.iter().flat_map(|(_, bytes)| &bytes[..bytes.len() / 2]));
        stream.in_flight.clear();
        stream.is_severed = true;
    }

    /// Loses what is in flight, and tells the receiver at once that the connection has closed.
    pub(crate) fn reset(&mut self) {
        self.stream.in_flight.clear();
        self.stream.is_closed = true;
        self.stream.is_severed = false;
    }

    /// Moves both ends to a new connection. What was tampered with and never read is sent again.
    pub(crate) fn resume(&mut self, now: Duration) {
        let Flow { connection, direction, .. } = self.flow;
        let secrets = FlowSecrets::derive::<Watched>(&self.next_secret, 0, connection, direction);
        self.next_secret = Watched::derive(&self.next_secret, b"resumed");
        self.sending.resume(&secrets, self.feedback().received, now);
        self.receiving.resume(&secrets, now);
        self.stream = Stream::default();
    }

    /// Logs a record, and passes it on as the relay sees fit.
    fn relay(&mut self, now: Duration, mut record: Vec<u8>, is_last: bool) {
        self.log.push((now, record.clone()));
        let attack = self.attack.take_if(|(from, _)| now >= *from).map(|(_, attack)| attack);
        let last_byte = record.len() - 1;
        match attack {
            Some(Attack::Flip(at)) => record[last_byte * at / 1000] ^= 4,
            Some(Attack::Cut(at)) => record.truncate(last_byte * at / 1000),
            Some(Attack::Shorten) => record.truncate(last_byte),
            Some(Attack::Replay) => record.extend_from_within(..),
            Some(Attack::Drop) => record.clear(),
            Some(Attack::Swap) => self.stream.held = Some(std::mem::take(&mut record)),
            None => record.extend(self.stream.held.take().unwrap_or_default()),
        }
        // Nobody reads what follows the last record.
        self.stream.is_tampered |=
            attack.is_some_and(|attack| !(is_last && matches!(attack, Attack::Replay)));
        self.transmit(now, record);
        self.stream.is_closed |= matches!(attack, Some(Attack::Cut(_)));
    }

    fn transmit(&mut self, now: Duration, bytes: Vec<u8>) {
        let leaves = if self.stall.contains(&now) { self.stall.end } else { now };
        if !self.stream.is_closed && !self.stream.is_severed {
            self.stream.in_flight.push_back((leaves + self.delay, bytes));
        }
    }
}
