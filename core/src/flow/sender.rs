//! The sending end of a flow.

use std::collections::TryReserveError;
use std::time::Duration;

use super::pacer::{Pacer, SendStep, Supply};
use super::receiver::Feedback;
use super::retransmit::RetransmitBuffer;
use crate::device::Direction;
use crate::failure::Failure;
use crate::keys::{Cipher, FlowSecrets};
use crate::params::Flow;
use crate::protection::Sealer;
use crate::record::Header;
use crate::restart::Generation;

/// Without padding, this many reports are worth a record that holds nothing but their receipt.
const RECEIPT_EVERY: u64 = 8;

/// What a record must say about the session's end.
#[derive(Debug, Default)]
pub struct EndSignal {
    /// The session ends at the next step of the ladder.
    pub closing: bool,
    /// No record follows.
    pub last: bool,
    /// Why the link is closing early. It takes the place of the body.
    pub failure: Option<Failure>,
}

/// Says when each record of a flow is to be sent, and makes it.
///
/// For each [`SendStep::Send`] that [`poll`](Self::poll) gives, its driver waits for the start of the
/// work, hands over the latest [feedback](Self::on_feedback), gets content if the sender
/// [takes any](Self::takes_content), calls [`finish`](Self::finish), waits for the tick, and sends.
pub struct Sender<C> {
    flow: Flow,
    pacer: Pacer,
    retransmit: RetransmitBuffer,
    sealer: Sealer<C>,
    /// The latest generation of workers that it has named in a record of cover.
    announced: Generation,
    /// On the flow of commands: the records of reports that this end has received.
    reports: u64,
    /// Those of them that it has sent a receipt for.
    receipted: u64,
}

impl<C: Cipher> Sender<C> {
    /// The client's end of a flow up, or the server's end of a flow down. It takes the memory for a
    /// window of records.
    pub fn new(flow: Flow, secrets: &FlowSecrets) -> Result<Self, TryReserveError> {
        Ok(Self {
            pacer: Pacer::new(&flow),
            retransmit: RetransmitBuffer::new(flow)?,
            sealer: Sealer::new(flow, secrets),
            announced: Generation::default(),
            reports: 0,
            receipted: 0,
            flow,
        })
    }

    /// Gives it a faster way to fill its retransmit buffer, which is seldom read.
    #[must_use]
    pub fn copying_with(mut self, copy: fn(&mut [u8], &[u8])) -> Self {
        self.retransmit.copy = copy;
        self
    }

    /// Its flow.
    pub fn flow(&self) -> &Flow {
        &self.flow
    }

    /// Says what to do next. Each [`SendStep::Send`] must be followed by one call of
    /// [`finish`](Self::finish), unless the connection is given up.
    pub fn poll(&mut self, now: Duration) -> SendStep {
        let step = self.pacer.poll(now, self.supply(), self.sealer.wraps());
        if let SendStep::Send(_) = step {
            self.sealer.prepare();
        }
        step
    }

    /// Whether it has sealed the flow's last record.
    pub fn is_finished(&self) -> bool {
        self.pacer.is_finished
    }

    /// Takes what the receiver at this end of the connection has learnt.
    pub fn on_feedback(&mut self, feedback: Feedback) {
        self.reports = feedback.received;
        self.retransmit.on_receipt(feedback.receipt);
    }

    /// Whether the next record can carry new content. If not, [`finish`](Self::finish) must be
    /// given cover.
    pub fn takes_content(&self) -> bool {
        self.supply() == Supply::Open
    }

    /// Seals the record that is due at `due`, in place, and returns the bytes to send then. A mode
    /// without padding may send none. `record` has room for the flow's largest, and holds the body
    /// that `header` describes.
    pub fn finish<'a>(
        &'a mut self,
        due: Duration,
        header: Header,
        end: EndSignal,
        record: &'a mut [u8],
    ) -> &'a [u8] {
        self.sealer.enter(header.generation);
        let mut header = self.choose_content(header, &end, record);
        if !self.pacer.needs_record(due) && !self.has_news(&header) {
            return &[];
        }
        if self.flow.carries_commands() {
            header.offset = self.reports;
            self.receipted = self.reports;
        }
        if self.sealer.uses_standby(&header) {
            header = Header { last: header.last, ..Header::default() };
        }
        header.tick = self.pacer.take_tick(due, header.last);
        // Content down keeps the generation of the worker that made it, even when it is repeated.
        let is_from_worker = self.flow.direction == Direction::Down
            && !header.is_cover()
            && !(header.last && header.failure);
        if !is_from_worker {
            header.generation = self.sealer.generation();
        }
        if header.is_cover() {
            self.announced = header.generation;
        }
        self.sealer.seal(header, record)
    }

    /// Moves to a new connection, whose secrets must be new too. It goes on shortly after `now`, with
    /// the content that follows what the other end has `received`.
    pub fn resume(
        &mut self,
        secrets: &FlowSecrets,
        received: u64,
        now: Duration,
    ) -> Result<(), Failure> {
        self.retransmit.rewind(received)?;
        self.sealer.rekey(secrets);
        self.pacer.resume(now);
        self.announced = Generation::default();
        Ok(())
    }

    fn supply(&self) -> Supply {
        if self.retransmit.has_lost() {
            Supply::Repeat
        } else if self.retransmit.is_full() {
            Supply::WindowFull
        } else {
            Supply::Open
        }
    }

    /// Settles what the record holds: a reason for closing, lost content, or what it was given.
    fn choose_content(&mut self, mut header: Header, end: &EndSignal, record: &mut [u8]) -> Header {
        if self.retransmit.has_lost() {
            assert!(header.is_cover(), "new content must wait for what was lost");
            header = self.retransmit.repeat(record);
        } else {
            self.retransmit.keep(&header, record);
        }
        if let Some(failure) = &end.failure {
            header = Header::for_failure(failure, record);
        } else if header.failure && end.last {
            // A failure in the last record would mean that the link broke, and this one has not.
            header = Header::default();
        }
        Header { closing: end.closing, last: end.last, ..header }
    }

    /// Whether a record would tell the other end anything.
    fn has_news(&self, header: &Header) -> bool {
        let owes_receipt =
            self.flow.carries_commands() && self.reports >= self.receipted + RECEIPT_EVERY;
        let owes_generation = self.announced < self.sealer.generation();
        !header.is_cover() || header.closing || header.last || owes_receipt || owes_generation
    }
}
