//! Stand-ins for a connection's two threads.
//!
//! Like the runtime's, they decide nothing: they do what the core's [`Sender`] and watchdogs say. Where
//! a real thread would block, these note when to go on. A test can make them slow, as a busy machine would.

use std::ops::Range;
use std::time::Duration;

use evenbeat_core::flow::{Arrival, Feedback, Receiver, RecordTimes, SendStep, Sender, Wait};
use evenbeat_core::keys::FlowSecrets;
use evenbeat_core::link::{CutReason, FlowFault, LinkState, ReceiveWatchdog, SendWatchdog};
use evenbeat_core::params::Flow;
use evenbeat_core::record::Header;

use crate::nonces::Watched;

pub struct SendThread {
    /// Each sleep before a record ends this much late. A spin ends on time.
    pub oversleep: Duration,
    /// How long it takes to seal a record.
    pub seal_time: Duration,
    /// How long each write blocks.
    pub write_time: Duration,
    /// In this time its source is locked, and gives no content.
    pub source_locked: Range<Duration>,
    /// In this time it does not run, and no timeout fires.
    pub suspended: Range<Duration>,
    sender: Sender<Watched>,
    watchdog: SendWatchdog,
    /// What it does next, and when.
    next: Next,
    wake: Duration,
}

enum Next {
    Poll,
    /// The same, but sooner if content comes.
    PollOnContent,
    Seal(RecordTimes),
    AwaitTick(RecordTimes, Vec<u8>),
    Write(Duration, Vec<u8>),
    /// The write of the record that was due then returns.
    Written(Duration),
    WriteTimesOut,
    Nothing,
}

/// What a [`SendThread`] does to its socket.
pub(crate) enum Output {
    Record { bytes: Vec<u8>, is_last: bool },
    Close(Result<(), FlowFault>),
}

pub struct ReceiveThread {
    /// In this time it does not run, and no timeout fires.
    pub suspended: Range<Duration>,
    pub(crate) receiver: Receiver<Watched>,
    watchdog: ReceiveWatchdog,
    /// When its read times out. There is none once it has stopped.
    deadline: Option<Duration>,
    /// Whether it stopped before the flow's last record.
    pub(crate) has_failed: bool,
}

impl SendThread {
    pub(crate) fn new(flow: Flow, secrets: &FlowSecrets) -> Self {
        Self {
            oversleep: Duration::ZERO,
            seal_time: Duration::ZERO,
            write_time: Duration::ZERO,
            source_locked: Range::default(),
            suspended: Range::default(),
            sender: Sender::new(flow, secrets).unwrap(),
            watchdog: SendWatchdog::new(&flow, Duration::ZERO),
            next: Next::Poll,
            wake: Duration::ZERO,
        }
    }

    pub(crate) fn resume(&mut self, secrets: &FlowSecrets, received: u64, now: Duration) {
        self.sender.resume(secrets, received, now).unwrap();
        self.watchdog = SendWatchdog::new(self.sender.flow(), now);
        self.then(now, Next::Poll);
    }

    pub(crate) fn stop(&mut self) {
        self.next = Next::Nothing;
    }

    pub(crate) fn is_running(&self) -> bool {
        !matches!(self.next, Next::Nothing)
    }

    /// When it next has something to do. If it waits for content, it looks for some every `idle`.
    pub(crate) fn next_wake(&self, now: Duration, idle: Duration) -> Option<Duration> {
        let wake = match self.next {
            Next::Nothing => return None,
            Next::PollOnContent => self.wake.min(now + idle),
            _ => self.wake,
        };
        Some(after(&self.suspended, wake.max(now)))
    }

    /// Runs until it must wait, or has used its socket. `fill` puts content in a record.
    pub(crate) fn run(
        &mut self,
        now: Duration,
        link: &mut LinkState,
        feedback: Feedback,
        mut has_content: bool,
        mut fill: impl FnMut(&mut [u8]) -> Header,
    ) -> Option<Output> {
        loop {
            let is_woken = has_content && matches!(self.next, Next::PollOnContent);
            if self.suspended.contains(&now) || now < self.wake && !is_woken {
                return None;
            }
            match std::mem::replace(&mut self.next, Next::Nothing) {
                Next::Poll | Next::PollOnContent => match self.sender.poll(now) {
                    SendStep::AwaitContent(time) => self.then(now + time, Next::PollOnContent),
                    SendStep::Sleep(time) => self.then(now + time, Next::Poll),
                    SendStep::Send(times) => {
                        self.then(
                            self.end_of(times.before_seal, times.due, now),
                            Next::Seal(times),
                        );
                    }
                    SendStep::Finished => return Some(Output::Close(Ok(()))),
                },
                Next::Seal(times) => {
                    self.sender.on_feedback(feedback);
                    self.seal(times, now, link, &mut fill);
                    has_content = false;
                }
                Next::AwaitTick(times, bytes) => {
                    let wake = self.end_of(times.before_send, times.due, now);
                    self.then(wake, Next::Write(times.due, bytes));
                }
                Next::Write(due, bytes) if bytes.is_empty() => self.then(now, Next::Written(due)),
                Next::Write(..) if self.write_time > self.watchdog.timeout() => {
                    self.then(now + self.watchdog.timeout(), Next::WriteTimesOut);
                }
                Next::Write(due, bytes) => {
                    self.then(now + self.write_time, Next::Written(due));
                    return Some(Output::Record { bytes, is_last: self.sender.is_finished() });
                }
                Next::Written(due) => match self.watchdog.on_sent(due, now) {
                    Ok(()) => self.then(now, Next::Poll),
                    Err(fault) => return Some(Output::Close(Err(fault))),
                },
                Next::WriteTimesOut => return Some(Output::Close(Err(self.watchdog.on_timeout()))),
                Next::Nothing => return None,
            }
        }
    }

    fn seal(
        &mut self,
        times: RecordTimes,
        now: Duration,
        link: &mut LinkState,
        fill: impl FnOnce(&mut [u8]) -> Header,
    ) {
        let cutoff = times.due.saturating_sub(times.content_cutoff);
        let is_locked = self.source_locked.contains(&now);
        if is_locked && now < cutoff && self.sender.takes_content() {
            return self.then(self.source_locked.end.min(cutoff), Next::Seal(times));
        }
        let flow = *self.sender.flow();
        // Not zeros, so that padding which is left as it was found would show.
        let mut room = vec![0xa5; flow.record_bytes()];
        let is_new = self.sender.takes_content() && !is_locked;
        let header = if is_new { fill(&mut room) } else { Header::default() };
        let end = link.end_signal(&flow, times.due);
        let bytes = self.sender.finish(times.due, header, end, &mut room).to_vec();
        assert!(!(times.is_fixed && bytes.is_empty()), "a padded flow left a tick out");
        self.then(now + self.seal_time, Next::AwaitTick(times, bytes));
    }

    /// When a wait that starts now is over.
    fn end_of(&self, wait: Wait, due: Duration, now: Duration) -> Duration {
        let sleep_until = due.saturating_sub(wait.sleep_until);
        let awake = if now < sleep_until { sleep_until + self.oversleep } else { now };
        awake.max(due.saturating_sub(wait.spin_until))
    }

    fn then(&mut self, wake: Duration, next: Next) {
        self.wake = wake;
        self.next = next;
    }
}

impl ReceiveThread {
    pub(crate) fn new(flow: Flow, secrets: &FlowSecrets) -> Self {
        let watchdog = ReceiveWatchdog::new(&flow, Duration::ZERO);
        Self {
            suspended: Range::default(),
            receiver: Receiver::new(flow, secrets),
            deadline: Some(watchdog.timeout()),
            watchdog,
            has_failed: false,
        }
    }

    pub(crate) fn resume(&mut self, secrets: &FlowSecrets, now: Duration) {
        self.receiver.resume(secrets);
        self.watchdog = ReceiveWatchdog::new(self.receiver.flow(), now);
        self.deadline = Some(now + self.watchdog.timeout());
        self.has_failed = false;
    }

    pub(crate) fn stop(&mut self) {
        self.has_failed |= self.deadline.take().is_some();
    }

    pub(crate) fn is_running(&self) -> bool {
        self.deadline.is_some()
    }

    /// When it next has something to do, if nothing arrives.
    pub(crate) fn next_wake(&self, now: Duration) -> Option<Duration> {
        let wake = |deadline| if self.suspended.contains(&now) { now } else { deadline };
        self.deadline.map(|deadline| after(&self.suspended, wake(deadline)))
    }

    /// Takes the next record from the bytes that have come, and opens it. `is_closed` says that no more
    /// will come.
    pub(crate) fn run(
        &mut self,
        now: Duration,
        bytes: &mut Vec<u8>,
        is_closed: bool,
    ) -> Option<Result<(Arrival, Vec<u8>), FlowFault>> {
        let deadline = self.deadline.filter(|_| !self.suspended.contains(&now))?;
        let outcome = match bytes.first_chunk().map(|head| self.receiver.record_len(head)) {
            Some(Ok(len)) if len <= bytes.len() => {
                let mut record: Vec<_> = bytes.drain(..len).collect();
                let arrival = self.watchdog.on_record(&mut self.receiver, &mut record, now);
                arrival.map(|arrival| (arrival, record))
            }
            Some(Err(failure)) => Err(failure.into()),
            _ if is_closed => Err(FlowFault::Cut(CutReason::Closed)),
            _ if now >= deadline => Err(self.watchdog.on_timeout()),
            _ => return None,
        };
        let goes_on = outcome.as_ref().is_ok_and(|(arrival, _)| !arrival.header.last);
        self.deadline = goes_on.then(|| now + self.watchdog.timeout());
        self.has_failed = outcome.is_err();
        Some(outcome)
    }
}

/// The first moment from `time` on that is not in a pause.
fn after(pause: &Range<Duration>, time: Duration) -> Duration {
    if pause.contains(&time) { pause.end } else { time }
}
