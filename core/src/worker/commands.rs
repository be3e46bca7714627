//! The command connection: instructions from the client, and reports to it.

use super::error::TaskError;
use super::policy::ReadLimit;
use super::ring_io::{read_body, read_head};
use super::rings::Rings;
use crate::codec::{Inbox, LaunchDecoder, Outbox};
use crate::device::{DeviceError, Direction};
use crate::failure::{Failure, FaultKind};
use crate::message::{Instruction, Progress, Report};
use crate::monitor::Readings;
use crate::params::{Connection, Flow, SessionParams};
use crate::record::{HEAD_BYTES, Header};

pub(super) struct CommandChannel {
    /// Reports that wait for a record.
    pub(super) outbox: Outbox,
    /// The latest readings, until there is room for them there.
    pub(super) readings: Option<Readings>,
    /// The flow up. Records down have the same size.
    flow: Flow,
    /// The most records of reports that wait in their ring.
    reports_ahead: usize,
    inbox: Inbox,
    launches: LaunchDecoder,
    /// Records taken from the ring.
    taken: u64,
    reported: Progress,
    /// Whether the client has been told of a failure. Nothing is obeyed or reported after that.
    failed: bool,
}

impl CommandChannel {
    pub(super) fn new(params: &SessionParams, reports_ahead: usize) -> Self {
        let flow = params.flow(Connection::Commands, Direction::Up);
        Self {
            reports_ahead: reports_ahead.min(flow.window as usize),
            outbox: Outbox::default(),
            readings: None,
            flow,
            inbox: Inbox::default(),
            launches: LaunchDecoder::new(),
            taken: 0,
            reported: Progress::none(params),
            failed: false,
        }
    }

    pub(super) fn taken(&self) -> u64 {
        self.taken
    }

    /// What one record of reports holds.
    pub(super) fn record_bytes(&self) -> usize {
        self.flow.capacity
    }

    pub(super) fn has_failed(&self) -> bool {
        self.failed
    }

    /// The next instruction, if one has come and the limit allows. What it reads is taken off the
    /// limit. After a failure it only throws records away.
    pub(super) fn next_instruction(
        &mut self,
        limit: &mut ReadLimit,
        rings: &mut dyn Rings,
    ) -> Result<Option<Instruction>, Failure> {
        while limit.instructions > 0 {
            let decode = |message: &[u8]| Instruction::decode(message, &mut self.launches);
            if !self.failed
                && let Some(instruction) = self.inbox.pop_with(decode)?
            {
                limit.charge(&instruction);
                return Ok(Some(instruction));
            }
            let Some(head) = read_head(&self.flow, rings).filter(|_| limit.records > 0) else {
                break;
            };
            if !self.failed {
                let used = Header::read(&head, self.flow.capacity)?.used as usize;
                let Some(left) = limit.bytes.checked_sub(used) else { break };
                limit.bytes = left;
                read_body(&self.flow, rings, self.inbox.grow(used))?;
            }
            rings.pop(Connection::Commands);
            self.taken += 1;
            limit.records -= 1;
        }
        Ok(None)
    }

    /// Whether the client has yet to be told something.
    pub(super) fn has_news(&self, progress: &Progress) -> bool {
        self.outbox.waiting() > 0 || self.readings.is_some() || *progress != self.reported
    }

    /// No report is written while enough wait in the ring. Later news then merges into one record,
    /// and does not queue up behind stale ones.
    pub(super) fn can_report(&self, rings: &mut dyn Rings) -> bool {
        !self.failed && rings.backlog(Connection::Commands) < self.reports_ahead
    }

    /// Writes one record of reports, if there is any news. Call only if it [can](Self::can_report).
    pub(super) fn report(&mut self, progress: Progress, rings: &mut dyn Rings) {
        if progress != self.reported && self.outbox.waiting() < self.flow.capacity {
            self.outbox.push(&Report::Progress(progress.clone()));
            self.reported = progress;
        }
        if let Some(readings) =
            self.readings.take_if(|_| self.outbox.waiting() < self.flow.capacity)
        {
            self.outbox.push(&Report::Readings(readings));
        }
        if self.outbox.waiting() > 0 {
            self.outbox.take(self.flow.capacity, |reports| {
                push(&Header { used: reports.len() as u32, ..Header::default() }, reports, rings);
            });
        }
    }

    /// Tells the client why a task was cut short, and returns that if the GPU is lost.
    pub(super) fn fail_with(
        &mut self,
        error: TaskError,
        rings: &mut dyn Rings,
    ) -> Result<(), Failure> {
        let fault = match error {
            TaskError::Session(failure) => {
                self.fail(&failure, rings);
                return Ok(());
            }
            TaskError::Gpu(DeviceError::Fault(kind, text)) => Failure::Fault(kind, text),
            TaskError::Gpu(other) => Failure::Fault(FaultKind::Other, other.to_string()),
        };
        self.fail(&fault, rings);
        Err(fault)
    }

    /// Tells the client of a failure, unless it has been told of one.
    pub(super) fn fail(&mut self, failure: &Failure, rings: &mut dyn Rings) {
        if std::mem::replace(&mut self.failed, true) {
            return;
        }
        let mut record = vec![0; self.flow.record_bytes()];
        let header = Header::for_failure(failure, &mut record);
        push(&header, header.content(&record), rings);
    }
}

/// The ring has room, since it never holds more than a window of reports and one failure.
fn push(header: &Header, body: &[u8], rings: &mut dyn Rings) {
    let mut head = [0; HEAD_BYTES];
    header.write(&mut head);
    rings.push(Connection::Commands, &head, body);
}
